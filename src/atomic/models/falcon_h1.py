"""Falcon-H1: attention and Mamba-2 side by side in every layer."""

import numpy as np

from atomic.models import mamba
from atomic.models.family import Family
from atomic.models.weights.config import Config
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.weight_map import Checkpoint, Entry, Floats, WeightMap
from atomic.plan import Attention, Normed, Plan, add_feed_forward


def write_plan(plan: Plan) -> None:
    attention = Attention(plan)
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=True)
    has_norm = "blk.0.ssm_norm.weight" in plan.file.tensors
    for layer, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        attended = attention(attention.project(n, layer), rope)
        mixed = mamba.mixer_2(plan, n, block, has_norm)
        plan.narrow(x, attended, mixed)
        plan.add_projection(x, attended, f"{block}.attn_output")
        plan.add_projection(x, mixed, f"{block}.ssm_out")
        weight = plan.vector(f"{block}.ffn_norm", x.width)  # its name has no ".weight"
        add_feed_forward(plan, x, Normed(x, weight.offset, plan.epsilon), layer)
    plan.logits(plan.rmsnorm(x, "output_norm"))


def _numbers(config: Config, key: str, count: int) -> list[float]:
    values = config.get(key, list, [1.0] * count)
    if len(values) != count or not all(type(x) in (int, float) and abs(x) < 1e9 for x in values):
        raise config.error(f"{key!r} is not a list of {count} numbers; repair it")
    return values


def _multipliers(config: Config, sizes: mamba.Sizes, tied: bool) -> dict[str, float | Floats]:
    """Returns what each tensor is multiplied by, so that the plan needs no multipliers."""

    def of(name: str) -> float:
        return config.positive(f"{name}_multiplier", 1.0)

    gate, down = _numbers(config, "mlp_multipliers", 2)
    keys = sizes.groups * sizes.state
    rows = sizes.inner, sizes.inner, keys, keys, sizes.heads
    by_row = np.repeat(_numbers(config, "ssm_multipliers", 5), rows) * of("ssm_in")
    return {
        "token_embd": of("embedding"),
        "attn_q": of("attention_in"),
        "attn_k": of("attention_in") * of("key"),
        "attn_v": of("attention_in"),
        "attn_output": of("attention_out"),
        "ssm_in": by_row[:, None].astype(np.float32),
        "ssm_out": of("ssm_out"),
        "ffn_gate": gate,
        "ffn_down": down,
        # A tied table has the embeddings' multiplier, which the last norm makes up for.
        "output_norm": of("lm_head") / of("embedding") if tied else 1,
        "output": of("lm_head"),
    }


def _multiplied(entry: Entry, multipliers: dict[str, float | Floats]) -> Entry:
    factor = multipliers.get(entry.name.split(".")[-2], 1)
    return entry._replace(read=lambda: entry.read() * factor)


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    model = Decoder(
        checkpoint,
        "falcon-h1",
        rms_norm_eps=1e-5,
        max_position_embeddings=8192,
        mamba_norm_before_gate=True,
    )
    config = model.config
    config.refuse_unless(
        attention_bias=False, mlp_bias=False, mamba_proj_bias=False, projectors_bias=False
    )
    if has_norm := config.get("mamba_rms_norm", bool, False):
        config.refuse_unless(mamba_norm_before_gate=False)
    sizes = mamba.Sizes(
        inner=config.count("mamba_d_ssm", config.count("mamba_expand", 2) * model.width),
        heads=config.count("mamba_n_heads", 128),
        groups=config.count("mamba_n_groups", 1),
        state=config.count("mamba_d_state", 256),
        taps=config.count("mamba_d_conv", 4),
    )
    model.use_attention()
    for _, ours, theirs in model.layers():
        model.norm(f"{ours}.attn_norm", f"{theirs}.input_layernorm")
        model.attention(ours, theirs)
        mamba.map_mixer_2(model, ours, f"{theirs}.mamba", sizes, has_norm)
        model.tensor(f"{ours}.ffn_norm", f"{theirs}.pre_ff_layernorm.weight", (model.width,))
        model.feed_forward(ours, f"{theirs}.feed_forward", config.count("intermediate_size"))
    model.norm("output_norm", "model.final_layernorm")
    tied = all(entry.name != "output.weight" for entry in model.entries)
    multipliers = _multipliers(config, sizes, tied)
    model.entries = [_multiplied(entry, multipliers) for entry in model.entries]
    return model


_SHAPE = decoder_shape(
    "falcon_h1", 36, 1024, 2048, 32_784, 8, 2, 64, tie_word_embeddings=False,
    mamba_d_ssm=1536, mamba_n_heads=24, mamba_d_state=128,
)  # fmt: skip

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("falcon_h1",),
    shapes={"falcon-h1-0.5b": _SHAPE},
    can_rotate=True,
)
