// What an encoder's plan has besides the steps of plan.h, which includes this.
//
// An encoder reads whole texts. Its plan is cut into stages at the steps that look across tokens:
// such a step ends one stage by storing rows in the batch's memory, and begins the next by reading
// them. Within a stage a thread takes a chunk of rows through every step, in rows of the buffers
// that are its own. So the chunk stays in its cache, and the threads meet once a layer.
#pragma once

enum { CHUNK_PITCH = GROUP_TOKENS + TEXT_GROUP }; // rows from one thread's chunk to the next one's

// The rows of a stage: every token, or one for each text.
typedef enum { EVERY_TOKEN, FIRST_TOKEN, LAST_TOKEN, MEAN_OF_TOKENS } gather_t;

// Ends a stage. The `kept` buffers are carried into the next, and so are the heads, if it has any.
// `*_at` is where a part of the batch's memory starts, in bytes for each group of tokens.
typedef struct {
    buffer_t kept[MAX_BRANCHES];
    int count;
    gather_t gather;
    // Attention; see text_head_t and `rotate`.
    buffer_t q, k, v, turns, out;
    size_t queries_at, keys_at, values_at;
    int heads, kv_heads, head_dim, behind, ahead;
    bool halves;
    float scale;
} exchange_t;

// Adds to each row the vector of its token type.
typedef struct {
    buffer_t x;
    size_t first, second;
} token_types_t;

typedef struct {
    int32_t start, length; // in the batch's tokens
    int32_t second;        // the position from which tokens are of the second type
    int32_t group;         // how many groups the texts before it have
} text_t;

typedef struct {
    const int32_t *tokens;
    const text_t *texts; // [count + 1]; the last has only the totals
    int count;
    int chunks;      // how many the buffers have rows for
    uint8_t *memory; // [kept][queries][keys and values of even layers][those of odd ones]
    buffer_t result;
    float *out; // [count][result.width]
    // How far it has got: the first step of a stage, and the text << 32 | position that comes next.
    int step;
    uint64_t next;
} texts_t;
