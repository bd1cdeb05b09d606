// Activations, and the small steps between products. These take any width, and write no further.
#pragma once

// log(1 + exp(x)) = max(x, 0) + 2 atanh(s), with s = e / (2 + e) <= 1/3 for e = exp(-|x|).
INLINE vf vf_softplus(vf x) {
    vf e = vf_exp(-vf_abs(x)), s = e / (2 + e), series = vf_set(1.f / 13);
    UNROLLED (i, 6) series = vf_fma(series, s * s, vf_set(1.f / (11 - 2 * i)));
    return vf_fma(s + s, series, vf_max(vf_set(0), x));
}

// x Φ(x) = max(x, 0) - |x| Φ(-|x|), and Φ(-|x|) is 2 to a polynomial. Minimax fits, to 1e-6 in all.
INLINE vf vf_gelu_erf(vf x) {
    const float biased = 0x1.8p23f + 127; // as in vf_exp
    const float log_fit[] = {-0.00049161501f, 0.00722390538f, -0.0522095023f,
                             -0.459531756f,   -1.15102275f,   -1};
    const float power_fit[] = {0.00958287539f, 0.0559064825f, 0.240240986f, 0.693124187f, 1};
    const vf size = vf_min(vf_set(10), vf_abs(x));
    vf log = vf_set(log_fit[0]), power = vf_set(power_fit[0]);
    UNROLLED (i, 5) log = vf_fma(log, size, vf_set(log_fit[i + 1]));
    const vf exponent = log + biased, r = log - (exponent - biased);
    UNROLLED (i, 4) power = vf_fma(power, r, vf_set(power_fit[i + 1]));
    return vf_fma(-size * (vf)((vu)exponent << 23), power, vf_max(vf_set(0), x));
}

enum { SWIGLU_LIMIT = 7 };

INLINE vf activated(activation_t kind, vf x) {
    switch (kind) {
    case SILU: return x / (1 + vf_exp(-x));
    case GELU:
        return x / (1 + vf_exp(x * vf_fma(x * x, vf_set(-0.0713548163f), vf_set(-1.59576912f))));
    case GELU_ERF: return vf_gelu_erf(x);
    case SIGMOID: return vf_sigmoid(x);
    case TANH: return 2 * vf_sigmoid(x + x) - 1;
    case SQUARED_RELU: return vf_max(vf_set(0), x) * x;
    case SOFTPLUS: return vf_softplus(x);
    case EXP: return vf_exp(x);
    case CLAMPED_SILU: x = vf_min(vf_set(SWIGLU_LIMIT), x); return x * vf_sigmoid(1.702f * x);
    default: return x;
    }
}

static void activate(float (*strip)[STRIP], float (*gate)[STRIP], int tokens, activation_t kind,
                     float scale) {
    for (int t = 0; t < tokens; t++)
        for (int i = 0; i < STRIP; i += LANES) {
            vf x = vf_load(strip[t] + i);
            if (gate && kind == CLAMPED_SILU) x = vf_clamp(x, SWIGLU_LIMIT) + 1;
            x = gate ? activated(kind, vf_load(gate[t] + i)) * x : activated(kind, x);
            vf_store(strip[t] + i, x * scale);
        }
}

static void map(const map_row_t *row, int n) {
    const map_row_t m = *row;
    for (int i = 0; i < n; i += LANES) {
        vf x = vf_load_first(m.x + i, n - i, 0);
        if (m.scale) x *= vf_load_first(m.scale + i, n - i, 0);
        if (m.bias) x += vf_load_first(m.bias + i, n - i, 0);
        x = activated(m.activation, x);
        if (m.times) x *= vf_load_first(m.times + i, n - i, 0);
        if (m.plus) x += vf_load_first(m.plus + i, n - i, 0);
        vf_store_first(m.out + i, x, n - i);
    }
}

static float dot(const float *a, const float *b, int n) {
    vf sum = vf_set(0);
    for (int i = 0; i < n; i += LANES)
        sum = vf_fma(vf_load_first(a + i, n - i, 0), vf_load_first(b + i, n - i, 0), sum);
    return vf_sum(sum);
}

static void add_multiple(float *out, const float *x, float factor, int n) {
    for (int i = 0; i < n; i += LANES) {
        vf sum = vf_fma(vf_load_first(x + i, n - i, 0), vf_set(factor),
                        vf_load_first(out + i, n - i, 0));
        vf_store_first(out + i, sum, n - i);
    }
}

static void group_norm(const float *x, const float *weight, const float *bias, int n, float epsilon,
                       bool centered, float *out) {
    vf sum = vf_set(0), squares = vf_set(0);
    for (int i = 0; centered && i < n; i += LANES) sum += vf_load_first(x + i, n - i, 0);
    const float mean = centered ? vf_sum(sum) / n : 0;
    for (int i = 0; i < n; i += LANES) {
        vf v = vf_load_first(x + i, n - i, mean) - mean;
        squares = vf_fma(v, v, squares);
    }
    const float scale = inverse_rms(vf_sum(squares), n, epsilon);
    for (int i = 0; i < n; i += LANES) {
        vf v =
            (vf_load_first(x + i, n - i, 0) - mean) * scale * vf_load_first(weight + i, n - i, 0);
        vf_store_first(out + i, bias ? v + vf_load_first(bias + i, n - i, 0) : v, n - i);
    }
}
