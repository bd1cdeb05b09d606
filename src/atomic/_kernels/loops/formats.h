// How each weight format unpacks. A panel is PANEL rows, one per lane of two vectors (its sides),
// so no product needs a horizontal sum. A unit of a panel is GGUF's unit, transposed:
//
//   half 0 of rows 0..PANEL-1 | half 1 ... | word 0 of rows 0..PANEL-1 | word 1 ...
//
//   Q8_0  scale | 8 words of 4 signed bytes                  weight = scale * code
//   Q4_0  scale | 4 words; low nibbles are columns 0..15     weight = scale * (code - 8)
//   Q4_1  scale, minimum | 4 words, likewise                 weight = scale * code + minimum
//   Q6_K  scale | 32 words of nibbles, 16 of top bit pairs,  weight = scale * factor * (code - 32)
//         4 of signed bytes: a factor for every 16 columns
//   F32   32 words       F16  32 halves       BF16  16 words, of two columns each
#pragma once

enum { SIDES = 2, PANEL = SIDES * LANES, QUADS = BLOCK / 4, MAX_PARTS = 2 };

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

INLINE vi signed_byte(vu word, int byte) { return (vi)(word << (24 - 8 * byte)) >> 24; }

INLINE bool stores_words_first(format_t format) { return format == Q6_K; } // in the file
INLINE bool has_nibbles(format_t format) { return format == Q4_0 || format == Q4_1; }
INLINE bool has_minimum(format_t format) { return format == Q4_1; }
INLINE int parts_of(format_t format) { return format == Q6_K ? 2 : 1; } // scales in a block

// What the sum over a part of a block lacks, given how the instruction set takes its codes.
INLINE int32_t offset_of(format_t format, const quantized_t *x, int part) {
    if (has_nibbles(format)) return format == Q4_0 ? x->offset_8 : 0;
    if (parts_of(format) == 1) return x->offset_128;
    return part ? (int32_t)((uint32_t)x->offset_128 - x->half_offset_128) : x->half_offset_128;
}

INLINE vf unpack_scale(format_t format, block_t block, int part, int side) {
    vf scale = vf_load_f16(block.unit + half_at(0, side));
    if (format != Q6_K) return scale;
    vu factors = load_word(format, block, 48 + block.index / 2, side);
    return scale * vi_to_float(signed_byte(factors, block.index % 2 * 2 + part));
}

INLINE vf unpack_minimum(block_t block, int side) {
    return vf_load_f16(block.unit + half_at(1, side));
}

// The codes of columns 4 * quad to 4 * quad + 3, a byte each: nibbles, or else signed.
INLINE vi unpack_codes(format_t format, block_t block, int quad, int side) {
    if (has_nibbles(format))
        return (vi)(load_word(format, block, quad % 4, side) >> quad / 4 * 4 & 0x0f0f0f0f);
    if (format == Q6_K) {
        size_t half = block.index / 4, i = block.index % 4;
        vu low = load_word(format, block, 16 * half + i % 2 * 8 + quad, side) >> (int)(i / 2 * 4);
        vu high = load_word(format, block, 32 + 8 * half + quad, side) >> (int)(2 * i) << 4;
        vu codes = (low & 0x0f0f0f0f) | (high & 0x30303030);
        return (vi)((codes + 0x60606060) ^ 0x80808080); // each byte - 32, with no borrow
    }
    return (vi)load_word(format, block, quad, side);
}

INLINE vf unpack_column(format_t format, block_t block, int column, int side) {
    if (format == F32) return (vf)load_word(format, block, column, side);
    if (format == F16) return vf_load_f16(block.unit + half_at(column, side));
    if (format == BF16) {
        vu pair = load_word(format, block, column / 2, side);
        return (vf)(column % 2 ? pair & 0xffff0000 : pair << 16);
    }
    vi codes = signed_byte((vu)unpack_codes(format, block, column / 4, side), column % 4);
    vf scale = unpack_scale(format, block, column * parts_of(format) / BLOCK, side);
    vf weights = scale * vi_to_float(format == Q4_0 ? codes - 8 : codes);
    return has_minimum(format) ? weights + unpack_minimum(block, side) : weights;
}

// Runs CALL(format) with the format as a constant, so that the call is compiled for each.
#define FORMAT_CASE(name, ...)                                                                     \
    case name: CALL(name); break;
#define WITH_CONSTANT(format)                                                                      \
    switch (format) { EACH_FORMAT(FORMAT_CASE) }
