# The binding to the training kernels, part of native.pyx.

cdef extern from "os.h" nogil:
    enum:
        CPU_AVX512_BF16
    unsigned os_cpu_features()
    uint64_t os_set_float_mode()
    void os_restore_float_mode(uint64_t mode)


cdef extern from "kernels.h" nogil:
    enum:
        _TRAINING_TILE "TRAINING_TILE"
        _TRAINING_DEPTH "TRAINING_DEPTH"
        _RECALL_PLANES "RECALL_PLANES"
    ctypedef enum layer_kind_t:
        LOOKUP, MIX, LINEAR, RECALL, GATE, SELECT, LOSS
    ctypedef struct shard_t:
        const int32_t *ids
        const int32_t *bounds
        const int32_t *wanted
        const int32_t *targets
        const float *taught
        float teacher_weight
        int sequences, rows, scored
        size_t capacity
        bint half
        float *scratch
        double loss
    ctypedef struct dual_t:
        void *value
        void *gradient
    ctypedef struct layer_t:
        layer_kind_t kind
        dual_t source "in"
        dual_t out, weight, bias, previous, kept
        int width, count
        bint scored_only
        float epsilon


TRAINING_TILE, TRAINING_DEPTH, RECALL_PLANES = _TRAINING_TILE, _TRAINING_DEPTH, _RECALL_PLANES
cdef dict LAYER_KINDS = dict(
    lookup=LOOKUP, mix=MIX, linear=LINEAR, recall=RECALL, gate=GATE, select=SELECT, loss=LOSS
)


def has_bf16():
    return bool(os_cpu_features() & CPU_AVX512_BF16)


cdef dual_t dual(dict fields, str name) except *:
    value, gradient = fields.get(name, (0, 0))
    return dual_t(<void *><uintptr_t>value, <void *><uintptr_t>gradient)


cdef class Layers:
    cdef const kernels_t *kernels
    cdef layer_t *layers
    cdef int count
    cdef size_t capacity, scratch
    cdef bint half

    def __cinit__(self, int kernels, list layers, size_t capacity, bint half, size_t scratch):
        self.kernels, self.count = table(kernels), len(layers)
        self.capacity, self.half, self.scratch = capacity, half, scratch
        self.layers = <layer_t *>calloc(len(layers), sizeof(layer_t))
        if not self.layers:
            raise MemoryError
        for index, (kind, f) in enumerate(layers):
            self.layers[<int>index] = layer_t(
                LAYER_KINDS[kind], dual(f, "source"), dual(f, "out"), dual(f, "weight"),
                dual(f, "bias"), dual(f, "previous"), dual(f, "kept"), f["width"],
                f.get("count", 0), f.get("scored_only", False), f.get("epsilon", 0),
            )

    def __dealloc__(self):
        free(self.layers)

    def run(self, const int32_t[::1] ids, const int32_t[::1] bounds, const int32_t[::1] wanted,
            const int32_t[::1] targets, const float[:, ::1] taught, float teacher_weight,
            bint backward):
        cdef shard_t shard = shard_t(
            &ids[0], &bounds[0], &wanted[0], &targets[0], NULL, teacher_weight, len(bounds) - 1,
            len(ids), len(wanted), self.capacity, self.half, <float *>self.scratch, 0,
        )
        cdef int i
        if taught is not None:
            shard.taught = &taught[0, 0]
        with nogil:
            mode = os_set_float_mode()
            for i in range(self.count):
                self.kernels.train_layer(&shard, &self.layers[i], False)
            for i in reversed(range(self.count if backward else 0)):
                self.kernels.train_layer(&shard, &self.layers[i], True)
            os_restore_float_mode(mode)
        return shard.loss
