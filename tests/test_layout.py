"""Source modules use only what other modules, ours or a library's, make public."""

import ast
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Our compiled package, and what Python documents in spite of the underscore.
PUBLIC = {"_kernels", "_asdict", "_field_defaults", "_fields", "_make", "_replace", "_exit"}


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(owner, name, ast.Store()) if is_self(owner):
                yield name


def foreign_private_names(source):
    """Yields the line and name of each private import, and private attribute defined elsewhere."""
    tree = ast.parse(source)
    own = set(defined_names(tree))
    for node in ast.walk(tree):
        match node:
            case ast.Import(names) | ast.ImportFrom(names=names):
                paths = [getattr(node, "module", None) or "", *(alias.name for alias in names)]
                used = ".".join(paths).split(".")
            case ast.Attribute(attr=name) if name not in own:
                used = [name]
            case ast.Call(ast.Name("getattr" | "setattr"), [_, ast.Constant(str(name)), *_]):
                used = [name] if name not in own else []
            case _:
                used = []
        for name in used:
            if name.startswith("_") and not name.endswith("__") and name not in PUBLIC:
                yield node.lineno, name


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("parser._actions", ["_actions"]),
        ("actor._run = patched", ["_run"]),
        ("getattr(parser, '_actions', [])", ["_actions"]),
        ("from hub._utils import _fetch", ["_utils", "_fetch"]),
        ("import ray._private.worker", ["_private"]),
        ("class A(Base):\n def f(self): return self._inherited", ["_inherited"]),
        ("class A:\n def f(self, other): self._x = other._x", []),
        ("from atomic import _kernels, __version__; import typing as _typing", []),
    ],
)
def test_private_names_are_recognized(source, found):
    assert [name for _, name in foreign_private_names(source)] == found


def test_no_module_uses_the_private_names_of_another():
    paths = [p for top in ("src", "bench", "cli", "convert") for p in (ROOT / top).rglob("*.py")]
    found = [
        f"{path.relative_to(ROOT)}:{line} {name}"
        for path in paths
        for line, name in foreign_private_names(path.read_text("utf-8"))
    ]
    assert paths and not found, "\n".join(found)


def test_packages_use_each_other_through_their_exports():
    found = []
    for path in [
        p for top in ("src", "bench", "cli", "convert") for p in (ROOT / top).rglob("*.py")
    ]:
        own, *rest = (
            part for part in path.relative_to(ROOT).parts if part not in ("src", "atomic")
        )
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if not isinstance(node, ast.ImportFrom) or "scripts" in rest:
                continue
            match (node.module or "").split("."):
                case ["atomic", package, *inner] if package not in (own, "platform", "_kernels"):
                    module = importlib.import_module(f"atomic.{package}")
                    used = set(inner[:1] or [alias.name for alias in node.names])
                    if hasattr(module, "__path__") and not used <= set(module.__all__):
                        found.append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert not found
