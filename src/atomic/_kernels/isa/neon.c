// NEON without the dot-product instructions.
#ifdef __aarch64__
#include <arm_neon.h>

#include "arm.h"

INLINE vi signed_dot(vi sum, vi weights, const int8_t *x, int quad) {
    int8x16_t w = (int8x16_t)weights, four = (int8x16_t)vi_set(quad_of(x, quad));
    int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(four)), high = vmull_high_s8(w, four);
    return vpadalq_s16(sum, vpaddq_s16(low, high)); // a pair is at most 2 * 128 * 127
}

#include "signed_dots.h"

#include "../loops/table.h"
const kernels_t kernels_neon = KERNEL_TABLE("neon");
#endif
