#include "kernels.h"
#include "os.h"

extern const kernels_t kernels_avx512, kernels_avxvnni, kernels_avx2;
extern const kernels_t kernels_neon_i8mm, kernels_neon_dot, kernels_neon, kernels_scalar;

// A SIMDe build (see isa/x86.h) runs the x86 kernels on any CPU.
#ifdef ATOMIC_SIMDE
#define X86(features) 0
#else
#define X86(features) (features)
#endif

static const struct {
    const kernels_t *kernels;
    unsigned needs;
} TABLES[] = {
#if defined(__x86_64__)
    {&kernels_avx512, X86(CPU_AVX2 | CPU_AVX512_VNNI)},
    {&kernels_avxvnni, X86(CPU_AVX2 | CPU_AVX_VNNI)},
    {&kernels_avx2, X86(CPU_AVX2)},
#elif defined(__aarch64__)
    {&kernels_neon_i8mm, CPU_NEON_DOT | CPU_NEON_I8MM},
    {&kernels_neon_dot, CPU_NEON_DOT},
    {&kernels_neon, 0},
#endif
    {&kernels_scalar, 0},
};

const kernels_t *kernels_at(int index, unsigned *lacking) {
    if (index < 0 || index >= (int)(sizeof TABLES / sizeof *TABLES)) return NULL;
    *lacking = TABLES[index].needs & ~os_cpu_features();
    return TABLES[index].kernels;
}
