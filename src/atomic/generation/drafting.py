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
from atomic.runtime import Engine, plan_that_fits
from atomic.store import drafters
from atomic.store.gguf import GGUF
from atomic.text import Tokenizer, tokenizer_of


class Drafting:
    """It is made before the model's engine, whose plan it may change, and started after it."""

    def __init__(self, plan: Plan, named: Path | None) -> None:
        self.path: Path | None = None  # of the file that drafts
        self.is_named = named is not None
        self.parts: list[Engine | PrefixCache] = []  # to close
        self.cache_bytes = 0  # that it has taken of the prefix cache's
        self._make: Callable[[str], Drafter] | None = None
        self._small: GGUF | None = None
        self._trained: list[GGUF] = []
        kind = drafter.kind_of(plan)
        for path in [named] if named else drafters.of_kind(kind):
            with self._unless_named():
                if (file := GGUF(path)).architecture == drafter.ARCHITECTURE or not named:
                    trained_drafter.check_kind(file, kind)
                    self._trained.append(file)
                else:
                    self._small = file
        if self._trained:
            reveal_layers(plan, drafter.depths_of(plan))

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
        self._small, self._trained = None, []

    def __call__(self, owner: str) -> Drafter | None:
        """Returns the drafter for one reply, if there is more than n-grams."""
        return self._make(owner) if self._make else None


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
