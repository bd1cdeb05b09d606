"""The plan of a model that reads whole texts, and gives a vector or a score for each.

encoder.h says how it runs: in stages, with an exchange between two.
"""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace

from atomic._kernels import native
from atomic.errors import Notice
from atomic.plan import steps
from atomic.plan.kv import KVOptions
from atomic.plan.plan import Linear, Plan
from atomic.plan.rope import Rope
from atomic.plan.steps import NO_BUFFER, Buffer
from atomic.store.gguf import GGUF

POOLING_TYPES = {"mean": 1, "first": 2, "last": 3, "rank": 4}  # GGUF's numbers
_EVERYTHING = 1 << 29  # positions; a reach that no text exceeds


class EncoderPlan(Plan):
    def __init__(self, file: GGUF, pack: bool, task: str) -> None:
        super().__init__(file, pack, KVOptions())
        self.task = task
        self._output = ""  # so the embeddings are only looked up
        self.chunks = os.cpu_count() or 1  # that can be under way at once
        self.arena.rows = self.chunks * native.CHUNK_PITCH
        self.pooling = "mean"
        self._attentions = 0
        self.result = NO_BUFFER  # has a row for each text
        self.group_bytes = 0  # of a batch's memory, for each group of tokens

    @property
    def usual_context(self) -> int:
        """The length that the model's authors cut texts to."""
        assert self.context
        return min(self.context, self.count("max_sequence_length", self.context))

    def read_pooling(self, of_scores: str) -> None:
        """Comes before the layers. `of_scores` is the token that a reranker's head reads."""
        number = self.count("pooling_type", 0, least=0)
        names = {value: name for name, value in POOLING_TYPES.items()}
        if self.task == "rerank":
            self.pooling = of_scores
        elif number in names:
            self.pooling = names[number]
        elif number:
            raise self.file.error(
                f"pooling type {number} is not supported; use a model with mean, CLS or last"
            )
        else:
            warning = f"{self.file.path} names no pooling, so the mean of the tokens is used"
            warnings.warn(warning, Notice, stacklevel=2)

    def add_token_types(self, x: Buffer) -> None:
        name = "token_types.weight"
        if name in self.file.tensors:
            count = (1, *self.file.tensors[name].shape)[-2]
            table = self.arena.values(name, count, x.width)
            first, second = (self.arena.constant(table[min(i, count - 1)]) for i in (0, 1))
            self.add(steps.TokenTypes(x=x, first=first, second=second))

    def normalize(self, x: Buffer, name: str) -> None:
        """A layer norm, in place."""
        weight, bias = (self.vector(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        self.norm(x, x, weight, self.positive("attention.layer_norm_epsilon"), bias=bias)

    def normed(self, x: Buffer, name: str) -> Buffer:
        """An RMS norm."""
        return self.computed(self.rmsnorm(x, name))

    def attend(
        self,
        residual: Buffer,
        qkv: Sequence[Buffer],
        heads: int,
        rope: Rope | None = None,
        reach: int = _EVERYTHING,
        causal: bool = False,
    ) -> Buffer:
        """Each token sees those within `reach`. Only `residual` and rotary turns outlast this."""
        (q, k, v), rope = qkv, rope or Rope()
        head_dim = self.head_dim(q, heads)
        kv_heads = k.width // head_dim
        fits = kv_heads and heads % kv_heads == 0 and rope.turns.width <= head_dim
        self.require(fits, "head counts or rotary dimensions")
        self.position_work += 2 * q.width
        self.shape |= {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
        turns = [step.out for step in self.steps if isinstance(step, steps.Turns)]
        self._attentions += 1
        narrows = self._attentions == self.shape["layers"] and self.pooling != "mean"
        out, reach = self.buffer("attention", q.width), min(reach, _EVERYTHING)
        self.add(
            steps.Exchange(
                kept=(residual, *turns),
                gather=native.GATHERS[self.pooling if narrows else "every"],
                q=q,
                k=k,
                v=v,
                out=out,
                turns=rope.turns,
                halves=rope.halves,
                heads=heads,
                kv_heads=kv_heads,
                head_dim=head_dim,
                scale=head_dim**-0.5,
                behind=reach,
                ahead=0 if causal else reach,
            )
        )
        return out

    def dense(self, x: Buffer, name: str, activation: str = "identity") -> Buffer:
        """A layer of the head, as wide as its tensor."""
        rows = (1, *self.file.tensor(f"{name}.weight").shape)[-2]
        return self.project(Linear(x, name, rows, activation))[0]

    def pool(self, x: Buffer) -> None:
        """Ends the plan: pools the tokens, and applies the dense layers or the classifier."""
        if self.pooling == "mean":
            self.add(steps.Exchange(kept=(x,), gather=native.GATHERS["mean"]))
        if self.task == "rerank":
            if "cls.weight" in self.file.tensors:
                x = self.dense(x, "cls", "tanh")
            x = self.dense(x, "cls.output")
        for name in ("dense_2", "dense_3"):  # as llama.cpp numbers them
            if self.task == "embed" and f"{name}.weight" in self.file.tensors:
                has_tanh = self.file.get(self.key(f"{name}_tanh"), bool, False)
                x = self.dense(x, name, "tanh" if has_tanh else "identity")
        self.result = x
        self._lay_out_memory()

    def _lay_out_memory(self) -> None:
        """Layers take turns with two places, as one's keys are read while the next's are stored."""
        exchanges = {i: s for i, s in enumerate(self.steps) if isinstance(s, steps.Exchange)}
        every = exchanges.values()
        kept = max(sum(x.width for x in step.kept) for step in every) * 4 * native.TEXT_GROUP
        queries = max(step.heads * native.head_group_bytes(step.head_dim) for step in every)
        keys = max(step.kv_heads * native.head_group_bytes(step.head_dim) for step in every)
        for layer, (index, step) in enumerate(exchanges.items()):
            keys_at = kept + queries + layer % 2 * 2 * keys
            self.steps[index] = replace(
                step, queries_at=kept, keys_at=keys_at, values_at=keys_at + keys
            )
        self.group_bytes = kept + queries + 4 * keys
