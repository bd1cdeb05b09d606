// Matrix products. A tile is one panel against a few tokens. Whatever the tile, each output goes
// through the same operations in the same order: a sum over a block, which is then added to the
// running total. So the bits do not depend on how many tokens there are.
//
// A few tokens read the panel as it is, at the speed of memory. Many tokens have a chunk of it
// staged first: unpacked once into L1, as the dots want it.
#pragma once

enum {
    STREAM_AHEAD = 1536,      // bytes; how far reading runs ahead of a streamed panel
    STAGED_BYTES = 20 << 10,  // leaves room in L1 for the tokens
    UNPACKED_CHUNK_BLOCKS = 3 // so few that memory stays busy while they are multiplied
};

typedef struct {
    vf scale[SIDES], minimum[SIDES];
    vi codes[QUADS][SIDES];
} staged_nibbles_t;

typedef struct {
    vf scale[SIDES];
    vbytes codes[QUADS][SIDES];
} staged_bytes_t;

// One chunk of one panel against the tokens that follow `token`.
typedef struct {
    const uint8_t *weights;
    const uint8_t *upcoming; // staged tiles fetch this meanwhile, a line for each block
    const tokens_t *x;
    float (*out)[STRIP];
    int first_block, blocks, row_blocks, row, token;
} tile_t;

INLINE size_t staged_bytes(format_t format) {
    if (is_float(format)) return PANEL * block_bytes(F32);
    return has_nibbles(format) ? sizeof(staged_nibbles_t) : sizeof(staged_bytes_t);
}

INLINE void stage(format_t format, const uint8_t *block, int blocks, uint8_t *out) {
    for (int b = 0; b < blocks; b++, block += PANEL * block_bytes(format)) {
        prefetch(block, STREAM_AHEAD, PANEL * block_bytes(format));
        void *to = out + b * staged_bytes(format);
        staged_nibbles_t *nibbles = to;
        staged_bytes_t *bytes = to;
        UNROLLED (s, SIDES) {
            if (is_float(format)) {
                UNROLLED (c, BLOCK)
                    vf_store((uint8_t *)to + word_at(F32, c, s),
                             unpack_column(format, block, c, s));
            } else if (has_nibbles(format)) {
                nibbles->scale[s] = unpack_scale(block, s);
                if (has_minimum(format)) nibbles->minimum[s] = unpack_minimum(block, s);
                UNROLLED (q, QUADS) nibbles->codes[q][s] = unpack_codes(format, block, q, s);
            } else {
                bytes->scale[s] = unpack_scale(block, s);
                UNROLLED (q, QUADS)
                    bytes->codes[q][s] = bytes_prepare(unpack_codes(format, block, q, s));
            }
        }
    }
}

INLINE void float_block(format_t format, int tokens, const uint8_t *block, const float *x,
                        size_t stride, vf total[][SIDES]) {
    vf sum[FLOAT_TILE_TOKENS][SIDES];
    UNROLLED (t, tokens)
        UNROLLED (s, SIDES) sum[t][s] = vf_set(0);
    const int step = format == BF16 ? 2 : 1; // columns; more, and the compiler spills the sums
#pragma GCC unroll 1
    for (int i = 0; i < BLOCK; i += step, block += step * PANEL * block_bytes(format) / BLOCK)
        UNROLLED (c, step)
            UNROLLED (t, tokens)
                UNROLLED (s, SIDES)
                    sum[t][s] = vf_fma(unpack_column(format, block, c, s),
                                       vf_set(x[t * stride + i + c]), sum[t][s]);
    UNROLLED (t, tokens)
        UNROLLED (s, SIDES) total[t][s] += sum[t][s];
}

INLINE void integer_block(format_t format, bool staged, int tokens, const uint8_t *block,
                          const quantized_t *x, size_t stride, vf total[][SIDES]) {
    const staged_nibbles_t *nibbles = (const void *)block;
    const staged_bytes_t *bytes = (const void *)block;
    vi sum[TILE_TOKENS][SIDES];
    UNROLLED (t, tokens)
        UNROLLED (s, SIDES)
            sum[t][s] = has_nibbles(format) ? nibbles_start(nibble_offset(format, x + t * stride))
                                            : bytes_start(x + t * stride);
    UNROLLED (q, QUADS)
        UNROLLED (t, tokens)
            UNROLLED (s, SIDES) {
                if (has_nibbles(format)) {
                    vi w = staged ? nibbles->codes[q][s] : unpack_codes(format, block, q, s);
                    sum[t][s] = nibbles_dot(sum[t][s], w, x + t * stride, q);
                } else {
                    vbytes w = staged ? bytes->codes[q][s]
                                      : bytes_prepare(unpack_codes(format, block, q, s));
                    sum[t][s] = bytes_dot(sum[t][s], w, x + t * stride, q);
                }
            }
    UNROLLED (t, tokens)
        UNROLLED (s, SIDES) {
            const quantized_t *token = x + t * stride;
            vf scale = !staged               ? unpack_scale(block, s)
                       : has_nibbles(format) ? nibbles->scale[s]
                                             : bytes->scale[s];
            vi dot = has_nibbles(format) ? nibbles_total(sum[t][s], nibble_offset(format, token))
                                         : sum[t][s];
            total[t][s] = vf_fma(vi_to_float(dot), scale * vf_set(token->scale), total[t][s]);
            if (has_minimum(format)) {
                vf minimum = staged ? nibbles->minimum[s] : unpack_minimum(block, s);
                total[t][s] = vf_fma(minimum, vf_set(token->total), total[t][s]);
            }
        }
}

