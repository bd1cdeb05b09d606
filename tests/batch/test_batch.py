import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import atomic
from atomic.cli import program
from atomic.errors import StorageError
from atomic.generation.sampling import Sampler
from support import batches, commands, tiny
from support.batches import FLAGS, mixed, read, request, write

FIXTURES = Path(__file__).parents[1] / "fixtures"

pytestmark = pytest.mark.filterwarnings("ignore::atomic.errors.Notice")


@pytest.fixture
def batch(tiny_file, tmp_path, monkeypatch, capsys):
    """Runs the command in this process, on in.jsonl, and gives what it says."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(program, "_set_up_process", lambda: None)

    def run(*flags, model=None, out="out.jsonl", status=0):
        words = ["batch", model or tiny_file(), "in.jsonl", "-o", out, *FLAGS, *flags]
        ended = program.execute(list(map(str, words)))
        shown = capsys.readouterr()
        assert (ended, shown.out) == (status, ""), shown.err
        assert not status or len(shown.err.splitlines()) == 1
        return shown.err

    return run


IN, OUT, RECORD = map(Path, ("in.jsonl", "out.jsonl", "out.jsonl.job"))


def test_plain_rows_get_the_librarys_replies(batch, talking_file):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    own = {"seed": 1, "max_tokens": 5}
    biased = {"prompt": "x", "logit_bias": {"65": 100}, "max_tokens": 3}
    write(IN, ["Hello", {"id": "b", "Prompt": "Hello", **own}, {"messages": chat}, biased])
    batch(model=talking_file)
    model, flags = atomic.load(talking_file, threads=1), {"seed": 7, "max_tokens": 12}
    hello = [{"role": "user", "content": "Hello"}]
    replies = model.chat(hello, **flags), model.chat(hello, **own), model.chat(chat, **flags)
    assert [row["text"] for row in read(OUT)] == [*(reply.text for reply in replies), "AAA"]
    assert [row["id"] for row in read(OUT)] == [1, "b", 3, 4]
    assert read(OUT)[3]["finish_reason"] == "length"
    assert read(OUT)[3]["usage"]["completion_tokens"] == 3

    batch("--raw", model=talking_file, out="raw.jsonl")
    assert read(Path("raw.jsonl"))[0]["text"] == "".join(model.generate("Hello", **flags))


def test_batching_changes_no_byte(batch, talking_file):
    write(IN, mixed(25))
    assert "25 answered, 0 failed" in batch(model=talking_file)
    batch("-np", 1, "--cache-ram", 0, model=talking_file, out="alone.jsonl")
    assert OUT.read_bytes() == Path("alone.jsonl").read_bytes()


def test_openais_format_and_the_flags_as_its_defaults(batch):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    hello = [{"role": "user", "content": "Hello"}]
    rows = [
        request("Hello"),
        request("short", messages=hello, max_tokens=2, logit_bias={"65": 100}),
        request("text", "/v1/completions", prompt="Once", n=2, stream=True),
        request("bad", messages=3),
    ]
    write(IN, [*rows, "Hello"])
    batch()
    *answers, plain = read(OUT)
    assert [(a["custom_id"], a["response"]["status_code"], a["error"]) for a in answers] == [
        ("Hello", 200, None),
        ("short", 200, None),
        ("text", 200, None),
        ("bad", 400, None),
    ]
    first, short, text, bad = (answer["response"]["body"] for answer in answers)
    assert ChatCompletion.model_validate(first).choices[0].message.content == plain["text"]
    assert ChatCompletion.model_validate(short).choices[0].message.content == "AA"
    assert len(Completion.model_validate(text).choices) == 2
    assert bad["error"]["param"] == "messages"


def test_a_refused_row_harms_no_other(batch):
    write(IN, ["a", "long " * 100, request("long " * 100), "\ud800", " ", "a"])
    said = batch("-c", 64)
    first, long, asked, broken, empty, last = read(OUT)
    assert first | {"id": 6} == last
    assert long["error"]["code"] == "context_length_exceeded"
    assert asked["response"]["body"]["error"]["code"] == "context_length_exceeded"
    assert "error" in broken and "empty" in empty["error"]["message"]
    assert "2 answered, 4 failed; the first is row 2: " in said
    assert batch("-c", 64).endswith(said)


def test_a_failure_in_one_choice_ends_its_row_alone(batch, monkeypatch):
    make = Sampler.__init__

    def failing(self, params, *others):
        if params.seed == 101:
            raise StorageError("no memory")
        make(self, params, *others)

    monkeypatch.setattr(Sampler, "__init__", failing)
    write(IN, [request("a", "/v1/completions", prompt="a", n=3, seed=100), "b"])
    batch()
    assert read(OUT)[0]["response"]["status_code"] == 503
    assert "text" in read(OUT)[1]


@pytest.mark.parametrize("method", ["__init__", "response"])
def test_a_bug_in_one_row_does_not_block_the_job(batch, monkeypatch, caplog, method):
    def failing(*_):
        raise KeyError("a secret".upper())

    monkeypatch.setattr(f"atomic.serve.protocols.openai.completions.Completion.{method}", failing)
    write(IN, [request("a"), "b"])
    said = batch()
    assert read(OUT)[0]["response"]["status_code"] == 500 and "text" in read(OUT)[1]
    assert "SECRET" not in said + caplog.text + OUT.read_text()


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"prompt": "a"', "not valid JSON"),
        ("12", "not a string or an object"),
        ("1" * 5000, "too many digits"),
        ('{"text": "a"}', "either 'prompt' or 'messages'"),
        ('{"prompt": "a", "messages": []}', "either 'prompt' or 'messages'"),
        (f'{{"messages": [{{"content": {"[" * 500 + "]" * 500}}}]}}', "nested over 64"),
        ('{"prompt": 1}', "'prompt' is not text"),
        ('{"messages": "a"}', "'messages' must be"),
        ('{"prompt": "a", "id": NaN}', "'id' must be"),
        ('{"prompt": "a", "top_p": 2}', "top_p must be"),
        ('{"prompt": "a", "mirostat": 2}', "`mirostat`"),
        (json.dumps(request("first")), "line 1 has the same 'custom_id'"),
        (json.dumps(request("a") | {"custom_id": 1}), "'custom_id'"),
        (json.dumps(request("a") | {"method": "GET"}), "'method'"),
        (json.dumps(request("a") | {"body": []}), "'body'"),
        (json.dumps(request("a", "/v1/embeddings")), "'url'"),
    ],
    ids=lambda value: value[:24],
)
def test_a_malformed_line_is_named_before_any_work(batch, line, problem):
    IN.write_text(f"{json.dumps(request('first'))}\n\n{line}\n")
    said = batch(model="./missing.gguf", status=2)
    assert "in.jsonl, line 3: " in said and problem in said
    assert list(Path().iterdir()) == [IN]


def test_the_input_may_be_saved_again_in_another_form(batch):
    rows = ["Günaydın", {"id": "\u2028\x9b\ud800", "prompt": "b", "url": "u", "seed": None}]
    write(IN, rows)
    with pytest.warns(Warning, match="ignored: 'url'"):
        batch()
    assert read(OUT)[1]["id"] == rows[1]["id"]
    IN.write_text(json.dumps(rows, indent=2), "utf-16", newline="\r\n")
    assert "2 of 2 rows were done before" in batch()


def test_it_resumes_from_wherever_the_output_was_cut(batch):
    write(IN, mixed(5))
    batch()
    whole = OUT.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == 10]
    for cut in [0, 1, ends[0] - 1, ends[0], ends[0] + 9, ends[2] + 60, ends[4] - 1, ends[4]]:
        OUT.write_bytes(whole[:cut] + b"\0" * 50 * (cut == ends[0] + 9))
        batch()
        assert OUT.read_bytes() == whole, cut


def test_kills_lose_and_double_nothing_and_a_second_run_is_refused(batch, tiny_file):
    write(IN, mixed(400))
    batch(out="whole.jsonl")
    words = ["batch", tiny_file(), IN, "-o", OUT, *FLAGS]
    for rows in (1, 100):
        process = batches.started(words, OUT, rows)
        try:
            process.send_signal(signal.SIGSTOP)
            assert "another program is using" in batch(status=2)
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL
    assert "400 of 400" not in batch("-np", 5)
    assert OUT.read_bytes() == Path("whole.jsonl").read_bytes()


def test_another_job_is_never_mixed_in(batch, tiny_file):
    write(IN, ["a", "b"])
    batch()
    OUT.write_bytes(begun := OUT.read_bytes()[:-9])
    record = RECORD.read_bytes()
    Path("t.jinja").write_text(tiny.CHATML + "!")
    changes = {
        "seed": ("-s", 8),
        "top_k": ("--top-k", 3),
        "raw": ("--raw",),
        "context": ("-c", 100),
        "kv": ("--kv", "q8_0"),
        "template": ("--chat-template-file", "t.jinja"),
    }
    for name, flags in changes.items():
        assert f"begun with another {name};" in batch(*flags, status=2)
    assert "another model;" in batch(model=tiny_file(kind="f16"), status=2)
    write(IN, ["a", "c"])
    assert "another input;" in batch(status=2)
    assert (OUT.read_bytes(), RECORD.read_bytes()) == (begun, record)
    OUT.unlink()
    assert "2 answered" in batch()


def install_pirate(model, system):
    """In an Ollama store in the current folder."""
    manifest, layers = Path("manifests/registry.ollama.ai/library/pirate/latest"), []
    for folder in (manifest.parent, Path("blobs")):
        folder.mkdir(parents=True, exist_ok=True)
    for kind, data in {"model": model.read_bytes(), "system": system.encode()}.items():
        digest = hashlib.sha256(data).hexdigest()
        Path(f"blobs/sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        layers.append({"mediaType": media_type, "digest": f"sha256:{digest}"})
    manifest.write_text(json.dumps({"layers": layers}))


def test_an_ollama_models_presets_apply_and_belong_to_the_job(batch, tiny_file, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(Path.cwd()))
    spelt = [{"role": "system", "content": "Be a pirate"}, {"role": "user", "content": "a"}]
    write(IN, ["a", {"id": 1, "messages": spelt}, request("named")])
    install_pirate(tiny_file(), "Be a pirate")
    batch(model="pirate")
    assert read(OUT)[0] == read(OUT)[1]
    assert read(OUT)[2]["response"]["body"]["model"] == "pirate"
    install_pirate(tiny_file(), "Be a poet")
    assert "another Modelfile;" in batch(model="pirate", status=2)


def test_other_files_are_never_destroyed(batch):
    write(IN, ["a", "b"])
    os.link(IN, "same.jsonl")
    assert "the input itself" in batch(out="same.jsonl", status=2)
    assert "not an ordinary file" in batch(out=".", status=2)
    assert "cannot write" in batch(out="no/folder", status=2)

    OUT.write_text("mine")
    assert "has no out.jsonl.job" in batch(status=2)
    assert OUT.read_text() == "mine"
    OUT.rename(RECORD)
    assert "in the way" in batch(status=2)
    assert RECORD.read_text() == "mine"

    RECORD.unlink()
    batch()
    first, second = OUT.read_bytes().splitlines(keepends=True)
    for edited in (b"mine", second, first * 2, first + second * 2, first[:20] + b"\n" + second):
        OUT.write_bytes(edited)
        assert "has been changed at line" in batch(status=2)
        assert OUT.read_bytes() == edited


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_job_resumes_and_a_later_version_is_refused(batch, version):
    shutil.copytree(FIXTURES / f"batch-v{version}", ".", dirs_exist_ok=True)
    model, first = FIXTURES / "atomic-v1.gguf", read(OUT)
    assert "2 of 3 rows were done before" in batch(model=model)
    assert read(OUT)[:2] == first and len(read(OUT)) == 3
    assert ("logprobs" in read(OUT)[2]) == (version == 2)
    RECORD.write_text(RECORD.read_text().replace(f'"version": {version}', '"version": 3'))
    assert "upgrade Atomic" in batch(model=model, status=2)


def test_a_job_of_version_1_finishes_without_newer_keys_and_presets(batch, monkeypatch):
    shutil.copytree(FIXTURES / "batch-v1", ".", dirs_exist_ok=True)
    begun, model = OUT.read_bytes(), FIXTURES / "atomic-v1.gguf"
    batch(model=model)
    whole = OUT.read_bytes()
    OUT.write_bytes(begun)
    IN.write_text(IN.read_text().replace('"top_k": 5', '"top_k": 5, "logprobs": 1, "grammar": "x"'))
    monkeypatch.setenv("OLLAMA_MODELS", str(Path.cwd()))
    install_pirate(model, "Be a pirate")
    with pytest.warns(Warning, match="ignored: 'grammar', 'logprobs'"):
        assert "without the model's Ollama presets" in batch(model="pirate")
    assert OUT.read_bytes() == whole


def test_only_ray_needs_an_extra(tiny_file, tmp_path):
    schema = {"prompt": "a", "json_schema": {"const": 1}, "think": False}
    source = write(tmp_path / IN, [request("a"), schema])
    absent = ("pydantic", "starlette", "uvicorn", "prometheus_client", "ray")
    code = f"import runpy, sys; sys.modules |= dict.fromkeys({absent}); "
    code += "runpy.run_module('atomic.cli', run_name='__main__')"
    words = [sys.executable, "-c", code, "batch", tiny_file(), source, "-o", tmp_path / OUT, *FLAGS]
    for more, said in (([], "2 answered"), (["--ray"], "atomic-slm[ray]")):
        done = subprocess.run([*map(str, words), *more], capture_output=True, text=True)
        assert said in done.stderr
    assert json.loads(read(tmp_path / OUT)[1]["text"]) == 1


def test_no_ray_is_ever_started(batch, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    write(IN, ["a"])
    assert "ray start --head" in batch("--ray", "local", status=2)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert "ray start --head" in batch("--ray", status=2)


def test_a_plain_row_takes_the_keywords_of_chat(batch, tiny_file):
    switch = {"type": "object", "properties": {"on": {"const": True}}, "required": ["on"]}
    tools = [{"type": "function", "function": {"name": "switch", "parameters": switch}}]
    calling = {"tools": tools, "tool_choice": tools[0], "think": False, "max_tokens": 300}
    biased = {"logit_bias": {"65": 100}, "n_predict": 2, "logprobs": 1, "mirostat": 0}
    write(IN, [{"prompt": "a", "reasoning": "a column", **each} for each in (calling, biased)])
    batch()
    called, scored = read(OUT)
    (call,) = called["tool_calls"]
    assert (call["id"], json.loads(call["function"]["arguments"])) == ("call_1_0_0", {"on": True})
    assert [entry["token"] for entry in scored["logprobs"]] == ["A", "A"]


def test_a_request_with_a_field_that_is_not_offered_or_a_bad_prompt_harms_no_other(batch):
    text = "/v1/completions"
    rows = [request("a", text, prompt="a", mirostat=2), request("b", text, prompt=["a", ""])]
    write(IN, [*rows, request("c", text, prompt="a", json_schema={"const": 1})])
    batch("-np", 1)
    lacking, empty, shaped = (row["response"]["body"] for row in read(OUT))
    assert lacking["error"]["param"] == "mirostat" and "empty" in empty["error"]["message"]
    assert json.loads(shaped["choices"][0]["text"]) == 1


def test_another_encoding_must_be_named(batch):
    IN.write_text('{"id": "Işık", "prompt": "a"}', "cp1254")
    assert "--encoding" in batch(status=2)
    batch("--encoding", "cp1254")
    assert read(OUT)[0]["id"] == "Işık"


def test_minus_one_resumes_a_job_that_was_recorded_with_no_seed(batch):
    write(IN, ["a"])
    batch("-s", -1)
    assert "seed" not in json.loads(RECORD.read_text())["job"]


@pytest.mark.parametrize("address", ["", "model.gguf", "127.0.0.1:99999", "ray://127.0.0.1:1"])
def test_what_is_no_address_is_refused(batch, address):
    write(IN, ["a"])
    assert "is no address" in batch("--ray", address, status=2)


def test_a_terminal_shows_progress(tiny_file, tmp_path):
    words = [tiny_file(), write(tmp_path / IN, ["a", "b"]), "-o", tmp_path / OUT, *FLAGS]
    with commands.Terminal("batch", *words) as terminal:
        shown = terminal.read()
    assert "1 of 2 rows" in shown and "2 answered" in shown
