#include "draft.h"

#include <math.h>
#include <string.h>

void copy_classes(const int32_t *text, int length, uint8_t *classes) {
    for (int at = MAX(0, length - COPY_WINDOW); at < length; at++) {
        int matched = 0;
        while (matched < MIN(COPY_LONGEST, at) &&
               text[at - 1 - matched] == text[length - 1 - matched])
            matched++;
        uint8_t *class = &classes[text[at]];
        const int once = 1 + matched * COPY_REPEATS;
        if (*class < once + COPY_REPEATS - 1) *class = MAX(once, *class + 1);
    }
}

static float row_times(const uint8_t *row, const float *x, int width) {
    float lanes[BLOCK] = {0}, sum = 0;
    for (int i = 0; i < width; i += BLOCK, row += 2 + BLOCK) {
        const uint32_t bits = (uint32_t)(row[0] | (row[1] & 0x7f) << 8) << 13; // a positive F16
        float scale;
        memcpy(&scale, &bits, sizeof scale);
        scale *= 0x1p112f;
        for (int j = 0; j < BLOCK; j++) lanes[j] += scale * (int8_t)row[2 + j] * x[i + j];
    }
    for (int j = 0; j < BLOCK; j++) sum += lanes[j];
    return sum;
}

int draft_token(const kernels_t *kernels, const draft_head_t *head, const int32_t *text, int length,
                float *out, uint8_t *classes, float *chance) {
    float *logits = out + head->width, unlisted[COPY_WINDOW];
    const float *gains = logits + head->listed;
    float top = -INFINITY;
    int token = -1, count = 0;
    copy_classes(text, length, classes);
    for (int at = MAX(0, length - COPY_WINDOW); at < length; at++) {
        const int id = text[at], class = classes[id];
        if (!class) continue;
        classes[id] = 0;
        if (head->places[id] >= 0) {
            logits[head->places[id]] += gains[class];
            continue;
        }
        const uint8_t *row = head->rows + id * row_bytes(Q8_0, head->width / BLOCK);
        const float logit = row_times(row, out, head->width) + head->bias + gains[class];
        unlisted[count++] = logit;
        if (logit > top) top = logit, token = id;
    }
    const float best = kernels->largest(logits, head->listed);
    if (!isfinite(best)) return -1;
    if (best >= top)
        top = best, token = head->shortlist[kernels->find_at_least(logits, 0, head->listed, best)];
    float total = kernels->exp_sum(logits, head->listed, top, 1, logits) + expf(gains[0] - top);
    for (int i = 0; i < count; i++) total += expf(unlisted[i] - top);
    *chance = 1 / total;
    return isfinite(*chance) ? token : -1;
}
