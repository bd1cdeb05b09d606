// Jobs pass plain, unsynchronized data through the pool, so a sanitizer sees any missing ordering.
#include <stdio.h>
#include <stdlib.h>

#include "os.h"
#include "pool.h"

enum { MOST_TASKS = 67, MOST_THREADS = 9, JOBS = 1500, POOLS = 12 };

typedef struct {
    int number, tasks, slow_task;
    int *before, *after; // [MOST_TASKS]
    int *by_thread;      // [MOST_THREADS]
} job_t;

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s\n", what);
    exit(1);
}

static void linger(int64_t nanoseconds) {
    for (int64_t end = os_nanoseconds() + nanoseconds; os_nanoseconds() < end;) os_yield();
}

static void task(const void *argument, int index, int thread) {
    const job_t *job = argument;
    require(job->before[(index * 7 + 3) % MOST_TASKS] == job->number, "a job began too early");
    if (index == job->slow_task) linger(300000); // until the caller sleeps
    job->after[index] += 2;
    job->by_thread[thread]++;
}

static void use(int threads, int jobs) {
    pool_t *pool = pool_create(threads);
    require(pool, "no pool");
    int values[2][MOST_TASKS] = {0}, by_thread[MOST_THREADS] = {0}, total = 0;
    for (int i = 0; i < MOST_TASKS; i++) values[1][i] = -1;
    for (int n = 0; n < jobs; n++) {
        int tasks = n * 13 % (MOST_TASKS + 1);
        job_t job = {n, tasks, n % 50 ? -1 : tasks - 1, values[n % 2], values[!(n % 2)], by_thread};
        pool_run(pool, task, &job, tasks);
        for (int i = tasks; i < MOST_TASKS; i++) job.after[i] += 2;
        for (int i = 0; i < MOST_TASKS; i++)
            require(job.after[i] == n + 1, "a task did not run exactly once");
        total += tasks;
        if (n % 100 == 99) linger(3000000); // until the workers sleep
    }
    for (int i = 0; i < threads; i++) total -= by_thread[i];
    require(total == 0, "two threads had one number");
    pool_destroy(pool);
}

static void *use_pools(void *unused) {
    for (int i = 0; i < POOLS; i++) use(1 + i % MOST_THREADS, i % 4 == 3 ? i / 4 : JOBS);
    return unused;
}

int main(void) {
    os_thread_t other;
    require(os_thread_start(&other, use_pools, NULL), "no thread");
    use_pools(NULL);
    os_thread_join(other);
    puts("every task ran once, in its job");
}
