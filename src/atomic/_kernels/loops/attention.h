// Attention over F16 pages (see kv_head_t). Positions fall into spans by their absolute number;
// each span gives a partial softmax, and these are merged first to last. Within a span every sum
// runs in order of channel or of position, and hidden positions add an exact zero. So a query's
// bits do not depend on which queries share its tile, nor on which thread took which span.
#pragma once

enum { WIDE_TILE_QUERIES = 3 }; // so few queries leave registers for twice the columns

static void rotate(const float *restrict x, const float *restrict turns, int pairs, int head_dim,
                   float scale, float *restrict out) {
    for (int i = 0; i < 2 * pairs; i += 2) {
        float cos = turns[i] * scale, sin = turns[i + 1] * scale;
        out[i] = x[i] * cos - x[i + 1] * sin;
        out[i + 1] = x[i] * sin + x[i + 1] * cos;
    }
    for (int i = 2 * pairs; i < head_dim; i++) out[i] = x[i] * scale;
}

INLINE uint16_t *keys_of(const kv_head_t *kv, int page) {
    return (uint16_t *)(kv->pages[page] + kv->offset);
}

INLINE uint16_t *values_of(const kv_head_t *kv, int page) {
    return keys_of(kv, page) + kv->head_dim * PAGE_TOKENS;
}

// Values are clamped: an infinity at a hidden position would turn its zero into NaN.
INLINE void store_f16(uint16_t *to, const float *x, int n) {
    for (int i = 0; i < n; i += LANES)
        vf_store_f16(to + i, vf_clamp(vf_load_first(x + i, n - i, 0), 65504));
}

static void store_kv(const kv_head_t *kv, int position, const float *key, const float *value) {
    int page = position / PAGE_TOKENS, slot = position % PAGE_TOKENS;
    uint16_t halves[MAX_HEAD_DIM], *keys = keys_of(kv, page) + slot;
    store_f16(halves, key, kv->head_dim);
    for (int i = 0; i < kv->head_dim; i++) keys[i * PAGE_TOKENS] = halves[i];
    store_f16(values_of(kv, page) + slot * ROUND_UP(kv->head_dim, BLOCK), value, kv->head_dim);
}

// out[query][column] (+)= Σ x[query][i] * halves[i][column], for i below `depth`.
typedef struct {
    const uint16_t *halves;
    const float *x;
    float *out;
    size_t halves_stride, x_stride, out_stride;
    ptrdiff_t ahead; // bytes from `halves` to what the next product will read
    int depth;
    bool add;
} f16_product_t;

INLINE void f16_tile(int queries, int vectors, const f16_product_t *p, int query, int column) {
    const uint16_t *halves = p->halves + column;
    const float *x = p->x + query * p->x_stride;
    float *out = p->out + query * p->out_stride + column;
    vf sum[FLOAT_TILE_TOKENS][2 * SIDES];
    UNROLLED (q, queries)
        UNROLLED (v, vectors)
            sum[q][v] = p->add ? vf_load(out + q * p->out_stride + v * LANES) : vf_set(0);
    for (int i = 0; i < p->depth; i++, halves += p->halves_stride) {
        prefetch(halves, p->ahead, vectors * LANES * sizeof *halves);
        // The inner loop is the shorter one, as its operands are held in registers.
        UNROLLED (step, queries * vectors) {
            int q = vectors < queries ? step / vectors : step % queries;
            int v = vectors < queries ? step % vectors : step / queries;
            vf factor = vf_set(x[q * p->x_stride + i]);
            sum[q][v] = vf_fma(vf_load_f16(halves + v * LANES), factor, sum[q][v]);
        }
    }
    UNROLLED (q, queries)
        UNROLLED (v, vectors) vf_store(out + q * p->out_stride + v * LANES, sum[q][v]);
}

