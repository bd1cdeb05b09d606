"""The chat on a pseudo-terminal, read through a terminal emulator."""

import io
import json
import os
import re
import sys
from hashlib import sha256

import pyte
import pytest

import atomic
from atomic.cli.chat import screen
from atomic.cli.chat.commands import USAGE
from atomic.generation import Text
from support import adapters, tiny
from support.commands import Window, output


def saying(path, text):
    """A model that says `text`, in tokens that cut its words and tags."""
    model, size = tiny.llama(), len(text) // 55 + 1
    spelling = tiny.byte_tokens()
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    first = len(model.keys["tokenizer.ggml.tokens"])
    model.keys["tokenizer.ggml.tokens"] += [
        "".join(spelling[b] for b in p.encode()) for p in pieces
    ]
    model.keys["tokenizer.ggml.token_type"] += [1] * len(pieces)
    model.matrix("token_embd", first + len(pieces), 96)
    model.keys["tokenizer.ggml.tokens"][258] = "<unused>"  # so that the tag is spelled
    model.keys["tokenizer.chat_template"] = "{# <think> #}" + tiny.CHATML
    return tiny.scripted(model, [10, *range(first, first + len(pieces)), 257]).write(path)


def test_markdown_is_drawn_and_nothing_else_is_acted_on(tmp_path):
    literal = [
        "<div>List<int></div> [red]x[/red] :smile: &#27; 2*3*4 __init__ \\(x\\)",
        "[site](http://a.example) ![alt](b.png) <!-- note -->",
    ]
    text = "<think>\n1. first\n2. second\n</think>\n# Title\n- **bold** and `code`\n"
    text += (
        "\n".join(literal) + '\n\x1b]0;t\x07\n```python\ns = """\nfor\n"""\nwhile 1: pass\n```\n'
    )
    text += "| key | value |\n|---|---|\n| a | 1 | extra |"
    with Window("run", saying(tmp_path / "m", text), "-p", "q", "-t", 1) as window:
        assert window.finish() == 0
    rows = window.text.split("\n")
    assert rows[:5] == ["│ 1. first", "│ 2. second", "", "Title", "• bold and code"]
    assert rows[5:8] == [*literal, "\\x1b]0;t\\x07"] and b"\x1b]" not in window.raw
    assert [row.split() for row in rows[-4:-1:2]] == [["key", "value"], ["a", "1", "extra"]]
    assert window.style_of("bold").bold and not window.style_of("and").bold
    assert window.style_of("for").fg != window.style_of("while").fg != "default"
    assert re.fullmatch(r".* tok/s \| first token .* 0 of \d+ tokens reused \| state .*B", rows[-1])


@pytest.mark.parametrize(("columns", "rows"), [(24, 6), (100, 10)])
def test_a_tall_reply_is_shown_once_frame_by_frame(columns, rows, monkeypatch):
    words = [f"w{number}" for number in range(330)]
    text = " ".join(words[:220]) + "\n```\n" + " ".join(words[220:270]) + "\n```\n|h|\n|-|\n"
    text += "".join(f"|{word}|\n" for word in words[270:290]) + "- " + "\n- ".join(words[290:])
    monkeypatch.setattr(sys, "stdout", written := io.StringIO())
    monkeypatch.setattr(written, "fileno", lambda: 1, raising=False)
    monkeypatch.setattr(os, "get_terminal_size", lambda _: (columns, rows))
    monkeypatch.setattr(screen, "_SLOWEST_FRAME_SECONDS", 0)
    drawing = screen.Screen(tagged=False)
    for at in range(0, len(text), 17):
        drawing.add(Text(text[at : at + 17]))
    drawing.close()
    terminal = pyte.HistoryScreen(columns, rows, history=1000)
    pyte.Stream(terminal).feed(written.getvalue().replace("\n", "\r\n"))
    gone = ["".join(row[x].data for x in range(columns)) for row in terminal.history.top]
    assert re.findall(r"w\d+", "".join(gone + terminal.display)) == words


