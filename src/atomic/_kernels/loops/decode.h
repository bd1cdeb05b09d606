// Decodes one row of a matrix to floats, for embeddings.
#pragma once

INLINE void decode_row_as(format_t format, const weights_t *w, int row, float *out,
                          panel_scratch_t *scratch) {
    const int blocks = unit_of(format).blocks, side = row % PANEL / LANES;
    block_t block = {0};
    for (int b = 0; b < CEIL_DIV(w->cols, BLOCK); b++, out += BLOCK) {
        block.index = b % blocks;
        if (!block.index)
            block.unit = panel_blocks(format, w, row - row % PANEL, b, blocks, scratch);
        float columns[BLOCK][LANES];
#pragma GCC unroll 1
        for (int c = 0; c < BLOCK; c++) vf_store(columns[c], unpack_column(format, block, c, side));
        for (int c = 0; c < BLOCK; c++) out[c] = columns[c][row % LANES];
    }
}

INLINE void decode_codebook_row(const weights_t *w, int row, float *out, panel_scratch_t *scratch) {
    const int side = row % PANEL / LANES, lane = row % LANES;
    for (int super = 0; super < w->cols / SUPER; super++) {
        const unpacked_t *unit = unpack_codebook(w, row - row % PANEL, super, scratch);
        for (int c = 0; c < SUPER; c++) {
            const int code = unit->codes[c / 4][side][lane] >> c % 4 * 8 & 255;
            const int part = c / 16,
                      pair = unit->minimum_factors[part / 4 * 2 + part % 2][side][lane];
            const int factor = pair >> part / 2 % 2 * 16 & 255;
            *out++ = unit->scale[side][lane] * (factor * (code - codebook_bias(w->format)));
        }
    }
}

static void decode_row(const weights_t *w, int row, float *out, panel_scratch_t *scratch) {
    if (has_codebook(w->format)) return decode_codebook_row(w, row, out, scratch);
#define CALL(format) decode_row_as(format, w, row, out, scratch)
    WITH_CONSTANT(packed_as(w->format), EACH_DIRECT_FORMAT)
#undef CALL
}
