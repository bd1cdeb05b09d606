"""Speculation never changes a reply."""

import random
from array import array
from functools import partial
from itertools import repeat

import numpy as np
import pytest

import atomic
from atomic.generation import Request, drafters, reply_of, speculation
from atomic.generation.pass_costs import PassCosts
from support import families, tiny

PROMPT = "the cat and the hat and the cat"
OPTIONS = [
    {"temperature": 0},
    {"seed": 1, "temperature": 1.0, "repeat_penalty": 1.2, "frequency_penalty": 0.1},
    {"seed": 2, "stop": ["a", "he"]},
]


def tokens_of(model, **options):
    job = model.submit(Request(prompt=PROMPT, options={"max_tokens": 150} | options))
    *_, end = events = [event for _, event in job]
    ids = model.tokenizer.encode(PROMPT) + end.tokens
    return (ids, reply_of(events).text, end.cause), end.usage


class Oracle(drafters.Drafter):
    """Knows the reply, and errs at random."""

    def __init__(self, truth, _owner):
        self.truth, self.random = truth, random.Random(0)

    def drafts(self, history):
        for token in [*self.truth[len(history) :], 1, 2, 3][: self.random.randint(0, 12)]:
            yield (token if self.random.random() < 0.85 else 7), 0


@pytest.mark.filterwarnings("ignore:the model starts to forget")
@pytest.mark.parametrize("limits", [{}, {"context": 90}, {"window": 30, "kv": "q8_0"}])
def test_right_and_wrong_drafts(talking_file, every_draft, limits):
    plain = atomic.load(talking_file, threads=1, speculate=False, cache_bytes=0, **limits)
    model, accepted, drafted = atomic.load(talking_file, threads=1, **limits), 0, 0
    for options in OPTIONS:
        expected, figures = tokens_of(plain, **options)
        assert not figures.draft_tokens
        oracle = partial(Oracle, expected[0])
        model.scheduler.shared = model.scheduler.shared._replace(drafter=oracle)
        found, figures = tokens_of(model, **options)
        assert found == expected
        accepted, drafted = accepted + figures.accepted_tokens, drafted + figures.draft_tokens

        ids = array("i", expected[0])  # what the cache kept is free of wrong drafts
        kept = atomic.Session(model.engine, model.cache.resume(ids).sequence)
        assert len(kept.tokens) >= len(model.tokenizer.encode(PROMPT))
        rest = [*ids[len(kept.tokens) :], 1][: 90 - len(kept.tokens)]
        if rest:
            assert (kept.feed(rest) == plain.session().feed(kept.tokens)).all()
    assert 10 < accepted < drafted


@pytest.mark.parametrize("draft", ["itself", "mamba", "lfm2"])
def test_a_draft_model(talking_file, every_draft, tmp_path, draft):
    path = talking_file if draft == "itself" else families.write_talking(tmp_path / "d", draft)
    plain = atomic.load(talking_file, threads=1, speculate=False)
    model = atomic.load(talking_file, threads=2, draft=path)
    for options in reversed(OPTIONS):
        found, figures = tokens_of(model, max_tokens=60, **options)
        assert found == tokens_of(plain, max_tokens=60, **options)[0]
    assert figures.draft_tokens
    assert (figures.accepted_tokens > 0.8 * figures.completion_tokens) == (draft == "itself")


def test_a_drafter_shares_the_samplers_noise(tiny_file, every_draft):
    model = atomic.load(tiny_file(), threads=1, draft=tiny_file())
    usage = tokens_of(model, seed=1, temperature=1.25, top_p=1)[1]
    assert usage.accepted_tokens > 0.5 * usage.completion_tokens > 20


def test_one_seed_gives_each_prompt_its_own_noise(tiny_file):
    prompts = [f"number {i}" for i in range(30)]
    replies = atomic.load(tiny_file()).generate_batch(
        prompts + prompts[:1], seed=1, temperature=1e9, top_p=1, max_tokens=1, logprobs=0
    )
    tokens = [each.token for reply in replies for each in reply.logprobs]
    assert len(set(tokens)) > 20 and tokens[0] == tokens[-1]


def test_a_draft_with_another_vocabulary_is_refused(tiny_file, tmp_path):
    renamed = tiny.llama()
    renamed.keys["tokenizer.ggml.tokens"][258] = "<thought>"
    for draft in (tiny_file("atomic"), renamed.write(tmp_path / "d.gguf")):
        with pytest.raises(atomic.ModelError, match="another vocabulary"):
            atomic.load(tiny_file(), draft=draft)
    with pytest.raises(atomic.InputError, match="only for speculation"):
        atomic.load(tiny_file(), draft=tiny_file(), speculate=False)


