"""Sliding layers keep only their window, and nothing that goes back in a text shows it."""

import random
from array import array

import pytest

import atomic
from atomic.generation import Logprob, Request, reply_of
from atomic.runtime import Feed, Sequence, session_file
from support import families, tiny
from support.chats import AROUND_A_TURN, REWRITING, load, user, words

IDS = tiny.ids(1500)


def feed(engine, sequence, ids, wanted=0):
    return engine.run([Feed(sequence, array("i", ids), wanted)])


@pytest.fixture(scope="module")
def talking(tmp_path_factory):
    path = tmp_path_factory.mktemp("sliding") / "m.gguf"
    return families.write_talking(path, "gemma3", max_position_embeddings=8192)


def test_memory_grows_by_the_global_layers_alone(tiny_file):
    engine = atomic.load(tiny_file("gemma3"), threads=1).engine
    sequence, layer = Sequence(engine.plan), 2 * 2 * 32 * 2  # bytes for a token
    for length in range(64, 1472, 64):
        feed(engine, sequence, IDS[length - 64 : length])
        assert length * layer < sequence.size <= (length + 256 + 2 * 64) * layer
        assert sequence.reach(max(0, length - 256)) == max(0, length - 256)
    assert sequence.reach(700) == 0


@pytest.mark.filterwarnings("ignore:the model starts to forget")
@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma4", {}), ("lfm3", {}), ("gpt-oss", {"kv": "q8_0", "window": 100})],
)
def test_any_way_to_a_text_gives_the_same_bits(family, options, tiny_file, tmp_path):
    model, rng = atomic.load(tiny_file(family), threads=1, **options), random.Random(0)
    engine, expected = model.engine, model.session().feed(IDS, all_logits=True)
    sequences, path = [Sequence(engine.plan)], tmp_path / "saved"
    for _ in range(120):
        sequence = sequences.pop(rng.randrange(len(sequences)))
        length = len(sequence.tokens)
        back = max(0, length - rng.choice([0, 1, 70, 256, 400]))
        match rng.choice(["pin", "rewind", "branch", "draft", "save", "feed"]):
            case "pin":
                sequence.pin()
            case "rewind":
                sequence = sequence.rewound(rng.choice([back, *sequence.pinned()]))
            case "branch":  # which goes astray first, and must not harm the other
                feed(engine, sequence.branch(back), [5] * 70)
                sequences.append(sequence.frozen().branch(back))
            case "draft":
                sequence.checkpoint()
                for _ in range(rng.choice([1, 5])):
                    feed(engine, sequence, [5] * 80)
                sequence.rollback(length)
            case "save":
                pins = list(sequence.pinned())
                session_file.save(engine, sequence, path, chat={})
                _, sequence = session_file.restore_chat(engine, path)
                assert options or [sequence.reach(at) for at in pins] == pins
        if (start := len(sequence.tokens)) == len(IDS):
            sequence, start = Sequence(engine.plan), 0
        end = min(len(IDS), start + rng.choice([1, 3, 64, 330]))
        assert feed(engine, sequence, IDS[start:end], 1).tobytes() == expected[end - 1].tobytes()
        sequences = [*sequences[-2:], sequence]


def test_a_session_rewinds_to_what_it_has_let_go_and_then_keeps_that(tiny_file, monkeypatch):
    model = atomic.load(tiny_file("gemma3"), threads=1)
    (session := model.session()).feed(IDS)
    session.rewind(300)
    expected = model.session().feed(IDS)
    assert (session.feed(IDS[300:]) == expected).all()
    with monkeypatch.context() as patch:
        patch.setattr(model.engine, "_runner", object())  # which computes nothing
        session.rewind(300)
    assert (session.feed(IDS[300:]) == expected).all()


def test_the_next_turn_and_another_chat_with_the_system_prompt_hit_the_cache(talking):
    """Each reply leaves the window far behind, and the template then writes it otherwise."""
    model, cold = load(talking, REWRITING), load(talking, REWRITING, cache_bytes=0)

    def ask(model, messages, tokens):
        options = {"seed": 0, "max_tokens": tokens, "logit_bias": {257: -1000}}
        request = Request(messages=list(messages), options=options, logprobs=1)
        events = [event for _, event in model.submit(request)]
        return reply_of(events).usage, [each for each in events if isinstance(each, Logprob)]

    rng = random.Random(0)
    messages = [system := {"role": "system", "content": words(rng, 100)}]
    for turn in range(5):
        messages.append(user(question := words(rng, 90)))
        usage, _ = ask(model, messages, 450)
        assert usage.completion_tokens == 450
        assert not turn or usage.prefilled_tokens <= len(question) + AROUND_A_TURN
        messages.append({"role": "assistant", "content": "a"})
    for chat in ([*messages, user("b")], [system, user("b")]):
        usage, drawn = ask(model, chat, 5)
        assert usage.prefilled_tokens <= AROUND_A_TURN
        assert drawn and drawn == ask(cold, chat, 5)[1]
