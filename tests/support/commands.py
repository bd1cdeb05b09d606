"""Runs the installed commands."""

import os
import pty
import select
import subprocess
import sys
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

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)

    def type(self, text):
        os.write(self.fd, text.encode())

    def read(self, until=None):
        """What is shown, up to a marker or to the end."""
        shown = b""
        while until is None or until.encode() not in shown:
            assert select.select([self.fd], [], [], 60)[0], shown
            try:
                chunk = os.read(self.fd, 1)
            except OSError:  # how Linux reports the end
                chunk = b""
            if not chunk:
                assert until is None, shown
                break
            shown += chunk
        return shown.decode().replace("\r\n", "\n")
