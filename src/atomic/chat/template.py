"""From messages to a prompt's tokens, through the file's chat template."""

import re
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn

from atomic.chat.messages import (
    LETTERS,
    Message,
    arranged,
    checked_messages,
    example_of,
    marker,
    markers_in,
)
from atomic.chat.questions import normalized
from atomic.chat.reasoning import HARMONY_SECTIONS, opens_scratchpad, sections_of
from atomic.errors import AtomicError, InputError, Notice
from atomic.generation import Messages, Prompt, Sections
from atomic.platform.locks import cached, importing
from atomic.store.gguf import GGUF
from atomic.text import TokenCache, Tokenizer, any_of, checked_text, rwkv, split_at, within_reach

if TYPE_CHECKING:
    from atomic.chat.sandbox import Template

# Put inside each control token that a message spells, so that it is not read as one. Checked text
# holds no surrogates, so it cannot hold this. A template that prints a dict escapes it.
_BREAK, _ESCAPED_BREAK = "\udfff", r"\udfff"
# What a template deletes from messages, such as "/think".
_DELETION = re.compile(r"""replace\(['"]([^'"]{1,32})['"], *(?:''|"")\)""")

_PLAIN = "{{ messages | map(attribute='content') | join('\n') }}"
_NAMED = {"rwkv-world": rwkv.CHAT_TEMPLATE}  # some files hold only a name
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_EXAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": _NO_PARAMETERS},
}

_MARKED_MESSAGES = 3  # the latest, and the first besides
_MOST_PROBES = 256


def _tails(text: str, messages: list[Message]) -> list[int]:
    """Returns the bytes of `text` after some messages, where the prefix cache takes checkpoints."""
    tails, end = [], len(text)
    for message in [*messages[:1], *messages[1:][-_MARKED_MESSAGES:]][::-1]:
        content = message["content"].strip()
        if content and (start := text.rfind(content, 0, end)) >= 0:
            tails.append(len(text[start + len(content) :].encode()))
            end = start
    return tails


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


