// A task is one head of one segment.
#include "pass.h"

static void run_head(const void *argument, int task, int thread) {
    (void)thread;
    const pass_t *pass = argument;
    const glra_t *step = &pass->step->glra;
    int s = task / step->heads, head = task % step->heads;
    int row = pass->first_row[s], channel = head * step->head_dim;
    glra_head_t work = {
        .q = row_of(pass, step->q, row) + channel,
        .k = row_of(pass, step->k, row) + channel,
        .v = row_of(pass, step->v, row) + channel,
        .decay = row_of(pass, step->decay, row) + channel,
        .gate = row_of(pass, step->gate, row) + channel,
        .out = row_of(pass, step->out, row) + channel,
        .state = pass->segments[s].state + step->state + head * step->head_floats,
        .norm = floats_at(pass, step->norm),
        .stride = step->out.stride,
        .tokens = pass->segments[s].rows,
        .head_dim = step->head_dim,
        .epsilon = step->epsilon,
    };
    pass->kernels->glra(&work);
}

void run_glra(const pass_t *pass) {
    run_job(pass, run_head, pass, pass->segment_count * pass->step->glra.heads);
}
