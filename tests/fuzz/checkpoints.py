"""Checkpoint folders of every family, with each form of tokenizer."""

import io
import json
import shutil
from pathlib import Path

import sentencepiece
from safetensors.numpy import save

from atomic import convert as converter
from atomic import models
from atomic.convert.conversion import convert, family_for
from atomic.convert.random_weights import RandomCheckpoint
from atomic.convert.vocabulary import RWKV_FILE
from fuzz.models import quoted_in
from support import families, tiny

_ATOMIC = {"vocab_size": 280, "d_model": 32, "n_layers": 1, "n_heads": 2, "d_head": 8, "d_ffn": 24}


def _weights(config):
    class Recording(RandomCheckpoint):
        def stand_in(self, name, shape):
            tensors[name] = (stored := super().stand_in(name, shape)).read().astype("<f2")
            return stored

    tensors = {}
    checkpoint = Recording("seed", config)
    family_for(checkpoint).map_weights(checkpoint)
    return save(tensors), list(tensors)


def _tokenizers():
    """Each form's files. JSON is left as values."""
    vocabulary = {text: n for n, text in enumerate([*tiny.byte_tokens(), "he", "<|endoftext|>"])}
    added = [{"id": 257, "content": "<|endoftext|>", "special": True, "lstrip": False}]
    settings = {
        "eos_token": "<|endoftext|>",
        "chat_template": [{"name": "default", "template": tiny.CHATML}],
        "added_tokens_decoder": {"257": added[0]},
    }
    pairs = {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["h", "e"]]},
        "pre_tokenizer": {"pretokenizers": [{"type": "ByteLevel", "add_prefix_space": False}]},
        "post_processor": {"single": [{"SpecialToken": {}}]},
        "added_tokens": added,
    }
    pieces = ["<unk>", *(f"<0x{n:02X}>" for n in range(256)), "<|endoftext|>", "▁", "a", "▁a"]
    spaces = pairs | {
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {text: n for n, text in enumerate(pieces)},
            "merges": ["▁ a"],
        },
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "split": False},
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a banana", "an ant"]),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=268,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    lines = "".join(f"{n + 1} {bytes([n])!r} 1\n" for n in range(256))
    forms = [
        {"tokenizer.json": pairs},
        {"tokenizer.json": spaces, "generation_config.json": {"eos_token_id": [1, 2, 3, 4]}},
        {"tokenizer.model": trained.getvalue(), "added_tokens.json": {"<x>": 270}},
        {"vocab.json": vocabulary, "merges.txt": b"#version: 0.2\nh e\n"},
        {RWKV_FILE: lines.encode(), "chat_template.jinja": tiny.CHATML.encode()},
    ]
    return [form | {"tokenizer_config.json": settings} for form in forms]


class Checkpoints:
    def __init__(self, folder):
        self._folder, self._output = folder / "fuzzed", folder / "fuzzed.gguf"
        configs = [*families.CONFIGS.values(), _ATOMIC | {"model_type": "atomic"}]
        self._seeds = [(config, *_weights(config)) for config in configs]
        self._tokenizers = _tokenizers()
        folders = [Path(package.__file__).parent for package in (converter, models, models.weights)]
        self._words = [w for f in folders for w in quoted_in(f, r"[A-Za-z][a-zA-Z_0-9]{2,}")]

    def __call__(self, choose):
        config, weights, names = choose.of(self._seeds)
        files = choose.of(self._tokenizers)
        if "d_model" in config:
            vocabulary = {text: n for n, text in enumerate(tiny.ATOMIC_TOKENS)}
            files = {"tokenizer.json": {"vocab": vocabulary, "special_tokens": ["<think>"]}}
        files = files | {"config.json": config, "model.safetensors": weights}
        if choose.below(4) == 0:
            shards = dict.fromkeys(names, "part.safetensors")
            files |= {"model.safetensors.index.json": {"weight_map": shards}}
            files["part.safetensors"] = files.pop("model.safetensors")
        for _ in choose.few():
            name = choose.of(["config.json", "config.json", *files])
            if isinstance(content := files[name], dict) and choose.below(16):
                files[name] = json.loads(json.dumps(content))
                choose.edit_tree(files[name], self._words)
            else:
                files[name] = choose.edit_bytes(_encoded(content), 4000)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        for name, content in files.items():
            (self._folder / name).write_bytes(_encoded(content))
        convert(str(self._folder), self._output, choose.of(["f16", "q8_0"]))


def _encoded(content):
    return content if isinstance(content, bytes) else json.dumps(content).encode()
