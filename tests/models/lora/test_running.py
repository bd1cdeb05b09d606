"""Adapters at run time: equal to their merge, exact, and part of a model's identity."""

import numpy as np
import pytest

import atomic
from atomic.convert.conversion import convert, family_for
from atomic.convert.random_weights import RandomCheckpoint
from support import adapters, families, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")

IDS = tiny.ids(29)


def logits(path, ids=IDS, **options):
    return atomic.load(path, **{"threads": 1} | options).session().feed(ids, all_logits=True)


def assert_close(found, expected, apart_from, share=0.01):
    """Within a share of what the adapter changes."""
    assert np.abs(found - expected).max() < share * np.abs(apart_from - expected).max()


@pytest.mark.parametrize("family", families.CONFIGS)
def test_peft_names_lead_where_the_weight_map_puts_them(family, tmp_path):
    """The merge goes by the checkpoint's names, and so knows nothing of the table of modules."""

    class Recording(RandomCheckpoint):
        def stand_in(self, name, shape):
            self.held[name] = super().stand_in(name, shape)
            return self.held[name]

    def checkpoint():
        made = Recording(family, dict(families.CONFIGS[family]))
        made.held = {}
        weights = family_for(made).map_weights(made)
        made.tensors = dict(made.held)
        return made, weights

    made, weights = checkpoint()
    convert(made, tmp_path / "base.gguf", "f32")
    multiplied = atomic.load(tmp_path / "base.gguf").engine.plan.multiplied_tensors
    sources = {e.source for e in weights.entries if e.name in multiplied - {"token_embd.weight"}}
    sources |= {name.replace(".experts.0.", ".experts.2.") for name in sources}
    shapes = {
        name.removesuffix(".weight"): stored.shape[:: -1 if ".c_" in name else 1]
        for name, stored in made.tensors.items()
        if name in sources and name.endswith(".weight") and len(stored.shape) == 2
    }
    folder = adapters.write_peft(tmp_path / "lora", shapes)
    convert(checkpoint()[0], tmp_path / "merged.gguf", "f32", lora=folder)
    base, merged = logits(tmp_path / "base.gguf"), logits(tmp_path / "merged.gguf")
    if family.startswith("falcon"):
        with pytest.raises(atomic.ModelError, match="merge it"):
            atomic.load(tmp_path / "base.gguf", lora=folder)
        return
    assert_close(logits(tmp_path / "base.gguf", lora=folder), merged, base)


@pytest.mark.parametrize("family", families.slow_but(families.CONFIGS, "gemma4-moe", "gpt-oss"))
def test_a_gguf_adapter_on_every_matrix_equals_its_merge(family, tiny_file, tmp_path):
    path = tiny_file(family, "f32")
    plan = atomic.load(path).engine.plan
    lora = adapters.for_every_matrix(tmp_path / "a.gguf", plan)
    convert(
        RandomCheckpoint(family, families.CONFIGS[family]), tmp_path / "m.gguf", "f32", lora=lora
    )
    merged = logits(tmp_path / "m.gguf")
    error, change = (np.abs(logits(path, lora=each) - merged).max(1) for each in (lora, None))
    assert np.median(error / change) < 0.01  # a router near a tie may choose otherwise for a token


@pytest.mark.parametrize(("rank", "tied"), [(1, True), (16, False), (37, True)])
def test_the_kernels_against_a_merge_in_numpy(isa, rank, tied, tmp_path):
    model, rng, tensors = tiny.llama(), np.random.default_rng(rank), {}
    tied_file = model.write(tmp_path / "tied.gguf", "f32")
    model.tensors["output.weight"] = model.tensors["token_embd.weight"]
    base = tied_file if tied else model.write(tmp_path / "untied.gguf", "f32")
    for name, values in model.tensors.items():
        if values.ndim == 2:
            a, b = adapters.factors(*values.shape, rank, rng)
            model.tensors[name] = values + 0.5 * 3 / rank * (b @ a)
            a, b = (b, a.T.copy()) if name == "token_embd.weight" else (a * 1e7, b / 1e7)  # no F16
            tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
    adapter = adapters.write_gguf(tmp_path / "a.gguf", "llama", tensors, alpha=3.0)
    expected = logits(model.write(tmp_path / "merged.gguf", "f32"))
    assert_close(logits(base, lora=f"{adapter}:0.5"), expected, logits(base), 0.03)


