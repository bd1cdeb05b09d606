// Work on one token at a time: norms, quantization, token shift, and what follows a product.
#pragma once

enum { BLOCK_VECTORS = BLOCK / LANES };

#define SHORT_PAIR(low, high) (((low) & 0xffff) | (high) * 0x10000)

// Sums over the first two and over the last two columns of quads, as `codes_dot` would hold them.
#define AS_CODES_DOT(low, high) (NARROW_SUMS ? SHORT_PAIR(low, high) : (low) + (high))
static const int32_t FIRST_TWO_OF_QUADS[16] = {-1, -1, 0, 0, -1, -1, 0, 0, -1, -1, 0, 0, -1, -1};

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
        vu sums = {0}; // they wrap around with the code of a NaN
        UNROLLED (j, BLOCK_VECTORS) {
            vi codes = vf_round(v[j] * inverse);
            vi_store_i8(out->codes + j * LANES, codes);
            sums += j < BLOCK_VECTORS / 2 ? (vu)codes * 0x10001 : (vu)codes;
        }
        // Each holds the block's sum, plus 2^16 times that of its first half.
        const uint32_t all = vi_sum((vi)sums);
        const uint32_t lows = NARROW_SUMS ? vi_sum((vi)sums & vi_load(FIRST_TWO_OF_QUADS)) : 0;
        const int32_t sum = (int16_t)all, low = (int16_t)lows, high = sum - low;
        const int32_t half_low = (int32_t)(lows - low) >> 16;
        const int32_t half_high = ((int32_t)(all - sum) >> 16) - half_low;
        out->scale = top * (1.f / 127);
        out->total = out->scale * sum;
        out->offset_8 = AS_CODES_DOT(-8 * low, -8 * high);
        out->offset_16 = AS_CODES_DOT(-16 * low, -16 * high);
        out->offset_128 = -128 * (low + high);
        out->half_offset_16 = AS_CODES_DOT(-16 * half_low, -16 * half_high);
    }
    first->scale += vf_sum(faults);
}

INLINE void sum_parts(super_t *x, const int *powers) {
    int32_t sums[SUPER_PARTS];
    for (int part = 0; part < SUPER_PARTS; part += LANES) {
        vi quads[4], low = vi_set(0), high = vi_set(0); // a part in each lane
        vi_load_columns((const uint8_t *)x->codes + 16 * part, 16, quads);
        UNROLLED (q, 4) {
            low += signed_byte((vu)quads[q], 0) + signed_byte((vu)quads[q], 1);
            high += signed_byte((vu)quads[q], 2) + signed_byte((vu)quads[q], 3);
        }
        vi_store(sums + part, low + high);
        vi_store(x->starts + part, AS_CODES_DOT(-32 * low, -32 * high));
    }
    UNROLLED (part, SUPER_PARTS) {
        sums[part] *= 1 << powers[part / 2];
        x->starts[part] += scaled_start(x->gains[part / 2])[0];
    }
    UNROLLED (i, SUPER_PARTS / 2) {
        const int32_t *sum = sums + i / 2 * 4 + i % 2;
        x->sums_of_16[i] = SHORT_PAIR(sum[0], sum[2]);
    }
    UNROLLED (i, SUPER_BLOCKS / 2) {
        const int32_t *sum = sums + i / 2 * 8 + i % 2 * 2;
        x->sums_of_32[i] = SHORT_PAIR(sum[0] + sum[1], sum[4] + sum[5]);
    }
}

static void quantize_supers(const float *x, const float *weight, int width, float epsilon,
                            super_t *out, size_t stride, ptrdiff_t next_row) {
    const float norm = weight ? row_inverse_rms(x, width, epsilon) : 1;
    for (int i = 0; i < width; i += SUPER, out += stride) {
        vf v[SUPER_BLOCKS][BLOCK_VECTORS], added = vf_set(0);
        float tops[SUPER_BLOCKS], top = 0;
        if (next_row) prefetch(out, sizeof *out, sizeof *out);
        for (int b = 0; b < SUPER_BLOCKS; b++) {
            vf magnitude = vf_set(0);
            UNROLLED (j, BLOCK_VECTORS) {
                const int at = i + b * BLOCK + j * LANES;
                if (next_row && j * LANES % 16 == 0) prefetch(x + at, next_row, CACHE_LINE);
                v[b][j] = weight ? vf_load(x + at) * norm * vf_load(weight + at) : vf_load(x + at);
                magnitude = vf_max(magnitude, vf_abs(v[b][j]));
                added += v[b][j];
            }
            tops[b] = vf_largest(magnitude);
            top = MAX(top, tops[b]);
        }
        const float sum = vf_sum(added), inverse = top > 1e-30f ? 127 / top : 0;
        int powers[SUPER_BLOCKS];
        for (int b = 0; b < SUPER_BLOCKS; b++) {
            powers[b] = (2 * tops[b] > top) + (4 * tops[b] > top) + (8 * tops[b] > top);
            out->gains[b] = out->start_gains[b] = gain_prepare(powers[b]);
            UNROLLED (j, BLOCK_VECTORS)
                vi_store_i8(out->codes + b * BLOCK + j * LANES,
                            vf_round(v[b][j] * (inverse * (8 >> powers[b]))));
        }
        out->scale = top * (1.f / 127 / 8) + (sum - sum); // NaN if any value is not finite
        sum_parts(out, powers);
    }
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
