"""Speculative decoding: which draft tokens a pass verifies.

A draft only decides which rows are computed. Every token is still drawn from the model's own
logits, so neither the drafts nor the timings that choose their number can change a reply.
"""

import heapq
import time
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from atomic.generation.drafters import MOST_DRAFTS, PRIOR, Drafter, NgramDrafter
from atomic.generation.pass_costs import MOST_ROWS, PassCosts
from atomic.plan import Plan

_PRIOR_WEIGHT = 6  # in draft tokens
_MEMORY = 40  # draft tokens at one level
_SURE = 0.8  # n-grams that are right so often leave a drafter nothing to earn
_LOOK_AHEAD = 4  # rows, over which the next one's cost is spread


class _Source:
    """A drafter, with how often it has been right and how long it takes."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.seconds = 0.0  # for a draft token
        self.outlook = PRIOR[-1]  # the chance of a token that it has not drafted yet
        self._right = list(PRIOR)
        self._weight = [_PRIOR_WEIGHT] * len(PRIOR)
        self._predicted: list[tuple[int, int]] = []  # also those that were not worth verifying

    def drafts(self, history: "array[int]") -> Iterator[tuple[int, float]]:
        """Yields tokens, each with the chance that it is right if those before it are."""
        started, self._predicted = time.perf_counter(), []
        for token, level in self.drafter.drafts(history):
            # A running average that neither a stall nor a draft model's prefill upsets.
            seconds = min(time.perf_counter() - started, 2 * self.seconds + 1e-4)
            self.seconds += 0.2 * (seconds - self.seconds)
            self._predicted.append((token, level))
            yield token, self._right[level]
            started = time.perf_counter()

    def learn(self, drawn: "array[int]") -> None:
        if not self._predicted:  # so that a drafter that lost its turn gets another
            self.outlook += (PRIOR[-1] - self.outlook) / _MEMORY / 4
        for token, (draft, level) in zip(drawn, self._predicted, strict=False):
            self._weight[level] = min(self._weight[level] + 1, _MEMORY)
            self._right[level] += ((token == draft) - self._right[level]) / self._weight[level]
            self.outlook += ((token == draft) - self.outlook) * 2 / _MEMORY
            if token != draft:
                break
        self._predicted = []


class Speculator:
    """One reply's draft tokens: from n-grams or from a drafter, whichever is likelier."""

    def __init__(self, drafter: Drafter | None, plan: Plan) -> None:
        self.drafter = drafter
        self._ngrams = _Source(NgramDrafter())
        self._learnt = _Source(drafter) if drafter else None
        self._is_recurrent = bool(plan.state_floats)

    def drafts(
        self, history: "array[int]", offer: "Offer", prices: "_Prices"
    ) -> Iterator[tuple[int, float]]:
        """Yields tokens while the next one promises to pay for its drafting and its row."""
        drafts, learnt = self._ngrams.drafts(history), self._learnt
        first = next(drafts, (0, 0.0))
        if learnt and first[1] < _SURE and learnt.outlook > prices.of_next(learnt.seconds):
            others = learnt.drafts(history)
            if (other := next(others, (0, 0.0)))[1] >= first[1]:
                for draft in chain([other], others):
                    yield draft
                    if offer.reach * learnt.outlook < prices.of_next(learnt.seconds):
                        break
                return
        yield from chain([first], drafts)

    def offer(self, history: "array[int]", pending_rows: int, most: int) -> "Offer":
        """`pending_rows` are in the pass already, and `most` draft tokens may follow them."""
        return Offer(self, history, pending_rows, min(most, MOST_DRAFTS), self._is_recurrent)

    def learn(self, drawn: "array[int]") -> None:
        for source in filter(None, (self._ngrams, self._learnt)):
            source.learn(drawn)


class Offer:
    """The draft tokens of one reply for one pass."""

    def __init__(
        self, speculator: Speculator, history: "array[int]", rows: int, most: int, recurrent: bool
    ) -> None:
        self.speculator, self.history, self.rows, self.most = speculator, history, rows, most
        self.tokens: list[int] = []
        self.reach = 1.0  # the chance that all of them are right
        self.failure: Exception | None = None  # of its drafter
        self._recurrent, self._accepted = recurrent, 0.0

    @property
    def rows_again(self) -> float:
        """Recurrent state is fed its rows again after a wrong draft. So many are to be expected."""
        return self._recurrent * (1 - self.reach) * (self.rows + self._accepted)

    def add(self, token: int, chance: float) -> None:
        self.tokens.append(token)
        self.reach *= chance
        self._accepted += self.reach


class _Prices:
    """The pass that is being filled, and the best that it has been."""

    def __init__(self, costs: Sequence[float], offers: Sequence[Offer]) -> None:
        self._costs = costs
        self.rows = sum(offer.rows for offer in offers)
        self.tokens = float(len(offers))  # to be expected
        self.rate = self.tokens / costs[self.rows]

    def _row_seconds(self) -> float:
        ahead = min(self.rows + _LOOK_AHEAD, MOST_ROWS)
        return min(
            (self._costs[rows] - self._costs[self.rows]) / (rows - self.rows)
            for rows in range(self.rows + 1, ahead + 1)
        )

    def of_next(self, seconds: float) -> float:
        """Returns the chance that one more draft token needs, if it takes so long to draft."""
        return (self._row_seconds() + seconds) * self.rate

    def add(self, reach: float, rows_again: float) -> bool:
        """Adds a row. Returns whether the pass is now at its best."""
        self.rows, self.tokens = self.rows + 1, self.tokens + reach
        again = rows_again and rows_again * self._row_seconds()
        rate = self.tokens / (self._costs[self.rows] + again)
        self.rate, before = max(self.rate, rate), self.rate
        return rate > before


def choose(offers: Sequence[Offer], costs: PassCosts) -> list[list[int]]:
    """Returns each reply's draft tokens: those that promise the pass the most tokens a second.

    The likeliest draft of any reply goes first. Now and then there are none, to time a plain pass.
    """
    counts = [0] * len(offers)
    if 0 < (rows := sum(offer.rows for offer in offers)) < MOST_ROWS - 1 and costs.knows(rows):
        prices = _Prices(costs.seconds, offers)
        drafts = [islice(o.speculator.drafts(o.history, o, prices), o.most) for o in offers]
        heap: list[tuple[float, int, int, float]] = []

        def draft_next(index: int) -> None:
            try:
                token, chance = next(drafts[index], (0, 0.0))
            except Exception as error:  # such as a refusal of memory for a draft model
                offers[index].failure = error
                return
            if (reach := offers[index].reach * chance) > prices.of_next(0) / 2:
                heapq.heappush(heap, (-reach, index, token, chance))

        for index in range(len(offers)):
            draft_next(index)
        while heap and prices.rows < MOST_ROWS - 2:
            _, index, token, chance = heapq.heappop(heap)
            offers[index].add(token, chance)
            if prices.add(offers[index].reach, sum(offer.rows_again for offer in offers)):
                counts = [len(offer.tokens) for offer in offers]
            draft_next(index)
    return [offer.tokens[:count] for offer, count in zip(offers, counts, strict=True)]
