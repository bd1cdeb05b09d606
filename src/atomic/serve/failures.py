"""Errors as HTTP statuses."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from atomic.errors import AtomicError, ContextError, InputError, StorageError

_LONGEST_MESSAGE = 1000  # some quote a value, which may be huge


class Refusal(AtomicError):
    """An error that knows its HTTP status. `param` is the field at fault."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.code, self.param = status, code, param


def invalid(param: str, problem: str) -> Refusal:
    return Refusal(400, f"{param}: {problem}", param=param)


def not_offered(what: str, cure: str, param: str | None = None) -> Refusal:
    return Refusal(501, f"Atomic does not offer {what}; {cure}", "not_implemented", param)


def refusal_of(error: Exception) -> Refusal:
    """Gives any error a status. Logs where a bug struck, but not its words: they may be private."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ContextError):
        return Refusal(400, str(error), "context_length_exceeded")
    if isinstance(error, InputError):
        return Refusal(400, str(error))
    if isinstance(error, AtomicError):
        return Refusal(503 if isinstance(error, StorageError) else 500, str(error))
    name, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("atomic").error("internal error: %s at\n%s", name, frames)
    return Refusal(500, f"an internal error ({name}) ended this request; see the server's log")


@contextmanager
def naming(path: Path, name: str) -> Iterator[None]:
    """Puts a model's name for its path in errors: the folders are none of a client's business."""
    try:
        yield
    except AtomicError as error:
        if len(path.parts) < 2 or str(path) not in str(error):
            raise
        refusal, message = refusal_of(error), str(error).replace(str(path), name)
        raise Refusal(refusal.status, message, refusal.code, refusal.param) from None


def error_body(refusal: Refusal) -> dict[str, Any]:
    """Returns OpenAI's shape, which is also that of protocols with none of their own."""
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": str(refusal),
            "type": "rate_limit_error" if refusal.status == 429 else kind,
            "param": refusal.param,
            "code": refusal.code,
        }
    }
