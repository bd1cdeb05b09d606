"""The models that the server runs."""

from typing import TYPE_CHECKING, NamedTuple

from atomic.model import Model

if TYPE_CHECKING:
    from atomic.serve.remote import Remote


class Served(NamedTuple):
    model: Model
    name: str  # in responses


class Models(NamedTuple):
    main: Served
    token_limit: int | None = None  # of a reply
    larger: "Served | Remote | None" = None  # answers the chats that `main` is in doubt about
    threshold: float = 0  # of that doubt

    def find(self, name: str | None) -> Served:
        """Returns the model that a request names. With one model, any name means it."""
        return self.main

    @property
    def listed(self) -> list[Served]:
        return [self.main]

    @property
    def loaded(self) -> list[Served]:
        return [each for each in (self.main, self.larger) if isinstance(each, Served)]
