// Cuts a batch of texts into chunks, and takes them through the stages. See encoder.h.
#include "steps/encoder.h"

#include <string.h>

#include "os.h"

enum {
    LEAST_CHUNK = 48, // rows; with fewer for each thread, the threads share every step instead
    SHORT_TEXT = 8,   // tokens
};

typedef struct {
    const plan_t *plan;
    const texts_t *batch;
    int first, end;  // steps, up to the exchange that ends it or the end of the plan
    gather_t gather; // which rows it has
    int sharers;     // threads that take chunks
    int64_t deadline;
    _Atomic uint64_t next;
} stage_t;

// Trained encoders put activations 100 times the usual size on the tokens that open and close a
// text, which 8 bits serve badly, and a short text has few rows to average the rounding over.
static int slots_for(const text_t *text, int position) {
    return 1 + (position == 0 || position == text->length - 1 || text->length <= SHORT_TEXT);
}

static int rows_left(const stage_t *stage, uint64_t next) {
    const texts_t *batch = stage->batch;
    if (stage->gather) return batch->count - (int)(next >> 32);
    return batch->texts[batch->count].start - batch->texts[next >> 32].start - (int)(uint32_t)next;
}

// Takes whole groups of tokens from `next` on, and returns what follows them.
// Chunks shrink towards the end of a stage, so that the threads finish together.
static uint64_t cut_chunk(const stage_t *stage, uint64_t next, pass_t *pass, segment_t *segments,
                          struct chunk *chunk) {
    const texts_t *batch = stage->batch;
    const int share = MAX(LEAST_CHUNK, rows_left(stage, next) / stage->sharers);
    int index = next >> 32, position = (uint32_t)next;
    uint8_t *first_slot = chunk->slots.first;
    chunk->texts = batch->texts + index;
    pass->rows = pass->segment_count = first_slot[0] = 0;
    while (index < batch->count && pass->rows < share) {
        const text_t *text = &batch->texts[index];
        const int from = stage->gather == LAST_TOKEN ? text->length - 1 : position;
        const int rows = stage->gather ? 1 : MIN(TEXT_GROUP, text->length - from);
        int slots = first_slot[pass->rows];
        for (int i = 0; i < rows; i++) slots += slots_for(text, from + i);
        if (slots > GROUP_TOKENS) break;

        if (!position || !pass->rows) {
            pass->first_row[pass->segment_count] = pass->rows;
            segments[pass->segment_count++] =
                (segment_t){.tokens = batch->tokens + text->start + from, .position = from};
        }
        segments[pass->segment_count - 1].rows += rows;
        for (int i = 0; i < rows; i++, pass->rows++) {
            pass->segment_of[pass->rows] = pass->segment_count - 1;
            first_slot[pass->rows + 1] = first_slot[pass->rows] + slots_for(text, from + i);
        }
        position += rows;
        if (stage->gather || position == text->length) index++, position = 0;
    }
    chunk->slots.rows = pass->rows;
    return (uint64_t)index << 32 | position;
}

static void run_chunk(const stage_t *stage, pass_t *pass) {
    const texts_t *batch = stage->batch;
    const step_t *steps = stage->plan->steps;
    for (pass->step = steps + stage->first; pass->step < steps + stage->end; pass->step++)
        if (!run_scaled_matmul(pass)) run_step(pass);
    if (stage->end < stage->plan->step_count) return store_rows_of_chunk(pass);
    const size_t width = batch->result.width, first = pass->chunk->texts - batch->texts;
    for (int row = 0; row < pass->rows; row++)
        memcpy(batch->out + (first + row) * width, row_of(pass, batch->result, row),
               width * sizeof(float));
}

static void take_chunks(stage_t *stage, const plan_t *plan, int place) {
    segment_t segments[GROUP_TOKENS];
    struct chunk chunk = {.batch = stage->batch};
    pass_t pass = {.plan = plan,
                   .kernels = plan->kernels,
                   .segments = segments,
                   .chunk = &chunk,
                   .base_row = place * CHUNK_PITCH};
    do {
        uint64_t next = atomic_load(&stage->next), after;
        do after = cut_chunk(stage, next, &pass, segments, &chunk);
        while (!atomic_compare_exchange_weak(&stage->next, &next, after));
        if (!pass.rows) return;
        run_chunk(stage, &pass);
    } while (os_nanoseconds() < stage->deadline);
}

static void take_chunks_alone(const void *argument, int task, int thread) {
    stage_t *stage = (stage_t *)argument;
    plan_t own = *stage->plan;
    own.pool = NULL;
    own.scratch += thread;
    own.threads = own.cores = 1;
    take_chunks(stage, &own, task);
}

bool plan_encode(const plan_t *shared, texts_t *batch, int64_t nanoseconds) {
    plan_t plan = *shared;
    plan.profile = NULL;
    stage_t stage = {.plan = &plan, .batch = batch, .deadline = os_nanoseconds() + nanoseconds};
    const uint64_t mode = os_set_float_mode();
    do {
        const step_t *first = &plan.steps[stage.first = batch->step];
        stage.gather = first->kind == EXCHANGE ? first->exchange.gather : EVERY_TOKEN;
        stage.end = stage.first + 1;
        while (stage.end < plan.step_count && plan.steps[stage.end].kind != EXCHANGE) stage.end++;
        atomic_store(&stage.next, batch->next);

        const int sharers = MIN(plan.threads, batch->chunks);
        stage.sharers = rows_left(&stage, batch->next) >= LEAST_CHUNK * sharers ? sharers : 1;
        if (stage.sharers > 1)
            pool_run(plan.pool, take_chunks_alone, &stage, sharers);
        else
            take_chunks(&stage, &plan, 0);

        batch->next = atomic_load(&stage.next);
        if (!rows_left(&stage, batch->next)) batch->step = stage.end, batch->next = 0;
    } while (batch->step < plan.step_count && os_nanoseconds() < stage.deadline);
    os_restore_float_mode(mode);
    return batch->step == plan.step_count;
}
