// Turns GGUF's rows into panels (see formats.h): once at load, or piece by piece on every use.
// A packed matrix is [panels][blocks], zero-padded to whole strips and whole blocks.
#pragma once

INLINE void transpose_block(format_t format, const uint8_t *rows, size_t stride, uint8_t *block) {
    const int halves = block_halves(format), in_vectors = halves / 8 * 8;
    UNROLLED (side, SIDES) {
        const uint8_t *from = rows + side * LANES * stride;
        vi columns[4];
        UNROLLED (group, in_vectors / 8) {
            vi_load_columns(from + 16 * group, stride, columns);
            UNROLLED (i, 4) {
                uint8_t *low = block + half_at(8 * group + 2 * i, side);
                vi_store_halves(low, low + half_at(1, 0), columns[i]);
            }
        }
        UNROLLED (i, halves - in_vectors)
            UNROLLED (lane, LANES)
                memcpy(block + half_at(in_vectors + i, side) + 2 * lane,
                       from + lane * stride + 2 * (in_vectors + i), 2);
        UNROLLED (group, block_words(format) / 4) {
            vi_load_columns(from + 2 * halves + 16 * group, stride, columns);
            UNROLLED (i, 4) vi_store(block + word_at(format, 4 * group + i, side), columns[i]);
        }
    }
}

INLINE void pack_blocks_as(format_t format, const weights_t *w, int row, int first, int count,
                           uint8_t *out) {
    const size_t size = block_bytes(format), stride = w->cols * size / BLOCK;
    for (int b = first; b < first + count; b++, out += PANEL * size) {
        uint8_t edge[PANEL][BLOCK * sizeof(float)];
        const uint8_t *from = edge[0];
        size_t from_stride = sizeof edge[0];
        if (row + PANEL <= w->rows && (b + 1) * size <= stride) {
            from = w->data + row * stride + b * size;
            from_stride = stride;
            // The rows of a panel lie end to end, so this walks through the next panel in order.
            prefetch(w->data, (row + PANEL) * stride + b * PANEL * size, PANEL * size);
        } else {
            memset(edge, 0, sizeof edge);
            for (int r = 0; r < MIN(PANEL, w->rows - row); r++)
                memcpy(edge[r], w->data + (row + r) * stride + b * size,
                       MIN(size, stride - b * size));
        }
        transpose_block(format, from, from_stride, out);
    }
}

static void pack_blocks(const weights_t *w, int row, int first, int count, uint8_t *out) {
#define CALL(format) pack_blocks_as(format, w, row, first, count, out)
    WITH_CONSTANT(w->format)
#undef CALL
}

static void pack(const weights_t *w, int row, uint8_t *panels) {
    int blocks = CEIL_DIV(w->cols, BLOCK);
    for (int r = 0; r < STRIP; r += PANEL)
        pack_blocks(w, row + r, 0, blocks, panels + (size_t)r * blocks * block_bytes(w->format));
}

// Up to CHUNK_BLOCKS blocks of the panel that starts at `row`, wherever the matrix is kept.
INLINE const uint8_t *panel_blocks(const weights_t *w, int row, int first, int count,
                                   panel_scratch_t *scratch) {
    size_t blocks = CEIL_DIV(w->cols, BLOCK);
    if (w->packed) return w->data + (row * blocks + first * PANEL) * block_bytes(w->format);
    pack_blocks(w, row, first, count, scratch->packed);
    return scratch->packed;
}

INLINE void decode_block(format_t format, const uint8_t *block, int row, float *out) {
    float columns[BLOCK][LANES];
    for (int c = 0; c < BLOCK; c++)
        vf_store(columns[c], unpack_column(format, block, c, row / LANES));
    for (int c = 0; c < BLOCK; c++) out[c] = columns[c][row % LANES];
}

static void decode_row(const weights_t *w, int row, float *out, panel_scratch_t *scratch) {
    for (int b = 0; b < CEIL_DIV(w->cols, BLOCK); b++) {
        const uint8_t *block = panel_blocks(w, row - row % PANEL, b, 1, scratch);
#define CALL(format) decode_block(format, block, row % PANEL, out + b * BLOCK)
        WITH_CONSTANT(w->format)
#undef CALL
    }
}
