"""GGUF files, and the tokenizers in them."""

import copy
import math
import re
import struct
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np

import atomic
from atomic.store.gguf import GGUF, TYPES
from atomic.text import rwkv, splitting
from fuzz.edits import NUMBERS, TEXTS
from support import families, tiny

_KINDS = {bool: (7, "?"), int: (11, "q"), float: (6, "f")}
_PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "▁a"]
_PHRASE = "a the ş 12.50 <think>\n <|im_end|><s> \t𝔘"


def _string(text):
    return struct.pack("<Q", len(data := text.encode(errors="surrogatepass"))) + data


def _typed(value):
    if type(value) in _KINDS:
        number, code = _KINDS[type(value)]
        return number, struct.pack(
            code, max(-(2**63), min(value, 2**63 - 1)) if code == "q" else value
        )
    if isinstance(value, list):
        items = [_typed(item) for item in value]
        kind = items[0][0] if items else 8
        alike = [data for number, data in items if number == kind]
        return 9, struct.pack("<IQ", kind, len(alike)) + b"".join(alike)
    return 8, _string(str(value))


def encoded(keys, tensors):
    """The header and the data. `tensors` are {name: [type, shape]}; every weight is small."""
    parts, size = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))], 0
    for key, value in keys.items():
        kind, data = _typed(value)
        parts += [_string(key), struct.pack("<I", kind), data]
    for name, (kind, shape) in tensors.items():
        sides = [side % 2**64 for side in reversed(shape)]
        parts += [_string(name), struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, kind, size)]
        block, block_bytes = gguf.GGML_QUANT_SIZES.get(kind, (1, 4))
        size = min(size + -(-math.prod(sides) // block * block_bytes // 32) * 32, 8 << 20)
    header = b"".join(parts)
    return header + bytes(-len(header) % 32), b"\x21\x24\x31\x3c" * (size // 4)


def _parsed(path):
    file = GGUF(path)
    keys = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in file.keys.items()}
    return keys, {name: [t.type.number, list(t.shape)] for name, t in file.tensors.items()}


def quoted_in(package, pattern):
    """Words that the source looks for."""
    text = "".join(path.read_text("utf-8") for path in sorted(Path(package).glob("*.py")))
    return sorted(set(re.findall(f'"({pattern})"', text)))


class Models:
    def __init__(self, folder):
        self._path = folder / "fuzzed.gguf"
        paths = [families.write_random(folder / name, name) for name in families.CONFIGS]
        paths += [make().write(folder / name) for name, make in tiny.FAMILIES.items()]
        self._seeds = [
            *map(_parsed, paths),
            _parsed(Path(__file__).parents[1] / "fixtures/rotated-v1.gguf"),
        ]
        for keys, _ in self._seeds:
            keys["tokenizer.ggml.model"] = "none"
            for key in [key for key in keys if key.endswith(("tokens", "token_type", "merges"))]:
                del keys[key]
        self._names = quoted_in(Path(atomic.__file__).parent / "models", r"[a-z]+[._][a-z_.]+")

    def _edit(self, choose, keys, tensors):
        name, action = choose.of(tensors), choose.below(10)
        kind, shape = tensors[name]
        if action < 3:  # a size changes everywhere, and so do its multiples
            old, new = choose.of(shape or [1]), choose.of(NUMBERS[1:21])
            old = choose.of([old, *(v for v in keys.values() if type(v) is int and v > 0)]) or 1
            times = choose.of([[1], [1, 2, 3, 4, 6]])
            sizes = {old * n: new * n for n in times}
            keys |= {k: sizes[v] for k, v in keys.items() if type(v) is int and v in sizes}
            for each in tensors.values():
                each[1] = [sizes.get(side, side) for side in each[1]]
        elif action < 6:
            choose.edit_tree(keys, ["general.alignment", "split.count", "split.no", *self._names])
        elif action == 6:
            key = f"{keys.get('general.architecture')}.{choose.of(self._names)}"
            keys[key] = choose.value(choose.of([0, 0.0, "", []]), ["yarn", "linear", "longrope"])
        elif action == 7:
            new = choose.of([*TYPES, 16, 34, 39, 99])
            for each in choose.of([[tensors[name]], tensors.values()]):
                each[0] = new if len(each[1]) > 1 or each is tensors[name] else each[0]
        elif action == 8:
            at = choose.below(len(shape) + 1)
            shape[at : at + choose.below(2)] = [choose.of(NUMBERS)] * choose.below(2)
        else:
            other = choose.of(choose.of(self._seeds)[1])
            tensors[choose.of([other, name.replace("weight", "bias")])] = [
                kind,
                shape[: choose.of([1, 4])],
            ]
            if choose.below(2) and len(tensors) > 1:
                del tensors[name]

    def __call__(self, choose):
        keys, tensors = copy.deepcopy(choose.of(self._seeds))
        for _ in choose.few():
            self._edit(choose, keys, tensors)
        header, data = encoded(keys, tensors)
        self._path.unlink(missing_ok=True)
        self._path.write_bytes((header if choose.below(8) else choose.edit_bytes(header)) + data)
        options = {"pack": [True, False], "kv": ["f16", "q8_0"], "window": [None, None, 5]}
        chosen = {name: choose.of(values) for name, values in options.items()}
        with atomic.load(self._path, threads=1, **chosen) as model:
            session = model.session()
            session.feed([model.engine.plan.vocabulary - 1] * choose.of([1, 3, 13, 70]), True)
            session.rewind(1)
            session.feed([0])


class Tokenizers:
    def __init__(self, folder):
        self._path, self._seeds = folder / "fuzzed.gguf", []
        prefix = "tokenizer.ggml."
        shape = {"layers": 1, "width": 32, "heads": 1, "kv_heads": 1, "hidden": 32}
        keys, self._tensors = _parsed(tiny.llama(**shape).write(folder / "seed.gguf"))
        self._model = {k: v for k, v in keys.items() if not k.startswith("tokenizer.")}
        self._tensors["token_embd.weight"][1][0] = 280
        pairs = {k.removeprefix(prefix): v for k, v in keys.items() if k.startswith(prefix)}
        longest = {k.removeprefix(prefix): v for k, v in tiny.atomic().keys.items() if prefix in k}
        world = [rwkv.escaped(bytes([n])) for n in range(256)]
        self._seeds = [
            pairs,
            longest,
            longest | {"model": "atomic-bytes"},
            {"model": "rwkv", "tokens": ["<s>", *world, "\\n\\n", "the"], "eos_token_id": 0},
            {
                "model": "llama",
                "tokens": _PIECES,
                "token_type": [2, 3, 3, *[6] * 256, 1, 1, 1],
                "scores": [0.0] * len(_PIECES),
                "token_strip": [0, 3] + [0] * 260,
                "bos_token_id": 1,
                "unknown_token_id": 0,
            },
        ]
        named = quoted_in(Path(atomic.__file__).parent / "text", r"tokenizer\.ggml\.[a-z_.]+")
        self._words = [name.removeprefix(prefix) for name in named] + ["eot_token_id", "first"]
        self._words += [*splitting.SPLITTINGS, *(seed["model"] for seed in self._seeds)]

    def __call__(self, choose):
        seed = {k: copy.copy(v) for k, v in choose.of(self._seeds).items()}
        for _ in choose.few():
            key = choose.of(seed)
            if choose.below(6) == 0 and isinstance(seed[key], list):  # a list of another type
                seed[key] = [choose.value(choose.of([0, 0.0, "", True, []]))] * len(seed[key])
            else:
                choose.edit_tree(seed, self._words)
        keys = self._model | {f"tokenizer.ggml.{key}": value for key, value in seed.items()}
        template = choose.of([tiny.CHATML, rwkv.CHAT_TEMPLATE]).encode()
        template = template if choose.below(3) else choose.edit_bytes(template)
        keys["tokenizer.chat_template"] = template.decode(errors="replace")
        self._path.unlink(missing_ok=True)
        self._path.write_bytes(b"".join(encoded(keys, self._tensors)))
        text = _PHRASE + choose.of(TEXTS)[:50]
        with atomic.load(self._path, threads=1) as model:
            for special in (False, True):
                with suppress(atomic.AtomicError):
                    model.tokenizer.decode(model.tokenizer.encode(text, special))
            model.tokenizer.decode(range(280))
            bias = {choose.below(280): 100}
            model.chat([{"role": "user", "content": text}], max_tokens=3, seed=0, logit_bias=bias)
