#include "os.h"

#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

unsigned os_cpu_features(void) {
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6, AVX_VNNI_BIT = 1 << 4, AVX512_BF16_BIT = 1 << 5 };
    unsigned a, b, c, d, saved, unused;
    if (!__get_cpuid(1, &a, &b, &c, &d)) return 0;
    if (!has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    if (!has_all(saved, SAVES_YMM)) return 0;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2)) return 0;

    unsigned features = CPU_AVX2;
    if (has_all(saved, SAVES_ZMM) && has_all(c, bit_AVX512VNNI) &&
        has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
        features |= CPU_AVX512_VNNI;
    if (a < 1 || !__get_cpuid_count(7, 1, &a, &b, &c, &d)) return features;
    if (has_all(a, AVX_VNNI_BIT)) features |= CPU_AVX_VNNI;
    if (has_all(a, AVX512_BF16_BIT)) features |= CPU_AVX512_BF16;
    return features;
}

uint64_t os_set_float_mode(void) {
    enum { MASK_EXCEPTIONS = 0x1f80, FLUSH_RESULTS = 0x8000, FLUSH_INPUTS = 0x0040 };
    uint64_t mode = _mm_getcsr();
    _mm_setcsr(MASK_EXCEPTIONS | FLUSH_RESULTS | FLUSH_INPUTS);
    return mode;
}

void os_restore_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }

#elif defined(__aarch64__)
#if defined(__APPLE__)
#include <sys/sysctl.h>
unsigned os_cpu_features(void) {
    int i8mm = 0; // stays so where the system does not know the name
    size_t size = sizeof i8mm;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, NULL, 0);
    return CPU_NEON_DOT | (i8mm ? CPU_NEON_I8MM : 0);
}
#else
#include <sys/auxv.h>
unsigned os_cpu_features(void) {
    enum { I8MM_BIT = 1 << 13 }; // older C libraries have no name for it
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? CPU_NEON_DOT : 0) |
           (getauxval(AT_HWCAP2) & I8MM_BIT ? CPU_NEON_I8MM : 0);
}
#endif

uint64_t os_set_float_mode(void) {
    enum { FLUSH_TO_ZERO = 1 << 24 };
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    os_restore_float_mode(FLUSH_TO_ZERO);
    return mode;
}

void os_restore_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode)); }

#else
#error "Atomic builds for x86-64 and 64-bit Arm"
#endif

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
