#pragma once
#include "kernels.h"

// The filters apply in this order, all before the temperature, as in llama.cpp.
typedef struct {
    int top_k;         // 0 keeps all
    float top_p;       // 1 keeps all
    float min_p;       // 0 keeps all
    float temperature; // 0 takes the likeliest token, and the lowest id among equals
} filters_t;

// Draws a token with `uniform` in [0, 1). Returns -1 if the logits hold NaN or allow no token.
// `keys` and `weights` are scratch, n long.
int sample(const kernels_t *, const float *logits, int n, const filters_t *, double uniform,
           uint64_t *keys, float *weights);

// Finds the `k` likeliest of n >= k tokens, in order. Those that it takes from under `floor` may be
// any. `keys` is scratch, k long.
void rank_tokens(const kernels_t *, const float *logits, int n, int k, float floor, uint64_t *keys,
                 int32_t *tokens);
