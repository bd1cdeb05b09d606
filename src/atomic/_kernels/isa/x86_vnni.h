// Dots for instruction sets that define `vnni_dot`: unsigned weights times signed activations.
#pragma once

enum { WHOLE_BYTE_DOTS = true };

INLINE vi codes_dot(vi sum, vi weights, const int8_t *x, int quad) {
    return vnni_dot(sum, weights, vi_set(quad_of(x, quad)));
}

INLINE vi codes_total(vi sum) { return sum; }

// A subtraction and an FMA cost less than a 32-bit multiplication. An integer added to the bits of
// 1.5 * 2^23 is added to its value, and Intel subtracts on a port that the dots leave idle.
typedef vf vfactor, vscaled;

INLINE int32_t gain_prepare(int power) { return 0x4b400000 + (power << 23); } // gain * 1.5 * 2^23
INLINE vi scaled_start(int32_t gain) { return vi_set(gain); }
INLINE vfactor factor_prepare(vu word, int byte) { return vi_to_float(signed_byte(word, byte)); }
INLINE vscaled scaled_add(vscaled total, vi sum, vfactor factor, int32_t gain) {
    return vf_fma((vf)sum - (vf)vi_set(gain), factor, total);
}
INLINE vf scaled_total(vscaled total) { return total; }

typedef vi vbytes; // weights + 128
INLINE vbytes bytes_prepare(vi weights) { return weights ^ (int32_t)0x80808080; }
INLINE vi bytes_start(int32_t offset_128) { return vi_set(offset_128); }

INLINE vi bytes_dot(vi sum, vbytes weights, const int8_t *x, int quad) {
    return codes_dot(sum, weights, x, quad);
}
