#ifdef __x86_64__
#include "x86.h"
BEGIN_TARGET("avx2,fma,f16c")
#define FETCH_STREAMS 4
#define JOINED_TILES 1
#define NARROW_SUMS 1
#define SHORT_BYTE_DOTS 1
#include "x86_256.h"

#define TILE_TOKENS 4

// The compiler would otherwise regroup a chain of additions into a tree, and spill the terms.
INLINE vi in_order(__m256i sum) {
#ifndef ATOMIC_SIMDE
    __asm__("" : "+x"(sum));
#endif
    return (vi)sum;
}

INLINE __m256i widen(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// A block's sums stay in 16 bits, as each half of a lane ends at 16 * 16 * 127 at most.
INLINE vi codes_dot(vi sum, vi weights, const int8_t *x, int quad) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)vi_set(quad_of(x, quad)));
    return in_order(_mm256_add_epi16((__m256i)sum, pairs));
}

INLINE vi codes_total(vi sum) { return (vi)widen((__m256i)sum); }

enum { WHOLE_BYTE_DOTS = false };
typedef vi vfactor, vscaled; // a factor is in both halves of a lane

INLINE vfactor factor_prepare(vu word, int byte) {
    const vi lanes = {0, 4, 8, 12, 0, 4, 8, 12};
    __m256i spread = _mm256_shuffle_epi8((__m256i)word, (__m256i)((lanes + byte) * 0x01010101));
    return (vi)_mm256_srai_epi16(spread, 8);
}

INLINE vscaled scaled_add(vscaled total, vi sum, vfactor factor, int32_t gain) {
    factor = (vi)_mm256_mullo_epi16((__m256i)factor, (__m256i)vi_set(gain));
    return in_order((__m256i)(total + (vi)_mm256_madd_epi16((__m256i)sum, (__m256i)factor)));
}

INLINE int32_t gain_prepare(int power) { return 0x10001 << power; }
INLINE vi scaled_start(int32_t gain) { return (void)gain, vi_set(0); }
INLINE vf scaled_total(vscaled total) { return vi_to_float(total); }
INLINE vi pairs_dot(vi sum, vi pairs, int32_t x) {
    return in_order((__m256i)(sum + (vi)_mm256_madd_epi16((__m256i)pairs, (__m256i)vi_set(x))));
}

// Weights + 128 would saturate the 16-bit pairs, so their signs move onto the activations.
INLINE vi add_products(vi sum, __m256i magnitudes, __m256i x) {
    return in_order(_mm256_add_epi32((__m256i)sum, widen(_mm256_maddubs_epi16(magnitudes, x))));
}

INLINE vi packed_bytes_dot(vi sum, vi weights, const int8_t *x, int quad) {
    __m256i signed_x = _mm256_sign_epi8((__m256i)vi_set(quad_of(x, quad)), (__m256i)weights);
    return add_products(sum, _mm256_abs_epi8((__m256i)weights), signed_x);
}

// vpsignb competes with the multiplications for their two ports, and an exclusive or does not. It
// gives -x - 1, so the sum is short of the negative weights' magnitudes, whatever the token.
typedef struct {
    __m256i magnitudes, negative;
} vbytes;

INLINE vbytes bytes_prepare(vi weights) {
    return (vbytes){_mm256_abs_epi8((__m256i)weights), (__m256i)((vb)weights < 0)};
}

INLINE vi bytes_start(int32_t offset_128) {
    (void)offset_128;
    return vi_set(0);
}

INLINE vi bytes_dot(vi sum, vbytes weights, const int8_t *x, int quad) {
    __m256i complemented = (__m256i)vi_set(quad_of(x, quad)) ^ weights.negative;
    return add_products(sum, weights.magnitudes, complemented);
}

INLINE vi bytes_shortfall(const vbytes *weights, int stride) {
    vs pairs = {0};
    UNROLLED (q, BLOCK / 4)
        pairs -=
            (vs)_mm256_maddubs_epi16(weights[q * stride].magnitudes, weights[q * stride].negative);
    return (vi)widen((__m256i)pairs);
}

#include "../loops/table.h"
END_TARGET
const kernels_t kernels_avx2 = KERNEL_TABLE("avx2");
#endif
