"""Continuous batching: which rows of which generations share a pass over the weights."""

import time
from collections.abc import Iterable, Mapping

from atomic.generation import speculation
from atomic.generation.generation import Generation
from atomic.generation.pass_costs import PassCosts
from atomic.runtime import Engine, Feed

_SLICE_SECONDS = 0.1  # of each pass go to prefill, while others wait for that pass
_LONG_SLICES = 4  # a longer prefill takes turns with other callers' decoding
_OLDEST_SHARE = 4  # one row in so many, so that short prompts cannot starve a long one


class Batcher:
    """Used by one thread at a time."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._costs = engine, PassCosts()
        self._decode_credit = 0.0  # seconds of passes without the long prefills

    def _prefill_rows(
        self, callers: Mapping[Generation, object], failures: dict[Generation, Exception]
    ) -> tuple[dict[Generation, int], bool]:
        """Shares out the rows, shortest prompt first; says if a long one holds up other callers."""
        left: dict[Generation, int] = {}
        for generation in callers:
            if generation.prefilling and not generation.follows(left):
                try:
                    left[generation] = generation.prefill_left
                except Exception as error:
                    failures[generation] = error
        if not left:
            return {}, False
        depth = max(generation.depth - rows for generation, rows in left.items())  # so far
        room = self._engine.batch_rows(depth, _SLICE_SECONDS)
        long = [generation for generation, rows in left.items() if rows > _LONG_SLICES * room]
        others = {
            callers[each]
            for each in callers
            if each not in long and (each in left or not each.prefilling)
        }
        if contended := any(others - {callers[generation]} for generation in long):
            if self._decode_credit > 0:
                left = {each: rows for each, rows in left.items() if each not in long}
                contended = False
        elif all(generation.prefilling for generation in callers):
            room = self._engine.most_rows(depth)
        shares = dict.fromkeys(left, 0)
        for oldest in list(left)[:1]:
            shares[oldest] = min(left[oldest], -(-room // _OLDEST_SHARE))
            room -= shares[oldest]
        for generation in sorted(left, key=left.__getitem__):
            more = min(room, left[generation] - shares[generation])
            shares[generation], room = shares[generation] + more, room - more
        return shares, contended

    def _drafts(
        self, generations: Iterable[Generation], failures: dict[Generation, Exception]
    ) -> dict[Generation, list[int]]:
        offers = {each: offer for each in generations if (offer := each.offer())}
        try:
            chosen = speculation.choose(list(offers.values()), self._costs)
        except Exception as error:
            failures |= dict.fromkeys(offers, error)
            return {}
        failures |= {each: offer.failure for each, offer in offers.items() if offer.failure}
        return dict(zip(offers, chosen, strict=True))

    def step(self, callers: Mapping[Generation, object]) -> dict[Generation, Exception]:
        """Runs one pass for generations, oldest first, each with whoever asked for it.

        Returns those that failed. Even a bug that one of them meets leaves the others running.
        """
        started, failures = time.perf_counter(), dict[Generation, Exception]()
        shares, contended = self._prefill_rows(callers, failures)
        decoding = [generation for generation in callers if not generation.prefilling]
        drafts = {} if shares else self._drafts(decoding, failures)
        feeds: dict[Generation, Feed] = {}
        for generation in callers:
            try:
                if generation in failures:
                    continue
                if not generation.prefilling:
                    feed = generation.decode_feed(drafts.get(generation, []))
                elif shares.get(generation):
                    feed = generation.prefill_feed(shares[generation])
                else:
                    continue
                if len(callers) > 1:  # here, a refusal of memory harms no other
                    feed.sequence.make_room(len(feed.tokens))
                feeds[generation] = feed
            except Exception as error:
                failures[generation] = error
        running = time.perf_counter()
        try:
            logits = self._engine.run(list(feeds.values()))
        except Exception as error:
            return failures | dict.fromkeys(feeds, error)
        if drafts and feeds:
            rows = sum(len(feed.tokens) for feed in feeds.values())
            self._costs.add(rows, time.perf_counter() - running)
        for generation, feed in feeds.items():
            try:
                generation.take(logits[: feed.wanted])
                if generation in shares and not generation.prefilling and len(callers) > 1:
                    generation.share()
            except Exception as error:
                failures[generation] = error
            logits = logits[feed.wanted :]
        seconds = time.perf_counter() - started
        self._decode_credit = seconds if contended else max(0, self._decode_credit - seconds)
        return failures
