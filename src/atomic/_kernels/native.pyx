# cython: boundscheck=False, wraparound=False, auto_pickle=False
"""The binding to the C kernels. Its callers check what they pass. See native.pyi."""

from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.math cimport INFINITY, expf
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

include "training.pxi"


cdef extern from *:
    """
    // For Cython's own conversions of enums under the stable ABI.
    #pragma GCC diagnostic ignored "-Wunused-parameter"
    """

cdef extern from "plan.h" nogil:
    const char *_SOURCE_DIGEST "SOURCE_DIGEST"
    enum:
        _BLOCK "BLOCK"
        _STRIP "STRIP"
        _RANK_GROUP "RANK_GROUP"
        _PAGE_TOKENS "PAGE_TOKENS"
        _PAGE_KINDS "PAGE_KINDS"
        _MAX_HEAD_DIM "MAX_HEAD_DIM"
        _MAX_ROWS "MAX_ROWS"
        _MAX_BRANCHES "MAX_BRANCHES"
        _MAX_EXPERTS "MAX_EXPERTS"
        _MAX_USED_EXPERTS "MAX_USED_EXPERTS"
        _PROBE_WORK "PROBE_WORK"
        MAX_PARTIALS
        SUPER_BLOCKS
    ctypedef enum step_kind_t:
        GIVEN, REVEAL
        EMBED, NORM, SHIFT, MATMUL, TURNS, ATTENTION, GLRA, NARROW
        EXCHANGE, TOKEN_TYPES
        MAP, BONUS, CONVOLUTION, RECURRENCE, ROUTE, COMBINE
    ctypedef enum activation_t:
        IDENTITY, SILU, GELU, SIGMOID, TANH, SQUARED_RELU, SOFTPLUS, EXP
        CLAMPED_SILU, GELU_ERF
    ctypedef enum state_rule_t:
        SELECTIVE, DELTA, RWKV7, BY_CELL
    ctypedef enum result_t:
        _STORE "STORE"
        _ADD "ADD"
        _LOGITS "LOGITS"
    ctypedef int format_t
    ctypedef struct quantized_t:
        pass
    ctypedef struct super_t:
        pass
    ctypedef struct partial_t:
        pass
    ctypedef struct scratch_t:
        pass
    ctypedef struct routing_t:
        pass
    ctypedef struct profile_t:
        pass
    ctypedef struct pool_t
    ctypedef struct kernels_t:
        const char *name
        void (*train_layer)(shard_t *, const layer_t *, bint backward) noexcept nogil

    # Cython fills these from dicts with the same keys.
    ctypedef struct buffer_t:
        size_t offset
        int width, stride
    ctypedef struct matrix_t:
        size_t panels, address, expert_bytes, grid, scales
        format_t format
        int rows, cols
    ctypedef struct lora_t:
        size_t a, b
        buffer_t inner
        int rank, rows
        float scale
    ctypedef struct embed_t:
        matrix_t table
        lora_t lora
        bint by_position
        buffer_t out
    ctypedef struct given_t:
        buffer_t out
    ctypedef struct reveal_t:
        buffer_t source
        int column, pitch
    ctypedef struct norm_t:
        buffer_t source, out
        size_t weight, bias
        int groups
        bint centered
        float epsilon
    ctypedef struct map_t:
        buffer_t x, scale, bias, times, plus, out
        activation_t activation
        int groups, pitch
    ctypedef struct bonus_t:
        buffer_t a, b, v, out
        int groups
    ctypedef struct convolution_t:
        buffer_t source, out
        size_t weights, bias, state
        int taps
        activation_t activation
    ctypedef struct recurrence_t:
        buffer_t q, k, v, decay, strength, probe, erase, out
        size_t state
        state_rule_t rule
        int heads, key_heads
    ctypedef struct route_t:
        buffer_t scores, source, slots
        size_t bias, routing
        int used
        bint softmax
        float scale
    ctypedef struct combine_t:
        buffer_t slots, out
    ctypedef struct shift_t:
        buffer_t source
        buffer_t out[_MAX_BRANCHES]
        size_t mix[_MAX_BRANCHES]
        size_t previous
        int count
    ctypedef struct operand_t:
        buffer_t source, floats
        size_t quantized, norm
        float epsilon
    ctypedef struct product_t:
        matrix_t weights, gate
        lora_t lora, gate_lora
        size_t bias, gate_bias
        buffer_t out
        result_t result
        activation_t activation
        float scale
        int operand
    ctypedef struct matmul_t:
        operand_t operands[_MAX_BRANCHES]
        product_t products[_MAX_BRANCHES]
        int operand_count, product_count
    ctypedef struct turns_t:
        size_t frequencies
        float magnitude
        int last
        buffer_t out
    ctypedef struct attention_t:
        buffer_t q, k, v, turns, sink_turns, out
        size_t page_offset, head_bytes, partials, sink_logits
        int page_kind, heads, kv_heads, head_dim, window, sinks, period
        bint halves, bytes
        float scale, temperature
    ctypedef struct exchange_t:
        buffer_t kept[_MAX_BRANCHES]
        buffer_t q, k, v, turns, out
        size_t queries_at, keys_at, values_at
        int count, gather, heads, kv_heads, head_dim, behind, ahead
        bint halves
        float scale
    ctypedef struct token_types_t:
        buffer_t x
        size_t first, second
    ctypedef struct glra_t:
        buffer_t q, k, v, decay, gate, out
        size_t norm, state, head_floats
        int heads, head_dim
        float epsilon
    ctypedef struct narrow_t:
        buffer_t buffers[_MAX_BRANCHES]
        int count
        bint last

    ctypedef struct step_t:
        step_kind_t kind
        embed_t embed
        norm_t norm
        given_t given
        reveal_t reveal
        shift_t shift
        matmul_t matmul
        turns_t turns
        attention_t attention
        exchange_t exchange
        token_types_t token_types
        glra_t glra
        narrow_t narrow
        map_t map
        bonus_t bonus
        convolution_t convolution
        recurrence_t recurrence
        route_t route
        combine_t combine
    ctypedef struct plan_t:
        const kernels_t *kernels
        pool_t *pool
        uint8_t *arena
        scratch_t *scratch
        step_t *steps
        profile_t *profile
        int step_count, threads, cores
    ctypedef struct segment_t:
        const int32_t *tokens
        float *state
        uint8_t **pages
        int position, rows, wanted, revealed
        float *hidden
        const float *given

    const kernels_t *kernels_at(int index, unsigned *lacking)
    pool_t *pool_create(int threads)
    void pool_destroy(pool_t *)
    void plan_run(const plan_t *, const segment_t *, int segment_count, float *logits)
    void plan_pack(const plan_t *, const matrix_t *, int count)
    void plan_probe(const plan_t *, const uint8_t *, size_t size, int streams, int tasks)