INLINE void run_tile(format_t format, bool staged, int tokens, const tile_t *tile) {
    const size_t size = staged ? staged_bytes(format) : PANEL * block_bytes(format);
    const uint8_t *block = tile->weights;
    const tokens_t x = *tile->x;
    float (*out)[STRIP] = tile->out + tile->token;
    vf total[MAX(TILE_TOKENS, FLOAT_TILE_TOKENS)][SIDES];
    UNROLLED (t, tokens)
        UNROLLED (s, SIDES)
            total[t][s] = tile->first_block ? vf_load(out[t] + tile->row + s * LANES) : vf_set(0);
    for (int b = 0; b < tile->blocks; b++, block += size) {
        if (staged)
            prefetch(tile->upcoming, b * CACHE_LINE, CACHE_LINE);
        else
            prefetch(block, STREAM_AHEAD, size);
        size_t column = tile->first_block + b;
        if (is_float(format))
            float_block(staged ? F32 : format, tokens, block,
                        x.floats + tile->token * x.stride + column * BLOCK, x.stride, total);
        else
            integer_block(format, staged, tokens, block,
                          x.quantized + (size_t)tile->token * tile->row_blocks + column,
                          tile->row_blocks, total);
    }
    UNROLLED (t, tokens)
        UNROLLED (s, SIDES) vf_store(out[t] + tile->row + s * LANES, total[t][s]);
}

INLINE void multiply_chunk(format_t format, tile_t tile, panel_scratch_t *scratch) {
    const int full = is_float(format) ? FLOAT_TILE_TOKENS : TILE_TOKENS, tokens = tile.x->tokens;
    const uint8_t *packed = tile.weights;
    if (tokens >= full) {
        const size_t size = tile.blocks * PANEL * block_bytes(format);
        stage(format, packed, tile.blocks, scratch->staged);
        tile.weights = scratch->staged;
        for (size_t fetched = 0; tile.token + full <= tokens; tile.token += full) {
            tile.upcoming = packed + size + MIN(fetched, size);
            fetched += tile.blocks * CACHE_LINE;
            run_tile(format, true, full, &tile);
        }
        tile.weights = packed;
    }
    for (; tile.token + 3 <= tokens && full > 3; tile.token += 3)
        run_tile(format, false, MIN(3, full), &tile);
    if (tokens - tile.token == 2) run_tile(format, false, 2, &tile);
    if (tokens - tile.token == 1) run_tile(format, false, 1, &tile);
}

// One function for each format, which keeps their registers apart.
#define DEFINE(name, halves, words)                                                                \
    static __attribute__((noinline)) void multiply_##name(const tile_t *tile,                      \
                                                          panel_scratch_t *scratch) {              \
        multiply_chunk(name, *tile, scratch);                                                      \
    }
EACH_FORMAT(DEFINE)
#undef DEFINE

static void multiply(const weights_t *w, int row, const tokens_t *x, float (*out)[STRIP],
                     panel_scratch_t *scratch) {
    const int blocks = CEIL_DIV(w->cols, BLOCK);
    int most = MIN(CHUNK_BLOCKS, STAGED_BYTES / staged_bytes(w->format));
    if (x->tokens < TILE_TOKENS) most = w->packed ? blocks : UNPACKED_CHUNK_BLOCKS;
    const int chunk = CEIL_DIV(blocks, CEIL_DIV(blocks, most));
    tile_t tile = {.x = x, .out = out, .row_blocks = blocks};
    for (tile.row = 0; tile.row < STRIP; tile.row += PANEL)
        for (tile.first_block = 0; tile.first_block < blocks; tile.first_block += chunk) {
            tile.blocks = MIN(chunk, blocks - tile.first_block);
            tile.weights = panel_blocks(w, row + tile.row, tile.first_block, tile.blocks, scratch);
#define CALL(format) multiply_##format(&tile, scratch)
            WITH_CONSTANT(w->format)
#undef CALL
        }
}
