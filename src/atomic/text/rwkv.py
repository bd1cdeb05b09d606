"""RWKV's World tokenizer: the longest run of bytes that is a token."""

import re
from collections import defaultdict
from collections.abc import Iterator

from atomic.store.gguf import GGUF
from atomic.text.vocabulary import Kind, Vocabulary

# A blank line ends a turn, so a message must hold none.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}: "
    "{{ message.content.replace('\\r\\n', '\\n').strip().split('\\n') | select | join('\\n') }}"
    "{{ '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:"
    "{% if enable_thinking is defined %} <think>{{ '' if enable_thinking else '\\n</think>' }}"
    "{% endif %}{% endif %}"
)
END_OF_TURN = b"\n\n"

# A file spells a token as Python spells bytes.
_ESCAPE = re.compile(rb"\\(x[0-9a-f]{2}|.)", re.DOTALL)
_ESCAPED = {b"t": b"\t", b"n": b"\n", b"r": b"\r"} | {b"x%02x" % n: bytes([n]) for n in range(256)}


def escaped(data: bytes) -> str:
    return repr(data)[2:-1]


class World:
    def __init__(self, file: GGUF, rows: int) -> None:
        self.vocabulary = vocabulary = Vocabulary(file, rows, adds_bos=False)
        self._ids = {
            self.bytes_of(text): token for text, token in vocabulary.spelled(Kind.NORMAL).items()
        }
        # Gives what a trie would, and takes far less time to build.
        lengths = defaultdict(set)
        for data in self._ids:
            lengths[data[:2]].add(len(data))
        self._lengths = {start: sorted({1, *found})[::-1] for start, found in lengths.items()}
        if file.get("tokenizer.chat_template", str, "") and END_OF_TURN in self._ids:
            vocabulary.endings.add(self._ids[END_OF_TURN])

    def encode(self, text: str) -> Iterator[int]:
        data, start = text.encode(), 0
        while start < len(data):
            for length in self._lengths.get(data[start : start + 2], (1,)):
                if (token := self._ids.get(data[start : start + length])) is not None:
                    yield token
                    break
            start += length  # as in BPE, a byte that has no token is dropped

    def bytes_of(self, token: str) -> bytes:
        if "\\" not in token:
            return token.encode()
        return _ESCAPE.sub(lambda escape: _ESCAPED.get(escape[1], escape[1]), token.encode())