cdef extern from "os.h" nogil:
    ctypedef struct os_guard_t
    os_guard_t *os_guard(const void *, size_t size)
    bint os_guard_faulted(const os_guard_t *)
    void os_unguard(os_guard_t *)


cdef extern from "sample.h" nogil:
    ctypedef struct filters_t:
        int top_k
        float top_p, min_p, temperature
    int _sample "sample"(const kernels_t *, const float *, int, const filters_t *, uint64_t,
                         uint64_t *, float *)
    ctypedef struct noise_t:
        uint64_t draw
        float strength
    ctypedef struct guess_t:
        int token
        float logit, total
    guess_t _guess "guess"(const kernels_t *, const float *, const int32_t *, int, float, noise_t)


SOURCE_DIGEST = _SOURCE_DIGEST.decode()
BLOCK, STRIP, PAGE_TOKENS, PAGE_KINDS = _BLOCK, _STRIP, _PAGE_TOKENS, _PAGE_KINDS
MAX_HEAD_DIM, MAX_ROWS, MAX_BRANCHES = _MAX_HEAD_DIM, _MAX_ROWS, _MAX_BRANCHES
MAX_EXPERTS, MAX_USED_EXPERTS = _MAX_EXPERTS, _MAX_USED_EXPERTS
ACTIVATIONS = dict(
    identity=IDENTITY, silu=SILU, gelu=GELU, sigmoid=SIGMOID, tanh=TANH, squared_relu=SQUARED_RELU,
    softplus=SOFTPLUS, exp=EXP, clamped_silu=CLAMPED_SILU, gelu_erf=GELU_ERF,
)
STATE_RULES = dict(selective=SELECTIVE, delta=DELTA, rwkv7=RWKV7, by_cell=BY_CELL)
STORE, ADD, LOGITS = _STORE, _ADD, _LOGITS
QUANTIZED_BLOCK_BYTES = sizeof(quantized_t) + sizeof(super_t) // SUPER_BLOCKS
PARTIALS_BYTES = MAX_PARTIALS * sizeof(partial_t)
PROBE_WORK = _PROBE_WORK
RANK_GROUP = _RANK_GROUP
ROUTING_BYTES = sizeof(routing_t)
SCRATCH_BYTES = sizeof(scratch_t)


