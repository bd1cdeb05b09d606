"""Runs a chat template, which is a stranger's program.

Jinja's sandbox keeps it from the system, but not from looping or growing. So every value that it
makes is counted against an `Allowance`, and an operation whose result can dwarf its operands is
judged before it runs.
"""

import encodings.unicode_escape  # noqa: F401
import json
import re
import string
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any

import jinja2.debug  # noqa: F401
from jinja2 import nodes, pass_context
from jinja2.ext import loopcontrols
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from atomic.chat.allowance import INTEGER_BITS, Allowance, Overdrawn, too_large
from atomic.store import limits

_allowance = ContextVar[Allowance]("allowance")

_COMPOSING = (nodes.Block, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport)
_SHORT = 1 << 10  # the size of an argument that is gone through again for every item or character
_FARTHEST = 1 << 32  # of a range. Larger numbers can share a hash, which makes a dict quadratic.


def _size(value: object) -> int:
    return _allowance.get().size(value)


def _width(width: object) -> int:
    return abs(width) if isinstance(width, int) else _size(width)


# Each of these takes an operation's arguments, and gives the most that its result can take.


def _short(_value: object, *arguments: object, **named: object) -> int:
    return sys.maxsize if _size((arguments, named)) > _SHORT else 0


def _widened(_value: object, width: object = 0, *_: object, **named: object) -> int:
    return sum(map(_width, (width, *named.values())))


def _indented(s: object, width: object = 4, *_: object, **__: object) -> int:
    return (len(str(s).splitlines()) + 1) * _width(width)


def _replaced(s: object, old: object, new: object, *_: object, **__: object) -> int:
    return str(s).count(str(old)) * len(str(new))


def _filled(forms: list[str], fields: int, values: tuple[object, ...]) -> int:
    widths = [int(digits[:20]) for form in forms for digits in re.findall(r"[^\D0]\d*", form)]
    if any("*" in form for form in forms):
        widths += [abs(value) for value in values if isinstance(value, int)]
    return fields * (max(widths, default=0) + max(map(_size, (0, *values))))


def _formatted(layout: object, *values: object, **named: object) -> int:
    """By `%`. A name in brackets may hold anything, so from there on all counts as a form."""
    forms = re.findall(r"(?s)%(?:\(.*|[-+ #\d.*]*)", text := str(layout))
    return _filled(forms, text.count("%"), (*values, *named.values()))


def _in_braces(layout: str, *values: object, **named: object) -> int:
    forms = []
    for _, field, form, _ in string.Formatter().parse(layout):
        if "{" in (form or "") or len(field or "") > _SHORT:
            return sys.maxsize
        forms.append(form or "")
    return _filled(forms, len(forms), (*values, *named.values()))


def _range(*ends: int) -> range:
    if max(map(abs, ends)) > _FARTHEST:
        raise too_large()
    return safe_range(*ends)


_Bound = Callable[..., int] | None

# Only these are offered. That leaves out `wordwrap`, `urlize`, `striptags`, `pprint` and new ones.
_LINEAR_FILTERS = """abs attr capitalize count d default dictsort e escape filesizeformat first
float forceescape int items last length list lower map random reject rejectattr reverse safe select
selectattr slice string title truncate upper urlencode wordcount xmlattr"""
_FILTERS: dict[str, _Bound] = {
    **dict.fromkeys(_LINEAR_FILTERS.split()),
    **dict.fromkeys(("groupby", "max", "min", "sort", "sum", "trim", "unique"), _short),
    **dict.fromkeys(("batch", "center"), _widened),
    "format": _formatted,
    "indent": _indented,
    "join": lambda value, d="", attribute=None: len(value) * _size(d) + _short(0, attribute),
    "replace": _replaced,
    "round": lambda *arguments, **named: 1000 * _widened(*arguments, **named),
    "tojson": None,
}

# Of strings, and the one of integers. The others give at most a few times what they take.
_METHODS: dict[str, _Bound] = {
    **dict.fromkeys(
        ("strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"), _short
    ),
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _widened),
    **dict.fromkeys(("encode", "striptags", "to_bytes", "translate"), lambda *_, **__: sys.maxsize),
    "expandtabs": lambda s, tabsize=8: s.count("\t") * tabsize,
    "format": _in_braces,
    "format_map": lambda layout, named: _in_braces(layout, named),
    "join": lambda s, items: len(items) * len(s),
    "replace": _replaced,
}


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, leaves HTML's characters alone, as models expect."""
    if not layout:
        return json.dumps(value, ensure_ascii=ensure_ascii)
    allowance = _allowance.get()
    allowance.require(1000 * _widened(value, **layout))
    pieces = json.JSONEncoder(ensure_ascii=ensure_ascii, **layout).iterencode(value)
    return "".join(allowance.each(pieces))


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """With lazy sequences run to their ends, so that they can be counted."""
    each = _allowance.get().each
    return tuple(list(each(v)) if isinstance(v, Iterator) else v for v in arguments)


