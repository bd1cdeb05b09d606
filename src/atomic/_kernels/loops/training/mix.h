// The residual sum, the norm and the token shift, over one sequence.
#pragma once

static void mix_forward(shard_t s, layer_t l, int first, int end) {
    const size_t width = l.width, plane = s.capacity * width;
    const float *previous = l.previous.value, *now = l.weight.value,
                *before = now + l.count * width;
    float *sum = l.kept.value, *last_normed = memset(s.scratch, 0, width * sizeof(float));
    for (size_t row = first * width; row < end * width; row += width) {
        for (size_t i = row; i < row + width; i += LANES) {
            vf update = l.in.value ? activations_load(s.half, l.in.value, i) : vf_set(0);
            vf_store(sum + i, vf_load(previous + i) + update);
        }
        float scale = norm_scale(sum + row, width, l.epsilon);
        for (size_t i = 0; i < width; i += LANES) {
            vf n = vf_load(sum + row + i) * scale, last = vf_load(last_normed + i);
            vf_store(last_normed + i, n);
            for (int b = 0; b < l.count; b++) {
                vf earlier = vf_load(before + b * width + i) * last;
                activations_store(s.half, l.out.value, b * plane + row + i,
                                  vf_fma(vf_load(now + b * width + i), n, earlier));
            }
        }
    }
}

static void mix_backward(shard_t s, layer_t l, int first, int end) {
    const size_t width = l.width, plane = s.capacity * width;
    const float *sum = l.kept.value, *now = l.weight.value, *before = now + l.count * width;
    float *d_sum = l.kept.gradient, *d_now = l.weight.gradient, *d_before = d_now + l.count * width;
    float *normed = s.scratch, *d_normed = s.scratch + width;
    for (int t = first; t < end; t++) {
        const size_t row = t * width;
        float scale = norm_scale(sum + row, width, l.epsilon);
        for (size_t i = 0; i < width; i += LANES) {
            vf n = vf_load(sum + row + i) * scale, d_n = vf_set(0);
            for (int b = 0; b < l.count; b++) {
                size_t at = b * plane + row + i, weight = b * width + i;
                vf d_this = activations_load(s.half, l.out.gradient, at);
                vf d_next =
                    t + 1 < end ? activations_load(s.half, l.out.gradient, at + width) : vf_set(0);
                vf_add_to(d_now + weight, d_this * n);
                vf_add_to(d_before + weight, d_next * n);
                d_n += vf_fma(d_this, vf_load(now + weight), d_next * vf_load(before + weight));
            }
            vf_store(normed + i, n);
            vf_store(d_normed + i, d_n);
        }
        float along = mean_product(normed, d_normed, width);
        for (size_t i = 0; i < width; i += LANES) {
            vf across = vf_load(d_normed + i) - vf_load(normed + i) * along;
            vf d_x = vf_fma(across, vf_set(scale), vf_load(d_sum + row + i));
            vf_store(d_sum + row + i, d_x);
            if (l.in.value) activations_store(s.half, l.in.gradient, row + i, d_x);
        }
    }
}

static void train_mix(const shard_t *s, layer_t l, bool backward) {
    for (int i = 0; i < s->sequences; i++)
        (backward ? mix_backward : mix_forward)(*s, l, s->bounds[i], s->bounds[i + 1]);
}
