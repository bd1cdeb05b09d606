"""Tokenizers, as GGUF keys."""

import ast
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from atomic.convert import tokenizer_encoders, tokenizer_json, tokenizer_model
from atomic.convert.checkpoint import Checkpoint
from atomic.errors import ModelError, Notice
from atomic.models import Config, Key
from atomic.store import files
from atomic.text import (
    BYTES,
    SCHEME_KEY,
    SPACE,
    STRIP_KEY,
    SUPPRESS_KEY,
    Kind,
    Strip,
    checked_text,
    rwkv,
)

TEMPLATE_KEY = "tokenizer.chat_template"
RWKV_FILE = "rwkv_vocab_v20230424.txt"

# GGUF's names for the tokens of each role, in the order that they are filled.
_ROLES = {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "pad": ["padding"], "unk": ["unknown"]}

Token = tuple[Any, str, int]  # id, text, `Kind`


def token_keys(source: Config, tokens: Iterable[Token], size: int) -> dict[str, Key]:
    """Lists (id, text, kind) by id. Spare rows of the embedding table get unused tokens."""
    texts, kinds = [f"[PAD{token}]" for token in range(size)], [int(Kind.UNUSED)] * size
    for token, text, kind in tokens:
        if type(token) is not int:
            raise source.error(f"token {text!r} has id {token!r}; make it a whole number")
        if not 0 <= token < size:
            raise source.error(
                f"token {text!r} has id {token!r}, but the model has {size:,} embeddings; "
                "use the tokenizer that belongs to these weights"
            )
        if kinds[token] != Kind.UNUSED and texts[token] != text:
            raise source.error(f"{texts[token]!r} and {text!r} share id {token}; give each its own")
        texts[token] = checked_text(text, f"token {token} of {source.path}")
        kinds[token] = int(kind)
    return {"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": kinds}


def _rwkv_tokens(path: Path) -> list[Token]:
    """Each line is an id, a Python literal, and its length in bytes."""
    tokens: list[Token] = []
    for number, line in enumerate(files.read_text(path, "utf-8").rstrip().split("\n"), 1):
        try:
            token, _, rest = line.partition(" ")
            literal, _, length = rest.rpartition(" ")
            value = ast.literal_eval(literal)
            data = value.encode() if isinstance(value, str) else value
            if not isinstance(data, bytes) or len(data) != int(length):
                raise ValueError
            tokens.append((int(token), rwkv.escaped(data), Kind.NORMAL))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            raise ModelError(f"{path}: line {number} is not a token; replace the file") from None
    return tokens


def _kind_of(added: Config) -> Kind:
    return Kind.CONTROL if added.get("special", bool, False) else Kind.USER_DEFINED


