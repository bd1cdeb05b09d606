// The kernels that only encoders use, and the data they exchange. kernels.h includes this.
#pragma once

enum {
    TEXT_GROUP = 16, // consecutive tokens of a text whose heads are stored together
    TEXT_SPAN = 128, // keys under one partial softmax; part of the order of sums
    HEAD_MULTIPLE = 8,
};

// BLOCK activations, each about scale * codes[i], where the scale is a power of two. An integer
// added to the bits of scale * 1.5 * 2^23 adds scale times itself to that float. So a sum of dots
// that begins at `start`, read as a float, less `zero`, is already scaled.
typedef struct {
    int8_t codes[BLOCK];
    int32_t start;
    float zero;
} scaled_t;

// Which slots of a product a row has: from first[row] up to first[row + 1]. A second slot holds
// what rounding left of the row, which gives it about 15 bits. Activations are laid out
// [blocks][GROUP_TOKENS] by slot.
typedef struct {
    uint8_t first[GROUP_TOKENS + 1];
    int rows;
} slots_t;

// What becomes of a strip; see product_t. All but `strip` and `out` may be NULL.
typedef struct {
    float (*strip)[STRIP], (*gate)[STRIP]; // by slot
    const float *bias, *gate_bias;
    rows_t out; // whole strips are written, and may be `strip` itself
    activation_t activation;
    float scale;
    bool add;
} epilogue_t;

// One head of a group of tokens, in 16-bit integers, with zeros up to a HEAD_MULTIPLE of channels:
//   queries, keys   [channels / 2][TEXT_GROUP][2], then F32 scales [TEXT_GROUP]
//   values          [channels][TEXT_GROUP], then F32 log2(scale) and 1 / scale, each [TEXT_GROUP]
INLINE size_t head_group_bytes(int head_dim) {
    return TEXT_GROUP * (2 * ROUND_UP(head_dim, HEAD_MULTIPLE) + 2 * sizeof(float));
}

// Up to TEXT_GROUP rows of one head. Rows up to that count must be readable.
typedef struct {
    rows_t x, turns; // see `rotate`
    int rows, head_dim, pairs;
    bool halves, is_values;
    float scale;
} head_group_t;

// One head of one text. A query sees the keys from `behind` before it to `ahead` after it.
typedef struct {
    const uint8_t *queries, *keys, *values; // each is [groups]
    int length, head_dim, behind, ahead;
    size_t next_head; // bytes on; it is fetched meanwhile
} text_head_t;

typedef struct {
    // Decodes a row that is not packed. Returns false for a format that needs `decode_row`.
    bool (*read_row)(const uint8_t *, format_t, int width, float *out);
    // One block of each row.
    void (*quantize_column)(rows_t x, const slots_t *, scaled_t *out);
    // As `multiply`, for Q8_0.
    void (*multiply_scaled)(const weights_t *, int row, const scaled_t *, int slots,
                            float (*out)[STRIP], panel_scratch_t *);
    void (*finish_strip)(const epilogue_t *, const slots_t *);
    void (*store_head)(const head_group_t *, uint8_t *group);
    // For `count` queries from position `first`.
    void (*attend_text)(const text_head_t *, int first, int count, rows_t out, panel_scratch_t *);
} encoder_kernels_t;
