"""Published weights, against `transformers`."""

import json

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import atomic
from support import commands, corpus, texts
from support.checkpoints import kl, logits_of

pytestmark = pytest.mark.published

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize("size", ["135M", pytest.param("360M", marks=pytest.mark.slow)])
def test_logits(smollm2, size):
    smol = smollm2(size)
    samples = [smol.tokenizer.encode(corpus.text(name)[:4000])[:300] for name in corpus.NAMES]
    expected = [logits_of(smol.pytorch, ids) for ids in samples]
    for kind in ("f32", "f16", "bf16"):
        model = atomic.load(smol.file(kind))
        for name, ids, logits in zip(corpus.NAMES, samples, expected, strict=True):
            divergence = kl(logits, model.session().feed(ids, all_logits=True))
            print(f"{size} {kind} {name}: KL {divergence:.1e}")
            assert divergence <= 1e-4


def test_token_ids(smollm2):
    smol = smollm2("135M")
    ours = atomic.load(smol.file("q8_0")).tokenizer
    theirs = Tokenizer.from_file(hf_hub_download(smol.name, "tokenizer.json"))
    awkward = ["a<|im_end|> b", "\x04a\x06b", " " * 999 + "a", "ab" * 20_000, "=" * 1001]
    for text in [*texts.SAMPLES, *texts.shuffled(2000), *map(corpus.text, corpus.NAMES), *awkward]:
        ids = ours.encode(text, special=True)
        assert ids == theirs.encode(text).ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=False)


def test_chat_equals_transformers(smollm2):
    smol = smollm2("135M")
    inputs = smol.tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    prompt = inputs["input_ids"][0].tolist()
    reply = smol.pytorch.generate(**inputs, do_sample=False, max_new_tokens=24)[0, len(prompt) :]
    model = atomic.load(smol.file("f16"))
    assert model.chat_format.prompt(QUESTION)[0] == prompt
    expected = smol.tokenizer.decode(reply, skip_special_tokens=True)
    assert model.chat(QUESTION, temperature=0, max_tokens=24).text == expected


def test_exact_on_real_weights(smollm2):
    path = smollm2("135M").file("q4_0")
    model = atomic.load(path, threads=1)
    ids = model.tokenizer.encode(corpus.text("prose"))[:530]
    expected = model.session().feed(ids)
    for threads, pack in ((3, False), (16, True)):
        session = atomic.load(path, threads=threads, pack=pack).session()
        for part in (ids[:1], ids[1:300], ids[300:528], ids[528:529]):
            session.feed(part)
        assert (session.feed(ids[529:]) == expected).all()


def test_the_main_job(tmp_path):
    path = tmp_path / "smol.gguf"
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    report = commands.output(
        source, "-o", path, "--type", "q8_0", "--verify", program="atomic-convert"
    )
    assert 0 < float(report.split("KL divergence ")[1].split(",")[0]) < 0.01
    question = QUESTION[0]["content"]
    assert "Paris" in commands.output(path, "-p", question, "--temp", 0, program="atomic-run")
    results = json.loads(commands.output("bench", path, "-r", 1, "--json"))
    assert [(r["test"], r["tokens"]) for r in results] == [("pp", 512), ("tg", 128)]
    path.unlink()


def test_an_unknown_hub_name(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruc"
    assert name in commands.refusal("convert", name, "-o", tmp_path / "out.gguf")
    assert not list(tmp_path.iterdir())
