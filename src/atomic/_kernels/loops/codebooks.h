// Unpacks the formats that store several weights as one number: TQ1_0 five digits in base 3, and
// the IQ types the index of four or eight magnitudes in a grid. A weight is scale * factor * (code
// - bias).
//
// A group is 8 columns. After `rearrange_unit`, the words that block b reads are:
//
//            low 8 bits of indices   their high bits   signs     factor = 1 + 2 *
//   IQ1_S    b                       half b of 8..11   one, there   3 bits there
//   IQ1_M    b                       half b of 8..11   four, there  2 × 3 bits of 12, 13
//   IQ2_XXS  2b                                        2b + 1       its top nibble
//   IQ2_XS   2b                      top of 2b + 1     2b + 1       2 nibbles of 16, 17
//   IQ2_S    b                       byte b of 16, 17  8 + b        2 nibbles of 18, 19
//   IQ3_XXS  2b, 2b + 1                                16 + b       its top nibble
//   IQ3_S    2b, 2b + 1              byte b of 16, 17  18 + b       nibble b of 26
//
// An XS or XXS type stores seven signs of a group, and the eighth makes their parity even. IQ1's
// "signs" are those of a shift by an eighth of a step. A grid's entry has 16 bits, and holds the
// rank of each magnitude: for columns 0 to 7 from bit 0, 8, 2, 10, 4, 12, 6, 14, or for IQ3's
// columns 0 to 3 from bit 0, 8, 4, 12.
#pragma once

INLINE bool is_iq1(format_t f) { return f == IQ1_S || f == IQ1_M; }
INLINE bool is_iq3(format_t f) { return f == IQ3_XXS || f == IQ3_S; }

INLINE bool has_wide_codes(format_t f) {
    return f == IQ2_XXS || f == IQ2_XS || f == IQ2_S || f == IQ3_XXS;
}

INLINE int grid_size(format_t f) {
    return is_iq1(f) ? 2048 : f == IQ2_S ? 1024 : f == IQ2_XS || f == IQ3_S ? 512 : 256;
}

INLINE int codebook_bias(format_t f) { return has_wide_codes(f) ? 64 : 16; }

// The codes, by 8 * sign + rank. IQ3_S has those of IQ3_NIBBLES.
INLINE const int8_t *levels_of(format_t f) {
    static const int8_t IQ1[16] = {16 - 7, 16 + 1, 16 + 9, [8] = 16 - 9, 16 - 1, 16 + 7};
    static const int8_t IQ2[16] = {64 + 8, 64 + 25, 64 + 43, [8] = 64 - 8, 64 - 25, 64 - 43};
    static const int8_t XXS[16] = {68, 76, 84, 92, 100, 108, 116, 126,
                                   60, 52, 44, 36, 28,  20,  12,  2};
    static const int8_t S[16] = {8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 4, 3, 2, 1, 0};
    return is_iq1(f) ? IQ1 : f == IQ3_XXS ? XXS : f == IQ3_S ? S : IQ2;
}

#define WORD(i) load_word(format, (block_t){unit, 0}, i, side)
// Item i, in the low bits, of those that are `bits` wide and fill the words from `first` on.
#define ITEM(first, bits, i) (WORD((first) + (i) * (bits) / 32) >> (int)((i) * (bits) % 32))

// How many words hold a block's indices, or their entries, at 16 bits each.
INLINE int pairs_of(format_t f) { return is_iq3(f) ? 4 : 2; }

// Indices i and i + 2 of a block, where i = pair / 2 * 4 + pair % 2.
INLINE vu index_pair(format_t format, const uint8_t *unit, size_t b, int pair, int side) {
    const int i = pair / 2 * 4 + pair % 2;
    const size_t word = is_iq1(format) || format == IQ2_S ? b : 2 * b + pair / 2;
    const vu low = WORD(word) >> pair % 2 * 8 & 0x00ff00ff;
    if (format == IQ2_XXS || format == IQ3_XXS) return low;
    const int pitch = format == IQ1_M ? 4 : format == IQ1_S ? 3 : format == IQ2_S ? 2 : 1;
    const vu high = is_iq1(format)     ? ITEM(8, 16, b)
                    : format == IQ2_XS ? WORD(2 * b + 1) >> 28
                                       : ITEM(16, 8, b);
    const uint32_t mask = grid_size(format) - 256;
    return low | (move_bits(high, i * pitch, 8) & mask) |
           (move_bits(high, (i + 2) * pitch, 24) & mask << 16);
}

// Bit g of each nibble is a sign of group g: for column i of a quad in byte i, the first quad's
// low.
INLINE vu signs_of(format_t format, const uint8_t *unit, size_t b, int side) {
    if (format == IQ1_S) return (vu)((vi)(ITEM(8, 16, b) << 16) >> 31);
    if (format == IQ1_M) {
        const vu spaced = ITEM(8, 16, b) >> 3 & 0x1111, twos = spaced | spaced >> 3;
        return ((twos | twos >> 6) & 15) * 0x11111111;
    }
    if (format == IQ2_S || format == IQ3_S) return WORD((format == IQ2_S ? 8 : 18) + b);
    const vu seven = WORD(format == IQ3_XXS ? 16 + b : 2 * b + 1) & 0x0fffffff;
    vu parity = seven ^ seven << 16;
    parity ^= parity << 8;
    return seven | ((parity ^ parity << 4) & 0xf0000000);
}

INLINE vu codebook_factor(format_t format, const uint8_t *unit, int part, int side) {
    const int b = part / 2;
    switch (format) {
    case IQ1_S: return (ITEM(8, 16, b) >> 11 & 14) | 1;
    case IQ1_M: return (ITEM(12, 16, part / 4) >> part % 4 * 3 << 1 & 14) | 1;
    case IQ2_XXS: return WORD(2 * b + 1) >> 27 | 1;
    case IQ2_XS: return (ITEM(16, 4, part) << 1 & 30) | 1;
    case IQ2_S: return (ITEM(18, 4, part) << 1 & 30) | 1;
    default: return WORD(16 + b) >> 27 | 1;
    }
}

