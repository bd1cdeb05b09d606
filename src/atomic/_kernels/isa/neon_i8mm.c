// NEON with `smmla` (Armv8.6), which takes two tokens at once. The bits equal those of neon.c.
#ifdef __aarch64__
#if defined(__clang__) && __clang_major__ < 16 && !defined(__ARM_FEATURE_DOTPROD)
#define __ARM_FEATURE_DOTPROD 1 // or its arm_neon.h leaves the intrinsics out
#endif
#if defined(__clang__) && __clang_major__ < 16 && !defined(__ARM_FEATURE_MATMUL_INT8)
#define __ARM_FEATURE_MATMUL_INT8 1
#endif
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#include "../kernels.h"
#include "target.h"
#ifdef __clang__
BEGIN_TARGET("dotprod,i8mm")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")
#endif
#define PAIRED_DOTS 1
#include "arm.h"
#include "arm_dot.h"

// Two quads of rows 0 to 3 become eight columns of rows 0 and 1, and of rows 2 and 3.
INLINE void pair_quads(vi *first, vi *second) {
    vi low = vzip1q_s32(*first, *second);
    *second = vzip2q_s32(*first, *second);
    *first = low;
}

INLINE int64x2_t half_of(int half, int64x2_t a, int64x2_t b) {
    return half ? vzip2q_s64(a, b) : vzip1q_s64(a, b);
}

INLINE void paired_dots(vi *sum_a, vi *sum_b, const vi *weights, int stride, const int8_t *a,
                        const int8_t *b, int first_quad, int quads) {
    vi rows[2]; // each is two rows for token a, then the same two for b
    UNROLLED (i, 2) rows[i] = (vi)half_of(i, (int64x2_t)*sum_a, (int64x2_t)*sum_b);
    UNROLLED (pair, quads / 2) {
        const int quad = first_quad + 2 * pair;
        int64x2_t x = half_of(quad / 2 % 2, (int64x2_t)vld1q_s8(a + quad / 4 * 16),
                              (int64x2_t)vld1q_s8(b + quad / 4 * 16));
        UNROLLED (i, 2)
            rows[i] = vmmlaq_s32(rows[i], (int8x16_t)x, (int8x16_t)weights[(quad + i) * stride]);
    }
    *sum_a = (vi)half_of(0, (int64x2_t)rows[0], (int64x2_t)rows[1]);
    *sum_b = (vi)half_of(1, (int64x2_t)rows[0], (int64x2_t)rows[1]);
}

#include "../loops/table.h"
END_TARGET
const kernels_t kernels_neon_i8mm = KERNEL_TABLE("neon");
#endif
