// A task is one strip of the state, for one segment.
#include "pass.h"

enum { CONVOLUTION_CHANNELS = 256 }; // in a task

static rows_t rows_from(const pass_t *pass, buffer_t buffer, int segment, int column) {
    if (!buffer.offset) return (rows_t){0};
    return (rows_t){row_of(pass, buffer, pass->first_row[segment]) + column, buffer.stride};
}

static int strips_in_head(const recurrence_t *step) {
    return CEIL_DIV(step->v.width / step->heads, BLOCK);
}

static void recur_strip(const void *argument, int task, int thread) {
    (void)thread;
    const pass_t *pass = argument;
    const recurrence_t *step = &pass->step->recurrence;
    const int strips = strips_in_head(step), index = task % (step->heads * strips);
    const int s = task / (step->heads * strips), head = index / strips;
    const int keys = step->k.width / step->key_heads, values = step->v.width / step->heads;
    const int key_head =
        step->rule == DELTA ? head % step->key_heads : head / (step->heads / step->key_heads);
    const int key = key_head * keys, first = index % strips * BLOCK, value = head * values + first;
    const int cells = index * keys * BLOCK;
    const int decay = step->rule == BY_CELL ? cells : step->rule == RWKV7 ? key : head;
    recurrent_strip_t strip = {
        .q = rows_from(pass, step->q, s, key),
        .k = rows_from(pass, step->k, s, key),
        .v = rows_from(pass, step->v, s, value),
        .decay = rows_from(pass, step->decay, s, decay),
        .strength = rows_from(pass, step->strength, s, step->rule == BY_CELL ? value : head),
        .probe = rows_from(pass, step->probe, s, key),
        .erase = rows_from(pass, step->erase, s, key),
        .out = rows_from(pass, step->out, s, value),
        .state = pass->segments[s].state + step->state + cells,
        .tokens = pass->segments[s].rows,
        .keys = keys,
        .values = MIN(BLOCK, values - first),
    };
    pass->kernels->recur(step->rule, &strip);
}

void run_recurrence(const pass_t *pass) {
    const recurrence_t *step = &pass->step->recurrence;
    run_job(pass, recur_strip, pass, pass->segment_count * step->heads * strips_in_head(step));
}

static void convolve_strip(const void *argument, int task, int thread) {
    (void)thread;
    const pass_t *pass = argument;
    const convolution_t *step = &pass->step->convolution;
    const int strips = CEIL_DIV(step->out.width, CONVOLUTION_CHANNELS), s = task / strips;
    const int channel = task % strips * CONVOLUTION_CHANNELS;
    convolution_strip_t strip = {
        .x = rows_from(pass, step->source, s, channel),
        .out = rows_from(pass, step->out, s, channel),
        .weights = floats_at(pass, step->weights) + channel,
        .bias = step->bias ? floats_at(pass, step->bias) + channel : NULL,
        .state = pass->segments[s].state + step->state + channel,
        .pitch = ROUND_UP(step->out.width, BLOCK),
        .tokens = pass->segments[s].rows,
        .width = MIN(CONVOLUTION_CHANNELS, step->out.width - channel),
        .taps = step->taps,
        .activation = step->activation,
    };
    pass->kernels->convolve(&strip);
}

void run_convolution(const pass_t *pass) {
    const int strips = CEIL_DIV(pass->step->convolution.out.width, CONVOLUTION_CHANNELS);
    run_job(pass, convolve_strip, pass, pass->segment_count * strips);
}
