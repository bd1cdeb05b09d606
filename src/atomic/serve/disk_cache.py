"""Keeps long prompts' sequences in a folder, across restarts and evictions.

    DIR/prefixes-v1/SPACE-HASH.session   a saved session
                    SPACE-HASH.tokens    its tokens as int32, written last; HASH is theirs
                    STAMP.digest         the SHA-256 of the model file that has this stamp

SPACE is a hash of the weights, the KV options and the owner. The folder is the only index, so
several servers may share it, and anything in it may be removed at any time. A file's time of
modification is its last use.
"""

import hashlib
import logging
import os
import re
import tempfile
from array import array
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from atomic.errors import AtomicError, InputError, StorageError
from atomic.generation import shared_start
from atomic.runtime import Engine, Sequence, session_file
from atomic.store import files
from atomic.store.gguf import GGUF

_VERSION = 1
_NAME = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?\.(session|tokens|digest)")
_MOST_ENTRIES = 512  # a look-up may compare with each
_MOST_PENDING = 8  # writes of one model; each holds a sequence in memory
_SHORTEST = 256  # tokens
# An entry is written or read whole. It has to save so many tokens, and one in so many of its own.
_LEAST_GAIN, _GAIN_SHARE = 64, 16
_READ_SHARE = 64


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _write(path: Path, data: bytes) -> None:
    with files.replacing(path) as temporary:
        temporary.chmod(0o600)
        temporary.write_bytes(data)


class CacheFolder:
    """The files of all the models, within `most_bytes`. One thread writes them."""

    def __init__(self, parent: Path, most_bytes: int) -> None:
        self.path, self.most_bytes = parent / f"prefixes-v{_VERSION}", most_bytes
        self.writer = ThreadPoolExecutor(1, "cache")  # Python lets it finish before it exits
        self._said: set[str] = set()
        self.make_room(0)

    def _create(self) -> None:
        cure = "choose another --cache-dir"
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.path) as probe:
                if os.fstat(probe.fileno()).st_uid != self.path.lstat().st_uid:
                    raise StorageError(f"{self.path} belongs to another user; {cure}")
            self.path.chmod(0o700)
        except OSError as error:
            raise StorageError(f"cannot write to {self.path}: {error.strerror}; {cure}") from None

    def names(self) -> list[str]:
        with suppress(OSError):
            return [path.name for path in self.path.iterdir() if _NAME.fullmatch(path.name)]
        return []

    def note(self, problem: str) -> None:
        """Logs a kind of problem once."""
        if (kind := re.sub(r"[0-9a-f]{32}", "", problem)) not in self._said:
            self._said.add(kind)
            logging.getLogger("atomic").warning("note: %s", problem)

    def touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self.path / name)

    def remove(self, entry: str) -> None:
        for suffix in ("tokens", "session", "digest"):
            files.remove(self.path / f"{entry}.{suffix}")

    def make_room(self, size: int) -> None:
        """Removes the least recently used entries until `size` more bytes fit."""
        self._create()
        sizes, used = defaultdict[str, int](int), defaultdict[str, int](int)
        for name in self.names():
            with suppress(OSError):
                status, entry = (self.path / name).stat(), name.partition(".")[0]
                used[entry] = max(used[entry], status.st_mtime_ns)
                sizes[entry] += status.st_size
        room, places = self.most_bytes - size, _MOST_ENTRIES - bool(size)
        for entry in sorted(used, key=used.__getitem__, reverse=True):
            if places and sizes[entry] <= room:
                room, places = room - sizes[entry], places - 1
            else:
                self.remove(entry)

    def recall_digest(self, file: GGUF) -> None:
        """Gives a model file its digest, and hashes it only if it has not been seen as it is."""
        statuses = (os.fstat(part.data.descriptor) for part in (file, *file.parts))
        stamp = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]
        path = self.path / f"{_hash(ascii((file.path.name, stamp)).encode())}.digest"
        with suppress(OSError, ValueError):
            if re.fullmatch("[0-9a-f]{64}", known := path.read_text()):
                file.check_unchanged()
                file.digest = known
                return self.touch(path.name)
        with suppress(StorageError):  # the next start hashes it again
            _write(path, file.digest.encode())
        return None


