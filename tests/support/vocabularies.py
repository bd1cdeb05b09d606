"""Tokenizers through the converter, with no weights."""

import json

import gguf

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.vocabulary import HuggingFaceTokenizer
from atomic.store.gguf import GGUF
from atomic.text import tokenizer_of

SCRIPTS = [
    *(
        "İstanbul'da ΟΔΥΣΣΕΥΣ Straße ǅ",
        "Tiếng Việt, Tie\u0302\u0301ng Vie\u0323\u0302t",
        "北京、東京。𠀀豈",
    ),
    *(
        "한국어 \u1112\u1161\u11ab",
        "ﬁ ½ ㍿ Ⅻ ｶﾞ \uff21\u0301 ™ …",
        "नमस्ते क्षि สวัสดี น้ำ",
        "مَرْحَبًا ﷺ שָׁלוֹם",
    ),
    *("a\x00b\x0bc\x1fd\x85e\u200bf\ufeffg\ufffdh\ue000", "a\xa0b\u2028c\u3000d\r\ne \u0301f"),
    *(
        "👩\u200d👩\u200d👧 🇩🇪 ❤\ufe0f",
        "¿Qué? «a» $5+3^2=`14` a_b ▁x ##y",
        "Привет, ЁЖ й",
        "\u037e \u1fef \xb4x",
    ),
]


def keys_of(folder, size, **config):
    """`config` is written as tokenizer_config.json."""
    (folder / "config.json").write_text("{}")
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return HuggingFaceTokenizer(Checkpoint(str(folder))).keys(size)


def written(path, keys, architecture="llama"):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if isinstance(value, bytes):
            writer.add_array(key, value)
        elif value != "":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return GGUF(path)


def tokenizer_in(file):
    return tokenizer_of(file, len(file.keys["tokenizer.ggml.tokens"]))


def converted(folder, size, **config):
    return tokenizer_in(written(folder / "m.gguf", keys_of(folder, size, **config)))
