// Passes over a row of scores, for sampling.
#pragma once

static float largest(const float *x, int n) {
    vf top = vf_set(-INFINITY);
    vi faulty = vi_set(0);
    for (int i = 0; i < n; i += LANES) {
        vf v = vf_load_first(x + i, n - i, -INFINITY);
        top = vf_max(top, v);
        faulty |= ~(v < INFINITY);
    }
    return vi_sum(faulty) ? NAN : vf_largest(top);
}

static int find_at_least(const float *x, int from, int n, float floor) {
    while (from + LANES <= n && !vf_any_at_least(vf_load(x + from), vf_set(floor))) from += LANES;
    while (from < n && !(x[from] >= floor)) from++;
    return from;
}

static float exp_sum(const float *x, int n, float top, float scale, float *out) {
    vf sum = vf_set(0);
    for (int i = 0; i < n; i += LANES) {
        vf e = vf_exp((vf_load_first(x + i, n - i, -INFINITY) - top) * scale);
        vf_store_first(out + i, e, n - i);
        sum += e;
    }
    return vf_sum(sum);
}
