// What the products of matmul.h and superblocks.h share. A tile is a panel against a few tokens.
#pragma once

enum {
    STREAM_AHEAD = 6144, // bytes; how far reading runs ahead of a streamed panel
    FETCH_SPAN = 32 << 10,
    PACKED_TILE_TOKENS = MIN(4, TILE_TOKENS), // in a full tile that is not staged
    MOST_PACKED_TOKENS = PACKED_TILE_TOKENS + JOINED_TILES,
    MOST_TILE_TOKENS = MAX(TILE_TOKENS, MOST_PACKED_TOKENS),
};

// Whether the tokens that are left make one tile. The last would cost twice as much on its own.
INLINE bool is_joined(int left) { return JOINED_TILES && left == MOST_PACKED_TOKENS; }

#define EACH_OUTPUT(t, s)                                                                          \
    UNROLLED (t, tokens)                                                                           \
        UNROLLED (s, SIDES)

// For one token, which only waits for memory. Some CPUs read several streams faster than one, so
// the next span is fetched as so many parts, a line of each in turn. More tokens lose by it.
INLINE void fetch_for_one(uintptr_t from, size_t bytes) {
    if (FETCH_STREAMS == 1) return fetch_to_l2(from, bytes);
    for (size_t at = 0; at < bytes; at += CACHE_LINE) {
        const uintptr_t next = from + at + FETCH_SPAN, line = next % FETCH_SPAN / CACHE_LINE;
        const uintptr_t part = line % FETCH_STREAMS * (FETCH_SPAN / FETCH_STREAMS);
        fetch_to_l2(next - next % FETCH_SPAN + part + line / FETCH_STREAMS * CACHE_LINE, 1);
    }
}

INLINE unsigned block_bytes(format_t format) { // of a panel
    return PANEL * unit_bytes(format) / unit_of(format).blocks;
}
