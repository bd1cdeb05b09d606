// A plan is a flat list of coarse steps, which Python writes and checks once, at load.
// Steps hold offsets into the arena unless noted, where 0 means "none".
#pragma once
#include "kernels.h"
#include "pool.h"

enum {
    MAX_ROWS = 256,   // tokens in one batch
    MAX_BRANCHES = 6, // inputs, products or outputs of one step
    MAX_EXPERTS = 1024,
    MAX_USED_EXPERTS = 16,
    MAX_PARTIALS = 2048 // partial softmaxes that can wait to be merged
};

// Floats, [MAX_ROWS][stride]; a row is zero from `width` to the end of its last block, unless the
// buffer is a slice of another. A constant is a buffer with stride 0.
typedef struct {
    size_t offset;
    int width, stride;
} buffer_t;

typedef struct {
    size_t panels;       // in the arena, if it is packed
    size_t address;      // of its rows in a mapped file
    size_t expert_bytes; // from one expert's matrix to the next
    size_t grid;         // address of the format's table, if it has one
    size_t scales;       // a float for each expert, that its products are multiplied by
    format_t format;
    int rows, cols;
} matrix_t;

// An adapter's addition to a matrix, scale * B A. There is none if `rank` is 0.
typedef struct {
    size_t a;       // F16 [experts][rank / RANK_GROUP][blocks][RANK_GROUP][BLOCK]
    size_t b;       // F16 [experts][strips][rank][STRIP]
    buffer_t inner; // A x; for a table, a row for each token of the vocabulary, and no `a`
    int rank, rows; // rounded up to whole groups, and to whole strips
    float scale;
} lora_t;

// Looks each row up by its token, or by its position.
typedef struct {
    matrix_t table;
    lora_t lora;
    buffer_t out;
    bool by_position;
} embed_t;

// Copies in the floats that a segment gives with its rows.
typedef struct {
    buffer_t out;
} given_t;

// Copies out each segment's `revealed` rows, to a `column` of rows that lie `pitch` apart.
typedef struct {
    buffer_t source;
    int column, pitch;
} reveal_t;

// An RMS norm, or if `centered` a layer norm, over each of `groups` equal parts.
typedef struct {
    buffer_t source, out;
    size_t weight, bias;
    int groups;
    bool centered;
    float epsilon;
} norm_t;

// See map_row_t. `x` is read as `groups` parts whose starts lie `pitch` apart.
typedef struct {
    buffer_t x, scale, bias, times, plus, out;
    activation_t activation;
    int groups, pitch;
} map_t;

// out += (a · b) v, in each of `groups` equal parts
typedef struct {
    buffer_t a, b, v, out;
    int groups;
} bonus_t;

typedef struct {
    buffer_t source, out;
    size_t weights, bias;
    size_t state; // floats into the sequence's state
    int taps;
    activation_t activation;
} convolution_t;

// See state_rule_t. Heads share key heads in turn under the delta rule, and otherwise in runs.
typedef struct {
    buffer_t q, k, v, decay, strength, probe, erase, out;
    size_t state; // floats into the sequence's state: [head][strip of values][key][BLOCK]
    state_rule_t rule;
    int heads, key_heads;
} recurrence_t;

// Each row takes the `used` experts with the highest score + bias. Their weights are the scores, or
// their softmax, made to add up to `scale`.
typedef struct {
    buffer_t scores, source, slots;
    size_t bias, routing;
    int used;
    bool softmax;
    float scale;
} route_t;

// Adds the weighted slots of each row to `out`.
typedef struct {
    buffer_t slots, out;
} combine_t;

typedef struct {
    int expert, slot;
    float weight;
} choice_t;

typedef struct {
    int expert, first, count; // slots
} group_t;

typedef struct {
    choice_t choices[MAX_ROWS * MAX_USED_EXPERTS]; // [rows][used]
    group_t groups[MAX_ROWS * MAX_USED_EXPERTS];
    int used, group_count;
} routing_t;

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
    size_t quantized; // room for what quantized weights read, in both forms; or none
    size_t norm;
    float epsilon;
} operand_t;

typedef enum { STORE, ADD, LOGITS } result_t;

// scale * activation(weights · x + bias), or if `gate` has rows,
// scale * activation(gate · x + gate_bias) * (weights · x + bias)
typedef struct {
    matrix_t weights, gate;
    lora_t lora, gate_lora;
    size_t bias, gate_bias;
    buffer_t out;
    result_t result;
    activation_t activation;
    float scale;
    int operand;
} product_t;

// Independent products that run as one job.
typedef struct {
    operand_t operands[MAX_BRANCHES];
    product_t products[MAX_BRANCHES];
    int operand_count, product_count;
} matmul_t;

