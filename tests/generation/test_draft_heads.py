"""Published draft heads: their logits against transformers, and replies that they cannot change."""

import math
import random
from array import array
from itertools import islice

import numpy as np
import pytest

import atomic
from atomic.convert.conversion import convert
from atomic.convert.quantize.job import quantize
from atomic.convert.quantize.request import Request
from atomic.convert.random_weights import RandomCheckpoint
from atomic.errors import Notice
from atomic.generation import SamplingParams
from atomic.generation.sampling import Noise, Sampler
from atomic.runtime import Feed, Sequence
from atomic.store.gguf import GGUF
from atomic.store.names import Located
from support import families, tiny
from support.blueprints import blueprint_of

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")

IDS, STEPS = tiny.ids(70), 4
HEAD = {"mtp_num_hidden_layers": 1}


def assistant_config(family="gemma4", outer=64):
    own = {"hidden_size": 32, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    own |= {"num_kv_shared_layers": 0, "use_double_wide_mlp": False, "enable_moe_block": False}
    text = families.CONFIGS[family] | own
    return {"model_type": "gemma4_assistant", "backbone_hidden_size": outer, "text_config": text}


def write_assistant(path, **changes):
    convert(RandomCheckpoint("assistant", assistant_config(**changes)), path, "q8_0")
    return path


def scores_of(model, spans=((0, 69),), ids=IDS):
    """The head's logits after each span of `ids`, which the model is fed and the head is shown."""
    drafter, found = model.drafting(""), []
    for start, end in spans:
        sequence = Sequence(model.engine.plan)
        hidden = np.empty((end - start, model.engine.plan.hidden_width), np.float32)
        model.engine.run([Feed(sequence, array("i", ids[:end]), 0, hidden)])
        drafter.observe(sequence, end, hidden)
        scores = drafter.scores(array("i", ids[: end + 1]))
        found.append([x.copy() for x, _ in islice(scores, STEPS)])
    return np.array(found)


def nextn_reference(folder, family):
    """Adds a head to a checkpoint. transformers has its layer, but not the head."""
    import torch
    from safetensors.torch import load_file, save_file

    from support import checkpoints, references

    model = references.save(folder, families.CONFIGS[family]).eval()
    body, layer = model.model, type(model.model.layers[1])(model.config, 1)
    names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    head = torch.nn.ModuleDict({name: type(body.norm)(64) for name in names})
    head.update({"fc": torch.nn.Linear(128, 64, False), "layers": torch.nn.ModuleList([layer])})
    for name, values in checkpoints.randomize(head, 1).state_dict().items():
        values -= float("norm" in name)
        if values.ndim == 3:
            values.normal_(0, values.shape[2] ** -0.5)
    tensors = {f"mtp.{name}": values for name, values in head.state_dict().items()}
    save_file(load_file(path := folder / "model.safetensors") | tensors, folder / "both")
    (folder / "both").replace(path)

    @torch.inference_mode()
    def scores(start, end):
        states = body(torch.tensor([IDS[:end]])).last_hidden_state[:, start:]
        tokens = IDS[start + 1 : end + 1]
        for _ in range(STEPS):
            embedded = head.pre_fc_norm_embedding(body.embed_tokens(torch.tensor([tokens])))
            x = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(states)], -1))
            positions = (start + 1 + torch.arange(len(tokens))).expand(3, 1, -1)
            mask = torch.full((len(tokens),) * 2, -torch.inf).triu(1)[None, None]
            state = head.norm(layer(x, body.rotary_emb(x, positions), attention_mask=mask))[:, -1:]
            yield (logits := model.lm_head(state)[0, 0].numpy())
            tokens, states = [*tokens, int(logits.argmax())], torch.cat([states, state], 1)

    return scores


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_qwens_head_computes_what_transformers_layers_do(family, tmp_path):
    reference = nextn_reference(tmp_path, family)
    convert(str(tmp_path), tmp_path / "m.gguf", "f32")
    # A cached start, one more token, rows that are shown again, and a gap.
    spans, starts = [(9, 40), (40, 41), (39, 45), (60, 69)], [9, 9, 9, 60]
    expected = [list(reference(start, end)) for start, (_, end) in zip(starts, spans, strict=True)]
    found = scores_of(atomic.load(tmp_path / "m.gguf", threads=1), spans)
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.parametrize("family", ["gemma4", "gemma4-moe"])
def test_gemmas_head_computes_what_transformers_does(family, tmp_path):
    import torch
    from transformers import AutoConfig, Gemma4AssistantForCausalLM

    from support import checkpoints, references

    body = references.save(tmp_path / "model", families.CONFIGS[family]).eval().model
    config = AutoConfig.for_model(**assistant_config(family))
    head = checkpoints.randomize(Gemma4AssistantForCausalLM(config), 1)
    for name, values in head.state_dict().items():
        if name.endswith("layer_scalar"):
            values.uniform_(0.5, 1.5)
        elif name.endswith("q_norm.weight"):
            values *= len(values) ** -0.5
    head.save_pretrained(tmp_path / "head")
    for name in ("model", "head"):
        convert(str(tmp_path / name), tmp_path / f"{name}.gguf", "f32")

    @torch.inference_mode()
    def reference(end):
        out = body(torch.tensor([IDS[:end]]), return_shared_kv_states=True)
        state, token, kv = out.last_hidden_state[:, -1:], IDS[end], dict(out.shared_kv_states)
        kv["sliding_attention"] = [x[:, :, -20:] for x in kv["sliding_attention"]]  # as cached
        for _ in range(STEPS):
            x = torch.cat([body.embed_tokens(torch.tensor([[token]])), state], -1)
            out = head(inputs_embeds=x, position_ids=torch.tensor([[end]]), shared_kv_states=kv)
            yield out.logits[0, 0].numpy()
            state, token = out.last_hidden_state, int(out.logits.argmax())

    ends = 1, 12, 64, 69  # also at the end of a page
    model = atomic.load(tmp_path / "model.gguf", draft=tmp_path / "head.gguf", threads=1)
    found = scores_of(model, [(end - 1, end) for end in ends])
    np.testing.assert_allclose(found, [list(reference(end)) for end in ends], atol=0.01)


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen35", {}), ("qwen35moe", {"pack": False}), ("gemma4", {}), ("gemma4", {"kv": "q8_0"})],
)
def test_a_head_changes_no_reply(family, options, tmp_path, every_draft):
    path = families.write_talking(tmp_path / "m.gguf", family, **HEAD)
    draft = write_assistant(tmp_path / "a.gguf") if family == "gemma4" else None
    prompts = ["a", "the cat sat " * 40, "the cat sat " * 40 + "down", "one two"]

    def replies(**more):
        with atomic.load(path, threads=1, **options, **more) as model:
            alone = model.generate_batch(prompts[1:2], max_tokens=70, temperature=0, logprobs=0)
            return alone + model.generate_batch(
                prompts, max_tokens=30, temperature=1, seed=3, logprobs=0
            )

    drafted, plain = replies(draft=draft), replies(speculate=False)
    assert [reply.logprobs for reply in drafted] == [reply.logprobs for reply in plain]
    assert all(reply.usage.draft_tokens for reply in drafted if len(reply.logprobs) > 2)
    assert drafted[2].usage.cached_tokens and sum(reply.usage.draft_tokens for reply in drafted)


