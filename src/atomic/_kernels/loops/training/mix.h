// The residual sum, the norm and the token shift. See mixing_t.
#pragma once

static void mix_forward(packing_t p, mixing_t m, int first, int end) {
    const size_t width = m.width, plane = p.rows * width;
    float *previous = memset(m.scratch, 0, width * sizeof(float));
    for (size_t row = first * width; row < end * width; row += width) {
        for (size_t i = row; i < row + width; i += LANES)
            vf_store(m.sum + i, vf_load(m.x + i) + activations_load(p.half, m.update, i));
        float scale = norm_scale(m.sum + row, width, m.epsilon);
        for (size_t i = 0; i < width; i += LANES) {
            vf n = vf_load(m.sum + row + i) * scale, last = vf_load(previous + i);
            vf_store(previous + i, n);
            for (int b = 0; b < m.branches; b++) {
                vf now = vf_load(m.now + b * width + i), before = vf_load(m.before + b * width + i);
                activations_store(p.half, m.out, b * plane + row + i, vf_fma(now, n, before * last));
            }
        }
    }
}

static void mix_backward(packing_t p, mixing_t m, int first, int end) {
    const size_t width = m.width, plane = p.rows * width;
    float *normed = m.scratch, *d_normed = m.scratch + width;
    for (int t = first; t < end; t++) {
        const size_t row = t * width;
        float scale = norm_scale(m.sum + row, width, m.epsilon);
        for (size_t i = 0; i < width; i += LANES) {
            vf n = vf_load(m.sum + row + i) * scale, d_n = vf_set(0);
            for (int b = 0; b < m.branches; b++) {
                size_t at = b * plane + row + i, weight = b * width + i;
                vf d_this = activations_load(p.half, m.d_out, at);
                vf d_next = t + 1 < end ? activations_load(p.half, m.d_out, at + width) : vf_set(0);
                vf_add_to(m.d_now + weight, d_this * n);
                vf_add_to(m.d_before + weight, d_next * n);
                d_n = vf_fma(d_this, vf_load(m.now + weight), d_n);
                d_n = vf_fma(d_next, vf_load(m.before + weight), d_n);
            }
            vf_store(normed + i, n);
            vf_store(d_normed + i, d_n);
        }
        float along = mean_product(normed, d_normed, width);
        for (size_t i = 0; i < width; i += LANES) {
            vf across = vf_load(d_normed + i) - vf_load(normed + i) * along;
            vf d_x = vf_fma(across, vf_set(scale), vf_load(m.d_sum + row + i));
            vf_store(m.d_x + row + i, d_x);
            activations_store(p.half, m.d_update, row + i, d_x);
        }
    }
}

static void train_mix(const packing_t *p, const mixing_t *m, bool backward) {
    for (int s = 0; s < p->sequences; s++)
        (backward ? mix_backward : mix_forward)(*p, *m, p->bounds[s], p->bounds[s + 1]);
}