class ChatFormat:
    """A chat template, with the tokenizer that reads its text."""

    def __init__(
        self,
        file: GGUF,
        tokenizer: Tokenizer,
        source: str | None = None,
        longest: int | None = None,
    ) -> None:
        """`source` replaces the file's template. A prompt far over `longest` tokens is refused."""
        self.file = file
        self.tokenizer = tokenizer
        self.longest = longest
        self._control = any_of(tokenizer.vocabulary.control)
        self._cache = TokenCache(tokenizer.method.encode)
        self._is_the_files = source is None
        source = file.get("tokenizer.chat_template", str, "") if source is None else source
        self.source = _NAMED.get(source, source)
        self._deleted = list(dict.fromkeys(_DELETION.findall(self.source)))[:8]
        self._spaced = tokenizer.prefix.at_start or isinstance(tokenizer.method, rwkv.World)
        self.sections = sections_of(self.source, tokenizer)
        self.is_harmony = self.sections is HARMONY_SECTIONS
        self.normalizes = file.get("atomic.normalizes_questions", bool, False)
        self._probes: dict[tuple[str, str], bool] = {}
        if not self.source:
            warning = f"{file.path} has no chat template, so the text is continued plainly"
            warnings.warn(warning, Notice, stacklevel=2)

    @cached
    def _template(self) -> "Template":
        with importing:
            from atomic.chat.sandbox import Template

        return Template(self.source or _PLAIN)

    def _defused(self, value: object, name: str) -> Any:
        if isinstance(value, str):
            text = checked_text(value, name).replace(_ESCAPED_BREAK, f"\\{_BREAK}udfff")
            return self._control.sub(lambda token: token[0][0] + _BREAK + token[0][1:], text)
        if isinstance(value, Mapping):
            return {self._defused(k, name): self._defused(v, name) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._defused(item, name) for item in value]
        return value

    def _defuse_fragments(self, messages: list[Message]) -> None:
        """Keeps a template that joins messages or deletes words from making a control token."""
        for role in LETTERS:
            own = [each for each in messages if each["role"] == role]
            text = "".join(each["content"].strip() for each in own)
            if any(self._control.search(text := text.replace(w, "")) for w in ("", *self._deleted)):
                breaks = {ord(t[0]): t[0] + _BREAK for t in self.tokenizer.vocabulary.control}
                for message in own:
                    message["content"] = message["content"].translate(breaks)

    def _run(self, messages: object, variables: Mapping[str, Any]) -> str:
        vocabulary = self.tokenizer.vocabulary
        named = {"bos": vocabulary.bos, "eos": vocabulary.eos, "unk": vocabulary.unknown}
        given: dict[str, object] = {"add_generation_prompt": True, "tools": None, "documents": None}
        for name, token in named.items():
            given[f"{name}_token"] = "" if token is None else vocabulary.tokens[token]
        given |= {**variables, "raise_exception": _refuse, "messages": messages}
        try:
            return self._template.render(given).replace(_ESCAPED_BREAK, _BREAK)
        except AtomicError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise self._faulty(f"failed ({error})") from None

    def _faulty(self, fault: str) -> AtomicError:
        if not self._is_the_files:
            return InputError(f"the chat template {fault}; correct its Jinja text")
        return self.file.error(
            f"its chat template {fault}; continue plain text with --raw or `generate`"
        )

    def _keeps(self, tools: object, shape: str) -> bool:
        """Returns whether a conversation of this shape renders with all that was said in it."""
        tools = [_EXAMPLE_TOOL] if tools else None if tools is None else []
        if (kept := self._probes.get(key := (shape, repr(tools)))) is None:
            said = {marker(index) for index, letter in enumerate(shape) if letter in "sua"}
            try:
                kept = said <= markers_in(self._run(example_of(shape), {"tools": tools}))
            except AtomicError:
                kept = False
            if len(self._probes) >= _MOST_PROBES:
                self._probes.clear()
            self._probes[key] = kept
        return kept

    @cached
    def _is_single_turn(self) -> bool:
        """Whether it shows the last question alone. Such a model has learnt to read no more."""
        try:
            return markers_in(self._run(example_of("suau"), {})) == {marker(3)}
        except AtomicError:
            return False

    def _arranged(self, messages: list[Message], tools: object) -> list[Message]:
        return messages if self._is_single_turn else arranged(messages, partial(self._keeps, tools))

    def _refuse_if_far_too_long(self, messages: list[Message]) -> None:
        """Saves rendering megabytes. Replies are not counted, since templates cut out reasoning."""
        if self.longest and sum(len(each["content"]) + 8 for each in messages) > 16 * self.longest:
            texts = (each["content"] if each["role"] != "assistant" else "" for each in messages)
            ids = (chain([0], self.tokenizer.encode_lazily(text.strip())) for text in texts)
            within_reach(chain.from_iterable(ids), self.longest)

    def _as_read(self, messages: list[Message]) -> list[Message]:
        """Returns checked messages, with the user's in the spelling that the model has learnt."""
        if not self.normalizes:
            return messages
        return [
            each | {"content": normalized(each["content"])} if each["role"] == "user" else each
            for each in messages
        ]

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """Returns the template's text, in which the messages' control tokens are broken up."""
        checked = checked_messages(messages)
        self._refuse_if_far_too_long(checked)
        checked = self._as_read(checked)  # before defusing, as it may come to spell a control token
        checked = [self._defused(each, f"messages[{n}]") for n, each in enumerate(checked)]
        self._defuse_fragments(checked)
        variables = {name: self._defused(value, name) for name, value in variables.items()}
        if variables.get("tools") is None and not self._keeps(None, "u") and self._keeps([], "u"):
            variables["tools"] = []  # Hermes' template for tools cannot do without the list
        tools = variables.get("tools")

        def shown(indices: list[int]) -> set[str]:
            marked = [*checked]
            for index in indices:
                marked[index] = checked[index] | {"content": marker(index)}
            return markers_in(self._run(self._arranged(marked, tools), variables).lower())

        # A template may know other roles, such as `ipython`. Marked content shows whether it does.
        others = [n for n, m in enumerate(checked) if m["role"] not in LETTERS and m["content"]]
        found = shown(others) if others else set()
        for index in (index for index in others if marker(index) not in found):
            raise InputError(
                f"the chat template leaves out messages[{index}], whose role is "
                f"{checked[index]['role']!r}; use one of {', '.join(LETTERS)}"
            )
        text = self._run(self._arranged(checked, tools), variables)
        asked = [index for index, each in enumerate(checked) if each["role"] == "user"]
        verbatim = any(checked[index]["content"].strip() in text for index in asked)
        if asked and not (verbatim or shown(asked)):
            raise self._faulty("leaves out what the user says")
        return text

    def text(self, messages: Messages, go_on: bool) -> str:
        """Returns the prompt's text. With `go_on`, it ends inside the last message."""
        text = self.render(messages, {"add_generation_prompt": not go_on}).replace(_BREAK, "")
        if not go_on:
            return text
        said: str = self._as_read(checked_messages(messages[-1:]))[0]["content"].lstrip()
        if (start := text.rfind(said.rstrip())) < 0:
            _refuse("it changes the last one, so that cannot be continued")
        return text[:start] + (said if text.startswith(said, start) else said.rstrip())

    def _runs(self, text: str) -> Iterator[tuple[str, str]]:
        for part, control in split_at(self._control, text):
            for run, token in split_at(self.tokenizer.plain_pattern, part.replace(_BREAK, "")):
                yield run, token or control

    def prompt(self, messages: Messages, **variables: Any) -> Prompt:
        """Returns the prompt. `variables` are the template's own, such as `enable_thinking`."""
        text, tokenizer = self.render(messages, variables), self.tokenizer
        ids = within_reach(tokenizer.ids_of(self._runs(text), self._cache.encode), self.longest)
        # A grammar of Harmony's covers one message, so it must not look for tags.
        sections = Sections() if self.is_harmony else self.sections
        thinking = opens_scratchpad(text, sections)
        tails = _tails(text.replace(_BREAK, ""), self._as_read(checked_messages(messages)))
        return Prompt(tokenizer.vocabulary.with_bos(ids), thinking, self._spaced, tails, sections)
