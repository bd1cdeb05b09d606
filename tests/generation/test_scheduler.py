"""Threads and coroutines share passes fairly, and each gets the reply that it would get alone."""

import asyncio
import random
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import atomic
from atomic.generation import Failure, Progress, Request, reply_of
from atomic.generation.sampling import Sampler
from support.chats import load, user, words

ENDLESS = {"logit_bias": {257: -1000}, "seed": 0}
SHORT = {"max_tokens": 40, "logprobs": 1} | ENDLESS


@pytest.fixture
def model(tiny_file):
    with atomic.load(tiny_file(), threads=1) as model:
        yield model


@pytest.fixture
def passes(model, monkeypatch):
    """How many sequences each pass has had."""
    counts, run = [], model.engine.run
    monkeypatch.setattr(model.engine, "run", lambda feeds: counts.append(len(feeds)) or run(feeds))
    return counts


def exactly(replies):
    return [(reply, reply.logprobs) for reply in replies]


async def follow(job):
    while job.unfinished:
        await job.atake()


def together(model, chats, how):
    async def gathered():
        return await asyncio.gather(*(model.achat(chat, **SHORT) for chat in chats))

    if how == "threads":
        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(lambda chat: model.chat(chat, **SHORT), chats))
    return model.chat_batch(chats, **SHORT) if how == "batch" else asyncio.run(gathered())


@pytest.mark.parametrize("how", ["batch", "threads", "asyncio"])
def test_each_gets_its_own_reply(talking_file, how):
    rng, cold = random.Random(0), load(talking_file, cache_bytes=0, speculate=False)
    chats = [[user(words(rng, rng.choice([2, 20, 60])))] for _ in range(12)]
    found = together(load(talking_file, parallel=5), chats, how)
    assert exactly(found) == exactly(cold.chat(chat, **SHORT) for chat in chats)


def test_a_batch_fills_its_slots_and_no_more(model, passes):
    model.scheduler.slots = 4
    model.generate_batch(list("abcdefghi"), max_tokens=5, **ENDLESS)
    assert max(passes) == 4 and len(passes) == 15


def test_a_thread_joins_the_passes_of_another(model, passes):
    model.scheduler.shared = model.scheduler.shared._replace(drafter=None)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: [model.chat([user("b")], **SHORT) for _ in range(3)])
        while not other.done():
            model.chat([user("a")], **SHORT)
    assert other.result() and max(passes) == 2


def test_a_short_request_overtakes_a_long_prefill(model, monkeypatch):
    monkeypatch.setattr(model.engine, "batch_rows", lambda *_: 12)
    start = words(random.Random(0), 12)  # as a shared system prompt
    long, short = (
        model.submit(
            Request(prompt=start + rest, options={"max_tokens": 9} | ENDLESS), streamed=True
        )
        for rest in ("ab " * 600, "?")
    )
    ends, run = [], model.engine.run

    async def both():
        await asyncio.gather(follow(long), follow(short))

    def run_once_both_are_there(feeds):
        while not ends and model.scheduler.running_count() + model.scheduler.waiting_count() < 2:
            time.sleep(0.01)
        rows.extend(len(feed.tokens) for feed in feeds)
        return run(feeds)

    rows = []
    monkeypatch.setattr(model.engine, "run", run_once_both_are_there)
    model.scheduler.on_end = lambda end: ends.append((end.usage.prompt_tokens, sum(rows)))
    asyncio.run(both())
    (first, rows_by_then), (second, _) = ends
    assert first < 70 and second > 1800 and rows_by_then < 300


