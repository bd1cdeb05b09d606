// Formats that store several weights as one number: TQ1_0 five digits in base 3, and the IQ types
// the index of four or eight magnitudes in a grid. Each has only an unpacker, which writes a unit
// as superblocks.h would stage Q2_K: weight = scale * factor * (code - bias). They share the
// product.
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

enum { BLOCK_GROUPS = 4 };

INLINE bool is_iq1(format_t f) { return f == IQ1_S || f == IQ1_M; }
INLINE bool is_iq3(format_t f) { return f == IQ3_XXS || f == IQ3_S; }

INLINE int grid_size(format_t f) {
    return is_iq1(f) ? 2048 : f == IQ2_S ? 1024 : f == IQ2_XS || f == IQ3_S ? 512 : 256;
}

INLINE int codebook_bias(format_t f) { return f == TQ1_0 ? 1 : has_wide_codes(f) ? 64 : 16; }

// The codes, by 8 * sign + rank.
INLINE const int8_t *levels_of(format_t f) {
    static const int8_t IQ1[16] = {16 - 7, 16 + 1, 16 + 9, [8] = 16 - 9, 16 - 1, 16 + 7};
    static const int8_t IQ2[16] = {64 + 8, 64 + 25, 64 + 43, [8] = 64 - 8, 64 - 25, 64 - 43};
    static const int8_t XXS[16] = {68, 76, 84, 92, 100, 108, 116, 126,
                                   60, 52, 44, 36, 28,  20,  12,  2};
    static const int8_t S[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};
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
    case IQ3_XXS: return WORD(16 + b) >> 27 | 1;
    case IQ3_S: return (ITEM(26, 4, b) << 1 & 30) | 1;
    default: return (vu)vi_set(1);
    }
}

INLINE vf codebook_scale(format_t format, const uint8_t *unit, int side) {
    const float step = format == TQ1_0 || format == IQ3_S ? 1 : format == IQ3_XXS ? .25f : .125f;
    if (format != IQ1_M) return vf_load_f16(unit + half_at(0, side)) * step;
    vu bits = {0}; // a nibble from the top of each half that holds factors
    UNROLLED (i, 4) bits |= (ITEM(12, 16, i) >> 12 & 15) << 4 * i;
    const vh halves = __builtin_convertvector(bits, vh);
    return vf_load_f16(&halves) * step;
}

// A byte is a fraction of 256, whose digits in base 3 come out as it is tripled. Words 0 to 7 hold
// five digits of 32 columns each, 8 to 11 five of 16, and word 12 four of 4.
INLINE void unpack_digits(const uint8_t *unit, unpacked_t *out) {
    const format_t format = TQ1_0;
    UNROLLED (run, 3) {
        const int words = run == 2 ? 1 : 8 >> run, first = run == 2 ? 12 : 8 * run;
#pragma GCC unroll 1
        for (int i = 0; i < words; i++)
            UNROLLED (side, SIDES) {
                vb fraction = (vb)(WORD(first + i) ^ 0x80808080); // less 128, which tripling keeps
                UNROLLED (digit, 5 - run / 2) {
                    out->codes[5 * first + digit * words + i][side] =
                        (vi)(-(fraction > 85 - 128) - (fraction > 170 - 128));
                    fraction += fraction + fraction;
                }
            }
    }
}

INLINE void unpack_grid(format_t format, const uint8_t *unit, const uint16_t *grid,
                        unpacked_t *out) {
    const int pairs = pairs_of(format);
    vi entries[SUPER_BLOCKS * 4][SIDES];
#pragma GCC unroll 1
    for (size_t b = 0; b < SUPER_BLOCKS; b++)
        UNROLLED (side, SIDES)
            UNROLLED (pair, pairs)
                entries[b * pairs + pair][side] = (vi)index_pair(format, unit, b, pair, side);
    look_up_halves(grid, grid_size(format), entries[0], SUPER_BLOCKS * pairs * SIDES);
#pragma GCC unroll 1
    for (size_t b = 0; b < SUPER_BLOCKS; b++)
        UNROLLED (side, SIDES) {
            const vu signs = signs_of(format, unit, b, side);
            UNROLLED (i, 2) {
                // The ranks of two groups, a nibble each: of each quad's first and last two
                // columns.
                vu first, last;
                if (is_iq3(format)) {
                    const vu even = (vu)entries[4 * b + 2 * i][side],
                             odd = (vu)entries[4 * b + 2 * i + 1][side];
                    first = (even & 0x0f0f0f0f) | (odd << 4 & 0xf0f0f0f0);
                    last = (even >> 4 & 0x0f0f0f0f) | (odd & 0xf0f0f0f0);
                } else {
                    first = (vu)entries[2 * b + i][side] & 0x33333333;
                    last = (vu)entries[2 * b + i][side] >> 2 & 0x33333333;
                }
                UNROLLED (j, 2) {
                    const int group = is_iq3(format) ? 2 * i + j : i + 2 * j;
                    const vu ranks =
                        j ? first >> 16 | (last & 0xffff0000) : (first & 0xffff) | last << 16;
                    const vu nibbles = ranks | (signs << (3 - group) & 0x88888888);
                    UNROLLED (quad, 2)
                        out->codes[b * QUADS + 2 * group + quad][side] =
                            vi_look_up(levels_of(format), (vi)(nibbles >> 4 * quad & 0x0f0f0f0f));
                }
            }
        }
}

