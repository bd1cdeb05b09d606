#ifdef __x86_64__
#include "x86.h"
BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#include "x86_256.h"

#define TILE_TOKENS 6

INLINE vi vnni_dot(vi sum, vi weights, vi x) {
    return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)x);
}

INLINE vi pairs_dot(vi sum, vi pairs, int32_t x) {
    return (vi)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)pairs, (__m256i)vi_set(x));
}

#include "x86_vnni.h"

#include "../loops/table.h"
END_TARGET
const kernels_t kernels_avxvnni = KERNEL_TABLE("avxvnni");
#endif
