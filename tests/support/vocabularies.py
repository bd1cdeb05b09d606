"""Tokenizers through the converter, with no weights."""

import json

import gguf

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.vocabulary import HuggingFaceTokenizer
from atomic.store.gguf import GGUF
from atomic.text import tokenizer_of


def keys_of(folder, size, **config):
    """`config` is written as tokenizer_config.json."""
    (folder / "config.json").write_text("{}")
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return HuggingFaceTokenizer(Checkpoint(str(folder))).keys(size)


def written(path, keys, architecture="llama"):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if value != "":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return GGUF(path)


def tokenizer_in(file):
    return tokenizer_of(file, len(file.keys["tokenizer.ggml.tokens"]))


def converted(folder, size, **config):
    return tokenizer_in(written(folder / "m.gguf", keys_of(folder, size, **config)))
