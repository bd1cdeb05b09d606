// The parts of an ATOMIC block between its matrix products, forward and backward, for training.
//
// Rows are the tokens of several sequences end to end; sequence s is rows bounds[s] to bounds[s + 1].
// A `void *` holds BF16 if `half` is set, else F32. Widths are multiples of 16. A field named d_x is
// the loss's gradient with respect to x. Those of parameters are added to; the others are stored.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const int32_t *bounds;
    int sequences, rows;
    bool half;
} packing_t;

// sum = x + update,   n = sum / rms(sum),   out[b] = now[b] n[t] + before[b] n[t - 1]
typedef struct {
    float *x, *sum, *d_x, *d_sum;             // [rows][width]
    void *update, *d_update;                  // [rows][width]
    float *now, *before, *d_now, *d_before;   // [branches][width]
    void *out, *d_out;                        // [branches][rows][width]
    float *scratch;                           // [2][width]
    int width, branches;
    float epsilon;
} mixing_t;

// GLRA with its norm and gate; see loops/glra.h.
typedef struct {
    void *projected, *d_projected; // [q, k, v, decay, gate][rows][heads * head_dim]
    float *bias, *d_bias;          // [decay, gate][heads * head_dim]
    float *norm, *d_norm;          // [head_dim]
    float *recalled;               // q S, kept for the backward pass: rows * heads * head_dim
    void *out, *d_out;             // [rows][heads * head_dim]
    float *scratch;                // [RECALL_PLANES][longest sequence + 1][head_dim]
    int heads, head_dim;
    float epsilon;
} recall_t;

enum { RECALL_PLANES = 8 };

// out = silu(gate) * up
typedef struct {
    void *projected, *d_projected; // [gate, up][rows][width]
    void *out, *d_out;             // [rows][width]
    int width;                     // any, as long as rows * width is a multiple of 16
} gating_t;

typedef struct {
    void (*mix)(const packing_t *, const mixing_t *, bool backward);
    void (*recall)(const packing_t *, const recall_t *, bool backward);
    void (*gate)(const packing_t *, const gating_t *, bool backward);
} training_kernels_t;
