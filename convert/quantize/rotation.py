"""Turns the residual stream by a Hadamard matrix, which spreads outliers over all channels.

A norm without its weight commutes with a rotation, so each norm's weight goes into the matrices
that read it (as in QuaRot). A table that is both looked up and the output cannot take the last
norm's; it stays unturned, and the file gets a matrix at each end of the stream. So it is with
the table and the output matrix of a file with a draft head, which shares them.
"""

import re
from functools import partial

import numpy as np

from atomic.convert.quantize import files
from atomic.convert.quantize.dataflow import TABLE, Scalable, as_trained, outputs_kept
from atomic.convert.quantize.edits import Edits, bias_of
from atomic.convert.quantize.metric import Floats
from atomic.errors import InputError
from atomic.models import family_of
from atomic.plan import Plan
from atomic.store.gguf import GGUF, ROTATED, ROTATED_VERSION

_STREAM_NORM = re.compile(r"(attn|ffn|post_attention|output|token_embd)_norm(\.weight)?$")
_WRITER = re.compile(r"\.(attn_output|ffn_down\w*|ssm_out|shortconv\.out_proj)\.weight")
_LARGEST_BIAS = 30  # of a norm, over its weight


def check(file: GGUF) -> None:
    if file.is_rotated:
        raise InputError(f"{file.path} is rotated already; leave out --rotate")
    if not family_of(file).can_rotate:
        raise InputError(
            f"a rotation cannot be folded into a model of the {file.architecture} architecture; "
            "leave out --rotate"
        )
    if as_trained(file):
        raise InputError(
            f"a rotation would round its {family_of(file).trained_type} tensors a second time; "
            "leave out --rotate"
        )


def _orthogonal(width: int, keeps_mean: bool) -> Floats:
    """Hadamard's matrix for the powers of two in `width`, times a random one for the rest."""
    random = np.random.default_rng(0)
    odd = width // (width & -width)
    matrix = np.linalg.qr(random.standard_normal((odd, odd))).Q
    while len(matrix) < width:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    matrix *= random.choice([-1, 1], width)[:, None]
    if keeps_mean:  # as a layer norm needs: a reflection takes the turned ones back to ones
        normal = matrix.sum(0) - 1
        matrix -= np.outer(matrix @ normal, normal) * (2 / (normal @ normal))
    return matrix.astype(np.float32)


def _times(right: Floats, values: Floats) -> Floats:
    return values @ right


def _turned_rows(turn: Floats, values: Floats) -> Floats:
    return (turn.T @ values.reshape(-1, len(turn), values.shape[1])).reshape(values.shape)


def edits_for(plan: Plan, scalables: list[Scalable]) -> Edits:
    file, edits, kept = plan.file, Edits(), outputs_kept(plan)
    turn = _orthogonal(plan.shape["width"], "output_norm.bias" in file.tensors)
    turned = partial(_times, turn)  # x becomes x @ turn

    for norm, readers in (each for each in scalables if _STREAM_NORM.search(each.source)):
        weight = files.floats(file, norm)[0]
        edits.change(norm, np.ones_like)
        back = weight[:, None] * turn
        if stays := kept.issuperset(readers):
            edits.added = {"rotation_in.weight": turn.T, "rotation_out.weight": back}
            edits.keys = {
                "general.architecture": ROTATED,
                f"{ROTATED}.architecture": file.architecture,
                f"{ROTATED}.format_version": ROTATED_VERSION,
            }
        else:
            for name in readers:
                edits.change(name, partial(_times, back))
        if bias_of(norm) not in file.tensors:
            continue
        bias = files.floats(file, bias_of(norm))
        if stays:
            edits.change(bias_of(norm), np.zeros_like)
            edits.added["rotation_out.bias"] = bias[0]
        elif all(bias_of(name) in file.tensors for name in readers):
            edits.change(bias_of(norm), np.zeros_like)
            for name in readers:
                edits.change(bias_of(name), partial(np.add, bias @ files.floats(file, name).T))
        elif (np.abs(bias) >= _LARGEST_BIAS * np.abs(weight)).any():
            raise InputError(f"{norm!r} is too small beside its bias to fold; leave out --rotate")
        else:
            edits.change(bias_of(norm), partial(np.multiply, 1 / weight))
            edits.change(bias_of(norm), turned)

    for name in plan.arena.columns:
        if _WRITER.search(name):
            edits.change(name, partial(_turned_rows, turn))
            if bias_of(name) in file.tensors:
                edits.change(bias_of(name), turned)
        elif name == "position_embd.weight" or (name == TABLE and not edits.added):
            edits.change(name, turned)
    return edits
