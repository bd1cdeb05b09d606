from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import atomic
from atomic.bench import recall
from atomic.models.atomic import AtomicConfig
from atomic.train import mqar, parameters
from atomic.train.sources import Sample
from atomic.train.transformer import Transformer
from support import training

IDS = list(range(len(mqar.TOKENS)))


@pytest.mark.parametrize("gap", [0, mqar.FAR])
def test_each_key_is_asked_once_past_the_gap(gap):
    ids, scored = mqar.sequence(IDS, Random(0), 64, 512, gap)
    table = dict(zip(ids[:128:2], ids[1:128:2], strict=True))
    assert (len(ids), len(table), len(scored)) == (512 + gap, 64, 64)
    assert min(scored) > 128 + gap
    assert {ids[position - 1]: ids[position] for position in scored} == table
    assert sum(token >= 2 * mqar.SYMBOLS for token in ids) == len(ids) - 256


def test_scoring_tells_recall_from_guessing():
    def look_up(sample):
        return [sample.ids[sample.ids.index(sample.ids[at - 1]) + 1] for at in sample.scored]

    assert recall.of_predictor(look_up, IDS, 2) == {"near": 1, "far": 1}
    assert recall.of_predictor(lambda sample: [sample.ids[1]] * 64, IDS, 2)["near"] < 0.1


def test_a_model_without_the_tasks_tokens_is_refused(tmp_path):
    with pytest.raises(atomic.InputError, match="--recipe mqar"):
        recall.of_model(atomic.load(training.run(tmp_path, steps=1).model), 1)


def test_the_engine_is_asked_at_each_query():
    class Perfect:
        tokenizer = SimpleNamespace(encode=lambda _: IDS)

        def session(self):
            self.held = []
            return self

        def feed(self, ids):
            self.held += ids
            return np.array(IDS) == self.held[self.held.index(self.held[-1]) + 1]

    assert recall.of_model(Perfect(), 1) == {"near": 1, "far": 1}


def test_the_baseline_is_the_llama_of_transformers():
    config = AtomicConfig(64, 32, 2, 2, 16, 32)
    ours = Transformer(parameters.initial(config, {}, 0), config, torch.float32)
    theirs = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2,
            num_attention_heads=2, rope_theta=1e6, rms_norm_eps=1e-6, tie_word_embeddings=True,
        )
    )  # fmt: skip
    p = {name: tensor.normal_(0, 0.3) for name, tensor in ours.parameters.items()}
    ordered = [p["table"]]
    for i in range(2):
        ordered += [*p["matrix.project"][i], p["matrix.output"][i], *p["matrix.expand"][i]]
        ordered += [p["matrix.down"][i], p["scale.glra"][i, 0], p["scale.ffn"][i, 0]]
    for parameter, values in zip(theirs.parameters(), [*ordered, p["scale.final"]], strict=True):
        parameter.data = values
    ids = list(range(20))
    expected = theirs(torch.tensor([ids])).logits[0, :-1]
    torch.testing.assert_close(ours.logits([Sample(ids, range(1, 20))]), expected)


def test_a_teacher_or_start_without_the_tasks_tokens_is_refused(tmp_path):
    model = training.run(tmp_path / "model", steps=1).model
    for role in ("teacher", "start"):
        with pytest.raises(atomic.InputError, match="--teacher or --from lacks"):
            training.run(tmp_path, None, task="mqar", steps=1, **{role: model})