class DiskCache:
    """One model's entries. It is the `Backing` of that model's prefix cache."""

    def __init__(self, folder: CacheFolder, engine: Engine) -> None:
        self._folder, self._engine = folder, engine
        folder.recall_digest(engine.plan.file)
        self._weights = engine.plan.digest
        self._known: dict[str, array[int]] = {}  # the tokens of entries, by name
        self._pending: list[Future[None]] = []

    def _space(self, owner: str, long: bool) -> str:
        return _hash(ascii((self._weights, self._engine.plan.variant, long, owner)).encode())

    def _entries(self, space: str) -> dict[str, "array[int]"]:
        names = self._folder.names()
        entries = {name.removesuffix(".tokens") for name in names if name.endswith(".tokens")}
        known = {entry: tokens for entry, tokens in self._known.items() if entry in entries}
        for entry in entries - known.keys():
            if entry.startswith(space):
                with suppress(OSError):
                    data = (self._folder.path / f"{entry}.tokens").read_bytes()
                    if entry == f"{space}-{_hash(data)}":
                        known[entry] = array("i", data)
                    else:
                        self._folder.remove(entry)
        self._known = known  # replaced whole, since two threads come here
        return {
            entry: tokens
            for entry, tokens in known.items()
            if entry.startswith(space) and len(tokens) <= self._engine.longest
        }

    def _reach(self, tokens: "array[int]", shared: int) -> int:
        """Returns how many of the tokens that it shares with a prompt an entry is sure to serve."""
        return shared if shared == len(tokens) or self._engine.plan.rewinds_freely else 0

    def _restore(self, entry: str, tokens: "array[int]") -> Sequence | None:
        """Drops an entry that is damaged, or that another release or CPU computed."""
        path = self._folder.path / f"{entry}.session"
        with suppress(InputError):
            label, sequence = session_file.restore_chat(self._engine, path)
            if sequence and label == {"entry": entry} and sequence.tokens == tokens:
                self._folder.touch(path.name)
                return sequence
        self._folder.remove(entry)
        self._folder.note("a prompt on disk was damaged or out of date, so it is read again")
        return None

    def find(self, prompt: "array[int]", owner: str, held: int) -> tuple[Sequence | None, int]:
        if len(prompt) < max(_SHORTEST, held + _LEAST_GAIN):
            return None, 0
        entries = self._entries(self._space(owner, self._engine.plan.is_long(len(prompt) + 1)))
        shared = {entry: shared_start(tokens, prompt) for entry, tokens in entries.items()}
        gains = {entry: self._reach(entries[entry], shared[entry]) - held for entry in entries}
        most = max(shared.values(), default=0)
        for entry in sorted(entries, key=lambda each: (-gains[each], len(entries[each]))):
            worthwhile = gains[entry] >= max(_LEAST_GAIN, len(entries[entry]) // _READ_SHARE)
            if worthwhile and (sequence := self._restore(entry, entries[entry])):
                return sequence, most
        return None, most

    def offer(self, sequence: Sequence, owner: str) -> None:
        self._pending = [future for future in self._pending if not future.done()]
        restorable = len(sequence.tokens) >= _SHORTEST and not sequence.variant
        if restorable and len(self._pending) < _MOST_PENDING:
            with suppress(RuntimeError):  # the interpreter is exiting
                future = self._folder.writer.submit(self._keep, sequence.fork(), owner)
                future.add_done_callback(Future.result)  # so that a bug is logged
                self._pending.append(future)

    def _keep(self, sequence: Sequence, owner: str) -> None:
        folder, tokens, space = self._folder, sequence.tokens, self._space(owner, sequence.long)
        entries = self._entries(space)
        shared = {entry: shared_start(theirs, tokens) for entry, theirs in entries.items()}
        reach = {entry: self._reach(entries[entry], shared[entry]) for entry in entries}
        useful = sorted((count, entry) for entry, count in reach.items() if count >= _SHORTEST)
        for _, entry in useful[:1] + useful[-1:]:  # most likely the system prompt and the last turn
            folder.touch(f"{entry}.session")
        gain = len(tokens) - max(reach.values(), default=0)
        if gain < max(_LEAST_GAIN, len(tokens) // _GAIN_SHARE):
            return
        try:
            self._save(sequence, f"{space}-{_hash(tokens.tobytes())}")
        except AtomicError as error:
            folder.note(f"a prompt was not cached on disk: {error}")
            return
        for entry, theirs in entries.items():
            if len(theirs) - self._reach(tokens, shared[entry]) < _LEAST_GAIN:
                folder.remove(entry)

    def _save(self, sequence: Sequence, entry: str) -> None:
        folder, tokens = self._folder, sequence.tokens.tobytes()
        states = sum(state.nbytes for state in sequence.pinned().values())
        if (size := sequence.size + states + 2 * len(tokens) + 1024) > folder.most_bytes:
            raise StorageError("it is larger than the whole cache; raise --cache-disk")
        folder.make_room(size)
        path = folder.path / f"{entry}.session"
        session_file.save(self._engine, sequence, path, {"entry": entry})
        with suppress(FileNotFoundError):  # another server has made room
            path.chmod(0o600)
            _write(path.with_suffix(".tokens"), tokens)

    def flush(self) -> None:
        wait(self._pending)
        self._pending = []
