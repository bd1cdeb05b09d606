#pragma once
#include "kernels.h"

// The filters apply in this order, all before the temperature, as in llama.cpp.
typedef struct {
    int top_k;         // 0 keeps all
    float top_p;       // 1 keeps all
    float min_p;       // 0 keeps all
    float temperature; // 0 takes the likeliest token, and the lowest id among equals
} filters_t;

// Draws the token with the largest sum of its logit, over the temperature, and Gumbel noise. That
// noise depends on `draw` plus its id alone. Returns -1 if the logits hold NaN or allow no token.
// `keys` and `weights` are scratch, n long.
int sample(const kernels_t *, const float *logits, int n, const filters_t *, uint64_t draw,
           uint64_t *keys, float *weights);

typedef struct {
    uint64_t draw;  // as `sample` will get it
    float strength; // of its noise beside a drafter's logits; at most 1
} noise_t;

typedef struct {
    int token;          // -1 if none is in the running, or a logit is NaN
    float logit, total; // with noise: its own, and the logarithm of the sum of all exponentials
} guess_t;

// Guesses what `sample` will draw, from a drafter's logits of n `tokens`; NULL for 0 to n - 1.
// `rival` is the largest logit of any tokens that are not among them.
guess_t guess(const kernels_t *, const float *logits, const int32_t *tokens, int n, float rival,
              noise_t);

// Finds the `k` likeliest of n >= k tokens, in order. Those that it takes from under `floor` may be
// any. `keys` is scratch, k long.
void rank_tokens(const kernels_t *, const float *logits, int n, int k, float floor, uint64_t *keys,
                 int32_t *tokens);
