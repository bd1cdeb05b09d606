"""The speed that a test would have if reading memory, or multiplying, were all that took time."""

import math
from itertools import dropwhile
from typing import NamedTuple

from atomic._kernels import native
from atomic.bench.workload import Test
from atomic.plan import Plan
from atomic.plan.steps import Attention, Narrow, products_of


def _kv_bytes(plan: Plan, test: Test) -> float:
    """That one token reads, on average over the test."""
    lengths = range(test.depth + 1, test.depth + test.tokens + 1)
    total = 0
    for step in plan.steps:
        if isinstance(step, Attention):
            sight = step.window + step.sinks if step.window else lengths[-1]
            seen = sum(min(length, sight) for length in lengths)
            total += seen * step.kv_heads * step.head_bytes
    return total / native.PAGE_TOKENS / test.tokens


def bytes_per_token(plan: Plan, test: Test) -> float:
    """Of generation: the weights and KV read, and the state read and written."""
    return plan.weight_bytes / test.sequences + _kv_bytes(plan, test) + 2 * 4 * plan.state_floats


def work_per_token(plan: Plan, test: Test) -> float:
    """Multiply-adds of matrix products.

    Only a prompt's last token has logits, and goes through layers that share another's KV cache.
    """
    tail = list(dropwhile(lambda step: not isinstance(step, Narrow), plan.steps))
    shares_kv = any(isinstance(step, Attention) for step in tail)
    once = sum(
        (product.weights.rows + product.gate.rows) * product.weights.cols
        for product in products_of(*tail)
        if shares_kv or product.result == native.LOGITS
    )
    return plan.token_work - once * (1 - 1 / test.tokens) * (test.kind == "pp")


def _is_quantized(plan: Plan) -> bool:
    """For the most part: quantized files keep a few small matrices in floats."""
    tensors = [plan.file.tensors[name] for name in plan.multiplied_tensors]
    quantized = sum(math.prod(tensor.shape) for tensor in tensors if tensor.type.block > 1)
    return 2 * quantized > sum(math.prod(tensor.shape) for tensor in tensors)


class Roofline(NamedTuple):
    plan: Plan
    bandwidth: float  # bytes a second
    int8_peak: float  # multiply-adds a second

    def raised_by(self, test: Test, peer_speed: float) -> "Roofline":
        """What a peer reached, the machine can do."""
        plan = self.plan
        if test.kind == "pp":
            reached = peer_speed * work_per_token(plan, test) * _is_quantized(plan)
            return self._replace(int8_peak=max(self.int8_peak, reached))
        reached = peer_speed * bytes_per_token(plan, test)
        return self._replace(bandwidth=max(self.bandwidth, reached))

    def ceiling(self, test: Test) -> float | None:
        """Tokens a second. The INT8 peak says nothing about a prompt on float weights."""
        limits = []
        if test.kind == "tg":
            limits.append(self.bandwidth / bytes_per_token(self.plan, test))
        if (test.kind == "pp" or test.sequences > 1) and _is_quantized(self.plan):
            limits.append(self.int8_peak / work_per_token(self.plan, test))
        return min(limits, default=None)