@pytest.mark.parametrize("family", ["qwen35", "gemma4"])
def test_a_head_drafts_with_the_noise_of_each_draw(family, tmp_path):
    path = families.write_random(tmp_path / "m.gguf", family, **HEAD)
    model = atomic.load(path, draft=write_assistant(tmp_path / "a") if family == "gemma4" else None)
    engine, drafter = model.engine, model.drafting("")
    params = SamplingParams(seed=1, temperature=1, top_k=0, top_p=1, min_p=math.exp(-3.5))
    sampler = Sampler(params, engine.isa, engine.plan.vocabulary, np.empty(0, np.intp))
    drafter.noise = Noise(SamplingParams(seed=1, temperature=2))  # at its full strength
    sequence, hidden = Sequence(engine.plan), np.empty((9, engine.plan.hidden_width), np.float32)
    engine.run([Feed(sequence, array("i", IDS[:9]), 0, hidden)])
    drafter.observe(sequence, 9, hidden)
    found = [(x.copy(), token) for x, (token, _) in islice(drafter.scores(array("i", IDS[:10])), 9)]
    assert [token for _, token in found] == [sampler.choose(x, [], 0) for x, _ in found]
    assert any(token != x.argmax() for x, token in found)


@pytest.mark.parametrize("family", ["qwen35", "gemma4"])
def test_after_rollbacks_a_head_drafts_as_a_fresh_one_does(family, tmp_path, monkeypatch):
    path = families.write_talking(tmp_path / "m.gguf", family, **HEAD)
    draft = write_assistant(tmp_path / "a.gguf") if family == "gemma4" else None
    model, rng, seen = atomic.load(path, threads=1, draft=draft), random.Random(1), []

    def choose(offers, _costs):
        """A few right tokens, and perhaps a wrong one. The head sits some passes out."""
        for offer in offers:
            ids, session = list(offer.history), model.session()
            if rng.random() < 0.7:
                scores = offer.speculator.drafter.scores(offer.history)
                seen.append((ids, [x.copy() for x, _ in islice(scores, STEPS)]))
            drafts = [int(session.feed(ids).argmax())]
            for _ in range(rng.randrange(3)):
                drafts.append(int(session.feed(drafts[-1:]).argmax()))
            drafts[-1] ^= rng.random() < 0.6
            return [drafts[: offer.most]]
        return []

    monkeypatch.setattr("atomic.generation.speculation.choose", choose)
    (reply,) = model.generate_batch(["the cat sat " * 4], max_tokens=40, temperature=0)
    assert len(seen) > 5 and 0 < reply.usage.accepted_tokens < reply.usage.draft_tokens
    for ids, scores in seen:
        assert np.array_equal(scores, scores_of(model, [(0, len(ids) - 1)], ids)[0])


