// Products of the K-quants, whose activations have one scale for each superblock of SUPER columns.
// A part is the 16 or 32 columns that share a weight's factor. For one superblock,
//
//   out += x.scale * (scale * Σ factor * gain * (codes · x.codes)
//                     - minimum * Σ minimum's factor * x.sum)
//
// where both sums run over the parts in order. So a part costs one multiply-add beyond its dots,
// and the minimums cost a dot for every two parts. As in matmul.h, many tokens have the codes
// staged first, and every tile does the same operations on an output, whatever its size.
#pragma once

enum { STAGED_SUPER_TOKENS = 2 * TILE_TOKENS }; // fewer read the panel as it is

// One superblock of a panel.
typedef struct {
    vi codes[SUPER / 4][SIDES]; // if staged
    vfactor factors[SUPER_PARTS][SIDES];
    vi minimum_factors[SUPER_PARTS / 2][SIDES]; // 16-bit pairs, in the order of super_t's sums
    vf scale[SIDES], minimum[SIDES];
} unpacked_t;

typedef struct {
    const uint8_t *packed;
    const unpacked_t *unpacked;
    uintptr_t upcoming; // fetched meanwhile, `pace` bytes for each block and token
    size_t pace;
    const super_t *x, *next_x; // of this tile, and of the next staged one
    float (*out)[STRIP];
    int row;
} super_tile_t;

// After so many blocks, a format's codes lie in the same bits of their words again.
INLINE unsigned period_of(format_t f) { return has_codebook(f) ? 1 : f == Q6_K ? 4 : 2; }

// Into how many sums a block's dots go. A narrow one holds half a block of five-bit codes, and a
// quad of wider ones that have no `starts`.
INLINE int runs_of(format_t f) {
    return !NARROW_SUMS ? parts_of(f) : has_wide_codes(f) ? QUADS : f == Q5_K ? 2 : parts_of(f);
}

// Where a dot takes any unsigned byte, high nibbles stay in place; their factor makes up for it.
INLINE bool is_times_16(format_t format, size_t block) {
    return WHOLE_BYTE_DOTS && (format == Q4_K || format == IQ3_NIBBLES) && block % 2;
}

INLINE vi codes_of(format_t format, block_t block, int quad, int side) {
    if (has_codebook(format)) // the unit is an `unpacked_t`
        return ((const unpacked_t *)block.unit)->codes[block.index * QUADS + quad][side];
    if (!is_times_16(format, block.index)) return unpack_codes(format, block, quad, side);
    const size_t first = unit_of(format).words - SUPER / 8;
    return (vi)(load_word(format, block, first + block.index / 2 * 8 + quad, side) & 0xf0f0f0f0);
}

INLINE void unpack_factors(format_t format, const uint8_t *packed, unpacked_t *out) {
    const block_t unit = {packed, 0};
    UNROLLED (s, SIDES) {
        out->scale[s] = unit_scale(format, packed, s);
        if (has_minimum(format)) out->minimum[s] = unit_minimum(format, packed, s);
        UNROLLED (word, SUPER_BLOCKS * parts_of(format) / 4) {
            const vu four = four_factors(format, unit, false, word, s);
            UNROLLED (i, 4)
                out->factors[4 * word + i][s] =
                    is_times_16(format, i) ? factor_prepare(four, i) / 16 : factor_prepare(four, i);
            if (!has_minimum(format)) continue;
            const vu minimums = four_factors(format, unit, true, word, s);
            UNROLLED (i, 2)
                out->minimum_factors[2 * word + i][s] = (vi)(minimums >> 8 * i & 0x00ff00ff);
        }
    }
}

INLINE void stage_codes(format_t format, const uint8_t *packed, unpacked_t *out) {
#pragma GCC unroll 1
    for (size_t b = 0; b < SUPER_BLOCKS; b += period_of(format))
        UNROLLED (s, SIDES)
            UNROLLED (q, QUADS) {
                vi codes[SUPER_BLOCKS]; // all are read before any is written, as they share words
                UNROLLED (i, (int)period_of(format))
                    codes[i] = codes_of(format, (block_t){packed, b + i}, q, s);
                UNROLLED (i, (int)period_of(format)) {
                    vi(*block)[SIDES] = out->codes + (b + i) * QUADS;
                    block[q][s] = codes[i];
                    if (PAIRED_DOTS && q % 2) pair_quads(&block[q - 1][s], &block[q][s]);
                }
            }
}

INLINE void add_block(format_t format, bool is_staged, int tokens, const super_tile_t *tile,
                      size_t b, vscaled scaled[][SIDES]) {
    const int runs = runs_of(format), quads = QUADS / runs;
    const vi(*staged)[SIDES] = tile->unpacked->codes + b * QUADS;
    const super_t *x = tile->x;
    block_t block = {tile->packed, b};
    UNROLLED (run, runs) {
        const size_t part = b * parts_of(format) + run * parts_of(format) / runs;
        vi sum[MOST_TILE_TOKENS][SIDES];
        EACH_OUTPUT (t, s)
            sum[t][s] =
                bias_of(format) ? vi_set(x[t].starts[part]) : scaled_start(x[t].start_gains[b]);
        if (PAIRED_DOTS && is_staged) {
            UNROLLED (pair, tokens / 2)
                UNROLLED (s, SIDES)
                    paired_dots(&sum[2 * pair][s], &sum[2 * pair + 1][s], &staged[0][s], SIDES,
                                x[2 * pair].codes + b * BLOCK, x[2 * pair + 1].codes + b * BLOCK,
                                run * quads, quads);
        } else {
            FORGET(block.unit); // or the words that blocks share are kept, and spilled
            UNROLLED (i, quads) {
                const int q = run * quads + i;
                EACH_OUTPUT (t, s)
                    sum[t][s] = codes_dot(sum[t][s],
                                          is_staged ? staged[q][s] : codes_of(format, block, q, s),
                                          x[t].codes + b * BLOCK, q);
            }
        }
        EACH_OUTPUT (t, s)
            scaled[t][s] = scaled_add(scaled[t][s], sum[t][s], tile->unpacked->factors[part][s],
                                      x[t].gains[b]);
    }
}

