#ifdef __x86_64__
#include "x86.h"
BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define LANES 16
#define TILE_TOKENS 6
#define REGISTERS 32
#define FLOAT_TILE_TOKENS 6
#define look_up_halves look_up_halves
#include "vector.h"
#include "x86_halves.h"

INLINE __m256 low_half(vf x) { return _mm512_castps512_ps256(x); }

INLINE __m256 high_half(vf x) {
    return _mm256_castsi256_ps(_mm512_extracti64x4_epi64((__m512i)x, 1));
}

INLINE vf vf_set(float x) { return _mm512_set1_ps(x); }
INLINE vi vi_set(int32_t x) { return (vi)_mm512_set1_epi32(x); }
INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE float vf_sum(vf x) { return sum_of_8(_mm256_add_ps(low_half(x), high_half(x))); }
INLINE float vf_largest(vf x) { return largest_of_8(_mm256_max_ps(low_half(x), high_half(x))); }
INLINE bool vf_any_at_least(vf x, vf floor) { return _mm512_cmp_ps_mask(x, floor, _CMP_GE_OQ); }
INLINE vi vf_round(vf x) { return (vi)_mm512_cvtps_epi32(x); }
INLINE vf vf_load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void vi_store_i8(void *to, vi x) { _mm_storeu_si128(to, _mm512_cvtsepi32_epi8((__m512i)x)); }

INLINE vi vi_load_i8(const void *from) {
    __m256i low = _mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
    __m256i high = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)((const char *)from + 8)));
    return (vi)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE vi vi_look_up(const int8_t table[16], vi x) {
    __m512i tables = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (vi)_mm512_shuffle_epi8(tables, (__m512i)x);
}

// A permutation looks in 64 entries, and the higher bits of the index choose among the results.
INLINE void look_up_halves(const uint16_t *table, int size, vi *x, int count) {
    if (size > 1024) return look_up_each_half(table, x, count);
#pragma GCC unroll 1
    for (int at = 0; at < count; at++) {
        __m512i found[16], index = (__m512i)x[at];
        UNROLLED (i, size / 64) {
            found[i] = _mm512_permutex2var_epi16((__m512i)vi_load(table + 64 * i), index,
                                                 (__m512i)vi_load(table + 64 * i + 32));
            UNROLLED (bit, __builtin_ctz(i + 1))
                found[i] =
                    _mm512_mask_blend_epi16(_mm512_movepi16_mask((__m512i)((vs)index << (9 - bit))),
                                            found[i - (1 << bit)], found[i]);
        }
        x[at] = (vi)found[size / 64 - 1];
    }
}

INLINE int32_t vi_sum(vi x) {
    return int_sum_of_8(_mm256_add_epi32((__m256i)low_half((vf)x), (__m256i)high_half((vf)x)));
}

INLINE void vf_store_f16(void *to, vf x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(low_half(x), _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128((__m128i *)to + 1, _mm256_cvtps_ph(high_half(x), _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vi_load_columns(const uint8_t *from, size_t stride, vi out[4]) {
    __m512i rows[4];
    UNROLLED (i, 4) {
        const uint8_t *row = from + i * stride;
        rows[i] = _mm512_inserti64x4(_mm512_castsi256_si512(load_two_rows(row, row + 4 * stride)),
                                     load_two_rows(row + 8 * stride, row + 12 * stride), 1);
    }
    __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]),
            b = _mm512_unpacklo_epi32(rows[2], rows[3]);
    __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]),
            d = _mm512_unpackhi_epi32(rows[2], rows[3]);
    out[0] = (vi)_mm512_unpacklo_epi64(a, b);
    out[1] = (vi)_mm512_unpackhi_epi64(a, b);
    out[2] = (vi)_mm512_unpacklo_epi64(c, d);
    out[3] = (vi)_mm512_unpackhi_epi64(c, d);
}

INLINE vi vnni_dot(vi sum, vi weights, vi x) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
}

INLINE vi pairs_dot(vi sum, vi pairs, int32_t x) {
    return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)pairs, (__m512i)vi_set(x));
}

// In assembly, since it is outside this file's target: training checks for it before asking for
// BF16.
#ifndef ATOMIC_SIMDE
#define NATIVE_BF16_DOT
INLINE vf bf16_dot(vf sum, vi a, vi b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#endif

#include "x86_vnni.h"

#include "../loops/table.h"
END_TARGET
const kernels_t kernels_avx512 = KERNEL_TABLE("avx512");
#endif
