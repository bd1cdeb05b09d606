"""Whatever is done to a conversation, each reply is a cold run's, and little is read again."""

import random
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import atomic
from atomic.cli.chat.conversation import Conversation
from atomic.errors import Notice
from atomic.generation import Logprob, Progress, Reasoning, Request, Text, reply_of
from atomic.runtime import Feed, Sequence, session_file
from support import tiny
from support.chats import AROUND_A_TURN, REWRITING, words

FIXTURES = Path(__file__).parent.parent / "fixtures"
OPTIONS = {"seed": 0, "max_tokens": 10, "think_budget": 3}


def load(path, template=tiny.CHATML, **options):
    """A model whose replies all come with logprobs."""
    model = atomic.load(path, threads=1, chat_template=template, **options)
    submit = model.submit
    model.submit = lambda request, **how: submit(replace(request, logprobs=2), **how)
    return model


def start(model, session):
    """A conversation as a program starts it. The lock is let go, so that a test can start again."""
    with closing(Conversation(model, dict(OPTIONS))) as chat:
        chat.open(session)
    return chat


class Watcher:
    """Shows a reply, or its first pieces, and keeps the exact probability of each token."""

    def __init__(self, pieces=None):
        self.pieces = pieces

    def __call__(self, job, shown):
        self.scores, self.prefilled = [], 0
        with job:
            for _, event in job:
                if isinstance(event, Logprob):
                    self.scores.append(event)
                elif isinstance(event, Progress):
                    self.prefilled = event.total
                elif isinstance(event, Reasoning | Text):
                    shown.append(event)
                    if len(shown) == self.pieces:
                        break
        assert self.prefilled
        self.shown, self.text = shown, reply_of(shown).text


def stop_reading(job, shown):
    with job:
        job.take()
        raise KeyboardInterrupt


