// Threads, clocks and memory on Linux and macOS.
#ifndef _WIN32
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "../os.h"

void *os_allocate(size_t alignment, size_t size) {
    void *memory;
    return posix_memalign(&memory, alignment, size) ? NULL : memory;
}

void os_free(void *memory) { free(memory); }

// The handler walks this list without a lock, so its nodes are reused and never freed.
struct os_guard {
    _Atomic uintptr_t start; // 0 while no map is guarded
    atomic_size_t size;
    atomic_bool taken, faulted;
    os_guard_t *next;
};
static os_guard_t *_Atomic guards;
static struct sigaction before_guards;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    bool is_fault = info->si_code == BUS_ADRERR || info->si_code == BUS_OBJERR;
    for (os_guard_t *guard = guards; guard && is_fault; guard = guard->next) {
        uintptr_t start = guard->start;
        size_t size = guard->size;
        if (!start || (uintptr_t)info->si_addr - start >= size || start != guard->start) continue;
        guard->faulted = true;
        int zeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        if (mmap((void *)start, size, PROT_READ, zeros, -1, 0) != MAP_FAILED) return;
    }
    if (before_guards.sa_handler == SIG_DFL || before_guards.sa_handler == SIG_IGN) {
        sigaction(number, &before_guards, NULL);
        raise(number);
    } else if (before_guards.sa_flags & SA_SIGINFO) {
        before_guards.sa_sigaction(number, info, context);
    } else {
        before_guards.sa_handler(number);
    }
}

static void catch_bus_errors(void) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGBUS, &action, &before_guards);
}

os_guard_t *os_guard(const void *map, size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, catch_bus_errors);
    os_guard_t *guard = guards;
    while (guard && atomic_exchange(&guard->taken, true)) guard = guard->next;
    if (!guard) {
        if (!(guard = calloc(1, sizeof *guard))) return NULL;
        guard->taken = true;
        while (!atomic_compare_exchange_weak(&guards, &guard->next, guard)) {
        }
    }
    guard->faulted = false;
    guard->size = size;
    guard->start = (uintptr_t)map;
    return guard;
}

bool os_guard_faulted(const os_guard_t *guard) { return guard->faulted; }

void os_unguard(os_guard_t *guard) {
    guard->start = 0;
    guard->taken = false;
}

bool os_thread_start(os_thread_t *thread, void *(*body)(void *), void *argument) {
    // Workers inherit a mask that leaves Ctrl-C and the like to the program's own threads.
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    bool started = pthread_create(thread, NULL, body, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

void os_thread_join(os_thread_t thread) { pthread_join(thread, NULL); }
void os_yield(void) { sched_yield(); }
long os_process_id(void) { return getpid(); }

int64_t os_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

void os_gate_init(os_gate_t *gate) {
    pthread_mutex_init(&gate->mutex, NULL);
    pthread_cond_init(&gate->moved, NULL);
}

void os_gate_destroy(os_gate_t *gate) {
    pthread_cond_destroy(&gate->moved);
    pthread_mutex_destroy(&gate->mutex);
}

void os_gate_wait(os_gate_t *gate, const atomic_uint *counter, unsigned seen) {
    pthread_mutex_lock(&gate->mutex);
    while (atomic_load(counter) == seen) pthread_cond_wait(&gate->moved, &gate->mutex);
    pthread_mutex_unlock(&gate->mutex);
}

void os_gate_wake(os_gate_t *gate) {
    pthread_mutex_lock(&gate->mutex);
    pthread_cond_broadcast(&gate->moved);
    pthread_mutex_unlock(&gate->mutex);
}
#endif
