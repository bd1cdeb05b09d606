"""GPT-2: learnt positions, layer norms, and a feed-forward layer with GELU."""

from atomic.models.family import Family
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Attention, Linear, Plan


def write_plan(plan: Plan) -> None:
    attention, epsilon = Attention(plan), plan.positive("attention.layer_norm_epsilon")
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    x = plan.embed(plan.count("embedding_length"))
    plan.add_positions(x, "position_embd", plan.count("context_length"))
    for layer, block in plan.layers():
        qkv = attention.project(plan.layer_norm(x, f"{block}.attn_norm", epsilon), layer)
        plan.add_mixed(x, attention(qkv), f"{block}.attn_output")

        n = plan.layer_norm(x, f"{block}.ffn_norm", epsilon)
        (up,) = plan.project(Linear(n, f"{block}.ffn_up", hidden, "gelu"))
        plan.add_projection(x, up, f"{block}.ffn_down")
    plan.logits(plan.layer_norm(x, "output_norm", epsilon))


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    config = checkpoint.config
    config.refuse_unless(
        activation_function=("gelu_new", "gelu_pytorch_tanh"),
        scale_attn_by_inverse_layer_idx=False,
        scale_attn_weights=True,
    )
    width, context, layers = (config.count(key) for key in ("n_embd", "n_positions", "n_layer"))
    hidden, vocabulary = config.count("n_inner", 4 * width), config.count("vocab_size")
    weights = WeightMap(checkpoint, "gpt2")
    weights.model_keys(
        {
            "block_count": layers,
            "context_length": context,
            "embedding_length": width,
            "feed_forward_length": hidden,
            "vocab_size": vocabulary,
            "attention.head_count": config.count("n_head"),
            "attention.layer_norm_epsilon": config.positive("layer_norm_epsilon", 1e-5),
        }
    )
    root = "" if "wte.weight" in weights.tensors else "transformer."

    def linear(name: str, source: str, rows: int, cols: int) -> None:
        weights.transposed(f"{name}.weight", f"{source}.weight", (rows, cols))
        weights.tensor(f"{name}.bias", f"{source}.bias", (rows,))

    weights.embeddings(
        f"{root}wte.weight", (vocabulary, width), config.get("tie_word_embeddings", bool, True)
    )
    weights.tensor("position_embd.weight", f"{root}wpe.weight", (context, width), least="F32")
    for layer in range(layers):
        ours, theirs = f"blk.{layer}", f"{root}h.{layer}"
        weights.layer_norm(f"{ours}.attn_norm", f"{theirs}.ln_1", width)
        linear(f"{ours}.attn_qkv", f"{theirs}.attn.c_attn", 3 * width, width)
        linear(f"{ours}.attn_output", f"{theirs}.attn.c_proj", width, width)
        weights.layer_norm(f"{ours}.ffn_norm", f"{theirs}.ln_2", width)
        linear(f"{ours}.ffn_up", f"{theirs}.mlp.c_fc", hidden, width)
        linear(f"{ours}.ffn_down", f"{theirs}.mlp.c_proj", width, hidden)
    weights.layer_norm("output_norm", f"{root}ln_f", width)
    weights.ignored = ".attn.bias", ".attn.masked_bias"  # the causal mask
    return weights


_SHAPES = {
    "gpt2": {
        "model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024,
        "vocab_size": 50257,
    },
    "gpt2-micro": {  # the width, depth and vocabulary of atomic-micro
        "model_type": "gpt2", "n_layer": 6, "n_embd": 256, "n_head": 8, "n_positions": 4608,
        "vocab_size": 4096,
    },
}  # fmt: skip

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("gpt2",),
    shapes=_SHAPES,
    can_rotate=True,
)