cdef const kernels_t *table(int index) noexcept nogil:
    cdef unsigned lacking
    return kernels_at(index, &lacking)


def tables():
    cdef unsigned lacking = 0
    found = []
    while kernels_at(len(found), &lacking):
        found.append((table(len(found)).name.decode(), not lacking))
    return found


cdef int fill(step_t *step, str kind, dict fields) except -1:
    if kind == "embed":
        step.kind, step.embed = EMBED, fields
    elif kind == "norm":
        step.kind, step.norm = NORM, fields
    elif kind == "given":
        step.kind, step.given = GIVEN, fields
    elif kind == "reveal":
        step.kind, step.reveal = REVEAL, fields
    elif kind == "shift":
        step.kind, step.shift = SHIFT, fields
    elif kind == "matmul":
        step.kind, step.matmul = MATMUL, fields
    elif kind == "turns":
        step.kind, step.turns = TURNS, fields
    elif kind == "attention":
        step.kind, step.attention = ATTENTION, fields
    elif kind == "exchange":
        step.kind, step.exchange = EXCHANGE, fields
    elif kind == "tokentypes":
        step.kind, step.token_types = TOKEN_TYPES, fields
    elif kind == "glra":
        step.kind, step.glra = GLRA, fields
    elif kind == "narrow":
        step.kind, step.narrow = NARROW, fields
    elif kind == "map":
        step.kind, step.map = MAP, fields
    elif kind == "bonus":
        step.kind, step.bonus = BONUS, fields
    elif kind == "convolution":
        step.kind, step.convolution = CONVOLUTION, fields
    elif kind == "recurrence":
        step.kind, step.recurrence = RECURRENCE, fields
    elif kind == "route":
        step.kind, step.route = ROUTE, fields
    elif kind == "combine":
        step.kind, step.combine = COMBINE, fields
    else:
        raise KeyError(kind)
    return 0


cdef class Pool:
    cdef pool_t *pool
    cdef int threads

    def __cinit__(self, int threads):
        self.pool, self.threads = pool_create(threads), threads
        if not self.pool:
            raise MemoryError

    def __dealloc__(self):
        pool_destroy(self.pool)


cdef class Guard:
    cdef os_guard_t *guard

    def __cinit__(self, const uint8_t[::1] mapped not None):
        self.guard = os_guard(&mapped[0], mapped.shape[0])
        if not self.guard:
            raise MemoryError

    def __dealloc__(self):
        if self.guard:
            os_unguard(self.guard)

    def faulted(self):
        return os_guard_faulted(self.guard)


