// The table of kernels that each instruction set fills, and the data they exchange.
// Kernels work on the range they are given; they never allocate and never start threads.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "training.h"

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

enum {
    BLOCK = 32,  // columns that share a scale; float rows are zero-padded to whole blocks
    SUPER = 256, // columns in a superblock of the K-quants
    SUPER_BLOCKS = SUPER / BLOCK,
    SUPER_PARTS = SUPER / 16, // the most factors that a superblock's weights have
    STRIP = 32,               // output rows that one call of `multiply` computes
    GROUP_TOKENS = 132,       // most tokens in one call of `multiply`; a multiple of every tile
    CHUNK_BLOCKS = 32,        // most blocks of a panel that are worked on at once, to stay in L1
    PAGE_TOKENS = 64,         // positions in a KV page
    PAGE_KINDS = 2,           // of the layers that see far, and of those that slide
    SPAN_TOKENS = 256,        // positions under one partial softmax; part of the order of sums
    SPAN_QUERIES = 24,        // most queries in one call of `attend`
    MAX_HEAD_DIM = 512,
    RANK_GROUP = 4, // rows of an adapter's A in one call of `lora_down`
    CACHE_LINE = 64,
    PROBE_WORK = 3 << 24,
};

// clang-format off
// The values are GGUF's type numbers.
typedef enum {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11,
    Q4_K = 12, Q5_K = 13, Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19,
    IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29, BF16 = 30, TQ1_0 = 34,
    TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41, Q2_0 = 42,
    IQ3_NIBBLES = 256, // in no file; see `packed_as`
} format_t;

// GGUF stores a row as units, each of so many blocks of columns: a header, and 32-bit words.
// The products read these formats as they are packed.
#define EACH_DIRECT_FORMAT(X)                 \
    /* name, blocks, header's bytes, words */ \
    X(F32,     1,  0, 32)                     \
    X(F16,     1, 64,  0)                     \
    X(BF16,    1,  0, 16)                     \
    X(Q8_0,    1,  2,  8)                     \
    X(Q4_0,    1,  2,  4)                     \
    X(Q4_1,    1,  4,  4)                     \
    X(Q5_0,    1,  2,  5)                     \
    X(Q5_1,    1,  4,  5)                     \
    X(IQ4_NL,  1,  2,  4)                     \
    X(IQ4_XS,  8,  4, 33)                     \
    X(MXFP4,   1,  1,  4)                     \
    X(NVFP4,   2,  0,  9)                     \
    X(Q1_0,    4,  2,  4)                     \
    X(Q2_0,    2,  2,  4)                     \
    X(TQ2_0,   8,  2, 16)                     \
    X(Q2_K,    8,  4, 20)                     \
    X(Q3_K,    8,  2, 27)                     \
    X(Q4_K,    8,  4, 35)                     \
    X(Q5_K,    8,  4, 43)                     \
    X(Q6_K,    8,  2, 52)                     \
    X(IQ3_NIBBLES, 8, 2, 33)

// These store several weights as one number (see loops/codebooks.h), and share a product.
#define EACH_CODEBOOK_FORMAT(X)               \
    X(IQ1_S,   8,  2, 12)                     \
    X(IQ1_M,   8,  0, 14)                     \
    X(IQ2_XXS, 8,  2, 16)                     \
    X(IQ2_XS,  8,  2, 18)                     \
    X(IQ2_S,   8,  2, 20)                     \
    X(IQ3_XXS, 8,  2, 24)

// So do these, but written out they grow by less than a quarter, and run several times as fast.
#define EACH_TRANSCODED_FORMAT(X)             \
    X(TQ1_0,   8,  2, 13)                     \
    X(IQ3_S,   8,  2, 27)
// clang-format on

#define EACH_FORMAT(X) EACH_DIRECT_FORMAT(X) EACH_CODEBOOK_FORMAT(X) EACH_TRANSCODED_FORMAT(X)

// The format of a matrix's panels.
INLINE format_t packed_as(format_t f) { return f == TQ1_0 ? TQ2_0 : f == IQ3_S ? IQ3_NIBBLES : f; }

typedef struct {
    int blocks, header, words;
} unit_t;

INLINE unit_t unit_of(format_t format) {
#define CASE(name, ...)                                                                            \
    if (format == name) return (unit_t){__VA_ARGS__};
    EACH_FORMAT(CASE)
#undef CASE
    __builtin_unreachable();
}

INLINE size_t unit_bytes(format_t format) {
    return unit_of(format).header + 4 * unit_of(format).words;
}

// The size of one row's first `blocks` blocks, which make whole units.
INLINE size_t row_bytes(format_t format, size_t blocks) {
    return blocks / unit_of(format).blocks * unit_bytes(format);
}

INLINE bool is_float(format_t format) { return format == F32 || format == F16 || format == BF16; }

INLINE bool has_codebook(format_t format) {
#define CASE(name, ...) || format == name
    return false EACH_CODEBOOK_FORMAT(CASE);
#undef CASE
}

