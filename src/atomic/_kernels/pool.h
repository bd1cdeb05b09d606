// A persistent thread pool. The calling thread is thread 0 and takes part in every job.
#pragma once

typedef struct pool pool_t;
typedef void task_fn(const void *job, int task, int thread);

// NULL if the system refuses the memory or a thread.
pool_t *pool_create(int threads);
void pool_destroy(pool_t *);

// Runs tasks [0, tasks), each once, and returns when all are done. One caller at a time.
// Without a pool, the caller runs them all.
void pool_run(pool_t *, task_fn *, const void *job, int tasks);
