// An encoder's products with Q8_0 weights. Its activations have scales that are powers of two (see
// scaled_t), which leaves one multiply-add for each block's eight dots.
#pragma once

enum { COLUMN_AHEAD = 8 }; // rows; they lie too far apart for the CPU to foresee them

static bool read_row(const uint8_t *row, format_t format, int width, float *out) {
    if (width % BLOCK || (format != F32 && format != F16 && format != Q8_0)) return false;
    if (format == F32) memcpy(out, row, width * sizeof *out);
    for (int i = 0; format == F16 && i < width; i += LANES)
        vf_store(out + i, vf_load_f16(row + 2 * i));
    for (int i = 0; format == Q8_0 && i < width; i += BLOCK, row += 2 + BLOCK) {
        const float scale = vf_load_f16(row)[0];
        UNROLLED (j, BLOCK_VECTORS)
            vf_store(out + i + j * LANES, vi_to_float(vi_load_i8(row + 2 + j * LANES)) * scale);
    }
    return true;
}

INLINE uint32_t bits_of(float x) { return ((vu)vf_set(x))[0]; }
INLINE float float_of(uint32_t bits) { return ((vf)vi_set((int32_t)bits))[0]; }

// The bits of the least power of two that keeps the block's codes within ±127.
INLINE uint32_t scale_bits(const vf *x) {
    vf magnitude = vf_set(1e-20f);
    UNROLLED (j, BLOCK_VECTORS) magnitude = vf_max(vf_abs(x[j]), magnitude);
    return (bits_of(vf_largest(magnitude) * (1 / 127.49f)) + 0x7fffff) & 0x7f800000;
}

// Leaves in `x` what the codes miss.
INLINE void round_block(vf *x, uint32_t scale, scaled_t *out) {
    vu sums = {0}; // they wrap around with the code of a NaN
    UNROLLED (j, BLOCK_VECTORS) {
        const vi codes = vf_round(x[j] * float_of(0x7f000000 - scale));
        vi_store_i8(out->codes + j * LANES, codes);
        sums += (vu)codes;
        x[j] -= vi_to_float(codes) * float_of(scale);
    }
    out->zero = float_of(scale) * 0x1.8p23f;
    out->start = (int32_t)(bits_of(out->zero) + bytes_start(-128u * vi_sum((vi)sums))[0]);
}

static void quantize_column(rows_t x, const slots_t *slots, scaled_t *out) {
    const int rows = slots->rows;
    uint32_t scales[GROUP_TOKENS]; // a loop of their own keeps the chains of dependence short
    vf v[BLOCK_VECTORS], faults = vf_set(0); // NaN if any value is not finite
    for (int row = 0; row < rows; row++) {
        UNROLLED (j, BLOCK_VECTORS) v[j] = vf_load(at(x, row) + j * LANES);
        prefetch(at(x, row), COLUMN_AHEAD * x.stride * sizeof(float), BLOCK * sizeof(float));
        scales[row] = scale_bits(v);
        UNROLLED (j, BLOCK_VECTORS - 1) v[0] += v[j + 1];
        faults += v[0] - v[0];
    }
    for (int row = 0; row < rows; row++) {
        const int slot = slots->first[row];
        const bool has_two = slots->first[row + 1] > slot + 1;
        UNROLLED (j, BLOCK_VECTORS) v[j] = vf_load(at(x, row) + j * LANES);
        round_block(v, scales[row], out + slot);
        if (has_two) round_block(v, scale_bits(v), out + slot + 1);
    }
    out->zero += vf_sum(faults);
}

typedef struct {
    const uint8_t *staged;
    const scaled_t *x;
    float *out;
    uintptr_t upcoming; // fetched meanwhile, `pace` bytes for each block
    size_t pace;
    int blocks;
    bool add;
} scaled_tile_t;

