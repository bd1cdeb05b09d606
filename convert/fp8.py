"""Reads FP8 checkpoints, such as Ministral 3's, as the floats that they stand for."""

from functools import partial

import numpy as np

from atomic.models import Config, Floats, Stored

METHOD = "fp8"  # as `quant_method`
_SCALES = "_scale_inv"  # ends the name of a tensor's scales, which multiply it


def _scaled(codes: Stored, scales: Stored, block: list[int]) -> Floats:
    factors = scales.read()
    if factors.size > 1:
        for axis, side in zip((-2, -1), block, strict=True):
            factors = factors.take(np.arange(codes.shape[axis]) // side, axis)
    with np.errstate(all="ignore"):  # NaN is reported by name later
        return codes.read() * factors


def dequantized(tensors: dict[str, Stored], settings: Config) -> dict[str, Stored]:
    """A tensor has one scale, or one for each block. Activations stay floats, and need none."""
    block = settings.get("weight_block_size", list, [128, 128])
    if len(block) != 2 or not all(type(side) is int and 0 < side < 2**31 for side in block):
        raise settings.error("'weight_block_size' is not two positive numbers; repair it")
    plain = {name: t for name, t in tensors.items() if not name.endswith("activation_scale")}
    for name, codes in tensors.items():
        if not (scales := plain.pop(name + _SCALES, None)):
            continue
        grid = (-(-size // side) for size, side in zip(codes.shape[-2:], block, strict=False))
        fits = len(codes.shape) > 1 and scales.shape == (*codes.shape[:-2], *grid)
        if not (fits or scales.shape in ((), (1,), (1, 1))):
            raise settings.error(f"the scales of {name!r:.200} do not fit its blocks; repair it")
        plain[name] = Stored(codes.shape, partial(_scaled, codes, scales, block))
    return plain
