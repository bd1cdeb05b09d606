// GLRA for one head of one sequence at a time.
//
// The backward pass stores no states. With D the gradient of S, which runs backwards in time:
//   S[t] = diag(keep[t]) S[t - 1] + kᵀv          u = q S        d_q = S d_u
//   D[t] = diag(keep[t + 1]) D[t + 1] + qᵀd_u    d_v = k D      d_k = D v
//   d log keep[t] = Σ over s >= t of (q d_q - k d_k)[s]
// All four products are one scan; those on the right hold the transposed matrix.
#pragma once

// M <- keep * M + leftᵀ right, out = read M. Each array is [tokens][head_dim].
typedef struct {
    const float *keep, *left, *right, *read;
    float *out;
    bool reversed;
} scan_t;

INLINE void scan_columns(bool transposed, int vectors, scan_t s, int tokens, int n, int column) {
    vf state[MAX_HEAD_DIM][2];
    memset(state, 0, n * sizeof *state);
    for (int step = 0; step < tokens; step++) {
        const size_t row = (size_t)(s.reversed ? tokens - 1 - step : step) * n;
        vf right[2], keep[2], out[2][2] = {0}; // two sums for each vector hide the latency
        UNROLLED (j, vectors) {
            right[j] = vf_load(s.right + row + column + j * LANES);
            keep[j] = vf_load(s.keep + row + column + j * LANES);
        }
        for (int pair = 0; pair < n; pair += 2)
            UNROLLED (odd, 2) {
                const int i = pair + odd;
                vf left = vf_set(s.left[row + i]), read = vf_set(s.read[row + i]);
                vf row_keep = vf_set(s.keep[row + i]);
                UNROLLED (j, vectors) {
                    vf m = vf_fma(state[i][j], transposed ? keep[j] : row_keep, left * right[j]);
                    state[i][j] = m;
                    out[odd][j] = vf_fma(m, read, out[odd][j]);
                }
            }
        UNROLLED (j, vectors) vf_store(s.out + row + column + j * LANES, out[0][j] + out[1][j]);
    }
}

INLINE void scan(bool transposed, scan_t s, int tokens, int n) {
    int column = 0;
    for (; column + 2 * LANES <= n; column += 2 * LANES)
        scan_columns(transposed, 2, s, tokens, n, column);
    if (column < n) scan_columns(transposed, 1, s, tokens, n, column);
}

typedef struct {
    float *q, *k, *v, *keep, *d_u, *d_q, *d_k, *d_v, *u; // [tokens][head_dim]
    size_t start, stride, plane;                         // within the input
    int tokens, channel;
} head_rows_t;

static head_rows_t gather_head(shard_t s, layer_t l, int first, int tokens, int head) {
    const size_t n = l.width, stride = l.count * n, size = (tokens + 1) * n;
    head_rows_t h = {
        .u = (float *)l.kept.value + first * stride + head * tokens * n,
        .start = first * stride + head * n,
        .stride = stride,
        .plane = s.capacity * stride,
        .tokens = tokens,
        .channel = head * n,
    };
    float **planes[RECALL_PLANES] = {&h.q, &h.k, &h.v, &h.keep, &h.d_u, &h.d_q, &h.d_k, &h.d_v};
    for (int i = 0; i < RECALL_PLANES; i++) *planes[i] = s.scratch + i * size;
    for (int t = 0; t < tokens; t++)
        for (size_t i = 0; i < n; i += LANES) {
            const size_t at = h.start + t * stride + i;
            vf_store(h.q + t * n + i, activations_load(s.half, l.in.value, at));
            vf_store(h.k + t * n + i, activations_load(s.half, l.in.value, h.plane + at));
            vf_store(h.v + t * n + i, activations_load(s.half, l.in.value, 2 * h.plane + at));
            vf z = activations_load(s.half, l.in.value, 3 * h.plane + at);
            vf_store(h.keep + t * n + i,
                     vf_sigmoid(-z - vf_load((float *)l.bias.value + h.channel + i)));
        }
    memset(h.keep + tokens * n, 0, n * sizeof(float)); // the backward scans start from this row
    return h;
}

