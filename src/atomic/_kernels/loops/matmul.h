// Matrix products, but for those of superblocks.h and codebook_product.h. In any tile, each output
// goes through the same operations in the same order: a sum over a block, which is then added to
// the running total. So the bits do not depend on how many tokens there are.
//
// A few tokens read the panel as it is, at the speed of memory. Many tokens have a chunk of it
// staged first: unpacked once into L1, as the dots want it. Either way the tiles fetch what comes
// next at an even pace, so that memory is busy while they multiply.
#pragma once

enum {
    STAGED_BYTES = 20 << 10,   // leaves room in L1 for the tokens
    STREAMED_BLOCKS = 16,      // in a row, at least; a narrower model lies in the caches
    UNPACKED_CHUNK_BLOCKS = 3, // so few that memory stays busy while they are multiplied
};

// A staged block is its codes, as unsigned `vi` or as `vbytes`, [QUADS][SIDES]; then its scales,
// [SIDES]; then likewise its minimums or its second part's scales, and its shortfalls, if any.
INLINE bool falls_short(format_t format) { return SHORT_BYTE_DOTS && !has_unsigned_codes(format); }

INLINE size_t staged_codes_size(format_t format) {
    return QUADS * SIDES * (has_unsigned_codes(format) ? sizeof(vi) : sizeof(vbytes));
}

INLINE vf *staged_factor(format_t format, const void *block, bool second, int side) {
    return (vf *)((uintptr_t)block + staged_codes_size(format)) + second * SIDES + side;
}

INLINE vi *shortfall_at(format_t format, const void *block, int side) {
    return (vi *)staged_factor(format, block, true, side) + has_minimum(format) * SIDES;
}

INLINE vi staged_shortfall(format_t format, const void *block, int side) {
    return falls_short(format) ? *shortfall_at(format, block, side) : vi_set(0);
}

// One chunk of one panel against the tokens that follow `token`.
typedef struct {
    const uint8_t *weights;
    uintptr_t upcoming; // fetched meanwhile, `pace` bytes for each block and token
    size_t pace;
    tokens_t x;
    float (*out)[STRIP];
    int first_block, blocks, row_blocks, row, token;
} tile_t;

INLINE int tile_tokens(format_t format) {
    return is_float(format) ? FLOAT_TILE_TOKENS : TILE_TOKENS;
}

INLINE size_t staged_size(format_t format) {
    if (is_float(format)) return PANEL * unit_bytes(F32);
    return staged_codes_size(format) +
           (parts_of(format) + has_minimum(format) + falls_short(format)) * SIDES * sizeof(vf);
}

INLINE void stage(format_t format, block_t block, void *out) {
    UNROLLED (s, SIDES) {
        if (is_float(format)) {
            UNROLLED (c, BLOCK)
                vf_store((uint8_t *)out + word_at(F32, c, s), unpack_column(format, block, c, s));
            continue;
        }
        UNROLLED (part, parts_of(format))
            *staged_factor(format, out, part, s) = unpack_scale(format, block, part, s);
        if (has_minimum(format))
            *staged_factor(format, out, true, s) = unpack_minimum(format, block, 0, s);
        UNROLLED (q, QUADS) {
            vi codes = unpack_codes(format, block, q, s);
            if (has_unsigned_codes(format))
                ((vi *)out)[q * SIDES + s] = codes;
            else
                ((vbytes *)out)[q * SIDES + s] = bytes_prepare(codes);
            if (PAIRED_DOTS && q % 2)
                pair_quads((vi *)out + (q - 1) * SIDES + s, (vi *)out + q * SIDES + s);
        }
        if (falls_short(format))
            *shortfall_at(format, out, s) = bytes_shortfall((vbytes *)out + s, SIDES);
    }
}

INLINE void add_floats(format_t format, int tokens, block_t block, const float *x, size_t stride,
                       vf total[][SIDES]) {
    const int step = format == BF16 ? 2 : 1; // columns; more, and the compiler spills the sums
    vf sum[FLOAT_TILE_TOKENS][SIDES];
    EACH_OUTPUT (t, s) sum[t][s] = vf_set(0);
#pragma GCC unroll 1
    for (int i = 0; i < BLOCK; i += step, block.unit += step * PANEL * unit_bytes(format) / BLOCK)
        UNROLLED (c, step)
            EACH_OUTPUT (t, s)
                sum[t][s] = vf_fma(unpack_column(format, block, c, s),
                                   vf_set(x[t * stride + i + c]), sum[t][s]);
    EACH_OUTPUT (t, s) total[t][s] += sum[t][s];
}

