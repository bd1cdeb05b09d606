"""Several models on one port: their names, when they load, and when they leave."""

import asyncio
import gc
import json
import math
import shutil
import threading
import weakref
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
from random import Random

import pytest

import atomic
from atomic import platform
from atomic.errors import ModelError
from atomic.models import plan_for
from atomic.serve.failures import Refusal
from atomic.serve.models import Models, Served, seconds_in
from atomic.store.gguf import GGUF
from atomic.store.names import Located
from support import commands, tiny
from support.server import CHAT, Server, error_of, user, wait_until


def served_of(name, file, load=None):
    load = load or partial(atomic.load, file, threads=1, cache_bytes=1 << 30)
    return Served(name, Located(file, name), load, lambda: plan_for(GGUF(file), True))


@pytest.fixture
def three(tiny_file):
    return [served_of(name, tiny_file()) for name in "abc"]


def with_room_for(count, every):
    return Models(every, most_bytes=(count + 0.5) * Models(every).measure(every[0]))


def loaded(models):
    return "".join(served.name for served in models.loaded)


async def use(models, served):
    with ExitStack() as held:
        return (await models.hold(served, held)).model


async def until(condition):
    async with asyncio.timeout(commands.TIMEOUT):
        while not condition():
            await asyncio.sleep(0.005)


def test_the_least_recently_used_idle_model_leaves(three):
    async def run():
        models, (a, b, c) = with_room_for(2, three), three
        for served in (a, b, a, c):
            await use(models, served)
        assert loaded(models) == "ac"
        with ExitStack() as held:
            await models.hold(a, held)
            await use(models, c)
            await use(models, b)
            assert loaded(models) == "ab"

    asyncio.run(run())


def test_with_no_bound_the_machines_memory_decides(three, monkeypatch):
    async def run():
        models = Models(three)
        monkeypatch.setattr(platform, "available_memory", lambda: (2 - len(models.loaded)) << 30)
        await use(models, three[0])
        await use(models, three[1])
        await until(lambda: loaded(models) == "b")

    asyncio.run(run())


def test_a_growing_prefix_cache_pushes_another_model_out(three):
    async def run():
        models, (a, b, _) = with_room_for(2, three), three
        await use(models, a)
        with ExitStack() as held:
            model = (await models.hold(b, held)).model
            model.generate_batch([letter * 1500 for letter in "abcdfgi"], max_tokens=1)
        await until(lambda: loaded(models) == "b")

    asyncio.run(run())


def test_a_busy_model_cannot_keep_another_out(three):
    async def run():
        models, (a, b, _), order = with_room_for(1, three), three, []

        async def keep_busy():
            while "b" not in order:
                with ExitStack() as held:
                    await models.hold(a, held)
                    await asyncio.sleep(0.01)
                    await models.hold(a, held)

        await use(models, a)
        busy = [asyncio.create_task(keep_busy())]
        await asyncio.sleep(0.005)
        busy.append(asyncio.create_task(keep_busy()))
        await asyncio.wait_for(use(models, b), commands.TIMEOUT)
        order.append("b")
        await asyncio.gather(*busy)

    asyncio.run(run())


def test_a_load_stalls_nobody_and_a_failed_one_is_tried_again(tiny_file):
    def slow():
        assert may_go_on.wait(commands.TIMEOUT)
        tried.append(True)
        if len(tried) == 1:
            raise ModelError("try 1 failed")
        return atomic.load(tiny_file(), threads=1)

    async def run():
        models = Models([a := served_of("a", tiny_file()), b := served_of("b", tiny_file(), slow)])
        await use(models, a)
        waiting = [asyncio.create_task(use(models, b)) for _ in range(3)]
        await asyncio.sleep(0.02)
        assert (await (await use(models, a)).achat(user("a"), max_tokens=1)).usage.completion_tokens
        waiting.pop(0).cancel()
        may_go_on.set()
        failures = await asyncio.gather(*waiting, return_exceptions=True)
        assert list(map(str, failures)) == ["try 1 failed"] * 2
        assert len({*await asyncio.gather(use(models, b), use(models, b))}) == 1 and len(tried) == 2

    may_go_on, tried = threading.Event(), []
    asyncio.run(run())


def test_keep_alive_and_nothing_outlives_an_unload(three):
    async def run():
        models, a = Models(three), three[0]
        with ExitStack() as held:
            model = (await models.hold(a, held)).model
            assert a.expires == math.inf
            models.keep(a, 0)
            await model.achat(user("a"), max_tokens=2, json_schema={"type": "object"})
            await asyncio.sleep(0.02)
            assert a.loaded and a.memory > model.engine.arena.nbytes
            parts = [weakref.ref(x) for x in (model, model.tokenizer, model.engine.arena)]
            del model
        await until(lambda: not any(part() for part in parts))
        await use(models, a)
        assert a.expires == math.inf
        models.keep(a, 0.01)
        models.keep(a, 600)
        await asyncio.sleep(0.05)
        assert a.loaded
        models.keep(a, 0.01)
        await until(lambda: not a.loaded)

    def grammar_vocabularies():
        gc.collect()
        return sum(type(each).__name__ == "TokenizerWrapper" for each in gc.get_objects())

    before = grammar_vocabularies()
    asyncio.run(run())
    assert grammar_vocabularies() <= before


