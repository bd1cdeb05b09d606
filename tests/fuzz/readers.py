import warnings
from contextlib import contextmanager

import atomic
from atomic.errors import Notice
from fuzz.checkpoints import Checkpoints
from fuzz.drafters import Drafters
from fuzz.edits import Choices
from fuzz.models import Models, Tokenizers
from fuzz.sessions import Sessions

READERS = {
    "gguf": Models,
    "tokenizer": Tokenizers,
    "session": Sessions,
    "checkpoint": Checkpoints,
    "drafter": Drafters,
}


@contextmanager
def _only_notices():
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", Notice)
        yield


def prepared(name, folder):
    """A function of an input, which says whether the reader took it and raises for a fault."""
    with warnings.catch_warnings(action="ignore"):
        reader = READERS[name](folder)

    def accepts(data):
        try:
            with _only_notices():
                reader(Choices(data))
        except atomic.AtomicError:
            return False
        return True

    return accepts