INLINE vi add_quad(format_t format, bool is_staged, block_t block, int quad, int side, vi sum,
                   const quantized_t *x) {
    const int at = quad * SIDES + side;
    if (has_unsigned_codes(format))
        return codes_dot(
            sum, is_staged ? ((const vi *)block.unit)[at] : unpack_codes(format, block, quad, side),
            x->codes, quad);
    if (is_staged) return bytes_dot(sum, ((const vbytes *)block.unit)[at], x->codes, quad);
    return packed_bytes_dot(sum, unpack_codes(format, block, quad, side), x->codes, quad);
}

INLINE void add_codes(format_t format, bool is_staged, int tokens, block_t block,
                      const quantized_t *x, size_t stride, vf total[][SIDES]) {
    vi sum[MOST_TILE_TOKENS][SIDES];
    vf factor[SIDES];
    const int quads = QUADS / parts_of(format);
    UNROLLED (part, parts_of(format)) {
        EACH_OUTPUT (t, s) {
            sum[t][s] = offset_of(format, x + t * stride, part);
            if (is_staged) sum[t][s] += staged_shortfall(format, block.unit, s);
        }
        if (PAIRED_DOTS && is_staged) {
            UNROLLED (pair, tokens / 2)
                UNROLLED (s, SIDES)
                    paired_dots(&sum[2 * pair][s], &sum[2 * pair + 1][s],
                                (const vi *)block.unit + s, SIDES, x[2 * pair * stride].codes,
                                x[(2 * pair + 1) * stride].codes, part * quads, quads);
        } else {
            UNROLLED (q, quads)
                EACH_OUTPUT (t, s)
                    sum[t][s] = add_quad(format, is_staged, block, part * quads + q, s, sum[t][s],
                                         x + t * stride);
        }
        UNROLLED (s, SIDES)
            factor[s] = is_staged ? *staged_factor(format, block.unit, part, s)
                                  : unpack_scale(format, block, part, s);
        EACH_OUTPUT (t, s) {
            const quantized_t *token = x + t * stride;
            if (has_unsigned_codes(format)) sum[t][s] = codes_total(sum[t][s]);
            total[t][s] =
                vf_fma(vi_to_float(sum[t][s]), factor[s] * vf_set(token->scale), total[t][s]);
        }
    }
    if (!has_minimum(format)) return;
    UNROLLED (s, SIDES)
        factor[s] = is_staged ? *staged_factor(format, block.unit, true, s)
                              : unpack_minimum(format, block, 0, s);
    EACH_OUTPUT (t, s) total[t][s] = vf_fma(factor[s], vf_set(x[t * stride].total), total[t][s]);
}

INLINE void run_tile(format_t format, bool is_staged, int tokens, tile_t *tile) {
    // For one token it is a constant, which unrolls the fetching.
    const size_t pace = tokens == 1 && !is_staged ? block_bytes(format) : tile->pace * tokens;
    const size_t stride = is_float(format) ? tile->x.stride : (size_t)tile->row_blocks;
    float (*out)[STRIP] = tile->out + tile->token;
    vf total[MAX(MOST_TILE_TOKENS, FLOAT_TILE_TOKENS)][SIDES];
    EACH_OUTPUT (t, s)
        total[t][s] = tile->first_block ? vf_load(out[t] + tile->row + s * LANES) : vf_set(0);
    for (size_t b = 0; b < (size_t)tile->blocks; b++) {
        block_t block = block_at(format, tile->weights, b);
        if (is_staged) block.unit = tile->weights + b * staged_size(format);
        if (tokens == 1 && tile->row_blocks >= STREAMED_BLOCKS)
            fetch_for_one(tile->upcoming, pace);
        else
            fetch_to_l2(tile->upcoming, pace);
        tile->upcoming += pace;
        const size_t start = tile->token * stride, column = tile->first_block + b;
        if (is_float(format))
            add_floats(is_staged ? F32 : format, tokens, block,
                       tile->x.floats + start + column * BLOCK, stride, total);
        else
            add_codes(format, is_staged, tokens, block, tile->x.quantized + start + column, stride,
                      total);
    }
    EACH_OUTPUT (t, s) vf_store(out[t] + tile->row + s * LANES, total[t][s]);
    tile->token += tokens;
}

INLINE void run_full_tiles(format_t format, tile_t *tile) {
    const int full = tile_tokens(format);
    while (tile->token + full <= tile->x.tokens) run_tile(format, true, full, tile);
}

