"""Quality against file size, beside llama-quantize with an importance matrix from the same text.

Run as `python -m bench.scripts.quantization`. Files and figures that the folder holds are reused.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

import atomic
from atomic.bench import perplexity, speed
from atomic.bench.workload import Test
from atomic.convert.divergence import Divergence
from atomic.convert.quantize.texts import spread
from atomic.store import files

_CONTEXT, _CHUNKS = 256, 8  # of each held-out text
_TOOLS = ("llama.cpp", "Atomic")

Row = dict[str, Any]


def _make(path: Path, *words: object) -> None:
    """`None` stands for the output."""
    if not path.exists():
        with files.replacing(path) as temporary:
            command = [str(temporary if word is None else word) for word in words]
            subprocess.run(command, check=True, capture_output=True)


def _files_of(source: Path, mixes: list[str], arguments: argparse.Namespace) -> list[Row]:
    folder, text, programs = arguments.folder, arguments.calibrate, arguments.llama_cpp
    matrix = folder / f"{source.stem}-imatrix.gguf"
    flags = "-c", _CONTEXT, "--no-ppl", "--output-format", "gguf"
    _make(matrix, programs / "llama-imatrix", "-m", source, "-f", text, *flags, "-o", None)
    rows = []
    for mix in mixes:
        theirs, ours = (folder / f"{source.stem}-{mix}-{tool}.gguf" for tool in _TOOLS)
        _make(theirs, programs / "llama-quantize", "--imatrix", matrix, source, None, mix)
        command = sys.executable, "-m", "atomic.cli", "quantize", source, "--calibrate", text
        _make(ours, *command, "--size", theirs.stat().st_size, "-o", None)
        rows += [
            {"model": source.stem, "mix": mix, "tool": tool, "path": str(path)}
            for tool, path in zip(_TOOLS, (theirs, ours), strict=True)
        ]
    return rows


def _measure(source: Path, rows: list[Row], texts: list[Path]) -> None:
    base, models = atomic.load(source), [atomic.load(row["path"]) for row in rows]
    for text in texts:
        divergences = [Divergence() for _ in models]
        for chunk in spread(perplexity.chunks_of(base, files.read_text(text), _CONTEXT), _CHUNKS):
            expected = [each for each, _ in perplexity.predictions(base, chunk)]
            for model, divergence in zip(models, divergences, strict=True):
                for a, (b, _) in zip(expected, perplexity.predictions(model, chunk), strict=True):
                    divergence.add(a, b)
        for row, divergence in zip(rows, divergences, strict=True):
            row.setdefault("kl", {})[text.stem] = divergence.kl

    test, engines = Test("tg", 32, 0), [model.engine for model in models]
    timers = [speed.Timer(engine, test, speed.contexts(engine, 0, 1)) for engine in engines]
    rounds = [[timer.seconds() for timer in timers] for _ in range(7)]
    for row, seconds in zip(rows, zip(*rounds, strict=True), strict=True):
        row["bytes"], row["tok_s"] = Path(row["path"]).stat().st_size, test.tokens / median(seconds)
        row["mean_kl"] = sum(row["kl"].values()) / len(texts)


def _draw(path: Path, results: list[list[Row]]) -> None:
    from atomic.bench.plot import drawing

    with drawing(path, len(results)) as figure:
        for index, rows in enumerate(results):
            axes = figure.add_subplot(1, len(results), index + 1)
            for number, tool in enumerate(_TOOLS):
                own = sorted((r for r in rows if r["tool"] == tool), key=lambda r: r["bytes"])
                points = [(row["bytes"] / 1e6, row["mean_kl"]) for row in own]
                axes.plot(*zip(*points, strict=True), "o-", color=f"C{1 - number}", label=tool)
                for row, point in zip(own, points, strict=True):
                    label = f"{row['mix']}, " * (number == 0) + f"{row['tok_s']:.0f} tok/s"
                    axes.annotate(label, point, (4, 4), textcoords="offset points", size="small")
            axes.margins(y=0.15)
            axes.set_xlim(0.9 * points[0][0], 1.2 * points[-1][0])
            axes.set(title=rows[0]["model"], xlabel="MB", ylabel="KL divergence", ylim=(0, None))
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", metavar="F16.gguf:MIX,…")
    add("--calibrate", type=Path, required=True, metavar="TEXT")
    add("--held-out", type=Path, required=True, action="append", metavar="TEXT")
    add("--llama-cpp", type=Path, required=True, metavar="FOLDER", help="of its programs")
    add("--folder", type=Path, required=True)
    add("--plot", type=Path, metavar="FILE")
    arguments, results = parser.parse_args(), []
    for name, _, mixes in (model.rpartition(":") for model in arguments.models):
        source = Path(name)
        if not (saved := arguments.folder / f"{source.stem}-{mixes}.json").exists():
            _measure(
                source, rows := _files_of(source, mixes.split(","), arguments), arguments.held_out
            )
            saved.write_text(json.dumps(rows))
        results.append(json.loads(saved.read_text()))
    print(json.dumps(results, indent=2))
    if arguments.plot:
        _draw(arguments.plot, results)


if __name__ == "__main__":
    main()
