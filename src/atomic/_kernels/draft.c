#include "draft.h"

#include <math.h>
#include <string.h>

int find_mentions(const int32_t *text, int length, int16_t *slots, mention_t out[COPY_WINDOW]) {
    static const float LIKENESS[COPY_LONGEST] = {0, 1, 0.7f, 0.5f, 0.3f};
    float recency = 1, weight = 1, followers = 0.3f;
    int count = 0;
    for (int at = length - 1; at >= MAX(0, length - COPY_WINDOW); at--) {
        int matched = 0;
        float likeness = 0;
        for (int back = 0; back < MIN(COPY_LONGEST, at); back++) {
            const bool same = text[at - 1 - back] == text[length - 1 - back];
            matched += same && matched == back;
            likeness += same * LIKENESS[back];
        }
        int16_t *slot = &slots[text[at]];
        if (!*slot) out[count] = (mention_t){.token = text[at]}, *slot = ++count;
        mention_t *mention = &out[*slot - 1];
        const int once = 1 + matched * COPY_REPEATS;
        if (mention->copy_class < once + COPY_REPEATS - 1)
            mention->copy_class = MAX(once, mention->copy_class + 1);
        mention->cues[0] += recency;
        mention->cues[1] += 1;
        mention->cues[2] += likeness * likeness;
        if (matched) mention->cues[3] += weight, followers += weight;
        recency = recency > 1e-6f ? recency * 0.92f : 0;
        weight *= 0.99f;
    }
    for (mention_t *mention = out; mention < out + count; mention++) {
        float *cues = mention->cues;
        cues[0] = 1.5f * logf(1 + cues[0]);
        cues[1] = 0.5f * logf(1 + cues[1]);
        cues[2] = 0.7f * logf(1 + cues[2]);
        cues[3] *= 2 / followers;
        slots[mention->token] = 0;
    }
    return count;
}

void find_candidates(const kernels_t *kernels, const float *logits, int n,
                     int32_t tokens[CANDIDATES], float values[CANDIDATES]) {
    const float top = kernels->largest(logits, n);
    uint64_t keys[CANDIDATES];
    memset(tokens, 0, CANDIDATES * sizeof *tokens);
    rank_tokens(kernels, logits, n, MIN(n, CANDIDATES), top + LOWEST_CANDIDATE, keys, tokens);
    for (int i = 0; i < CANDIDATES; i++)
        values[i] = i < n ? fmaxf(logits[tokens[i]] - top, LOWEST_CANDIDATE) : LOWEST_CANDIDATE;
}

void note_candidates(const int32_t tokens[CANDIDATES], const float values[CANDIDATES], int n,
                     float *now, float *lately) {
    memset(now, 0, n * sizeof *now);
    for (int i = 0; i < n; i++) lately[i] = lately[i] * 0.97f + 1e-9f; // subnormals would be slow
    for (int i = 0; i < CANDIDATES; i++) {
        const float height = sqrtf(values[i] - values[CANDIDATES - 1]) / 2;
        now[tokens[i]] += height;
        lately[tokens[i]] += 0.36f * height;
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

static float from_model(const draft_context_t *context, const float *gains, int token) {
    return gains[0] * context->now[token] + gains[1] * sqrtf(context->lately[token]);
}

int draft_token(const kernels_t *kernels, const draft_head_t *head, const draft_context_t *context,
                float *out, float *chance) {
    float *logits = out + head->width, unlisted[COPY_WINDOW];
    const float *gains = logits + head->listed;
    const float *cue_gains = gains + COPY_CLASSES + context->is_later * CUES;
    for (int i = 0; i < head->listed; i++)
        logits[i] += from_model(context, cue_gains, head->shortlist[i]);
    mention_t mentions[COPY_WINDOW];
    const int mentioned = find_mentions(context->text, context->length, head->slots, mentions);
    int32_t others[COPY_WINDOW];
    int count = 0;
    for (const mention_t *mention = mentions; mention < mentions + mentioned; mention++) {
        const int id = mention->token;
        float logit = gains[mention->copy_class];
        for (int i = 0; i < TEXT_CUES; i++) logit += cue_gains[MODEL_CUES + i] * mention->cues[i];
        if (head->places[id] >= 0) {
            logits[head->places[id]] += logit;
            continue;
        }
        const uint8_t *row = head->rows + id * row_bytes(Q8_0, head->width / BLOCK);
        logit += row_times(row, out, head->width) + head->bias + from_model(context, cue_gains, id);
        others[count] = id, unlisted[count++] = logit;
    }
    const noise_t noise = context->noise;
    const float rivals[] = {kernels->largest(unlisted, count),
                            kernels->largest(logits, head->listed)};
    const guess_t listed = guess(kernels, logits, head->shortlist, head->listed, rivals[0], noise);
    const guess_t other = guess(kernels, unlisted, others, count, rivals[1], noise);
    const float top = fmaxf(listed.logit, other.logit);
    *chance = 1 / (expf(listed.total - top) + expf(other.total - top) + expf(gains[0] - top));
    return !isfinite(*chance) ? -1 : listed.logit == top ? listed.token : other.token;
}
