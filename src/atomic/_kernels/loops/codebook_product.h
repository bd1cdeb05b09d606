// The one product of the formats that keep their codebook. A unit is unpacked as superblocks.h
// would stage Q2_K, with the bias as its minimum, whatever the number of tokens.
#pragma once

INLINE void unpack_codebook_as(format_t format, const weights_t *w, int row, int super,
                               panel_scratch_t *scratch) {
    const uint8_t *unit = panel_blocks(format, w, row, super * SUPER_BLOCKS, SUPER_BLOCKS, scratch);
    unpacked_t *out = (unpacked_t *)scratch->staged;
    unpack_grid(format, unit, w->grid, out->codes);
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
    // With a sum for each quad, more tokens would spill their factors.
    const int full = runs_of(format) == QUADS ? 2 : TILE_TOKENS, supers = w->cols / SUPER;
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
