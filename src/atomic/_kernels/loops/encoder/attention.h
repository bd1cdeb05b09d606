// Attention within a whole text, in 16-bit integers and with a query in each lane, so that neither
// the products nor the softmax add across lanes.
//
// A query or a key is scaled until its length is just under 2^15, so no dot of two overflows. A
// token's values have 12 bits, and so do the weights, so TEXT_SPAN products fit in 32. The log of
// the values' scale is added to the score, and the softmax's sum divides that out again.
//
// Spans lie at fixed positions and are merged first to last, and a hidden key adds an exact zero.
// So a query's bits do not depend on which queries are beside it.
#pragma once

enum { KEY_TILE = REGISTERS / 4, VALUE_BITS = 12 };
static const float HIDDEN_SCORE = -1e30f;
static const int32_t LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE vf power_of_two(vi exponent) { return (vf)((vu)(exponent + 127) << 23); }
INLINE vi exponent_of(vf x) { return (vi)((vu)x >> 23 & 255) - 127; }
INLINE vf vf_where(vi mask, vf x, vf other) { return (vf)(((vi)x & mask) | ((vi)other & ~mask)); }
INLINE vi as_pairs(vi low, vi high) { return (vi)(((vu)low & 0xffff) | (vu)high << 16); }

// Four columns of the rows from `row` on, a row in each lane.
INLINE void load_columns(rows_t x, int row, int column, vi is_row, vf out[4]) {
    vi columns[4];
    vi_load_columns((const uint8_t *)(at(x, row) + column), x.stride * sizeof(float), columns);
    UNROLLED (i, 4) out[i] = (vf)(columns[i] & is_row);
}

INLINE void rotate_columns(const head_group_t *head, int row, vi is_row, vf *x) {
    vf turns[4] = {0};
    for (int pair = 0; pair < head->pairs; pair++) {
        if (pair % 2 == 0) load_columns(head->turns, row, 2 * pair, is_row, turns);
        const vf cos = turns[pair % 2 * 2], sin = turns[pair % 2 * 2 + 1];
        vf *a = x + (head->halves ? pair : 2 * pair), *b = a + (head->halves ? head->pairs : 1);
        const vf first = *a * cos - *b * sin;
        *b = *a * sin + *b * cos;
        *a = first;
    }
}

INLINE void store_by_length(const vf *x, int channels, float scale, float *out) {
    vf squares[4] = {vf_set(1e-30f)};
    for (int c = 0; c < channels; c += 4)
        UNROLLED (i, 4) squares[i] = vf_fma(x[c + i], x[c + i], squares[i]);
    const vf sum = (squares[0] + squares[1] + (squares[2] + squares[3])) * 1.01f;
    const vi exponent = ((exponent_of(sum) + 2) >> 1) - 15;
    const vf inverse = power_of_two(-exponent);
    for (int c = 0; c < channels; c += 2, out += TEXT_GROUP)
        vi_store(out, as_pairs(vf_round(x[c] * inverse), vf_round(x[c + 1] * inverse)));
    vf_store(out, power_of_two(exponent) * scale + (sum - sum));
}

INLINE void store_values(const vf *x, int channels, vi is_row, uint16_t *out, float *scales) {
    vf top = vf_set(1e-12f), added = vf_set(0);
    for (int c = 0; c < channels; c += 2) {
        top = vf_max(vf_max(vf_abs(x[c]), vf_abs(x[c + 1])), top);
        added += x[c] + x[c + 1];
    }
    const vi exponent = exponent_of(top * 1.001f) + 1 - VALUE_BITS;
    const vf inverse = power_of_two(-exponent);
    for (int c = 0; c < channels; c++, out += TEXT_GROUP) {
        const vh codes = __builtin_convertvector(vf_round(x[c] * inverse), vh);
        memcpy(out, &codes, sizeof codes);
    }
    vf_store(scales, vf_where(is_row, vi_to_float(exponent), vf_set(HIDDEN_SCORE)));
    vf_store(scales + TEXT_GROUP, inverse + (added - added));
}

static void store_head(const head_group_t *head, uint8_t *group) {
    const int channels = ROUND_UP(head->head_dim, HEAD_MULTIPLE);
    // For the next group. One head's rows lie too far apart for the CPU to foresee them.
    for (int row = head->rows; row < head->rows + TEXT_GROUP; row++)
        for (int c = 0; c < channels; c += CACHE_LINE / sizeof(float))
            prefetch(head->x.first, (row * head->x.stride + c) * sizeof(float), CACHE_LINE);
    fetch_to_l2((uintptr_t)group + head_group_bytes(channels), head_group_bytes(channels));
    for (int row = 0; row < TEXT_GROUP; row += LANES) {
        const vi is_row = vi_load(LANE_NUMBERS) + row < head->rows;
        vf x[MAX_HEAD_DIM];
        for (int c = 0; c < head->head_dim; c += 4) load_columns(head->x, row, c, is_row, x + c);
        for (int c = head->head_dim; c < channels; c++) x[c] = vf_set(0);
        rotate_columns(head, row, is_row, x);
        if (head->is_values)
            store_values(x, channels, is_row, (uint16_t *)group + row,
                         (float *)group + channels / 2 * TEXT_GROUP + row);
        else
            store_by_length(x, channels, head->scale, (float *)group + row);
    }
}