def test_a_prefill_is_cut_by_the_depth_that_it_has_reached(model, monkeypatch):
    """By the prompt's whole length, its passes would be too short for the engine to time."""
    monkeypatch.setattr(model.engine, "batch_rows", lambda depth, *_: 200 - depth // 10)
    job = model.submit(Request(prompt="x" * 1500, options={"max_tokens": 1}), streamed=True)
    assert [event.done for _, event in job if isinstance(event, Progress)][:2] == [200, 380]


def test_short_prompts_do_not_starve_a_long_one(model, monkeypatch):
    monkeypatch.setattr(model.engine, "batch_rows", lambda *_: 12)
    options, done = {"max_tokens": 1}, []
    with model.submit(Request(prompt="x" * 120, options=options), streamed=True) as job:
        for count in range(40):
            job.add(Request(prompt=f"{count:012}", options=options))
            done += [e.done for number, e in job.take() if not number and isinstance(e, Progress)]
    assert done[-1] == 120


def test_streams_that_nobody_reads_hold_no_slot(model):
    async def abandon():
        streams = [model.achat([user(text)], stream=True, **ENDLESS) for text in "ab"]
        for stream in streams:
            await anext(stream)
        reply = await model.achat([user("c")], **SHORT)
        assert model.scheduler.running_count() == 2  # paused, far short of the context
        for stream in streams:
            await stream.aclose()
        return reply

    model.scheduler.slots = 2
    unread = [model.generate(text, **ENDLESS) for text in "abc"]
    assert all(map(next, unread))
    del unread
    assert asyncio.run(abandon()) == model.chat([user("c")], **SHORT)
    assert model.scheduler.running_count() == 0


def test_cancelling_a_coroutine_stops_its_reply(model):
    ends, ended = [], threading.Event()
    model.scheduler.on_end = lambda end: ends.append(end.cause) or ended.set()

    async def cancel():
        pieces = await model.achat([user("a")], stream=True, **ENDLESS)
        await anext(pieces)
        await pieces.aclose()

    asyncio.run(cancel())
    assert ended.wait(60) and ends == ["cancelled"]


def request_for(prompt, tokens=None):
    return Request(prompt=prompt, options={"max_tokens": tokens} | ENDLESS)


def test_a_batch_does_not_keep_the_only_slot(model):
    model.scheduler.slots, ends, run = 1, [], model.engine.run
    model.scheduler.on_end = lambda end: ends.append(end.usage.prompt_tokens)
    jobs = [model.submit(*[request_for("a", 2)] * 9), model.submit(request_for("bb", 2))]
    both_wait = threading.Event()
    model.engine.run = lambda feeds: both_wait.wait(60) and run(feeds)

    async def both():
        asyncio.get_running_loop().call_soon(asyncio.get_running_loop().call_soon, both_wait.set)
        await asyncio.gather(*map(follow, jobs))

    asyncio.run(both())
    assert ends == [1, 2] + [1] * 8


def test_a_job_that_is_closed_during_the_last_pass_of_another_is_stopped(model):
    stream, run = model.submit(request_for("a"), streamed=True), model.engine.run
    stream.take()
    model.engine.run = lambda feeds: stream.close() or run(feeds)
    assert reply_of(event for _, event in model.submit(request_for("b", 1)).take()).usage
    assert model.scheduler.running_count() == 0


def test_closing_a_job_wakes_its_caller(model):
    job, run = model.submit(request_for("a", 1), request_for("b")), model.engine.run

    async def wait():
        await job.atake()
        model.engine.run = lambda feeds: job.close() or run(feeds)
        await asyncio.wait_for(job.atake(), 20)

    asyncio.run(wait())
    assert not job.unfinished and not model.scheduler.running_count()


def test_a_closed_job_has_nothing_left_to_wait_for(model):
    job, ended = model.submit(request_for("a", 1), request_for("b", 9)), threading.Event()
    model.scheduler.on_end = lambda end: end.usage.completion_tokens == 9 and ended.set()
    asyncio.run(job.atake())
    assert ended.wait(60)
    job.close()
    job.take()
    assert job.unfinished == 0


def test_a_finished_job_is_freed_without_being_closed(model):
    job = model.submit(request_for("a", 1))
    job.take()
    job = weakref.ref(job)
    model.chat([user("b")], max_tokens=1)
    assert job() is None


def test_a_fault_between_passes_leaves_no_caller_waiting(model, monkeypatch):
    async def ask():
        return await asyncio.wait_for(model.achat([user("b")], **SHORT), 20)

    expected = asyncio.run(ask())
    with monkeypatch.context() as patch:
        patch.setattr(model.scheduler, "on_end", lambda _: {}["a bug"])
        with pytest.raises(KeyError):
            asyncio.run(ask())
    assert asyncio.run(ask()) == expected


def test_ctrl_c_in_one_thread_harms_no_other(model, monkeypatch):
    expected, run = model.chat([user("b")], **SHORT), model.engine.run

    def interrupting(feeds):
        if len(feeds) == 2 and not pressed:
            pressed.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
        return run(feeds)

    def go_on():
        while True:
            assert model.chat([user("b")], **SHORT) == expected
            if pressed:
                return True

    pressed = []
    monkeypatch.setattr(model.engine, "run", interrupting)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            other = pool.submit(go_on)
            while True:
                model.chat([user("a")], **SHORT)
        assert other.result()


@pytest.mark.parametrize("error", [KeyError("a bug"), atomic.ModelError("NaN")])
def test_one_failure_harms_no_other(model, monkeypatch, error):
    requests = [Request(prompt=p, options={"max_tokens": 9} | ENDLESS) for p in ("aa", "b")]
    expected, choose = reply_of(event for _, event in model.submit(requests[1])), Sampler.choose

    def failing(self, logits, history, prompt):
        if prompt == 2:
            raise error
        return choose(self, logits, history, prompt)

    monkeypatch.setattr(Sampler, "choose", failing)
    events = list(model.submit(*requests))
    assert [event for number, event in events if not number][-1] == Failure(error)
    assert reply_of(event for number, event in events if number) == expected


def test_a_failed_pass_fails_its_replies_and_no_later_one(model, monkeypatch):
    expected = model.chat([user("b")], **SHORT)
    with monkeypatch.context() as patch:
        patch.setattr(model.engine, "run", lambda _: {}["a bug"])
        with pytest.raises(KeyError):
            together(model, [[user("a")], [user("b")]], "asyncio")
    assert model.chat([user("b")], **SHORT) == expected
