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
//   F32     32 words        F16  32 halves        BF16  16 words, of two columns each
//
// Q2_K, Q3_K and Q6_K have a factor for every 16 columns, the others for every 32.
#pragma once

enum { SIDES = 2, PANEL = SIDES * LANES, QUADS = BLOCK / 4, MAX_PARTS = 2 };

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

// BLOCK columns of a panel.
typedef struct {
    const uint8_t *unit;
    unsigned index; // within the unit
} block_t;

INLINE block_t block_at(format_t format, const uint8_t *panel, unsigned block) {
    return (block_t){panel + PANEL * row_bytes(format, block), block % unit_of(format).blocks};
}

INLINE size_t half_at(int half, int side) { return 2 * (half * PANEL + side * LANES); }

INLINE size_t word_at(format_t format, size_t word, int side) {
    return half_at(unit_of(format).halves, 0) + 4 * (word * PANEL + side * LANES);
}

INLINE vu load_word(format_t format, block_t block, size_t word, int side) {
    return (vu)vi_load(block.unit + word_at(format, word, side));
}

// A word with its bits from `bit` on moved to the bottom; `bit` may run on into later words.
INLINE vu load_bits(format_t format, block_t block, size_t word, unsigned bit, int side) {
    return load_word(format, block, word + bit / 32, side) >> (int)(bit % 32);
}

INLINE vi signed_byte(vu word, int byte) { return (vi)(word << (24 - 8 * byte)) >> 24; }

// Takes `amount` from each byte, with no borrow between them.
INLINE vi bytes_less(vu codes, unsigned amount) {
    return (vi)((codes + 0x01010101 * (128 - amount)) ^ 0x80808080);
}

INLINE bool stores_words_first(format_t f) { // in the file
    return f == Q2_K || f == Q3_K || f == Q6_K || f == TQ2_0;
}

INLINE bool less_eight(format_t f) { return f == Q4_0 || f == Q3_K || f == TQ2_0; } // as unpacked
INLINE bool has_nibbles(format_t f) { return less_eight(f) || f == Q4_1 || f == Q2_K || f == Q4_K; }

INLINE bool has_minimum(format_t f) {
    return f == Q4_1 || f == Q5_1 || f == Q2_K || f == Q4_K || f == Q5_K;
}

INLINE int parts_of(format_t f) {
    return f == Q2_K || f == Q3_K || f == Q6_K ? 2 : 1;
} // of a block

// -128 * the sum of the activations' codes in a part of a block.
INLINE int32_t part_offset_128(format_t format, const quantized_t *x, int part) {
    if (parts_of(format) == 1) return x->offset_128;
    return part ? (int32_t)((uint32_t)x->offset_128 - x->half_offset_128) : x->half_offset_128;
}

// What the sum over a part of a block lacks, given how the instruction set takes its codes.
INLINE int32_t offset_of(format_t format, const quantized_t *x, int part) {
    if (!has_nibbles(format)) return part_offset_128(format, x, part);
    if (!less_eight(format)) return 0;
    return parts_of(format) == 1 ? x->offset_8 : part_offset_128(format, x, part) >> 4;
}

// The sum of the activations in a part of a block.
INLINE float total_of(format_t format, const quantized_t *x, int part) {
    return parts_of(format) == 1 ? x->total : x->scale * -(part_offset_128(format, x, part) >> 7);
}

// The word of fifth bits holds column 4 * quad + i in bit 8 * i + quad, as the codes want it.
INLINE void rearrange_unit(format_t format, uint8_t *unit) {
    if (format != Q5_0 && format != Q5_1) return;
    UNROLLED (side, SIDES) {
        vu bits = (vu)vi_load(unit + word_at(format, 0, side));
        vu out = {0};
        UNROLLED (quad, QUADS) out |= ((bits >> 4 * quad & 15) * 0x00204081 & 0x01010101) << quad;
        vi_store(unit + word_at(format, 0, side), (vi)out);
    }
}

// Six bits from the twelve bytes of Q4_K and Q5_K: of the scale (0) or of the minimum (1).
INLINE vu six_bit_factor(format_t format, block_t block, int which, int side) {
    vu byte = load_bits(format, block, which, block.index % 4 * 8, side);
    if (block.index < 4) return byte & 63;
    return (load_bits(format, block, 2, block.index % 4 * 8 + 4 * which, side) & 15) |
           (byte >> 2 & 48);
}

