// The recurrences of the published families. Each call takes a strip of the state through all of a
// segment's tokens, so that the strip stays in L1.
#pragma once

enum {
    STRIP_VECTORS = BLOCK / LANES,
    WAYS = STRIP_VECTORS < 4 ? 2 : 1, // separate sums over the keys, to hide the latency
    ROWS_AHEAD = 3,
};

#define EACH_WAY(way, j)                                                                           \
    UNROLLED (way, WAYS)                                                                           \
        UNROLLED (j, STRIP_VECTORS)

INLINE vf sum_of_ways(vf sums[WAYS][STRIP_VECTORS], int j) {
    return WAYS > 1 ? sums[0][j] + sums[WAYS - 1][j] : sums[0][j];
}

INLINE rows_t probes_of(state_rule_t rule, const recurrent_strip_t *r) {
    return rule == DELTA ? r->k : r->probe;
}

// A strip's rows lie too far apart for the processor to fetch them ahead by itself.
INLINE void fetch_row_ahead(rows_t rows, size_t token, int floats) {
    for (int i = 0; i < floats; i += CACHE_LINE / sizeof(float))
        prefetch(rows.first, ((token + ROWS_AHEAD) * rows.stride + i) * sizeof(float), CACHE_LINE);
}

// Decay, update and read-out are one pass over the strip. `held` is what the token's probe reads
// from the state; unless it is the last token, the same pass leaves the next one's there.
INLINE void recur_token(state_rule_t rule, bool is_last, const recurrent_strip_t *r, size_t t,
                        vf held[WAYS][STRIP_VECTORS]) {
    const float *q = at(r->q, t), *k = at(r->k, t), *decay = at(r->decay, t);
    const vf head_decay = vf_set(*decay);
    vf read[WAYS][STRIP_VECTORS] = {0}, probed[STRIP_VECTORS], written[STRIP_VECTORS];
    UNROLLED (j, STRIP_VECTORS) {
        probed[j] = sum_of_ways(held, j);
        written[j] = vf_load_first(at(r->v, t) + j * LANES, r->values - j * LANES, 0);
        if (rule == DELTA) written[j] -= probed[j] * head_decay;
        if (rule != RWKV7) written[j] *= *at(r->strength, t);
    }
    EACH_WAY (way, j) held[way][j] = vf_set(0);
    for (size_t i = 0; i < (size_t)r->keys; i += WAYS) {
        vf cells[WAYS][STRIP_VECTORS]; // stored last, or q and k would be loaded for each anew
        EACH_WAY (way, j) {
            float *cell = r->state + (i + way) * BLOCK + j * LANES;
            if (is_last && j * LANES % 16 == 0) // the next strip
                fetch_to_l2((uintptr_t)(cell + r->keys * BLOCK), CACHE_LINE);
            vf s = vf_load(cell) * (rule == RWKV7 ? vf_set(decay[i + way]) : head_decay);
            s = vf_fma(vf_set(k[i + way]), written[j], s);
            if (rule == RWKV7) s = vf_fma(vf_set(at(r->erase, t)[i + way]), probed[j], s);
            read[way][j] = vf_fma(s, vf_set(q[i + way]), read[way][j]);
            if (rule != SELECTIVE && !is_last)
                held[way][j] =
                    vf_fma(s, vf_set(at(probes_of(rule, r), t + 1)[i + way]), held[way][j]);
            cells[way][j] = s;
        }
        EACH_WAY (way, j) vf_store(r->state + (i + way) * BLOCK + j * LANES, cells[way][j]);
    }
    UNROLLED (j, STRIP_VECTORS)
        vf_store_first(at(r->out, t) + j * LANES, sum_of_ways(read, j), r->values - j * LANES);
}

// See state_rule_t.
INLINE void recur_as(state_rule_t rule, const recurrent_strip_t *strip) {
    const recurrent_strip_t r = *strip;
    vf held[WAYS][STRIP_VECTORS] = {0};
    for (size_t i = 0; rule != SELECTIVE && i < (size_t)r.keys; i += WAYS)
        EACH_WAY (way, j)
            held[way][j] = vf_fma(vf_load(r.state + (i + way) * BLOCK + j * LANES),
                                  vf_set(probes_of(rule, &r).first[i + way]), held[way][j]);
    for (size_t t = 0; t + 1 < (size_t)r.tokens; t++) {
        fetch_row_ahead(r.q, t, r.keys);
        fetch_row_ahead(r.k, t, r.keys);
        fetch_row_ahead(r.v, t, BLOCK);
        fetch_row_ahead(r.out, t, BLOCK);
        recur_token(rule, false, &r, t, held);
    }
    recur_token(rule, true, &r, r.tokens - 1, held);
}

// Mamba: every cell has a decay of its own, exp(step * rate).
static void recur_by_cell(const recurrent_strip_t *strip) {
    const recurrent_strip_t r = *strip;
    for (size_t t = 0; t < (size_t)r.tokens; t++)
        for (int j = 0; j < r.values; j += LANES) {
            vf step = vf_load_first(at(r.strength, t) + j, r.values - j, 0), read = vf_set(0);
            vf written = vf_load_first(at(r.v, t) + j, r.values - j, 0) * step;
            for (int i = 0; i < r.keys; i++) {
                float *cell = r.state + i * BLOCK + j;
                vf decay = vf_exp(step * vf_load(r.decay.first + i * BLOCK + j));
                vf s = vf_fma(vf_load(cell), decay, written * at(r.k, t)[i]);
                vf_store(cell, s);
                read = vf_fma(s, vf_set(at(r.q, t)[i]), read);
            }
            vf_store_first(at(r.out, t) + j, read, r.values - j);
        }
}

static void recur(state_rule_t rule, const recurrent_strip_t *strip) {
    switch (rule) {
    case SELECTIVE: return recur_as(SELECTIVE, strip);
    case DELTA: return recur_as(DELTA, strip);
    case RWKV7: return recur_as(RWKV7, strip);
    case BY_CELL: return recur_by_cell(strip);
    }
}

INLINE void convolve_as(activation_t activation, int taps, const convolution_strip_t *strip) {
    const convolution_strip_t c = *strip;
    for (size_t t = 0; t < (size_t)c.tokens; t++) {
        if (t + ROWS_AHEAD < (size_t)c.tokens) {
            fetch_row_ahead(c.x, t, c.width);
            fetch_row_ahead(c.out, t, c.width);
        }
        for (int i = 0; i < c.width; i += LANES) {
            vf newer = vf_load_first(at(c.x, t) + i, c.width - i, 0);
            vf sum = newer * vf_load(c.weights + (taps - 1) * c.pitch + i);
            for (int tap = taps - 2; tap >= 0; tap--) {
                vf older = vf_load(c.state + tap * c.pitch + i);
                vf_store(c.state + tap * c.pitch + i, newer);
                sum = vf_fma(newer = older, vf_load(c.weights + tap * c.pitch + i), sum);
            }
            if (c.bias) sum += vf_load(c.bias + i);
            vf_store_first(at(c.out, t) + i, activated(activation, sum), c.width - i);
        }
    }
}

static void convolve(const convolution_strip_t *strip) {
    if (strip->activation == SILU && strip->taps == 4) // Qwen3.5 and the Mambas
        convolve_as(SILU, 4, strip);
    else
        convolve_as(strip->activation, strip->taps, strip);
}
