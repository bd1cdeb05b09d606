// Dots for instruction sets that define `signed_dot`: signed weights times signed activations.
#pragma once

INLINE vi codes_dot(vi sum, vi weights, const int8_t *x, int quad) {
    return signed_dot(sum, weights, x, quad);
}

INLINE vi codes_total(vi sum) { return sum; }

enum { WHOLE_BYTE_DOTS = false };
typedef vi vfactor, vscaled;
INLINE vfactor factor_prepare(vu word, int byte) { return signed_byte(word, byte); }
INLINE vscaled scaled_add(vscaled total, vi sum, vfactor factor, int32_t gain) {
    return total + sum * (factor * gain);
}
INLINE int32_t gain_prepare(int power) { return 1 << power; }
INLINE vi scaled_start(int32_t gain) { return (void)gain, vi_set(0); }
INLINE vf scaled_total(vscaled total) { return vi_to_float(total); }

typedef vi vbytes;
INLINE vbytes bytes_prepare(vi weights) { return weights; }

INLINE vi bytes_start(int32_t offset_128) {
    (void)offset_128;
    return vi_set(0);
}

INLINE vi bytes_dot(vi sum, vbytes weights, const int8_t *x, int quad) {
    return signed_dot(sum, weights, x, quad);
}
