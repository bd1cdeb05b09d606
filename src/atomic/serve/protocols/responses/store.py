"""The responses that later requests may refer to."""

import json
import threading
from collections import OrderedDict

from atomic.serve.body import Json, encoded

_BYTES = 64 << 20
_LARGEST = 8 << 20  # as a request's body, since each continuation parses it again
_OVERHEAD = 400  # bytes of an entry beside its JSON


class Store:
    """In memory, for any thread. The least recently used leave first. An owner sees its own."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        self._size = 0
        self._lock = threading.RLock()

    def keep(self, owner: str, response: Json, inputs: list[Json]) -> bool:
        """Returns whether it was small enough. `inputs` are all the items before its output."""
        if len(data := encoded([response, inputs])) > _LARGEST:
            return False
        with self._lock:
            self.drop(owner, response["id"])
            self._entries[owner, response["id"]] = data
            self._size += len(data) + _OVERHEAD
            while self._size > _BYTES:
                self.drop(*next(iter(self._entries)))
        return True

    def find(self, owner: str, name: str) -> tuple[Json, list[Json]] | None:
        with self._lock:
            if (data := self._entries.get((owner, name))) is None:
                return None
            self._entries.move_to_end((owner, name))
        response, inputs = json.loads(data)
        return response, inputs

    def drop(self, owner: str, name: str) -> bool:
        with self._lock:
            data = self._entries.pop((owner, name), None)
            self._size -= 0 if data is None else len(data) + _OVERHEAD
        return data is not None
