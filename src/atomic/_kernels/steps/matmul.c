// A task is one strip of one product against one group of tokens. Tasks go group by group, so a
// thread's share reads the weights in order and keeps the same tokens in its cache.
#include "pass.h"

enum {
    TOKEN_MULTIPLE = 12, // whole tiles on every instruction set
    PIECE = 2048,        // columns, about, in a task that prepares operands
    TASKS_PER_THREAD = 4 // at least, so that threads finish together
};

typedef struct {
    const pass_t *pass;
    int strips, group_tokens;
    int pieces, task_rows; // of a row, and in a task, as the operands are prepared
} matmul_job_t;

// An operand's room holds its superblocks, [superblocks][rows], and then its blocks,
// [rows][blocks].
static super_t *supers_of(const pass_t *pass, const operand_t *operand, int row) {
    return (super_t *)room_of(pass, operand) + row;
}

static quantized_t *blocks_of(const pass_t *pass, const operand_t *operand, int row) {
    const int blocks = CEIL_DIV(operand->source.width, BLOCK);
    return (quantized_t *)supers_of(pass, operand, blocks / SUPER_BLOCKS * pass->rows) +
           (size_t)row * blocks;
}

static bool reads_codes(const matrix_t *matrix, bool supers) {
    return matrix->rows && !is_float(matrix->format) && reads_supers(matrix->format) == supers;
}

static bool is_read_as(const matmul_t *step, int operand, bool supers) {
    for (const product_t *p = step->products; p < step->products + step->product_count; p++)
        if (p->operand == operand &&
            (reads_codes(&p->weights, supers) || reads_codes(&p->gate, supers)))
            return true;
    return false;
}

static void prepare_piece(const matmul_job_t *job, int index, int row, int piece) {
    const pass_t *pass = job->pass;
    const matmul_t *step = &pass->step->matmul;
    const operand_t *operand = &step->operands[index];
    const int supers = CEIL_DIV(operand->source.width, SUPER), first = supers * piece / job->pieces;
    const int width =
        MIN(supers * (piece + 1) / job->pieces * SUPER, operand->source.width) - first * SUPER;
    const float *x = row_of(pass, operand->source, row) + first * SUPER,
                *norm = floats_at(pass, operand->norm);
    if (is_read_as(step, index, true))
        pass->kernels->quantize_supers(
            x, norm, width, operand->epsilon, supers_of(pass, operand, first * pass->rows + row),
            pass->rows, (row + 1 < pass->rows) * operand->source.stride * sizeof *x);
    if (is_read_as(step, index, false))
        pass->kernels->quantize(x, norm, width, operand->epsilon,
                                blocks_of(pass, operand, row) + first * SUPER_BLOCKS);
    if (operand->floats.offset && norm)
        pass->kernels->rmsnorm(x, norm, width, operand->epsilon,
                               row_of(pass, operand->floats, row));
}

// Tasks go piece by piece, so a thread mostly reads columns that it wrote in the last product.
static void prepare_operands(const void *argument, int task, int thread) {
    (void)thread;
    const matmul_job_t *job = argument;
    const int rows = job->pass->rows, per_piece = CEIL_DIV(rows, job->task_rows);
    const int first = task % per_piece * job->task_rows;
    for (int row = first; row < MIN(first + job->task_rows, rows); row++)
        for (int i = 0; i < job->pass->step->matmul.operand_count; i++)
            prepare_piece(job, i, row, task / per_piece);
}

static void affine(const pass_t *pass, const matrix_t *matrix, int expert, size_t bias, int row,
                   const tokens_t *x, float (*out)[STRIP], scratch_t *scratch) {
    weights_t weights = weights_of(pass->plan, matrix);
    weights.data += expert * matrix->expert_bytes;
    pass->kernels->multiply(&weights, row, x, out, &scratch->panel);
    if (matrix->scales)
        pass->kernels->activate(out, NULL, x->tokens, IDENTITY,
                                floats_at(pass, matrix->scales)[expert]);
    const size_t first = (size_t)expert * matrix->rows + row;
    if (bias) pass->kernels->add_bias(out, x->tokens, floats_at(pass, bias) + first);
}

static void multiply_strip(const void *argument, int task, int thread) {
    const matmul_job_t *job = argument;
    const pass_t *pass = job->pass;
    scratch_t *scratch = &pass->plan->scratch[thread];
    const product_t *product = pass->step->matmul.products;
    int strip = task % job->strips, token = task / job->strips * job->group_tokens;
    group_t group = {0, token, MIN(job->group_tokens, pass->rows - token)};
    if (pass->routing) group = pass->routing->groups[task / job->strips], token = group.first;
    while (strip >= strips_of(&product->weights)) strip -= strips_of(&product++->weights);
    const int row = strip * STRIP, rows = product->weights.rows;

    const operand_t *operand = &pass->step->matmul.operands[product->operand];
    tokens_t x = {row_of(pass, operand->floats, token),
                  blocks_of(pass, operand, token),
                  supers_of(pass, operand, token),
                  operand->floats.stride,
                  pass->rows,
                  group.count};
    if (product->gate.rows)
        affine(pass, &product->gate, group.expert, product->gate_bias, row, &x, scratch->gate,
               scratch);
    affine(pass, &product->weights, group.expert, product->bias, row, &x, scratch->strip, scratch);
    if (product->gate_lora.rank) add_lora(pass, &product->gate_lora, group, row, scratch->gate);
    if (product->lora.rank) add_lora(pass, &product->lora, group, row, scratch->strip);
    if (product->gate.rows || product->activation || product->scale != 1)
        pass->kernels->activate(scratch->strip, product->gate.rows ? scratch->gate : NULL, x.tokens,
                                product->activation, product->scale);

    bool logits = product->result == LOGITS;
    float *out = logits ? pass->logits + (size_t)token * rows : row_of(pass, product->out, token);
    pass->kernels->write_strip(scratch->strip, x.tokens, MIN(STRIP, rows - row),
                               product->result == ADD, out + row,
                               logits ? rows : product->out.stride);
}

void run_matmul(const pass_t *pass) {
    const matmul_t *step = &pass->step->matmul;
    matmul_job_t job = {.pass = pass};
    int widest = 1;
    for (int i = 0; i < step->product_count; i++) {
        job.strips += strips_of(&step->products[i].weights);
        widest = MAX(widest, step->products[i].weights.cols);
    }
    const bool is_divisible =
        step->operand_count == 1 && step->operands[0].quantized && !step->operands[0].norm;
    job.pieces = is_divisible ? MAX(1, widest / PIECE) : 1;
    job.task_rows = CEIL_DIV(PIECE, widest);
    run_job(pass, prepare_operands, &job, job.pieces * CEIL_DIV(pass->rows, job.task_rows));
    run_lora_down(pass);

    int groups =
        MAX(CEIL_DIV(pass->rows, GROUP_TOKENS), TASKS_PER_THREAD * pass->plan->cores / job.strips);
    job.group_tokens = ROUND_UP(CEIL_DIV(pass->rows, groups), TOKEN_MULTIPLE);
    groups = pass->routing ? pass->routing->group_count : CEIL_DIV(pass->rows, job.group_tokens);
    run_job(pass, multiply_strip, &job, job.strips * groups);
}