def test_repeats_continue_the_latest_longest_match():
    rng, history, drafter = random.Random(0), array("i"), drafters.NgramDrafter()
    for _ in range(200):
        history.extend(rng.choices([5, 0xD800, 70_000], k=rng.randint(1, 3)))
        matches = [
            (length, end)
            for end in range(1, len(history))
            for length in range(1, min(end, 13) + 1)
            if history[end - length : end] == history[-length:]
        ]
        drafts = list(drafter.drafts(history))
        assert bool(drafts) == bool(matches)
        if matches:
            length, end = max(matches)
            assert drafts[0] == (history[end], length - 1)
            assert [t for t, _ in drafts] == (history[end:] * 23)[:23].tolist()


class Simulation:
    """Replies that repeat, on a machine whose passes take `seconds(rows)`, give or take."""

    def __init__(self, plan, seconds, drafters=(None,)):
        self.seconds, self.costs, self.random = seconds, PassCosts(), random.Random(0)
        self.speculators = [speculation.Speculator(drafter, plan) for drafter in drafters]
        self.histories = [array("i", [1, 2, 3] * 10) for _ in drafters]

    def run(self, next_token):
        """Returns each reply's mean number of drafts, once the policy has settled."""
        counts = []
        for _ in range(300):
            pairs = list(zip(self.speculators, self.histories, strict=True))
            offers = [speculator.offer(history, 1, 100) for speculator, history in pairs]
            chosen = speculation.choose(offers, self.costs)
            for (speculator, history), drafts in zip(pairs, chosen, strict=True):
                before = len(history)
                for draft in [*drafts, None]:
                    history.append(next_token(history))
                    if history[-1] != draft:
                        break
                speculator.learn(history[before:])
            rows = len(chosen) + sum(map(len, chosen))
            self.costs.add(rows, self.seconds(rows) * self.random.lognormvariate(0, 0.1))
            counts.append(list(map(len, chosen)))
        return np.mean(counts[150:], 0)


@pytest.mark.parametrize(
    ("right", "row_cost", "least", "most"),
    [(1, 0.05, 10, 23), (0, 0.3, 0, 0.1), (1, 1.5, 0, 0.5)],
)
def test_the_number_of_drafts_follows_their_worth(tiny_file, right, row_cost, least, most):
    simulation = Simulation(atomic.load(tiny_file()).engine.plan, lambda n: 1 + row_cost * (n - 1))
    (count,) = simulation.run(lambda text: text[-3] if right else simulation.random.randrange(50))
    assert least <= count <= most


class Coin(drafters.Drafter):
    """Drafts token 0, which comes as often as it says."""

    def drafts(self, history):
        return repeat((0, drafters.level_of(0.6)))


@pytest.mark.parametrize(
    ("free_rows", "replies", "each"), [(3, 1, 2), (5, 1, 4), (4, 2, 1), (4, 8, 0)]
)
def test_drafts_fill_the_rows_that_are_free(tiny_file, free_rows, replies, each):
    plan = atomic.load(tiny_file()).engine.plan
    simulation = Simulation(plan, lambda n: max(1, n / free_rows), [Coin()] * replies)
    counts = simulation.run(lambda text: (simulation.random.random() > 0.6) * len(text))
    assert counts.mean() == pytest.approx(each, abs=0.7)


def test_sure_ngrams_spare_the_drafter(tiny_file):
    calls = []

    class Counted(Coin):
        def drafts(self, history):
            calls.append(len(history))
            return super().drafts(history)

    simulation = Simulation(atomic.load(tiny_file()).engine.plan, lambda n: 1 + n / 20, [Counted()])
    assert simulation.run(lambda text: text[-3])[0] > 10
    assert len(calls) < 5


def test_a_drafter_that_fails_leaves_the_other_replies_their_drafts(tiny_file):
    class Broken(drafters.Drafter):
        def drafts(self, history):
            raise MemoryError

    plan, costs = atomic.load(tiny_file()).engine.plan, PassCosts()
    costs.add(2, 1)
    speculators = [speculation.Speculator(drafter, plan) for drafter in (Broken(), Coin())]
    offers = [speculator.offer(array("i", [1, 2]), 1, 5) for speculator in speculators]
    assert [bool(drafts) for drafts in speculation.choose(offers, costs)] == [False, True]
    assert [type(offer.failure) for offer in offers] == [MemoryError, type(None)]
