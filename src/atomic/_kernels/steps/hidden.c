// The steps that trade hidden states with the caller, for draft heads.
#include <string.h>

#include "pass.h"

void run_given(const pass_t *pass) {
    const buffer_t out = pass->step->given.out;
    for (int row = 0; row < pass->rows; row++)
        memcpy(row_of(pass, out, row),
               segment_of(pass, row)->given + (size_t)index_of(pass, row) * out.width,
               out.width * sizeof(float));
}

void run_reveal(const pass_t *pass) {
    const reveal_t *step = &pass->step->reveal;
    for (int s = 0; s < pass->segment_count; s++) {
        const segment_t *segment = &pass->segments[s];
        const int first = pass->first_row[s] + segment->rows - segment->revealed;
        for (int i = 0; i < segment->revealed; i++)
            memcpy(segment->hidden + (size_t)i * step->pitch + step->column,
                   row_of(pass, step->source, first + i), step->source.width * sizeof(float));
    }
}
