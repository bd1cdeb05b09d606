"""Programs rely on each line of fixtures/interface.txt, so lines are added and never changed.

`python tests/test_interface.py` prints the present lines.
"""

import argparse
import ast
import dataclasses
import inspect
import tomllib
from pathlib import Path

import atomic
from atomic.cli.program import parser_of
from atomic.generation.sampling import Options
from atomic.serve import requests, routes

ROOT = Path(__file__).parents[1]


def function_lines(name, function):
    yield f"{name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        if parameter.kind is not parameter.VAR_KEYWORD:
            how = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"at {place}"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({parameter.name}{default}) {how}"


def library_lines():
    for name in atomic.__all__:
        if inspect.isfunction(value := getattr(atomic, name)):
            yield from function_lines(f"atomic.{name}", value)
            continue
        yield from (f"atomic.{name} is {base.__name__}" for base in value.__mro__[1:-1])
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        for member in {*vars(value), *(field.name for field in fields)}:
            if not member.startswith("_") or member in ("__enter__", "__copy__", "__deepcopy__"):
                if inspect.isfunction(found := getattr(value, member)) and member[0] != "_":
                    yield from function_lines(f"{name}.{member}", found)
                else:
                    yield f"{name}.{member}"
    yield from (f"option {name}" for name in Options.__annotations__)
    # Importing this one would need the harness.
    for node in ast.walk(ast.parse((ROOT / "bench/lm_eval.py").read_text("utf-8"))):
        if isinstance(node, ast.ClassDef):
            (start,) = (f for f in node.body if getattr(f, "name", "") == "__init__")
            for argument in start.args.args[1:] + start.args.kwonlyargs:
                yield f"atomic.bench.lm_eval.{node.name}({argument.arg})"


def command_lines(parser):
    yield parser.prog
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_lines(command)
            continue
        takes = {0: "", None: " VALUE", "?": " [VALUE]"}.get(action.nargs, " VALUE…")
        for flag in action.option_strings or [f"<{action.dest}>"]:
            yield f"{parser.prog} {flag}{takes}" + " (required)" * action.required
            yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or ())


def server_lines():
    for route in routes._router.routes:
        yield from (f"{method} {route.path}" for method in route.methods)
    for body in vars(requests).values():
        if inspect.isclass(body) and issubclass(body, requests.Body) and not body.__subclasses__():
            for name, field in body.model_fields.items():
                for key in field.validation_alias.choices if field.validation_alias else [name]:
                    yield f"{body.__name__.lstrip('_')} {key}" + " (required)" * field.is_required()


def package_lines():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    yield from (f"program {name}" for name in project["scripts"])
    yield from (f"extra {name}" for name in project["optional-dependencies"])


def present():
    return sorted(
        {*library_lines(), *command_lines(parser_of()), *server_lines(), *package_lines()}
    )


def test_the_public_interface_is_the_pinned_one():
    pinned = set((ROOT / "tests/fixtures/interface.txt").read_text("utf-8").splitlines())
    assert pinned - set(present()) == set(), "these were released, and must keep working"
    assert set(present()) - pinned == set(), "these are new: pin them, or make them private"


def test_the_package_says_that_it_is_typed():
    assert Path(atomic.__file__).with_name("py.typed").exists()


if __name__ == "__main__":
    print(*present(), sep="\n")