def test_the_shortlist_gives_way_when_the_text_leaves_it(tmp_path, monkeypatch):
    path = families.write_random(tmp_path / "m.gguf", "qwen35", **HEAD)
    whole = scores_of(atomic.load(path, threads=1))
    for shortlist, scored in ((256, 256), (32, families.VOCABULARY)):
        monkeypatch.setattr("atomic.models.nextn.SHORTLIST", shortlist)
        found = scores_of(atomic.load(path, threads=1))
        assert np.array_equal(found[0, 0], whole[0, 0, :scored])


def test_the_head_holds_no_copy_of_the_models_tables(tmp_path):
    path = families.write_random(tmp_path / "m.gguf", "qwen35", vocab_size=40_000, **HEAD)
    sizes = [atomic.load(path, threads=1, speculate=on).engine.arena.size for on in (False, True)]
    assert sizes[1] - sizes[0] < GGUF(path).tensor("output.weight").size / 2


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_ollamas_spelling_and_a_head_in_its_own_file(family, tmp_path):
    usual = families.write_random(tmp_path / "m.gguf", family, "f32", **HEAD)
    expected, model, apart = scores_of(atomic.load(usual)), blueprint_of(usual), blueprint_of(usual)
    apart.tensors = {n: t for n, t in apart.tensors.items() if not n.startswith(("blk.0", "blk.1"))}
    head = {n[6:]: model.tensors.pop(n) for n in list(model.tensors) if n.startswith("blk.2.")}
    del model.keys[f"{family}.nextn_predict_layers"]
    model.keys |= {f"{family}.block_count": 2, f"{family}.attention.head_count_kv": [0, 2]}
    bare = model.write(tmp_path / "bare.gguf", "f32")
    assert atomic.load(bare).drafting.path is None
    draft = apart.write(tmp_path / "head.gguf", "f32")
    assert np.array_equal(scores_of(atomic.load(bare, draft=draft)), expected)

    own = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    for name, values in head.items():
        kind, part = name.split(".")[:2]
        if kind.endswith("_exps"):
            for i, expert in enumerate(values):
                model.tensors[f"mtp.layers.0.mlp.experts.{i}.{kind[4:-5]}_proj.weight"] = expert
        else:
            theirs = f"{own.get(part, 'norm')}.weight" if kind == "nextn" else f"layers.0.{name}"
            model.tensors[f"mtp.{theirs}"] = values - np.float32("norm" in name)
    found = scores_of(atomic.load(model.write(tmp_path / "ollama.gguf", "f32"), pack=False))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_rotated_and_calibrated_file_keeps_its_head(is_tied, tmp_path):
    changes = HEAD | {"tie_word_embeddings": is_tied, "max_position_embeddings": 80}
    source = families.write_random(tmp_path / "m.gguf", "qwen35", "f32", **changes)
    request = Request("q8_0", threads=1)._replace(text="self", chunks=2, rotate=True)
    quantize(source, output := tmp_path / "q.gguf", request)
    assert GGUF(output).tensor("blk.2.nextn.eh_proj.weight").type.name == "Q8_0"
    expected, found = (  # at one position, the rounding of Q8_0 alone ranges from 3% to 9%
        np.array([scores_of(model, [(0, end)])[0, 0] for end in (20, 30, 40, 50, 60, 69)])
        for model in map(atomic.load, (source, output))
    )
    assert np.linalg.norm(found - expected) < 0.08 * np.linalg.norm(expected)


def test_a_head_is_refused_as_a_model_and_beside_another(tiny_file, tmp_path):
    head, wider = (
        write_assistant(tmp_path / "a.gguf"),
        write_assistant(tmp_path / "b.gguf", outer=96),
    )
    with pytest.raises(atomic.ModelError, match="draft head, not a model; give it to -md"):
        atomic.load(head)
    for family, draft in (("gemma4", wider), ("gemma4-moe", head), ("qwen3", head)):
        with pytest.raises(atomic.ModelError, match=f"{draft.name}.*another model.*{family}"):
            atomic.load(tiny_file(family), draft=draft)
    assert atomic.load(Located(tiny_file("gemma4"), "m", draft=head)).drafting.path == head
    with pytest.warns(Notice, match="left out.*another model"):
        assert not atomic.load(Located(tiny_file("gemma4"), "m", draft=wider)).drafting.path
