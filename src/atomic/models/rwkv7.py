"""RWKV-7: token shift, and a state that is decayed, erased and written by channel."""

import contextlib
import io
import math
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from atomic.models.family import Family, Reference
from atomic.models.weights.decoder import decoder_shape
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Linear, Plan, recur
from atomic.plan.steps import Buffer

_HEAD_EPSILON = 64e-5
_LEAST_LENGTH = 1e-12
_RANKS = {"w": "decay", "a": "iclr", "v": "value_residual_mix", "g": "gate"}


def _time_mix(plan: Plan, n: Buffer, name: str, first_v: Buffer | None) -> tuple[Buffer, Buffer]:
    """Gives the output matrix's input, and the first layer's values."""
    width, size = n.width, plan.count("wkv.head_size")
    heads = width // size

    def vector(part: str) -> NDArray[np.float32]:
        return plan.arena.values(f"{name}_{part}.weight", width)

    def every(value: float) -> Buffer:
        return plan.constant([value] * width)

    def down(x: Buffer, letter: str, rank: str, activation: str = "identity") -> Linear:
        return Linear(x, f"{name}_{letter}1", plan.count(f"attention.{rank}_lora_rank"), activation)

    def up(x: Buffer, letter: str) -> Linear:
        return Linear(x, f"{name}_{letter}2", width, "sigmoid", f"{name}_{letter}0.weight")

    mixes = 1 - plan.arena.values(f"{name}_lerp_fused.weight", 6, width)
    x_r, x_w, x_k, x_v, x_a, x_g = plan.shift(n, list(mixes))
    r, k, v, w, a, g = plan.project(
        Linear(x_r, f"{name}_receptance", width),
        Linear(x_k, f"{name}_key", width),
        Linear(x_v, f"{name}_value", width),
        down(x_w, "w", "decay", "tanh"),
        down(x_a, "a", "iclr"),
        down(x_g, "g", "gate", "sigmoid"),
    )
    ups = [up(w, "w"), up(a, "a"), Linear(g, f"{name}_g2", width)]
    if first_v is None:
        w, a, g = plan.project(*ups)
        first_v = plan.map("first values", v)
        plan.arena.leave_out(*(f"{name}_v{part}." for part in "012"))
    else:
        (low,) = plan.project(down(x_v, "v", "value_residual_mix"))
        w, a, g, share = plan.project(*ups, up(low, "v"))
        plan.map(v, v, scale=every(-1), bias=first_v, times=share, plus=v)

    probe = plan.map("probe", k, scale=plan.constant(vector("k_k")))
    plan.require(heads * size == width, "head size and width")
    plan.norm(probe, probe, every(size**-0.5), _LEAST_LENGTH**2 / size, heads)  # to length 1
    erase = plan.map("erase", probe, scale=every(-1), times=a)
    plan.map(
        k, a, scale=plan.constant(vector("k_a")), bias=plan.constant(1 - vector("k_a")), times=k
    )
    plan.map(w, w, "exp", scale=every(-math.exp(-0.5)))
    y = recur(plan, "rwkv7", [r, k, v], heads, heads, w, probe=probe, erase=erase)

    y = plan.layer_norm(y, f"{name}_ln", _HEAD_EPSILON, heads)
    plan.add_weighted(y, v, plan.map(r, r, scale=plan.constant(vector("r_k"))), k, heads)
    return plan.map(y, y, times=g), first_v


def write_plan(plan: Plan) -> None:
    width, epsilon = plan.count("embedding_length"), plan.positive("attention.layer_norm_epsilon")
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    x, first_v = plan.layer_norm(plan.embed(width), "token_embd_norm", epsilon), None
    for _, block in plan.layers():
        n = plan.layer_norm(x, f"{block}.attn_norm", epsilon)
        y, first_v = _time_mix(plan, n, f"{block}.time_mix", first_v)
        plan.add_projection(x, y, f"{block}.time_mix_output")

        mix = 1 - plan.arena.values(f"{block}.channel_mix_lerp_k.weight", width)
        (f,) = plan.shift(plan.layer_norm(x, f"{block}.attn_norm_2", epsilon), [mix])
        plan.narrow(x, f)
        (up,) = plan.project(Linear(f, f"{block}.channel_mix_key", hidden, "squared_relu"))
        plan.add_projection(x, up, f"{block}.channel_mix_value")
    plan.logits(plan.layer_norm(x, "output_norm", epsilon))