#undef ITEM
#undef WORD

INLINE void unpack_codebook_as(format_t format, const weights_t *w, int row, int super,
                               panel_scratch_t *scratch) {
    const uint8_t *unit = panel_blocks(format, w, row, super * SUPER_BLOCKS, SUPER_BLOCKS, scratch);
    unpacked_t *out = (unpacked_t *)scratch->staged;
    if (format == TQ1_0)
        unpack_digits(unit, out);
    else
        unpack_grid(format, unit, w->grid, out);
#pragma GCC unroll 1
    for (int side = 0; side < SIDES; side++) {
        out->scale[side] = codebook_scale(format, unit, side);
        out->minimum[side] = out->scale[side] * (float)-codebook_bias(format);
        UNROLLED (word, SUPER_PARTS / 4) {
            vu factors[4];
            UNROLLED (i, 4) factors[i] = codebook_factor(format, unit, 4 * word + i, side);
            UNROLLED (i, 4) out->factors[4 * word + i][side] = factor_prepare(factors[i], 0);
            UNROLLED (i, 2)
                out->minimum_factors[2 * word + i][side] = (vi)(factors[i] | factors[i + 2] << 16);
        }
    }
}

// One unit of the panel that starts at `row`.
static __attribute__((noinline)) unpacked_t *unpack_codebook(const weights_t *w, int row, int super,
                                                             panel_scratch_t *scratch) {
#define CALL(format) unpack_codebook_as(format, w, row, super, scratch)
    WITH_CONSTANT(w->format, EACH_CODEBOOK_FORMAT)
#undef CALL
    return (unpacked_t *)scratch->staged;
}

// `format` stands for all whose codes are as wide.
INLINE void multiply_codebook_as(format_t format, const weights_t *w, int row, const tokens_t *x,
                                 float (*out)[STRIP], panel_scratch_t *scratch) {
    const int full = TILE_TOKENS, supers = w->cols / SUPER;
    const size_t size = unit_bytes(w->format);
    super_tile_t tile = {.pace = CEIL_DIV(PANEL * size / SUPER_BLOCKS, (unsigned)x->tokens)};
    memset(out, 0, x->tokens * sizeof *out);
    for (tile.row = 0; tile.row < STRIP; tile.row += PANEL)
        for (int super = 0; super < supers; super++) {
            const super_t *first = x->supers + super * x->super_stride;
            unpacked_t *unpacked = unpack_codebook(w, row + tile.row, super, scratch);
            int left = x->tokens;
            tile.packed = (const uint8_t *)(tile.unpacked = unpacked);
            tile.upcoming = (uintptr_t)w->data +
                            ((size_t)(row + tile.row) * supers + super * PANEL) * size +
                            STREAM_AHEAD;
            tile.x = first;
            tile.out = out;
            // The odd tokens go first, since pairing rearranges the codes.
            for (; left % full >= 2; left -= 2) run_super_tile(format, false, 2, &tile);
            if (left % full) run_super_tile(format, false, 1, &tile), left--;
            for (int q = 0; PAIRED_DOTS && left && q < SUPER / 4; q += 2)
                UNROLLED (s, SIDES) pair_quads(&unpacked->codes[q][s], &unpacked->codes[q + 1][s]);
            for (; left; left -= full) {
                tile.next_x = left > full ? tile.x + full : first + x->super_stride;
                run_super_tile(format, true, full, &tile);
            }
        }
}

static __attribute__((noinline)) void multiply_codebook(const weights_t *w, int row,
                                                        const tokens_t *x, float (*out)[STRIP],
                                                        panel_scratch_t *scratch) {
    if (NARROW_SUMS && has_wide_codes(w->format))
        multiply_codebook_as(IQ2_S, w, row, x, out, scratch);
    else
        multiply_codebook_as(IQ1_S, w, row, x, out, scratch);
}
