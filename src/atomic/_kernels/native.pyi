from array import array
from collections.abc import Mapping, Sequence
from mmap import mmap
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

SOURCE_DIGEST: str
BLOCK: int
STRIP: int
PAGE_TOKENS: int
COPY_CLASSES: int
COPY_WINDOW: int
CANDIDATES: int
CUES: int
TEXT_CUES: int
DRAFT_GAINS: int
PAGE_KINDS: int
MAX_HEAD_DIM: int
MAX_ROWS: int
MAX_BRANCHES: int
MAX_EXPERTS: int
MAX_USED_EXPERTS: int
ACTIVATIONS: dict[str, int]
STATE_RULES: dict[str, int]
STORE: int
ADD: int
LOGITS: int
QUANTIZED_BLOCK_BYTES: int
PARTIALS_BYTES: int
PROBE_WORK: int
RANK_GROUP: int
ROUTING_BYTES: int
SCRATCH_BYTES: int
TRAINING_TILE: int
TRAINING_DEPTH: int
RECALL_PLANES: int

def tables() -> list[tuple[str, bool]]:
    """Each table of kernels in this build, best first, and whether it runs on this CPU."""

_Floats: TypeAlias = NDArray[np.float32]
_Segment: TypeAlias = tuple[
    array[int], array[int], _Floats, NDArray[np.uintp], int, _Floats | None, _Floats | None
]

class Pool:
    """Threads. All the runners of one pool have one caller at a time."""

    def __init__(self, threads: int) -> None: ...

class Guard:
    """While it lives, reading a map whose file was shortened gives zeros and not SIGBUS.

    It does not hold the map, and must go before the map is closed.
    """

    def __init__(self, mapped: mmap) -> None: ...
    def faulted(self) -> bool: ...

class Runner:
    """A plan (see plan.h) with its memory."""

    def __init__(
        self,
        kernels: int,
        pool: Pool,
        steps: list[tuple[str, dict[str, object]]],
        maps: Sequence[mmap],
        arena: NDArray[np.uint8],
        scratch: int,
    ) -> None: ...
    def pack(self, matrices: list[dict[str, object]]) -> None:
        """Writes the panels of each."""

    def profile(self, nanoseconds: NDArray[np.int64] | None, cores: int) -> None:
        """From now on, cuts steps up for `cores`, and adds a `profile_t` to each step's row."""

    def probe_read(self, memory: NDArray[np.uint8], streams: int, tasks: int) -> None:
        """Reads the memory once. Each task goes through its part in 1, 2 or 4 streams."""

    def probe_dots(self, tasks: int) -> None:
        """Does `tasks` times PROBE_WORK integer multiply-adds."""

    def run(self, batch: list[_Segment], logits: NDArray[np.float32]) -> None:
        """Runs segments: history, new tokens, state, pages, then `Feed`'s wanted, hidden and given.

        Each history is extended here, where Ctrl-C cannot come between it and the state.
        """

CHUNK_PITCH: int
TEXT_GROUP: int
GATHERS: dict[str, int]

def head_group_bytes(head_dim: int) -> int: ...

class Texts:
    """A batch for an encoder, and how far it has got; see `texts_t` in encoder.h."""

    def __init__(
        self,
        tokens: NDArray[np.int32],
        texts: NDArray[np.int32],
        memory: NDArray[np.uint8],
        chunks: int,
        result: Mapping[str, int],
        out: NDArray[np.float32],
    ) -> None: ...
    def advance(self, runner: Runner, nanoseconds: int) -> bool:
        """Works for about so long. Returns whether `out` is complete."""

def has_bf16() -> bool:
    """Whether the CPU has the BF16 instruction that the `avx512` training kernels need for it."""

class Layers:
    """A network to train (see training.h). An array is its address and its gradient's."""

    def __init__(
        self,
        kernels: int,
        layers: list[tuple[str, dict[str, object]]],
        capacity: int,
        half: bool,
        scratch: int,
    ) -> None: ...
    def run(
        self,
        ids: array[int],
        bounds: array[int],
        wanted: array[int],
        targets: array[int],
        taught: NDArray[np.float32] | None,
        teacher_weight: float,
        backward: bool,
    ) -> float:
        """Returns the loss."""

def mark_mentions(
    text: NDArray[np.int32],
    slots: NDArray[np.int16],
    classes: NDArray[np.uint8],
    cues: NDArray[np.float32],
) -> None:
    """Fills a row for each of the text's last tokens, as if the text ended there. See draft.h."""

def candidates(
    kernels: int,
    logits: NDArray[np.float32],
    tokens: NDArray[np.int32],
    values: NDArray[np.float32],
) -> None: ...
def note_candidates(
    tokens: NDArray[np.int32],
    values: NDArray[np.float32],
    now: NDArray[np.float32],
    lately: NDArray[np.float32],
) -> None: ...
def draft_token(
    kernels: int,
    rows: NDArray[np.uint8],
    bias: float,
    shortlist: NDArray[np.int32],
    places: NDArray[np.int32],
    slots: NDArray[np.int16],
    text: array[int],
    is_later: bool,
    ranks: NDArray[np.float32],
    noise: Mapping[str, float],
    out: NDArray[np.float32],
) -> tuple[int, float]:
    """Returns a trained drafter's token, and its chance. See draft.h."""

def sample(
    kernels: int,
    logits: NDArray[np.float32],
    filters: Mapping[str, float],
    draw: int,
    keys: NDArray[np.uint64],
    weights: NDArray[np.float32],
) -> int: ...
def guess(
    kernels: int, logits: NDArray[np.float32], noise: Mapping[str, float]
) -> tuple[int, float]:
    """Returns the token that a drafter expects `sample` to draw, and its chance. See sample.h."""

def read_strings(data: mmap, at: int, size: int, count: int) -> tuple[list[str], int]:
    """GGUF strings from offset `at`, and where they end; fewer if they run past `size`.

    Compiled because a vocabulary has hundreds of thousands of them.
    """
