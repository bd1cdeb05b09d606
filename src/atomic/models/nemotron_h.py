"""Nemotron-H: each layer is Mamba-2, attention without positions, or an ungated feed-forward."""

from atomic.models import mamba
from atomic.models.family import Family
from atomic.models.weights.config import Config
from atomic.models.weights.decoder import Decoder
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import SIGMOID, Attention, FeedForward, Plan, add_feed_forward

_FEED_FORWARD = FeedForward("squared_relu", is_gated=False, gating=SIGMOID)
# The letters of `hybrid_override_pattern`, by their names in `layers_block_type`.
_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}


def _refuse_other_experts(plan: Plan) -> None:
    if plan.count("moe_latent_size", 0, least=0):
        raise plan.file.error("latent experts are not supported; use a Nemotron Nano model")
    if not plan.file.get(plan.key("expert_weights_norm"), bool, False):
        raise plan.file.error(
            "experts whose weights are not normalized are not supported; use a published model"
        )


def write_plan(plan: Plan) -> None:
    if any(".ffn_gate_inp." in name for name in plan.file.tensors):  # dense files may count experts
        _refuse_other_experts(plan)
    if plan.key("attention.layer_norm_rms_epsilon") not in plan.file.keys:
        epsilon = plan.positive("attention.layer_norm_epsilon")
        plan.file.keys[plan.key("attention.layer_norm_rms_epsilon")] = epsilon
    attention = Attention(plan)
    x = plan.embed(plan.count("embedding_length"))
    for layer, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        if plan.per_layer("feed_forward_length", layer):
            plan.narrow(x)
            add_feed_forward(plan, x, n, layer, kind=_FEED_FORWARD)
        elif attention.kv_heads(layer):
            plan.add_mixed(x, attention(attention.project(n, layer)), f"{block}.attn_output")
        else:
            plan.add_mixed(x, mamba.mixer_2(plan, n, block), f"{block}.ssm_out")
    plan.logits(plan.rmsnorm(x, "output_norm"))


def _pattern(config: Config) -> str:
    """Returns a letter for each layer."""
    names = config.get("layers_block_type", list, [])
    letters = [_LETTERS.get(str(name), name) for name in names]
    letters = letters or list(config.get("hybrid_override_pattern", str))
    for letter in letters:
        if letter not in _LETTERS.values():
            raise config.error(
                f"a layer of type {letter!r:.40} is not supported; use a published model"
            )
    return "".join(letters)


def _mamba_sizes(config: Config) -> mamba.Sizes:
    heads = config.count("mamba_num_heads", 128)
    return mamba.Sizes(
        inner=heads * config.count("mamba_head_dim", 64),
        heads=heads,
        groups=config.count("mamba_n_groups", config.count("n_groups", 8)),
        state=config.count("ssm_state_size", 128),
        taps=config.count("mamba_d_conv", config.count("conv_kernel", 4)),
    )


def _map_feed_forward(model: Decoder, ours: str, source: str, hidden: int, suffix: str) -> None:
    model.linear(f"{ours}.ffn_up{suffix}", f"{source}.up_proj", (hidden, model.width))
    model.linear(f"{ours}.ffn_down{suffix}", f"{source}.down_proj", (model.width, hidden))


def _map_experts(model: Decoder, ours: str, source: str, hidden: int) -> None:
    config, width = model.config, model.width
    config.refuse_unless(moe_latent_size=None, n_group=1, block_configs=None)
    count = model.router(ours, f"{source}.gate")
    shared = config.count("moe_shared_expert_intermediate_size")
    model.model_keys(
        {
            "expert_feed_forward_length": hidden,
            "expert_shared_feed_forward_length": shared,
            "expert_weights_norm": True,
            "expert_weights_scale": config.positive("routed_scaling_factor", 1.0),
        }
    )
    model.tensor(f"{ours}.exp_probs_b.bias", f"{source}.gate.e_score_correction_bias", (count,))
    for part, shape in (("up", (count, hidden, width)), ("down", (count, width, hidden))):
        name = f"{ours}.ffn_{part}_exps.weight"
        if (joined := f"{source}.experts.{part}_proj") in model.tensors:
            model.tensor(name, joined, shape)
        else:
            sources = [f"{source}.experts.{i}.{part}_proj.weight" for i in range(count)]
            model.stack(name, sources, shape)
    _map_feed_forward(model, ours, f"{source}.shared_experts", shared, "_shexp")


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    given = checkpoint.config
    pattern, epsilon = _pattern(given), given.positive("layer_norm_epsilon", 1e-5)
    model = Decoder(
        checkpoint,
        "nemotron_h" + "_moe" * ("E" in pattern),
        num_hidden_layers=len(pattern),
        num_key_value_heads=8,
        head_dim=given.count("attention_head_dim", 128),
        num_local_experts=given.count("n_routed_experts", 8),
        max_position_embeddings=4096,
    )
    config = model.config
    if model.layer_count != len(pattern):
        raise config.error("its pattern of layers does not list every layer; repair it")
    config.refuse_unless(mlp_hidden_act="relu2", mamba_hidden_act="silu", sliding_window=None)
    model.use_attention([letter == "*" for letter in pattern])
    keys = {"-": "intermediate_size", "E": "moe_intermediate_size"}
    widths = [config.count(keys[letter]) if letter in keys else 0 for letter in pattern]
    model.model_keys(
        {
            "feed_forward_length": widths,
            "attention.layer_norm_rms_epsilon": epsilon,
            "attention.layer_norm_epsilon": epsilon,
        }
    )
    trunk = "model" if "model.norm_f.weight" in model.tensors else "backbone"
    for layer, ours, theirs in model.layers(f"{trunk}.embeddings", f"{trunk}.layers"):
        model.norm(f"{ours}.attn_norm", f"{theirs}.norm")
        match pattern[layer]:
            case "M":
                mamba.map_mixer_2(model, ours, f"{theirs}.mixer", _mamba_sizes(config))
            case "*":
                model.attention(ours, theirs, paired=True, module="mixer")
            case "-":
                _map_feed_forward(model, ours, f"{theirs}.mixer", widths[layer], "")
            case "E":
                _map_experts(model, ours, f"{theirs}.mixer", widths[layer])
    model.norm("output_norm", f"{trunk}.norm_f")
    return model


_NANO = {"model_type": "nemotron_h", "vocab_size": 131_072, "max_position_embeddings": 262_144}
_SHAPES = {
    "nemotron-3-nano-4b": {
        **_NANO,
        "hybrid_override_pattern": "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
        "hidden_size": 3136,
        "intermediate_size": 12_544,
        "num_attention_heads": 40,
        "mamba_num_heads": 96,
        "mamba_head_dim": 80,
    },
    "nemotron-3-nano-30b-a3b": {
        **_NANO,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
}

FAMILY = Family(
    write_plan, map_weights, model_types=("nemotron_h",), shapes=_SHAPES, can_rotate=True
)