// Up to two vectors of queries against one span of keys. Scores are logs to the base 2.
typedef struct {
    union {
        vf scores[TEXT_SPAN][SIDES];
        vi weights[TEXT_SPAN / 2][SIDES]; // of two keys
    };
    vf sums[MAX_HEAD_DIM][SIDES];
} text_scratch_t;

typedef struct {
    text_head_t head;
    size_t group_bytes;
    int channels, position; // of the first query
    int from, to;           // keys
    const float *queries[SIDES];
    text_scratch_t *scratch;
    bool fetches;
} query_lanes_t;

// Where a token's word lies in row `row` of its group.
INLINE const float *in_group(const query_lanes_t *q, const uint8_t *groups, unsigned token,
                             int row) {
    return (const float *)(groups + token / TEXT_GROUP * q->group_bytes) + row * TEXT_GROUP +
           token % TEXT_GROUP;
}

INLINE int32_t word_of(const void *from) { return quad_of(from, 0); }

INLINE void score_keys(int sides, const query_lanes_t *q, vf top[SIDES]) {
    const int pairs = q->channels / 2;
    for (int key = q->from; key < q->to; key += KEY_TILE) {
        const float *keys = in_group(q, q->head.keys, key, 0);
        const float *logs = in_group(q, q->head.values, key, pairs);
        vi sum[KEY_TILE][SIDES] = {0};
#pragma GCC unroll 1
        for (int i = 0; i < pairs * TEXT_GROUP; i += TEXT_GROUP)
            UNROLLED (k, KEY_TILE)
                UNROLLED (s, sides)
                    sum[k][s] =
                        pairs_dot(sum[k][s], vi_load(q->queries[s] + i), word_of(keys + i + k));
        UNROLLED (k, KEY_TILE)
            UNROLLED (s, sides) {
                const vf scaled =
                    vi_to_float(sum[k][s]) * vf_load(q->queries[s] + pairs * TEXT_GROUP);
                const vf score =
                    vf_fma(scaled, vf_set(keys[pairs * TEXT_GROUP + k]), vf_set(logs[k]));
                q->scratch->scores[key - q->from + k][s] = score;
                top[s] = vf_max(top[s], score);
            }
    }
}

INLINE void hide_keys(int sides, const query_lanes_t *q, vf top[SIDES]) {
    UNROLLED (s, sides) top[s] = vf_set(HIDDEN_SCORE);
    for (int key = q->from; key < q->to; key++)
        UNROLLED (s, sides) {
            const vi distance = vi_load(LANE_NUMBERS) + (q->position + s * LANES - key);
            const vi is_seen = (distance <= q->head.behind) & (distance >= -q->head.ahead);
            vf *score = &q->scratch->scores[key - q->from][s];
            *score = vf_where(is_seen, *score, vf_set(HIDDEN_SCORE));
            top[s] = vf_max(top[s], *score);
        }
}

// 2^(x + VALUE_BITS) for x <= 0, to one part in 10,000; exactly 0 from -139 down.
INLINE vf weight_of(vf x) {
    const float biased = 0x1.8p23f + 127 + VALUE_BITS; // as in vf_exp
    const float fit[] = {0.0550091178f, 0.242211457f, 0.693282962f, 1};
    x = vf_max(vf_set(-127 - VALUE_BITS), x);
    vf exponent = x + biased, r = x - (exponent - biased), series = vf_set(fit[0]);
    UNROLLED (i, 3) series = vf_fma(series, r, vf_set(fit[i + 1]));
    return series * (vf)((vu)exponent << 23);
}

INLINE void weigh_keys(int sides, const query_lanes_t *q, const vf top[SIDES], vf total[SIDES]) {
    vf sum[2][SIDES] = {0};
    for (int key = q->from; key < q->to; key += 2) {
        const float *inverses = in_group(q, q->head.values, key, q->channels / 2 + 1);
        if (q->fetches) {
            const size_t size = q->group_bytes / (TEXT_GROUP / 2);
            const size_t ahead = q->head.next_head + (unsigned)key / 2 * size;
            fetch_to_l2((uintptr_t)q->head.keys + ahead, size);
            fetch_to_l2((uintptr_t)q->head.values + ahead, size);
        }
        UNROLLED (s, sides) {
            vu codes[2];
            UNROLLED (k, 2) {
                const vf weight = weight_of(q->scratch->scores[key - q->from + k][s] - top[s]);
                sum[k][s] = vf_fma(weight, vf_set(inverses[k]), sum[k][s]);
                codes[k] = (vu)vf_round(weight);
            }
            q->scratch->weights[(unsigned)(key - q->from) / 2][s] = (vi)(codes[0] | codes[1] << 16);
        }
    }
    UNROLLED (s, sides) total[s] = sum[0][s] + sum[1][s];
}

