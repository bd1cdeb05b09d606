"""Runs the probes, our engine and the peers in turn, so that a drift in speed falls on all."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from atomic import platform
from atomic.bench import speed
from atomic.bench.peers import Peer, PeerError, Timing
from atomic.bench.probes import Probes
from atomic.bench.roofline import Roofline
from atomic.bench.workload import Test
from atomic.runtime import Engine

Result = dict[str, Any]  # an element of `atomic bench --json`

_KEPT_SETTINGS = 2  # after the first repetition


def test_of(result: Result) -> Test:
    return Test(result["test"], result["tokens"], result["depth"], result["sequences"])


def _summary(speeds: list[float]) -> Result:
    return {"tok_s": median(speeds), "tok_s_min": min(speeds), "tok_s_max": max(speeds)}


class _PeerRuns:
    """A peer's runs of one test. Each setting that is still in has one for every repetition."""

    def __init__(self, peer: Peer, test: Test) -> None:
        self.name, self.test = peer.name, test
        self.lacks = peer.lacks(test)
        self.error = ""
        self.timings: dict[str, list[Timing]] = (
            {} if self.lacks else {setting: [] for setting in peer.settings}
        )

    def ranking(self) -> list[str]:
        return sorted(self.timings, key=lambda s: -median(r.tok_s for r in self.timings[s]))

    def beside(self, ours: list[float]) -> Result:
        """Its best setting, and the median ratio of each of our runs to its run beside it."""
        if self.lacks:
            return {"name": self.name, "error": self.lacks, "unsupported": True}
        if not self.timings:
            return {"name": self.name, "error": self.error}
        timings = self.timings[setting := self.ranking()[0]]
        theirs = [timing.tok_s for timing in timings]
        return {
            "name": self.name,
            "setting": setting,
            **_summary(theirs),
            "ratio": median(a / b for a, b in zip(ours, theirs, strict=True)),
            "peak_rss_bytes": max(timing.peak_rss_bytes for timing in timings),
            "weight_bytes": timings[0].weight_bytes,
        }


def _repeat(peer: Peer, tests: list[_PeerRuns]) -> None:
    """A setting that fails is out, and the peer has failed when all are."""
    for setting in peer.settings:
        if not (due := [runs for runs in tests if setting in runs.timings]):
            continue
        try:
            timings = peer.time([runs.test for runs in due], setting)
        except PeerError as error:
            for runs in due:
                runs.error = str(error)
                del runs.timings[setting]
        else:
            for runs, timing in zip(due, timings, strict=True):
                runs.timings[setting].append(timing)
    for runs in tests:
        runs.timings = {s: runs.timings[s] for s in runs.ranking()[:_KEPT_SETTINGS]}


class Comparison:
    def __init__(self, engine: Engine, peers: list[Peer], repetitions: int, profile: bool) -> None:
        self._engine, self._peers = engine, peers
        self._repetitions, self._profile = repetitions, profile
        self._probes = Probes(engine)

    def _group(self, tests: list[Test], on_repetition: Callable[[int], None]) -> list[Result]:
        """Tests that start from the same contexts."""
        starts = speed.contexts(self._engine, tests[0].depth, tests[0].sequences)
        timers = [speed.Timer(self._engine, test, starts) for test in tests]
        ours: list[list[float]] = [[] for _ in tests]
        theirs = {peer: [_PeerRuns(peer, test) for test in tests] for peer in self._peers}
        for repetition in range(self._repetitions):
            on_repetition(repetition)
            self._probes.run()
            for test, timer, speeds in zip(tests, timers, ours, strict=True):
                speeds.append(test.tokens * test.sequences / timer.seconds())
            for peer, runs in theirs.items():
                _repeat(peer, runs)
        return [
            {
                "test": test.kind,
                "tokens": test.tokens,
                "depth": test.depth,
                "sequences": test.sequences,
                "threads": self._engine.threads,
                **_summary(ours[i]),
                "first_token_seconds": test.tokens / median(ours[i]) if test.kind == "pp" else None,
                "state_bytes": timers[i].state_bytes,
                "peak_rss_bytes": platform.peak_rss(),
                "peers": [runs[i].beside(ours[i]) for runs in theirs.values()],
                **(timers[i].profile() if self._profile else {}),
            }
            for i, test in enumerate(tests)
        ]

    def _add_roofline(self, results: dict[Test, Result]) -> None:
        roofline = Roofline(self._engine.plan, self._probes.bandwidth, self._probes.int8_peak)
        for test, result in results.items():
            for peer in result["peers"]:
                roofline = roofline.raised_by(test, peer.get("tok_s_max", 0))
        for test, result in results.items():
            ceiling = roofline.ceiling(test)
            result["bandwidth_bytes_s"] = roofline.bandwidth
            result["int8_multiply_adds_s"] = roofline.int8_peak
            result["roofline_tok_s"] = ceiling
            for timed in (result, *result["peers"]):
                if "tok_s" in timed:
                    timed["roofline_share"] = ceiling and timed["tok_s"] / ceiling

    def run(self, tests: list[Test], progress: Callable[[str, int, int], None]) -> list[Result]:
        # The smallest go first, since a process's peak memory never falls.
        groups: dict[tuple[int, int], list[Test]] = {}
        for test in sorted(set(tests), key=lambda t: (t.sequences, t.depth, t.kind, t.tokens)):
            groups.setdefault((test.sequences, test.depth), []).append(test)
        results: dict[Test, Result] = {}
        total = len(groups) * self._repetitions

        def show(index: int, group: list[Test], repetition: int) -> None:
            label = f"{', '.join(test.label for test in group)} at depth {group[0].depth}"
            progress(label, index * self._repetitions + repetition, total)

        for index, group in enumerate(groups.values()):
            show(index, group, 0)
            results |= zip(group, self._group(group, partial(show, index, group)), strict=True)
        self._add_roofline(results)
        return [results[test] for test in tests]
