// What the processor can do, and its floating-point mode.
#include "../os.h"

#if defined(__APPLE__)
#include <sys/sysctl.h>

static bool system_says(const char *name) {
    int value = 0; // stays so where the system does not know the name
    size_t size = sizeof value;
    sysctlbyname(name, &value, &size, NULL, 0);
    return value;
}
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// QEMU 7.2 flushes the subnormal F16 scales that real CPUs keep, and would compute nonsense.
static bool keeps_subnormal_halves(void) {
    const uint64_t mode = os_set_float_mode();
    __m128i bits = _mm_cvtsi32_si128(1);
    __asm__ volatile("vcvtph2ps %0, %0" : "+x"(bits));
    os_restore_float_mode(mode);
    return _mm_cvtsi128_si32(bits);
}

unsigned os_cpu_features(void) {
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6, AVX_VNNI_BIT = 1 << 4, AVX512_BF16_BIT = 1 << 5 };
    unsigned a, b, c, d, saved, unused;
    if (!__get_cpuid(1, &a, &b, &c, &d)) return 0;
    if (!has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    if (!has_all(saved, SAVES_YMM) || !keeps_subnormal_halves()) return 0;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2)) return 0;

#if defined(__APPLE__) // it saves these registers only from a thread's first use of them
    if (system_says("hw.optional.avx512f")) saved |= SAVES_ZMM;
#endif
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
unsigned os_cpu_features(void) {
    return CPU_NEON_DOT | (system_says("hw.optional.arm.FEAT_I8MM") ? CPU_NEON_I8MM : 0);
}
#elif defined(_WIN32)
#include <windows.h>
unsigned os_cpu_features(void) {
    enum { DOT = 43, SVE_I8MM = 57 }; // older headers have no names; SVE's i8mm implies NEON's
    return (IsProcessorFeaturePresent(DOT) ? CPU_NEON_DOT : 0) |
           (IsProcessorFeaturePresent(SVE_I8MM) ? CPU_NEON_I8MM : 0);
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
