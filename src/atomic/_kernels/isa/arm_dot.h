// The dots of every Arm core that has `sdot`.
#pragma once

INLINE vi signed_dot(vi sum, vi weights, const int8_t *x, int quad) {
    int8x16_t w = (int8x16_t)weights, sixteen = vld1q_s8(x + quad / 4 * 16);
    switch (quad % 4) { // the lane must be a literal
    case 0: return vdotq_laneq_s32(sum, w, sixteen, 0);
    case 1: return vdotq_laneq_s32(sum, w, sixteen, 1);
    case 2: return vdotq_laneq_s32(sum, w, sixteen, 2);
    default: return vdotq_laneq_s32(sum, w, sixteen, 3);
    }
}

#include "signed_dots.h"
