"""A reply from the cache, or among others, equals a cold one; and little is read again."""

import random
from itertools import islice

import pytest

import atomic
from atomic.chat import reasoning
from atomic.generation.batch import Batch
from atomic.generation.sampling import SamplingParams
from support import tiny
from support.chats import AROUND_A_TURN, REWRITING, load, words


def user(text):
    return {"role": "user", "content": text}


def drawn(generation):
    """Every token and its exact probability."""
    return reasoning.join(generation.pieces or generation), list(generation.scores)


def start(model, messages, seed=0, max_tokens=12):
    settings = SamplingParams(seed=seed, max_tokens=max_tokens, think_budget=3)
    return model._generation(model._chat_prompt(messages, settings), settings, top_logprobs=2)


def read_by(generation):
    list(generation)
    return generation.statistics.prompt_tokens - generation.statistics.reused_tokens


@pytest.mark.parametrize("template", [tiny.CHATML, REWRITING], ids=["plain", "rewriting"])
def test_turns_retries_and_edits(talking_file, template):
    model = load(talking_file, template)
    cold = load(talking_file, template, cache_bytes=0, speculate=False)
    rng, messages = random.Random(0), [{"role": "system", "content": "be the best " * 9}]
    for seed in range(16):
        action = rng.choice(["turn", "turn", "retry", "edit"]) if seed else "turn"
        previous = messages[-1]["content"]
        if action == "turn":
            messages.append(user(words(rng, 15)))
        else:
            messages[-2:] = [messages[-2] if action == "retry" else user(words(rng, 15))]
            previous = messages[-2]["content"]
        generation = start(model, messages, seed)
        found = drawn(generation)
        assert found == drawn(start(cold, messages, seed))
        allowed = "" if action == "retry" else messages[-1]["content"] + previous
        figures = generation.statistics
        if seed:
            read = figures.prompt_tokens - figures.reused_tokens
            assert read <= len(allowed.encode()) + AROUND_A_TURN, (seed, action)
        messages.append({"role": "assistant", "content": found[0].text})


def test_questions_on_one_document(talking_file):
    model, document = load(talking_file), words(random.Random(0), 200)
    reads = [read_by(start(model, [user(f"{document} {q} " + "x" * 40)])) for q in "abc"]
    assert reads[0] > 900 and reads[2] < 70


def test_an_abandoned_prompt_or_reply_is_kept(talking_file):
    model, messages = load(talking_file), [user(words(random.Random(0), 200))]
    generation = start(model, messages)

    def interrupt():
        raise KeyboardInterrupt

    generation.on_pass = interrupt
    with pytest.raises(KeyboardInterrupt):
        list(generation)
    pieces = iter(second := start(model, messages))
    list(islice(pieces, 2))
    pieces.close()
    assert second.statistics.reused_tokens == generation.statistics.read_tokens > 0
    assert drawn(third := start(model, messages)) == drawn(start(load(talking_file), messages))
    assert third.statistics.reused_tokens > third.statistics.prompt_tokens - 15


def test_the_budget_holds_and_the_oldest_go_first(talking_file):
    rng, model = random.Random(0), load(talking_file)
    conversations = [[user(words(rng, 60))] for _ in range(12)]
    read_by(start(model, conversations[0]))
    budget = 4 * sum(model.cache._entries[0].memory.values())
    model = load(talking_file, cache_bytes=budget)
    for messages in conversations:
        read_by(start(model, messages))
        latest, *others = model.cache._entries
        held = {key: size for entry in others for key, size in entry.memory.items()}
        assert sum(size for key, size in held.items() if key not in latest.memory) <= budget
    assert read_by(start(model, conversations[-3])) < 15
    assert read_by(start(model, conversations[0])) > 250


def test_a_conversation_beyond_the_budget_stays_only_while_it_goes_on(talking_file):
    rng, model = random.Random(0), load(talking_file)
    small, other, large = ([user(words(rng, count))] for count in (20, 20, 380))
    read_by(start(model, small))
    budget = 5 * sum(model.cache._entries[0].memory.values()) // 2
    model = load(talking_file, cache_bytes=budget)
    reads = [read_by(start(model, each)) for each in (small, large, large)]
    assert reads[1] > 1500 and reads[2] < 15
    generation = start(model, other)
    generation.next_feed(1, alone=True)
    assert all(sum(entry.memory.values()) <= budget for entry in model.cache._entries)
    if model.engine.plan.page_bytes:  # then the large one is gone, and has displaced nothing
        assert read_by(start(model, small)) < 15


@pytest.mark.filterwarnings("ignore:the model starts to forget")
@pytest.mark.parametrize("limits", [{"window": 64}, {"cache_bytes": 1}])
def test_a_long_scratchpad_does_not_lose_the_question(talking_file, limits):
    model, asked = load(talking_file, REWRITING, **limits), [user(words(random.Random(0), 60))]
    endless = SamplingParams(seed=0, max_tokens=1300, logit_bias={257: -1000})
    list(model._answer(asked, endless))
    assert read_by(start(model, [*asked, {"role": "assistant", "content": "a"}, user("b")])) < 45


def test_a_batch_gives_each_its_own_reply(talking_file):
    rng, model = random.Random(0), load(talking_file)
    cold = load(talking_file, cache_bytes=0, speculate=False)
    asked = [[user(words(rng, rng.choice([2, 20, 90])))] for _ in range(12)]
    asked += asked[:4]
    generations = [start(model, each, seed, 5 + seed) for seed, each in enumerate(asked)]
    batch, waiting, ended = Batch(model.engine), list(generations), {}
    while waiting or batch.running:
        for generation in waiting[:2]:
            batch.add(waiting.pop(waiting.index(generation)))
        ended |= batch.step()
        if generations[1].statistics.tokens == 2:
            batch.cancel(generations[1])
    assert ended == dict.fromkeys(g for g in generations if g.ending != "cancelled")
    for seed, generation in enumerate(generations):
        if generation in ended:
            alone = start(cold, asked[seed], seed, 5 + seed)
            assert (reasoning.join(generation.pieces), list(generation.scores)) == drawn(alone)


def test_equal_prompts_in_a_batch_are_read_once(talking_file):
    model, messages = load(talking_file), [user(words(random.Random(0), 30))]
    batch, generations = Batch(model.engine), [start(model, messages, seed) for seed in range(3)]
    for generation in generations:
        batch.add(generation)
    while batch.running:
        batch.step()
    assert [g.statistics.reused_tokens > 140 for g in generations] == [False, True, True]


def test_one_failure_in_a_batch_harms_no_other(tiny_file):
    model = atomic.load(tiny_file(), threads=1)
    batch, (good, bad) = Batch(model.engine), [start(model, [user(text)]) for text in "ab"]
    bad._sampler._banned = list(range(model.engine.plan.vocabulary))
    batch.add(bad)
    batch.add(good)
    ended = {}
    while batch.running:
        ended |= batch.step()
    assert isinstance(ended[bad], atomic.ModelError) and ended[good] is None
    assert drawn(good) == drawn(start(model, [user("a")]))
