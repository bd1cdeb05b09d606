// A mixture of experts. Routing copies each row into a slot for each expert that it chose, sorted
// by expert. Until they are combined, the slots are the pass's rows, and a product reads only the
// weights of each group's expert.
#include <math.h>
#include <string.h>

#include "pass.h"

static void choose(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const route_t *step = &pass->step->route;
    const float *scores = row_of(pass, step->scores, row), *bias = floats_at(pass, step->bias);
    choice_t *chosen = pass->routing->choices + row * step->used;
    bool taken[MAX_EXPERTS] = {0};
    float total = 0;
    for (int i = 0; i < step->used; i++) {
        int best = -1;
        float top = 0;
        for (int expert = 0; expert < step->scores.width; expert++) {
            float rank = scores[expert] + (bias ? bias[expert] : 0);
            if (!taken[expert] && (best < 0 || rank > top)) best = expert, top = rank;
        }
        taken[chosen[i].expert = best] = true;
        float weight = step->softmax ? expf(scores[best] - scores[chosen[0].expert]) : scores[best];
        total += chosen[i].weight = weight;
    }
    for (int i = 0; i < step->used; i++) chosen[i].weight *= step->scale / MAX(total, 1e-20f);
}

static void scatter(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const route_t *step = &pass->step->route;
    for (int i = 0; i < step->used; i++)
        memcpy(row_of(pass, step->slots, pass->routing->choices[row * step->used + i].slot),
               row_of(pass, step->source, row), step->source.width * sizeof(float));
}

void run_route(pass_t *pass) {
    const route_t *step = &pass->step->route;
    routing_t *routing = pass->routing = (routing_t *)floats_at(pass, step->routing);
    each_row(pass, choose);

    const int slots = pass->rows * step->used;
    int next[MAX_EXPERTS] = {0};
    for (int i = 0; i < slots; i++) next[routing->choices[i].expert]++;
    routing->used = step->used;
    routing->group_count = 0;
    for (int expert = 0, first = 0; expert < step->scores.width; expert++) {
        const int count = next[expert];
        for (int done = 0; done < count; done += GROUP_TOKENS)
            routing->groups[routing->group_count++] =
                (group_t){expert, first + done, MIN(GROUP_TOKENS, count - done)};
        next[expert] = first;
        first += count;
    }
    for (int i = 0; i < slots; i++) routing->choices[i].slot = next[routing->choices[i].expert]++;
    each_row(pass, scatter);
    pass->rows = slots;
}

static void gather(const pass_t *pass, int row, scratch_t *scratch) {
    (void)scratch;
    const combine_t *step = &pass->step->combine;
    const choice_t *chosen = pass->routing->choices + row * pass->routing->used;
    for (int i = 0; i < pass->routing->used; i++)
        pass->kernels->add_multiple(row_of(pass, step->out, row),
                                    row_of(pass, step->slots, chosen[i].slot), chosen[i].weight,
                                    step->out.width);
}

void run_combine(pass_t *pass) {
    pass->rows /= pass->routing->used;
    each_row(pass, gather);
    pass->routing = NULL;
}
