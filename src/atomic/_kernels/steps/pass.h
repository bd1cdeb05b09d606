// One forward pass, as its steps see it.
#pragma once
#include "../plan.h"

typedef struct {
    const plan_t *plan;
    const kernels_t *kernels;
    const step_t *step; // the one that is running
    const segment_t *segments;
    int segment_count, rows;
    int first_row[MAX_ROWS];  // of each segment
    int segment_of[MAX_ROWS]; // each row
    routing_t *routing;       // while the rows are experts' slots
    float *logits;
    const struct chunk *chunk;    // an encoder's
    int base_row;                 // where its rows start in the buffers
    segment_t narrowed[MAX_ROWS]; // the segments, once only their wanted rows are left
} pass_t;

INLINE float *floats_at(const pass_t *pass, size_t offset) {
    return offset ? (float *)(pass->plan->arena + offset) : NULL;
}

INLINE float *row_of(const pass_t *pass, buffer_t buffer, int row) {
    return (float *)(pass->plan->arena + buffer.offset) +
           (size_t)(pass->base_row + row) * buffer.stride;
}

// Where the rows of an operand are quantized to.
INLINE uint8_t *room_of(const pass_t *pass, const operand_t *operand) {
    const size_t block_bytes = sizeof(quantized_t) + sizeof(super_t) / SUPER_BLOCKS;
    return pass->plan->arena + operand->quantized +
           ROUND_UP(pass->base_row * block_bytes * CEIL_DIV(operand->source.width, BLOCK),
                    CACHE_LINE);
}

INLINE const segment_t *segment_of(const pass_t *pass, int row) {
    return &pass->segments[pass->segment_of[row]];
}

// How many rows of its segment come before this one.
INLINE int index_of(const pass_t *pass, int row) {
    return row - pass->first_row[pass->segment_of[row]];
}

INLINE int position_of(const pass_t *pass, int row) {
    return segment_of(pass, row)->position + index_of(pass, row);
}

INLINE int strips_of(const matrix_t *matrix) { return CEIL_DIV(matrix->rows, STRIP); }

INLINE weights_t weights_of(const plan_t *plan, const matrix_t *m) {
    const uint8_t *data = m->panels ? plan->arena + m->panels : (const uint8_t *)m->address;
    return (weights_t){data, m->format, m->rows, m->cols, m->panels, (const uint16_t *)m->grid};
}

// `pool_run`, and a profile's account of it.
void run_job(const pass_t *, task_fn *, const void *job, int tasks);

// Calls `visit` for every row. A few rows stay on the calling thread, which is quicker than a job.
typedef void row_fn(const pass_t *, int row, scratch_t *);
void each_row(const pass_t *, row_fn *visit);

// See lora_t. `add_lora` is for the strip at `row`, and follows the step's `run_lora_down`.
void run_lora_down(const pass_t *);
void add_lora(const pass_t *, const lora_t *, group_t, int row, float (*out)[STRIP]);
void add_embedding_lora(const pass_t *, int row, float *out);

void run_step(pass_t *);
void run_embed(const pass_t *);
void run_norm(const pass_t *);
void run_given(const pass_t *);
void run_reveal(const pass_t *);
void run_shift(const pass_t *);
void run_turns(const pass_t *);
void run_narrow(pass_t *);
void run_matmul(const pass_t *);
void run_attention(const pass_t *);
void run_glra(const pass_t *);
void run_map(const pass_t *);
void run_bonus(const pass_t *);
void run_convolution(const pass_t *);
void run_recurrence(const pass_t *);
void run_route(pass_t *);
void run_combine(pass_t *);
