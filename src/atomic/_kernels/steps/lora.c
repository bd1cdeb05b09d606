// An adapter's share of a step. All its A x are one job, whose task is a group of one matrix's
// ranks against a few tokens. Each B is applied by the task that has a strip of the product in L1.
#include "pass.h"

enum { TASK_TOKENS = 12 };

typedef struct {
    const lora_t *lora;
    buffer_t x;
} term_t;

typedef struct {
    const pass_t *pass;
    term_t terms[2 * MAX_BRANCHES];
    int rank_groups; // of all the terms
} down_job_t;

static const uint16_t *halves_at(const pass_t *pass, size_t offset) {
    return (const uint16_t *)(pass->plan->arena + offset);
}

static void project_down(const void *argument, int task, int thread) {
    (void)thread;
    const down_job_t *job = argument;
    const pass_t *pass = job->pass;
    const int index = task / job->rank_groups, token = index * TASK_TOKENS;
    const group_t group = pass->routing ? pass->routing->groups[index]
                                        : (group_t){0, token, MIN(TASK_TOKENS, pass->rows - token)};
    const term_t *term = job->terms;
    int first = task % job->rank_groups * RANK_GROUP;
    while (first >= term->lora->rank) first -= term++->lora->rank;
    const lora_t *lora = term->lora;
    const size_t cols = ROUND_UP(term->x.width, BLOCK);
    pass->kernels->lora_down(
        halves_at(pass, lora->a) + ((size_t)group.expert * lora->rank + first) * cols, cols,
        (rows_t){row_of(pass, term->x, group.first), term->x.stride}, group.count,
        (rows_t){row_of(pass, lora->inner, group.first) + first, lora->inner.stride});
}

void run_lora_down(const pass_t *pass) {
    const matmul_t *step = &pass->step->matmul;
    down_job_t job;
    int count = 0, ranks = 0;
    for (const product_t *p = step->products; p < step->products + step->product_count; p++)
        for (int gate = 0; gate < 2; gate++) {
            const lora_t *lora = gate ? &p->gate_lora : &p->lora;
            if (lora->rank) job.terms[count++] = (term_t){lora, step->operands[p->operand].floats};
            ranks += lora->rank;
        }
    if (!ranks) return;
    job.pass = pass, job.rank_groups = ranks / RANK_GROUP;
    const int groups =
        pass->routing ? pass->routing->group_count : CEIL_DIV(pass->rows, TASK_TOKENS);
    run_job(pass, project_down, &job, job.rank_groups * groups);
}

void add_lora(const pass_t *pass, const lora_t *lora, group_t group, int row, float (*out)[STRIP]) {
    const size_t start = ((size_t)group.expert * lora->rows + row) * lora->rank;
    const rows_t inner = {row_of(pass, lora->inner, group.first), lora->inner.stride};
    pass->kernels->lora_up(halves_at(pass, lora->b) + start, lora->rank, lora->scale, inner,
                           group.count, out);
}

void add_embedding_lora(const pass_t *pass, int row, float *out) {
    const lora_t *lora = &pass->step->embed.lora;
    const int token = segment_of(pass, row)->tokens[index_of(pass, row)];
    const rows_t inner = {floats_at(pass, lora->inner.offset) + (size_t)token * lora->rank, 0};
    for (int i = 0; i < lora->rows; i += STRIP)
        pass->kernels->lora_up(halves_at(pass, lora->b) + (size_t)i * lora->rank, lora->rank,
                               lora->scale, inner, 1, (float (*)[STRIP])(out + i));
}
