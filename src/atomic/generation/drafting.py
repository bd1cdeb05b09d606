"""Chooses and loads what a model drafts with, besides n-grams."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from atomic.errors import ModelError, Notice
from atomic.generation import trained_drafter
from atomic.generation.drafters import Drafter, ModelDrafter
from atomic.generation.prefix_cache import PrefixCache
from atomic.generation.trained_drafter import TrainedDrafter, TrainedHead
from atomic.models import drafter
from atomic.plan import KVOptions, Plan, reveal_layers
from atomic.platform.locks import importing
from atomic.runtime import Engine, plan_that_fits
from atomic.store import drafters
from atomic.store.gguf import GGUF
from atomic.text import Tokenizer, tokenizer_of

_Head = tuple[Plan, Callable[[Engine, Engine, str], Drafter]]


class Drafting:
    """It is made before the model's engine, whose plan it may change, and started after it."""

    def __init__(self, plan: Plan, named: Path | None, attached: Path | None = None) -> None:
        """`attached` came with the model. A published head yields to a trained drafter."""
        self.path: Path | None = None  # of the file that drafts
        self.is_named = named is not None
        self.parts: list[Engine | PrefixCache] = []  # to close
        self.cache_bytes = 0  # that it has taken of the prefix cache's
        self._make: Callable[[str], Drafter] | None = None
        self._small: GGUF | None = None
        self._trained: list[GGUF] = []
        self._head: _Head | None = None
        kind = drafter.kind_of(plan)
        for path in [named] if named else drafters.of_kind(kind):
            with self._unless_named():
                if (file := GGUF(path)).architecture == drafter.ARCHITECTURE or not named:
                    trained_drafter.check_kind(file, kind)
                    self._trained.append(file)
                elif head := _published_head(file, plan):
                    self._head = head
                else:
                    self._small = file
        if attached and not named:
            with self._unless_named():
                self._head = _published_head(GGUF(attached), plan)
        if not (named or self._head):
            with self._unless_named():
                self._head = _published_head(plan.file, plan)
        if self._trained or self._head:
            reveal_layers(
                plan, drafter.depths_of(plan) if self._trained else [plan.shape["layers"]]
            )

    @contextmanager
    def _unless_named(self) -> Iterator[None]:
        """A drafter that nobody asked for must not keep the model from running."""
        try:
            yield
        except ModelError as error:
            if self.is_named:
                raise
            warnings.warn(f"a drafter is left out: {error}", Notice, stacklevel=2)

    def start(self, model: Engine, tokenizer: Tokenizer | None, pack: bool, cache: int) -> None:
        if file := self._small:
            engine = _small_model(model, tokenizer, file, pack)
            self.path, self.cache_bytes = file.path, cache // 4
            self.parts = [engine, own := PrefixCache(engine.plan, self.cache_bytes)]
            self._make = partial(ModelDrafter, engine, own)
        best = trained_drafter.LEAST_LIKENESS
        for file in self._trained:
            with self._unless_named():
                head = TrainedHead(file, model)
                if (likeness := head.likeness()) > best:
                    best, self.path, self.parts = likeness, file.path, [head.engine]
                    self._make = partial(TrainedDrafter, head)
                elif self.is_named:
                    ours = f"{model.plan.file.path}, which has other weights"
                    raise trained_drafter.for_another_model(file, "", ours)
        if self._head and not self._make:
            plan, make = self._head
            self.path, self.parts = (
                plan.file.path,
                [engine := Engine(plan, model.workers, None, model)],
            )
            self._make = partial(make, engine, model)
            plan.file.tensors = {}  # some may be copies, which are packed now
        self._small, self._trained, self._head = None, [], None

    def __call__(self, owner: str) -> Drafter | None:
        """Returns the drafter for one reply, if there is more than n-grams."""
        return self._make(owner) if self._make else None


def _published_head(file: GGUF, model: Plan) -> _Head | None:
    """Returns the head that is the file, or that lies in the model's own."""
    if file.architecture not in ("gemma4-assistant", "qwen35", "qwen35moe"):
        return None
    with importing:
        from atomic.generation.head_drafters import AssistantDrafter, NextnDrafter

        if file.architecture == "gemma4-assistant":
            from atomic.models import gemma4_assistant

            return gemma4_assistant.plan_for(file, model), AssistantDrafter
        from atomic.models import nextn
    if file is model.file:
        return (nextn.plan_for(file, model), NextnDrafter) if nextn.prefix_in(file, model) else None
    if any(name.startswith("blk.0.") for name in file.tensors):  # a whole model
        return None
    sizes = file.architecture, file.count(f"{file.architecture}.embedding_length")
    if sizes != (model.file.architecture, model.shape["width"]) or not nextn.prefix_in(file, model):
        raise file.error(
            f"this is the draft head of another model (Qwen3.5, {sizes[1]:,} wide) than "
            f"{model.file.path}; use the head that was published with that one"
        )
    return nextn.plan_for(file, model), NextnDrafter


def _small_model(model: Engine, tokenizer: Tokenizer | None, file: GGUF, pack: bool) -> Engine:
    plan = plan_that_fits(file, pack, KVOptions(model.plan.kv.type))
    ours, theirs = (
        t and t.vocabulary.tokens for t in (tokenizer, tokenizer_of(file, plan.vocabulary))
    )
    if ours != theirs or plan.vocabulary != model.plan.vocabulary:
        raise ModelError(
            f"the draft {file.path} has another vocabulary than {model.plan.file.path}; "
            "use a smaller model of the same family"
        )
    return Engine(plan, model.workers, plan.context)
