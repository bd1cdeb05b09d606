// How a trained drafter chooses its token: from a shortlist, or from the text so far.
#pragma once
#include "kernels.h"

// A token of the text is in one of COPY_CLASSES, by how many tokens before it match the end of the
// text, and by how often it has followed a match of that length. Class 0 is for absent tokens.
enum {
    COPY_WINDOW = 1024, // tokens at the end of the text
    COPY_LONGEST = 5,
    COPY_REPEATS = 4,
    COPY_CLASSES = 1 + (COPY_LONGEST + 1) * COPY_REPEATS,
};

// Sets the class of each token of the text. `classes` is indexed by token, and starts as zeros.
void copy_classes(const int32_t *text, int length, uint8_t *classes);

typedef struct {
    const uint8_t *rows;      // Q8_0 [vocabulary][width], for the tokens outside the shortlist
    float bias;               // of each of those
    const int32_t *shortlist; // [listed] tokens
    const int32_t *places;    // [vocabulary]: in the shortlist, or -1
    int width, listed;
} draft_head_t;

// `out` is [width] of state, then [listed] logits, then [COPY_CLASSES] that a token's class adds to
// its logit. Class 0 adds nothing; its place holds the logit of all the tokens that cannot be
// chosen. Overwrites the logits. Returns the likeliest token, or -1 for NaN, and sets its chance.
// `classes` is [vocabulary] of zeros, and is left so.
int draft_token(const kernels_t *, const draft_head_t *, const int32_t *text, int length,
                float *out, uint8_t *classes, float *chance);
