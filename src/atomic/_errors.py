"""What bad input raises. A message is one line that names the cause and the cure."""

CLOSED = "the model is closed; load it again"


def needs_extra(what: str, extra: str) -> str:
    """By the package's name, pip adds an extra from any folder, and compiles nothing again."""
    return f"{what} needs the `{extra}` extra; run `pip install 'atomic-slm[{extra}]'`"


class AtomicError(Exception):
    """The base of every error that bad input causes."""


class ModelError(AtomicError):
    """A model file or checkpoint is missing, damaged, or of a kind that is not supported."""


class InputError(AtomicError, ValueError):
    """An argument, a prompt or a saved session cannot be used."""


class ContextError(InputError):
    """The tokens do not fit in the context."""


class StorageError(AtomicError):
    """The system refused disk space, memory or threads."""


class Notice(UserWarning):
    """Something that the user should know, though the work goes on."""