// magnitude * (cos, sin) of position * frequency, for each pair of channels.
typedef struct {
    size_t frequencies;
    buffer_t out;
    float magnitude;
    int last; // later positions count as this one
} turns_t;

// With a window, a query sees that many of the latest positions, and the first `sinks`. For the
// sinks it is rotated by `sink_turns`, as if the positions between had never been.
// Without `k` and `v` it stores nothing, and reads the KV heads of another step.
typedef struct {
    buffer_t q, k, v, turns, sink_turns, out;
    size_t page_offset, head_bytes; // where this layer's KV heads lie in a page
    size_t partials;                // partial_t [MAX_PARTIALS]
    size_t sink_logits;             // [heads]: one more score in each softmax, with no value
    int page_kind, heads, kv_heads, head_dim, window, sinks;
    bool halves, bytes; // see `rotate` and kv_head_t
    // Scores are multiplied by scale * (1 + temperature * log(1 + position / period)).
    float scale, temperature;
    int period;
} attention_t;

// All buffers have one width.
typedef struct {
    buffer_t q, k, v, decay, gate, out;
    size_t norm;
    size_t state, head_floats; // floats into the sequence's state
    int heads, head_dim;
    float epsilon;
} glra_t;

// Drops the rows whose logits nobody wants. No step that follows may store anything.
typedef struct {
    buffer_t buffers[MAX_BRANCHES];
    int count;
    bool last; // otherwise the rows that are to be revealed stay too
} narrow_t;

#include "encoder.h"

typedef enum {
    EXCHANGE,
    TOKEN_TYPES,
    EMBED,
    NORM,
    GIVEN,
    REVEAL,
    SHIFT,
    MATMUL,
    TURNS,
    ATTENTION,
    GLRA,
    NARROW,
    MAP,
    BONUS,
    CONVOLUTION,
    RECURRENCE,
    ROUTE,
    COMBINE
} step_kind_t;

typedef struct {
    step_kind_t kind;
    union {
        exchange_t exchange;
        token_types_t token_types;
        embed_t embed;
        norm_t norm;
        given_t given;
        reveal_t reveal;
        shift_t shift;
        matmul_t matmul;
        turns_t turns;
        attention_t attention;
        glra_t glra;
        narrow_t narrow;
        map_t map;
        bonus_t bonus;
        convolution_t convolution;
        recurrence_t recurrence;
        route_t route;
        combine_t combine;
    };
} step_t;

// A thread's own memory.
typedef struct {
    union {
        struct {
            panel_scratch_t panel;
            float strip[GROUP_TOKENS][STRIP], gate[GROUP_TOKENS][STRIP];
        };
        struct {
            queries_t queries;
            partial_t total[SPAN_QUERIES], next[SPAN_QUERIES];
        };
    };
    int64_t busy, longest_task; // nanoseconds of this job, in a profile
} scratch_t;

// Nanoseconds that a step has taken. A job is the part of it that has several tasks.
typedef struct {
    int64_t total, in_jobs;
    int64_t busy;      // in the jobs' tasks, added over the threads
    int64_t simulated; // what the jobs would take if `cores` threads shared those tasks
} profile_t;

typedef struct {
    const kernels_t *kernels;
    pool_t *pool;
    uint8_t *arena;
    scratch_t *scratch; // [threads]
    step_t *steps;
    profile_t *profile; // [steps], added to if it is set
    int step_count, threads;
    int cores; // that steps are cut up for: `threads`, but in a simulation
} plan_t;

// Consecutive rows of a batch that continue one sequence.
typedef struct {
    const int32_t *tokens;
    float *state;
    uint8_t *const *pages; // [pages][PAGE_KINDS]
    int position;          // of the first row
    int rows;
    int wanted;   // logits are computed for this many rows at the end
    int revealed; // and hidden states for this many
    float *hidden;
    const float *given; // [rows][width]
} segment_t;

// Runs at most MAX_ROWS rows of distinct sequences; writes the wanted rows' logits in order.
void plan_run(const plan_t *, const segment_t *, int segment_count, float *logits);

// Goes on with a batch of texts for about so long. Returns whether it is done.
bool plan_encode(const plan_t *, texts_t *, int64_t nanoseconds);

// Packs the matrices as one job, so that the threads write far apart. Threads that first touch one
// huge page together would each have the system clear a copy of it.
void plan_pack(const plan_t *, const matrix_t *, int count);

// On all threads: reads the memory once, or else does `tasks` times PROBE_WORK multiply-adds.
void plan_probe(const plan_t *, const uint8_t *memory, size_t size, int streams, int tasks);
