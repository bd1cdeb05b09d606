import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from atomic.models.pytorch.glra import chunked, stepwise

LOGITS = {  # of forgetting
    "mixed": lambda z: 4 * z,
    "decays near one": lambda z: z - 14,
    "decays near zero": lambda z: z + 100,
    "both extremes": lambda z: 90 * z.sign(),
}


def inputs(length, logits=LOGITS["mixed"]):
    torch.manual_seed(length)
    q, k, v, z = torch.randn(4, 2, length, 3, 8)
    return [x.clone().requires_grad_() for x in (q, k, v, -functional.softplus(logits(z)))]


@pytest.mark.parametrize("decays", LOGITS)
@pytest.mark.parametrize("length", [1, 15, 16, 17, 150])
def test_chunks_equal_steps_with_their_gradients(length, decays):
    given = inputs(length, LOGITS[decays])
    weights = torch.randn(given[0].shape)
    ours, exact = chunked(*given), stepwise(*(x.double() for x in given))
    pairs = zip(
        [ours, *torch.autograd.grad(ours, given, weights)],
        [exact, *torch.autograd.grad(exact, given, weights.double())],
        strict=True,
    )
    for found, expected in pairs:
        assert (found - expected).abs().max() <= 1e-4 * max(1, expected.abs().max() / 100)


def test_the_work_is_linear_in_the_length():
    def work(length):
        with FlopCounterMode(display=False) as counter:
            chunked(*inputs(length)).sum().backward()
        return counter.get_total_flops()

    assert work(512) == pytest.approx(4 * work(128), rel=0.02)