def _infer_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """The makers publish a .pth file with no config.json, so the shapes must say it."""
    tensors = {} if checkpoint.config.values else checkpoint.tensors

    def side(name: str, axis: int) -> int | None:
        return tensors[name].shape[axis] if name in tensors and tensors[name].shape else None

    if "blocks.0.att.r_k" not in tensors:
        return None
    layers = sum(bool(re.fullmatch(r"blocks\.\d+\.att\.r_k", name)) for name in tensors)
    return {
        "model_type": "rwkv7",
        "num_hidden_layers": layers,
        "vocab_size": side("emb.weight", 0),
        "hidden_size": side("emb.weight", -1),
        "intermediate_size": side("blocks.0.ffn.key.weight", 0),
        "head_dim": side("blocks.0.att.r_k", -1),
        **{f"{letter}_rank": side(f"blocks.{layers - 1}.att.{letter}1", -1) for letter in _RANKS},
    }


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    config = checkpoint.config
    if "w_rank" not in config.values:
        raise config.error("only the makers' form of RWKV-7 converts; name their .pth file")
    width, hidden, size = map(config.count, ("hidden_size", "intermediate_size", "head_dim"))
    layers, vocabulary = config.count("num_hidden_layers"), config.count("vocab_size")
    ranks = {letter: config.count(f"{letter}_rank") for letter in _RANKS}
    weights = WeightMap(checkpoint, "rwkv7")
    weights.model_keys(
        {
            "block_count": layers,
            "context_length": 2**20,
            "embedding_length": width,
            "feed_forward_length": hidden,
            "vocab_size": vocabulary,
            "wkv.head_size": size,
            "attention.head_count": 0,
            "attention.layer_norm_epsilon": 1e-5,
            **{f"attention.{_RANKS[letter]}_lora_rank": rank for letter, rank in ranks.items()},
        }
    )

    def time_mix(ours: str, theirs: str, is_first: bool) -> None:
        mixes = [f"{theirs}.x_{letter}" for letter in "rwkvag"]
        weights.stack(f"{ours}_lerp_fused.weight", mixes, (6, 1, 1, width), "F32")
        for part in ("receptance", "key", "value", "output"):
            weights.linear(f"{ours}_{part}", f"{theirs}.{part}", (width, width))
        for letter in ranks:
            # The first layer's values are not mixed, but llama.cpp wants copies of these there.
            taken = "a" if is_first and letter == "v" else letter
            source, rank = f"{theirs}.{taken}", ranks[taken]
            weights.transposed(f"{ours}_{letter}1.weight", f"{source}1", (rank, width), "F16")
            weights.transposed(f"{ours}_{letter}2.weight", f"{source}2", (width, rank), "F16")
            if letter != "g":
                weights.tensor(f"{ours}_{letter}0.weight", f"{source}0", (width,))
        for part in ("k_k", "k_a"):
            weights.tensor(f"{ours}_{part}.weight", f"{theirs}.{part}", (width,))
        weights.tensor(f"{ours}_r_k.weight", f"{theirs}.r_k", (width // size, size))
        weights.reshape_last(width)
        weights.layer_norm(f"{ours}_ln", f"{theirs}.ln_x", width)

    weights.embeddings("emb.weight", (vocabulary, width), tied=False, head="head.weight")
    weights.layer_norm("token_embd_norm", "blocks.0.ln0", width)
    for layer in range(layers):
        ours, theirs = f"blk.{layer}", f"blocks.{layer}"
        weights.layer_norm(f"{ours}.attn_norm", f"{theirs}.ln1", width)
        time_mix(f"{ours}.time_mix", f"{theirs}.att", layer == 0)
        weights.layer_norm(f"{ours}.attn_norm_2", f"{theirs}.ln2", width)
        weights.tensor(f"{ours}.channel_mix_lerp_k.weight", f"{theirs}.ffn.x_k", (width,))
        weights.linear(f"{ours}.channel_mix_key", f"{theirs}.ffn.key", (hidden, width))
        weights.linear(f"{ours}.channel_mix_value", f"{theirs}.ffn.value", (width, hidden))
    weights.layer_norm("output_norm", "ln_out", width)
    weights.ignored = tuple(f"blocks.0.att.v{part}" for part in "012")
    return weights


def _reference(checkpoint: Checkpoint) -> Reference:
    os.environ["RWKV_V7_ON"], os.environ["RWKV_JIT_ON"] = "1", "0"  # read as it is imported
    with contextlib.redirect_stdout(io.StringIO()):
        from rwkv.model import RWKV

        model = RWKV(str(checkpoint.weight_files[0].with_suffix("")), "cpu fp32")
    return lambda ids: model.forward(ids[0].tolist(), None, full_output=True)[0][None]


_SHAPE = decoder_shape(
    "rwkv7", 12, 768, 3072, 65536, head_dim=64, w_rank=64, a_rank=64, v_rank=32, g_rank=128
)

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("rwkv7",),
    shapes={"rwkv7-0.1b": _SHAPE},
    infer_config=_infer_config,
    reference=_reference,
    reference_packages=("torch", "rwkv"),
    unquantized=tuple(f"time_mix_{letter}{half}.weight" for letter in _RANKS for half in "12"),
)
