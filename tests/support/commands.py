"""Runs the installed commands."""

import os
import pty
import select
import subprocess
import sys
import termios
import time
from pathlib import Path

BIN = Path(sys.executable).parent
TIMEOUT = 300


def command(program, *words):
    return [str(BIN / program), *map(str, words)]


def run(*words, program="atomic", stdin=b"", env=None, **options):
    done = subprocess.run(
        command(program, *words),
        input=stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=TIMEOUT,
        **options,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def output(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(*words, **options):
    """The one line that bad input gets."""
    done = run(*words, **options)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ")
    return line


class Terminal:
    """A command on a pseudo-terminal."""

    def __init__(self, *words, env=None):
        self.fd, theirs = pty.openpty()
        env = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | (env or {})
        self.process = subprocess.Popen(
            command("atomic", *words), stdin=theirs, stdout=theirs, stderr=theirs, env=env
        )
        os.close(theirs)
        self._deadline = time.monotonic() + TIMEOUT

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)

    def type(self, text):
        os.write(self.fd, text.encode())

    def _shows_more(self):
        """A command that prints for ever fails, as a silent one does."""
        return time.monotonic() < self._deadline and select.select([self.fd], [], [], 60)[0]

    def read(self, until=None):
        """What is shown, up to a marker or to the end."""
        shown = b""
        while until is None or until.encode() not in shown:
            assert self._shows_more(), shown
            try:
                chunk = os.read(self.fd, 1)
            except OSError:  # how Linux reports the end
                chunk = b""
            if not chunk:
                assert until is None, shown
                break
            shown += chunk
        return shown.decode().replace("\r\n", "\n")


class Window(Terminal):
    """Also keeps what a terminal would show, and what has scrolled away."""

    def __init__(self, *words, columns=80, rows=24, env=None):
        import pyte

        super().__init__(*words, env={"PROMPT_TOOLKIT_NO_CPR": "1"} | (env or {}))
        termios.tcsetwinsize(self.fd, (rows, columns))
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self._stream = pyte.ByteStream(self.screen)
        self.raw = b""

    def _rows(self):
        rows = [*self.screen.history.top, *map(self.screen.buffer.get, range(self.screen.lines))]
        return [[row[x] for x in range(self.screen.columns)] if row else [] for row in rows]

    @property
    def text(self):
        return "\n".join("".join(c.data for c in row).rstrip() for row in self._rows()).rstrip()

    def style_of(self, text):
        """Of its first character, where it was last shown."""
        for row in reversed(self._rows()):
            if (at := "".join(cell.data for cell in row).find(text)) >= 0:
                return row[at]
        raise AssertionError(self.text)

    def _take(self):
        assert self._shows_more(), self.text
        try:
            chunk = os.read(self.fd, 1 << 16)
        except OSError:
            chunk = b""
        self.raw += chunk
        self._stream.feed(chunk)
        return chunk

    def wait_for(self, shown):
        """`shown` is a text, or a test of the whole text."""
        while not (shown in self.text if isinstance(shown, str) else shown(self.text)):
            assert self._take(), self.text

    def enter(self, keys=""):
        """Types at the chat's prompt, and gives all from there to the next prompt."""
        self.wait_for(lambda text: text.endswith("\n\n>"))
        start = len(self.text) - 1
        self.type(keys + "\r")
        self.wait_for(lambda text: text[start:].endswith("\n\n>"))
        return self.text[start:]

    def finish(self):
        """The exit status."""
        while self._take():
            pass
        return self.process.wait()
