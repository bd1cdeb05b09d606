# The binding to the training kernels, part of native.pyx. Arrays come as addresses, by field name.

cdef extern from "os.h" nogil:
    uint64_t os_set_float_mode()
    void os_restore_float_mode(uint64_t mode)


cdef extern from "kernels.h" nogil:
    enum:
        _RECALL_PLANES "RECALL_PLANES"
    ctypedef struct packing_t:
        const int32_t *bounds
        int sequences, rows
        bint half
    ctypedef struct mixing_t:
        void *x
        void *sum
        void *update
        void *now
        void *before
        void *out
        void *scratch
        void *d_x
        void *d_sum
        void *d_update
        void *d_now
        void *d_before
        void *d_out
        int width, branches
        float epsilon
    ctypedef struct recall_t:
        void *projected
        void *bias
        void *norm
        void *recalled
        void *out
        void *scratch
        void *d_projected
        void *d_bias
        void *d_norm
        void *d_out
        int heads, head_dim
        float epsilon
    ctypedef struct gating_t:
        void *projected
        void *out
        void *d_projected
        void *d_out
        int width
    ctypedef struct training_kernels_t:
        void (*mix)(const packing_t *, const mixing_t *, bint backward) noexcept nogil
        void (*recall)(const packing_t *, const recall_t *, bint backward) noexcept nogil
        void (*gate)(const packing_t *, const gating_t *, bint backward) noexcept nogil


RECALL_PLANES = _RECALL_PLANES


cdef void *at(dict arrays, str name) except? NULL:
    return <void *><uintptr_t>arrays.get(name, 0)


cdef class Packing:
    cdef packing_t packing
    cdef const training_kernels_t *kernels
    cdef const int32_t[::1] bounds

    def __cinit__(self, int kernels, const int32_t[::1] bounds, bint half):
        cdef int sequences = bounds.shape[0] - 1
        self.kernels, self.bounds = &table(kernels).training, bounds
        self.packing = packing_t(&bounds[0], sequences, bounds[sequences], half)

    def mix(self, dict a, int width, int branches, float epsilon):
        cdef mixing_t m = mixing_t(
            at(a, "x"), at(a, "sum"), at(a, "update"), at(a, "now"), at(a, "before"), at(a, "out"),
            at(a, "scratch"), at(a, "d_x"), at(a, "d_sum"), at(a, "d_update"), at(a, "d_now"),
            at(a, "d_before"), at(a, "d_out"), width, branches, epsilon,
        )
        with nogil:
            mode = os_set_float_mode()
            self.kernels.mix(&self.packing, &m, m.d_out != NULL)
            os_restore_float_mode(mode)

    def recall(self, dict a, int heads, int head_dim, float epsilon):
        cdef recall_t r = recall_t(
            at(a, "projected"), at(a, "bias"), at(a, "norm"), at(a, "recalled"), at(a, "out"),
            at(a, "scratch"), at(a, "d_projected"), at(a, "d_bias"), at(a, "d_norm"),
            at(a, "d_out"), heads, head_dim, epsilon,
        )
        with nogil:
            mode = os_set_float_mode()
            self.kernels.recall(&self.packing, &r, r.d_out != NULL)
            os_restore_float_mode(mode)

    def gate(self, dict a, int width):
        cdef gating_t g = gating_t(
            at(a, "projected"), at(a, "out"), at(a, "d_projected"), at(a, "d_out"), width
        )
        with nogil:
            mode = os_set_float_mode()
            self.kernels.gate(&self.packing, &g, g.d_out != NULL)
            os_restore_float_mode(mode)
