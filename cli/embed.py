"""Write a vector for each line of a text or JSONL file."""

import argparse
import time

from atomic.cli import loading, terminal
from atomic.cli.loading import at_least, changed
from atomic.errors import InputError
from atomic.store import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an embedding model: a GGUF file, a hub name or Ollama's")
    add("input", metavar="IN", help='a text a line; in a .jsonl file, {"text": "..."}')
    add("-o", "--output", required=True, metavar="OUT.npy", help="resumed if it was begun")
    add("--field", metavar="NAME", help="read IN as JSONL, with the text in this field; text")
    add("--truncate", action="store_true", help="cut a text that is too long, rather than stop")
    add("--dimensions", type=at_least(1), metavar="N", help="keep only the first N")
    add("--prompt", metavar="TEXT", help='goes before each text, such as "passage: "')
    add("-c", "--ctx-size", type=at_least(1), metavar="N", help="tokens a text; the model's own")
    add("--no-pack", action="store_true", help="run straight from the mapped file")
    loading.add_threads(add)
    loading.add_lora(add, "apply")
    loading.add_encoding(parser)


def main(arguments: argparse.Namespace) -> None:
    from atomic.batch.vectors import embed_file

    source, output = files.as_path(arguments.input), files.as_path(arguments.output)
    if output.suffix.lower() != ".npy":
        raise InputError(f"{output} is to be a NumPy array; end its name in .npy")
    settings = changed(arguments, kv="f16", window=None)
    model, started = loading.load(arguments.model, settings, arguments.ctx_size), time.monotonic()
    options = ("encoding", "field", "truncate", "dimensions", "prompt")
    with model, terminal.progress_bar(terminal.PATIENCE) as progress:
        count, width, resumed = embed_file(
            model, source, output, progress=progress, **{k: vars(arguments)[k] for k in options}
        )
    earlier = f", {resumed:,} of them from an earlier run" if resumed else ""
    seconds = time.monotonic() - started
    terminal.say(f"wrote {output}: {count:,} vectors of {width:,}{earlier}, in {seconds:.1f} s")
