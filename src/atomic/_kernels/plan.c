#include "plan.h"

#include "os.h"
#include "steps/encoder.h"

typedef struct {
    task_fn *run;
    const void *job;
    scratch_t *scratch;
} timed_job_t;

static void time_task(const void *argument, int task, int thread) {
    const timed_job_t *timed = argument;
    scratch_t *own = &timed->scratch[thread];
    const int64_t started = os_nanoseconds();
    timed->run(timed->job, task, thread);
    const int64_t spent = os_nanoseconds() - started;
    own->busy += spent;
    own->longest_task = MAX(own->longest_task, spent);
}

void run_job(const pass_t *pass, task_fn *run, const void *job, int tasks) {
    const plan_t *plan = pass->plan;
    if (!plan->profile || tasks <= 1) return pool_run(plan->pool, run, job, tasks);
    int64_t started = os_nanoseconds(), busy = 0, longest = 0;
    pool_run(plan->pool, time_task, &(timed_job_t){run, job, plan->scratch}, tasks);
    for (scratch_t *own = plan->scratch; own < plan->scratch + plan->threads; own++) {
        busy += own->busy;
        longest = MAX(longest, own->longest_task);
        own->busy = own->longest_task = 0;
    }
    profile_t *profile = &plan->profile[pass->step - plan->steps];
    profile->in_jobs += os_nanoseconds() - started;
    profile->busy += busy;
    profile->simulated += MAX(longest, busy * CEIL_DIV(tasks, plan->cores) / tasks);
}

void run_step(pass_t *pass) {
    switch (pass->step->kind) {
    case EXCHANGE: load_rows_of_chunk(pass); break;
    case TOKEN_TYPES: run_token_types(pass); break;
    case EMBED: run_embed(pass); break;
    case NORM: run_norm(pass); break;
    case GIVEN: run_given(pass); break;
    case REVEAL: run_reveal(pass); break;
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
        int64_t started = plan->profile ? os_nanoseconds() : 0;
        run_step(&pass);
        if (plan->profile) plan->profile[i].total += os_nanoseconds() - started;
    }
    os_restore_float_mode(mode);
}

typedef struct {
    const plan_t *plan;
    const matrix_t *matrices;
} pack_job_t;

static void pack_strip(const void *argument, int strip, int thread) {
    (void)thread;
    const pack_job_t *job = argument;
    const matrix_t *m = job->matrices;
    while (strip >= strips_of(m)) strip -= strips_of(m++);
    weights_t source = weights_of(job->plan, m);
    source.data = (const uint8_t *)m->address, source.packed = false;
    const size_t size = STRIP * row_bytes(packed_as(m->format), CEIL_DIV(m->cols, BLOCK));
    job->plan->kernels->pack(&source, strip * STRIP, job->plan->arena + m->panels + strip * size);
}

void plan_pack(const plan_t *plan, const matrix_t *matrices, int count) {
    int strips = 0;
    for (int i = 0; i < count; i++) strips += strips_of(&matrices[i]);
    pool_run(plan->pool, pack_strip, &(pack_job_t){plan, matrices}, strips);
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
