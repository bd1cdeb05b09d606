"""One way to write each expression, so that the model's doubt is about meaning and not order."""

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from functools import cache
from typing import NamedTuple


class Term(NamedTuple):
    negative: bool
    over: tuple["Factor", ...]  # the product of these
    under: tuple["Factor", ...]  # divided by each of these


Sum = tuple[Term, ...]
Factor = str | Sum  # an operand's name, or a bracket


def _as_term(terms: Sum) -> Term:
    return terms[0] if len(terms) == 1 else Term(False, (terms,), ())


def _flattened(node: ast.expr) -> Sum:
    match node:
        case ast.Constant(str(name)):
            return (Term(False, (name,), ()),)
        case ast.BinOp(left, ast.Add(), right):
            return _flattened(left) + _flattened(right)
        case ast.BinOp(left, ast.Sub(), right):
            taken = (term._replace(negative=not term.negative) for term in _flattened(right))
            return (*_flattened(left), *taken)
        case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
            a, b = _as_term(_flattened(left)), _as_term(_flattened(right))
            over, under = (b.over, b.under) if isinstance(operator, ast.Mult) else (b.under, b.over)
            return (Term(False, a.over + over, a.under + under),)
    raise SyntaxError("an operator other than + - * /")


@cache
def parsed(expression: str) -> Sum:
    """Of operands, + - * / and brackets."""
    quoted = re.sub(r"#?[\w.]+", r"'\g<0>'", expression).replace("×", "*").replace("÷", "/")
    return _flattened(ast.parse(quoted.strip(), mode="eval").body)


def operands(factor: Factor) -> Iterator[str]:
    if isinstance(factor, str):
        yield factor
    else:
        for term in factor:
            for inner in term.over + term.under:
                yield from operands(inner)


def value_of(factor: Factor, values: Mapping[str, Decimal]) -> Decimal:
    if isinstance(factor, str):
        return values[factor]
    total = Decimal(0)
    for term in factor:
        over, under = (math.prod(value_of(f, values) for f in part) for part in term[1:])
        total += Decimal(over) / under * (-1 if term.negative else 1)
    return total


def written(terms: Sum, place: Callable[[str], float], show: Callable[[str], str] = str) -> str:
    """Adds before it subtracts and multiplies before it divides; else in the order of `place`."""

    def first_place(factor: Factor) -> float:
        return min(map(place, operands(factor)))

    def joined(sign: str, factors: tuple[Factor, ...]) -> str:
        return "".join(
            f" {sign} {show(f) if isinstance(f, str) else f'({written(f, place, show)})'}"
            for f in sorted(factors, key=first_place)
        )

    return "".join(
        f" {'+-'[term.negative]}{joined('×', term.over)[2:]}{joined('÷', term.under)}"
        for term in sorted(terms, key=lambda term: (term.negative, first_place((term,))))
    )[3:]
