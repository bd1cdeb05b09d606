// How each weight format unpacks. A panel is PANEL rows, one per lane of two vectors (its sides),
// so no product needs a horizontal sum. A block of a panel is GGUF's block, transposed:
//
//   half 0 of rows 0..PANEL-1 | half 1 ... | word 0 of rows 0..PANEL-1 | word 1 ...
//
//   Q8_0  scale | 8 words of 4 signed bytes                  weight = scale * code
//   Q4_0  scale | 4 words; low nibbles are columns 0..15     weight = scale * (code - 8)
//   Q4_1  scale, minimum | 4 words, likewise                 weight = scale * code + minimum
//   F32   32 words       F16  32 halves       BF16  16 words, of two columns each
#pragma once

enum { SIDES = 2, PANEL = SIDES * LANES, QUADS = BLOCK / 4 };

INLINE size_t half_at(int half, int side) { return 2 * (half * PANEL + side * LANES); }

INLINE size_t word_at(format_t format, int word, int side) {
    return half_at(block_halves(format), 0) + 4 * (word * PANEL + side * LANES);
}

INLINE bool has_nibbles(format_t format) { return format == Q4_0 || format == Q4_1; }
INLINE bool has_minimum(format_t format) { return format == Q4_1; }

// What the sum over a block of nibbles lacks.
INLINE int32_t nibble_offset(format_t format, const quantized_t *x) {
    return format == Q4_0 ? x->offset_8 : 0;
}

INLINE vf unpack_scale(const uint8_t *block, int side) {
    return vf_load_f16(block + half_at(0, side));
}

INLINE vf unpack_minimum(const uint8_t *block, int side) {
    return vf_load_f16(block + half_at(1, side));
}

// The codes of columns 4 * quad to 4 * quad + 3, a byte each.
INLINE vi unpack_codes(format_t format, const uint8_t *block, int quad, int side) {
    if (!has_nibbles(format)) return vi_load(block + word_at(format, quad, side));
    vu both = (vu)vi_load(block + word_at(format, quad % 4, side));
    return (vi)((quad < 4 ? both : both >> 4) & 0x0f0f0f0f);
}

INLINE vf unpack_column(format_t format, const uint8_t *block, int column, int side) {
    if (format == F32) return vf_load(block + word_at(format, column, side));
    if (format == F16) return vf_load_f16(block + half_at(column, side));
    if (format == BF16) {
        vu pair = (vu)vi_load(block + word_at(format, column / 2, side));
        return (vf)(column % 2 ? pair & 0xffff0000 : pair << 16);
    }
    vi codes =
        (vi)((vu)unpack_codes(format, block, column / 4, side) << (24 - column % 4 * 8)) >> 24;
    vf weights = unpack_scale(block, side) * vi_to_float(format == Q4_0 ? codes - 8 : codes);
    return has_minimum(format) ? weights + unpack_minimum(block, side) : weights;
}

// Calls `function(format, ...)` with the format as a constant, so that it is compiled for each.
#define FORMAT_CASE(name, halves, words)                                                           \
    case name: CALL(name); break;
#define WITH_CONSTANT(format)                                                                      \
    switch (format) { EACH_FORMAT(FORMAT_CASE) }