// Formats that are alike once staged share their code, which shortens the build.
static __attribute__((noinline)) tile_t run_staged_tiles(format_t format, tile_t tile) {
    if (is_float(format))
        run_full_tiles(F32, &tile);
    else if (format == Q4_1)
        run_full_tiles(Q4_1, &tile);
    else if (format == Q5_1)
        run_full_tiles(Q5_1, &tile);
    else if (format == NVFP4)
        run_full_tiles(NVFP4, &tile);
    else if (bias_of(format) == 8)
        run_full_tiles(Q4_0, &tile);
    else if (bias_of(format) == 16)
        run_full_tiles(Q5_0, &tile);
    else
        run_full_tiles(Q8_0, &tile);
    return tile;
}

INLINE bool is_worth_staging(format_t format, int tokens) {
    const bool unpacks_easily = (format == Q8_0 || format == Q4_0) && !PAIRED_DOTS;
    return tokens >= (is_float(format) ? 1 : unpacks_easily ? 8 : 3) * tile_tokens(format);
}

INLINE void multiply_chunk(format_t format, tile_t tile, panel_scratch_t *scratch) {
    const int tokens = tile.x.tokens, most = PACKED_TILE_TOKENS;
    const uint8_t *packed = tile.weights;
    const size_t size = PANEL * row_bytes(format, tile.blocks);
    tile.upcoming = (uintptr_t)packed + (tokens > MOST_PACKED_TOKENS ? size : STREAM_AHEAD);
    if (is_worth_staging(format, tokens)) {
        for (int b = 0; b < tile.blocks; b++)
            stage(format, block_at(format, packed, b), scratch->staged + b * staged_size(format));
        tile.weights = scratch->staged;
        tile = run_staged_tiles(format, tile);
        tile.weights = packed;
    }
    while (tile.token + most <= tokens && !is_joined(tokens - tile.token))
        run_tile(format, false, most, &tile);
    if (is_joined(tokens - tile.token)) run_tile(format, false, MOST_PACKED_TOKENS, &tile);
    if (most > 3 && tokens - tile.token == 3) run_tile(format, false, 3, &tile);
    if (most > 2 && tokens - tile.token == 2) run_tile(format, false, 2, &tile);
    if (tokens - tile.token == 1) run_tile(format, false, 1, &tile);
}

// How many blocks of a panel to take at once: whole units, and about as many in every chunk.
INLINE int chunk_blocks(format_t format, const weights_t *w, int tokens) {
    const int blocks = CEIL_DIV(w->cols, BLOCK), unit = unit_of(format).blocks;
    if (!w->packed && !is_worth_staging(format, tokens))
        return ROUND_UP(UNPACKED_CHUNK_BLOCKS, unit);
    if (tokens <= MOST_PACKED_TOKENS) return blocks;
    const int most = MIN(CHUNK_BLOCKS, STAGED_BYTES / (int)staged_size(format)) / unit * unit;
    return ROUND_UP(CEIL_DIV(blocks, CEIL_DIV(blocks, most)), unit);
}

INLINE void multiply_as(format_t format, const weights_t *w, int row, const tokens_t *x,
                        float (*out)[STRIP], panel_scratch_t *scratch) {
    if (reads_supers(format)) return multiply_supers(format, w, row, x, out, scratch);
    const int chunk = chunk_blocks(format, w, x->tokens);
    tile_t tile = {.x = *x, .out = out, .row_blocks = CEIL_DIV(w->cols, BLOCK)};
    tile.pace = CEIL_DIV(block_bytes(format), (unsigned)x->tokens);
    for (tile.row = 0; tile.row < STRIP; tile.row += PANEL)
        for (tile.first_block = 0; tile.first_block < tile.row_blocks; tile.first_block += chunk) {
            tile.blocks = MIN(chunk, tile.row_blocks - tile.first_block);
            tile.weights =
                panel_blocks(format, w, row + tile.row, tile.first_block, tile.blocks, scratch);
            multiply_chunk(format, tile, scratch);
        }
}

// A function for each format, which keeps their registers apart and names them in a profile.
#define DEFINE(name, ...)                                                                          \
    static __attribute__((noinline)) void multiply_##name(const weights_t *w, int row,             \
                                                          const tokens_t *x, float (*out)[STRIP],  \
                                                          panel_scratch_t *scratch) {              \
        multiply_as(name, w, row, x, out, scratch);                                                \
    }
EACH_DIRECT_FORMAT(DEFINE)
#undef DEFINE

static void multiply(const weights_t *w, int row, const tokens_t *x, float (*out)[STRIP],
                     panel_scratch_t *scratch) {
    if (has_codebook(w->format)) return multiply_codebook(w, row, x, out, scratch);
#define CALL(format) multiply_##format(w, row, x, out, scratch)
    WITH_CONSTANT(packed_as(w->format), EACH_DIRECT_FORMAT)
#undef CALL
}
