"""A trained ATOMIC model as the start of a new run."""

import hashlib
import json
import math
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from atomic._kernels import native
from atomic.convert.conversion import convert
from atomic.errors import AtomicError, InputError
from atomic.model import Model, load
from atomic.models.atomic import BRANCHES, AtomicConfig
from atomic.store import files
from atomic.store.gguf import GGUF
from atomic.text import PLACED_DIGITS, Kind, Matcher
from atomic.train.folder import GGUF as GGUF_NAME
from atomic.train.folder import STATE
from atomic.train.parameters import Parameters, by_checkpoint_name
from atomic.train.settings import Shape
from atomic.train.sources import Conventions, chat_prompt, reasoning_turn
from atomic.train.vocabulary import CONTROL

_TABLE = "model.embeddings.weight"
_SHAPE_KEYS = (
    "embedding_length",
    "block_count",
    "attention.head_count",
    "attention.key_length",
    "feed_forward_length",
)
_BLOCK_NAMES = {  # a checkpoint's, from a GGUF file's
    "attn_norm.weight": "ln_1.weight",
    "glra_norm.weight": "glra.head_norm.weight",
    "glra_output.weight": "glra.w_o.weight",
    "glra_decay.bias": "glra.w_g.bias",
    "glra_gate.bias": "glra.w_r.bias",
    "ffn_norm.weight": "ln_2.weight",
    "ffn.mu": "ffn.mu_ffn",
    **{f"ffn_{part}.weight": f"ffn.w_{part}.weight" for part in ("gate", "up", "down")},
    **{f"glra_{b}.mu": f"glra.mu_{x}" for b, x in zip(BRANCHES, "qkvgr", strict=True)},
    **{f"glra_{b}.weight": f"glra.w_{x}.weight" for b, x in zip(BRANCHES, "qkvgr", strict=True)},
}
# str.lower would also change bytes past ASCII, and placed digits.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_UNPLACED = str.maketrans(PLACED_DIGITS, string.digits * (len(PLACED_DIGITS) // 10))


@contextmanager
def as_gguf(path: Path) -> Iterator[Path]:
    """Converts a checkpoint folder, without rounding, to a file that lasts for the block."""
    if not path.is_dir():
        yield path
        return
    with files.scratch_beside(Path(tempfile.gettempdir(), "checkpoint.gguf")) as scratch:
        convert(str(path), scratch / "checkpoint.gguf", "f32")
        yield scratch / "checkpoint.gguf"


def tokenizer_of(model: Model) -> dict[str, Any] | None:
    """Returns the content of the model's tokenizer.json, or None if it is not ATOMIC's kind."""
    method = model.engine.plan.file.get("tokenizer.ggml.model", str, "none")
    if method not in ("atomic", "atomic-bytes"):
        return None
    vocabulary = model.tokenizer.vocabulary
    used = (token for token, kind in enumerate(vocabulary.kinds) if kind != Kind.UNUSED)
    return {
        "vocab": {vocabulary.tokens[token]: token for token in used},
        "special_tokens": [*CONTROL, *vocabulary.user_defined],
        "byte_level": method == "atomic-bytes",
    }


class Start(NamedTuple):
    shape: Shape
    tokenizer: dict[str, Any]
    tensors: dict[str, Tensor]  # by a checkpoint's names; a matrix's rows may be padded
    digest: str  # of the tensors and the vocabulary
    epsilon: float  # of the norms
    conventions: Conventions

    def copy_into(
        self, parameters: Parameters, config: AtomicConfig, tokens: dict[str, int], seed: int
    ) -> None:
        """Sets the weights of a model whose vocabulary is `tokens`."""
        tensors = self.tensors
        if tokens != self.tokenizer["vocab"]:
            tensors = tensors | {_TABLE: self._table_for(tokens, seed)}
        for name, view in by_checkpoint_name(parameters, config).items():
            view.copy_(tensors[name][tuple(map(slice, view.shape))])

    def _table_for(self, tokens: dict[str, int], seed: int) -> Tensor:
        """Gives each token the row of its old self or twin, or else a blend of its pieces' rows."""
        old = self.tokenizer["vocab"]
        rows = self.tensors[_TABLE][:, : self.shape.d_model]
        ordinary = {t: i for t, i in old.items() if t not in self.tokenizer["special_tokens"]}
        folded = {text.translate(_LOWER): token for text, token in reversed(ordinary.items())}
        pieces = Matcher(ordinary, old["<unk>"], byte_level=False)  # the texts are spelled already
        # Measured from the mean row, whose logit is an average token's and so far from the top.
        centre = rows[list(old.values())].mean(0)
        typical = (rows[list(old.values())] - centre).norm(dim=1).median()
        generator = torch.Generator().manual_seed(seed % 2**63)

        def row(text: str) -> Tensor:
            text = text if self.tokenizer["byte_level"] else text.translate(_UNPLACED)
            if text in old:
                return rows[old[text]]
            lower = text.translate(_LOWER)
            for twin in (lower, lower[1:] if lower.startswith(" ") else f" {lower}"):
                if twin in folded:
                    return rows[ordinary.get(twin, folded[twin])]
            mean = normalize(rows[list(pieces.encode(text))].mean(0) - centre, dim=0)
            noise = normalize(torch.randn(len(mean), generator=generator), dim=0)
            blend: Tensor = centre + typical * (mean + noise) / math.sqrt(2)
            return blend

        return torch.stack([row(text) for text in sorted(tokens, key=tokens.__getitem__)])


