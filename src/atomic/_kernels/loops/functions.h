// Vector functions built from the primitives.
#pragma once

// The first `count` lanes, or all if there are more; the rest take `fill`.
INLINE vf vf_load_first(const float *from, int count, float fill) {
    if (count >= LANES) return vf_load(from);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : fill;
    return vf_load(lanes);
}

INLINE void vf_store_first(float *to, vf x, int count) {
    if (count >= LANES) return vf_store(to, x);
    float lanes[LANES];
    vf_store(lanes, x);
    for (int i = 0; i < count; i++) to[i] = lanes[i];
}

INLINE vf vf_clamp(vf x, float limit) { return vf_min(vf_set(limit), vf_max(vf_set(-limit), x)); }

// exp(x) = 2^n exp(r), with |r| <= ln 2 / 2. Relative error 3e-7; exactly 0 from -88 down.
INLINE vf vf_exp(vf x) {
    const float biased = 0x1.8p23f + 127; // adding this leaves round(.) + 127 in the low bits
    x = vf_clamp(x, 88);
    vf exponent = vf_fma(x, vf_set(1.44269504f), vf_set(biased));
    vf n = exponent - biased;
    vf r = vf_fma(n, vf_set(2.12194440e-4f), vf_fma(n, vf_set(-0.693359375f), x));
    const float taylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vf series = vf_set(1.f / 720);
    UNROLLED (i, 6) series = vf_fma(series, r, vf_set(taylor[i]));
    return series * (vf)((vu)exponent << 23);
}

INLINE vf vf_sigmoid(vf x) { return 1 / (1 + vf_exp(-x)); }

// For what comes from memory: L2 can have more lines on their way than L1.
INLINE void fetch_to_l2(uintptr_t from, size_t bytes) {
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        __builtin_prefetch((const void *)(from + at), 0, 2);
}

INLINE void prefetch(const void *from, ptrdiff_t ahead, int bytes) {
    // Integer arithmetic, because the address may lie outside the buffer.
    UNROLLED (line, CEIL_DIV(bytes, CACHE_LINE))
        __builtin_prefetch((const void *)((uintptr_t)from + ahead + line * CACHE_LINE));
}