INLINE void add_to_output(format_t format, int tokens, const super_tile_t *tile,
                          vscaled scaled[][SIDES]) {
    const unpacked_t *w = tile->unpacked;
    const super_t *x = tile->x;
    vi taken[MOST_TILE_TOKENS][SIDES];
    EACH_OUTPUT (t, s) taken[t][s] = vi_set(0);
    UNROLLED (i, has_minimum(format) * parts_of(format) * SUPER_BLOCKS / 2)
        EACH_OUTPUT (t, s)
            taken[t][s] =
                pairs_dot(taken[t][s], w->minimum_factors[i][s],
                          parts_of(format) == 2 ? x[t].sums_of_16[i] : x[t].sums_of_32[i]);
    EACH_OUTPUT (t, s) {
        float *out = tile->out[t] + tile->row + s * LANES;
        vf sum = scaled_total(scaled[t][s]) * w->scale[s];
        if (has_minimum(format)) sum = vf_fma(vi_to_float(taken[t][s]), w->minimum[s], sum);
        vf_store(out, vf_fma(sum, vf_set(x[t].scale), vf_load(out)));
    }
}

INLINE void run_super_tile(format_t format, bool is_staged, int tokens, super_tile_t *tile) {
    // For one token it is a constant, which unrolls the fetching.
    const size_t pace =
        tokens == 1 && !has_codebook(format) ? block_bytes(format) : tile->pace * tokens;
    const int period = is_staged ? 1 : period_of(format);
    const int x_pace = tokens * sizeof(super_t) / SUPER_BLOCKS;
    size_t turns = SUPER_BLOCKS / period;
    FORGET(turns); // or two turns are unrolled, and outgrow the cache of decoded instructions
    vscaled scaled[MOST_TILE_TOKENS][SIDES];
    EACH_OUTPUT (t, s) scaled[t][s] = (vscaled){0};
    if (is_staged) fetch_to_l2(tile->upcoming, SUPER_BLOCKS * pace);
    size_t turn = 0;
    do {
        UNROLLED (i, period) {
            const size_t b = turn * period + i;
            if (is_staged)
                prefetch(tile->next_x, b * x_pace, x_pace);
            else if (tokens == 1 && !has_codebook(format))
                fetch_for_one(tile->upcoming + b * pace, pace);
            else
                fetch_to_l2(tile->upcoming + b * pace, pace);
            add_block(format, is_staged, tokens, tile, b, scaled);
        }
    } while (++turn < turns);
    add_to_output(format, tokens, tile, scaled);
    tile->upcoming += SUPER_BLOCKS * pace;
    tile->x += tokens;
    tile->out += tokens;
}

INLINE void multiply_supers(format_t format, const weights_t *w, int row, const tokens_t *x,
                            float (*out)[STRIP], panel_scratch_t *scratch) {
    const int full = TILE_TOKENS, most = PACKED_TILE_TOKENS;
    unpacked_t *unpacked = (unpacked_t *)scratch->staged;
    super_tile_t tile = {.unpacked = unpacked};
    tile.pace = CEIL_DIV(block_bytes(format), (unsigned)x->tokens);
    memset(out, 0, x->tokens * sizeof *out);
    for (tile.row = 0; tile.row < STRIP; tile.row += PANEL)
        for (int super = 0; super < w->cols / SUPER; super++) {
            const super_t *first = x->supers + super * x->super_stride;
            int left = x->tokens;
            tile.packed = panel_blocks(format, w, row + tile.row, super * SUPER_BLOCKS,
                                       SUPER_BLOCKS, scratch);
            tile.upcoming = (uintptr_t)tile.packed + MAX(STREAM_AHEAD, PANEL * unit_bytes(format));
            tile.x = first;
            tile.out = out;
            unpack_factors(format, tile.packed, unpacked);
            if (left >= STAGED_SUPER_TOKENS) {
                stage_codes(format, tile.packed, unpacked);
                for (; left >= full; left -= full) {
                    tile.next_x = left > full ? tile.x + full : first + x->super_stride;
                    run_super_tile(format, true, full, &tile);
                }
            }
            for (; left >= most && !is_joined(left); left -= most)
                run_super_tile(format, false, most, &tile);
            if (is_joined(left)) run_super_tile(format, false, MOST_PACKED_TOKENS, &tile);
            if (most > 3 && left == 3) run_super_tile(format, false, 3, &tile);
            if (most > 2 && left == 2) run_super_tile(format, false, 2, &tile);
            if (left == 1) run_super_tile(format, false, 1, &tile);
        }
}
