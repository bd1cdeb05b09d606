"""llama.cpp's names for mixes of types, and which type each gives a tensor."""

import re
from collections.abc import Callable
from typing import NamedTuple

Rule = Callable[[int, int], str | None]  # a type, from a tensor's place among so many of its role


class Mix(NamedTuple):
    most: str
    values: Rule = lambda *_: None
    down: Rule = lambda *_: None
    output: Rule = lambda *_: None  # attention's
    shared_values: str = ""  # where four or more heads share them
    experts: str = ""


def _favoured(index: int, count: int) -> str | None:
    ends = not count // 8 <= index < 7 * count // 8
    return "Q6_K" if ends or (index - count // 8) % 3 == 2 else None


def _always(kind: str) -> Rule:
    return lambda *_: kind


def _early(kind: str, share: int = 8, later: str | None = None) -> Rule:
    return lambda index, count: kind if index < count // share else later


def _first(kind: str, many: int, later: str | None = None) -> Rule:
    return lambda index, _: kind if index < many else later


MIXES = {
    **{kind.lower(): Mix(kind) for kind in ("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_1", "Q5_0")},
    "q5_k_m": Mix("Q5_K", _favoured, _favoured),
    "q5_k_s": Mix("Q5_K"),
    "q4_1": Mix("Q4_1"),
    "q4_0": Mix("Q4_0"),
    "q4_k_m": Mix("Q4_K", _favoured, _favoured),
    "q4_k_s": Mix("Q4_K", _first("Q5_K", 4), _early("Q5_K")),
    "iq4_nl": Mix("IQ4_NL", down=_early("Q5_K"), shared_values="Q5_K"),
    "iq4_xs": Mix("IQ4_XS", down=_early("Q5_K"), shared_values="Q5_K"),
    "q3_k_l": Mix("Q3_K", _always("Q5_K"), _always("Q5_K"), _always("Q5_K")),
    "q3_k_m": Mix("Q3_K", _first("Q5_K", 2, "Q4_K"), _early("Q5_K", 16, "Q4_K"), _always("Q4_K")),
    "q3_k_s": Mix("Q3_K"),
    "q2_k": Mix("Q2_K", _always("Q3_K"), _always("Q3_K"), _always("Q3_K"), "Q4_K"),
    "tq2_0": Mix("TQ2_0"),
    "mxfp4_moe": Mix("Q8_0", experts="MXFP4"),
}
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}

# For rows that are not a multiple of 256.
_NARROW = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0", "IQ4_XS": "IQ4_NL"}
_NARROW |= dict.fromkeys(("Q3_K", "Q2_K", "TQ2_0"), "Q4_0")


def _role(name: str) -> str:
    if re.search(r"\.attn_(v|qkv)\.", name):
        return "values"
    return "down" if ".ffn_down" in name else "output" if ".attn_output." in name else ""


def types_for(mix: Mix, columns: dict[str, int], sharing: int) -> dict[str, str]:
    """`columns` has the matrices in the order of their use; `sharing` is heads for each KV head."""
    if "Q" not in mix.most:
        return dict.fromkeys(columns, mix.most)
    head = "output.weight" if "output.weight" in columns else "token_embd.weight"
    layers: dict[str, list[str]] = {}
    for name in columns:
        layers.setdefault(_role(name), []).append(name.rsplit(".", 2)[0])
    places = {role: list(dict.fromkeys(blocks)) for role, blocks in layers.items()}
    types = {}
    for name, cols in columns.items():
        kind = mix.experts if mix.experts and "_exps." in name else mix.most
        if role := _role(name):
            place = places[role].index(name.rsplit(".", 2)[0])
            kind = getattr(mix, role)(place, len(places[role])) or kind
        if role == "values" and sharing >= 4:
            kind = mix.shared_values or kind
        if name in (head, f"per_layer_{head}") and kind != "Q8_0":
            kind = "Q6_K"
        elif name == "token_embd.weight" and kind == "TQ2_0":
            kind = "Q4_K"
        types[name] = "F16" if cols % 32 else _NARROW.get(kind, kind) if cols % 256 else kind
    return types
