// How each weight format unpacks. A panel is PANEL rows, one per lane of two vectors (its sides),
// so no product needs a horizontal sum. A unit of a panel is GGUF's unit, transposed:
//
//   half 0 of rows 0..PANEL-1 | half 1 ... | word 0 of rows 0..PANEL-1 | word 1 ...
//
//           halves          words                                weight
//   Q8_0    scale           8 of signed bytes                    scale * code
//   Q4_0    scale           4 of nibbles; low ones come first    scale * (code - 8)
//   Q4_1    scale, minimum  likewise                             scale * code + minimum
//   Q5_0    scale           1 of fifth bits, 4 of nibbles        scale * (code - 16)
//   Q5_1    scale, minimum  likewise                             scale * code + minimum
//   IQ4_NL  scale           4 of nibbles                         scale * LEVELS[code]
//   IQ4_XS  scale, top bits 1 of factors' nibbles, 32 of nibbles scale * factor * LEVELS[code]
//   Q2_K    scale, minimum  4 of factors, 16 of bit pairs        scale * f * code - minimum * g
//   Q3_K    scale           8 of top bits, 16 of pairs, 3 of factors    scale * factor * (code - 4)
//   Q4_K    scale, minimum  3 of factors, 32 of nibbles          scale * f * code - minimum * g
//   Q5_K    scale, minimum  3 of factors, 8 of top bits, 32 of nibbles  likewise
//   Q6_K    scale           32 of nibbles, 16 of top pairs, 4 of factors
//                                                                scale * factor * (code - 32)
//   TQ2_0   scale           16 of bit pairs                      scale * (code - 1)
//   IQ3_NIBBLES  scale      1 of factors, 32 of nibbles          scale * factor * (2 * code - 15)
//   Q1_0    scale           4 of bits                            scale * (2 * code - 1)
//   Q2_0    scale           4 of bit pairs                       scale * (code - 1)
//   MXFP4   a byte: E8M0    4 of nibbles                         scale * E2M1[code]
//   NVFP4                   1 of E4M3 scales, 8 of nibbles       scale * E2M1[code]
//   F32     32 words        F16  32 halves        BF16  16 words, of two columns each
//
// Q2_K, Q3_K and Q6_K have a factor for every 16 columns, and NVFP4 a scale. The formats that are
// missing here are in codebooks.h.
#pragma once

enum { SIDES = 2, PANEL = SIDES * LANES, QUADS = BLOCK / 4 };

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

