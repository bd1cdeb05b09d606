"""What is timed, as llama-bench defines it: random tokens, and no sampling."""

import random
from typing import NamedTuple


def context_ids(depth: int, vocabulary: int) -> list[int]:
    return random.Random(0).choices(range(vocabulary), k=depth)


class Test(NamedTuple):
    kind: str  # "pp" is a prefill of all the tokens; "tg" decodes them one at a time
    tokens: int  # of each sequence
    depth: int  # tokens already in the context
    sequences: int = 1

    @property
    def label(self) -> str:
        return f"{self.kind}{self.tokens}" + f" ×{self.sequences}" * (self.sequences > 1)

    def batches(self, vocabulary: int, sequence: int = 0) -> list[list[int]]:
        ids = random.Random(1 + sequence).choices(range(vocabulary), k=self.tokens)
        return [ids] if self.kind == "pp" else [[token] for token in ids]
