"""The two forms of GLRA in PyTorch. Each maps [batch, time, head, channel] to the same shape."""

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 16


def stepwise(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    """The definition: one token at a time."""
    decay = log_decay.exp()
    state = q.new_zeros(len(q), *q.shape[2:], q.shape[3])  # [batch, head, key, value]
    recalled = []
    for t in range(q.shape[1]):
        state = decay[:, t, :, :, None] * state + k[:, t, :, :, None] * v[:, t, :, None, :]
        recalled.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(recalled, dim=1)


def chunked(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    """In parallel within chunks, with a state between them: linear in the length.

    Each exponent is a sum of log decays, never a difference of two sums, so nothing overflows
    or cancels however near to 0 or 1 the decays are.
    """
    length = q.shape[1]
    q, k, v, log_decay = (  # [batch, head, chunk, token, channel]
        functional.pad(x.transpose(1, 2), (0, 0, 0, -length % _CHUNK)).unflatten(2, (-1, _CHUNK))
        for x in (q, k, v, log_decay)
    )
    causal = q.new_ones(_CHUNK, _CHUNK).tril()
    # between[t, s] is what survives at token t of that which token s wrote.
    between = (log_decay[..., None, :] * causal.tril(-1)[..., None]).cumsum(-3).exp()
    scores = (q[..., :, None, :] * between * k[..., None, :, :]).sum(-1) * causal

    from_start = log_decay.cumsum(-2).exp()
    written = (k * between[..., -1, :, :]).mT @ v  # [batch, head, chunk, key, value]
    states = [torch.zeros_like(written[:, :, 0])]
    for kept, added in zip(from_start[..., -1, :, None].unbind(2), written.unbind(2), strict=True):
        states.append(kept * states[-1] + added)

    recalled = scores @ v + (q * from_start) @ torch.stack(states[:-1], dim=2)
    return recalled.flatten(2, 3)[:, :, :length].transpose(1, 2)
