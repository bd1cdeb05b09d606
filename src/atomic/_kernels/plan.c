#include "plan.h"

#include "os.h"
#include "steps/pass.h"

static void run_step(pass_t *pass) {
    switch (pass->step->kind) {
    case EMBED: run_embed(pass); break;
    case NORM: run_norm(pass); break;
    case SHIFT: run_shift(pass); break;
    case MATMUL: run_matmul(pass); break;
    case TURNS: run_turns(pass); break;
    case ATTENTION: run_attention(pass); break;
    case GLRA: run_glra(pass); break;
    case NARROW: run_narrow(pass); break;
    case MAP: run_map(pass); break;
    case BONUS: run_bonus(pass); break;
    case CONVOLUTION: run_convolution(pass); break;
    case RECURRENCE: run_recurrence(pass); break;
    case ROUTE: run_route(pass); break;
    case COMBINE: run_combine(pass); break;
    }
}

void plan_run(const plan_t *plan, const segment_t *segments, int segment_count, float *logits) {
    pass_t pass = {.plan = plan,
                   .kernels = plan->kernels,
                   .segments = segments,
                   .segment_count = segment_count,
                   .logits = logits};
    for (int s = 0; s < segment_count; s++) {
        pass.first_row[s] = pass.rows;
        for (int i = 0; i < segments[s].rows; i++) pass.segment_of[pass.rows++] = s;
    }
    uint64_t mode = os_set_float_mode();
    for (int i = 0; i < plan->step_count && pass.rows; i++) {
        pass.step = &plan->steps[i];
        int64_t started = plan->nanoseconds ? os_nanoseconds() : 0;
        run_step(&pass);
        if (plan->nanoseconds) plan->nanoseconds[i] += os_nanoseconds() - started;
    }
    os_restore_float_mode(mode);
}

typedef struct {
    const kernels_t *kernels;
    weights_t source;
    uint8_t *panels;
} pack_job_t;

static void pack_strip(const void *argument, int task, int thread) {
    (void)thread;
    const pack_job_t *job = argument;
    int row = task * STRIP;
    size_t size = row_bytes(job->source.format, CEIL_DIV(job->source.cols, BLOCK));
    job->kernels->pack(&job->source, row, job->panels + row * size);
}

void plan_pack(const plan_t *plan, const matrix_t *source, size_t destination) {
    pack_job_t job = {plan->kernels, weights_of(plan, source), plan->arena + destination};
    pool_run(plan->pool, pack_strip, &job, CEIL_DIV(source->rows, STRIP));
}

typedef struct {
    const plan_t *plan;
    const uint8_t *memory;
    size_t task_bytes;
    int streams;
} probe_job_t;

static void probe(const void *argument, int task, int thread) {
    const probe_job_t *job = argument;
    const kernels_t *kernels = job->plan->kernels;
    if (job->memory)
        kernels->probe_read(job->memory + task * job->task_bytes, job->task_bytes, job->streams);
    else
        kernels->probe_dots(&job->plan->scratch[thread].panel);
}

void plan_probe(const plan_t *plan, const uint8_t *memory, size_t size, int streams, int tasks) {
    probe_job_t job = {plan, memory, size / tasks / CACHE_LINE * CACHE_LINE, streams};
    pool_run(plan->pool, probe, &job, tasks);
}
