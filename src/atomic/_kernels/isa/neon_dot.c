// NEON with `sdot` (Armv8.2 and later). The bits equal those of neon.c, so both are named "neon".
#ifdef __aarch64__
#if defined(__clang__) && __clang_major__ < 16 && !defined(__ARM_FEATURE_DOTPROD)
#define __ARM_FEATURE_DOTPROD 1 // or its arm_neon.h leaves the intrinsics out
#endif
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#include "../kernels.h"
#include "target.h"
#ifdef __clang__
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#include "arm.h"

INLINE vi signed_dot(vi sum, vi weights, const quantized_t *x, int quad) {
    int8x16_t w = (int8x16_t)weights, sixteen = vld1q_s8(x->codes + quad / 4 * 16);
    switch (quad % 4) { // the lane must be a literal
    case 0: return vdotq_laneq_s32(sum, w, sixteen, 0);
    case 1: return vdotq_laneq_s32(sum, w, sixteen, 1);
    case 2: return vdotq_laneq_s32(sum, w, sixteen, 2);
    default: return vdotq_laneq_s32(sum, w, sixteen, 3);
    }
}

#include "signed_dots.h"

#include "../loops/table.h"
END_TARGET
const kernels_t kernels_neon_dot = KERNEL_TABLE("neon");
#endif
