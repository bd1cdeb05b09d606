"""The C forward and backward pass, against autograd on the step form."""

from random import Random

import pytest
import torch
from torch.nn import functional

from atomic._kernels import native
from atomic.models.atomic import AtomicConfig
from atomic.models.pytorch import atomic as torch_model
from atomic.models.pytorch import glra as torch_glra
from atomic.train.network import Network, SoftTargets
from atomic.train.parameters import by_checkpoint_name, initial
from atomic.train.sources import Sample
from atomic.train.trainer import targets_of

CONFIG = AtomicConfig(vocab_size=75, d_model=64, n_layers=2, n_heads=2, d_head=48, d_ffn=88)


def shard_of(lengths):
    random = Random(0)
    return [
        Sample(random.choices(range(CONFIG.vocab_size), k=n), range(1 + n // 3, n)) for n in lengths
    ]


def lively_parameters(decay_bias=None):
    parameters = initial(CONFIG, {}, 1)
    torch.manual_seed(0)
    for view in by_checkpoint_name(parameters, CONFIG).values():
        view += torch.randn_like(view) * (0.05 if view.ndim == 2 else 0.2)
    if decay_bias is not None:
        parameters["logit.bias"][:, 0, ::2] = decay_bias
    return parameters


def reference(parameters, shard, teacher, monkeypatch):
    monkeypatch.setattr(torch_model.GLRA, "recurrence", staticmethod(torch_glra.stepwise))
    model = torch_model.AtomicLM(CONFIG).double()
    loaded = model.load_state_dict(by_checkpoint_name(parameters, CONFIG), strict=False)
    assert (loaded.missing_keys, loaded.unexpected_keys) == (["lm_head.weight"], [])
    logits = torch.cat([model(torch.tensor([s.ids]))[0, s.scored[0] - 1 : -1] for s in shard])
    loss = functional.cross_entropy(logits, targets_of(shard), reduction="sum")
    if teacher:
        taught = teacher.probabilities.double()
        loss = loss.lerp(
            functional.kl_div(logits.log_softmax(-1), taught, reduction="sum"), teacher.weight
        )
    loss.backward()
    return logits, loss.item(), {name: p.grad for name, p in model.named_parameters()}


def check(parameters, shard, monkeypatch, dtype=torch.float32, tolerance=1e-4, teacher=None):
    logits, loss, gradients = reference(parameters, shard, teacher, monkeypatch)
    network = Network(parameters, CONFIG, dtype)
    network.run(shard_of([20, 9]))  # what an earlier shard left must not matter
    our_loss, flat = network.run(shard, teacher)
    assert our_loss == pytest.approx(loss, rel=tolerance)
    assert (network.logits(shard) - logits).norm() < tolerance * logits.norm()
    stacked = network.gradients(flat)
    ours = by_checkpoint_name(stacked, CONFIG)
    assert ours.keys() == gradients.keys()
    for name, gradient in gradients.items():
        assert (ours[name] - gradient).norm() < tolerance * gradient.norm(), name
        ours[name].zero_()
    assert not any(padding.any() for padding in stacked.values())


@pytest.mark.parametrize("lengths", [[2, 3], [33], [38, 2, 12, 300]])
def test_loss_and_gradients_equal_the_step_form(isa, lengths, monkeypatch):
    check(lively_parameters(), shard_of(lengths), monkeypatch)


@pytest.mark.parametrize("bias", [-30, -9, 9, 120])
def test_decays_near_one_and_near_zero(bias, monkeypatch):
    check(lively_parameters(bias), shard_of([200]), monkeypatch)


def test_bf16_stays_near(isa, monkeypatch):
    if isa == "avx512" and not native.has_bf16():
        pytest.skip("this CPU has no AVX-512 BF16")
    check(lively_parameters(), shard_of([38, 12, 300]), monkeypatch, torch.bfloat16, 0.1)


@pytest.mark.parametrize("weight", [0.3, 1.0])
def test_distillation_is_kl_divergence_on_the_logits(weight, monkeypatch):
    shard = shard_of([30, 17])
    torch.manual_seed(2)
    taught = (3 * torch.randn(len(targets_of(shard)), CONFIG.vocab_size)).softmax(-1)
    check(lively_parameters(), shard, monkeypatch, teacher=SoftTargets(taught, weight))
