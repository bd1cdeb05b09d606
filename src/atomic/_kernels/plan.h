// A plan is a flat list of coarse steps, which Python writes and checks once, at load.
// Steps hold offsets, never pointers: into the arena unless noted, where 0 means "none".
#pragma once
#include "kernels.h"
#include "pool.h"

enum {
    MAX_ROWS = 256,     // tokens in one batch
    MAX_BRANCHES = 6,   // inputs, products or outputs of one step
    MAX_PARTIALS = 2048 // partial softmaxes that can wait to be merged
};

// Floats, [MAX_ROWS][stride]; a row is zero from `width` to the end of its last block.
typedef struct {
    size_t offset;
    int width, stride;
} buffer_t;

typedef struct {
    size_t offset; // into the arena if packed, else into the file
    format_t format;
    int rows, cols;
    bool packed;
} matrix_t;

typedef struct {
    matrix_t table;
    buffer_t out;
} embed_t;

typedef struct {
    buffer_t source, out;
    size_t weight;
    float epsilon;
} norm_t;

// out[i] = mix[i] * this token's source + (1 - mix[i]) * the previous token's
typedef struct {
    buffer_t source, out[MAX_BRANCHES];
    size_t mix[MAX_BRANCHES];
    size_t previous; // floats into the sequence's state
    int count;
} shift_t;

// An input of products, normed first if `norm` is set.
typedef struct {
    buffer_t source;
    buffer_t floats;  // what float weights read: the source, a normed copy, or none
    size_t quantized; // what quantized weights read, or none
    size_t norm;
    float epsilon;
} operand_t;

typedef enum { STORE, ADD, LOGITS } result_t;

// weights · x + bias, times silu(gate · x + gate_bias) if `gate` has rows
typedef struct {
    matrix_t weights, gate;
    size_t bias, gate_bias;
    buffer_t out;
    result_t result;
    int operand;
} product_t;

// Independent products that run as one job.
typedef struct {
    operand_t operands[MAX_BRANCHES];
    product_t products[MAX_BRANCHES];
    int operand_count, product_count;
} matmul_t;

// A (cos, sin) of position * frequency, for each pair of channels.
typedef struct {
    size_t frequencies;
    buffer_t out;
} turns_t;

typedef struct {
    buffer_t q, k, v, turns, out;
    size_t page_offset, head_bytes; // where this layer's KV heads lie in a page
    size_t partials;                // partial_t [MAX_PARTIALS]
    int heads, kv_heads, head_dim;
    float scale;
} attention_t;

// All buffers have one width.
typedef struct {
    buffer_t q, k, v, decay, gate, out;
    size_t norm;
    size_t state, head_floats; // floats into the sequence's state
    int heads, head_dim;
    float epsilon;
} glra_t;

// Drops the rows whose logits nobody wants. Only steps that treat rows alike may follow.
typedef struct {
    buffer_t buffers[MAX_BRANCHES];
    int count;
} narrow_t;

typedef enum { EMBED, NORM, SHIFT, MATMUL, TURNS, ATTENTION, GLRA, NARROW } step_kind_t;

typedef struct {
    step_kind_t kind;
    union {
        embed_t embed;
        norm_t norm;
        shift_t shift;
        matmul_t matmul;
        turns_t turns;
        attention_t attention;
        glra_t glra;
        narrow_t narrow;
    };
} step_t;

// A thread's own memory.
typedef union {
    struct {
        panel_scratch_t panel;
        float strip[GROUP_TOKENS][STRIP], gate[GROUP_TOKENS][STRIP];
    };
    struct {
        queries_t queries;
        partial_t total[SPAN_QUERIES], next[SPAN_QUERIES];
    };
} scratch_t;

typedef struct {
    const kernels_t *kernels;
    pool_t *pool;
    const uint8_t *file;
    uint8_t *arena;
    scratch_t *scratch; // [threads]
    step_t *steps;
    int step_count, threads;
} plan_t;

// Consecutive rows of a batch that continue one sequence.
typedef struct {
    const int32_t *tokens;
    float *state;
    uint8_t *const *pages;
    int position; // of the first row
    int rows;
    int wanted; // logits are computed for this many rows at the end
} segment_t;

// Runs at most MAX_ROWS rows of distinct sequences; writes the wanted rows' logits in order.
void plan_run(const plan_t *, const segment_t *, int segment_count, float *logits);

// Packs rows [row, row + rows) of a matrix in the file; `row` is a multiple of STRIP.
void plan_pack(const plan_t *, const matrix_t *source, size_t destination, int row, int rows);
