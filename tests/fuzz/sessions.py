"""Saved sessions and chats, with checksums that hold."""

import json
import struct
import zlib
from contextlib import suppress

import atomic
from atomic.cli.chat.conversation import Conversation
from atomic.generation import Reasoning, Text
from support import families, tiny

_WORDS = ["tokens", "snapshots", "chat", "main", "started"]
_BRIEF = {"max_tokens": 2, "seed": 0}


def _run(job, shown):
    shown += [event for _, event in job if isinstance(event, Reasoning | Text)]


class Sessions:
    def __init__(self, folder):
        self._path, self._seeds = folder / "fuzzed.session", []
        paths = [make(layers=1).write(folder / name) for name, make in tiny.FAMILIES.items()]
        paths.append(families.write_talking(folder / "hybrid.gguf", "qwen35"))
        options = [{}, {"kv": "q8_0", "window": 5}]
        for model in (atomic.load(path, threads=1, **more) for path in paths for more in options):
            session = model.session()
            session.feed(tiny.ids(200))
            session.save(self._path)
            self._seeds.append((model, self._path.read_bytes()))
            self._path.unlink()
            chat = Conversation(model, _BRIEF)
            for question in ("one " * 20, "two " * 20):
                chat.ask(question, _run)
            chat.save(self._path)
            self._seeds.append((model, self._path.read_bytes()))

    def __call__(self, choose):
        model, data = choose.of(self._seeds)
        start, version, size = struct.unpack_from("<8sII", data)
        header, body = json.loads(data[16 : 16 + size]), data[16 + size : -4]
        for _ in choose.few():
            if choose.below(3):
                choose.edit_tree(header, _WORDS)
            else:
                body = choose.edit_bytes(body, choose.of([1000, None]))
        text = json.dumps(header).encode()
        data = struct.pack("<8sII", start, version, len(text)) + text + body
        data = data if choose.below(6) else choose.edit_bytes(data, 16 + len(text))
        self._path.write_bytes(data + struct.pack("<I", zlib.crc32(data)))

        with suppress(atomic.AtomicError):
            session = model.session(self._path)
            session.fork().feed([1])
            session.rewind(choose.below(len(session.tokens) + 1))
            session.feed([1])
        model.cache._entries = ()
        chat = Conversation(model, _BRIEF)
        chat.load(self._path)
        chat.ask("three", _run)
