"""What was said in one line of a conversation, and its JSON in a saved session."""

from typing import Any, NamedTuple, Self

from atomic.text import checked_text


def joined(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


class Turn(NamedTuple):
    document: str  # goes before the question, so that an edited question does not read it again
    question: str
    answer: str


class Branch(NamedTuple):
    system: str = ""
    turns: tuple[Turn, ...] = ()
    document: str = ""  # read already, and waiting for the next question

    def messages(self, question: str) -> list[dict[str, str]]:
        """With `question` as the next one."""
        said = [("system", self.system)] if self.system else []
        for turn in self.turns:
            said += [("user", joined(turn.document, turn.question)), ("assistant", turn.answer)]
        said.append(("user", joined(self.document, question)))
        return [{"role": role, "content": content} for role, content in said]

    def with_document(self, document: str) -> Self:
        return self._replace(document=joined(self.document, document))

    def before_last_turn(self) -> Self:
        return self._replace(turns=self.turns[:-1], document=self.turns[-1].document)

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"turns": [turn._asdict() for turn in self.turns]}

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        """Another shape raises `KeyError`, `TypeError` or `ValueError`."""

        def texts(holder: Any, *keys: str) -> list[str]:
            return [checked_text(holder[key], key) for key in keys]

        system, document = texts(saved, "system", "document")
        if not isinstance(saved["turns"], list):
            raise TypeError
        turns = tuple(Turn(*texts(turn, *Turn._fields)) for turn in saved["turns"])
        return cls(system, turns, document)
