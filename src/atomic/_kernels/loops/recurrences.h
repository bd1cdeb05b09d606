// The recurrences of the published families. Each call takes a strip of the state through all of a
// segment's tokens, so that the strip stays in L1.
#pragma once

enum {
    STRIP_VECTORS = BLOCK / LANES,
    WAYS = STRIP_VECTORS < 4 ? 2 : 1, // separate sums over the keys, to hide the latency
};

#define EACH_WAY(way, j)                                                                           \
    UNROLLED (way, WAYS)                                                                           \
        UNROLLED (j, STRIP_VECTORS)

// See state_rule_t. Decay, update and read-out are one pass over the strip.
INLINE void recur_as(state_rule_t rule, const recurrent_strip_t *strip) {
    const recurrent_strip_t r = *strip;
    for (size_t t = 0; t < (size_t)r.tokens; t++) {
        const float *q = at(r.q, t), *k = at(r.k, t), *decay = at(r.decay, t);
        vf held[WAYS][STRIP_VECTORS] = {0}, read[WAYS][STRIP_VECTORS] = {0}, written[STRIP_VECTORS];
        if (rule != SELECTIVE) {
            const float *probe = rule == DELTA ? k : at(r.probe, t);
            for (int i = 0; i < r.keys; i += WAYS) EACH_WAY(way, j)
            held[way][j] = vf_fma(vf_load(r.state + (i + way) * BLOCK + j * LANES),
                                  vf_set(probe[i + way]), held[way][j]);
        }
        UNROLLED (j, STRIP_VECTORS) {
            if (WAYS > 1) held[0][j] += held[WAYS - 1][j];
            written[j] = vf_load_first(at(r.v, t) + j * LANES, r.values - j * LANES, 0);
            if (rule == DELTA) written[j] -= held[0][j] * *decay;
            if (rule != RWKV7) written[j] *= *at(r.strength, t);
        }
        const vf head_decay = vf_set(*decay);
        for (int i = 0; i < r.keys; i += WAYS) EACH_WAY(way, j) {
                float *cell = r.state + (i + way) * BLOCK + j * LANES;
                if (!t && j * LANES % 16 == 0) // the next strip
                    fetch_to_l2((uintptr_t)(cell + r.keys * BLOCK), CACHE_LINE);
                vf s = vf_load(cell) * (rule == RWKV7 ? vf_set(decay[i + way]) : head_decay);
                s = vf_fma(vf_set(k[i + way]), written[j], s);
                if (rule == RWKV7) s = vf_fma(vf_set(at(r.erase, t)[i + way]), held[0][j], s);
                vf_store(cell, s);
                read[way][j] = vf_fma(s, vf_set(q[i + way]), read[way][j]);
            }
        UNROLLED (j, STRIP_VECTORS)
            vf_store_first(at(r.out, t) + j * LANES,
                           WAYS > 1 ? read[0][j] + read[WAYS - 1][j] : read[0][j],
                           r.values - j * LANES);
    }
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

static void convolve(const convolution_strip_t *strip) {
    const convolution_strip_t c = *strip;
    for (size_t t = 0; t < (size_t)c.tokens; t++)
        for (int i = 0; i < c.width; i += LANES) {
            vf newer = vf_load_first(at(c.x, t) + i, c.width - i, 0);
            vf sum = newer * vf_load(c.weights + (c.taps - 1) * c.pitch + i);
            for (int tap = c.taps - 2; tap >= 0; tap--) {
                vf older = vf_load(c.state + tap * c.pitch + i);
                vf_store(c.state + tap * c.pitch + i, newer);
                sum = vf_fma(newer = older, vf_load(c.weights + tap * c.pitch + i), sum);
            }
            if (c.bias) sum += vf_load(c.bias + i);
            vf_store_first(at(c.out, t) + i, activated(c.activation, sum), c.width - i);
        }
}