INLINE void run_scaled_tile(int tokens, scaled_tile_t *tile) {
    vf total[TILE_TOKENS][SIDES];
    EACH_OUTPUT (t, s)
        total[t][s] = tile->add ? vf_load(tile->out + t * STRIP + s * LANES) : vf_set(0);
    const scaled_t *x = tile->x;
    const uint8_t *block = tile->staged;
    for (int b = 0; b < tile->blocks; b++, x += GROUP_TOKENS, block += staged_size(Q8_0)) {
        fetch_to_l2(tile->upcoming, tile->pace);
        tile->upcoming += tile->pace;
        prefetch(x, tokens * sizeof *x + CACHE_LINE, tokens * sizeof *x);
        vi sum[TILE_TOKENS][SIDES];
        EACH_OUTPUT (t, s) sum[t][s] = vi_set(x[t].start) + staged_shortfall(Q8_0, block, s);
        if (PAIRED_DOTS) {
            UNROLLED (pair, tokens / 2)
                UNROLLED (s, SIDES)
                    paired_dots(&sum[2 * pair][s], &sum[2 * pair + 1][s], (const vi *)block + s,
                                SIDES, x[2 * pair].codes, x[2 * pair + 1].codes, 0, QUADS);
        } else {
            UNROLLED (q, QUADS)
                EACH_OUTPUT (t, s)
                    sum[t][s] =
                        bytes_dot(sum[t][s], ((const vbytes *)block)[q * SIDES + s], x[t].codes, q);
        }
        EACH_OUTPUT (t, s)
            total[t][s] = vf_fma((vf)sum[t][s] - vf_set(x[t].zero),
                                 *staged_factor(Q8_0, block, false, s), total[t][s]);
    }
    EACH_OUTPUT (t, s) vf_store(tile->out + t * STRIP + s * LANES, total[t][s]);
    tile->x += tokens;
    tile->out += tokens * STRIP;
}

// An odd count of slots is rounded up, and the last result means nothing.
static void multiply_scaled(const weights_t *w, int row, const scaled_t *x, int slots,
                            float (*out)[STRIP], panel_scratch_t *scratch) {
    const int blocks = w->cols / BLOCK;
    const int most = MIN(CHUNK_BLOCKS, STAGED_BYTES / (int)staged_size(Q8_0));
    const int chunk = CEIL_DIV(blocks, CEIL_DIV(blocks, most));
    const size_t pace = CEIL_DIV(block_bytes(Q8_0), (unsigned)CEIL_DIV(slots, TILE_TOKENS));
    for (int panel = 0; panel < STRIP; panel += PANEL)
        for (int first = 0; first < blocks; first += chunk) {
            const int count = MIN(chunk, blocks - first);
            const uint8_t *packed = panel_blocks(Q8_0, w, row + panel, first, count, scratch);
            for (int b = 0; b < count; b++)
                stage(Q8_0, block_at(Q8_0, packed, b), scratch->staged + b * staged_size(Q8_0));
            scaled_tile_t tile = {.staged = scratch->staged,
                                  .x = x + first * GROUP_TOKENS,
                                  .out = out[0] + panel,
                                  .upcoming = (uintptr_t)packed + count * block_bytes(Q8_0),
                                  .pace = pace,
                                  .blocks = count,
                                  .add = first > 0};
            int left = ROUND_UP(slots, 2);
            for (; left >= TILE_TOKENS; left -= TILE_TOKENS) run_scaled_tile(TILE_TOKENS, &tile);
            if (TILE_TOKENS > 4 && left == 4) run_scaled_tile(4, &tile);
            if (TILE_TOKENS > 2 && left == 2) run_scaled_tile(2, &tile);
        }
}

INLINE vf sum_of_slots(float (*strip)[STRIP], const float *bias, int slot, int end, int i) {
    vf x = vf_load(strip[slot] + i);
    if (end > slot + 1) x += vf_load(strip[slot + 1] + i);
    return bias ? x + vf_load(bias + i) : x;
}

INLINE void finish_as(bool is_plain, activation_t activation, const epilogue_t e,
                      const slots_t *slots) {
    for (int row = 0, rows = slots->rows; row < rows; row++) {
        const int slot = slots->first[row], end = slots->first[row + 1];
        float *out = at(e.out, row);
        prefetch(out, COLUMN_AHEAD * e.out.stride * sizeof *out, STRIP * sizeof *out);
        UNROLLED (j, STRIP / LANES) {
            const int i = j * LANES;
            vf x = sum_of_slots(e.strip, e.bias, slot, end, i);
            if (!is_plain && e.gate)
                x *= activated(activation, sum_of_slots(e.gate, e.gate_bias, slot, end, i));
            else
                x = activated(activation, x);
            if (!is_plain) x *= e.scale;
            vf_store(out + i, e.add ? x + vf_load(out + i) : x);
        }
    }
}

static void finish_strip(const epilogue_t *e, const slots_t *slots) {
    const bool is_plain = !e->gate && e->scale == 1;
    if (is_plain && e->activation == IDENTITY)
        finish_as(true, IDENTITY, *e, slots);
    else if (is_plain && e->activation == GELU_ERF)
        finish_as(true, GELU_ERF, *e, slots);
    else
        finish_as(false, e->activation, *e, slots);
}
