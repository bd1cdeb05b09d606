"""fixtures/interface.txt holds the names that both exist and stand in the docs, and no others.

Programs rely on each line. `python tests/test_interface.py` rewrites the file.
"""

import ast
import inspect
import posixpath
import re
import tomllib
from pathlib import Path

import atomic
from atomic.model import ChatOptions
from support import commands
from support.server import Server, user

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/fixtures/interface.txt"
LIBRARY = (ROOT / "docs/library.md").read_text("utf-8")
PAGES = [path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]


def words_in_code(*pages):
    spans = (span for page in pages for span in re.findall(r"```.*?```|`.*?`", page, re.S))
    return {word for span in spans for word in re.findall(r"[\w-]+", span)}


WORDS = words_in_code(*PAGES)
LIBRARY_WORDS = words_in_code(LIBRARY) | set(re.findall(r"^#+ (\w+)", LIBRARY, re.M))


def documented_members(owner):
    """Those shown as `owner.member`, in a cell about it, or first in a row under its heading."""
    found = re.findall(rf"\b{owner}\.(\w+)", LIBRARY, re.I)
    found += words_in_code(*re.findall(rf"\| a `{owner}`([^|]*)", LIBRARY))
    for section in re.findall(rf"^#+ [^\n]*\b{owner}\b(.*?)(?=^#+ |\Z)", LIBRARY, re.M | re.S):
        for cell in re.findall(r"^\|([^|]*)", section, re.M):
            found += re.findall(r"`\.?(\w+)[`(.]", cell)
    return set(found)


def function_lines(name, function):
    yield f"{name}()"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name in LIBRARY_WORDS and parameter.kind is not parameter.VAR_KEYWORD:
            how = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"at {place}"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({parameter.name}{default}) {how}"


def library_lines():
    for name in atomic.__all__:  # which the docs call public as a whole
        if inspect.isfunction(value := getattr(atomic, name)):
            yield from function_lines(f"atomic.{name}", value)
            continue
        yield f"atomic.{name}"
        bases = (base.__name__ for base in value.__mro__[1:-1])
        yield from (f"atomic.{name} is {base}" for base in bases if base in LIBRARY_WORDS)
    with atomic.load(threads=1) as model:
        reply = model.chat(user("What is 1 plus 2?"), logprobs=0)
        parts = reply.usage, reply.logprobs[0], atomic.ToolCall("name", {})
        for instance in (model, model.session(), model.tokenizer, reply, *parts):
            owner = next(c.__name__ for c in type(instance).__mro__ if c.__name__ in atomic.__all__)
            for name in documented_members(owner) & set(dir(instance)):
                is_property = isinstance(getattr(type(instance), name, None), property)
                if not is_property and inspect.ismethod(member := getattr(instance, name)):
                    yield from function_lines(f"{owner}.{name}", member)
                else:
                    yield f"{owner}.{name}"
    yield from (f"option {name}" for name in LIBRARY_WORDS & set(ChatOptions.__annotations__))
    # Importing this one would need the harness.
    for node in ast.walk(ast.parse((ROOT / "bench/lm_eval.py").read_text("utf-8"))):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            names = WORDS & {each.arg for each in node.args.args[1:] + node.args.kwonlyargs}
            yield from (f"atomic.bench.lm_eval.AtomicLM({name})" for name in names)


def command_lines(*words):
    """From `--help`, which indents flags by two spaces and subcommands by four."""
    yield (command := " ".join(["atomic", *words]))
    if words == ("lm-eval",):  # its flags are the harness's
        return
    shown = commands.output(*words, "--help", env={"COLUMNS": "1000", "NO_COLOR": "1"})
    for entry in re.findall(r"^  (-\S+(?: \S+)*)", shown, re.M):
        flags = WORDS & set(re.findall(r"(?:^|, )(-[\w-]+)", entry)) - {"-h", "--help"}
        value = entry.rpartition(", -")[2].partition(" ")[2]
        choices = WORDS & set(value[1:-1].split(",")) if value.startswith("{") else ()
        takes = " [VALUE]" if value.startswith("[") else " VALUE" * bool(value)
        yield from (f"{command} {flag}{takes}" for flag in flags)
        yield from (f"{command} {flag} {choice}" for flag in flags for choice in choices)
    for name in WORDS & set(re.findall(r"^    (\w[\w-]*)(?:  |$)", shown, re.M)):
        yield from command_lines(*words, name)


def documented_routes(page):
    """From a table whose cells read: `POST /api/chat`, `generate`; `GET /health`."""
    for method, listed in re.findall(r"`(GET|POST) (/[^;|]*)", page):
        first, *rest = re.findall(r"`([\w/]+)`", f"`{listed.partition(', which')[0]}")
        for route in (first, *rest):
            yield method, posixpath.join(posixpath.dirname(first), route)


def server_lines():
    """A route exists if it answers. A field of OpenAI's exists if a wrong value gets a 400."""
    names = "protocols", "server", "tools"
    pages = [(ROOT / f"docs/{name}.md").read_text("utf-8") for name in names]
    fields = [word for word in words_in_code(*pages) if re.fullmatch("[a-z_]+", word)]
    valid = {"messages": user("1"), "prompt": "1", "content": "1", "tokens": [1]}
    with Server("--alias", "NAME", "-n", 1) as server:
        for method, route in set(documented_routes(pages[0].partition("\n## ")[0])):
            if server.http.request(method, route).status_code in (404, 405, 501):
                continue
            yield f"{method} {route}"
            if method == "POST" and re.search("completions$|tokenize$|^/generate", route):
                assert server.http.post(route, json=valid).is_success, route
                for field in fields:
                    if server.http.post(route, json=valid | {field: [[{}]]}).status_code == 400:
                        yield f"{method} {route} {field}"


def package_lines():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    yield from (f"program {name}" for name in WORDS & set(project["scripts"]))
    for name in project["optional-dependencies"]:
        if re.search(rf"`{name}`\s+extra|\.\[{name}\]", "\n".join(PAGES)):
            yield f"extra {name}"


def documented():
    return {*library_lines(), *command_lines(), *server_lines(), *package_lines()}


def test_the_documented_interface_is_the_pinned_one():
    pinned, present = set(PINNED.read_text("utf-8").splitlines()), documented()
    assert sorted(pinned - present) == [], "these were released: keep them working, and in the docs"
    assert sorted(present - pinned) == [], "these are new: run `python tests/test_interface.py`"


def test_the_package_says_that_it_is_typed():
    assert Path(atomic.__file__).with_name("py.typed").exists()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(documented())), "utf-8")