// Whether a product takes its activations as `super_t`.
INLINE bool reads_supers(format_t format) {
    return (format >= Q2_K && format <= Q6_K) || packed_as(format) == IQ3_NIBBLES ||
           has_codebook(format);
}

typedef struct {
    const uint8_t *data; // GGUF's rows, or panels (see loops/pack.h)
    format_t format;
    int rows, cols;
    bool packed;
    const uint16_t *grid; // of an IQ1, IQ2 or IQ3 format
} weights_t;

// BLOCK activations, each about scale * codes[i]. Codes stay within ±127, so they can be negated.
typedef struct {
    int8_t codes[BLOCK];
    float scale;
    float total;                 // scale * Σ codes
    int32_t offset_8, offset_16; // a `codes_dot` of -8s, of -16s: undo the weights' bias
    int32_t offset_128;          // -128 * Σ codes: likewise where 8-bit weights are made unsigned
    int32_t half_offset_16;      // of the first 16 columns
} quantized_t;

// SUPER activations, each about scale * gain * codes[i]. A block's gain is 1, 2, 4 or 8.
// The sums of gain * code are 16-bit pairs: of parts 0 and 2, 1 and 3, 4 and 6, and so on.
typedef struct {
    _Alignas(CACHE_LINE) int8_t codes[SUPER];
    float scale;
    int32_t sums_of_32[SUPER_BLOCKS / 2], sums_of_16[SUPER_PARTS / 2];
    _Alignas(CACHE_LINE) int32_t starts[SUPER_PARTS]; // `scaled_start` + a `codes_dot` of -32s
    // From `gain_prepare`. The copy is for `scaled_start`, or the two uses would hold a register.
    int32_t gains[SUPER_BLOCKS], start_gains[SUPER_BLOCKS];
} super_t;

// The right-hand side of a product; the weights' format decides which form is read.
typedef struct {
    const float *floats;          // [tokens][stride]
    const quantized_t *quantized; // [tokens][blocks]
    const super_t *supers;        // [superblocks][super_stride]
    size_t stride, super_stride;
    int tokens;
} tokens_t;

// One KV head of one layer, in each page of a sequence:
//   keys    F16 [head_dim][PAGE_TOKENS]                      a position per lane
//   values  F16 [PAGE_TOKENS][head_dim rounded up to BLOCK]  a channel per lane
// With `bytes` they are INT8, and F32 scales follow, one for each BLOCK channels of a position:
//   of keys [blocks][PAGE_TOKENS], then of values [blocks][PAGE_TOKENS]
typedef struct {
    uint8_t *const *pages; // PAGE_KINDS apart
    size_t offset;
    int head_dim;
    bool bytes;
} kv_head_t;

// Attention over some positions, not yet divided by `weight`.
typedef struct {
    float top;    // the largest score
    float weight; // Σ exp(score - top)
    _Alignas(CACHE_LINE) float values[MAX_HEAD_DIM];
} partial_t;

// One head of the GLRA recurrence over consecutive tokens.
typedef struct {
    const float *q, *k, *v, *decay, *gate; // [tokens][stride], the last two before their sigmoid
    float *out;                            // [tokens][stride]
    float *state;                          // [head_dim][head_dim rounded up to 16]
    const float *norm;                     // [head_dim]
    size_t stride;
    int tokens, head_dim;
    float epsilon;
} glra_head_t;

// A run of each token's floats.
typedef struct {
    float *first;
    size_t stride;
} rows_t;

INLINE float *at(rows_t rows, size_t token) { return rows.first + token * rows.stride; }

// How a head's state S, [keys][values], takes in a token. Then out = q S.
typedef enum {
    SELECTIVE, // Mamba-2:     S <- decay S + kᵀ (strength v)
    DELTA,     // delta rule:  S <- decay S + kᵀ strength (v - decay k S)
    RWKV7,     //              S <- diag(decay) S + kᵀ v + eraseᵀ (probe S)
    BY_CELL,   // Mamba:       as Mamba-2, with a strength for each value, and for each cell a
               //              decay of exp(strength * rate); `decay` holds the rates, laid out as S
} state_rule_t;

// At most BLOCK of a head's values, over consecutive tokens.
typedef struct {
    rows_t q, k, v, decay, strength, probe, erase, out;
    float *state;             // [keys][BLOCK]
    int tokens, keys, values; // keys is even
} recurrent_strip_t;

typedef enum {
    IDENTITY,
    SILU,
    GELU,
    SIGMOID,
    TANH,
    SQUARED_RELU,
    SOFTPLUS,
    EXP,
    GELU_ERF,     // GELU is the approximation by tanh
    CLAMPED_SILU, // gpt-oss's. As a gate, it multiplies 1 + the other input, clamped too.
} activation_t;