INLINE void f16_tiles(int queries, const f16_product_t *p, int query, int columns) {
    int column = 0;
    if (queries <= WIDE_TILE_QUERIES)
        for (; column + 2 * PANEL <= columns; column += 2 * PANEL)
            f16_tile(queries, 2 * SIDES, p, query, column);
    for (; column < columns; column += PANEL) f16_tile(queries, SIDES, p, query, column);
}

// `columns` is a multiple of PANEL.
INLINE void f16_product(f16_product_t p, int queries, int columns) {
    int q = 0;
    for (; q + FLOAT_TILE_TOKENS <= queries; q += FLOAT_TILE_TOKENS)
        f16_tiles(FLOAT_TILE_TOKENS, &p, q, columns);
    for (; q + 3 <= queries; q += 3) f16_tiles(3, &p, q, columns);
    if (queries - q == 2) f16_tiles(2, &p, q, columns);
    if (queries - q == 1) f16_tiles(1, &p, q, columns);
}

INLINE ptrdiff_t bytes_between(const void *from, const void *to) {
    return (intptr_t)to - (intptr_t)from;
}

// The last query sees the most. A query that sees nothing of the span gets weight 0.
static void attend(const kv_head_t *kv, int span, queries_t *queries, partial_t *out) {
    const int start = span * SPAN_TOKENS, count = queries->count;
    const int known = queries->visible[count - 1], length = MIN(known - start, SPAN_TOKENS);
    const int first = start / PAGE_TOKENS, pages = CEIL_DIV(length, PAGE_TOKENS);
    const int value_width = ROUND_UP(kv->head_dim, BLOCK);
    const size_t score_stride = sizeof queries->scores[0] / sizeof(float);

    for (int i = 0; i < pages; i++) {
        const uint16_t *keys = keys_of(kv, first + i);
        const uint16_t *next = i + 1 < pages ? keys_of(kv, first + i + 1) : values_of(kv, first);
        f16_product_t scores = {
            .halves = keys,
            .halves_stride = PAGE_TOKENS,
            .ahead = bytes_between(keys, next),
            .x = queries->queries[0],
            .x_stride = sizeof queries->queries[0] / sizeof(float),
            .out = queries->scores[0] + i * PAGE_TOKENS,
            .out_stride = score_stride,
            .depth = kv->head_dim,
        };
        f16_product(scores, count, ROUND_UP(MIN(length - i * PAGE_TOKENS, PAGE_TOKENS), PANEL));
    }
    for (int q = 0; q < count; q++) {
        float *scores = queries->scores[q];
        int seen = MAX(0, MIN(queries->visible[q] - start, length));
        out[q].top = largest(scores, seen);
        out[q].weight = exp_sum(scores, seen, out[q].top, 1, scores);
        memset(scores + seen, 0, (length - seen) * sizeof *scores);
    }
    for (int i = 0; i < pages; i++) {
        const uint16_t *values = values_of(kv, first + i);
        const uint16_t *next = i + 1 < pages            ? values_of(kv, first + i + 1)
                               : start + length < known ? keys_of(kv, first + pages)
                                                        : values;
        f16_product_t mix = {
            .halves = values,
            .halves_stride = value_width,
            .ahead = bytes_between(values, next),
            .x = queries->scores[0] + i * PAGE_TOKENS,
            .x_stride = score_stride,
            .out = out->values,
            .out_stride = sizeof *out / sizeof(float),
            .depth = MIN(length - i * PAGE_TOKENS, PAGE_TOKENS),
            .add = i > 0,
        };
        f16_product(mix, count, value_width);
    }
}

static void merge(partial_t *total, const partial_t *next, int head_dim) {
    if (next->weight == 0) return;
    float top = MAX(total->top, next->top);
    vf kept = vf_exp(vf_set(total->top - top)), added = vf_exp(vf_set(next->top - top));
    total->top = top;
    total->weight = total->weight * kept[0] + next->weight * added[0];
    for (int i = 0; i < head_dim; i += LANES)
        vf_store(total->values + i,
                 vf_fma(vf_load(total->values + i), kept, vf_load(next->values + i) * added));
}
