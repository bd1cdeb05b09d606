// Gated linear recurrent attention, with its gates and its norm:
//   S <- diag(sigmoid(-decay)) S + kᵀv,   out = rmsnorm(q S) * sigmoid(gate)
// Decay, update and read-out are one pass over the head's state, which stays in L1 for the batch.
#pragma once

// Updates `vectors` vectors of columns of the state; leaves q S in place of v.
INLINE void glra_columns(int vectors, int head_dim, const float *q, const float *k,
                         const float *keep, float *v, float *state) {
    const int stride = ROUND_UP(head_dim, 16);
    vf value[4], read[4];
    UNROLLED (j, vectors) {
        value[j] = vf_load(v + j * LANES);
        read[j] = vf_set(0);
    }
    for (int i = 0; i < head_dim; i++, state += stride) {
        vf query = vf_set(q[i]), key = vf_set(k[i]), decay = vf_set(keep[i]);
        UNROLLED (j, vectors) {
            vf s = vf_fma(vf_load(state + j * LANES), decay, key * value[j]);
            vf_store(state + j * LANES, s);
            read[j] = vf_fma(s, query, read[j]);
        }
    }
    UNROLLED (j, vectors) vf_store(v + j * LANES, read[j]);
}

static void glra(const glra_head_t *head) {
    const int n = head->head_dim, padded = ROUND_UP(n, LANES);
    for (size_t row = 0; row < head->tokens * head->stride; row += head->stride) {
        const float *q = head->q + row, *k = head->k + row;
        float keep[MAX_HEAD_DIM], u[MAX_HEAD_DIM];
        for (int i = 0; i < n; i += LANES) {
            vf_store(keep + i, vf_sigmoid(-vf_load_first(head->decay + row + i, n - i, 0)));
            vf_store(u + i, vf_load_first(head->v + row + i, n - i, 0));
        }

        int c = 0;
        for (; c + 4 * LANES <= padded; c += 4 * LANES)
            glra_columns(4, n, q, k, keep, u + c, head->state + c);
        switch ((padded - c) / LANES) {
        case 3: glra_columns(3, n, q, k, keep, u + c, head->state + c); break;
        case 2: glra_columns(2, n, q, k, keep, u + c, head->state + c); break;
        case 1: glra_columns(1, n, q, k, keep, u + c, head->state + c); break;
        }

        vf squares = vf_set(0);
        for (int i = 0; i < n; i += LANES)
            squares = vf_fma(vf_load(u + i), vf_load(u + i), squares);
        float scale = inverse_rms(vf_sum(squares), n, head->epsilon);
        for (int i = 0; i < n; i += LANES) {
            vf gate = vf_sigmoid(vf_load_first(head->gate + row + i, n - i, 0));
            vf_store_first(head->out + row + i,
                           vf_load(u + i) * scale * vf_load(head->norm + i) * gate, n - i);
        }
    }
}
