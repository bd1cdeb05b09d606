"""Compiles a JSON Schema to rules in llguidance's Lark, with an object's keys in any order."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from fractions import Fraction
from itertools import combinations
from typing import Any, NamedTuple

from atomic.errors import InputError
from atomic.generation.grammar_lark import Rules, either, is_possible, literal
from atomic.generation.grammar_terminals import BARE, FORMATS, JSON, Bound, Quoting, Text, number
from atomic.generation.schema import Document, Shape

SPACE = r"/( |\n[ \t]{0,40})?/"  # bounded, so that no reply loops on it
PYTHON = (Quoting('"', python=True), Quoting("'", python=True))

_PROBE_COST = 2000
_LONG = 4096  # characters; with any other limit, a greater maxLength takes seconds to compile
_MAX_NESTING = 100  # values within one another, through references too

# Keywords that a grammar cannot enforce. The first group can also list properties.
_CONDITIONAL = {"if", "dependentSchemas", "dependencies", "$dynamicRef", "$recursiveRef"}
_UNENFORCED = _CONDITIONAL | {"not", "propertyNames", "dependentRequired", "uniqueItems"}
_UNENFORCED |= {"contains", "unevaluatedItems", "unevaluatedProperties"}


class Pairs(NamedTuple):
    """How the members of an object are written."""

    key: Callable[[Text], str]  # gives a terminal, with what follows the key
    value: Callable[[list[Any]], str | None]  # gives a rule, or None if no value fits the schemas
    comma: str  # never empty, which llguidance's optimizer cannot take before a parametric rule
    closing: str


class Options(NamedTuple):
    """The values that fit some schemas."""

    texts: list[Text]
    scalars: list[str]  # terminals
    rules: list[str]
    brackets: set[str]  # those that open its arrays and objects


def _schema_of(value: Any) -> dict[str, Any]:
    """Returns a schema that this array or object alone fits."""
    if isinstance(value, list):
        return {
            "prefixItems": [{"const": v} for v in value],
            "minItems": len(value),
            "items": False,
        }
    listed = {key: {"const": item} for key, item in value.items()}
    return {"properties": listed, "required": list(value), "additionalProperties": False}


def _bound(shape: Shape, side: str) -> Bound | None:
    bounds = []
    for part in shape:
        own = Shape([part])
        strict = own.all("exclusive" + side.title(), int, float, bool)  # a flag in draft 4
        bounds += [
            Bound(Decimal(repr(v)), any(s is True for s in strict))
            for v in own.all(side, int, float)
        ]
        bounds += [Bound(Decimal(repr(v)), True) for v in strict if not isinstance(v, bool)]
    if any(bound.value.adjusted() > 900 for bound in bounds):
        raise ValueError(f"a {side} has too many digits")
    if side == "minimum":
        return max(bounds, default=None)
    return min(bounds, key=lambda bound: (bound.value, not bound.exclusive), default=None)


def _ordered(low: Bound | None, high: Bound | None) -> bool:
    if not low or not high:
        return True
    return low.value < high.value if low.exclusive or high.exclusive else low.value <= high.value


class Values:
    """Adds the rules for the values of one schema. Use it within `blaming`."""

    def __init__(self, rules: Rules, schema: str, strict: bool, python: bool = False) -> None:
        """Unless `strict`, skips what no grammar can enforce. `python` adds Python's literals."""
        self.rules, self._document = rules, Document(schema)
        self.root = self._document.root
        self._strict, self._python = strict, python
        self._known: dict[frozenset[int], tuple[str | None, Sequence[Any]]] = {}
        self._exclusive: set[int] = set()
        self._depth = 0
        self._comma = rules.terminal(f'{SPACE} "," {SPACE}')

    def shapes(self, schemas: Sequence[Any]) -> Iterator[Shape]:
        """Yields each way to fit all of them."""
        for shape in self._document.shapes(schemas, self.rules.charge):
            for part in shape if self._strict else ():
                for keyword in sorted(_UNENFORCED & part.keys()):
                    if (keyword, part[keyword]) != ("uniqueItems", False):
                        raise ValueError(f"{keyword}{Shape([part]).place} is not supported")
                if "oneOf" in part and id(part) not in self._exclusive:
                    self._check_exclusive(part)
            yield shape

    def _check_exclusive(self, part: Any) -> None:
        """Refuses a oneOf that is not the same as an anyOf."""
        self._exclusive.add(id(part))
        options = part["oneOf"]
        constants = [each.get("const") if isinstance(each, dict) else None for each in options]
        if all(isinstance(c, str | int) for c in constants) and len({*constants}) == len(options):
            return
        around = {key: part[key] for key in ("type", "required") if key in part}
        if any(self.value([around, *pair]) for pair in combinations(options, 2)):
            raise ValueError("a value could fit two options of a oneOf, so use anyOf")

    def value(self, schemas: Sequence[Any]) -> str | None:
        """Returns the rule for a value that fits all of them, or None if there is none."""
        key = frozenset(id(schema) for schema in schemas if schema is not True)
        if key not in self._known:
            name = self.rules.reserve()
            self._known[key] = name, schemas  # which keeps their ids in use
            self._depth += 1
            if self._depth > _MAX_NESTING:
                raise ValueError(f"its references lead over {_MAX_NESTING} values deep")
            if body := self.written(self.options(schemas)):
                self.rules.define(name, body)
            else:
                self._known[key] = None, schemas
            self._depth -= 1
        return self._known[key][0]

    def written(self, options: Options, quotings: Sequence[Quoting] = ()) -> str | None:
        """Returns the body of a rule for any of them."""
        terminals = options.scalars + [self._quoted(text, quotings) for text in options.texts]
        lexeme = [self.rules.terminal(either(terminals))] if terminals else []
        return " | ".join(lexeme + options.rules) or None

    def _quoted(self, text: Text, quotings: Sequence[Quoting] = ()) -> str:
        quotings = quotings or (PYTHON if self._python else [JSON])
        return self.rules.terminal(either(text.spelled(quoting) for quoting in quotings))

    def options(self, schemas: Sequence[Any]) -> Options:
        found = Options([], [], [], set())
        for shape in self.shapes(schemas):
            types, choices = shape.types(), shape.choices()
            self.rules.charge(len(choices or ()))
            for kind, constant in (("null", None), ("boolean", True), ("boolean", False)):
                if kind in types and (choices is None or any(c is constant for c in choices)):
                    words = [json.dumps(constant), repr(constant)][: 1 + self._python]
                    found.scalars.extend(map(literal, words))
            if "integer" in types:
                self._add_numbers(found, shape, "number" not in types, choices)
            if "string" in types and (text := self._text(shape, choices)):
                found.texts.append(text)
            for kind, container, bracket in (("array", list, "["), ("object", dict, "{")):
                given = (
                    [{}]
                    if choices is None
                    else [_schema_of(c) for c in choices if isinstance(c, container)]
                )
                for exact in given if kind in types else ():
                    if rule := self._container(Shape([*shape, exact]), bracket):
                        found.rules.append(rule)
                        found.brackets.add(bracket)
        return found

    def _is_possible(self, body: str) -> bool:
        self.rules.charge(_PROBE_COST + len(body))
        return is_possible(body)

    def _enforceable(self, patterns: Sequence[str]) -> list[str]:
        kept = []
        for pattern in patterns:
            try:
                self._is_possible(Text(patterns=[pattern]).spelled(BARE))
                kept.append(pattern)
            except ValueError:
                if self._strict:
                    raise
        return kept

    def _text(self, shape: Shape, choices: list[Any] | None) -> Text | None:
        strings = choices and [choice for choice in choices if isinstance(choice, str)]
        (least, most), patterns = shape.counts("Length"), shape.all("pattern", str)
        for name in shape.all("format", str):
            if name in FORMATS:
                patterns.append(f"^({FORMATS[name]})$")
            elif self._strict:
                raise ValueError(f"format {name!r}{shape.place} is not supported")
        if strings == [] or (most is not None and least > most):
            return None
        if not self._strict and (most or 0) > _LONG and (patterns or self._python):
            most = None
        text = Text(strings, self._enforceable(patterns), least, most)
        doubtful = text.patterns or (strings and (least or most is not None))
        return text if not doubtful or self._is_possible(text.spelled(BARE)) else None

    def _add_numbers(
        self, found: Options, shape: Shape, integer: bool, choices: list[Any] | None
    ) -> None:
        low, high = _bound(shape, "minimum"), _bound(shape, "maximum")
        steps = shape.all("multipleOf", int, float)
        if not all(step > 0 for step in steps):
            raise ValueError("multipleOf must be above 0")
        if integer and low:
            least = math.floor(low.value) + 1 if low.exclusive else math.ceil(low.value)
            low = Bound(Decimal(least))
        if integer and high:
            most = math.ceil(high.value) - 1 if high.exclusive else math.floor(high.value)
            high = Bound(Decimal(most))
        for choice in [each for each in choices or () if type(each) in (int, float)]:
            exact = Bound(Decimal(repr(choice)))
            whole = all(
                Fraction(exact.value) % Fraction(repr(s)) == 0 for s in steps + [1] * integer
            )
            if whole and _ordered(low, exact) and _ordered(exact, high):
                digits = integer or type(choice) is int
                found.scalars.append(f'"{int(choice)}"' if digits else number(False, exact, exact))
        if choices is not None or not _ordered(low, high):
            return
        if not steps:
            found.scalars.append(number(integer, low, high))
            return
        # Only llguidance's own JSON can count multiples. It holds bounds as doubles.
        parts: list[dict[str, Any]] = [{"multipleOf": step} for step in steps]
        for side, bound in (("minimum", low), ("maximum", high)):
            if bound:
                keyword = "exclusive" + side.title() if bound.exclusive else side
                parts.append({keyword: max(-(2.0**53), min(float(bound.value), 2.0**53))})
        schema = {"type": "integer" if integer else "number", "allOf": parts}
        body = "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
        if self._is_possible(body):
            found.rules.append(self.rules.add(body))

    def _closing(self, bracket: str) -> str:
        trailing_comma = f'("," {SPACE})?' * self._python
        return self.rules.terminal(f'{SPACE} {trailing_comma} "{bracket}"')

    def _container(self, shape: Shape, bracket: str) -> str | None:
        rest = self._items(shape) if bracket == "[" else self.members(shape, self.pairs())
        return rest and self.rules.terminal(f'"{bracket}" {SPACE}') + " " + rest

    def pairs(self) -> Pairs:
        return Pairs(self._key, self.value, self._comma, self._closing("}"))

    def _key(self, text: Text) -> str:
        return f'{self._quoted(text)} {SPACE} ":" {SPACE}'

    def _items(self, shape: Shape) -> str | None:
        least, most = shape.counts("Items")
        items: list[str] = []
        for schemas in shape.items()[:most]:
            if not (item := self.value(schemas)):
                most = len(items)
                break
            items.append(item)
        if most is not None and least > most:
            return None
        rest = ""  # the last item may come again, up to `most`
        if items and most != len(items):
            times = f"{max(least - len(items), 0)},{'' if most is None else most - len(items)}"
            rest = f"({self._comma} {items[-1]}){{{times}}}"
        if len(items) > _MAX_NESTING:
            raise ValueError(f"it gives over {_MAX_NESTING} items a place of their own")
        for index, item in reversed(list(enumerate(items))):
            rest = self.rules.add(f"{self._comma * bool(index)} {item} {rest}")
            rest += "?" * (index >= least)
        return f"{rest} {self._closing(']')}"

    def member(self, shape: Shape, name: str) -> list[Any]:
        """Returns the schemas of the value of this key."""
        patterns = shape.key_patterns()
        return shape.member(
            name, {p for p in patterns if self._is_possible(Text([name], [p]).spelled(BARE))}
        )

    def members(self, shape: Shape, pairs: Pairs) -> str | None:
        """Returns the rule for an object's members and its end, or None if no object fits."""
        required = [name for names in shape.all("required", list) for name in names]
        if not all(isinstance(name, str) for name in required):
            raise ValueError("required must list names")
        listed = [name for names in shape.all("properties", dict) for name in names]
        patterns = shape.key_patterns()
        needed, members = len(wanted := set(required)), []
        names = sorted(dict.fromkeys(listed + required), key=lambda name: name not in wanted)
        least, most = shape.counts("Properties")
        for index, name in enumerate(names):
            if value := pairs.value(self.member(shape, name)):
                members.append(f"{self.rules.terminal(pairs.key(Text([name])))} {value}")
            elif index < needed:
                return None

        # Listed keys are the only ones, unless the schema speaks of others.
        keywords = {keyword for part in shape for keyword in part}
        free = (
            not listed
            or least > len(members)
            or keywords & (_CONDITIONAL | {"additionalProperties"})
        )
        others = []
        for matching in self._overlaps(patterns):
            if (matching or free) and (value := pairs.value(shape.member(None, matching))):
                key = [pairs.key(Text(patterns=[""] * bool(names or patterns)))]
                key += [f"~({pairs.key(Text(names))})"] if names else []
                key += [
                    f"{'~' * (p not in matching)}({pairs.key(Text(patterns=[p]))})"
                    for p in patterns
                ]
                if not matching or self._is_possible(_unlisted(matching, names)):
                    others.append(f"{self.rules.terminal(' & '.join(key))} {value}")
        extra = max(least - needed, 0), None if most is None else most - needed
        return self._in_any_order(members[:needed], members[needed:], others, pairs, *extra)

    def _overlaps(self, patterns: Sequence[str]) -> list[set[str]]:
        """Returns each set of the patterns that some key matches, and matches alone."""
        groups: list[tuple[set[str], str]] = [(set(), Text().spelled(BARE))]
        for pattern in patterns:
            found = Text(patterns=[pattern]).spelled(BARE)
            split = [(matching | {pattern}, f"{keys} & {found}") for matching, keys in groups]
            split += [(matching, f"{keys} & ~{found}") for matching, keys in groups]
            groups = [group for group in split if self._is_possible(group[1])]
        return [matching for matching, _ in groups]

    def _in_any_order(
        self,
        required: list[str],
        optional: list[str],
        others: list[str],
        pairs: Pairs,
        least: int,
        most: int | None,
    ) -> str | None:
        """Returns the rule for these members. `least` and `most` count the ones not required.

        A rule's parameter has 64 bits: | count, if it is bounded | a flag for each member seen |
        Optional members that get no flag may repeat, as `others` may. Required ones share the last.
        """
        limit = most if others else min(len(optional), len(optional) if most is None else most)
        if limit is not None and least > limit:
            return None
        most = limit if len(required + optional) > 64 else most
        flags = 64 - max(least, most or 0).bit_length()
        count = f"[{flags}:64]"
        if len(required) > flags:
            required = [*required[: flags - 1], f" {pairs.comma} ".join(required[flags - 1 :])]
        flagged = (required + optional * (most != 0))[:flags]
        repeatable = (required + optional)[flags:] + others if most != 0 else []
        if not flagged and not repeatable:
            return pairs.closing

        def seen(members: list[str]) -> str:
            return f"is_ones([0:{len(members)}])" if members else "true"

        def room(added: int) -> str:
            return f"lt({count}, {most - added})" if most else "true"

        def after(added: int) -> str:
            """Returns the rule for what follows a member that adds this much to the count."""
            enough = f"ge({count}, {least - added})" if least else "true"
            left = f"and({room(added)}, {'true' if repeatable else f'not({seen(flagged)})'})"
            counting = f"incr({count})" if added else "_"
            return self.rules.add(
                f"{pairs.closing} %if and({seen(required)}, {enough})"
                f" | {pairs.comma} {member}::{counting} %if or(not({seen(required)}), {left})",
                options="::_",
            )

        member = self.rules.reserve()
        ends = [after(0)] * len(required) + [after(flags < 64)] * (len(flagged) - len(required))
        options = [
            f"{text} {ends[bit]}::set_bit({bit})"
            f" %if and(bit_clear({bit}), {'true' if bit < len(required) else room(0)})"
            for bit, text in enumerate(flagged)
        ]
        options += [f"{text} {after(flags < 64)}::_ %if {room(0)}" for text in repeatable]
        self.rules.define(f"{member}::_", " | ".join(options))
        return self.rules.add(f"{member}::0" + f" | {pairs.closing}" * (not required and not least))


def _unlisted(patterns: set[str], names: list[str]) -> str:
    keys = Text(patterns=sorted(patterns)).spelled(BARE)
    return f"{keys} & ~{Text(names).spelled(BARE)}" if names else keys


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns a fault in a schema into an error that names the argument."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        reason = "".join(filter(str.isprintable, str(error)[:200]))
        raise InputError(f"{what} cannot be used ({reason}); correct that part") from None
