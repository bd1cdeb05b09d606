"""Runs a chat template, which is a stranger's program, as `transformers` does but on a budget.

Jinja's sandbox keeps a template from the system, but not from looping or growing. So every value
that it makes is charged to a budget, and an operation whose result can dwarf its operands is judged
before it runs. MiniJinja's fuel is no substitute: printing a deep list overflows its stack, and a
wide `format` aborts the process.
"""

import encodings.unicode_escape  # noqa: F401
import json
import re
import string
import sys
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from functools import partial, wraps
from itertools import chain
from typing import Any

import jinja2.debug  # noqa: F401
from jinja2 import Undefined, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import loopcontrols
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_CHARACTERS, _NODES = 1 << 18, 20_000  # of the source
_NAMES = 1000  # Jinja copies them all for each branch that it compiles
_ITEM = 32  # the size of any value, besides its content
_NEVER = sys.maxsize
_COMPOSING = (nodes.Block, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport)


class OverBudget(Exception):
    """A template is past one of the limits in docs/limits.md."""


class _Text(str):
    """A long string, whose memory is refunded when it dies: some templates grow one by copying."""


class _Budget:
    """The time and memory that one run may take, in proportion to what it is given."""

    def __init__(self, given: Mapping[str, Any], seconds: float) -> None:
        self.known: dict[int, int] = {}  # sizes of what was given, which no template can change
        self.largest = _NEVER - 1
        size = self.size(given, remember=True)
        self.largest = (1 << 20) + 8 * size  # the size of one value
        self._bytes_left = (16 << 20) + 64 * size
        self._seconds = seconds + size / 20_000
        self._started, self._next_look = time.thread_time(), time.monotonic() + self._seconds

    def spend(self, memory: int) -> None:
        self._bytes_left -= memory
        if self._bytes_left < 0:
            self.require(_NEVER)
        if time.monotonic() > self._next_look:  # the thread's own clock is slow to read
            if (left := self._started + self._seconds - time.thread_time()) < 0:
                raise OverBudget(f"it runs for more than {self._seconds:.0f} s")
            self._next_look = time.monotonic() + left

    def require(self, size: int) -> int:
        if size > self.largest:
            raise OverBudget("it takes too much memory")
        return size

    def size(self, value: object, remember: bool = False) -> int:
        """Returns about the length of a value's text: a part that it holds twice counts twice."""
        if isinstance(value, str):
            return self.require(_ITEM + len(value))
        if known := self.known.get(id(value)):
            return known
        if isinstance(value, int):
            return self.require(_ITEM + value.bit_length() ** 2 // 64)  # as the time to multiply
        if isinstance(value, range):  # larger numbers can share a hash, making a dict quadratic
            far = max(abs(value.start), abs(value.stop)) >> 32
            return self.require(_NEVER if far else _ITEM + len(value))
        if value is None or isinstance(value, float | Undefined):
            return _ITEM
        if not isinstance(value, Collection):  # such as a namespace, which can hold anything
            return _ITEM if remember else self.largest // 64
        total = _ITEM
        for item in chain(value, value.values()) if isinstance(value, Mapping) else value:
            total = self.require(total + self.size(item, remember))
        if remember and type(value) in (dict, list):
            self.known[id(value)] = total
        return total

    def made(self, value: Any) -> Any:
        """Charges for a new value. Its parts were paid for when they were made."""
        self.size(value)
        is_new = isinstance(value, Collection | Namespace) and not isinstance(value, _Text)
        self.spend(memory := sys.getsizeof(value) if is_new else 0)
        if memory > 4096 and type(value) is str:
            weakref.finalize(value := _Text(value), self._refund, memory)
        return value

    def _refund(self, memory: int) -> None:
        self._bytes_left += memory


_budget = ContextVar[_Budget]("budget")


def _size(value: object) -> int:
    return _budget.get().size(value)


# Each of these takes an operation's arguments, and returns the most that it can add to its value.


def _short(_value: object, *arguments: object, **named: object) -> int:
    """For an operation that goes through its arguments again for every item or character."""
    return _NEVER if _size((arguments, named)) > 512 else 0


def _widened(_value: object, *widths: object, **named: object) -> int:
    return sum(abs(w) if isinstance(w, int) else _size(w) for w in (*widths, *named.values()))


def _percent(layout: object, *values: object, **named: object) -> int:
    if re.search(r"%(\(|[-+ #.\d]*(\*|\d{4}))", text := str(layout)):
        return _NEVER
    return text.count("%") * (1000 + max(map(_size, (0, *values, named))))


def _braces(layout: str, *values: object, **named: object) -> int:
    fields = [(name or "", form or "") for _, name, form, _ in string.Formatter().parse(layout)]
    if any(re.search(r"\W", name) for name, _ in fields):
        raise SecurityError("`format` takes only plain names and numbers in its braces")
    if any(re.search(r"\{|\d{4}", form) for _, form in fields):
        return _NEVER
    return len(fields) * (1000 + max(map(_size, (0, *values, named))))


_Bound = Callable[..., int] | None
_BOUNDS: dict[str, _Bound] = {
    **dict.fromkeys(("strip", "lstrip", "rstrip", "trim", "max", "min", "sort", "sum"), _short),
    **dict.fromkeys(("rfind", "rindex", "rsplit", "rpartition", "unique", "groupby"), _short),
    **dict.fromkeys(("batch", "center", "ljust", "rjust", "slice", "zfill"), _widened),
    "indent": lambda s, *how, **named: (len(str(s).splitlines()) + 1) * _widened(s, *how, **named),
    "replace": lambda s, old, new, count=None: str(s).count(str(old)) * len(str(new)),
    "round": lambda *arguments, **named: 1000 * _widened(*arguments, **named),
}

# Only these are offered. Those without a bound give at most a few times what they take.
_FILTERS = """abs attr batch capitalize center count d default dictsort e escape first float format
forceescape groupby indent int items join last length list lower map max min random reject replace
rejectattr reverse round safe select selectattr slice sort string sum title tojson trim truncate
unique upper urlencode wordcount"""
_FILTER_BOUNDS: dict[str, _Bound] = {
    **_BOUNDS,
    "format": _percent,
    "join": lambda value, d="", attribute=None: len(value) * len(str(d)) + _short(0, attribute),
}
_METHOD_BOUNDS: dict[str, _Bound] = {
    **_BOUNDS,
    "format": _braces,
    "join": lambda s, items: len(items) * len(s),
}
_NO_METHODS = ("encode", "expandtabs", "format_map", "striptags", "to_bytes", "translate")


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, leaves HTML's characters alone, as models expect."""
    if not layout:
        return json.dumps(value, ensure_ascii=ensure_ascii)
    budget, pieces, size = _budget.get(), [], 0
    budget.require(1000 * _widened(value, **layout))
    for piece in json.JSONEncoder(ensure_ascii=ensure_ascii, **layout).iterencode(value):
        size = budget.require(size + len(piece))
        pieces.append(piece)
    return "".join(pieces)


def _metered(function: Callable[..., Any], bound: _Bound = None) -> Callable[..., Any]:
    """Wraps a filter, a test or a method. A lazy result is run to its end, to be counted."""
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own, before the value

    @wraps(function)
    def run(*arguments: Any, **named: Any) -> Any:
        budget = _budget.get()
        if bound:
            arguments = tuple(list(v) if isinstance(v, Iterator) else v for v in arguments)
            budget.require(bound(*arguments[skipped:], **named))
        result = function(*arguments, **named)
        if lazy := isinstance(result, Iterator):
            result = list(result)
        if isinstance(result := budget.made(result), list | tuple):  # as from `split`
            budget.spend(sum(sys.getsizeof(v) for v in result if not isinstance(v, dict)))
        return iter(result) if lazy else result

    return run


@pass_context  # which also keeps Jinja from computing constants ahead, uncounted
def _count(_: Context, value: Any, use: str) -> Any:
    if use == "made":
        return _budget.get().made(value)
    # No larger than what it came from, and kept for good if it is written.
    _budget.get().spend(sys.getsizeof(value := str(value) if use == "written" else value))
    return value


def _counted(node: nodes.Node | None, use: str = "made") -> nodes.Filter:
    return nodes.Filter(node, "_count", [nodes.Const(use)], [], None, None)


class _Counting(NodeTransformer):
    """Rewrites what Jinja has no hook for."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case _ if isinstance(node, _COMPOSING):
                raise OverBudget("it is built from blocks or other templates")
            case nodes.List() | nodes.Dict() | nodes.Compare() | nodes.Tuple(ctx="load"):
                return _counted(node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _counted(node, "sliced")
            case nodes.Concat():
                return nodes.Filter(_counted(nodes.List(node.nodes)), "join", [], [], None, None)
            case nodes.Output():
                node.nodes = [_counted(part, "written") for part in node.nodes]
            case nodes.AssignBlock() | nodes.FilterBlock():
                node.body = [nodes.FilterBlock(node.body, _counted(None))]
            case nodes.For():
                node.test = node.test and _counted(node.test)
                node.body.insert(0, nodes.ExprStmt(_counted(nodes.Const(0))))
        return node


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds may have grown since it was counted


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols]
        )
        known = self.filters | {"tojson": _to_json}
        self.filters = {n: _metered(known[n], _FILTER_BOUNDS.get(n)) for n in _FILTERS.split()}
        self.filters["_count"] = _count
        tests: dict[str, Any] = self.tests
        self.tests = {name: _metered(test) for name, test in tests.items()}
        self.globals |= {
            "dict": lambda *pairs, **named: dict(*pairs, **named),  # the class offers `update`
            "namespace": _Namespace,
            "strftime_now": _metered(time.strftime, lambda layout: 512 * len(layout)),
        }
        del self.globals["lipsum"]

    def _guarded(self, owner: Any, name: Any, found: Any) -> Any:
        if not (isinstance(owner, str | int) and callable(found)) or isinstance(found, Undefined):
            return found
        if name in _NO_METHODS:
            return self.unsafe_undefined(owner, name)
        bound = _METHOD_BOUNDS.get(name)
        return _metered(found, bound and partial(bound, owner))

    def getattr(self, obj: Any, attribute: str) -> Any:
        return self._guarded(obj, attribute, super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        budget, found = _budget.get(), super().getitem(obj, argument)
        # Filters get their `attribute` here, and may copy it for every item.
        budget.spend(len(found) if isinstance(found, str) and id(obj) not in budget.known else 0)
        return self._guarded(obj, argument, found)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Collection) and isinstance(times, int):
                    budget.require(len(items) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            budget.require((left.bit_length() * right) ** 2 // 64)
        elif operator == "%" and isinstance(left, str):
            budget.require(_percent(left, *(right if isinstance(right, tuple) else [right])))
        return budget.made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        budget = _budget.get()
        own = [named[name] for name in named.keys() - {"_loop_vars", "_block_vars"}]
        budget.size((arguments, own))
        return budget.made(super().call(context, function, *arguments, **named))


class Template:
    """A compiled template. It can raise anything, and raises `OverBudget` at a limit."""

    def __init__(self, source: str, seconds: float = 2) -> None:
        if len(source) > _CHARACTERS:
            raise OverBudget(f"it is longer than {_CHARACTERS:,} characters")
        # `generation` blocks only mark text for training; `with` is a block that does nothing.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
        environment = _Environment()
        tree = environment.parse(source)
        if sum(1 for _ in tree.find_all(nodes.Node)) > _NODES:
            raise OverBudget(f"it has more than {_NODES:,} parts")
        if len({node.name for node in tree.find_all(nodes.Name)}) > _NAMES:
            raise OverBudget(f"it has more than {_NAMES:,} variables")
        tree = _Counting().visit(tree).set_lineno(1).set_environment(environment)
        self._template, self._seconds = environment.from_string(tree), seconds

    def render(self, variables: Mapping[str, Any]) -> str:
        before = _budget.set(budget := _Budget(variables, self._seconds))
        try:
            text = self._template.render(variables)
        finally:
            _budget.reset(before)
        budget.size(text)
        return text
