// SwiGLU. See gating_t.
#pragma once

static void train_gate(const packing_t *packing, const gating_t *gating, bool backward) {
    const gating_t g = *gating;
    const bool half = packing->half;
    const size_t plane = (size_t)packing->rows * g.width;
    for (size_t i = 0; i < plane; i += LANES) {
        vf gate = activations_load(half, g.projected, i), open = vf_sigmoid(gate);
        vf up = activations_load(half, g.projected, plane + i), silu = gate * open;
        if (backward) {
            vf d_out = activations_load(half, g.d_out, i);
            activations_store(half, g.d_projected, i, d_out * up * vf_fma(silu, 1 - open, open));
            activations_store(half, g.d_projected, plane + i, d_out * silu);
        } else
            activations_store(half, g.out, i, silu * up);
    }
}
