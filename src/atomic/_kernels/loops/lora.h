// The two thin products of a LoRA adapter, B (A x), in F16. Whatever the tile, each output adds its
// terms in the same order.
#pragma once

enum {
    DOWN_TILE_TOKENS = REGISTERS / 8,
    DOWN_AHEAD = 2048 // bytes
};

INLINE void down_tile(int tokens, const uint16_t *a, int cols, rows_t x, rows_t out, int token) {
    vf sum[DOWN_TILE_TOKENS][RANK_GROUP];
    UNROLLED (t, tokens)
        UNROLLED (r, RANK_GROUP) sum[t][r] = vf_set(0);
    for (int block = 0; block < cols; block += BLOCK, a += RANK_GROUP * BLOCK) {
        if (!token) prefetch(a, DOWN_AHEAD, RANK_GROUP * BLOCK * sizeof *a);
#pragma GCC unroll 2
        for (int i = 0; i < BLOCK; i += LANES)
            UNROLLED (r, RANK_GROUP) {
                const vf weights = vf_load_f16(a + r * BLOCK + i);
                UNROLLED (t, tokens)
                    sum[t][r] = vf_fma(weights, vf_load(at(x, token + t) + block + i), sum[t][r]);
            }
    }
    UNROLLED (t, tokens)
        UNROLLED (r, RANK_GROUP) at(out, token + t)[r] = vf_sum(sum[t][r]);
}

static void lora_down(const uint16_t *a, int cols, rows_t x, int tokens, rows_t out) {
    int t = 0;
    for (; t + DOWN_TILE_TOKENS <= tokens; t += DOWN_TILE_TOKENS)
        down_tile(DOWN_TILE_TOKENS, a, cols, x, out, t);
    for (; t < tokens; t++) down_tile(1, a, cols, x, out, t);
}

INLINE void up_tile(int tokens, const uint16_t *b, int rank, float scale, rows_t x,
                    float (*strip)[STRIP], int token) {
    for (int row = 0; row < STRIP; row += PANEL) {
        vf sum[FLOAT_TILE_TOKENS][SIDES];
        EACH_OUTPUT (t, s) sum[t][s] = vf_set(0);
        for (int r = 0; r < rank; r++)
            EACH_OUTPUT (t, s)
                sum[t][s] = vf_fma(vf_load_f16(b + r * STRIP + row + s * LANES),
                                   vf_set(at(x, token + t)[r]), sum[t][s]);
        EACH_OUTPUT (t, s) {
            float *out = strip[token + t] + row + s * LANES;
            vf_store(out, vf_fma(sum[t][s], vf_set(scale), vf_load(out)));
        }
    }
}

static void lora_up(const uint16_t *b, int rank, float scale, rows_t x, int tokens,
                    float (*strip)[STRIP]) {
    fetch_to_l2((uintptr_t)(b + rank * STRIP), rank * STRIP * sizeof *b); // the next strip's
    int t = 0;
    for (; t + FLOAT_TILE_TOKENS <= tokens; t += FLOAT_TILE_TOKENS)
        up_tile(FLOAT_TILE_TOKENS, b, rank, scale, x, strip, t);
    for (; t < tokens; t++) up_tile(1, b, rank, scale, x, strip, t);
}
