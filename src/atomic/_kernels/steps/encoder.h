// A chunk of an encoder's rows, as its steps see it. See ../encoder.h.
#pragma once
#include "pass.h"

struct chunk {
    const texts_t *batch;
    const text_t *texts; // of each segment
    slots_t slots;
};

INLINE rows_t rows_of(const pass_t *pass, buffer_t buffer, int row, int column) {
    return (rows_t){row_of(pass, buffer, row) + column, buffer.stride};
}

void run_token_types(const pass_t *);
// The halves of an exchange.
void store_rows_of_chunk(const pass_t *);
void load_rows_of_chunk(const pass_t *);
// Returns false if the step is not a product of its kind.
bool run_scaled_matmul(const pass_t *);
