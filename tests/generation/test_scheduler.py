"""Failures that no request can cause on purpose."""

import asyncio

import pytest

import atomic
from atomic.chat import reasoning
from atomic.generation.sampling import SamplingParams
from atomic.serve import bodies
from atomic.serve.scheduler import Job, Scheduler


def bug(*_, **__):
    raise KeyError("a" + " secret")


@pytest.mark.parametrize("where", ["take", "next_feed", "engine"])
def test_a_bug_harms_no_other_request_and_leaks_no_prompt(tiny_file, where, monkeypatch, caplog):
    model, settings = atomic.load(tiny_file(), threads=1), SamplingParams(seed=0, max_tokens=9)
    expected = reasoning.join(model._continue("b", settings))

    async def finish(scheduler, generation):
        with scheduler.running(Job(model.engine, [generation], streamed=False)) as job:
            assert await job.progress()
        return reasoning.join(generation.pieces)

    async def run():
        scheduler = Scheduler(4, lambda _: None)
        bad, good, later = (model._continue(text, settings) for text in "abb")
        monkeypatch.setattr(*((model.engine, "run") if where == "engine" else (bad, where)), bug)
        pair = [asyncio.create_task(finish(scheduler, each)) for each in (bad, good)]
        await asyncio.sleep(0)  # both are in the first pass
        with scheduler.started():
            failure, beside = await asyncio.gather(*pair, return_exceptions=True)
            assert failure.status == 500 and (beside == expected or where == "engine")
            monkeypatch.undo()
            assert await finish(scheduler, later) == expected

    asyncio.run(run())
    assert "KeyError" in caplog.text and "a secret" not in caplog.text


def test_a_reader_that_stalls_is_dropped(monkeypatch):
    monkeypatch.setattr(bodies, "_STALL_SECONDS", 0)
    closed = []

    async def endless():
        try:
            while True:
                yield [{}]
        finally:
            closed.append(True)

    async def stalling(message):
        if "body" in message:
            await asyncio.Event().wait()

    async def run():
        await bodies.EventStream(endless())({}, None, stalling)
        assert closed

    asyncio.run(run())