INLINE vi scale_factor(format_t format, block_t block, int part, int side) {
    const unsigned i = block.index, j = 2 * i + part;
    switch (format) {
    case Q2_K: return (vi)(load_bits(format, block, 0, 8 * j, side) & 15);
    case Q3_K: {
        vu low = load_bits(format, block, 24, j % 8 * 8 + j / 8 * 4, side) & 15;
        return (vi)(low | (load_bits(format, block, 26, j % 4 * 8 + j / 4 * 2, side) & 3) << 4) -
               32;
    }
    case Q6_K: return signed_byte(load_word(format, block, 48 + i / 2, side), j % 4);
    case IQ4_XS: {
        vu high = vu_load_halves(block.unit + half_at(1, side)) >> (int)(2 * i) & 3;
        return (vi)((load_bits(format, block, 0, 4 * i, side) & 15) | high << 4) - 32;
    }
    default: return (vi)six_bit_factor(format, block, 0, side);
    }
}

INLINE vf unpack_scale(format_t format, block_t block, int part, int side) {
    vf scale = vf_load_f16(block.unit + half_at(0, side));
    if (unit_of(format).blocks == 1 || format == TQ2_0) return scale;
    return scale * vi_to_float(scale_factor(format, block, part, side));
}

INLINE vf unpack_minimum(format_t format, block_t block, int part, int side) {
    vf minimum = vf_load_f16(block.unit + half_at(1, side));
    if (unit_of(format).blocks == 1) return minimum;
    vu factor = format == Q2_K
                    ? load_bits(format, block, 0, 16 * block.index + 8 * part + 4, side) & 15
                    : six_bit_factor(format, block, 1, side);
    return -minimum * vi_to_float((vi)factor);
}

// Ways to spread codes over bytes. Each gives columns 4 * quad to 4 * quad + 3 of a block.
// Four words hold a block: its first half in the low nibbles.
INLINE vu own_nibbles(format_t format, block_t block, size_t first, int quad, int side) {
    return load_word(format, block, first + quad % 4, side) >> quad / 4 * 4 & 0x0f0f0f0f;
}

// Eight words hold 8 / `bits` blocks, each in its own bits of every byte.
INLINE vu shared_bits(format_t format, block_t block, size_t first, int bits, int quad, int side) {
    const unsigned at = block.index * bits;
    vu word = load_word(format, block, first + at / 8 * 8 + quad, side);
    return word >> (int)(at % 8) & 0x01010101u * ((1u << bits) - 1);
}

INLINE vu five_bits(format_t format, block_t block, int quad, int side) {
    vu fifth = load_word(format, block, 0, side);
    fifth = quad < 4 ? fifth << (4 - quad) : fifth >> (quad - 4);
    return own_nibbles(format, block, 1, quad, side) | (fifth & 0x10101010);
}

// The codes of columns 4 * quad to 4 * quad + 3, a byte each: nibbles, or else signed.
INLINE vi unpack_codes(format_t format, block_t block, int quad, int side) {
#define SHARED(first, bits) shared_bits(format, block, first, bits, quad, side)
    switch (format) {
    case Q4_0:
    case Q4_1: return (vi)own_nibbles(format, block, 0, quad, side);
    case Q5_0: return bytes_less(five_bits(format, block, quad, side), 16);
    case Q5_1: return (vi)five_bits(format, block, quad, side);
    case IQ4_NL: return vi_look_up(IQ4_LEVELS, (vi)own_nibbles(format, block, 0, quad, side));
    case IQ4_XS:
        return vi_look_up(IQ4_LEVELS,
                          (vi)own_nibbles(format, block, 1 + 4 * block.index, quad, side));
    case Q2_K: return (vi)SHARED(4, 2);
    case Q3_K: return (vi)((SHARED(8, 2) | SHARED(0, 1) << 2) + 0x04040404);
    case Q4_K: return (vi)SHARED(3, 4);
    case Q5_K: return (vi)(SHARED(11, 4) | SHARED(3, 1) << 4);
    case Q6_K: {
        size_t half = block.index / 4, i = block.index % 4;
        vu low = load_word(format, block, 16 * half + i % 2 * 8 + quad, side) >> (int)(i / 2 * 4);
        return bytes_less((low & 0x0f0f0f0f) | SHARED(32, 2) << 4, 32);
    }
    case TQ2_0: return (vi)(SHARED(0, 2) + 0x07070707);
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
    vf weights = unpack_scale(format, block, part, side) *
                 vi_to_float(less_eight(format) ? codes - 8 : codes);
    return has_minimum(format) ? weights + unpack_minimum(format, block, part, side) : weights;
}

// Runs CALL(format) with the format as a constant, so that the call is compiled for each.
#define FORMAT_CASE(name, ...)                                                                     \
    case name: CALL(name); break;
#define WITH_CONSTANT(format)                                                                      \
    switch (format) { EACH_FORMAT(FORMAT_CASE) }
