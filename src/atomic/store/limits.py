"""The most that a file may hold. Each lies well above anything published; see docs/limits.md."""

HEADER_BYTES = 256 << 20  # of a GGUF file or a saved session
TEXT_BYTES = 256 << 20  # of a prompt, or of a checkpoint's settings or tokenizer

KEYS = 1 << 16  # with the lists inside lists
STRINGS = 1 << 22  # in all of a header's lists
NESTING = 8
TENSORS = 1 << 16
PARTS = 1 << 8  # of a split file; each stays open

LAYERS = 1 << 10
SIDE = 1 << 24  # rows or columns; the kernels count them, and sums of them, in 32 bits

TOKEN_CHARACTERS = 1 << 14
SPECIAL_CHARACTERS = 1 << 21  # of all special tokens, which become one pattern

JSON_VALUES = 1 << 23  # each takes tens of bytes, however short its text


def has_too_many_values(json: bytes) -> bool:
    """Counts the marks that come before values, also those inside strings."""
    return sum(map(json.count, b",[{")) > JSON_VALUES