cdef class Runner:
    cdef plan_t plan
    cdef object pool, maps  # these keep the memory alive
    cdef int64_t[:, ::1] nanoseconds
    cdef uint8_t[::1] arena

    def __cinit__(self, int kernels, Pool pool not None, list steps, maps, arena, size_t scratch):
        self.pool, self.maps, self.arena = pool, maps, arena
        self.plan.arena = &self.arena[0]
        self.plan.scratch = <scratch_t *>&self.arena[scratch]
        self.plan.kernels = table(kernels)
        self.plan.threads = self.plan.cores = pool.threads
        self.plan.pool = pool.pool
        self.plan.steps = <step_t *>calloc(len(steps), sizeof(step_t))
        if not self.plan.steps:
            raise MemoryError
        self.plan.step_count = len(steps)
        for index, (kind, fields) in enumerate(steps):
            fill(&self.plan.steps[<int>index], kind, fields)

    def __dealloc__(self):
        free(self.plan.steps)

    def pack(self, list matrices):
        cdef int count = len(matrices)
        cdef matrix_t *packings = <matrix_t *>calloc(count + 1, sizeof(matrix_t))
        if not packings:
            raise MemoryError
        try:
            for index, matrix in enumerate(matrices):
                packings[<int>index] = matrix
            with nogil:
                plan_pack(&self.plan, packings, count)
        finally:
            free(packings)

    def profile(self, int64_t[:, ::1] nanoseconds, int cores):
        self.nanoseconds = nanoseconds
        self.plan.profile = NULL if nanoseconds is None else <profile_t *>&nanoseconds[0, 0]
        self.plan.cores = cores

    def probe_read(self, const uint8_t[::1] memory not None, int streams, int tasks):
        with nogil:
            plan_probe(&self.plan, &memory[0], memory.shape[0], streams, tasks)

    def probe_dots(self, int tasks):
        with nogil:
            plan_probe(&self.plan, NULL, 0, 0, tasks)

    def run(self, list batch, float[:, ::1] logits):
        cdef segment_t[_MAX_ROWS] segments
        cdef int count = 0
        cdef const int32_t[::1] tokens
        cdef float[::1] state
        cdef uintptr_t[::1] pages
        cdef float[:, ::1] hidden, given
        for history, new, state, pages, wanted, hidden, given in batch:
            tokens = new
            segments[count] = segment_t(
                &tokens[0], &state[0], <uint8_t **>&pages[0], len(history), len(new), wanted,
                0, NULL, NULL,
            )
            if hidden is not None:
                segments[count].revealed = hidden.shape[0]
                segments[count].hidden = &hidden[0, 0]
            if given is not None:
                segments[count].given = &given[0, 0]
            count += 1
        with nogil:
            plan_run(&self.plan, segments, count, &logits[0, 0])
        for history, new, _, _, _, _, _ in batch:
            history.extend(new)


include "encoder.pxi"


def sample(int kernels, const float[::1] logits, filters_t filters, uint64_t draw,
           uint64_t[::1] keys, float[::1] weights):
    return _sample(table(kernels), &logits[0], logits.shape[0], &filters, draw,
                   &keys[0], &weights[0])


def guess(int kernels, const float[::1] logits, noise_t noise):
    cdef guess_t found = _guess(table(kernels), &logits[0], NULL, logits.shape[0], -INFINITY, noise)
    return found.token, expf(found.logit - found.total)


include "draft.pxi"


def read_strings(const uint8_t[::1] data, size_t at, size_t size, size_t count):
    cdef uint64_t length = 0
    cdef list found = []
    for _ in range(count):
        if size - at < 8:
            break
        memcpy(&length, &data[at], 8)
        if length > size - at - 8:
            break
        found.append(PyUnicode_DecodeUTF8(<const char *>&data[at] + 8, length, "replace"))
        at += 8 + length
    return found, at
