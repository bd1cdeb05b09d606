// The machine's ceilings, for benchmarks. Results are returned so that the work cannot be dropped.
#pragma once

INLINE int32_t read_streams(int streams, const uint8_t *from, size_t size) {
    const size_t part = size / streams / CACHE_LINE * CACHE_LINE;
    vi seen = vi_set(0);
    for (size_t at = 0; at < part; at += CACHE_LINE)
        UNROLLED (stream, streams) {
            const uint8_t *line = from + stream * part + at;
            fetch_to_l2((uintptr_t)line + STREAM_AHEAD / streams, CACHE_LINE);
            UNROLLED (i, CACHE_LINE / (int)sizeof(vi)) seen |= vi_load(line + i * sizeof(vi));
        }
    return vi_sum(seen & 1);
}

static int32_t probe_read(const uint8_t *from, size_t size, int streams) {
    return streams == 1   ? read_streams(1, from, size)
           : streams == 2 ? read_streams(2, from, size)
                          : read_streams(4, from, size);
}

// A tile's integer dots alone, from L1: PROBE_WORK multiply-adds.
static int32_t probe_dots(const panel_scratch_t *scratch) {
    const vi *weights = (const vi *)scratch->staged;
    const quantized_t *x = (const quantized_t *)scratch->packed;
    vi sum[TILE_TOKENS][SIDES] = {0}, all = vi_set(0);
    for (int i = 0; i < PROBE_WORK / (TILE_TOKENS * PANEL * BLOCK); i++)
        UNROLLED (quad, QUADS)
            UNROLLED (t, TILE_TOKENS)
                UNROLLED (s, SIDES)
                    sum[t][s] = codes_dot(sum[t][s], weights[(i % 8 * QUADS + quad) * SIDES + s],
                                          x[i % 8 * TILE_TOKENS + t].codes, quad);
    UNROLLED (t, TILE_TOKENS)
        UNROLLED (s, SIDES) all |= sum[t][s];
    return vi_sum(all & 1);
}