def _metered(function: Callable[..., Any], bound: _Bound = None) -> Callable[..., Any]:
    """A filter or a test."""
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own, before the value

    @wraps(function)
    def run(*arguments: Any, **named: Any) -> Any:
        allowance = _allowance.get()
        if bound:
            arguments = _listed(arguments)
            allowance.require(bound(*arguments[skipped:], **named))
        result = function(*arguments, **named)
        return allowance.each(result) if isinstance(result, Iterator) else allowance.made(result)

    return run


@pass_context  # which also keeps Jinja from computing constants ahead, uncounted
def _count(_: Context, value: Any, use: str) -> Any:
    allowance = _allowance.get()
    if use == "written":
        return allowance.written(value if isinstance(value, str) else str(value))
    # A slice is no deeper than its source.
    return allowance.made(value, sys.getsizeof(value) if use == "sliced" else 0)


def _counted(node: nodes.Node, use: str = "made") -> nodes.Expr:
    return nodes.Filter(node, "_count", [nodes.Const(use)], [], None, None, lineno=node.lineno)


class _Counting(NodeTransformer):
    """Rewrites what Jinja has no hook for."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case _ if isinstance(node, _COMPOSING):
                raise Overdrawn("it is built from blocks or other templates")
            case nodes.List() | nodes.Dict() | nodes.Compare() | nodes.Tuple(ctx="load"):
                return _counted(node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _counted(node, "sliced")
            case nodes.Concat():
                parts = _counted(nodes.List(node.nodes, lineno=node.lineno))
                return nodes.Filter(parts, "join", [], [], None, None, lineno=node.lineno)
            case nodes.Output():
                node.nodes = [_counted(part, "written") for part in node.nodes]
            case nodes.For():
                node.test = node.test and _counted(node.test)
                node.body.insert(0, nodes.ExprStmt(_counted(nodes.Const(0, lineno=node.lineno))))
        return node


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds may have grown since it was counted


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=[loopcontrols],
        )
        offered = self.filters | {"tojson": _to_json}
        self.filters = {name: _metered(offered[name], bound) for name, bound in _FILTERS.items()}
        self.filters["_count"] = _count
        tests: dict[str, Any] = self.tests
        self.tests = {name: _metered(test) for name, test in tests.items()}
        self.globals |= {"namespace": _Namespace, "range": _range}
        del self.globals["lipsum"]

    def getitem(self, obj: Any, argument: Any) -> Any:
        _allowance.get().tick()
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        allowance = _allowance.get()
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, str | list | tuple) and isinstance(times, int):
                    allowance.require(len(items) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            if (left.bit_length() - 1) * right > INTEGER_BITS:
                raise too_large()
        elif operator == "%" and isinstance(left, str):
            allowance.require(_formatted(left, *(right if isinstance(right, tuple) else [right])))
        return allowance.made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        allowance = _allowance.get()
        own = {name: named[name] for name in named.keys() - {"_loop_vars", "_block_vars"}}
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `format`
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
        if isinstance(owner, str | int) and (bound := _METHODS.get(name)):
            arguments = _listed(arguments)
            allowance.require(bound(owner, *arguments, **own))
        allowance.size((arguments, own))
        return allowance.made(super().call(context, function, *arguments, **named))


class Template:
    """Anything may be raised, and `Overdrawn` for a limit."""

    def __init__(self, source: str) -> None:
        if len(source) > limits.TEMPLATE_CHARACTERS:
            raise Overdrawn(f"it is longer than {limits.TEMPLATE_CHARACTERS:,} characters")
        # `generation` blocks only mark text for training; `with` is a block that does nothing.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
        environment = _Environment()
        tree = environment.parse(source)
        if sum(1 for _ in tree.find_all(nodes.Node)) > limits.TEMPLATE_NODES:
            raise Overdrawn(f"it has more than {limits.TEMPLATE_NODES:,} parts")
        if len({node.name for node in tree.find_all(nodes.Name)}) > limits.TEMPLATE_NAMES:
            raise Overdrawn(f"it has more than {limits.TEMPLATE_NAMES:,} variables")
        tree = _Counting().visit(tree).set_environment(environment)
        self._template = environment.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        if callable(clock := variables.get("strftime_now")):  # Python lets it grow 256 times
            metered = _metered(clock, lambda layout: 512 * len(layout))
            variables = {**variables, "strftime_now": metered}
        before = _allowance.set(allowance := Allowance(variables))
        try:
            text = self._template.render(variables)
        finally:
            _allowance.reset(before)
        allowance.require(len(text))
        return text
