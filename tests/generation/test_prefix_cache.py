"""A reply from the cache, or among others, equals a cold one; and little is read again."""

import random
from array import array

import pytest

from atomic.generation import End, Logprob, Progress, Request, reply_of
from support import tiny
from support.chats import AROUND_A_TURN, REWRITING, load, user, words


def asking(messages, seed=0, max_tokens=12, **more):
    options = {"seed": seed, "max_tokens": max_tokens, "think_budget": 3}
    return Request(messages=list(messages), options=options, logprobs=2, **more)


def drawn(events):
    """The reply, and every token with its exact probability."""
    return reply_of(events), [each for each in events if isinstance(each, Logprob)]


def run(model, messages, *settings, **more):
    return [event for _, event in model.submit(asking(messages, *settings, **more))]


def prefilled(model, messages, **more):
    return run(model, messages, **more)[-1].usage.prefilled_tokens


def sizes(model):
    """Of each entry's parts, the latest first."""
    return [entry.sequence.memory for entry in model.cache._entries]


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
        found = drawn(run(model, messages, seed))
        assert found == drawn(run(cold, messages, seed))
        allowed = "" if action == "retry" else messages[-1]["content"] + previous
        if seed:
            read = found[0].usage.prefilled_tokens
            assert read <= len(allowed.encode()) + AROUND_A_TURN, (seed, action)
        messages.append({"role": "assistant", "content": found[0].text})


def test_questions_on_one_document(talking_file):
    model, document = load(talking_file), words(random.Random(0), 200)
    reads = [prefilled(model, [user(f"{document} {q} " + "x" * 40)]) for q in "abc"]
    assert reads[0] > 900 and reads[2] < 70


def test_an_abandoned_prefill_or_reply_is_kept(talking_file):
    model, messages = load(talking_file), [user(words(random.Random(0), 200))]
    with model.submit(asking(messages), streamed=True) as job:
        ((_, first),) = job.take()
    assert 0 < first.done < first.total
    with model.submit(asking(messages), streamed=True) as job:
        events = (event for _, event in job)
        assert next(events).total == first.total - first.done
        next(each for each in events if not isinstance(each, Progress))
    assert drawn(third := run(model, messages)) == drawn(run(load(talking_file), messages))
    assert third[-1].usage.prefilled_tokens < 15


def test_owners_do_not_share_the_cache(talking_file):
    model, messages = load(talking_file), [user(words(random.Random(0), 60))]
    cached = [run(model, messages, owner=key)[-1].usage.cached_tokens for key in "abab"]
    assert cached[:2] == [0, 0] and min(cached[2:]) > 250
    together = model.submit(*(asking(messages, owner=key) for key in "cd"))
    assert [each.usage.cached_tokens for _, each in together if isinstance(each, End)] == [0, 0]


def test_the_budget_holds_and_the_oldest_go_first(talking_file):
    rng, model = random.Random(0), load(talking_file)
    conversations = [[user(words(rng, 60))] for _ in range(12)]
    prefilled(model, conversations[0])
    budget = 4 * sum(sizes(model)[0].values())
    model = load(talking_file, cache_bytes=budget)
    for messages in conversations:
        prefilled(model, messages)
        latest, *others = sizes(model)
        held = {key: size for entry in others for key, size in entry.items()}
        assert sum(size for key, size in held.items() if key not in latest) <= budget
    assert prefilled(model, conversations[-3]) < 15
    assert prefilled(model, conversations[0]) > 250


def test_a_conversation_beyond_the_budget_stays_only_while_it_goes_on(talking_file):
    rng, model = random.Random(0), load(talking_file)
    small, other, large = ([user(words(rng, count))] for count in (20, 20, 380))
    prefilled(model, small)
    budget = 5 * sum(sizes(model)[0].values()) // 2
    model = load(talking_file, cache_bytes=budget)
    reads = [prefilled(model, each) for each in (small, large, large)]
    assert reads[1] > 1500 and reads[2] < 15
    model.cache.resume(array("i", model.preparer.prompt(asking(other)).ids))
    assert all(sum(entry.values()) <= budget for entry in sizes(model))
    if model.engine.plan.page_bytes:  # then the large one is gone, and has displaced nothing
        assert prefilled(model, small) < 15


@pytest.mark.filterwarnings("ignore:the model starts to forget")
@pytest.mark.parametrize("limits", [{"window": 64}, {"cache_bytes": 1}])
def test_a_long_scratchpad_does_not_lose_the_question(talking_file, limits):
    model, asked = load(talking_file, REWRITING, **limits), [user(words(random.Random(0), 60))]
    model.chat(asked, seed=0, max_tokens=1300, logit_bias={257: -1000})
    assert prefilled(model, [*asked, {"role": "assistant", "content": "a"}, user("b")]) < 45


def test_a_batch_gives_each_its_own_reply(talking_file):
    rng, model = random.Random(0), load(talking_file, parallel=7)
    cold = load(talking_file, cache_bytes=0, speculate=False)
    asked = [[user(words(rng, rng.choice([2, 20, 90])))] for _ in range(12)]
    asked += asked[:4]
    events = [[] for _ in asked]
    with model.submit(streamed=True) as job:
        while job.unfinished or job.count < len(asked):
            for seed in range(job.count, min(job.count + 2, len(asked))):
                job.add(asking(asked[seed], seed, 5 + seed))
            for number, event in job.take():
                events[number].append(event)
    for seed, messages in enumerate(asked):
        assert drawn(events[seed]) == drawn(run(cold, messages, seed, 5 + seed))


def test_equal_prompts_in_a_batch_are_prefilled_once(talking_file):
    job = load(talking_file).submit(asking([user(words(random.Random(0), 30))], n=3))
    cached = {number: each.usage.cached_tokens for number, each in job if isinstance(each, End)}
    assert [cached[number] > 140 for number in range(3)] == [False, True, True]
