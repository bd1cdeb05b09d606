// The layers that work a row at a time, and the choice among all the kinds.
#pragma once

static void train_lookup(const shard_t *s, layer_t l, bool backward) {
    float *table = backward ? l.weight.gradient : l.weight.value;
    float *rows = backward ? l.kept.gradient : l.kept.value;
    for (size_t t = 0; t < (size_t)s->rows; t++) {
        float *entry = table + (size_t)s->ids[t] * l.width, *row = rows + t * l.width;
        for (int i = 0; i < l.width; i += LANES) {
            if (backward)
                vf_add_to(entry + i, vf_load(row + i));
            else
                vf_store(row + i, vf_load(entry + i));
        }
    }
    if (!backward) memset(l.kept.gradient, 0, (size_t)s->rows * l.width * sizeof(float));
}

static void train_gate(const shard_t *s, layer_t l, bool backward) {
    const bool half = s->half;
    for (size_t row = 0, end = (size_t)s->rows * l.width; row < end; row += l.width)
        for (size_t i = row; i < row + l.width; i += LANES) {
            const size_t gate_at = row + i, up_at = gate_at + l.width;
            vf gate = activations_load(half, l.in.value, gate_at), open = vf_sigmoid(gate);
            vf up = activations_load(half, l.in.value, up_at), silu = gate * open;
            if (backward) {
                vf d_out = activations_load(half, l.out.gradient, i);
                vf slope = vf_fma(silu, 1 - open, open);
                activations_store(half, l.in.gradient, gate_at, d_out * up * slope);
                activations_store(half, l.in.gradient, up_at, d_out * silu);
            } else
                activations_store(half, l.out.value, i, silu * up);
        }
}

static void train_select(const shard_t *s, layer_t l, bool backward) {
    const size_t bytes = l.width * sizeof(float) >> s->half;
    if (backward) memset(l.in.gradient, 0, s->rows * bytes);
    for (int i = 0; i < s->scored; i++) {
        const size_t from = s->wanted[i] * bytes, to = i * bytes;
        if (!backward)
            memcpy((char *)l.out.value + to, (char *)l.in.value + from, bytes);
        else if (s->targets[i] >= 0)
            memcpy((char *)l.in.gradient + from, (char *)l.out.gradient + to, bytes);
    }
}

// Adds to the loss, and leaves the logits' gradient. The teacher's entropy is the caller's to take
// off.
static void train_loss(shard_t *s, layer_t l) {
    float *logits = s->scratch, *shares = logits + l.width, *goal = shares + l.width;
    for (size_t t = 0; t < (size_t)s->scored; t++) {
        const int target = s->targets[t];
        memset(shares, 0, 2 * l.width * sizeof(float));
        float total = 1;
        if (target >= 0) {
            for (int i = 0; i < l.width; i += LANES)
                vf_store(logits + i, activations_load(s->half, l.in.value, t * l.width + i));
            float top = largest(logits, l.count), weight = s->taught ? s->teacher_weight : 0;
            total = exp_sum(logits, l.count, top, 1, shares);
            for (int i = 0; s->taught && i < l.count; i++)
                goal[i] = weight * s->taught[t * l.count + i];
            goal[target] += 1 - weight;
            s->loss += logf(total) + (top - mean_product(goal, logits, l.width) * l.width);
        }
        for (int i = 0; i < l.width; i += LANES)
            activations_store(s->half, l.in.gradient, t * l.width + i,
                              vf_load(shares + i) * (1 / total) - vf_load(goal + i));
    }
}

static void train_layer(shard_t *s, const layer_t *l, bool backward) {
    switch (l->kind) {
    case LOOKUP: return train_lookup(s, *l, backward);
    case MIX: return train_mix(s, *l, backward);
    case LINEAR: return train_linear(s, *l, backward);
    case RECALL: return train_recall(s, *l, backward);
    case GATE: return train_gate(s, *l, backward);
    case SELECT: return train_select(s, *l, backward);
    case LOSS:
        if (!backward) train_loss(s, *l);
    }
}