// Some channels of a causal depthwise convolution, over consecutive tokens.
typedef struct {
    rows_t x, out;
    const float *weights, *bias; // [taps][pitch], the last for the current token
    float *state;                // [taps - 1][pitch]
    size_t pitch;
    int tokens, width, taps;
    activation_t activation;
} convolution_strip_t;

// out = activation(x * scale + bias) * times + plus; those four may be NULL.
typedef struct {
    const float *x, *scale, *bias, *times, *plus;
    float *out;
    activation_t activation;
} map_row_t;

typedef struct {
    _Alignas(CACHE_LINE) uint8_t packed[CHUNK_BLOCKS * STRIP * BLOCK * sizeof(float)];
    _Alignas(CACHE_LINE) uint8_t staged[CHUNK_BLOCKS * STRIP * BLOCK * sizeof(float)];
} panel_scratch_t;

typedef struct {
    _Alignas(CACHE_LINE) float queries[SPAN_QUERIES][MAX_HEAD_DIM + 16]; // rotated and scaled
    float scores[SPAN_QUERIES][SPAN_TOKENS + 16];   // + 16 spreads the rows over the cache's sets
    int first[SPAN_QUERIES], visible[SPAN_QUERIES]; // each query sees from one up to the other
    int count;
} queries_t;

#include "encoder_kernels.h"

typedef struct {
    const char *name;

    // Writes rows [row, row + STRIP) as panels.
    void (*pack)(const weights_t *, int row, uint8_t *panels);
    void (*decode_row)(const weights_t *, int row, float *out, panel_scratch_t *);
    // out[t][i] = weights[row + i] · tokens[t]
    void (*multiply)(const weights_t *, int row, const tokens_t *, float (*out)[STRIP],
                     panel_scratch_t *);

    // out[t][r] = a[r] · x[t], where `a` is F16 [blocks][RANK_GROUP][BLOCK]
    void (*lora_down)(const uint16_t *a, int cols, rows_t x, int tokens, rows_t out);
    // strip[t] += scale * Σ x[t][r] b[r], where `b` is F16 [rank][STRIP]
    void (*lora_up)(const uint16_t *b, int rank, float scale, rows_t x, int tokens,
                    float (*strip)[STRIP]);

    // These take rows zero-padded to whole blocks.
    void (*rmsnorm)(const float *x, const float *weight, int width, float epsilon, float *out);
    // These two apply the norm first, unless `weight` is NULL.
    void (*quantize)(const float *x, const float *weight, int width, float epsilon, quantized_t *);
    // Meanwhile fetches what lies `next_row` bytes on, and the place after each superblock.
    void (*quantize_supers)(const float *x, const float *weight, int width, float epsilon,
                            super_t *, size_t stride, ptrdiff_t next_row);
    void (*shift)(const float *now, const float *before, const float *mix, int width, float *out);
    void (*add_bias)(float (*strip)[STRIP], int tokens, const float *bias);
    // scale * activation(strip), or with a gate, scale * activation(gate) * strip
    void (*activate)(float (*strip)[STRIP], float (*gate)[STRIP], int tokens, activation_t,
                     float scale);
    void (*write_strip)(float (*strip)[STRIP], int tokens, int width, bool add, float *out,
                        size_t stride);

    void (*map)(const map_row_t *, int n);
    float (*dot)(const float *a, const float *b, int n);
    void (*add_multiple)(float *out, const float *x, float factor, int n);
    void (*group_norm)(const float *x, const float *weight, const float *bias, int n, float epsilon,
                       bool centered, float *out);

    // `turns` holds a (cos, sin) for each pair: channels 2i and 2i + 1, or with `halves`, i and
    // i + pairs.
    void (*rotate)(const float *x, const float *turns, int pairs, bool halves, int head_dim,
                   float scale, float *out);
    void (*store_kv)(const kv_head_t *, int position, const float *key, const float *value);
    void (*attend)(const kv_head_t *, int span, queries_t *, partial_t *out);
    void (*merge)(partial_t *total, const partial_t *next, int head_dim);
    void (*glra)(const glra_head_t *);
    void (*recur)(state_rule_t, const recurrent_strip_t *);
    void (*convolve)(const convolution_strip_t *);

    // These take any length and never read past it. `largest` is NaN if any value is NaN or +inf.
    float (*largest)(const float *x, int n);
    int (*find_at_least)(const float *x, int from, int n, float floor);
    // out[i] = exp((x[i] - top) * scale); returns their sum.
    float (*exp_sum)(const float *x, int n, float top, float scale, float *out);

    int32_t (*probe_read)(const uint8_t *, size_t size, int streams); // 1, 2 or 4 of them
    int32_t (*probe_dots)(const panel_scratch_t *);

    void (*train_layer)(shard_t *, const layer_t *, bool backward);

    encoder_kernels_t encoder;
} kernels_t;

// The instruction sets in this build, best first; NULL past the end.
// `lacking` gets the features that the set needs and this CPU does not have.
const kernels_t *kernels_at(int index, unsigned *lacking);
