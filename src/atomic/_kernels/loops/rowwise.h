// Work on one token at a time: norms, quantization, token shift, and what follows a product.
#pragma once

enum { BLOCK_VECTORS = BLOCK / LANES };

// 1 / rms. NaN if the squares overflow, so that the fault reaches the logits rather than hiding.
INLINE float inverse_rms(float squares, int width, float epsilon) {
    return 1 / sqrtf(squares / width + epsilon) + (squares - squares);
}

INLINE float row_inverse_rms(const float *x, int width, float epsilon) {
    vf squares[SIDES] = {0};
    for (int i = 0; i < width; i += PANEL)
        UNROLLED (s, SIDES) {
            vf v = vf_load(x + i + s * LANES);
            squares[s] = vf_fma(v, v, squares[s]);
        }
    return inverse_rms(vf_sum(squares[0] + squares[1]), width, epsilon);
}

static void rmsnorm(const float *x, const float *weight, int width, float epsilon, float *out) {
    float scale = row_inverse_rms(x, width, epsilon);
    for (int i = 0; i < width; i += LANES)
        vf_store(out + i, vf_load(x + i) * scale * vf_load(weight + i));
}

static void quantize(const float *x, const float *weight, int width, float epsilon,
                     quantized_t *out) {
    float norm = weight ? row_inverse_rms(x, width, epsilon) : 1;
    quantized_t *first = out;
    vf faults = vf_set(0); // NaN if any value is not finite, which the codes alone would hide
    for (int i = 0; i < width; i += BLOCK, out++) {
        vf v[BLOCK_VECTORS], magnitude = vf_set(0), added = vf_set(0);
        UNROLLED (j, BLOCK_VECTORS) {
            v[j] = vf_load(x + i + j * LANES);
            if (weight) v[j] = v[j] * norm * vf_load(weight + i + j * LANES);
            magnitude = vf_max(magnitude, vf_abs(v[j]));
            added += v[j];
        }
        faults += added - added;
        float top = vf_largest(magnitude), inverse = top > 1e-30f ? 127 / top : 0;
        vi sums[2] = {0};
        UNROLLED (j, BLOCK_VECTORS) {
            vi codes = vf_round(v[j] * inverse);
            vi_store_i8(out->codes + j * LANES, codes);
            sums[2 * j / BLOCK_VECTORS] += codes;
        }
        int32_t sum = vi_sum(sums[0] + sums[1]);
        out->scale = top * (1.f / 127);
        out->total = out->scale * sum;
        out->offset_8 = (int32_t)(-8u * sum); // unsigned, because NaN rounds to any integer
        out->offset_128 = (int32_t)(-128u * sum);
        out->half_offset_128 = (int32_t)(-128u * vi_sum(sums[0]));
    }
    first->scale += vf_sum(faults);
}

static void shift(const float *now, const float *before, const float *mix, int width, float *out) {
    for (int i = 0; i < width; i += LANES) {
        vf m = vf_load(mix + i);
        vf_store(out + i, vf_fma(m, vf_load(now + i), (1 - m) * vf_load(before + i)));
    }
}

static void add_bias(float (*strip)[STRIP], int tokens, const float *bias) {
    for (int t = 0; t < tokens; t++)
        for (int i = 0; i < STRIP; i += LANES)
            vf_store(strip[t] + i, vf_load(strip[t] + i) + vf_load(bias + i));
}

static void write_strip(float (*strip)[STRIP], int tokens, int width, bool add, float *out,
                        size_t stride) {
    for (int t = 0; t < tokens; t++, out += stride) {
        prefetch(out, STRIP * sizeof *out, STRIP * sizeof *out); // where the next strip will go
        if (width == STRIP) {
            UNROLLED (j, STRIP / LANES) {
                vf v = vf_load(strip[t] + j * LANES);
                vf_store(out + j * LANES, add ? v + vf_load(out + j * LANES) : v);
            }
        } else {
            for (int i = 0; i < width; i++) out[i] = add ? strip[t][i] + out[i] : strip[t][i];
        }
    }
}
