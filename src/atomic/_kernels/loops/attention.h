// Attention over pages (see kv_head_t). Positions fall into spans by their absolute number;
// each span gives a partial softmax, and these are merged first to last. Within a span every sum
// runs in order of channel or of position, and hidden positions add an exact zero. So a query's
// bits do not depend on which queries share its tile, nor on which thread took which span.
#pragma once

// So few queries leave registers for twice the columns.
enum { WIDE_TILE_QUERIES = REGISTERS / 16 * 3 };

INLINE void rotate_pair(const float *restrict x, const float *restrict turns, size_t pair, size_t i,
                        size_t partner, float scale, float *restrict out) {
    const float cos = turns[2 * pair] * scale, sin = turns[2 * pair + 1] * scale;
    out[i] = x[i] * cos - x[i + partner] * sin;
    out[i + partner] = x[i] * sin + x[i + partner] * cos;
}

static void rotate(const float *restrict x, const float *restrict turns, int pairs, bool halves,
                   int head_dim, float scale, float *restrict out) {
    typedef uint64_t vpairs __attribute__((vector_size(sizeof(vf))));
    int pair = 0;
    for (; !halves && 2 * pair + LANES <= 2 * pairs; pair += LANES / 2) {
        const vpairs turn = (vpairs)(vf_load(turns + 2 * pair) * scale);
        const vpairs two = (vpairs)vf_load(x + 2 * pair), cos = turn << 32, sin = turn >> 32;
        const vf signed_sin = (vf)((sin << 32 | sin) ^ 1u << 31);
        vf_store(out + 2 * pair,
                 (vf)two * (vf)(cos | cos >> 32) + (vf)(two << 32 | two >> 32) * signed_sin);
    }
    if (halves)
        for (; pair < pairs; pair++) rotate_pair(x, turns, pair, pair, pairs, scale, out);
    for (; pair < pairs; pair++) rotate_pair(x, turns, pair, 2 * pair, 1, scale, out);
    for (int i = 2 * pairs; i < head_dim; i++) out[i] = x[i] * scale;
}

INLINE size_t element_bytes(const kv_head_t *kv) { return kv->bytes ? 1 : 2; }

INLINE uint8_t *keys_of(const kv_head_t *kv, int page) {
    return kv->pages[page * PAGE_KINDS] + kv->offset;
}

INLINE uint8_t *values_of(const kv_head_t *kv, int page) {
    return keys_of(kv, page) + kv->head_dim * PAGE_TOKENS * element_bytes(kv);
}

INLINE float *scales_of(const kv_head_t *kv, int page, bool of_values) {
    const int blocks = CEIL_DIV(kv->head_dim, BLOCK);
    return (float *)(values_of(kv, page) + blocks * BLOCK * PAGE_TOKENS) +
           of_values * blocks * PAGE_TOKENS;
}

// Values are clamped: an infinity at a hidden position would turn its zero into NaN.
INLINE void store_f16(uint16_t *to, const float *x, int n) {
    for (int i = 0; i < n; i += LANES)
        vf_store_f16(to + i, vf_clamp(vf_load_first(x + i, n - i, 0), 65504));
}

INLINE void store_bytes(int8_t *to, size_t stride, float *scales, const float *x, int n) {
    float padded[MAX_HEAD_DIM];
    quantized_t blocks[MAX_HEAD_DIM / BLOCK];
    for (int i = 0; i < ROUND_UP(n, BLOCK); i += LANES)
        vf_store(padded + i, vf_clamp(vf_load_first(x + i, n - i, 0), 65504));
    quantize(padded, NULL, n, 0, blocks);
    for (int i = 0; i < n; i++) to[i * stride] = blocks[i / BLOCK].codes[i % BLOCK];
    for (int b = 0; b * BLOCK < n; b++) scales[b * PAGE_TOKENS] = blocks[b].scale;
}

static void store_kv(const kv_head_t *kv, int position, const float *key, const float *value) {
    const int page = position / PAGE_TOKENS, slot = position % PAGE_TOKENS, n = kv->head_dim;
    void *keys = keys_of(kv, page) + slot * element_bytes(kv);
    void *values = values_of(kv, page) + slot * ROUND_UP(n, BLOCK) * element_bytes(kv);
    if (kv->bytes) {
        store_bytes(keys, PAGE_TOKENS, scales_of(kv, page, false) + slot, key, n);
        store_bytes(values, 1, scales_of(kv, page, true) + slot, value, n);
        return;
    }
    uint16_t halves[MAX_HEAD_DIM];
    store_f16(halves, key, n);
    for (int i = 0; i < n; i++) ((uint16_t *)keys)[i * PAGE_TOKENS] = halves[i];
    store_f16(values, value, n);
}

