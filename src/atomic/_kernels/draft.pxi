cdef extern from "draft.h" nogil:
    enum:
        _COPY_CLASSES "COPY_CLASSES"
        _COPY_WINDOW "COPY_WINDOW"
    ctypedef struct draft_head_t:
        const uint8_t *rows
        float bias
        const int32_t *shortlist
        const int32_t *places
        int width, listed
    void _copy_classes "copy_classes"(const int32_t *, int, uint8_t *)
    int _draft_token "draft_token"(const kernels_t *, const draft_head_t *, const int32_t *, int,
                                   float *, uint8_t *, float *)


COPY_CLASSES, COPY_WINDOW = _COPY_CLASSES, _COPY_WINDOW


def copy_classes(const int32_t[::1] text, uint8_t[:, ::1] classes):
    cdef int row, rows = classes.shape[0]
    with nogil:
        for row in range(rows):
            _copy_classes(&text[0], text.shape[0] - rows + 1 + row, &classes[row, 0])


def draft_token(int kernels, const uint8_t[::1] rows, float bias,
                const int32_t[::1] shortlist, const int32_t[::1] places, const int32_t[::1] text,
                float[::1] out, uint8_t[::1] classes):
    cdef int listed = shortlist.shape[0]
    cdef draft_head_t head = draft_head_t(
        &rows[0], bias, &shortlist[0], &places[0], out.shape[0] - listed - _COPY_CLASSES, listed
    )
    cdef float chance = 0
    token = _draft_token(table(kernels), &head, &text[0], text.shape[0], &out[0], &classes[0], &chance)
    return token, chance