// sums = kept * sums + added * (weights · values)
INLINE void mix_values(int sides, const query_lanes_t *q, bool is_first, const vf kept[SIDES],
                       const vf added[SIDES]) {
    for (int channel = 0; channel < q->channels; channel += KEY_TILE) {
        vi sum[KEY_TILE][SIDES] = {0};
        vi(*weights)[SIDES] = q->scratch->weights;
#pragma GCC unroll 1
        for (unsigned key = q->from; key < (unsigned)q->to; key += 2, weights++) {
            const int16_t *values =
                (const int16_t *)(q->head.values + key / TEXT_GROUP * q->group_bytes) +
                channel * TEXT_GROUP + key % TEXT_GROUP;
            UNROLLED (c, KEY_TILE)
                UNROLLED (s, sides)
                    sum[c][s] =
                        pairs_dot(sum[c][s], (*weights)[s], word_of(values + c * TEXT_GROUP));
        }
        UNROLLED (c, KEY_TILE)
            UNROLLED (s, sides) {
                vf *total = &q->scratch->sums[channel + c][s];
                const vf next = vi_to_float(sum[c][s]) * added[s];
                *total = is_first ? next : vf_fma(*total, kept[s], next);
            }
    }
}

// Leaves the results in the scratch's sums.
INLINE void attend_lanes(int sides, query_lanes_t q) {
    const text_head_t *head = &q.head;
    const int last = q.position + sides * LANES - 1;
    const int from = MAX(0, q.position - head->behind) / KEY_TILE * KEY_TILE;
    const int to = ROUND_UP(MIN(head->length, last + head->ahead + 1), KEY_TILE);
    vf top[SIDES], total[SIDES] = {0};
    UNROLLED (s, sides) {
        q.queries[s] = in_group(&q, head->queries, q.position + s * LANES, 0);
        top[s] = vf_set(HIDDEN_SCORE);
    }
    for (q.from = from; q.from < to; q.from = q.to) {
        q.to = MIN(to, ROUND_UP(q.from + 1, TEXT_SPAN));
        vf span_top[SIDES], span_total[SIDES], kept[SIDES], added[SIDES];
        UNROLLED (s, sides) span_top[s] = vf_set(HIDDEN_SCORE);
        score_keys(sides, &q, span_top);
        if (last - q.from > head->behind || q.to - 1 - q.position > head->ahead)
            hide_keys(sides, &q, span_top);
        weigh_keys(sides, &q, span_top, span_total);
        UNROLLED (s, sides) {
            const vf highest = vf_max(top[s], span_top[s]);
            kept[s] = vf_exp((top[s] - highest) * 0.693147181f);
            added[s] = vf_exp((span_top[s] - highest) * 0.693147181f);
            total[s] = vf_fma(total[s], kept[s], span_total[s] * added[s]);
            top[s] = highest;
        }
        mix_values(sides, &q, q.from == from, kept, added);
    }
    UNROLLED (s, sides) {
        const vf inverse = 1 / total[s];
        for (int c = 0; c < q.channels; c++) q.scratch->sums[c][s] *= inverse;
    }
}

static void attend_text(const text_head_t *head, int first, int count, rows_t out,
                        panel_scratch_t *scratch) {
    _Static_assert(sizeof(text_scratch_t) <= sizeof *scratch, "it takes the panels' place");
    query_lanes_t q = {.head = *head,
                       .group_bytes = head_group_bytes(head->head_dim),
                       .channels = ROUND_UP(head->head_dim, HEAD_MULTIPLE),
                       .scratch = (text_scratch_t *)scratch};
    const int end = first + count, head_dim = head->head_dim;
    for (q.position = first / LANES * LANES; q.position < end; q.position += PANEL) {
        q.fetches = q.position <= first && head->next_head;
        fetch_to_l2((uintptr_t)in_group(&q, head->queries, q.position, 0) + head->next_head,
                    PANEL * q.group_bytes / TEXT_GROUP);
        if (end - q.position > LANES)
            attend_lanes(2, q);
        else
            attend_lanes(1, q);
        for (int lane = 0; lane < MIN(PANEL, end - q.position); lane += 4)
            for (int c = 0; c < head_dim; c += LANES) {
                vi rows[4];
                vi_load_columns((const uint8_t *)q.scratch->sums[c] + lane * sizeof(float),
                                sizeof q.scratch->sums[c], rows);
                UNROLLED (i, 4) {
                    const int row = q.position + lane + i - first;
                    if (0 <= row && row < count)
                        vf_store_first(at(out, row) + c, (vf)rows[i], head_dim - c);
                }
            }
    }
}

#define ENCODER_KERNELS                                                                            \
    {read_row, quantize_column, multiply_scaled, finish_strip, store_head, attend_text}
