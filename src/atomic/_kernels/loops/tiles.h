// What the products of matmul.h and superblocks.h share. A tile is a panel against a few tokens.
#pragma once

enum {
    STREAM_AHEAD = 6144, // bytes; how far reading runs ahead of a streamed panel
    PACKED_TILE_TOKENS = MIN(4, TILE_TOKENS), // most in a tile that is not staged
};

#define EACH_OUTPUT(t, s)                                                                          \
    UNROLLED (t, tokens)                                                                           \
        UNROLLED (s, SIDES)

INLINE unsigned block_bytes(format_t format) { // of a panel
    return PANEL * unit_bytes(format) / unit_of(format).blocks;
}
