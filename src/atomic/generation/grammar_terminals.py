"""Terminals in llguidance's Lark for all the spellings of a string or a number.

llguidance's own JSON has no `\\/`, no `\\u00fc` in an enum or under a pattern, and no exponent
in a number with bounds. A model that writes one of these would be steered to another value.
"""

import re
from collections.abc import Iterator, Sequence
from decimal import ROUND_DOWN, ROUND_UP, Context, Decimal
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import regex

from atomic.generation.grammar_lark import either

SHORT_ESCAPES = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))

Ranges = tuple[tuple[int, int], ...]  # of code points, ends included

_LAST = 0x10FFFF
_SCALARS = ((0, 0xD7FF), (0xE000, _LAST))
# All but ASCII's letters, digits, space and `-._`. No encoder escapes those, and a small model that
# is held to a key, an enum or a pattern would stray into `goo\u0064`.
_ESCAPED = ((0, 31), (33, 44), (47, 47), (58, 64), (91, 94), (96, 96), (123, _LAST))
_MAX_DIGITS = 50  # of a bound; each is one level of nesting in a regular expression
_MAX_WIDE_CLASSES = 32  # in one pattern; each takes a pass over all of Unicode
_CLASSES = {  # as in ECMA-262, which JSON Schema follows
    r"\d": "0-9",
    r"\w": "_0-9A-Za-z",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\W": r"`\x00-/:-@\[-\^{-\U0010ffff",
}
_PART = re.compile(
    r"(\((?:\?(?:P?<\w+>|[is]*:))?|\[\^?(?:\[:\w+:\]|\\.|[^\]\\])*\]"
    r"|\\(?:[pPux]\{[^}]*\}|[pP].|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)|.)"
    r"(?:([*+?]|\{[0-9]+,?[0-9]*\})\??)?",
    re.DOTALL,
)

_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    r"(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_BY_FOUR}|({_BY_FOUR}|00)00)-02-29)"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = r"[\da-fA-F]{1,4}"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_IN_HOST = r"([\w.~!$&'()*+,;=-]|%[\da-fA-F]{2})"
_IN_PATH = f"({_IN_HOST}|[:@])"
_QUERY = f"({_IN_PATH}|[/?])*"
_IPV6 = "|".join(  # by the number of groups before `::`
    [rf"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})", f"({_GROUP}:){{7}}:"]
    + [f"{f'{_GROUP}:' * n or ':'}:(({_GROUP}:){{0,{6 - n}}}{_GROUP})?" for n in range(7)]
    + [f"{f'{_GROUP}:' * n or ':'}:({_GROUP}:){{0,{5 - n}}}{_IPV4}" for n in range(6)]
)
_AUTHORITY = rf"(({_IN_HOST}|:)*@)?({_IN_HOST}*|\[[\da-fA-F:.]+\])(:\d*)?"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_WORD}(\.{_WORD})*@({_LABEL}(\.{_LABEL})*|\[{_IPV4}\])",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:(//{_AUTHORITY}(/{_IN_PATH}*)*|/?({_IN_PATH}({_IN_PATH}|/)*)?)"
    rf"(\?{_QUERY})?(#{_QUERY})?",
}


def _spans(low: int, high: int, base: int, width: int) -> list[Ranges]:
    """Splits a range of numbers into parts in which each digit has a range of its own."""
    if not width:
        return [()]
    unit = base ** (width - 1)
    (first, above), (last, below) = divmod(low, unit), divmod(high, unit)
    if first == last or (above, below) == (0, unit - 1):
        return [((first, last), *rest) for rest in _spans(above, below, base, width - 1)]
    cut = (first + 1 if above else last) * unit
    return _spans(low, cut - 1, base, width) + _spans(cut, high, base, width)


def _numerals(low: int, high: int, base: int, width: int) -> str:
    def digit(first: int, last: int) -> str:
        digits = "0123456789abcdef"[first : last + 1]
        return f"[{digits}{digits.lstrip('0123456789').upper()}]"

    spans = _spans(low, high, base, width)
    return f"({'|'.join(''.join(digit(*each) for each in span) for span in spans)})"


def _within(ranges: Ranges, *limits: tuple[int, int]) -> Ranges:
    pairs = ((max(a, low), min(b, high)) for low, high in limits for a, b in ranges)
    return tuple((a, b) for a, b in pairs if a <= b)


class Quoting(NamedTuple):
    """One way to write a string."""

    quote: str  # none for bare text, which has no escapes
    python: bool = False
    loose: bool = False  # a quote ends it only before `,` or `)`: LFM2.5 does not escape the rest

    @property
    def outline(self) -> str:
        """Any Python string. As in Python, a backslash that begins no escape stands for itself."""
        q = self.quote[0]
        other = rf"[^{q}\\]|\\."
        if len(self.quote) == 3:
            return f"/(?s:{q}{{3}}({q}{{0,2}}({other}))*{q}{{3}})/"
        if self.loose:
            inner = rf"[^{q}\\,)]|\\."
            return f"/(?s:{q}({q}|({other}|{q}({inner}))({other}|{q}+({inner}))*{q}+))/"
        return f"/(?s:{q}({other})*{q})/"


BARE, JSON = Quoting(""), Quoting('"')


@lru_cache(4096)
def _character(ranges: Ranges, quoting: Quoting, escaped: Ranges = _ESCAPED) -> str:
    """Returns a regular expression for any one of these characters, however it is escaped."""
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1] < 128 and chr(ranges[0][0]).isalnum():
        return chr(ranges[0][0])
    ranges = _within(ranges, *_SCALARS)
    listed = "".join(rf"\x{{{a:x}}}" + rf"-\x{{{b:x}}}" * (a < b) for a, b in ranges)
    if not ranges or not quoting.quote:
        return f"[{listed or 'a&&b'}]"
    options = [rf"[{listed}&&[^\\]]" if quoting.python else rf'[{listed}&&[^"\\\x00-\x1f]]']
    for letter, meant in (SHORT_ESCAPES | {"'": "'"} if quoting.python else SHORT_ESCAPES).items():
        options += [rf"\\\x{ord(letter):x}"] * len(_within(ranges, (ord(meant), ord(meant))))
    ranges = _within(ranges, *escaped)
    escapes = [("u", 4), ("x", 2), ("U", 8)] if quoting.python else [("u", 4)]
    for letter, width in escapes:
        if parts := [_numerals(*each, 16, width) for each in _within(ranges, (0, 16**width - 1))]:
            options.append(rf"\\{letter}({'|'.join(parts)})")
    for low, high in _within(ranges, (0x10000, _LAST)):
        for (a, b), (c, d) in _spans(low - 0x10000, high - 0x10000, 1024, 2):
            halves = (0xD800 + a, 0xD800 + b), (0xDC00 + c, 0xDC00 + d)
            options.append("".join(r"\\u" + _numerals(*half, 16, 4) for half in halves))
    return f"({'|'.join(options)})"


def _is_wide(atom: str, flags: str) -> bool:
    """Whether it may tell characters beyond ASCII apart."""
    return "i" in flags or not atom.isascii() or bool(re.search(r"\\[pPsSuUx]", atom))


@lru_cache(1024)
def _matched(atom: str, flags: str) -> Ranges:
    """Returns the characters that one part of a pattern matches, such as `a`, `.` or `[^a-z]`."""
    count = _LAST + 1 if _is_wide(atom, flags) else 129  # the last stands for all the rest
    text = np.arange(count, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    atom = f"[{atom}]" if atom in _CLASSES else atom
    atom = re.sub(
        r"\\[ux]\{([0-9a-fA-F]+)\}|\\.",
        lambda escape: rf"\U{escape[1]:0>8}" if escape[1] else _CLASSES.get(escape[0], escape[0]),
        atom,
    )
    try:
        runs = [run.span() for run in regex.finditer(f"(?{flags}:{atom})+", text)]
    except regex.error:
        raise ValueError("a pattern is malformed") from None
    return tuple((start, end - 1 if end < count else _LAST) for start, end in runs)


_Branches = list[list[tuple["str | Ranges | _Branches", str]]]  # anchor, characters or group


def _parsed(parts: Iterator[tuple[str, str]], flags: str, depth: int) -> tuple[_Branches, str]:
    """Reads up to the end of a group. Returns its alternatives, and the quantifier after it."""
    branches: _Branches = [[]]
    for part, times in parts:
        if part[0] == "(" and (times == "?" or depth > 30):
            raise ValueError("a pattern looks ahead or behind, or is nested too deep")
        if re.fullmatch(r"\\[bBkGKRXZ1-9]", part):
            raise ValueError(f"a pattern has {part}, which is not supported")
        if part in "*+?[" or (times and part[0] in "(|^$") or (part == ")" and not depth):
            break
        if part == ")":
            return branches, times
        if part == "|":
            branches.append([])
        elif part[0] == "(":
            branches[-1].append(_parsed(parts, flags + part[2:-1] * (part[-1] == ":"), depth + 1))
        elif part in ("^", "$", r"\A", r"\z"):
            branches[-1].append(("^" if part in r"^\A" else "$", ""))
        elif part != "." and len(part) == 1 and "i" not in flags:
            branches[-1].append((((ord(part), ord(part)),), times))
        else:
            branches[-1].append((_matched(part, flags), times))
    else:
        if not depth:
            return branches, ""
    raise ValueError("a pattern is malformed")


def _written(branches: _Branches, quoting: Quoting, first: bool, last: bool) -> str:
    """Returns a regular expression. At the `first` or `last` place, text may lie beyond it."""
    beyond, options = _character(_SCALARS, quoting) + "*", []
    for branch in branches:
        parts = [beyond * (first or last)] * (not branch)
        for index, (part, times) in enumerate(branch):
            starts, ends = first and index == 0, last and index == len(branch) - 1
            if isinstance(part, list) and not times:
                parts.append(_written(part, quoting, starts, ends))
                continue
            if isinstance(part, list):
                text = _written(part, quoting, False, False)
            elif isinstance(part, tuple):
                text = _character(part, quoting)
            elif starts if part == "^" else ends:
                text, starts, ends = "", starts and part != "^", ends and part != "$"
            else:
                raise ValueError(f"a pattern has {part} in its middle")
            parts.append(beyond * starts + text + times + beyond * ends)
        options.append("".join(parts))
    return f"({'|'.join(options)})"


def _searched(pattern: str, quoting: Quoting) -> str:
    flags = found[1] if (found := re.match(r"\(\?([is]+)\)", pattern)) else ""
    parts = _PART.findall(pattern, found.end() if found else 0)
    if len({part for part, _ in parts if len(part) > 1 and _is_wide(part, "")}) > _MAX_WIDE_CLASSES:
        raise ValueError("a pattern has too many classes of characters")
    return _written(_parsed(iter(parts), flags, 0)[0], quoting, True, True)


class Text(NamedTuple):
    """What a string must be. `Text()` is any."""

    choices: Sequence[str] | None = None
    patterns: Sequence[str] = ()  # each must be found in it
    least: int = 0
    most: int | None = None

    def spelled(self, quoting: Quoting) -> str:
        """Returns its terminal. Raises ValueError for a pattern that none can express."""
        bodies = [_searched(pattern, quoting) for pattern in self.patterns]
        if self.choices is not None:
            words = ([((ord(c), ord(c)),) for c in choice] for choice in self.choices)
            bodies.append("|".join("".join(_character(c, quoting) for c in w) for w in words))
        if self.least or self.most is not None or not (bodies or quoting.python):
            most = "" if self.most is None else self.most
            bodies.append(f"{_character(_SCALARS, quoting, _SCALARS)}{{{self.least},{most}}}")
        terminals = [f"/{quoting.quote}({body}){quoting.quote}/" for body in bodies]
        terminals += [quoting.outline] if quoting.python else []
        return f"({' & '.join(terminals)})"


class Bound(NamedTuple):
    value: Decimal
    exclusive: bool = False


def _orders(low: int | None, high: int | None) -> str:
    """Returns a terminal for the unsigned numbers whose first digit is worth 10^low to 10^high."""
    options = []
    if high is None or high >= 0:
        options.append(
            rf"[1-9][0-9]{{{max(low or 0, 0)},{'' if high is None else high}}}(\.[0-9]+)?"
        )
    if low is None or low < 0:
        options.append(rf"0\.0{{{max(-(high or 0), 1) - 1},{-low - 1 if low else ''}}}[1-9][0-9]*")
    low, high = -999 if low is None else low, 999 if high is None else high
    for sign, a, b in ((r"\+?", max(low, 0), high), ("-", max(-high, 0), -low)):
        widths = [(min(b, 10**width - 1), width) for width in (1, 2, 3)]
        options += [f"[0-9.]+[eE]{sign}{_numerals(a, c, 10, w)}" for c, w in widths if a <= c]
    return f"/{'|'.join(options)}/"


def _beside(bound: Bound, above: bool) -> str:
    """Returns a terminal for the unsigned numbers on one side of a bound.

    It compares the order of magnitude and then the digits, so a mantissa must be from 1 to 9.99….
    """
    if not bound.value:
        return ("/[0.]*[1-9].*/" if bound.exclusive else "/.*/") if above else "/[0.]+/"
    value = Context(_MAX_DIGITS, ROUND_UP if above else ROUND_DOWN).plus(bound.value)
    larger = "[0.]*[1-9].*" if bound.exclusive == above else ".*"
    for digit in reversed("".join(map(str, value.as_tuple().digits)).rstrip("0")):
        larger = rf"({digit}\.?{larger}" + f"|[{int(digit) + 1}-9].*" * (digit < "9") + ")"
    same = _orders(order := value.adjusted(), order)
    if above:
        return f"({_orders(order + 1, None)} | {same} & /[0.]*{larger}/)"
    return f"(/[0.]+/ | {_orders(None, order - 1)} | {same} & ~/[0.]*{larger}/)"


def number(integer: bool, low: Bound | None, high: Bound | None) -> str:
    """Returns a terminal.

    An integer may be `5.0` or `1e3`, but not `2.5e3`: a model that meant 2.5 would be led to 25.
    """
    fraction, minus = (r"(\.0{1,17})?", "") if integer else (r"(\.[0-9]+)?", "-")
    form, exponent = f"(0|[1-9][0-9]*){fraction}", f"[eE][+{minus}]?[0-9]"
    if not low and not high:
        return f"/-?{form}({exponent}{'{1,2}' if integer else '+'})?/"
    form += f"|[1-9]{fraction}{exponent}{{1,{2 if integer else 3}}}"
    negated = [each and Bound(each.value.copy_negate(), each.exclusive) for each in (high, low)]
    options = []
    for sign, (least, most) in (("", (low, high)), ('"-" ', negated)):
        if most and (most.value < 0 or (not most.value and (sign or most.exclusive))):
            continue
        parts = [f"/{form}/"]
        if least and least.value >= 0:
            parts.append(_beside(least, above=True))
        if most:
            parts.append(_beside(most, above=False))
        options.append(f"{sign}({' & '.join(parts)})")
    return either(options)
