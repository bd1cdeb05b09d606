// Sampling never sorts the vocabulary. Vector passes find the candidates, and a heap gives up only
// as many of them, in order, as the filters ask for.
#include "sample.h"

#include <float.h>
#include <math.h>
#include <string.h>

// Keys order as their logits do, and equal logits by falling id.
static uint64_t key_of(const float *logits, int id) {
    float logit = logits[id] + 0.f; // -0 becomes 0
    uint32_t bits;
    memcpy(&bits, &logit, sizeof bits);
    return (uint64_t)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (uint32_t)~id;
}

static int id_of(uint64_t key) { return (int)~(uint32_t)key; }

typedef enum { LEAST_FIRST, GREATEST_FIRST } order_t;

static void sift_down(uint64_t *heap, int count, int i, order_t order) {
    const uint64_t flip = order == GREATEST_FIRST ? UINT64_MAX : 0, key = heap[i];
    for (int child; (child = 2 * i + 1) < count; i = child) {
        if (child + 1 < count && (heap[child + 1] ^ flip) < (heap[child] ^ flip)) child++;
        if ((key ^ flip) < (heap[child] ^ flip)) break;
        heap[i] = heap[child];
    }
    heap[i] = key;
}

static void heapify(uint64_t *keys, int count, order_t order) {
    for (int i = count / 2 - 1; i >= 0; i--) sift_down(keys, count, i, order);
}

// Logits under `floor` need not be the largest ones.
static void collect_top(const kernels_t *kernels, const float *logits, int n, int k, float floor,
                        uint64_t *keys) {
    for (int id = 0; id < k; id++) keys[id] = key_of(logits, id);
    heapify(keys, k, LEAST_FIRST);
    for (int id = k;
         (id = kernels->find_at_least(logits, id, n, MAX(floor, logits[id_of(keys[0])]))) < n;
         id++) {
        keys[0] = MAX(keys[0], key_of(logits, id));
        sift_down(keys, k, 0, LEAST_FIRST);
    }
}

void rank_tokens(const kernels_t *kernels, const float *logits, int n, int k, float floor,
                 uint64_t *keys, int32_t *tokens) {
    collect_top(kernels, logits, n, k, floor, keys);
    while (k--) {
        tokens[k] = id_of(keys[0]);
        keys[0] = keys[k];
        sift_down(keys, k, 0, LEAST_FIRST);
    }
}

static int collect_from(const kernels_t *kernels, const float *logits, int n, float floor,
                        uint64_t *keys) {
    int count = 0;
    for (int id = 0; (id = kernels->find_at_least(logits, id, n, floor)) < n; id++)
        keys[count++] = key_of(logits, id);
    return count;
}

static void weigh(const kernels_t *kernels, const float *logits, const uint64_t *keys, int count,
                  float top, float scale, float *weights) {
    for (int i = 0; i < count; i++) weights[i] = logits[id_of(keys[i])];
    kernels->exp_sum(weights, count, top, scale, weights);
}

static double sum_of(const float *weights, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += weights[i];
    return sum;
}

// Moves the fewest likeliest keys whose exp(logit - top) reach `mass` to the end; returns how many.
static int take_nucleus(const float *logits, float top, double mass, uint64_t *keys, int count) {
    heapify(keys, count, GREATEST_FIRST);
    int left = count;
    do {
        uint64_t best = keys[0];
        mass -= expf(logits[id_of(best)] - top);
        keys[0] = keys[--left];
        sift_down(keys, left, 0, GREATEST_FIRST);
        keys[left] = best;
    } while (mass > 0 && left > 0);
    return count - left;
}

// In (0, 1), from SplitMix64. A token's Gumbel noise is -log(-log(1 - this)).
static double uniform_for(uint64_t draw, int token) {
    uint64_t x = (draw + token) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return ((int64_t)((x ^ x >> 31) >> 12) + 0.5) * 0x1p-52;
}

// Each token waits for an exponential time, divided by its weight, and the first to arrive wins.
static int race(const uint64_t *keys, const float *weights, int count, uint64_t draw) {
    double earliest = DBL_MAX;
    int winner = -1;
    for (int i = 0; i < count; i++) {
        const double uniform = uniform_for(draw, id_of(keys[i]));
        if (uniform >= earliest * weights[i]) continue; // the wait is longer still
        const double arrival = -log1p(-uniform) / weights[i];
        if (arrival < earliest) earliest = arrival, winner = id_of(keys[i]);
    }
    return winner;
}

int sample(const kernels_t *kernels, const float *logits, int n, const filters_t *filters,
           uint64_t draw, uint64_t *keys, float *weights) {
    const float top = kernels->largest(logits, n);
    if (!isfinite(top)) return -1;
    if (filters->temperature == 0) return kernels->find_at_least(logits, 0, n, top);

    const float min_p_floor = fmaxf(top + logf(filters->min_p), -FLT_MAX);
    const bool has_nucleus = filters->top_p < 1;
    int count = filters->top_k;
    double mass = 0; // of all that top-k keeps
    if (count > 0 && count < n) {
        collect_top(kernels, logits, n, count, -INFINITY, keys);
        weigh(kernels, logits, keys, count, top, 1, weights);
        mass = sum_of(weights, count);
    } else {
        float floor = min_p_floor;
        if (has_nucleus) {
            // Tokens that each hold under 1 / n of the mass left out cannot be in the nucleus.
            mass = kernels->exp_sum(logits, n, top, 1, weights);
            floor = fmaxf(floor, top + logf(fminf(1, (1 - filters->top_p) * mass / n)));
        }
        count = collect_from(kernels, logits, n, floor, keys);
    }
    if (has_nucleus) {
        int taken = take_nucleus(logits, top, filters->top_p * mass, keys, count);
        keys += count - taken;
        count = taken;
    }
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (logits[id_of(keys[i])] >= min_p_floor) keys[kept++] = keys[i];

    weigh(kernels, logits, keys, kept, top,
          fminf(fmaxf(1 / filters->temperature, FLT_MIN), FLT_MAX), weights);
    return race(keys, weights, kept, draw);
}

// A token further under a drafter's likeliest one seldom passes the filters, whatever its noise.
static const float GUESS_REACH = 3.5f;

guess_t guess(const kernels_t *kernels, const float *logits, const int32_t *tokens, int n,
              float rival, noise_t noise) {
    const float top = kernels->largest(logits, n);
    if (!isfinite(top)) return (guess_t){-1, top, top};
    float unused[1024], total = 0, best = 0;
    const int most = sizeof unused / sizeof *unused;
    for (int i = 0; i < n; i += most)
        total += kernels->exp_sum(logits + i, MIN(most, n - i), top, 1, unused);
    const float floor = fmaxf(top, rival) - (noise.strength ? GUESS_REACH : 0);
    int winner = -1;
    for (int i = 0; (i = kernels->find_at_least(logits, i, n, floor)) < n; i++) {
        const int token = tokens ? tokens[i] : i;
        const float weight = expf(logits[i] - top), wait = -log1p(-uniform_for(noise.draw, token));
        const float noisy = weight * powf(wait, -noise.strength);
        total += noisy - weight;
        if (noisy > best) best = noisy, winner = token;
    }
    return (guess_t){winner, top + logf(best), top + logf(total)};
}
