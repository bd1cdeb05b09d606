// An encoder's steps that know of texts: token types, and the two halves of an exchange.
#include <string.h>

#include "encoder.h"

enum { FETCHED_BYTES = 128 << 10 }; // the most keys that can wait in L2 for their turn

static const text_t *text_of(const pass_t *pass, int row) {
    return &pass->chunk->texts[pass->segment_of[row]];
}

static void add_token_type(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const token_types_t *step = &pass->step->token_types;
    const bool is_second = position_of(pass, row) >= text_of(pass, row)->second;
    pass->kernels->add_multiple(row_of(pass, step->x, row),
                                floats_at(pass, is_second ? step->second : step->first), 1,
                                step->x.width);
}

void run_token_types(const pass_t *pass) { each_row(pass, add_token_type); }

// A token's kept buffers lie end to end.
static float *kept_of(const pass_t *pass, const text_t *text, int position) {
    const exchange_t *step = &pass->step->exchange;
    return (float *)(pass->chunk->batch->memory +
                     (size_t)(text->start + position) * (step->queries_at / TEXT_GROUP));
}

// Heads are laid out [heads][groups].
static uint8_t *groups_of(const pass_t *pass, size_t part, int head, const text_t *text) {
    const texts_t *batch = pass->chunk->batch;
    const size_t groups = batch->texts[batch->count].group;
    return batch->memory + part * groups +
           (head * groups + text->group) * head_group_bytes(pass->step->exchange.head_dim);
}

static void keep_row(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const exchange_t *step = &pass->step->exchange;
    float *kept = kept_of(pass, text_of(pass, row), position_of(pass, row));
    for (const buffer_t *x = step->kept; x < step->kept + step->count; kept += x++->width)
        memcpy(kept, row_of(pass, *x, row), x->width * sizeof *kept);
}

// A task is one head of the queries, the keys or the values.
static void store_heads(const void *argument, int head, int thread) {
    (void)thread;
    const pass_t *pass = argument;
    const exchange_t *step = &pass->step->exchange;
    const int part = head < step->heads ? 0 : 1 + (head - step->heads) / step->kv_heads;
    if (part) head = (head - step->heads) % step->kv_heads;
    const buffer_t source = (buffer_t[]){step->q, step->k, step->v}[part];
    const size_t place = (size_t[]){step->queries_at, step->keys_at, step->values_at}[part];
    head_group_t rows = {.head_dim = step->head_dim,
                         .pairs = part == 2 ? 0 : step->turns.width / 2,
                         .halves = step->halves,
                         .is_values = part == 2,
                         .scale = part ? 1 : step->scale * 1.44269504f};
    for (int row = 0; row < pass->rows; row += rows.rows) {
        const text_t *text = text_of(pass, row);
        const int position = position_of(pass, row);
        rows.rows = MIN(TEXT_GROUP, text->length - position);
        rows.x = rows_of(pass, source, row, head * step->head_dim);
        rows.turns = rows_of(pass, step->turns, row, 0);
        pass->kernels->encoder.store_head(&rows, groups_of(pass, place, head, text) +
                                                     position / TEXT_GROUP *
                                                         head_group_bytes(step->head_dim));
    }
}

void store_rows_of_chunk(const pass_t *pass) {
    const exchange_t *step = &pass->step->exchange;
    each_row(pass, keep_row);
    run_job(pass, store_heads, pass, step->heads + 2 * step->kv_heads);
}

static void restore_row(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const exchange_t *step = &pass->step->exchange;
    const float *kept = kept_of(pass, text_of(pass, row), position_of(pass, row));
    for (const buffer_t *x = step->kept; x < step->kept + step->count; kept += x++->width)
        memcpy(row_of(pass, *x, row), kept, x->width * sizeof *kept);
}

static void average_text(const void *argument, int row, int thread) {
    (void)thread;
    const pass_t *pass = argument;
    const buffer_t x = pass->step->exchange.kept[0];
    const text_t *text = text_of(pass, row);
    float *mean = memset(row_of(pass, x, row), 0, x.width * sizeof(float));
    for (int position = 0; position < text->length; position++)
        pass->kernels->add_multiple(mean, kept_of(pass, text, position), 1.f / text->length,
                                    x.width);
}

// A task is one head of one segment.
static void attend(const void *argument, int task, int thread) {
    const pass_t *pass = argument;
    const exchange_t *step = &pass->step->exchange;
    const int head = task / pass->segment_count, s = task % pass->segment_count;
    const int kv_head = head / (step->heads / step->kv_heads);
    const text_t *text = &pass->chunk->texts[s];
    const size_t next_head = groups_of(pass, 0, 1, text) - groups_of(pass, 0, 0, text);
    const bool is_fetched =
        text->length * head_group_bytes(step->head_dim) < FETCHED_BYTES * TEXT_GROUP;
    const text_head_t stored = {groups_of(pass, step->queries_at, head, text),
                                groups_of(pass, step->keys_at, kv_head, text),
                                groups_of(pass, step->values_at, kv_head, text),
                                text->length,
                                step->head_dim,
                                step->behind,
                                step->ahead,
                                is_fetched ? next_head : 0};
    pass->kernels->encoder.attend_text(
        &stored, pass->segments[s].position, pass->segments[s].rows,
        rows_of(pass, step->out, pass->first_row[s], head * step->head_dim),
        &pass->plan->scratch[thread].panel);
}

void load_rows_of_chunk(const pass_t *pass) {
    const exchange_t *step = &pass->step->exchange;
    if (step->gather == MEAN_OF_TOKENS) return run_job(pass, average_text, pass, pass->rows);
    run_job(pass, attend, pass, step->heads * pass->segment_count);
    each_row(pass, restore_row);
}
