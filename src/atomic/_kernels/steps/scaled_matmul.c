// An encoder's products with Q8_0 weights. A task is one strip against all the rows of a chunk.
#include "encoder.h"

enum { BLOCKS_PER_TASK = 4 };

static bool is_scaled(const step_t *step) {
    if (step->kind != MATMUL) return false;
    const matmul_t *matmul = &step->matmul;
    bool fits = matmul->operand_count == 1 && !matmul->operands[0].norm;
    for (const product_t *p = matmul->products; p < matmul->products + matmul->product_count; p++)
        fits &= p->weights.format == Q8_0 && (!p->gate.rows || p->gate.format == Q8_0);
    return fits;
}

// Whether this is the inside of a feed-forward layer, which only the next step reads. Its strips
// are then quantized as they come, and never written as floats.
static bool feeds_next(const plan_t *plan, const step_t *step) {
    if (step + 1 == plan->steps + plan->step_count || !is_scaled(step) || !is_scaled(step + 1))
        return false;
    const product_t *product = step->matmul.products;
    const operand_t *next = step[1].matmul.operands;
    return step->matmul.product_count == 1 && product->activation &&
           product->out.offset == next->source.offset &&
           step->matmul.operands[0].quantized != next->quantized;
}

static scaled_t *column_of(const pass_t *pass, const step_t *step, int block) {
    return (scaled_t *)room_of(pass, step->matmul.operands) + block * GROUP_TOKENS;
}

static void quantize_columns(const void *argument, int task, int thread) {
    (void)thread;
    const pass_t *pass = argument;
    const buffer_t source = pass->step->matmul.operands[0].source;
    const int end = MIN((task + 1) * BLOCKS_PER_TASK, source.width / BLOCK);
    for (int block = task * BLOCKS_PER_TASK; block < end; block++)
        pass->kernels->encoder.quantize_column(rows_of(pass, source, 0, block * BLOCK),
                                               &pass->chunk->slots,
                                               column_of(pass, pass->step, block));
}

static void multiply(const pass_t *pass, const matrix_t *matrix, int row, float (*out)[STRIP],
                     scratch_t *scratch) {
    const weights_t weights = weights_of(pass->plan, matrix);
    pass->kernels->encoder.multiply_scaled(&weights, row, column_of(pass, pass->step, 0),
                                           pass->chunk->slots.first[pass->rows], out,
                                           &scratch->panel);
}

static void multiply_strip(const void *argument, int strip, int thread) {
    const pass_t *pass = argument;
    scratch_t *scratch = &pass->plan->scratch[thread];
    const product_t *product = pass->step->matmul.products;
    while (strip >= strips_of(&product->weights)) strip -= strips_of(&product++->weights);
    const int row = strip * STRIP;
    if (product->gate.rows) multiply(pass, &product->gate, row, scratch->gate, scratch);
    multiply(pass, &product->weights, row, scratch->strip, scratch);

    const bool is_fused = feeds_next(pass->plan, pass->step);
    const epilogue_t epilogue = {
        .strip = scratch->strip,
        .gate = product->gate.rows ? scratch->gate : NULL,
        .bias = product->bias ? floats_at(pass, product->bias) + row : NULL,
        .gate_bias = product->gate_bias ? floats_at(pass, product->gate_bias) + row : NULL,
        .out = is_fused ? (rows_t){scratch->strip[0], STRIP} : rows_of(pass, product->out, 0, row),
        .activation = product->activation,
        .scale = product->scale,
        .add = product->result == ADD};
    pass->kernels->encoder.finish_strip(&epilogue, &pass->chunk->slots);
    if (is_fused)
        pass->kernels->encoder.quantize_column(epilogue.out, &pass->chunk->slots,
                                               column_of(pass, pass->step + 1, strip));
}

bool run_scaled_matmul(const pass_t *pass) {
    _Static_assert(STRIP == BLOCK && sizeof(scaled_t) <= sizeof(quantized_t), "strips fit");
    const matmul_t *step = &pass->step->matmul;
    if (!is_scaled(pass->step)) return false;
    if (!feeds_next(pass->plan, pass->step - 1))
        run_job(pass, quantize_columns, pass,
                CEIL_DIV(step->operands[0].source.width, BLOCK * BLOCKS_PER_TASK));
    int strips = 0;
    for (int i = 0; i < step->product_count; i++) strips += strips_of(&step->products[i].weights);
    run_job(pass, multiply_strip, pass, strips);
    return true;
}
