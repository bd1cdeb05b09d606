// Everything in C that depends on the operating system or on the processor's control registers.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Threads sleep at a gate until a counter moves.
#ifdef _WIN32 // without windows.h, whose macros would take many of the kernels' names
typedef struct {
    void *handle, *(*body)(void *), *argument;
} os_thread_t;
typedef struct {
    void *mutex, *moved;
} os_gate_t;
#else
#include <pthread.h>
typedef pthread_t os_thread_t;
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t moved;
} os_gate_t;
#endif

enum {
    CPU_AVX2 = 1, // with FMA and F16C
    CPU_AVX_VNNI = 2,
    CPU_AVX512_VNNI = 4, // with F, BW, DQ and VL
    CPU_NEON_DOT = 8,
    CPU_AVX512_BF16 = 16,
    CPU_NEON_I8MM = 32,
};

// What both the processor and the operating system support.
unsigned os_cpu_features(void);

// Rounds to nearest and flushes denormals on this thread; returns the mode to restore.
// Decaying state makes denormals, which are slow, and a caller's mode must not change the bits.
uint64_t os_set_float_mode(void);
void os_restore_float_mode(uint64_t mode);

void *os_allocate(size_t alignment, size_t size);
void os_free(void *);

// Reading a mapped file that another program has shortened would end the process. A guarded map
// turns into zeros instead, and its guard says so. NULL means that there was no memory.
typedef struct os_guard os_guard_t;
os_guard_t *os_guard(const void *map, size_t size);
bool os_guard_faulted(const os_guard_t *);
void os_unguard(os_guard_t *); // before the map is closed

// The `os_thread_t` must stay where it is while its thread runs.
bool os_thread_start(os_thread_t *, void *(*body)(void *), void *argument);
void os_thread_join(os_thread_t);
void os_yield(void);
int64_t os_nanoseconds(void);
long os_process_id(void);

static inline void os_spin_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

void os_gate_init(os_gate_t *);
void os_gate_destroy(os_gate_t *);
void os_gate_wait(os_gate_t *, const atomic_uint *counter, unsigned seen);
void os_gate_wake(os_gate_t *);
