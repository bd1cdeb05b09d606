"""Recognizes WordPiece and Unigram, the tokenizers of encoders, in tokenizer.json."""

import base64
from pathlib import Path
from typing import cast

from atomic.convert.tokenizer_json import SUPPORTED, described, steps
from atomic.models import Config, Key
from atomic.store import files
from atomic.text import (
    CHARACTER_MAP_KEY,
    LONGEST_WORD,
    LOWERCASE_KEY,
    SPACE,
    SQUEEZE_KEY,
    STRIP_ACCENTS_KEY,
)


def kind_of(tokenizer: Config) -> str:
    """The type of its model, which early files leave out."""
    model = tokenizer.section("model")
    usual = "WordPiece" if "max_input_chars_per_word" in model.values else "BPE"
    return model.get("type", str, "Unigram" if "unk_id" in model.values else usual)


def word_piece_keys(tokenizer: Config) -> dict[str, Key]:
    found = described(tokenizer, "normalizer") + described(tokenizer, "pre_tokenizer")
    kinds = " + ".join(str(step[0]) for step in found) or "none"
    if kinds != "BertNormalizer + BertPreTokenizer":
        raise tokenizer.error(f"WordPiece with these steps ({kinds}) is not supported; {SUPPORTED}")
    tokenizer.section("model").refuse_unless(
        continuing_subword_prefix="##", max_input_chars_per_word=LONGEST_WORD
    )
    (normalizer,) = steps(tokenizer, "normalizer")
    normalizer.refuse_unless(clean_text=True, handle_chinese_chars=True)
    lowercase = normalizer.get("lowercase", bool, True)
    return {
        "tokenizer.ggml.pre": "default",
        LOWERCASE_KEY: lowercase,
        STRIP_ACCENTS_KEY: normalizer.get("strip_accents", bool, lowercase),
    }


def word_piece_spelling(text: str) -> str:
    """GGUF marks the tokens that start a word, not those that continue one."""
    return text[2:] if text.startswith("##") and text != "##" else SPACE + text


def unigram_keys(tokenizer: Config) -> dict[str, Key]:
    """Each form that is taken stands for SentencePiece's squeezing of white space."""
    found = described(tokenizer, "normalizer") + described(tokenizer, "pre_tokenizer")
    squeezing = [("WhitespaceSplit",), *(("Replace", {"Regex": " {2,}"}, s) for s in (" ", SPACE))]
    others = [step for step in found if step not in squeezing and step[0] != "Strip"]
    marking = ("Metaspace", SPACE, True, "always")
    if others not in ([("Precompiled",), marking], [marking]) or not any(
        step in squeezing for step in found
    ):
        kinds = " + ".join(str(step[0]) for step in found) or "none"
        raise tokenizer.error(f"Unigram with these steps ({kinds}) is not supported; {SUPPORTED}")
    tokenizer.section("model").refuse_unless(byte_fallback=False)
    keys: dict[str, Key] = {
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.add_space_prefix": True,
        SQUEEZE_KEY: True,
    }
    for step in steps(tokenizer, "normalizer"):
        try:
            if data := base64.b64decode(step.get("precompiled_charsmap", str, ""), validate=True):
                keys[CHARACTER_MAP_KEY] = cast(Key, data)
        except ValueError:
            raise tokenizer.error("its character map is not base64; replace the file") from None
    return keys


def unigram_scores(tokenizer: Config) -> list[tuple[str, float]]:
    """Each token's text and score, by id."""
    listed = tokenizer.section("model").get("vocab", list)
    for entry in listed:
        match entry:
            case [str(), float() | int() as score] if abs(score) < 1e30:
                continue
        raise tokenizer.error(f"{entry!r:.40} is not a token and its score; replace the file")
    return [(text, float(score)) for text, score in listed]


def from_vocab_txt(path: Path, config: Config) -> Config:
    """What tokenizer.json would hold, from vocab.txt, as BERT was published."""
    name = config.get("tokenizer_class", str, "BertTokenizer").removesuffix("Fast")
    if name not in ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"):
        raise config.error(
            f"{name} needs a tokenizer.json; "
            "write one with the tokenizer's save_pretrained() in transformers"
        )
    config.refuse_unless(do_basic_tokenize=True, tokenize_chinese_chars=True)
    lines = files.read_text(path, "utf-8").rstrip("\r\n").split("\n")
    ids = {line.removesuffix("\r"): token for token, line in enumerate(lines)}
    if missing := [text for text in ("[CLS]", "[SEP]", "[UNK]") if text not in ids]:
        raise Config({}, path).error(f"it lacks {missing[0]}; use the checkpoint's own file")
    values = {
        "model": {"type": "WordPiece", "vocab": ids, "unk_token": "[UNK]"},
        "added_tokens": [
            {"id": ids[text], "content": text, "special": True}
            for text in ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]")
            if text in ids
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "lowercase": config.get("do_lower_case", bool, True),
            "strip_accents": config.values.get("strip_accents"),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"cls": ["[CLS]"], "sep": ["[SEP]"], "type": "BertProcessing"},
    }
    return Config(values, path)
