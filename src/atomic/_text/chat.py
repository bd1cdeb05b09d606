"""From messages to a prompt's tokens, through the file's chat template."""

import json
import re
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from atomic._errors import AtomicError, InputError, Notice
from atomic._gguf import GGUF
from atomic._text import rwkv
from atomic._text.tokenizer import Tokenizer, any_of, checked_text

if TYPE_CHECKING:
    from jinja2 import Template

# Put inside each control token that a message spells, so that it is not read as one. Checked text
# holds no surrogates, so it cannot hold this.
_BREAK = "\udfff"

_PLAIN = "{{ messages | map(attribute='content') | join('\n') }}"
_NAMED = {"rwkv-world": rwkv.CHAT_TEMPLATE}  # some files hold only a name
_SHAPE = "messages must be a list such as [{'role': 'user', 'content': 'Hello'}]"


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, leaves HTML's characters alone, as models expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _compile(source: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    # `generation` blocks only mark text for training; `with` is a block that does nothing.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
    return environment.from_string(source)


class ChatFormat:
    def __init__(self, file: GGUF, tokenizer: Tokenizer) -> None:
        self._file = file
        self._tokenizer = tokenizer
        self._control = any_of(tokenizer._vocabulary.control)
        source = file.get("tokenizer.chat_template", str, "")
        self._source = _NAMED.get(source, source)
        # Whether a reply starts with a space that is no part of it.
        self.spaced = tokenizer._prefix.at_start or isinstance(tokenizer._method, rwkv.World)
        self._template: Template | None = None
        if not self._source:
            warning = f"{file.path} has no chat template, so the text is continued plainly"
            warnings.warn(warning, Notice, stacklevel=2)

    def _defused(self, value: object) -> object:
        if isinstance(value, str):
            text = checked_text(value, "a message")
            return self._control.sub(lambda token: token[0][0] + _BREAK + token[0][1:], text)
        if isinstance(value, Mapping):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._defused(item) for item in value]
        return value

    def _render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        if not (
            isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))
        ):
            raise InputError(_SHAPE)
        vocabulary = self._tokenizer._vocabulary
        named = {"bos": vocabulary.bos, "eos": vocabulary.eos, "unk": vocabulary.unknown}
        given: dict[str, object] = {"add_generation_prompt": True, "tools": None, "documents": None}
        for name, token in named.items():
            given[f"{name}_token"] = "" if token is None else vocabulary.tokens[token]
        try:
            given |= {name: self._defused(value) for name, value in variables.items()}
            self._template = self._template or _compile(self._source or _PLAIN)
            return self._template.render(given, messages=self._defused(messages))
        except AtomicError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise self._file.error(
                f"its chat template failed ({error}); continue plain text with --raw or `generate`"
            ) from None

    def prompt(
        self, messages: Sequence[Mapping[str, Any]], **variables: Any
    ) -> tuple[list[int], bool]:
        """The tokens to feed, and whether they leave a scratchpad open.

        `variables` are the template's own, such as `tools` and `enable_thinking`.
        """
        text = self._render(messages, variables)
        tokenizer, parts = self._tokenizer, []
        for index, part in enumerate(self._control.split(text)):
            parts += (
                [part] if index % 2 else tokenizer._plain_pattern.split(part.replace(_BREAK, ""))
            )
        ids = tokenizer._vocabulary.with_bos(list(tokenizer._ids_of(parts)))
        return ids, text.rstrip().endswith("<think>")
