"""The queue bounds requests, memory and threads, and keeps short requests moving."""

import json
import random
import re
import select
import sys
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

import pytest

from atomic.serve.admission import footprint
from atomic.serve.body import Body, parse
from atomic.serve.sampling import salt_in
from support import tiny
from support.server import ENDLESS, TEXT, Server, error_of, send, upload, wait_until

# Tokenizing a text that starts with "wait" takes until a file exists.
WAITING = """
import os, time
from atomic.text.tokenizer import Tokenizer
encode = Tokenizer.encode

def waiting(self, text, **options):
    if text.startswith("wait"):
        print("waiting", flush=True)
        while not os.path.exists({!r}):
            time.sleep(0.02)
    return encode(self, text[:9], **options)

Tokenizer.encode = waiting
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tiny.llama(context=2**20).write(tmp_path_factory.mktemp("long") / "m.gguf")


@pytest.fixture(scope="module")
def server(file):
    with Server(file, "-n", -1, prelude=WAITING.format(str(file.with_name("go")))) as running:
        yield running


def answers(server):
    return server.complete("a", max_tokens=2, **ENDLESS).choices[0].text == "aa"


def status_of(connection):
    return int(connection.recv(12).split()[1])


def answered(connections):
    return select.select(connections, [], [], 0)[0]


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"Vm(?:HWM|RSS):\s*(\d+)", status)[1]) << 10


def test_the_footprint_covers_what_parsing_takes():
    items = ["[]", "{}", '{"a":0}', "[[[[[[]]]]]]", '"ab"', "1.5", "999", '"😀"', r'"\ud83d\ude00"']
    chance = random.Random(0)
    texts = [",".join([item] * 3000) for item in items]
    texts += [
        ",".join(chance.choices(items, k=3000)),
        ",".join(f'{{"{i}":0}}' for i in range(3000)),
    ]
    texts += [f'"{"a" * 50_000}{end}"' for end in ("", "😀", r"\n😀", r"\ud83d\ude00")]
    for text in texts:
        data = f'{{"a":[{text}]}}'.encode()
        tracemalloc.start()
        try:
            parse(data)
            assert len(data) + tracemalloc.get_traced_memory()[1] < footprint(data), text[:20]
        finally:
            tracemalloc.stop()


def test_a_body_of_too_many_values(server):
    body = b'{"a":[' + b"[]," * 1_000_000 + b"[]]}"
    assert "values" in error_of(server.http.post(TEXT, content=body), 413)["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("count", [24, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("unsent", [1, 0], ids=["unfinished", "whole"])
def test_large_uploads_take_bounded_memory(server, count, unsent):
    data = json.dumps({"prompt": "a", "unknown": "x" * 7_000_000, **ENDLESS}).encode()
    assert answers(server)
    before = peak_bytes(server)
    with ExitStack() as stack:
        sent = [stack.enter_context(upload(server, TEXT, data, unsent)) for _ in range(count)]
        wait_until(lambda: len(answered(sent)) >= count - 2)
        assert set(map(status_of, answered(sent))) == {429}
        assert answers(server) and peak_bytes(server) - before < 100 << 20
    wait_until(lambda: server.metric("replies_running") == 0)


def test_a_long_cache_salt_is_not_kept():
    salts = ["\ud800" * 10**6 + end for end in "ab"]
    one, other = (salt_in(Body({"cache_salt": salt})) for salt in salts)
    assert one != other and len(one) < 100


def test_slow_uploads_give_way_to_a_whole_request(server):
    with ExitStack() as stack:
        slow = [stack.enter_context(upload(server, TEXT, b"{}", 1)) for _ in range(8 + 128 + 4)]
        wait_until(lambda: len(answered(slow)) == 4)
        assert answers(server)
        wait_until(lambda: len(answered(slow)) == 5)
        assert set(map(status_of, answered(slow))) == {429}


def test_large_requests_share_few_threads_and_hold_up_no_small_one(server, file):
    text = "wait" + "x" * 200_000
    with ExitStack() as stack:
        large = [stack.enter_context(send(server, "/tokenize", content=text)) for _ in range(12)]
        wait_until(lambda: server.log.count("waiting") == 2)
        large.pop(0).close()  # its thread stays taken
        assert answers(server) and server.post("/tokenize", content="a").json() == {"tokens": [97]}
        assert server.log.count("waiting") == 2 and not answered(large)
        file.with_name("go").touch()
        assert set(map(status_of, large)) == {200}


def test_a_short_request_overtakes_a_long_prompt(server):
    with send(server, TEXT, prompt="y" * 100_000, max_tokens=1) as long:
        wait_until(lambda: server.metric("replies_running"))
        assert answers(server) and not answered([long])
    wait_until(lambda: server.metric("replies_running") == 0)