class HuggingFaceTokenizer:
    """A checkpoint's tokenizer, in any of the forms that they come in."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._file = file = checkpoint.read_json("tokenizer.json", required=False)
        self._config = config = checkpoint.read_json("tokenizer_config.json", required=False)
        self._has_json = bool(file.values)
        self._pieces: tokenizer_model.Pieces | None = None
        self._rwkv = checkpoint.find(RWKV_FILE)
        self._method: dict[str, Key] = {}

        pieces, merges = checkpoint.find("tokenizer.model"), checkpoint.find("merges.txt")
        words = checkpoint.find("vocab.txt")
        if words and not (file.values or pieces or merges):
            self._file = file = tokenizer_encoders.from_vocab_txt(words, config)
        kind = tokenizer_encoders.kind_of(file)
        if self._rwkv:
            self._model, self._file = "rwkv", Config({}, self._rwkv)
        elif kind == "WordPiece":
            self._model, self._method = "bert", tokenizer_encoders.word_piece_keys(file)
        elif kind == "Unigram":
            self._model, self._method = "t5", tokenizer_encoders.unigram_keys(file)
        elif tokenizer_json.is_sentence_piece(file) if file.values else pieces:
            self._model = "llama"
            self._pieces = tokenizer_model.read(pieces) if pieces else None
            self._file = Config({}, pieces) if pieces and not file.values else file
            scheme = self._prefix_scheme()
            self._method["tokenizer.ggml.add_space_prefix"] = scheme != "never"
            if scheme not in ("", "never"):
                self._method[SCHEME_KEY] = scheme
        elif file.values or merges:
            if merges and not file.values:
                vocabulary = checkpoint.read_json("vocab.json")
                self._file = tokenizer_json.from_older_files(vocabulary, merges, config)
            self._model, self._method = "gpt2", tokenizer_json.splitting_keys(self._file)
        else:
            self._model = "none"

    def _prefix_scheme(self) -> str:
        if self._has_json or not self._pieces:
            return tokenizer_json.prefix_scheme(self._file)
        if not self._config.get("add_prefix_space", bool, self._pieces.adds_prefix):
            return "never"
        return "" if self._config.get("legacy", bool, True) else "first"

    def _spelling(self, role: str) -> str | None:
        value = self._config.values.get(f"{role}_token")
        text = value.get("content") if type(value) is dict else value
        return text if type(text) is str else None

    def _added(self) -> list[Config]:
        """The tokens that are cut out before the rest, each as tokenizer.json lists them."""
        if (self._has_json and not self._rwkv) or self._model == "bert":
            return self._file.sections("added_tokens")
        ids = self._file.section("model").get("vocab", dict, {})
        older = self._checkpoint.read_json("added_tokens.json", required=False)
        found = {older.get(text, int): {"content": text} for text in older.values}
        ids = ids | older.values
        named = {self._spelling(role) for role in _ROLES} | {"<|endoftext|>"}
        found |= {ids[text]: {"content": text, "special": True} for text in named & ids.keys()}
        described = self._config.section("added_tokens_decoder")
        for token in described.values:
            if not token.isdecimal():
                raise described.error(f"added token {token!r} has no id; make it a whole number")
            found[int(token)] = described.section(token).values
        return [Config({**item, "id": token}, self._config.path) for token, item in found.items()]

    def _listed(self) -> list[Token]:
        if self._model == "t5":
            scores = tokenizer_encoders.unigram_scores(self._file)
            return [(token, text, Kind.NORMAL) for token, (text, _) in enumerate(scores)]
        vocabulary = self._file.section("model").get("vocab", dict)
        if not vocabulary:
            raise self._file.error("its vocabulary is empty; use the checkpoint's own file")
        return [(token, text, Kind.NORMAL) for text, token in vocabulary.items()]

    def _sentence_pieces(self, added: list[Token]) -> list[Token]:
        if self._pieces:
            tokens = self._pieces.tokens
        else:
            kinds = dict.fromkeys(BYTES, Kind.BYTE)
            kinds[self._file.section("model").get("unk_token", str, "<unk>")] = Kind.UNKNOWN
            tokens = [(i, text, kinds.get(text, Kind.NORMAL)) for i, text, _ in self._listed()]
        taken = {token for token, _, _ in added}
        kept = [token for token in tokens if type(token[0]) is not int or token[0] not in taken]
        # Those that are cut out are looked for in the text as it is.
        return [
            (token, text.replace(SPACE, " ") if kind == Kind.USER_DEFINED else text, kind)
            for token, text, kind in kept + added
        ]

    def _scores(self, texts: list[str]) -> list[float]:
        if self._pieces:
            scores = self._pieces.scores
        elif self._model == "t5":
            scores = dict(tokenizer_encoders.unigram_scores(self._file))
        else:  # a token scores as the first merge that makes it
            merges = tokenizer_json.merges(self._file, {text for _, text, _ in self._listed()})
            made = dict.fromkeys(merge.replace(" ", "") for merge in merges)
            scores = {text: -float(rank) for rank, text in enumerate(made)}
        return [scores.get(text, -1e9) for text in texts]

    def _strips(self, added: list[Config], size: int) -> list[int]:
        strips = [0] * size
        for token in added:
            if token.get("single_word", bool, False):
                raise token.error(
                    f"token {token.get('content', str)!r} counts only as a whole word, "
                    f"which is not supported; {tokenizer_json.SUPPORTED}"
                )
            left, right = (token.get(side, bool, False) for side in ("lstrip", "rstrip"))
            strips[token.get("id", int)] = left * Strip.LEFT.value + right * Strip.RIGHT.value
        return strips

    def _named_ids(self, ids: dict[str, int], size: int) -> dict[str, Key]:
        config = self._checkpoint.config
        model = config.section("text_config").values | config.values
        generation = self._checkpoint.read_json("generation_config.json", required=False)

        first, last, doubled = tokenizer_json.frame(self._file)
        method = self._file.section("model").values
        used = {"bos": ids.get(first), "eos": ids.get(last)}
        if self._model in ("bert", "t5"):
            used["unk"] = method.get("unk_id", ids.get(str(method.get("unk_token"))))

        def candidates(role: str) -> list[int]:
            found: list[object] = [used.get(role), ids.get(self._spelling(role) or "")]
            for value in (model.get(f"{role}_token_id"), generation.values.get(f"{role}_token_id")):
                found += value if isinstance(value, list) else [value]
            if self._pieces and all(token is None for token in found):
                found.append(self._pieces.roles.get(role))
            return list(dict.fromkeys(t for t in found if type(t) is int and 0 <= t < size))

        keys: dict[str, Key] = {
            f"tokenizer.ggml.{name}_token_id": token
            for role, names in _ROLES.items()
            for name, token in zip(names, candidates(role), strict=False)
        }
        if len(endings := candidates("eos")) > len(_ROLES["eos"]):  # llama.cpp has no key for more
            keys["tokenizer.ggml.eos_token_ids"] = endings
        suppressed = generation.get("suppress_tokens", list, [])
        if suppressed := [t for t in suppressed if type(t) is int and 0 <= t < size]:
            keys[SUPPRESS_KEY] = suppressed
        usual = self._model == "llama" and not self._has_json
        adds_bos = bool(first) or self._config.get("add_bos_token", bool, usual)
        keys["tokenizer.ggml.add_bos_token"] = adds_bos
        if last in ids or self._model == "t5":
            keys["tokenizer.ggml.add_eos_token"] = last in ids
            keys["tokenizer.ggml.add_sep_token"] = bool(doubled)
        if last in ids and (doubled or self._model == "bert"):
            keys["tokenizer.ggml.seperator_token_id"] = ids[last]
        return keys

    def _chat_templates(self) -> dict[str, str]:
        """By name. As in transformers, files take the place of what the JSON holds."""
        paths = {path.stem: path for path in self._checkpoint.named_templates}
        if path := self._checkpoint.find("chat_template.jinja"):
            paths["default"] = path
        config = self._config
        if not config.values.get("chat_template"):
            config = self._checkpoint.read_json("chat_template.json", required=False)
        if "default" in paths:
            listed = {}
        elif isinstance(config.values.get("chat_template"), list):
            sections = config.sections("chat_template")
            listed = {each.get("name", str): each.get("template", str) for each in sections}
        else:
            listed = {"default": config.get("chat_template", str, "")}
        return listed | {name: files.read_text(path, "utf-8") for name, path in paths.items()}

    def _template_keys(self) -> dict[str, Key]:
        """Named as llama.cpp names them."""
        found = self._chat_templates().items()
        named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in found if name and text}
        default = named.pop("default", rwkv.CHAT_TEMPLATE if self._rwkv else "")
        return {
            **{f"{TEMPLATE_KEY}.{name}": text for name, text in named.items()},
            **({f"{TEMPLATE_KEY}s": list(named)} if named else {}),
            TEMPLATE_KEY: default,
        }

    def _rwkv_keys(self, path: Path, size: int) -> dict[str, Key]:
        """Token 0 parts documents, and a blank line ends a turn."""
        names = [token.get("content", str) for token in self._added() if token.get("id", int) == 0]
        tokens: list[Token] = [(0, names[0] if names else "<s>", Kind.CONTROL), *_rwkv_tokens(path)]
        ending = [token for token, text, _ in tokens if text == rwkv.escaped(rwkv.END_OF_TURN)]
        return {
            **token_keys(self._file, tokens, size),
            "tokenizer.ggml.bos_token_id": 0,
            "tokenizer.ggml.eos_token_id": 0,
            **({"tokenizer.ggml.eot_token_id": ending[0]} if ending else {}),
            "tokenizer.ggml.add_bos_token": False,
        }

    def _listed_keys(self, size: int) -> dict[str, Key]:
        added = self._added()
        if self._model == "llama":  # Gemma lists an image token that its text models lack
            added = [token for token in added if token.get("id", int) < size]
        tokens: list[Token] = [
            (t.get("id", int), t.get("content", str), _kind_of(t)) for t in added
        ]
        tokens = (
            self._sentence_pieces(tokens) if self._model == "llama" else self._listed() + tokens
        )
        ids = {text: token for token, text, _ in tokens if text}
        keys = token_keys(self._file, tokens, size)
        texts = cast(list[str], keys["tokenizer.ggml.tokens"])
        if self._model in ("llama", "t5"):
            keys["tokenizer.ggml.scores"] = cast(Key, self._scores(texts))
        elif self._model == "bert":
            for token, kind in enumerate(cast(list[int], keys["tokenizer.ggml.token_type"])):
                if kind == Kind.NORMAL:
                    texts[token] = tokenizer_encoders.word_piece_spelling(texts[token])
        else:
            keys["tokenizer.ggml.merges"] = tokenizer_json.merges(self._file, ids)
        # Without the key, a Phi-3 file is taken to strip as the published ones do.
        if any(strips := self._strips(added, size)) or self._model == "llama":
            keys[STRIP_KEY] = strips
        return keys | self._named_ids(ids, size)

    def keys(self, size: int) -> dict[str, Key]:
        if self._model == "none":
            warning = f"{self._checkpoint.folder} has no tokenizer; the model will take only ids"
            warnings.warn(warning, Notice, stacklevel=2)
            return {"tokenizer.ggml.model": "none"}
        return {
            "tokenizer.ggml.model": self._model,
            **self._method,
            **(self._rwkv_keys(self._rwkv, size) if self._rwkv else self._listed_keys(size)),
            **self._template_keys(),
        }
