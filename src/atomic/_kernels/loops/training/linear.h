// Matrix products, as one tile on 32-bit words. A word is one F32, or two BF16 that are neighbours
// in the sum. The right-hand side is first copied into panels, [words][TRAINING_TILE].
#pragma once

enum { PRODUCT_ROWS = LANES == 16 ? 8 : 4 };

#ifndef NATIVE_BF16_DOT
INLINE vf bf16_dot(vf sum, vi a, vi b) {
    sum = vf_fma((vf)((vu)a << 16), (vf)((vu)b << 16), sum);
    return vf_fma((vf)((vu)a & 0xffff0000), (vf)((vu)b & 0xffff0000), sum);
}
#endif

typedef uint32_t __attribute__((may_alias)) word_t;

typedef struct {
    const word_t *words;
    size_t row_stride, word_stride;
} left_t;

// PRODUCT_ROWS x TRAINING_TILE sums at out[at]: added to F32, or else stored as activations.
INLINE void product_tile(bool half, bool add, left_t left, const word_t *panel, int words,
                         void *out, size_t at, size_t stride) {
    for (int column = 0; column < TRAINING_TILE; column += 2 * LANES) {
        vf sums[PRODUCT_ROWS][2] = {0};
        for (int k = 0; k < words; k++) {
            const word_t *row = panel + k * TRAINING_TILE + column;
            vi right[2] = {vi_load(row), vi_load(row + LANES)};
            UNROLLED (i, PRODUCT_ROWS) {
                vi word = vi_set(left.words[i * left.row_stride + k * left.word_stride]);
                UNROLLED (j, 2)
                    sums[i][j] = half ? bf16_dot(sums[i][j], word, right[j])
                                      : vf_fma((vf)word, (vf)right[j], sums[i][j]);
            }
        }
        UNROLLED (i, PRODUCT_ROWS)
            UNROLLED (j, 2) {
                size_t place = at + i * stride + column + j * LANES;
                if (add)
                    vf_add_to((float *)out + place, sums[i][j]);
                else
                    activations_store(half, out, place, sums[i][j]);
            }
    }
}

// A panel for a sum down the rows of a matrix, from its element `at` on.
INLINE void panel_of_columns(bool half, const void *matrix, size_t at, size_t stride, int words,
                             word_t *panel) {
    for (int k = 0; k < words; k++, at += stride << half)
        for (int i = 0; i < TRAINING_TILE; i += LANES) {
            vu word = (vu)activations_load(half, matrix, at + i);
            if (half) word = word >> 16 | (vu)activations_load(half, matrix, at + stride + i);
            vi_store(panel + k * TRAINING_TILE + i, (vi)word);
        }
}

// A panel for a sum along the rows of a matrix.
INLINE void panel_of_rows(const word_t *rows, int words, word_t *panel) {
    for (int i = 0; i < TRAINING_TILE; i++)
        for (int k = 0; k < words; k++) panel[k * TRAINING_TILE + i] = rows[i * words + k];
}

// out = in weightᵀ, or with `backward`, out = in weight.
INLINE void product(bool half, bool backward, const word_t *in, const word_t *weight, void *out,
                    int rows, int in_width, int out_width, word_t *panel) {
    const size_t words = in_width >> half;
    for (int column = 0; column < out_width; column += TRAINING_TILE) {
        if (backward)
            panel_of_columns(half, weight, column, out_width, words, panel);
        else
            panel_of_rows(weight + column * words, words, panel);
        for (size_t row = 0; row < (size_t)rows; row += PRODUCT_ROWS)
            product_tile(half, false, (left_t){in + row * words, words, 1}, panel, words, out,
                         row * out_width + column, out_width);
    }
}

// weight's gradient += (out's gradient)ᵀ in
INLINE void weight_gradient(bool half, layer_t l, size_t rows, word_t *panel) {
    word_t *lefts = panel + TRAINING_DEPTH * TRAINING_TILE;
    for (size_t row = 0; row < rows; row += TRAINING_DEPTH << half) {
        const int words = MIN(TRAINING_DEPTH, (rows - row) >> half);
        for (int m = 0; m < l.count; m += TRAINING_TILE)
            panel_of_columns(half, l.out.gradient, row * l.count + m, l.count, words,
                             lefts + m * words);
        for (int column = 0; column < l.width; column += TRAINING_TILE) {
            panel_of_columns(half, l.in.value, row * l.width + column, l.width, words, panel);
            for (size_t m = 0; m < (size_t)l.count; m += PRODUCT_ROWS) {
                const size_t within = m % TRAINING_TILE;
                left_t left = {lefts + (m - within) * words + within, 1, TRAINING_TILE};
                product_tile(half, true, left, panel, words, l.weight.gradient,
                             m * l.width + column, l.width);
            }
        }
    }
}

INLINE void linear_as(bool half, const shard_t *s, layer_t l, bool backward) {
    const int rows = l.scored_only ? s->scored : s->rows;
    word_t *scratch = (word_t *)s->scratch;
    if (!backward)
        return product(half, false, l.in.value, l.weight.value, l.out.value, rows, l.width, l.count,
                       scratch);
    product(half, true, l.out.gradient, l.weight.value, l.in.gradient, rows, l.count, l.width,
            scratch);
    weight_gradient(half, l, rows, scratch);
}

static void train_linear(const shard_t *s, layer_t l, bool backward) {
    if (s->half)
        linear_as(true, s, l, backward);
    else
        linear_as(false, s, l, backward);
}