def _tensors(file: GGUF, layers: int, path: Path) -> dict[str, Tensor]:
    names = {"token_embd.weight": _TABLE, "output_norm.weight": "model.ln_f.weight"}
    for layer in range(layers):
        names |= {f"blk.{layer}.{k}": f"model.blocks.{layer}.{v}" for k, v in _BLOCK_NAMES.items()}
    if others := sorted(file.tensors.keys() - names.keys()):
        raise InputError(
            f"{path} has a tensor {others[0]!r}, which training has no place for; "
            "start from an unrotated model with `bias` false and `tie_word_embeddings` true"
        )
    tensors = {}
    for name, checkpoint_name in names.items():
        tensor = file.tensor(name)
        stored = tensor.stored().reshape(*tensor.shape[:-1], -1)
        tensors[checkpoint_name] = torch.tensor(tensor.type.decode(stored))
    return tensors


def _conventions(model: Model) -> Conventions:
    file, prompt = model.engine.plan.file, None
    if template := file.get("tokenizer.chat_template", str, ""):
        with suppress(AtomicError):
            prompt = model.chat_format.render([{"role": "user", "content": "a"}], {})
    asks, chats = prompt == reasoning_turn("a", [], "")[0], prompt == chat_prompt("a")
    return Conventions(
        template,
        "question" if asks else "chat" if chats else None,
        file.get("general.sampling.temp", float, 1.0) == 0,
        file.get("atomic.normalizes_questions", bool, False),
        _as_written(file.get("general.sampling.decline_below", float, 0.0)),
    )


def _as_written(value: float) -> float:
    """Returns the short decimal that a GGUF file's F32 stands for."""
    return float(f"{value:.7g}")


def _not_atomic(path: Path, kind: str) -> InputError:
    return InputError(
        f"{path} is a {kind} model, and only ATOMIC models can be trained; name one with --from"
    )


def _check_place(path: Path, out: Path) -> None:
    if not path.exists():
        raise InputError(
            f"{path} does not exist; give --from a run's folder, a checkpoint, a GGUF file "
            "or the word bundled"
        )
    if any(files.same_file(path, each) for each in (out, out / GGUF_NAME)):
        raise InputError(f"the run would write over its start, {path}; name a new folder with -o")
    if not path.is_dir():
        return
    if not (path / "config.json").exists():
        if (path / STATE).exists():
            raise InputError(
                f"{path} holds a run that has not ended; repeat that run's command first, "
                "with --steps 1 to end it where it is"
            )
        raise InputError(f"{path} has no config.json; give --from a checkpoint or a GGUF file")
    kind = "atomic"
    with suppress(OSError, ValueError, AttributeError):  # converting says what is wrong with it
        kind = json.loads((path / "config.json").read_bytes()).get("model_type", kind)
    if kind != "atomic":  # said before converting what may be gigabytes
        raise _not_atomic(path, kind)


def read_start(path: Path, out: Path) -> Start:
    """Reads a checkpoint folder or a GGUF file, for a run that writes into `out`."""
    _check_place(path, out)
    with as_gguf(path) as converted, load(converted, threads=1, pack=False) as model:
        file = model.engine.plan.file
        if file.architecture != "atomic" or not (tokenizer := tokenizer_of(model)):
            raise _not_atomic(path, file.architecture)
        sizes = (file.count(f"atomic.{key}") for key in _SHAPE_KEYS)
        shape = Shape(max(tokenizer["vocab"].values()) + 1, *sizes)
        tensors = _tensors(file, shape.n_layers, path)
        epsilon, conventions = _as_written(model.engine.plan.epsilon), _conventions(model)
    tile = native.TRAINING_TILE
    if shape.d_head % 16 or (shape.d_model | shape.n_heads * shape.d_head) % tile:
        raise InputError(
            f"{path} has width {shape.d_model} and {shape.n_heads} heads of {shape.d_head}; "
            f"start from a model whose head size is a multiple of 16, and widths of {tile}"
        )
    digest = hashlib.sha256(json.dumps(tokenizer["vocab"]).encode())
    for tensor in tensors.values():
        digest.update(tensor.numpy().data)
    return Start(shape, tokenizer, tensors, digest.hexdigest(), epsilon, conventions)