@pytest.mark.parametrize("family", ["llama", "qwen35moe", "phi3"])
def test_the_bits_depend_on_nothing_else(isa, family, tiny_file, tmp_path):
    path = tiny_file(family)
    lora = adapters.for_every_matrix(tmp_path / "a.gguf", atomic.load(path).engine.plan, rank=10)
    expected = logits(path, lora=lora)
    assert not np.allclose(expected, logits(path), atol=0.01)
    assert np.array_equal(logits(path, lora=lora, threads=3, pack=False), expected)
    session = atomic.load(path, lora=lora, threads=2).session()
    pieces = [session.feed(ids, all_logits=True) for ids in (IDS[:1], IDS[1:8], IDS[8:])]
    assert np.array_equal(np.concatenate(pieces), expected)


def test_separate_terms_reach_a_joined_tensor(tmp_path):
    model = tiny.llama()
    apart = model.write(tmp_path / "apart.gguf", "f32")
    for block in ("blk.0", "blk.1"):
        parts = [model.tensors.pop(f"{block}.attn_{x}.weight") for x in "qkv"]
        model.tensors[f"{block}.attn_qkv.weight"] = np.concatenate(parts)
    joined = model.write(tmp_path / "joined.gguf", "f32")
    for letters in ("qv", "k"):
        rows = {f"model.layers.1.self_attn.{x}_proj": 96 if x == "q" else 32 for x in letters}
        lora = adapters.write_peft(tmp_path / letters, {k: (n, 96) for k, n in rows.items()})
        assert_close(logits(joined, lora=lora), logits(apart, lora=lora), logits(apart))


def test_scales_and_several_adapters(tiny_file, tmp_path):
    path = tiny_file("llama", "f32")
    plan, base = atomic.load(path).engine.plan, logits(path)
    one, other = (adapters.for_every_matrix(tmp_path / f"{n}", plan, seed=n) for n in (1, 2))
    expected = logits(path, lora=one)
    assert np.array_equal(logits(path, lora=(one, 0)), base)
    assert np.array_equal(logits(path, lora=[f"{one}:1e0"]), expected)
    assert_close(logits(path, lora=[(one, 0.25), f"{one}:.75"]), expected, base)
    assert_close(logits(path, lora=[other, one, f"{other}:-1"]), expected, base)
    colon = one.rename(tmp_path / "a:0")  # a path goes first
    assert np.array_equal(logits(path, lora=str(colon)), expected)


def test_a_session_knows_its_adapter_and_scale(tiny_file, tmp_path):
    path, saved = tiny_file(), tmp_path / "session"
    plan = atomic.load(path).engine.plan
    one, other = (adapters.for_every_matrix(tmp_path / f"{n}", plan, seed=n) for n in (1, 2))
    (session := atomic.load(path, lora=one).session()).feed(IDS)
    session.save(saved)
    moved = one.rename(tmp_path / "moved")
    assert np.array_equal(atomic.load(path, lora=moved).session(saved).feed([1]), session.feed([1]))
    for lora in (None, other, (moved, 2), (moved, 0.9)):
        with pytest.raises(atomic.InputError, match="another model file or adapter"):
            atomic.load(path, lora=lora).session(saved)


def test_the_template_that_an_adapter_was_trained_on_is_used(tiny_file, tmp_path):
    lora = adapters.write_peft(tmp_path, {"model.layers.0.mlp.up_proj": (160, 96)})
    (lora / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    assert atomic.load(tiny_file(), lora=lora).chat_format.source.endswith("?")
    assert (
        atomic.load(tiny_file(), lora=lora, chat_template="{{ 1 }}").chat_format.source == "{{ 1 }}"
    )