typedef enum { HALVES, KEY_BYTES, VALUE_BYTES } stored_t;

// out[query][column] (+)= Σ x[query][i] * page[i][column], for i below `depth`.
typedef struct {
    const uint8_t *page;
    const float *scales, *x;
    float *out;
    size_t page_stride, x_stride, out_stride;
    ptrdiff_t ahead; // bytes from `page` to what the next product will read
    int depth;
    bool add;
} page_product_t;

INLINE vf load_stored(stored_t kind, const page_product_t *p, const uint8_t *row, int i,
                      int column) {
    if (kind == HALVES) return vf_load_f16(row + 2 * column);
    vf codes = vi_to_float(vi_load_i8(row + column));
    if (kind == KEY_BYTES) return codes * vf_load(p->scales + i / BLOCK * PAGE_TOKENS + column);
    return codes * p->scales[column / BLOCK * PAGE_TOKENS + i];
}

INLINE void page_tile(stored_t kind, int queries, int vectors, const page_product_t *p, int query,
                      int column) {
    const int size = kind == HALVES ? 2 : 1;
    const uint8_t *row = p->page;
    const float *x = p->x + query * p->x_stride;
    float *out = p->out + query * p->out_stride + column;
    vf sum[FLOAT_TILE_TOKENS][2 * SIDES];
    UNROLLED (q, queries)
        UNROLLED (v, vectors)
            sum[q][v] = p->add ? vf_load(out + q * p->out_stride + v * LANES) : vf_set(0);
    // The tiles of a page fetch the next one from end to end, which memory serves fastest.
    uintptr_t upcoming = (uintptr_t)row + p->ahead + size * column * p->depth;
    for (int i = 0; i < p->depth; i++, row += size * p->page_stride) {
        fetch_to_l2(upcoming, vectors * LANES * size);
        upcoming += vectors * LANES * size;
        // The inner loop is the shorter one, as its operands are held in registers.
        UNROLLED (step, queries * vectors) {
            int q = vectors < queries ? step / vectors : step % queries;
            int v = vectors < queries ? step % vectors : step / queries;
            vf factor = vf_set(x[q * p->x_stride + i]);
            sum[q][v] = vf_fma(load_stored(kind, p, row, i, column + v * LANES), factor, sum[q][v]);
        }
    }
    UNROLLED (q, queries)
        UNROLLED (v, vectors) vf_store(out + q * p->out_stride + v * LANES, sum[q][v]);
}

INLINE void page_tiles(stored_t kind, int queries, const page_product_t *p, int query,
                       int columns) {
    int column = 0;
    if (queries <= WIDE_TILE_QUERIES)
        for (; column + 2 * PANEL <= columns; column += 2 * PANEL)
            page_tile(kind, queries, 2 * SIDES, p, query, column);
    for (; column < columns; column += PANEL) page_tile(kind, queries, SIDES, p, query, column);
}

// `columns` is a multiple of PANEL.
INLINE void page_product(stored_t kind, page_product_t p, int queries, int columns) {
    int q = 0;
    for (; q + FLOAT_TILE_TOKENS <= queries; q += FLOAT_TILE_TOKENS)
        page_tiles(kind, FLOAT_TILE_TOKENS, &p, q, columns);
    for (; q + 3 <= queries; q += 3) page_tiles(kind, 3, &p, q, columns);
    if (queries - q == 2) page_tiles(kind, 2, &p, q, columns);
    if (queries - q == 1) page_tiles(kind, 1, &p, q, columns);
}

INLINE ptrdiff_t bytes_between(const void *from, const void *to) {
    return (intptr_t)to - (intptr_t)from;
}

// exp(x) for x <= 0, as 2^n 2^r with |r| <= 1/2. Exactly 1 at 0, and 0 from -88 down.
INLINE vf vf_exp_of_negative(vf x) {
    const float biased = 0x1.8p23f + 127; // as in vf_exp
    const float fit[] = {0.00132647355f, 0.00967151765f, 0.0555073395f,
                         0.240222424f,   0.693147004f,   1}; // minimax, to 1e-7
    x = vf_max(vf_set(-88), x);
    vf exponent = vf_fma(x, vf_set(1.44269504f), vf_set(biased));
    vf r = vf_fma(x, vf_set(1.44269504f), biased - exponent), series = vf_set(fit[0]);
    UNROLLED (i, 5) series = vf_fma(series, r, vf_set(fit[i + 1]));
    return series * (vf)((vu)exponent << 23);
}

