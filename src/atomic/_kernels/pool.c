// Each thread starts with a contiguous share of a job's tasks and takes them from the front, so
// that it streams through memory. When its share is empty it takes from the back of the others'.
// A job ends when its tasks are done, not when every thread has reported: a thread that is asleep
// or has lost its core delays nobody unless it holds a task.
#include "pool.h"

#include <string.h>

#include "os.h"

// Long enough to bridge the Python between two tokens; after that a worker sleeps.
#define SPIN_NANOSECONDS 1000000
// The caller waits so long for a task that another holds. Then it sleeps, so that if the holder has
// lost its core it can have this one. Yielding instead would give a busy process a whole time
// slice.
#define PATIENCE_NANOSECONDS 100000
#define SPINS_PER_YIELD 256
#define APART _Alignas(128) // keeps a counter clear of its neighbours' cache lines

typedef struct {
    APART _Atomic uint64_t share; // tasks [low 32 bits, high 32 bits) are unclaimed
    pool_t *pool;
    os_thread_t thread;
} member_t;

struct pool {
    int threads, started;
    long process;
    os_gate_t gate, callers_gate;
    APART atomic_uint jobs_posted;
    task_fn *run; // these two are read only by the holder of a task, so they cannot be changing
    const void *job;
    atomic_bool closing;
    APART atomic_uint unfinished;
    atomic_bool caller_sleeps;
    APART atomic_int sleepers;
    member_t members[];
};

// A forked child has the pool's memory but not its workers; its one thread does every task.
static bool has_workers(const pool_t *pool) { return pool->process == os_process_id(); }

static int claim(member_t *member, bool from_front) {
    uint64_t share = atomic_load_explicit(&member->share, memory_order_relaxed);
    for (;;) {
        uint32_t first = (uint32_t)share, end = share >> 32;
        if (first >= end) return -1;
        uint64_t rest = from_front ? share + 1 : share - (1ull << 32);
        if (atomic_compare_exchange_weak(&member->share, &share, rest))
            return from_front ? first : end - 1;
    }
}

// Tasks are reported before the search goes on, so that a job's end does not wait for the search.
static void work(pool_t *pool, int thread) {
    for (int i = 0; i < pool->threads; i++) {
        member_t *owner = &pool->members[(thread + i) % pool->threads];
        unsigned done = 0;
        for (int task; (task = claim(owner, i == 0)) >= 0; done++)
            pool->run(pool->job, task, thread);
        if (!done) continue;
        const bool was_last = atomic_fetch_sub(&pool->unfinished, done) == done;
        if (atomic_load(&pool->caller_sleeps) && has_workers(pool))
            os_gate_wake(&pool->callers_gate);
        if (was_last) return;
    }
}

static void await_job(pool_t *pool, unsigned seen) {
    int64_t deadline = 0;
    for (;;) {
        for (int i = 0; i < SPINS_PER_YIELD; i++) {
            if (atomic_load(&pool->jobs_posted) != seen) return;
            os_spin_pause();
        }
        int64_t now = os_nanoseconds();
        if (!deadline) deadline = now + SPIN_NANOSECONDS;
        if (now > deadline) break;
        os_yield();
    }
    atomic_fetch_add(&pool->sleepers, 1);
    os_gate_wait(&pool->gate, &pool->jobs_posted, seen);
    atomic_fetch_sub(&pool->sleepers, 1);
}

static void *worker(void *argument) {
    member_t *self = argument;
    pool_t *pool = self->pool;
    os_set_float_mode();
    for (;;) {
        unsigned seen = atomic_load(&pool->jobs_posted);
        if (atomic_load(&pool->closing)) return NULL;
        work(pool, (int)(self - pool->members));
        await_job(pool, seen);
    }
}

static void post(pool_t *pool) {
    atomic_fetch_add(&pool->jobs_posted, 1);
    if (atomic_load(&pool->sleepers) && has_workers(pool)) os_gate_wake(&pool->gate);
}

static void await_tasks(pool_t *pool) {
    int64_t deadline = 0;
    for (unsigned spins = 1, left; (left = atomic_load(&pool->unfinished)); spins++) {
        os_spin_pause();
        if (spins % SPINS_PER_YIELD) continue;
        int64_t now = os_nanoseconds();
        if (!deadline) deadline = now + PATIENCE_NANOSECONDS;
        if (now < deadline) continue;
        atomic_store(&pool->caller_sleeps, true);
        os_gate_wait(&pool->callers_gate, &pool->unfinished, left);
        atomic_store(&pool->caller_sleeps, false);
    }
}

void pool_run(pool_t *pool, task_fn *run, const void *job, int tasks) {
    if (tasks <= 1 || !pool || pool->threads == 1) {
        for (int task = 0; task < tasks; task++) run(job, task, 0);
        return;
    }
    pool->run = run;
    pool->job = job;
    atomic_store_explicit(&pool->unfinished, tasks, memory_order_relaxed);
    uint64_t first = 0;
    for (int i = 0; i < pool->threads; i++) {
        uint64_t end = ((uint64_t)tasks * (i + 1) + pool->threads - 1) / pool->threads;
        atomic_store_explicit(&pool->members[i].share, end << 32 | first, memory_order_release);
        first = end;
    }
    post(pool);
    work(pool, 0);
    await_tasks(pool);
}

pool_t *pool_create(int threads) {
    size_t size = sizeof(pool_t) + threads * sizeof(member_t);
    pool_t *pool = os_allocate(_Alignof(pool_t), size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->threads = threads;
    pool->process = os_process_id();
    os_gate_init(&pool->gate);
    os_gate_init(&pool->callers_gate);
    for (pool->started = 1; pool->started < threads; pool->started++) {
        member_t *member = &pool->members[pool->started];
        member->pool = pool;
        if (!os_thread_start(&member->thread, worker, member)) {
            pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_destroy(pool_t *pool) {
    if (!pool) return;
    if (has_workers(pool)) {
        atomic_store(&pool->closing, true);
        post(pool);
        for (int i = 1; i < pool->started; i++) os_thread_join(pool->members[i].thread);
        os_gate_destroy(&pool->gate);
        os_gate_destroy(&pool->callers_gate);
    }
    os_free(pool);
}
