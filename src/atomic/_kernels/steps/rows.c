// The steps that go row by row.
#include <math.h>
#include <string.h>

#include "pass.h"

enum { ROWS_PER_TASK = 4 };

typedef struct {
    const pass_t *pass;
    row_fn *visit;
} rows_job_t;

static void visit_rows(const void *argument, int task, int thread) {
    const rows_job_t *job = argument;
    int end = MIN((task + 1) * ROWS_PER_TASK, job->pass->rows);
    for (int row = task * ROWS_PER_TASK; row < end; row++)
        job->visit(job->pass, row, &job->pass->plan->scratch[thread]);
}

void each_row(const pass_t *pass, row_fn *visit) {
    rows_job_t job = {pass, visit};
    run_job(pass, visit_rows, &job, CEIL_DIV(pass->rows, ROWS_PER_TASK));
}

static void embed_row(const pass_t *pass, int row, scratch_t *scratch) {
    const embed_t *step = &pass->step->embed;
    weights_t table = weights_of(pass->plan, &step->table);
    int token = segment_of(pass, row)->tokens[index_of(pass, row)];
    if (step->by_position) token = MIN(position_of(pass, row), table.rows - 1);
    float *out = row_of(pass, step->out, row);
    if (!table.packed) { // or a whole panel of the file's rows would be read for this one
        const size_t unit_columns = BLOCK * unit_of(table.format).blocks;
        table.data += token * (table.cols * unit_bytes(table.format) / unit_columns);
        table.rows = 1, token = 0;
    }
    if (table.packed || !pass->kernels->encoder.read_row(table.data, table.format, table.cols, out))
        pass->kernels->decode_row(&table, token, out, &scratch->panel);
    if (step->lora.rank) add_embedding_lora(pass, row, out);
    for (int i = step->out.width; i % BLOCK; i++) out[i] = 0; // Q4_1 does not keep padding at zero
}

void run_embed(const pass_t *pass) { each_row(pass, embed_row); }

static void norm_row(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const norm_t *step = &pass->step->norm;
    const int n = step->source.width / step->groups;
    for (int i = 0; i < step->source.width; i += n)
        pass->kernels->group_norm(row_of(pass, step->source, row) + i,
                                  floats_at(pass, step->weight) + i,
                                  step->bias ? floats_at(pass, step->bias) + i : NULL, n,
                                  step->epsilon, step->centered, row_of(pass, step->out, row) + i);
}

void run_norm(const pass_t *pass) { each_row(pass, norm_row); }

static const float *part_of(const pass_t *pass, buffer_t buffer, int row, int column) {
    return buffer.offset ? row_of(pass, buffer, row) + column : NULL;
}

static void map_row(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const map_t *step = &pass->step->map;
    const int n = step->out.width / step->groups;
    for (int group = 0, i = 0; group < step->groups; group++, i += n) {
        map_row_t part = {
            .x = part_of(pass, step->x, row, group * step->pitch),
            .scale = part_of(pass, step->scale, row, i),
            .bias = part_of(pass, step->bias, row, i),
            .times = part_of(pass, step->times, row, i),
            .plus = part_of(pass, step->plus, row, i),
            .out = row_of(pass, step->out, row) + i,
            .activation = step->activation,
        };
        pass->kernels->map(&part, n);
    }
}

void run_map(const pass_t *pass) { each_row(pass, map_row); }

static void bonus_row(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const bonus_t *step = &pass->step->bonus;
    const int n = step->a.width / step->groups, width = step->out.width / step->groups;
    for (int group = 0; group < step->groups; group++) {
        float factor = pass->kernels->dot(part_of(pass, step->a, row, group * n),
                                          part_of(pass, step->b, row, group * n), n);
        pass->kernels->add_multiple(row_of(pass, step->out, row) + group * width,
                                    part_of(pass, step->v, row, group * width), factor, width);
    }
}

void run_bonus(const pass_t *pass) { each_row(pass, bonus_row); }

static void shift_row(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const shift_t *step = &pass->step->shift;
    const float *before = index_of(pass, row) ? row_of(pass, step->source, row - 1)
                                              : segment_of(pass, row)->state + step->previous;
    for (int i = 0; i < step->count; i++)
        pass->kernels->shift(row_of(pass, step->source, row), before, floats_at(pass, step->mix[i]),
                             step->source.width, row_of(pass, step->out[i], row));
}

void run_shift(const pass_t *pass) {
    const shift_t *step = &pass->step->shift;
    each_row(pass, shift_row);
    for (int s = 0; s < pass->segment_count; s++) {
        const segment_t *segment = &pass->segments[s];
        memcpy(segment->state + step->previous,
               row_of(pass, step->source, pass->first_row[s] + segment->rows - 1),
               step->source.width * sizeof(float));
    }
}

static void turns_row(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const turns_t *step = &pass->step->turns;
    const float *frequencies = floats_at(pass, step->frequencies);
    float *out = row_of(pass, step->out, row);
    for (int pair = 0; pair < step->out.width / 2; pair++) {
        double angle = (double)MIN(position_of(pass, row), step->last) * frequencies[pair];
        out[2 * pair] = (float)cos(angle) * step->magnitude;
        out[2 * pair + 1] = (float)sin(angle) * step->magnitude;
    }
}

void run_turns(const pass_t *pass) { each_row(pass, turns_row); }

void run_narrow(pass_t *pass) {
    const narrow_t *step = &pass->step->narrow;
    int kept = 0;
    for (int s = 0; s < pass->segment_count; s++) {
        const segment_t *segment = &pass->segments[s];
        const int left = step->last ? segment->wanted : MAX(segment->wanted, segment->revealed);
        int from = pass->first_row[s] + segment->rows - left;
        for (int i = 0; i < step->count && from != kept; i++) {
            buffer_t buffer = step->buffers[i];
            memmove(row_of(pass, buffer, kept), row_of(pass, buffer, from),
                    (size_t)left * buffer.stride * sizeof(float));
        }
        segment_t rest = *segment;
        rest.tokens += rest.rows - left;
        rest.position += rest.rows - left;
        rest.rows = left;
        pass->narrowed[s] = rest;
        pass->first_row[s] = kept;
        for (int i = 0; i < rest.rows; i++) pass->segment_of[kept++] = s;
    }
    pass->segments = pass->narrowed;
    pass->rows = kept;
}