def message(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("template", [tiny.CHATML, REWRITING], ids=["plain", "rewriting"])
@pytest.mark.parametrize("seed", range(2))
def test_every_reply_is_a_cold_runs(talking_file, template, seed, tmp_path):
    rng, cold = random.Random(seed), load(talking_file, template, cache_bytes=0, speculate=False)
    chat = start(load(talking_file, template), tmp_path / "chat")
    expected, name, follows = {"main": []}, "main", False  # the messages, apart from the chat's
    actions = ["turn"] * 4 + ["retry", "edit", "undo", "branch", "cut", "abandon", "restart"] * 2
    for step, action in enumerate(["turn", *rng.sample(actions * 2, 36)]):
        said, question = expected[name], words(rng)
        watcher = Watcher(2 if action == "cut" else None)
        if action == "restart":
            chat = start(load(talking_file, template), tmp_path / "chat")
        chat.options["seed"] = step
        if action == "branch":
            chat.switch(name := rng.choice(["main", "a", "b"]))
            expected.setdefault(name, said)
            follows = False
            continue
        if action == "abandon":
            with pytest.raises(KeyboardInterrupt):
                chat.ask(question, stop_reading)
            continue
        if action == "undo" and said:
            chat.undo()
            expected[name], follows = said[:-2], False
            continue
        if action in ("retry", "edit") and said:
            question = said[-2]["content"] if action == "retry" else question
            chat.ask_instead(question, watcher)
            said = said[:-2]
        else:
            chat.ask(question, watcher)
            if follows:
                allowed = len((question + said[-1]["content"]).encode()) + AROUND_A_TURN
                assert watcher.prefilled <= allowed, (step, action)
        said, afresh = [*said, message("user", question)], Watcher()
        afresh(cold.submit(Request(messages=said, options=chat.options), streamed=True), [])
        assert bool(watcher.scores) == bool(afresh.scores)
        assert watcher.scores == afresh.scores[: len(watcher.scores)]
        assert watcher.shown == afresh.shown[: watcher.pieces], (step, action)
        expected[name], follows = [*said, message("assistant", watcher.text)], True


def test_a_document_is_read_once(talking_file, tmp_path):
    document, watcher = words(random.Random(0), 150), Watcher()
    start(load(talking_file), tmp_path / "chat").read(document, list)
    for ask in (Conversation.ask, Conversation.ask_instead):
        chat = start(load(talking_file), tmp_path / "chat")
        ask(chat, ask.__name__, watcher)
        assert watcher.prefilled < AROUND_A_TURN
        assert chat.branch.messages("")[0]["content"] == f"{document}\n\n{ask.__name__}"


def test_a_restart_on_a_later_day_reads_nothing_again(talking_file, tmp_path, monkeypatch):
    dated, path = "{{ strftime_now('%j') }}" + tiny.CHATML, tmp_path / "s"
    document, shown = words(random.Random(0), 200), Watcher()
    start(load(talking_file, dated), path).ask("why " * 20, shown, document)
    tomorrow = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    monkeypatch.setattr("atomic.runtime.sequence._SNAPSHOT_BYTES", 1)  # as if the state were large
    start(load(talking_file, dated), path).ask_instead("how", shown)
    assert shown.prefilled < AROUND_A_TURN


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_a_signal_during_a_save_loses_no_turn(tiny_file, tmp_path, monkeypatch, stop):
    chat, interrupts = start(load(tiny_file()), tmp_path / "s"), [stop]

    def fsync(_):
        if interrupts:
            raise interrupts.pop()

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(stop):
        chat.ask("one", Watcher())
    assert start(chat.model, tmp_path / "s").last_turn.question == "one"


def test_another_model_reads_the_messages_again(talking_file, tiny_file, tmp_path):
    first = start(load(talking_file), tmp_path / "chat")
    first.ask("one", Watcher())
    with pytest.warns(Notice, match="read again"):
        assert start(load(tiny_file()), tmp_path / "chat").branch == first.branch


def test_what_is_cleared_leaves_the_file(tiny_file, tmp_path):
    chat = start(model := load(tiny_file()), path := tmp_path / "chat")
    chat.ask("secret", Watcher())
    chat.clear()
    saved, sequence = session_file.restore_chat(model.engine, path)
    assert "secret" not in str(saved) + model.tokenizer.decode(sequence.tokens)


def test_no_other_file_is_written_over(tiny_file, tmp_path):
    chat = start(load(tiny_file()), session := tmp_path / "session")
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(atomic.InputError, match="another name"):
        chat.save(notes)
    with pytest.raises(atomic.InputError, match="not a saved session"):
        start(chat.model, notes)
    chat.save(tmp_path / "other")
    chat.ask("one", Watcher())
    before = session.read_bytes()
    chat.load(tmp_path / "other")
    chat.ask("two", Watcher())
    chat.close()
    assert (notes.read_text(), session.read_bytes()) == ("mine", before)


def test_save_and_load_respect_another_programs_session(tiny_file, tmp_path):
    model, first, second = load(tiny_file()), tmp_path / "first", tmp_path / "second"
    ours, theirs, loose = (Conversation(model, OPTIONS) for _ in range(3))
    with closing(ours), closing(theirs):
        ours.open(first)
        theirs.open(second)
        loose.load(second)  # only a copy, so it needs no lock
        theirs.ask("theirs", Watcher())
        for refused in (ours.save, ours.load, loose.save):
            with pytest.raises(atomic.InputError, match="another program is using"):
                refused(second)
        theirs.close()
        with pytest.raises(atomic.InputError, match="has saved to"):
            loose.save(second)
        ours.load(second)
        assert ours.last_turn.question == "theirs"
        loose.save(first)  # the lock has moved
        with pytest.raises(atomic.InputError, match="another program is using"):
            loose.save(second)
    assert sorted(tmp_path.iterdir()) == [first, second]


@pytest.mark.parametrize(
    "change",
    [{"system": None}, {"system": "\ud800"}, {"turns": {}}, {"turns": [[]]}, {"turns": [{}]}, None],
)
def test_messages_of_another_shape_are_refused(tiny_file, tmp_path, change):
    engine, path = (model := load(tiny_file())).engine, tmp_path / "chat"
    branches = change and {"main": {"system": "", "document": "", "turns": []} | change}
    session_file.save(
        engine, Sequence(engine.plan), path, {"current": "main", "branches": branches}
    )
    with pytest.raises(atomic.InputError, match="damaged"):
        start(model, path)


@pytest.mark.filterwarnings("ignore::atomic.errors.Notice")
def test_session_version_2(monkeypatch):
    model = atomic.load(FIXTURES / "atomic-v1.gguf", threads=1)
    chat = Conversation(model, OPTIONS)
    chat.load(FIXTURES / "session-v2.bin")
    assert (chat.current, list(chat.branches)) == ("other", ["main", "other"])
    assert chat.branches["main"] == ("Be brief.", (("", "çay?", "Tea."),), "")
    assert chat.branch.document == "60km/h for 3 hours. " * 3
    with session_file._opened(FIXTURES / "session-v2.bin") as saved:
        monkeypatch.setattr(session_file, "_arithmetic", lambda _: saved.arithmetic)
    sequence = session_file.restore_chat(model.engine, FIXTURES / "session-v2.bin")[1]
    assert model.tokenizer.decode(sequence.tokens).startswith("Question: 60km/h for 3 hours. 60")
    ((at, snapshot),) = sequence.pinned().items()
    for count, state in [(at, snapshot), (len(sequence.tokens), sequence.state)]:
        model.engine.run([Feed(cold := Sequence(model.engine.plan), sequence.tokens[:count], 0)])
        np.testing.assert_allclose(state, cold.state, atol=1e-4)  # of another instruction set
