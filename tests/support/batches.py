"""Inputs for `atomic batch`, and a way to kill it."""

import json
import subprocess
import time

from support import commands

FLAGS = ("-t", 1, "-n", 12, "-s", 7)


def request(name, url="/v1/chat/completions", **body):
    body = body or {"messages": [{"role": "user", "content": name}]}
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any"} | body}


def mixed(count):
    """Of many lengths, so that they end out of order."""
    kinds = [
        lambda i: f"Row {i} " + "and so on " * (i % 7),
        lambda i: {"id": f"é{i}", "prompt": "A shared start. " * 5 + str(i), "max_tokens": i % 30},
        lambda i: {"messages": [{"role": "user", "content": f"{i}?"}], "seed": i},
        lambda i: request(f"r{i}"),
        lambda i: request(f"r{i}", "/v1/completions", prompt="A shared start. " * 5, n=2),
    ]
    return [kinds[i % len(kinds)](i) for i in range(count)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def started(words, target, rows=1, **options):
    """The process, once `target` holds so many rows."""
    process = subprocess.Popen(commands.command("atomic", *words), **options)
    deadline = time.monotonic() + commands.TIMEOUT
    while not target.exists() or target.read_bytes().count(b"\n") < rows:
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise AssertionError("it ended or hung before it had written enough")
        time.sleep(0.005)
    return process