INLINE vf output_gate(shard_t s, layer_t l, head_rows_t h, size_t at, int i) {
    vf bias = vf_load((float *)l.bias.value + h.stride + h.channel + i);
    return vf_sigmoid(activations_load(s.half, l.in.value, 4 * h.plane + at) + bias);
}

static void recall_forward(shard_t s, layer_t l, head_rows_t h) {
    const int n = l.width;
    scan(false, (scan_t){h.keep, h.k, h.v, h.q, h.u, false}, h.tokens, n);
    for (size_t t = 0; t < (size_t)h.tokens; t++) {
        float scale = norm_scale(h.u + t * n, n, l.epsilon);
        for (int i = 0; i < n; i += LANES) {
            const size_t at = h.start + t * h.stride + i;
            vf normed = vf_load(h.u + t * n + i) * scale * vf_load((float *)l.weight.value + i);
            activations_store(s.half, l.out.value, at, normed * output_gate(s, l, h, at, i));
        }
    }
}

// From d_out back through the gate and the norm, to d_u.
static void recall_backward_output(shard_t s, layer_t l, head_rows_t h) {
    const int n = l.width;
    for (size_t t = 0; t < (size_t)h.tokens; t++) {
        float *u = h.u + t * n, *d_u = h.d_u + t * n, scale = norm_scale(u, n, l.epsilon);
        for (int i = 0; i < n; i += LANES) {
            const size_t at = h.start + t * h.stride + i;
            vf gate = output_gate(s, l, h, at, i), weight = vf_load((float *)l.weight.value + i);
            vf d_weighted = activations_load(s.half, l.out.gradient, at) * gate;
            vf d_weight = d_weighted * vf_load(u + i) * scale;
            vf d_gate = d_weight * weight * (1 - gate);
            vf_add_to((float *)l.weight.gradient + i, d_weight);
            vf_add_to((float *)l.bias.gradient + h.stride + h.channel + i, d_gate);
            activations_store(s.half, l.in.gradient, 4 * h.plane + at, d_gate);
            vf_store(d_u + i, d_weighted * weight);
        }
        float along = mean_product(u, d_u, n) * scale * scale;
        for (int i = 0; i < n; i += LANES)
            vf_store(d_u + i, (vf_load(d_u + i) - vf_load(u + i) * along) * scale);
    }
}

static void recall_backward(shard_t s, layer_t l, head_rows_t h) {
    const int n = l.width;
    recall_backward_output(s, l, h);
    scan(true, (scan_t){h.keep, h.v, h.k, h.d_u, h.d_q, false}, h.tokens, n);
    scan(true, (scan_t){h.keep + n, h.d_u, h.q, h.v, h.d_k, true}, h.tokens, n);
    scan(false, (scan_t){h.keep + n, h.q, h.d_u, h.k, h.d_v, true}, h.tokens, n);
    for (int i = 0; i < n; i += LANES) {
        vf d_log_keep = vf_set(0), d_bias = vf_set(0);
        for (size_t t = h.tokens; t-- > 0;) {
            const size_t at = h.start + t * h.stride + i, own = t * n + i;
            vf d_q = vf_load(h.d_q + own), d_k = vf_load(h.d_k + own);
            d_log_keep += vf_load(h.q + own) * d_q - vf_load(h.k + own) * d_k;
            vf d_z = d_log_keep * (vf_load(h.keep + own) - 1);
            d_bias += d_z;
            activations_store(s.half, l.in.gradient, at, d_q);
            activations_store(s.half, l.in.gradient, h.plane + at, d_k);
            activations_store(s.half, l.in.gradient, 2 * h.plane + at, vf_load(h.d_v + own));
            activations_store(s.half, l.in.gradient, 3 * h.plane + at, d_z);
        }
        vf_add_to((float *)l.bias.gradient + h.channel + i, d_bias);
    }
}

static void train_recall(const shard_t *s, layer_t l, bool backward) {
    for (int i = 0; i < s->sequences; i++)
        for (int head = 0; head < l.count; head++) {
            head_rows_t rows =
                gather_head(*s, l, s->bounds[i], s->bounds[i + 1] - s->bounds[i], head);
            (backward ? recall_backward : recall_forward)(*s, l, rows);
        }
}
