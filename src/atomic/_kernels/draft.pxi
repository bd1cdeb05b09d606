cdef extern from "draft.h" nogil:
    enum:
        _COPY_CLASSES "COPY_CLASSES"
        _COPY_WINDOW "COPY_WINDOW"
        _CANDIDATES "CANDIDATES"
        _CUES "CUES"
        _TEXT_CUES "TEXT_CUES"
        _DRAFT_GAINS "DRAFT_GAINS"
    ctypedef struct mention_t:
        int32_t token, copy_class
        float cues[_TEXT_CUES]
    ctypedef struct draft_head_t:
        const uint8_t *rows
        float bias
        const int32_t *shortlist
        const int32_t *places
        int16_t *slots
        int width, listed
    ctypedef struct draft_context_t:
        const int32_t *text
        int length
        bint is_later
        const float *now
        const float *lately
        noise_t noise
    int find_mentions(const int32_t *, int, int16_t *, mention_t *)
    void find_candidates(const kernels_t *, const float *, int, int32_t *, float *)
    void _note_candidates "note_candidates"(const int32_t *, const float *, int, float *, float *)
    int _draft_token "draft_token"(const kernels_t *, const draft_head_t *, const draft_context_t *,
                                   float *, float *)


COPY_CLASSES, COPY_WINDOW, DRAFT_GAINS = _COPY_CLASSES, _COPY_WINDOW, _DRAFT_GAINS
CANDIDATES, CUES, TEXT_CUES = _CANDIDATES, _CUES, _TEXT_CUES


def mark_mentions(const int32_t[::1] text, int16_t[::1] slots, uint8_t[:, ::1] classes,
                  float[:, :, ::1] cues):
    cdef int row, i, cue, rows = classes.shape[0]
    cdef mention_t found[_COPY_WINDOW]
    with nogil:
        for row in range(rows):
            for i in range(find_mentions(&text[0], text.shape[0] - rows + 1 + row, &slots[0], found)):
                classes[row, found[i].token] = found[i].copy_class
                for cue in range(_TEXT_CUES):
                    cues[row, cue, found[i].token] = found[i].cues[cue]


def candidates(int kernels, const float[::1] logits, int32_t[::1] tokens, float[::1] values):
    assert tokens.shape[0] == values.shape[0] == _CANDIDATES
    find_candidates(table(kernels), &logits[0], logits.shape[0], &tokens[0], &values[0])


def note_candidates(const int32_t[::1] tokens, const float[::1] values, float[::1] now,
                    float[::1] lately):
    assert tokens.shape[0] == values.shape[0] == _CANDIDATES
    with nogil:
        _note_candidates(&tokens[0], &values[0], now.shape[0], &now[0], &lately[0])


def draft_token(int kernels, const uint8_t[::1] rows, float bias, const int32_t[::1] shortlist,
                const int32_t[::1] places, int16_t[::1] slots, const int32_t[::1] text,
                bint is_later, const float[:, ::1] ranks, noise_t noise, float[::1] out):
    cdef int listed = shortlist.shape[0], width = out.shape[0] - listed - _DRAFT_GAINS
    cdef draft_head_t head = draft_head_t(
        &rows[0], bias, &shortlist[0], &places[0], &slots[0], width, listed
    )
    cdef draft_context_t context  # its constructor would leave an unused function for `noise`
    context.text, context.length, context.is_later = &text[0], text.shape[0], is_later
    context.now, context.lately, context.noise = &ranks[0, 0], &ranks[1, 0], noise
    cdef float chance = 0
    token = _draft_token(table(kernels), &head, &context, &out[0], &chance)
    return token, chance
