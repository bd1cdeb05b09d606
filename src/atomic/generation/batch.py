"""Continuous batching: generations of one model that share each pass over the weights."""

from atomic.errors import AtomicError
from atomic.generation.generation import Generation
from atomic.runtime.engine import Engine, Feed

# While some replies are under way, prompts get about this much of each pass.
_SLICE_SECONDS = 0.1


class Batch:
    """Used by one thread. Generations may be added and cancelled between steps."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.running: list[Generation] = []

    def add(self, generation: Generation) -> None:
        self.running.append(generation)

    def cancel(self, generation: Generation) -> None:
        """What it has read stays in the prefix cache."""
        if generation in self.running:
            self.running.remove(generation)
            generation.close()

    def _feeds(self, failures: dict[Generation, AtomicError]) -> dict[Generation, Feed]:
        """A row or so of every reply, and slices of the prompts, oldest first."""
        live = [each for each in self.running if not each.ending]
        depth = max((each.depth for each in live if each.reading), default=0)
        if all(each.reading for each in live):
            room = self._engine.batch_rows(depth)
        else:
            room = self._engine.batch_rows(depth, _SLICE_SECONDS)
        feeds: dict[Generation, Feed] = {}
        for generation in live:
            if generation.reading and (room <= 0 or generation.follows(feeds)):
                continue
            try:
                feeds[generation] = feed = generation.next_feed(room, alone=len(live) == 1)
                feed.sequence.make_room(len(feed.tokens))  # here, a refusal harms no other
            except Exception as error:
                feeds.pop(generation, None)
                failures[generation] = self._failure(error)
                continue
            room -= len(feed.tokens) * generation.reading
        return feeds

    @staticmethod
    def _failure(error: Exception) -> AtomicError:
        """Even a bug that one generation meets must leave the others running."""
        if isinstance(error, AtomicError):
            return error
        failure = AtomicError(f"an internal error ({type(error).__name__}) ended this reply")
        failure.__cause__ = error
        return failure

    def step(self) -> dict[Generation, AtomicError | None]:
        """Runs one pass. Returns the generations that have ended, each with its error if any."""
        failures: dict[Generation, AtomicError] = {}
        feeds = self._feeds(failures)
        logits = self._engine.run(list(feeds.values()))
        for generation, feed in feeds.items():
            was_reading = generation.reading
            try:
                generation.take(logits[: feed.wanted])
                if was_reading and not generation.reading and len(self.running) > 1:
                    generation.share()
            except Exception as error:
                failures[generation] = self._failure(error)
            logits = logits[feed.wanted :]
        ended = {g: failures.get(g) for g in self.running if g.ending or g in failures}
        for generation in ended:
            self.cancel(generation)
        return ended
