// Threads, clocks and memory on Linux and macOS.
#ifndef _WIN32
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "../os.h"

void *os_allocate(size_t alignment, size_t size) {
    void *memory;
    return posix_memalign(&memory, alignment, size) ? NULL : memory;
}

void os_free(void *memory) { free(memory); }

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