// Turns the scores in [from, to) into exp(score - top), and the others below `length` into zeros.
// A score that is NaN or +inf makes the weight NaN.
INLINE void softmax(float *scores, int from, int to, int length, partial_t *out) {
    if (from >= to) from = to = 0;
    const int end = ROUND_UP(to, PANEL);
    for (int i = 0; i < from; i++) scores[i] = -INFINITY;
    for (int i = to; i < end; i++) scores[i] = -INFINITY;
    for (int i = end; i < length; i++) scores[i] = 0;
    vf tops[SIDES], sums[SIDES] = {0};
    UNROLLED (s, SIDES) tops[s] = vf_set(-INFINITY);
    for (int i = 0; i < end; i += PANEL)
        UNROLLED (s, SIDES) tops[s] = vf_max(tops[s], vf_load(scores + i + s * LANES));
    const float top = out->top = vf_largest(vf_max(tops[0], tops[1]));
    for (int i = 0; i < end; i += PANEL)
        UNROLLED (s, SIDES) {
            vf e = vf_exp_of_negative(vf_load(scores + i + s * LANES) - top);
            vf_store(scores + i + s * LANES, e);
            sums[s] += e;
        }
    out->weight = vf_sum(sums[0] + sums[1]);
}

// Later queries see later positions. A query that sees nothing of the span gets weight 0.
INLINE void attend_as(bool bytes, const kv_head_t *kv, int span, queries_t *queries,
                      partial_t *out) {
    const int start = span * SPAN_TOKENS, count = queries->count;
    const int known = queries->visible[count - 1], length = MIN(known - start, SPAN_TOKENS);
    const int first = start / PAGE_TOKENS, pages = CEIL_DIV(length, PAGE_TOKENS);
    const int skipped = MAX(0, queries->first[0] - start) / PAGE_TOKENS; // these may be gone
    const int value_width = ROUND_UP(kv->head_dim, BLOCK);
    const size_t score_stride = sizeof queries->scores[0] / sizeof(float);

    for (int i = skipped; i < pages; i++) {
        const uint8_t *keys = keys_of(kv, first + i);
        const uint8_t *next =
            i + 1 < pages ? keys_of(kv, first + i + 1) : values_of(kv, first + skipped);
        page_product_t scores = {
            .page = keys,
            .scales = bytes ? scales_of(kv, first + i, false) : NULL,
            .page_stride = PAGE_TOKENS,
            .ahead = bytes_between(keys, next),
            .x = queries->queries[0],
            .x_stride = sizeof queries->queries[0] / sizeof(float),
            .out = queries->scores[0] + i * PAGE_TOKENS,
            .out_stride = score_stride,
            .depth = kv->head_dim,
        };
        page_product(bytes ? KEY_BYTES : HALVES, scores, count,
                     ROUND_UP(MIN(length - i * PAGE_TOKENS, PAGE_TOKENS), PANEL));
    }
    for (int q = 0; q < count; q++) {
        softmax(queries->scores[q], MAX(0, queries->first[q] - start),
                MIN(queries->visible[q] - start, length), length, out + q);
        if (skipped >= pages) memset(out[q].values, 0, value_width * sizeof(float));
    }
    for (int i = skipped; i < pages; i++) {
        const uint8_t *values = values_of(kv, first + i);
        const uint8_t *next = i + 1 < pages            ? values_of(kv, first + i + 1)
                              : start + length < known ? keys_of(kv, first + pages)
                                                       : values;
        page_product_t mix = {
            .page = values,
            .scales = bytes ? scales_of(kv, first + i, true) : NULL,
            .page_stride = value_width,
            .ahead = bytes_between(values, next),
            .x = queries->scores[0] + i * PAGE_TOKENS,
            .x_stride = score_stride,
            .out = out->values,
            .out_stride = sizeof *out / sizeof(float),
            .depth = MIN(length - i * PAGE_TOKENS, PAGE_TOKENS),
            .add = i > skipped,
        };
        page_product(bytes ? VALUE_BYTES : HALVES, mix, count, value_width);
    }
}

static void attend(const kv_head_t *kv, int span, queries_t *queries, partial_t *out) {
    if (kv->bytes)
        attend_as(true, kv, span, queries, out);
    else
        attend_as(false, kv, span, queries, out);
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