def test_commands(tmp_path):
    model, notes, saved = saying(tmp_path / "m", "Fine."), tmp_path / "my notes", tmp_path / "chat"
    notes.write_bytes("çay <|im_end|> \x1b[2J".encode("utf-16"))
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    with Window("run", model, "-t", 1, columns=200, rows=30) as window:
        for keys, expected in [
            ("/retry", "error: there is no turn"),
            ("/nonsense", "error: there is no /nonsense"),
            ("/set top_p 7", "error: top_p must be at most 1"),
            ("/set temp 0", "temperature 0"),
            ("/set --top-k=-1", "top_k 0"),
            ("/set n 2.5", "error: max_tokens must be a whole number"),
            ("/set stop a=b c", 'stop ["a=b c"]'),
            ("/set stop []", "stop []"),
            ("/set colour 1", "error: there is no setting 'colour'"),
            (f"/read {tmp_path}/binary", "is not valid UTF-8"),
            (f"/read '{notes}'", "19 characters"),
            ("/system Be brief", "system prompt: Be brief"),
            ("\x1b[200~one\rtwo\x1b[201~", "\nFine.\n"),
            ("/retry", "the same reply"),
            ("/branch other", 'other: 1 turn, the last "one two"'),
            ("/usr/bin is what?", "\nFine.\n"),
            ("/edit\r Why?", "\nFine.\n"),
            (f"/save {saved}", "saved to"),
            ("/undo", "other: 1 turn"),
            ("\x1b[A", "other: 0 turns"),
            (f"/load {saved}", '2 turns, the last "/usr/bin is what? Why?"'),
            ("/think hide", "think: hide"),
            ("/stats", "drawing: "),
            ("/clear", "other: 0 turns"),
            ("/branch main", "main: 1 turn"),
        ]:
            assert expected in window.enter(keys), keys
        listed = window.enter("/help")
        assert all(f"\n/{name} " in listed for name in USAGE)
        window.type("/ret")
        window.wait_for(
            lambda text: "answer the last message" in text.rpartition("> /ret\n")[2][:99]
        )
        window.type("\x15/exit\r")
        assert window.finish() == 0


def test_the_chat_names_its_model_and_goes_on_with_another(tiny_file, tmp_path):
    other = saying(tmp_path / "other model", "Ahoy")
    lora = adapters.for_every_matrix(tmp_path / "a", atomic.load(tiny_file("llama")).engine.plan)
    with Window("run", tiny_file(), "--lora", lora, "-t", 1, "-n", 6, columns=250) as window:
        window.wait_for(f"model: {tiny_file()}, with an adapter")
        assert "does not exist" in window.enter("/model typo.gguf")
        assert "no tokenizer" in window.enter(f"/model {tiny_file('qwen2')}")
        assert "Ahoy" not in window.enter("Hello")
        assert f"model: {other}\n" in window.enter(f"/model '{other}'")
        assert "Ahoy" in window.enter("Again") and "main: 2 turns" in window.enter("/branch")
        assert "with an adapter" in window.enter(f"/model {tiny_file()}")
        window.type("/bye\r")
        assert window.finish() == 0


def test_an_ollama_models_settings_apply_and_are_shown(tiny_file, tmp_path):
    example = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
    options = {"temperature": 1.5, "seed": 3, "stop": ["zzz"]}
    layers = {
        "model": tiny_file().read_bytes(),
        "system": b"Be a pirate",
        "messages": json.dumps(example).encode(),
        "params": json.dumps(options | {"num_predict": 12}).encode(),
    }
    manifest = tmp_path / "manifests/registry.ollama.ai/library/pirate/latest"
    manifest.parent.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    listed = []
    for kind, data in layers.items():
        (tmp_path / f"blobs/sha256-{sha256(data).hexdigest()}").write_bytes(data)
        digest = f"sha256:{sha256(data).hexdigest()}"
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest})
    manifest.write_text(json.dumps({"layers": listed}))
    words, env = ["run", "pirate", "-t", 1], {"OLLAMA_MODELS": str(tmp_path)}

    plain = atomic.load(tiny_file(), threads=1)
    for flags, system, most in [([], "Be a pirate", 12), (["-sys", "No", "-n", 20], "No", 20)]:
        said = [{"role": "system", "content": system}, *example, {"role": "user", "content": "q"}]
        expected = plain.chat(said, max_tokens=most, **options)
        result = json.loads(output(*words, "-p", "q", "--json", *flags, env=env))
        assert result["answer"] == expected.text
        assert result["prompt_tokens"] == expected.usage.prompt_tokens

    (tmp_path / "notes").write_bytes("Işık ağacın".encode("cp1254"))
    with Window(*words, "--encoding", "cp1254", env=env, columns=200) as window:
        for keys, shown in [
            ("/system", "Be a pirate (the model's own)\nthe model puts 2 messages"),
            ("/system No", "system prompt: No\n"),
            ("/system off", "Be a pirate"),
            ("/set", 'max_tokens 12\nstop ["zzz"]\nseed 3\ntemperature 1.5\n'),
            ("/set stop []", "stop []"),
            ("/set seed -1", "seed -1"),
            (f"/read {tmp_path}/notes", "11 characters"),
            (f"/save {tmp_path}/chat", "saved"),
        ]:
            assert shown in window.enter(keys), keys
    assert json.dumps("Işık ağacın").encode() in (tmp_path / "chat").read_bytes()
