"""Draws speed and memory against context length."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from atomic.bench.comparison import Result, test_of
from atomic.errors import InputError, needs_extra
from atomic.store import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".svg", ".png")
_MEMORY = "peak memory"
_STATE = "atomic, state and KV alone"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "atomic", "text.parse_math": False}

Panels = dict[str, dict[str, dict[int, float]]]  # by title, by line, by depth


class _DryRun(Exception):
    pass


def checked_path(name: str) -> Path:
    """Refuses now what would fail after the measuring. matplotlib would add to the peak memory."""
    path = files.as_path(name)
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot plot to {path}; end its name in {' or '.join(_FORMATS)}")
    if not find_spec("matplotlib"):
        raise InputError(needs_extra("--plot", "plot"))
    with suppress(_DryRun), files.replacing(path):
        raise _DryRun
    return path


def panels_of(results: list[Result], names: dict[str, str]) -> Panels:
    panels: Panels = defaultdict(lambda: defaultdict(dict))
    memory: dict[str, dict[int, float]] = defaultdict(dict)
    fewest = min(result["sequences"] for result in results)
    for result in results:
        test = test_of(result)
        timed = {"atomic": result} | {names[p["name"]]: p for p in result["peers"] if "tok_s" in p}
        for name, figures in timed.items():
            panels[test.label][name][test.depth] = figures["tok_s"]
        if test.sequences == fewest:
            sizes = {name: figures["peak_rss_bytes"] for name, figures in timed.items()}
            for name, size in (sizes | {_STATE: result["state_bytes"]}).items():
                memory[name][test.depth] = max(size / 1e6, memory[name].get(test.depth, 0))
    return {**panels, _MEMORY: memory}


@contextmanager
def drawing(path: Path, panels: int) -> Iterator["Figure"]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(cast(Any, _STYLE)):
        yield (figure := Figure(figsize=(3.4 * panels, 3.6), layout="constrained"))
        with files.replacing(path) as temporary:
            figure.savefig(temporary, format=path.suffix[1:].lower(), metadata={"Date": None})


def draw(path: Path, results: list[Result], names: dict[str, str], title: str) -> None:
    """`names` are those to show for the peers."""
    panels = panels_of(results, names)
    colours = {name: f"C{i}" for i, name in enumerate(["atomic", *names.values()])}
    with drawing(path, len(panels)) as figure:
        legend = {}
        for index, (heading, lines) in enumerate(panels.items()):
            axes = figure.add_subplot(1, len(panels), index + 1)
            for name, points in lines.items():
                style = "--" if name == _STATE else "o-"
                depths, values = zip(*sorted(points.items()), strict=True)
                (legend[name],) = axes.plot(
                    depths, values, style, color=colours.get(name, "C0"), markersize=3
                )
            unit = "MB" if heading == _MEMORY else "tokens a second"
            axes.set(title=heading, xlabel="tokens of context", ylabel=unit, ylim=(0, None))
            axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(title, fontsize="medium")
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
