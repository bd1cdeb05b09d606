// Threads, clocks and memory on Windows.
#ifdef _WIN32
#include <malloc.h>
#include <process.h>
#include <windows.h>

#include "../os.h"

_Static_assert(sizeof(os_gate_t) == sizeof(SRWLOCK) + sizeof(CONDITION_VARIABLE), "see os.h");
#define MUTEX(gate) ((SRWLOCK *)&(gate)->mutex)
#define MOVED(gate) ((CONDITION_VARIABLE *)&(gate)->moved)

void *os_allocate(size_t alignment, size_t size) { return _aligned_malloc(size, alignment); }
void os_free(void *memory) { _aligned_free(memory); }

// Windows lets no program shorten a mapped file, so these do nothing.
os_guard_t *os_guard(const void *map, size_t size) { return size ? (os_guard_t *)map : NULL; }
bool os_guard_faulted(const os_guard_t *guard) { return !guard; }
void os_unguard(os_guard_t *guard) { (void)guard; }

static unsigned __stdcall enter(void *argument) {
    os_thread_t *thread = argument;
    thread->body(thread->argument);
    return 0;
}

bool os_thread_start(os_thread_t *thread, void *(*body)(void *), void *argument) {
    thread->body = body;
    thread->argument = argument;
    thread->handle = (void *)_beginthreadex(NULL, 0, enter, thread, 0, NULL);
    return thread->handle != NULL;
}

void os_thread_join(os_thread_t thread) {
    WaitForSingleObject(thread.handle, INFINITE);
    CloseHandle(thread.handle);
}

void os_yield(void) { SwitchToThread(); }
long os_process_id(void) { return (long)GetCurrentProcessId(); }

int64_t os_nanoseconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    int64_t seconds = now.QuadPart / rate.QuadPart, ticks = now.QuadPart % rate.QuadPart;
    return seconds * 1000000000 + ticks * 1000000000 / rate.QuadPart;
}

void os_gate_init(os_gate_t *gate) {
    InitializeSRWLock(MUTEX(gate));
    InitializeConditionVariable(MOVED(gate));
}

void os_gate_destroy(os_gate_t *gate) { (void)gate; }

void os_gate_wait(os_gate_t *gate, const atomic_uint *counter, unsigned seen) {
    AcquireSRWLockExclusive(MUTEX(gate));
    while (atomic_load(counter) == seen)
        SleepConditionVariableSRW(MOVED(gate), MUTEX(gate), INFINITE, 0);
    ReleaseSRWLockExclusive(MUTEX(gate));
}

void os_gate_wake(os_gate_t *gate) {
    AcquireSRWLockExclusive(MUTEX(gate));
    WakeAllConditionVariable(MOVED(gate));
    ReleaseSRWLockExclusive(MUTEX(gate));
}
#endif
