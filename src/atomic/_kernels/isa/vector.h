// Vector types and the primitives that need no intrinsics. Arithmetic uses the compiler's
// operators.
//
// An instruction set defines LANES, includes this file, and then supplies:
//   TILE_TOKENS, FLOAT_TILE_TOKENS   tokens in a register tile of integer and of float products
//   REGISTERS          how many vectors it holds
//   vf_set, vi_set, vf_fma, vf_min, vf_max, vf_sum, vf_largest, vi_sum, vf_any_at_least
//   vf_load_f16, vf_store_f16, vf_round, vi_store_i8, vi_load_i8
//   vi_look_up         each byte, from 0 to 15, in a table
//   vi_load_columns    16 bytes from each of LANES rows, as four vectors with a row per lane
//   codes_dot, codes_total    sums of unsigned weights times activations
//   vbytes, bytes_prepare, bytes_start, bytes_dot    the same for signed 8-bit weights
//   vfactor, factor_prepare, gain_prepare, vscaled, scaled_start, scaled_add, scaled_total
//                      adds up sums of `codes_dot` that began at `scaled_start`, each times a
//                      factor that is a byte of a word and a gain that is a power of two
//   WHOLE_BYTE_DOTS    whether `codes_dot` takes weights up to 255, and factors may be fractions
//   pairs_dot          adds the products of two 16-bit numbers in each lane with two others
// A dot adds, in each lane, that lane's four weights times activations 4 * quad to 4 * quad + 3.
//
// One whose `codes_dot` sums in 16 bits defines NARROW_SUMS first. A lane then holds two sums, of
// the first and of the last two weights of each quad. They may wrap, if they end within range.
//
// One whose `bytes_dot` falls short by an amount that depends on the weights alone defines
// SHORT_BYTE_DOTS first, and also supplies:
//   bytes_shortfall     that amount for a block, whose quads are `stride` apart
//   packed_bytes_dot    a whole dot, of weights that have not been prepared
//
// One that has a faster way than `look_up_each_half` defines `look_up_halves` first, as itself.
//
// One that can take two tokens in a dot defines PAIRED_DOTS first, and also supplies:
//   pair_quads     rearranges two quads of weights as they are staged
//   paired_dots    adds some quads of those, `stride` vectors apart, to both tokens' sums
#pragma once
#include <string.h>

#include "../kernels.h"

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int8_t vb __attribute__((vector_size(4 * LANES)));
typedef int16_t vs __attribute__((vector_size(4 * LANES)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES)));

// A loop with a small constant count, whose arrays then live in registers.
#ifdef ATOMIC_SIMDE // emulated vectors, unrolled, take many minutes to compile
#define UNROLLED(i, count) _Pragma("GCC unroll 1") for (int i = 0; i < (count); i++)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); i++)
#endif

INLINE vf vf_load(const void *from) {
    vf x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void vf_store(void *to, vf x) { memcpy(to, &x, sizeof x); }
INLINE vi vi_load(const void *from) { return (vi)vf_load(from); }
INLINE void vi_store(void *to, vi x) { vf_store(to, (vf)x); }
INLINE vf vf_abs(vf x) { return (vf)((vi)x & INT32_MAX); }
INLINE vf vi_to_float(vi x) { return __builtin_convertvector(x, vf); }

INLINE vi signed_byte(vu word, int byte) { return (vi)(word << (24 - 8 * byte)) >> 24; }

INLINE vu vu_load_halves(const void *from) {
    vh halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, vu);
}

INLINE void vi_store_halves(void *low, void *high, vi x) {
    vh lows = __builtin_convertvector((vu)x, vh), highs = __builtin_convertvector((vu)x >> 16, vh);
    memcpy(low, &lows, sizeof lows);
    memcpy(high, &highs, sizeof highs);
}

INLINE int32_t quad_of(const int8_t *codes, int quad) {
    int32_t four;
    memcpy(&four, codes + 4 * quad, sizeof four);
    return four;
}

// Hides from the compiler what a pointer or an integer holds.
#define FORGET(variable) __asm__ volatile("" : "+r"(variable))

// Replaces each 16 bits of some vectors by that entry of a table. Gathers are no faster.
static __attribute__((noinline)) void look_up_each_half(const uint16_t *table, vi *x, int count) {
    for (uint8_t *at = (uint8_t *)x; at < (uint8_t *)(x + count); at += 32)
        UNROLLED (i, 4) {
            uint64_t four;
            memcpy(&four, at + 8 * i, 8);
            UNROLLED (j, 4) {
                uint16_t entry = table[four >> 16 * j & 0xffff];
                FORGET(entry); // or they are gathered in a vector, one at a time
                memcpy(at + 8 * i + 2 * j, &entry, 2);
            }
        }
}

#ifndef look_up_halves
#define look_up_halves(table, size, x, count) look_up_each_half(table, x, count)
#endif

#ifndef NARROW_SUMS
#define NARROW_SUMS 0
#endif

#ifndef FETCH_STREAMS // see `fetch_for_one`
#define FETCH_STREAMS 1
#endif

#ifndef JOINED_TILES // see `is_joined`
#define JOINED_TILES 0
#endif

#ifndef SHORT_BYTE_DOTS
#define SHORT_BYTE_DOTS 0
#define bytes_shortfall(...) vi_set(0)
#define packed_bytes_dot(sum, weights, x, quad) bytes_dot(sum, bytes_prepare(weights), x, quad)
#endif

#ifndef PAIRED_DOTS
#define PAIRED_DOTS 0
#define pair_quads(...) (void)0
#define paired_dots(...) (void)0
#endif
