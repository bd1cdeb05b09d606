// The primitives that AVX2 and AVX-VNNI share: all but the dots.
#pragma once
#define LANES 8
#define REGISTERS 16
#define FLOAT_TILE_TOKENS 6
#include "vector.h"
#include "x86_halves.h"

INLINE vf vf_set(float x) { return _mm256_set1_ps(x); }
INLINE vi vi_set(int32_t x) { return (vi)_mm256_set1_epi32(x); }
INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE float vf_sum(vf x) { return sum_of_8(x); }
INLINE float vf_largest(vf x) { return largest_of_8(x); }
INLINE int32_t vi_sum(vi x) { return int_sum_of_8((__m256i)x); }
INLINE bool vf_any_at_least(vf x, vf floor) { return _mm256_movemask_ps((__m256)(x >= floor)); }
INLINE vi vf_round(vf x) { return (vi)_mm256_cvtps_epi32(x); }
INLINE vf vf_load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE vi vi_load_i8(const void *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }

INLINE vi vi_look_up(const int8_t table[16], vi x) {
    __m256i tables = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (vi)_mm256_shuffle_epi8(tables, (__m256i)x);
}

INLINE void vf_store_f16(void *to, vf x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vi_store_i8(void *to, vi x) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x),
                                     _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE void vi_load_columns(const uint8_t *from, size_t stride, vi out[4]) {
    __m256i rows[4];
    UNROLLED (i, 4) rows[i] = load_two_rows(from + i * stride, from + (i + 4) * stride);
    __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]),
            b = _mm256_unpacklo_epi32(rows[2], rows[3]);
    __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]),
            d = _mm256_unpackhi_epi32(rows[2], rows[3]);
    out[0] = (vi)_mm256_unpacklo_epi64(a, b);
    out[1] = (vi)_mm256_unpackhi_epi64(a, b);
    out[2] = (vi)_mm256_unpacklo_epi64(c, d);
    out[3] = (vi)_mm256_unpackhi_epi64(c, d);
}