def test_an_unload_waits_for_an_idle_model_and_not_for_a_busy_one(three):
    async def run():
        models, (a, b, _) = Models(three), three
        await use(models, a)
        with ExitStack() as held:
            await models.hold(b, held)
            await models.unload(b)
            await models.unload(a)
            assert loaded(models) == "b"
        await until(lambda: not b.loaded)

    asyncio.run(run())


def test_calls_at_random_keep_their_model_and_the_bound(three):
    async def call(models, random):
        await asyncio.sleep(random.random() / 5)
        with ExitStack() as held:
            model = (await models.hold(served := random.choice(three), held)).model
            if random.random() < 0.2:
                models.keep(served, random.choice([0, 0.01]))
            await asyncio.sleep(random.random() / 100)
            model.engine.check_open()
            assert served.model is model and len(models.loaded) <= 2

    async def run():
        models = with_room_for(2, three)
        calls = [asyncio.create_task(call(models, Random(seed))) for seed in range(100)]
        for index, task in enumerate(calls[::5]):
            asyncio.get_running_loop().call_later(index / 50, task.cancel)
        ends = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)
        assert not [end for end in ends if isinstance(end, Exception)]
        for served in three:
            models.keep(served, 0)
        await until(lambda: not models.loaded)

    asyncio.run(run())


def test_a_model_that_can_never_fit_pushes_none_out(three):
    with pytest.raises(Refusal, match="--max-memory"):
        asyncio.run(use(with_room_for(0, three), three[0]))


def test_spellings_of_a_name(tiny_file):
    names = "Org/One:Q8_0", "Org/Two:Q8_0", "Org/Two:F16", "hf.co/Org/Three:latest", "small:3b"
    models = Models([served_of(name, tiny_file()) for name in names])
    for given, index in (("org/one", 0), ("hf.co/Org/Two:f16", 2), ("Org/Three", 3)):
        assert models.find(given).name == names[index]
    for given in ("Org/Two", "Org/One:F16", "small", "One"):
        with pytest.raises(Refusal, match="no model named"):
            models.find(given)


def test_durations():
    good = {0: 0, 2.5: 2.5, "30": 30, "5m": 300, "1h30m": 5400, "1.5s": 1.5, "250ms": 0.25}
    for given, seconds in (good | dict.fromkeys([-1, "-1", "-1m", 10**400], math.inf)).items():
        assert seconds_in(given) == seconds
    for given in ("", "m", "5 m", "5d", "1h-3m", True, None, [1]):
        with pytest.raises(ValueError, match="duration"):
            seconds_in(given)


def test_names_evictions_and_new_models_through_the_port(tiny_file, tmp_path):
    def pull(name, seed):
        data = tiny.llama(seed).write(tmp_path / "pulled").read_bytes()
        (tmp_path / "blobs").mkdir(exist_ok=True)
        (tmp_path / f"blobs/sha256-{(digest := sha256(data).hexdigest())}").write_bytes(data)
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
        folder = tmp_path / "manifests/registry.ollama.ai/library" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "latest").write_text(json.dumps({"layers": [layer]}))

    def answer(name):
        reply = server.chat("Hello", model=name, seed=1, max_tokens=8)
        return reply.model, reply.choices[0].message.content

    def names():
        return [card.id for card in server.client.models.list()]

    pull("pirate", 1)
    first, second = tiny_file(), tiny.llama(2).write(tmp_path / "Second.gguf")
    env = dict.fromkeys(("OLLAMA_MODELS", "HF_HUB_CACHE", "XDG_CACHE_HOME"), str(tmp_path))
    words = first, "--max-memory", 14, second, "--all", "-c", 4096
    with Server(*words, env=env | {"HF_HUB_OFFLINE": "1"}) as server:
        assert names() == [first.stem, "Second", "reasoner", "pirate:latest"]
        assert server.metric("models_loaded") == 0
        answers = [answer(name) for name in (first.stem, "second", "pirate")]
        assert [name for name, _ in answers] == [first.stem, "Second", "pirate:latest"]
        assert len({text for _, text in answers}) == 3 and server.metric("models_loaded") == 2
        assert answer("") == answers[0] and server.metric("model_loads_total") == 4
        for name in ("nothing", str(second), "HuggingFaceTB/SmolLM2-135M-Instruct"):
            error = error_of(server.post(CHAT, model=name, messages=user("a")), 404)
            assert error["code"] == "model_not_found" and ", ".join(names()) in error["message"]
        pull("parrot", 3)
        wait_until(lambda: "parrot:latest" in names())
        name, text = answer("parrot")
        assert name == "parrot:latest" and text != answers[2][1]
        pull("parrot", 1)
        wait_until(lambda: names() and answer("parrot")[1] == answers[2][1])
        assert "note" not in server.log


def test_what_cannot_go_with_several_models(tiny_file, tmp_path):
    (broken := tmp_path / "broken.gguf").write_bytes(tiny_file().read_bytes()[:9999])
    for said, *words in (
        ("--draft belongs to one model", "--all", "-md", tiny_file()),
        ("--chat-template-file belongs", broken, "--chat-template-file", broken),
        ("two models are named", shutil.copy(tiny_file(), tmp_path)),
        ("truncated", broken),
    ):
        assert said in commands.refusal("serve", tiny_file(), "--port", 0, *words)
