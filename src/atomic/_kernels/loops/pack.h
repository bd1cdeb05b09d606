// Turns GGUF's rows into panels (see formats.h): once at load, or piece by piece on every use.
// A packed matrix is [panels][units], zero-padded to whole strips and whole blocks.
#pragma once

INLINE void transpose_unit(format_t format, const uint8_t *rows, size_t stride, uint8_t *out) {
    const unit_t unit = unit_of(format);
    const int in_header = unit.header / 2, in_vectors = in_header / 8 * 8; // halves
#pragma GCC unroll 1
    for (int side = 0; side < SIDES; side++) {
        const uint8_t *halves = rows + side * LANES * stride, *words = halves;
        if (stores_words_first(format))
            halves += 4 * unit.words;
        else
            words += unit.header;
        vi columns[4];
        UNROLLED (group, in_vectors / 8) {
            vi_load_columns(halves + 16 * group, stride, columns);
            UNROLLED (i, 4) {
                uint8_t *low = out + half_at(8 * group + 2 * i, side);
                vi_store_halves(low, low + half_at(1, 0), columns[i]);
            }
        }
        if (unit.header == 1)
            UNROLLED (lane, LANES) out[side * LANES + lane] = halves[lane * stride];
        UNROLLED (i, in_header - in_vectors)
            UNROLLED (lane, LANES)
                memcpy(out + half_at(in_vectors + i, side) + 2 * lane,
                       halves + lane * stride + 2 * (in_vectors + i), 2);
#pragma GCC unroll 2
        for (int word = 0; word < unit.words; word += 4) {
            const int first =
                MIN(word, unit.words - 4); // the last group may overlap the one before
            vi_load_columns(words + 4 * first, stride, columns);
            UNROLLED (i, 4) vi_store(out + word_at(format, first + i, side), columns[i]);
        }
    }
    rearrange_unit(format, out);
}

enum { LARGEST_UNIT = 256 }; // bytes, at most

// A unit at the matrix's edge, padded.
static __attribute__((noinline)) void copy_edge(uintptr_t from, size_t stride, int rows,
                                                size_t size, uint8_t out[PANEL][LARGEST_UNIT]) {
    memset(out, 0, PANEL * sizeof *out);
    for (int r = 0; r < rows; r++) memcpy(out[r], (const uint8_t *)from + r * stride, size);
}

INLINE void pack_blocks_as(format_t format, const weights_t *w, int row, int first, int count,
                           uint8_t *out) {
    const size_t size = unit_bytes(format),
                 stride = w->cols * size / (BLOCK * unit_of(format).blocks);
    const size_t end = row_bytes(format, first + count);
    for (size_t at = row_bytes(format, first); at < end;
         at += size, out += PANEL * unit_bytes(packed_as(format))) {
        uint8_t edge[PANEL][LARGEST_UNIT];
        const uint8_t *from = edge[0];
        size_t from_stride = sizeof edge[0];
        if (row + PANEL <= w->rows && at + size <= stride) {
            from = w->data + row * stride + at;
            from_stride = stride;
            // The rows of a panel lie end to end, so this walks through the next panel in order.
            fetch_to_l2((uintptr_t)w->data + (row + PANEL) * stride + PANEL * at, PANEL * size);
        } else {
            copy_edge((uintptr_t)w->data + row * stride + at, stride, MIN(PANEL, w->rows - row),
                      MIN(size, stride - at), edge);
        }
        _Alignas(CACHE_LINE) uint8_t transposed[sizeof edge];
        transpose_unit(format, from, from_stride, packed_as(format) == format ? out : transposed);
        if (packed_as(format) != format) transcode_unit(format, transposed, w->grid, out);
    }
}

static void pack_blocks(const weights_t *w, int row, int first, int count, uint8_t *out) {
#define CALL(format)                                                                               \
    if (format != IQ3_NIBBLES) pack_blocks_as(format, w, row, first, count, out)
    WITH_CONSTANT(w->format, EACH_FORMAT)
#undef CALL
}

static void pack(const weights_t *w, int row, uint8_t *panels) {
    int blocks = CEIL_DIV(w->cols, BLOCK);
    for (int r = 0; r < STRIP; r += PANEL)
        pack_blocks(w, row + r, 0, blocks, panels + r * row_bytes(packed_as(w->format), blocks));
}

// Whole units of the panel that starts at `row`; at most CHUNK_BLOCKS unless the matrix is packed.
INLINE const uint8_t *panel_blocks(format_t format, const weights_t *w, int row, int first,
                                   int count, panel_scratch_t *scratch) {
    if (w->packed)
        return w->data + row * row_bytes(format, CEIL_DIV(w->cols, BLOCK)) +
               PANEL * row_bytes(format, first);
    pack_blocks(w, row, first, count, scratch->packed);
    return scratch->packed;
}
