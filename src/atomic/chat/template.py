"""From messages to a prompt's tokens, through the file's chat template."""

import time
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from atomic.chat.reasoning import sections_of
from atomic.errors import AtomicError, InputError, Notice
from atomic.generation.prompt import Prompt
from atomic.platform.locks import importing
from atomic.store.gguf import GGUF
from atomic.text import rwkv
from atomic.text.remembered import Remembered
from atomic.text.tokenizer import Tokenizer, any_of, checked_text, within_reach

if TYPE_CHECKING:
    from atomic.chat.sandbox import Template

# Put inside each control token that a message spells, so that it is not read as one. Checked text
# holds no surrogates, so it cannot hold this.
_BREAK = "\udfff"

_PLAIN = "{{ messages | map(attribute='content') | join('\n') }}"
_NAMED = {"rwkv-world": rwkv.CHAT_TEMPLATE}  # some files hold only a name
_SHAPE = "messages must be a list such as [{'role': 'user', 'content': 'Hello'}]"

_MARKED_MESSAGES = 3  # the latest, and the first besides

Messages = Sequence[Mapping[str, Any]]


def _tails(text: str, messages: Messages) -> list[int]:
    tails, end = [], len(text)
    for message in [*messages[:1], *messages[1:][-_MARKED_MESSAGES:]][::-1]:
        content = (message.get("content") or "").strip()
        if content and (start := text.rfind(content, 0, end)) >= 0:
            tails.append(len(text[start + len(content) :].encode()))
            end = start
    return tails


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


class ChatFormat:
    def __init__(
        self,
        file: GGUF,
        tokenizer: Tokenizer,
        source: str | None = None,
        longest: int | None = None,
    ) -> None:
        """`source` replaces the file's template. A prompt far over `longest` tokens is refused."""
        self.longest = longest
        self.file = file
        self.tokenizer = tokenizer
        self._control = any_of(tokenizer.vocabulary.control)
        self._recent = Remembered(tokenizer.method.encode)
        self._is_the_files = source is None
        source = file.get("tokenizer.chat_template", str, "") if source is None else source
        self.source = _NAMED.get(source, source)
        self._spaced = tokenizer.prefix.at_start or isinstance(tokenizer.method, rwkv.World)
        self.sections = sections_of(self.source, tokenizer)
        self._template: Template | None = None
        if not self.source:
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

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        with importing:
            from atomic.chat.sandbox import Template

        if not (
            isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))
        ):
            raise InputError(_SHAPE)
        vocabulary = self.tokenizer.vocabulary
        named = {"bos": vocabulary.bos, "eos": vocabulary.eos, "unk": vocabulary.unknown}
        given: dict[str, object] = {"add_generation_prompt": True, "tools": None, "documents": None}
        given |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        for name, token in named.items():
            given[f"{name}_token"] = "" if token is None else vocabulary.tokens[token]
        try:
            given |= {name: self._defused(value) for name, value in variables.items()}
            self._template = self._template or Template(self.source or _PLAIN)
            return self._template.render(given | {"messages": self._defused(messages)})
        except AtomicError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            if not self._is_the_files:
                raise InputError(f"the chat template failed ({error}); correct it") from None
            raise self.file.error(
                f"its chat template failed ({error}); continue plain text with --raw or `generate`"
            ) from None

    def text(self, messages: Messages, go_on: bool) -> str:
        """With `go_on`, it ends inside the last message and not at the start of a reply."""
        text = self.render(messages, {"add_generation_prompt": not go_on}).replace(_BREAK, "")
        if not go_on:
            return text
        said = (messages[-1].get("content") or "").lstrip()
        if (start := text.rfind(said.rstrip())) < 0:
            _refuse("it changes the last one, so that cannot be continued")
        return text[:start] + (said if text.startswith(said, start) else said.rstrip())

    def prompt(self, messages: Messages, **variables: Any) -> Prompt:
        """`variables` are the template's own, such as `tools` and `enable_thinking`."""
        text = self.render(messages, variables)
        tokenizer, parts = self.tokenizer, []
        for index, part in enumerate(self._control.split(text)):
            parts += (
                [part] if index % 2 else tokenizer.plain_pattern.split(part.replace(_BREAK, ""))
            )
        ids = within_reach(tokenizer.ids_of(parts, self._recent.encode), self.longest)
        ids = tokenizer.vocabulary.with_bos(ids)
        tags = self.sections.reasoning
        thinking = bool(tags and text.rstrip().endswith(tags.opening))
        return Prompt(
            ids, thinking, self._spaced, _tails(text.replace(_BREAK, ""), messages), self.sections
        )
