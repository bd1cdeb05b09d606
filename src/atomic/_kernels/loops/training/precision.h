// Activations that are stored as BF16 or F32, and computed on as F32.
#pragma once

INLINE vf activations_load(bool half, const void *from, size_t at) {
    if (!half) return vf_load((const float *)from + at);
    return (vf)(vu_load_halves((const uint16_t *)from + at) << 16);
}

// Rounds to nearest, ties away from zero.
INLINE void activations_store(bool half, void *to, size_t at, vf x) {
    if (!half) return vf_store((float *)to + at, x);
    vh bits = __builtin_convertvector(((vu)x + 0x8000) >> 16, vh);
    memcpy((uint16_t *)to + at, &bits, sizeof bits);
}

INLINE void vf_add_to(float *total, vf x) { vf_store(total, vf_load(total) + x); }

INLINE float mean_product(const float *a, const float *b, int width) {
    vf total = vf_set(0);
    for (int i = 0; i < width; i += LANES) total = vf_fma(vf_load(a + i), vf_load(b + i), total);
    return vf_sum(total) / width;
}

INLINE float norm_scale(const float *x, int width, float epsilon) {
    return 1 / sqrtf(mean_product(x, x, width) + epsilon);
}
