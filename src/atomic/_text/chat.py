"""From messages to a prompt's tokens, through the file's chat template."""

import json
import re
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from atomic._errors import AtomicError, InputError, Notice
from atomic._gguf import GGUF
from atomic._text.tokenizer import Tokenizer, any_of, checked_text

if TYPE_CHECKING:
    from jinja2 import Template

# Put inside each control token that a message spells, so that it is not read as one. Checked text
# holds no surrogates, so it cannot hold this.
_BREAK = "\udfff"

_PLAIN = "{{ messages | map(attribute='content') | join('\n') }}"
_SHAPE = "messages must be a list such as [{'role': 'user', 'content': 'Hello'}]"


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, leaves HTML's characters alone, as models expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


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
        self._source = file.get("tokenizer.chat_template", str, "")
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

    def _render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError(_SHAPE)
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise InputError(_SHAPE)
        vocabulary = self._tokenizer._vocabulary
        named = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        spelled = {
            k: "" if token is None else vocabulary.tokens[token] for k, token in named.items()
        }
        try:
            self._template = self._template or _compile(self._source or _PLAIN)
            return self._template.render(
                messages=self._defused(messages), add_generation_prompt=True, **spelled
            )
        except AtomicError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise self._file.error(
                f"its chat template failed ({error}); continue plain text with --raw or `generate`"
            ) from None

    def prompt(self, messages: Sequence[Mapping[str, Any]]) -> tuple[list[int], bool]:
        """The tokens to feed, and whether they leave a scratchpad open."""
        text = self._render(messages)
        vocabulary, ids = self._tokenizer._vocabulary, []
        for index, part in enumerate(self._control.split(text)):
            if index % 2:
                ids.append(vocabulary.control[part])
            else:
                ids += self._tokenizer.encode(part.replace(_BREAK, ""))
        return vocabulary.with_bos(ids), text.rstrip().endswith("<think>")
