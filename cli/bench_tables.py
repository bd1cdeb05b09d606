"""What `atomic bench` prints for people."""

from atomic.bench.comparison import Result, test_of
from atomic.cli.terminal import megabytes, print_table

_COLUMNS = ["test", "engine", "depth", "tok/s", "range", "roofline", "atomic/peer"]
_COLUMNS += ["first token", "state", "peak RSS"]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def _cells(figures: Result) -> dict[str, str]:
    if "error" in figures:
        return {"tok/s": "unsupported" if figures.get("unsupported") else "failed"}
    cells = {
        "tok/s": f"{figures['tok_s']:,.1f}",
        "range": f"{figures['tok_s_min']:,.1f} to {figures['tok_s_max']:,.1f}",
        "peak RSS": megabytes(figures["peak_rss_bytes"]),
    }
    if share := figures["roofline_share"]:
        cells["roofline"] = f"{share:.0%}"
    if ratio := figures.get("ratio"):
        cells["atomic/peer"] = f"{ratio:.2f}"
    if seconds := figures.get("first_token_seconds"):
        cells["first token"] = _milliseconds(seconds)
    if size := figures.get("state_bytes"):
        cells["state"] = megabytes(size)
    return cells


def _print_speeds(results: list[Result], names: dict[str, str]) -> None:
    rows = []
    for result in results:
        test = {"test": test_of(result).label, "depth": str(result["depth"])}
        rows.append(test | {"engine": "atomic"} | _cells(result))
        for peer in result["peers"]:
            engine = f"{names[peer['name']]} {peer.get('setting', '')}".strip()
            rows.append(test | {"engine": engine} | _cells(peer))
    columns = [column for column in _COLUMNS if any(column in row for row in rows)]
    print_table([columns, *([row.get(c, "") for c in columns] for row in rows)], right_from=2)


def _print_constants(results: list[Result], names: dict[str, str]) -> None:
    first = results[0]
    rows = {
        "read bandwidth": f"{first['bandwidth_bytes_s'] / 1e9:,.1f} GB/s",
        "INT8 peak": f"{first['int8_multiply_adds_s'] / 1e9:,.1f} G multiply-adds/s",
        "start-up": _milliseconds(first["startup_seconds"]),
        "weights": megabytes(first["weight_bytes"]),
    }
    for peer in (peer for result in results for peer in result["peers"]):
        if size := peer.get("weight_bytes"):
            share = f"atomic's are {first['weight_bytes'] / size:.0%} of that"
            rows[f"weights in {names[peer['name']]}"] = f"{megabytes(size)}; {share}"
    print_table(list(rows.items()))


def _print_profile(result: Result) -> None:
    test, total = test_of(result), sum(result["profile"].values())
    tokens = test.tokens * test.sequences
    rows = [[f"{test.label} at depth {test.depth}", "µs a token", "share"]]
    for step, seconds in result["profile"].items():
        each = seconds * 1e6 / tokens
        rows.append([step, f"{each:,.2f}", f"{seconds / total:.1%}"])
    for name in ("serial", "waiting"):
        share = result[f"{name}_share"]
        rows.append(
            [f"of all that, {name}", f"{share * total * 1e6 / tokens:,.2f}", f"{share:.1%}"]
        )
    for cores, seconds in result["simulated_seconds"].items():
        each = seconds * 1e6 / tokens
        rows.append([f"simulated on {cores} cores", f"{each:,.2f}", f"{seconds / total:.1%}"])
    print_table(rows, right_from=1)


def show(results: list[Result], names: dict[str, str]) -> None:
    """`names` are those to show for the peers."""
    _print_speeds(results, names)
    print()
    _print_constants(results, names)
    for result in results:
        if "profile" in result:
            print()
            _print_profile(result)
