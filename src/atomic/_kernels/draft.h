// How a trained drafter chooses its token: from a shortlist, or from the text so far.
#pragma once
#include "sample.h"

// A token of the text is in one of COPY_CLASSES, by how many tokens before it match the end of the
// text, and by how often it has followed a match of that length. Class 0 is for absent tokens.
//
// A cue is a number for each token, which the drafter multiplies by a gain and adds to its logit.
enum {
    COPY_WINDOW = 1024, // tokens at the end of the text
    COPY_LONGEST = 5,
    COPY_REPEATS = 4,
    COPY_CLASSES = 1 + (COPY_LONGEST + 1) * COPY_REPEATS,
    MODEL_CUES = 2, // how high the model ranked a token: just now, and lately
    TEXT_CUES = 4,  // see mention_t
    CUES = MODEL_CUES + TEXT_CUES,
    DRAFT_GAINS = COPY_CLASSES + 2 * CUES, // a first draft token's cues, and then a later one's
};

typedef struct {
    int32_t token, copy_class;
    // How recent it is; how common; how well the tokens before it match the end of the text, but
    // for the last; and its share of what has followed that last token.
    float cues[TEXT_CUES];
} mention_t;

// Lists each token of the text once, and returns how many there are. `slots` is indexed by token,
// holds zeros, and is left so.
int find_mentions(const int32_t *text, int length, int16_t *slots, mention_t out[COPY_WINDOW]);

// What the model passes over at one position often comes soon after.
enum { CANDIDATES = 160, LOWEST_CANDIDATE = -24 };

// Finds its likeliest tokens in order, and their logits less the largest. None of those is under
// LOWEST_CANDIDATE, and the tokens that have that one mean nothing.
void find_candidates(const kernels_t *, const float *logits, int n, int32_t tokens[CANDIDATES],
                     float values[CANDIDATES]);

// Sets `now` to how far each of n tokens stands above the last candidate, and adds that to the
// fading sum in `lately`.
void note_candidates(const int32_t tokens[CANDIDATES], const float values[CANDIDATES], int n,
                     float *now, float *lately);

typedef struct {
    const uint8_t *rows;      // Q8_0 [vocabulary][width], for the tokens outside the shortlist
    float bias;               // of each of those
    const int32_t *shortlist; // [listed] tokens
    const int32_t *places;    // [vocabulary]: in the shortlist, or -1
    int16_t *slots;           // [vocabulary], for `find_mentions`
    int width, listed;
} draft_head_t;

typedef struct {
    const int32_t *text;
    int length;
    bool is_later;             // the text ends in a draft token
    const float *now, *lately; // [vocabulary]: the model's first cue, and the square of its second
    noise_t noise;
} draft_context_t;

// `out` is [width] of state, then [listed] logits, then [DRAFT_GAINS]. A class's gain is added to
// its tokens' logits. Class 0 adds nothing; its place holds the logit of all the tokens that cannot
// be chosen. Overwrites the logits. Returns its guess, or -1 for NaN, and sets its chance.
int draft_token(const kernels_t *, const draft_head_t *, const draft_context_t *, float *out,
                float *chance);