// Twice each value of E2M1, plus 16.
static const int8_t FP4_LEVELS[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

// BLOCK columns of a panel.
typedef struct {
    const uint8_t *unit;
    size_t index; // within the unit
} block_t;

INLINE block_t block_at(format_t format, const uint8_t *panel, unsigned block) {
    return (block_t){panel + PANEL * row_bytes(format, block), block % unit_of(format).blocks};
}

INLINE size_t half_at(int half, int side) { return 2 * (half * PANEL + side * LANES); }

INLINE size_t word_at(format_t format, size_t word, int side) {
    return PANEL * unit_of(format).header + 4 * (word * PANEL + side * LANES);
}

INLINE vu load_word(format_t format, block_t block, size_t word, int side) {
    return (vu)vi_load(block.unit + word_at(format, word, side));
}

INLINE void store_word(format_t format, uint8_t *unit, size_t word, int side, vu x) {
    vi_store(unit + word_at(format, word, side), (vi)x);
}

INLINE vu move_bits(vu word, int from, int to) {
    return word >> MAX(from - to, 0) << MAX(to - from, 0);
}

// Takes `amount` from each byte, with no borrow between them.
INLINE vi bytes_less(vu codes, unsigned amount) {
    return (vi)((codes + 0x01010101 * (128 - amount)) ^ 0x80808080);
}

INLINE bool stores_words_first(format_t f) { // in the file
    return f == Q2_K || f == Q3_K || f == Q6_K || f == TQ1_0 || f == TQ2_0;
}

// How much larger the unpacked codes are than what they stand for.
INLINE int bias_of(format_t f) {
    if (f == Q4_0 || f == TQ2_0 || f == Q1_0 || f == Q2_0) return 8;
    return f == Q5_0 || f == MXFP4 || f == NVFP4 ? 16 : f == Q3_K || f == Q6_K ? 32 : 0;
}

INLINE bool has_unsigned_codes(format_t f) { return bias_of(f) || f == Q4_1 || reads_supers(f); }

INLINE bool has_minimum(format_t f) {
    return f == Q4_1 || f == Q5_1 || f == Q2_K || f == Q4_K || f == Q5_K || f == IQ3_NIBBLES ||
           has_codebook(f);
}

// The factors that a block has.
INLINE int parts_of(format_t f) {
    return f == Q2_K || f == Q3_K || f == Q6_K || f == NVFP4 || has_codebook(f) ? 2 : 1;
}

// What the sum over a part lacks, given how the instruction set takes its codes.
INLINE vi offset_of(format_t format, const quantized_t *x, int part) {
    if (!has_unsigned_codes(format)) return bytes_start(x->offset_128);
    if (parts_of(format) == 1)
        return vi_set(bias_of(format) == 16 ? x->offset_16 : bias_of(format) ? x->offset_8 : 0);
    const vi whole = vi_set(x->offset_16), first = vi_set(x->half_offset_16);
    return !part ? first : NARROW_SUMS ? (vi)((vs)whole - (vs)first) : whole - first;
}

// Exchanges the bits of `mask` with those that lie `distance` above them.
INLINE vu swap_bits(vu word, uint32_t mask, int distance) {
    const vu differing = (word ^ word >> distance) & mask;
    return word ^ differing ^ differing << distance;
}

// Moves bit 4 * quad + i to bit 8 * i + quad.
INLINE vu bits_by_quad(vu bits) {
    bits = swap_bits(swap_bits(bits, 0x22222222, 1), 0x0a0a0a0a, 3);
    bits = swap_bits(swap_bits(bits, 0x00cc00cc, 6), 0x0000f0f0, 12);
    return bits;
}

// Moves bit 8 * group + 4 * quad + i to bit 8 * i + 4 * quad + group.
INLINE vu bits_by_group(vu bits) {
    return swap_bits(swap_bits(bits, 0x00aa00aa, 7), 0x0000cccc, 14);
}

// The same for groups of seven bits. The top nibble stays, in the place of the eighth ones.
INLINE vu sevens_by_group(vu bits) {
    vu bytes = {0};
    UNROLLED (group, 4) bytes |= (bits << group & 0x7fu << 8 * group);
    return bits_by_group(bytes) | (bits & 0xf0000000);
}

// Moves bits within a unit, so that a shift and a mask give the four columns of a quad a byte each.
INLINE void rearrange_unit(format_t format, uint8_t *unit) {
#define WORD(i) load_word(format, (block_t){unit, 0}, i, side)
#define SET(i, x) store_word(format, unit, i, side, x)
#pragma GCC unroll 1
    for (int side = 0; side < SIDES; side++) {
        if (format == Q5_0 || format == Q5_1) SET(0, bits_by_quad(WORD(0)));
        if (format == NVFP4) SET(0, WORD(0) & (vu)((vb)WORD(0) != 0x7f)); // as llama.cpp reads NaN
#pragma GCC unroll 1
        for (int b = 0; b < unit_of(format).blocks; b++) {
            if (format == Q1_0) SET(b, bits_by_quad(WORD(b)));
            if (format == Q2_0)
                UNROLLED (i, 2)
                    SET(2 * b + i,
                        swap_bits(swap_bits(WORD(2 * b + i), 0x00cc00cc, 6), 0x0000f0f0, 12));
            if (format == IQ2_XXS) SET(2 * b + 1, sevens_by_group(WORD(2 * b + 1)));
            if (format == IQ2_S) SET(8 + b, bits_by_group(WORD(8 + b)));
            if (format == IQ3_XXS) SET(16 + b, sevens_by_group(WORD(16 + b)));
            if (format == IQ3_S) SET(18 + b, bits_by_group(WORD(18 + b)));
            if (format != IQ2_XS) continue;
            // From four halves, each a 9-bit index and seven signs, to the layout of IQ2_XXS.
            vu indices = {0}, signs = {0}, ninth = {0};
            UNROLLED (group, 4) {
                const vu half = WORD(2 * b + group / 2) >> group % 2 * 16;
                indices |= (half & 0xff) << 8 * group;
                ninth |= (half & 0x100) << (20 + group);
                signs |= (half >> 9 & 0x7f) << 8 * group;
            }
            SET(2 * b, indices);
            SET(2 * b + 1, bits_by_group(signs) | ninth);
        }
    }
#undef SET
#undef WORD
}

// The factors of a K-quant's scale or minimum for parts 4 * word to 4 * word + 3, a signed byte
// each.
INLINE vu four_factors(format_t format, block_t block, bool minimum, unsigned word, int side) {
#define WORD(i) load_word(format, block, i, side)
    switch (format) {
    case Q2_K: return WORD(word) >> 4 * minimum & 0x0f0f0f0f;
    case Q3_K: {
        vu low = WORD(24 + word % 2) >> (int)(word / 2 * 4) & 0x0f0f0f0f;
        return (vu)bytes_less(low | (WORD(26) >> (int)(2 * word) & 0x03030303) << 4, 32);
    }
    case Q6_K: return WORD(48 + word);
    case IQ3_NIBBLES: return (WORD(0) >> (int)(4 * word) & 0x0f0f0f0f) << 1 | 0x01010101;
    default:
        if (!word) return WORD(minimum) & 0x3f3f3f3f;
        return (WORD(2) >> 4 * minimum & 0x0f0f0f0f) | (WORD(minimum) >> 2 & 0x30303030);
    }
#undef WORD
}

INLINE vi factor_of(format_t format, block_t block, bool minimum, int part, int side) {
    const unsigned i = block.index * parts_of(format) + part;
    if (format != IQ4_XS)
        return signed_byte(four_factors(format, block, minimum, i / 4, side), i % 4);
    vu high = vu_load_halves(block.unit + half_at(1, side)) >> (int)(2 * i) & 3;
    return (vi)((load_word(format, block, 0, side) >> (int)(4 * i) & 15) | high << 4) - 32;
}

// Half of each unsigned E4M3 number. The second term is the less for the subnormal ones.
INLINE vf half_of_e4m3(vu bytes) {
    const vf normal = (vf)(((bytes & 0x7f) << 20) + (119 << 23));
    return vf_min(normal, vf_fma(normal, vf_set(2), vf_set(-0x1p-7f)));
}

// The numbers that a unit's factors multiply.
INLINE vf unit_scale(format_t format, const uint8_t *unit, int side) {
    const vf scale = vf_load_f16(unit + half_at(0, side));
    if (format == Q1_0 || format == Q2_0) return scale / 8; // their codes are 8 times as large
    return format == IQ3_NIBBLES ? scale * 2 : scale;
}

INLINE vf unit_minimum(format_t format, const uint8_t *unit, int side) {
    if (format == IQ3_NIBBLES) return unit_scale(format, unit, side) * -7.5f;
    const vf minimum = vf_load_f16(unit + half_at(1, side));
    return reads_supers(format) ? -minimum : minimum;
}

INLINE vf unpack_scale(format_t format, block_t block, int part, int side) {
    if (format == MXFP4) return (vf)(((vu)vi_load_i8(block.unit + side * LANES) & 255) << 23) / 2;
    if (format == NVFP4)
        return half_of_e4m3(load_word(format, block, 0, side) >>
                            (int)(16 * block.index + 8 * part));
    vf scale = unit_scale(format, block.unit, side);
    if (!reads_supers(format) && format != IQ4_XS) return scale;
    return scale * vi_to_float(factor_of(format, block, false, part, side));
}

INLINE vf unpack_minimum(format_t format, block_t block, int part, int side) {
    vf minimum = unit_minimum(format, block.unit, side);
    if (unit_of(format).blocks == 1) return minimum;
    return minimum * vi_to_float(factor_of(format, block, true, part, side));
}

// Ways to spread codes over bytes. Each gives columns 4 * quad to 4 * quad + 3 of a block.
// Four words hold a block: its first half in the low nibbles.
INLINE vu own_nibbles(format_t format, block_t block, size_t first, int quad, int side) {
    return load_word(format, block, first + quad % 4, side) >> quad / 4 * 4 & 0x0f0f0f0f;
}

// Eight words hold 8 / `bits` blocks, each in its own bits of every byte; they move to bit `to`.
INLINE vu shared_bits(format_t format, block_t block, size_t first, int bits, int to, int quad,
                      int side) {
    const size_t at = block.index * bits;
    vu word = load_word(format, block, first + at / 8 * 8 + quad, side);
    return move_bits(word, at % 8, to) & 0x01010101u * ((1u << bits) - 1) << to;
}

// One word holds a block's bits; they move to bit 4.
INLINE vu own_bits(format_t format, block_t block, size_t word, int quad, int side) {
    return move_bits(load_word(format, block, word, side), quad, 4) & 0x10101010;
}

// The codes of columns 4 * quad to 4 * quad + 3, a byte each.
INLINE vi unpack_codes(format_t format, block_t block, int quad, int side) {
#define SHARED(first, bits, to) shared_bits(format, block, first, bits, to, quad, side)
    switch (format) {
    case Q4_0:
    case Q4_1: return (vi)own_nibbles(format, block, 0, quad, side);
    case Q5_0:
    case Q5_1:
        return (vi)(own_nibbles(format, block, 1, quad, side) |
                    own_bits(format, block, 0, quad, side));
    case Q1_0: return (vi)own_bits(format, block, block.index, quad, side);
    case Q2_0: {
        const vu pairs = load_word(format, block, 2 * block.index + quad / 4, side);
        return (vi)(move_bits(pairs, quad % 4 * 2, 3) & 0x18181818);
    }
    case MXFP4: return vi_look_up(FP4_LEVELS, (vi)own_nibbles(format, block, 0, quad, side));
    case NVFP4: { // two words hold a part: its first half in the low nibbles
        const vu word =
            load_word(format, block, 1 + 4 * block.index + quad / 4 * 2 + quad % 2, side);
        return vi_look_up(FP4_LEVELS, (vi)(word >> quad / 2 % 2 * 4 & 0x0f0f0f0f));
    }
    case IQ4_NL: return vi_look_up(IQ4_LEVELS, (vi)own_nibbles(format, block, 0, quad, side));
    case IQ4_XS:
        return vi_look_up(IQ4_LEVELS,
                          (vi)own_nibbles(format, block, 1 + 4 * block.index, quad, side));
    case Q2_K: return (vi)SHARED(4, 2, 0);
    case Q3_K: return (vi)((SHARED(8, 2, 0) | SHARED(0, 1, 2)) + 0x1c1c1c1c);
    case Q4_K: return (vi)SHARED(3, 4, 0);
    case IQ3_NIBBLES: return (vi)SHARED(1, 4, 0);
    case Q5_K: return (vi)(SHARED(11, 4, 0) | SHARED(3, 1, 4));
    case Q6_K: {
        size_t half = block.index / 4, i = block.index % 4;
        vu low = load_word(format, block, 16 * half + i % 2 * 8 + quad, side) >> (int)(i / 2 * 4);
        return (vi)((low & 0x0f0f0f0f) | SHARED(32, 2, 4));
    }
    case TQ2_0: return (vi)(SHARED(0, 2, 0) + 0x07070707);
    default: return (vi)load_word(format, block, quad, side);
    }
#undef SHARED
}

INLINE vf unpack_column(format_t format, block_t block, int column, int side) {
    if (format == F32) return (vf)load_word(format, block, column, side);
    if (format == F16) return vf_load_f16(block.unit + half_at(column, side));
    if (format == BF16) {
        vu pair = load_word(format, block, column / 2, side);
        return (vf)(column % 2 ? pair & 0xffff0000 : pair << 16);
    }
    const int part = column * parts_of(format) / BLOCK;
    vi codes = signed_byte((vu)unpack_codes(format, block, column / 4, side), column % 4);
    vf weights = unpack_scale(format, block, part, side) * vi_to_float(codes - bias_of(format));
    return has_minimum(format) ? weights + unpack_minimum(format, block, part, side) : weights;
}

// Runs CALL(format) with the format as a constant, so that the call is compiled for each.
#define FORMAT_CASE(name, ...)                                                                     \
    case name: CALL(name); break;
#define WITH_CONSTANT(format, EACH)                                                                \
    switch (format) { EACH(FORMAT_CASE) default : __builtin_unreachable(); }
