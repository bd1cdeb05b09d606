"""Why there is no type with one asymmetric INT8 scale for each row."""

import copy

import numpy as np
import pytest
import torch

from support import corpus
from support.checkpoints import kl, logits_of

pytestmark = pytest.mark.native_peer


def symmetric(values, run):
    runs = values.reshape(-1, run or values.shape[-1])
    scales = runs.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return ((runs / scales).round() * scales).view_as(values)


def by_row(weights):
    low = weights.amin(1, keepdim=True)
    scales = (weights.amax(1, keepdim=True) - low) / 255
    return ((weights - low) / scales).round() * scales + low


def simulated(model, round_weights, activations_run):
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = round_weights(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, x: symmetric(x[0], activations_run))
    return model


def test_a_scale_for_each_row_loses_more_than_q8_0(smollm2):
    smol = smollm2("135M")
    samples = [smol.tokenizer.encode(corpus.text(name)[:9000])[:512] for name in corpus.NAMES]
    expected, found = [logits_of(smol.pytorch, ids) for ids in samples], {}
    for name, *how in (
        ("Q8_0", lambda weights: symmetric(weights, 32), 32),
        ("by row, activations by block", by_row, 32),
        ("by row, activations by token", by_row, None),
    ):
        model = simulated(smol.pytorch, *how)
        pairs = zip(expected, samples, strict=True)
        found[name] = np.mean([kl(logits, logits_of(model, ids)) for logits, ids in pairs])
    print(found)
    q8_0, by_block, by_token = found.values()
    assert 1.05 * q8_0 < by_block < by_token
