// The twin of the vector kernels: every primitive in plain C, one lane at a time.
#include <math.h>

#define LANES 2
#define TILE_TOKENS 2
#define REGISTERS 16
#define FLOAT_TILE_TOKENS 3
#include "vector.h"

#define EACH_LANE(type, expression)                                                                \
    type out = {0};                                                                                \
    for (int i = 0; i < LANES; i++) out[i] = expression;                                           \
    return out

INLINE float f16_to_float(const void *from) {
    uint16_t half;
    memcpy(&half, from, sizeof half);
    uint32_t exponent = half >> 10 & 31, mantissa = half & 1023;
    uint32_t bits = (exponent == 31 ? 255 : exponent + 112) << 23 | mantissa << 13;
    float magnitude;
    memcpy(&magnitude, &bits, sizeof bits);
    if (exponent == 0) magnitude = mantissa * 0x1p-24f;
    return half >> 15 ? -magnitude : magnitude;
}

// Rounds to nearest, ties to even. Callers keep finite values within F16's range.
static uint16_t float_to_f16(float x) {
    if (isnan(x)) return 0x7e00;
    int exponent;
    frexpf(fmaxf(fabsf(x), 0x1p-14f), &exponent);
    int steps = (int)lrintf(ldexpf(fabsf(x), 11 - exponent)); // 1024 of them is the hidden bit
    return (signbit(x) ? 0x8000 : 0) | (((exponent + 13) << 10) + steps);
}

INLINE vf vf_set(float x) { EACH_LANE(vf, x); }
INLINE vi vi_set(int32_t x) { EACH_LANE(vi, x); }
INLINE vf vf_fma(vf a, vf b, vf c) { return a * b + c; }
INLINE vf vf_min(vf a, vf b) { EACH_LANE(vf, a[i] < b[i] ? a[i] : b[i]); }
INLINE vf vf_max(vf a, vf b) { EACH_LANE(vf, a[i] > b[i] ? a[i] : b[i]); }
INLINE float vf_sum(vf x) { return x[0] + x[1]; }
INLINE float vf_largest(vf x) { return MAX(x[0], x[1]); }
INLINE int32_t vi_sum(vi x) { return x[0] + x[1]; }
INLINE bool vf_any_at_least(vf x, vf floor) { return x[0] >= floor[0] || x[1] >= floor[1]; }
INLINE vi vf_round(vf x) { EACH_LANE(vi, (int32_t)lrintf(x[i])); }
static vf vf_load_f16(const void *from) { EACH_LANE(vf, f16_to_float((const char *)from + 2 * i)); }

INLINE void vf_store_f16(void *to, vf x) {
    for (int i = 0; i < LANES; i++) ((uint16_t *)to)[i] = float_to_f16(x[i]);
}

INLINE vi vi_load_i8(const void *from) { EACH_LANE(vi, ((const int8_t *)from)[i]); }

static vi vi_look_up(const int8_t table[16], vi x) {
    int8_t bytes[sizeof x];
    memcpy(bytes, &x, sizeof x);
    for (size_t i = 0; i < sizeof x; i++) bytes[i] = table[bytes[i]];
    return vi_load(bytes);
}

INLINE void vi_store_i8(void *to, vi x) {
    for (int i = 0; i < LANES; i++) ((int8_t *)to)[i] = (int8_t)x[i];
}

INLINE void vi_load_columns(const uint8_t *from, size_t stride, vi out[4]) {
    int32_t rows[LANES][4];
    for (int i = 0; i < LANES; i++) memcpy(rows[i], from + i * stride, sizeof rows[i]);
    for (int column = 0; column < 4; column++) out[column] = (vi){rows[0][column], rows[1][column]};
}

INLINE int32_t dot_of_4(int32_t w, const int8_t *x) {
    return (int8_t)w * x[0] + (int8_t)(w >> 8) * x[1] + (int8_t)(w >> 16) * x[2] + (w >> 24) * x[3];
}

INLINE vi signed_dot(vi sum, vi weights, const int8_t *x, int quad) {
    EACH_LANE(vi, sum[i] + dot_of_4(weights[i], x + 4 * quad));
}

INLINE vi pairs_dot(vi sum, vi pairs, int32_t x) {
    EACH_LANE(vi, sum[i] + (int16_t)pairs[i] * (int16_t)x + (pairs[i] >> 16) * (x >> 16));
}

#include "signed_dots.h"

#include "../loops/table.h"
const kernels_t kernels_scalar = KERNEL_TABLE("scalar");
