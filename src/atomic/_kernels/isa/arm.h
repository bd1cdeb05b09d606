// The primitives that NEON has with or without the dot-product instructions.
#pragma once
#define LANES 4
#define TILE_TOKENS 4
#define REGISTERS 32
#define FLOAT_TILE_TOKENS 6
#include "vector.h"

INLINE vf vf_set(float x) { return vdupq_n_f32(x); }
INLINE vi vi_set(int32_t x) { return vdupq_n_s32(x); }
INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf vf_min(vf a, vf b) { return vminq_f32(a, b); }
INLINE vf vf_max(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE float vf_sum(vf x) { return vaddvq_f32(x); }
INLINE float vf_largest(vf x) { return vmaxvq_f32(x); }
INLINE int32_t vi_sum(vi x) { return vaddvq_s32(x); }
INLINE bool vf_any_at_least(vf x, vf floor) { return vmaxvq_u32(vcgeq_f32(x, floor)); }
INLINE vi vf_round(vf x) { return vcvtnq_s32_f32(x); }
INLINE vf vf_load_f16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE void vf_store_f16(void *to, vf x) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(x))); }

INLINE vi vi_look_up(const int8_t table[16], vi x) {
    return (vi)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)x);
}

INLINE vi vi_load_i8(const void *from) {
    int32_t four;
    memcpy(&four, from, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(four))));
}

INLINE void vi_store_i8(void *to, vi x) {
    int16x4_t shorts = vmovn_s32(x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(to, &bytes, LANES);
}

INLINE vi pairs_dot(vi sum, vi pairs, int32_t x) {
    int16x4_t two = (int16x4_t)vdup_n_s32(x);
    return vmlal_lane_s16(vmlal_lane_s16(sum, vmovn_s32(pairs), two, 0), vshrn_n_s32(pairs, 16),
                          two, 1);
}

INLINE void vi_load_columns(const uint8_t *from, size_t stride, vi out[4]) {
    vi rows[4];
    UNROLLED (i, 4) rows[i] = vi_load(from + i * stride);
    vi a = vzip1q_s32(rows[0], rows[2]), b = vzip1q_s32(rows[1], rows[3]);
    vi c = vzip2q_s32(rows[0], rows[2]), d = vzip2q_s32(rows[1], rows[3]);
    out[0] = vzip1q_s32(a, b);
    out[1] = vzip2q_s32(a, b);
    out[2] = vzip1q_s32(c, d);
    out[3] = vzip2q_s32(c, d);
}
