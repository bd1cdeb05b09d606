// Training: a list of layers, run in order for the loss and in reverse for the gradients.
//
// Rows are the tokens of several sequences end to end. A `void *` holds BF16 if `half` is set, and
// otherwise F32. Counts of rows and widths are multiples of 32, and head_dim of 16.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const int32_t *ids;     // [rows]
    const int32_t *bounds;  // [sequences + 1]: each sequence's first row, then `rows`
    const int32_t *wanted;  // [scored]: the rows that predict something
    const int32_t *targets; // [scored]: what they should; negative for padding
    const float *taught;    // [scored][vocabulary]: a teacher's probabilities, or NULL
    float teacher_weight;
    int sequences, rows, scored;
    size_t capacity; // the rows in each plane of a buffer that has several
    bool half;
    float
        *scratch; // RECALL_PLANES * (rows + 1) * head_dim, or TRAINING_DEPTH * (any width + a tile)
    double loss;  // the sum over the scored rows
} shard_t;

// An array and the loss's gradient with respect to it. Parameters' gradients are F32, and are added
// to. Those of activations are stored, except along the residual stream.
typedef struct {
    void *value, *gradient;
} dual_t;

typedef enum { LOOKUP, MIX, LINEAR, RECALL, GATE, SELECT, LOSS } layer_kind_t;

// LOOKUP  kept = weight[ids], from an F32 table of `width` columns.
// MIX     kept = previous + in, the residual stream, whose gradient is one buffer for all layers.
//         With n its norm, out[b] = weight[0][b] n[t] + weight[1][b] n[t - 1] for `count` planes.
// LINEAR  out = in weightᵀ, with weight [count][width] in the activations' type.
// RECALL  GLRA (see loops/glra.h) on `count` heads of `width`. `in` has planes for q, k, v, decay
//         and gate, `bias` rows for the last two; weight is the norm's, and kept is q S.
// GATE    out = silu(gate) * up, where a row of `in` holds `width` of each.
// SELECT  out = in[wanted].
// LOSS    Cross-entropy and the teacher's divergence, on the first `count` of `width` logits.
typedef struct {
    layer_kind_t kind;
    dual_t in, out, weight, bias;
    dual_t previous, kept; // F32
    int width, count;
    bool scored_only; // works on the scored rows
    float epsilon;
} layer_t;

enum {
    TRAINING_TILE = 32,   // columns of a product that are worked on at once
    TRAINING_DEPTH = 128, // 32-bit words that a weight's gradient sums at once
    RECALL_PLANES = 8,
};
