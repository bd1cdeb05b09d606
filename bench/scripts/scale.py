"""How time and memory grow from a large input to one ten times its size.

Run as `python -m bench.scripts.scale MODEL…`. Each figure is of a whole process, less that of one
with a tiny input. A prompt that a model's context cannot hold is timed up to its refusal.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from atomic.bench.peers import launch

_CHAT = """
import atomic, sys
model, messages = atomic.load(sys.argv[1], window=int(sys.argv[3]) or None), []
for turn in range(int(sys.argv[2])):
    messages.append({"role": "user", "content": f"What is {turn} plus 7?"})
    reply = model.chat(messages, max_tokens=8, seed=turn)
    messages.append({"role": "assistant", "content": reply.text})
"""


def _letters(size: int, alphabet: str) -> str:
    return "".join(random.Random(size).choices(alphabet, k=size))


def _measured(*words: object) -> tuple[float, int, int]:
    started = time.perf_counter()
    done = launch([sys.executable, *map(str, words)], {})
    if done.status not in (0, 2):
        sys.exit(done.errors)
    return time.perf_counter() - started, done.peak_rss_bytes, done.status


def _report(name: str, size: int, run: Callable[[int], tuple[float, int, int]]) -> None:
    (start, floor, _), *runs = run(1), run(size // 10), run(size)
    cells = [
        f"{seconds - start:.1f} s, {(peak - floor) / 1e6:.0f} MB" + ", refused" * bool(status)
        for seconds, peak, status in runs
    ]
    print(f"| {name} | {cells[0]} | {cells[1]} |", flush=True)


def _scale(model: str, window: int, prompt: Path) -> None:
    def answer(text: str) -> tuple[float, int, int]:
        prompt.write_text(f"a{text}", "utf-8")
        return _measured("-m", "atomic.cli", "run", model, "-f", prompt, "-n", 1)

    print(f"| {Path(model).name} | a tenth | the whole |")
    _report("a 10 MB prompt", 10**7, lambda size: answer(_letters(size, "etaoinshrdlu  .\n")))
    _report("1 MB without a space", 10**6, lambda size: answer(_letters(size, "etaoinshrdlu")))
    _report("1,000 turns", 1000, lambda turns: _measured("-c", _CHAT, model, turns, window))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--window", type=int, default=0, help="for the chat of a transformer")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for model in arguments.models:
            _scale(model, arguments.window, Path(folder) / "prompt.txt")


if __name__ == "__main__":
    main()