INLINE vf codebook_scale(format_t format, const uint8_t *unit, int side) {
    const float step = format == IQ3_XXS ? .25f : .125f;
    if (format != IQ1_M) return vf_load_f16(unit + half_at(0, side)) * step;
    vu bits = {0}; // a nibble from the top of each half that holds factors
    UNROLLED (i, 4) bits |= (ITEM(12, 16, i) >> 12 & 15) << 4 * i;
    const vh halves = __builtin_convertvector(bits, vh);
    return vf_load_f16(&halves) * step;
}

// A byte is a fraction of 256, whose digits in base 3 come out as it is tripled. Words 0 to 7 hold
// five digits of 32 columns each, 8 to 11 five of 16, and word 12 four of 4.
INLINE void unpack_digits(const uint8_t *unit, vi codes[][SIDES]) {
    typedef uint8_t vbytes __attribute__((vector_size(sizeof(vb)))); // which may wrap around
    const format_t format = TQ1_0;
    UNROLLED (run, 3) {
        const int words = run == 2 ? 1 : 8 >> run, first = run == 2 ? 12 : 8 * run;
#pragma GCC unroll 1
        for (int i = 0; i < words; i++)
            UNROLLED (side, SIDES) {
                vb fraction = (vb)(WORD(first + i) ^ 0x80808080); // less 128, which tripling keeps
                UNROLLED (digit, 5 - run / 2) {
                    codes[5 * first + digit * words + i][side] =
                        (vi)(-(fraction > 85 - 128) - (fraction > 170 - 128));
                    fraction = (vb)((vbytes)fraction * 3);
                }
            }
    }
}

// A block's codes from its entries, which are laid out as its indices were.
INLINE void unpack_entries(format_t format, vi entries[][SIDES], vu signs, int side,
                           vi codes[][SIDES]) {
    UNROLLED (i, 2) {
        vu first, last; // two groups' ranks, a nibble each: of the first and last half of each quad
        if (is_iq3(format)) {
            const vu even = (vu)entries[2 * i][side], odd = (vu)entries[2 * i + 1][side];
            first = (even & 0x0f0f0f0f) | (odd << 4 & 0xf0f0f0f0);
            last = (even >> 4 & 0x0f0f0f0f) | (odd & 0xf0f0f0f0);
        } else {
            first = (vu)entries[i][side] & 0x33333333;
            last = (vu)entries[i][side] >> 2 & 0x33333333;
        }
        UNROLLED (j, 2) {
            const int group = is_iq3(format) ? 2 * i + j : i + 2 * j;
            const vu ranks = j ? first >> 16 | (last & 0xffff0000) : (first & 0xffff) | last << 16;
            const vu nibbles = ranks | (signs << (3 - group) & 0x88888888);
            UNROLLED (quad, 2)
                codes[2 * group + quad][side] =
                    vi_look_up(levels_of(format), (vi)(nibbles >> 4 * quad & 0x0f0f0f0f));
        }
    }
}

// The look-ups run some blocks ahead, so that the scalar and the vector units work at once.
INLINE void unpack_grid(format_t format, const uint8_t *unit, const uint16_t *grid,
                        vi codes[][SIDES]) {
    const int pairs = pairs_of(format);
    const size_t ahead = 2;
    vi entries[SUPER_BLOCKS * 4][SIDES];
#pragma GCC unroll 1
    for (size_t b = 0; b < SUPER_BLOCKS; b++)
        UNROLLED (side, SIDES)
            UNROLLED (pair, pairs)
                entries[b * pairs + pair][side] = (vi)index_pair(format, unit, b, pair, side);
#pragma GCC unroll 1
    for (size_t next = 0; next < SUPER_BLOCKS + ahead; next++) {
        if (next < SUPER_BLOCKS)
            look_up_halves(grid, grid_size(format), entries[next * pairs], pairs * SIDES);
        if (next < ahead) continue;
        const size_t b = next - ahead;
        UNROLLED (side, SIDES)
            unpack_entries(format, entries + b * pairs, signs_of(format, unit, b, side), side,
                           codes + b * QUADS);
    }
}

// Writes a unit of a panel in the format that it is `packed_as`.
INLINE void transcode_unit(format_t format, const uint8_t *unit, const uint16_t *grid,
                           uint8_t *out) {
    const int bits = format == TQ1_0 ? 2 : 4, first = format == IQ3_S; // a code's, and their words'
    vi codes[SUPER / 4][SIDES];
    if (format == TQ1_0)
        unpack_digits(unit, codes);
    else
        unpack_grid(format, unit, grid, codes);
    memcpy(out, unit, half_at(1, 0));
#pragma GCC unroll 1
    for (int side = 0; side < SIDES; side++) {
        if (format == IQ3_S) { // block b's factor goes to byte b % 4, the first four low
            const vu factors = swap_bits(swap_bits(WORD(26), 0x0000ff00, 8), 0x00f000f0, 4);
            store_word(IQ3_NIBBLES, out, 0, side, factors);
        }
#pragma GCC unroll 1
        for (int word = 0; word < SUPER * bits / 32; word++) { // as `shared_bits` reads them
            vu shared = {0};
            UNROLLED (i, 8 / bits)
                shared |= (vu)codes[(word / 8 * (8 / bits) + i) * QUADS + word % 8][side]
                          << i * bits;
            store_word(packed_as(format), out, first + word, side, shared);
        }
    }
}

#undef ITEM
#undef WORD
