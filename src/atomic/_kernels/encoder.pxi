# The binding to encoder.h.

cdef extern from "plan.h" nogil:
    enum:
        _CHUNK_PITCH "CHUNK_PITCH"
        _TEXT_GROUP "TEXT_GROUP"
    ctypedef enum gather_t:
        EVERY_TOKEN, FIRST_TOKEN, LAST_TOKEN, MEAN_OF_TOKENS
    ctypedef struct text_t:
        pass
    ctypedef struct texts_t:
        const int32_t *tokens
        const text_t *texts
        int count, chunks
        uint8_t *memory
        buffer_t result
        float *out
    size_t _head_group_bytes "head_group_bytes"(int head_dim)
    bint plan_encode(const plan_t *, texts_t *, int64_t nanoseconds)


CHUNK_PITCH, TEXT_GROUP = _CHUNK_PITCH, _TEXT_GROUP
GATHERS = dict(every=EVERY_TOKEN, first=FIRST_TOKEN, last=LAST_TOKEN, mean=MEAN_OF_TOKENS)


def head_group_bytes(int head_dim):
    return _head_group_bytes(head_dim)


cdef class Texts:
    cdef texts_t batch
    cdef object arrays  # keeps the memory alive

    def __cinit__(self, const int32_t[::1] tokens not None, const int32_t[:, ::1] texts not None,
                  uint8_t[::1] memory not None, int chunks, buffer_t result,
                  float[:, ::1] out not None):
        self.arrays = tokens, texts, memory, out
        self.batch.tokens, self.batch.texts = &tokens[0], <const text_t *>&texts[0, 0]
        self.batch.count, self.batch.chunks = texts.shape[0] - 1, chunks
        self.batch.memory, self.batch.result, self.batch.out = &memory[0], result, &out[0, 0]

    def advance(self, Runner runner not None, int64_t nanoseconds):
        cdef bint done
        with nogil:
            done = plan_encode(&runner.plan, &self.batch, nanoseconds)
        return done
