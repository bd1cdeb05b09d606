"""BERT, RoBERTa and XLM-R: learnt positions, a layer norm after each sublayer, and GELU."""

import re

from atomic.models.family import Family
from atomic.models.weights import modules
from atomic.models.weights.config import Config
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import POOLING_TYPES, Attention, EncoderPlan, Linear
from atomic.store import limits

_FOR_PRETRAINING = re.compile(r"cls\.|lm_head\.|pooler\.|embeddings\.(position|token_type)_ids")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_SIGMOID, _IDENTITY = "torch.nn.modules.activation.Sigmoid", "torch.nn.modules.linear.Identity"


def write_encoder(plan: EncoderPlan) -> None:
    if plan.task == "rerank" and "cls.weight" not in plan.file.tensors:
        raise plan.file.error(
            "its converter left out the layer before the classifier, so its scores would be wrong; "
            "name the original model on the hub"
        )
    plan.read_pooling(of_scores="first")
    attention, context = Attention(plan), plan.count("context_length")
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    x = plan.embed(plan.count("embedding_length"))
    plan.add_token_types(x)
    plan.add_positions(x, "position_embd", context)
    plan.normalize(x, "token_embd_norm")
    for layer, block in plan.layers():
        attended = plan.attend(x, attention.project(x, layer), attention.heads)
        plan.add_projection(x, attended, f"{block}.attn_output")
        plan.normalize(x, f"{block}.attn_output_norm")

        (up,) = plan.project(Linear(x, f"{block}.ffn_up", hidden, "gelu_erf"))
        plan.add_projection(x, up, f"{block}.ffn_down")
        plan.normalize(x, f"{block}.layer_output_norm")
    plan.pool(x)


def _plain_name(name: str) -> str:
    stem, _, part = re.sub(r"^(bert|roberta)\.", "", name).rpartition(".")
    return f"{stem}.{_OLD_NAMES.get(part, part)}"


def _add_classifier(weights: WeightMap, config: Config, width: int) -> None:
    labels = len(config.get("id2label", dict, {})) or config.count("num_labels", 2)
    if labels != 1:
        raise config.error(f"this classifier has {labels} labels; use a reranker, which has one")
    in_roberta = "classifier.dense.weight" in weights.tensors
    hidden, last = (
        ("classifier.dense", "classifier.out_proj")
        if in_roberta
        else ("pooler.dense", "classifier")
    )
    weights.linear("cls", hidden, (width, width), True, least="F16")
    weights.linear("cls.output", last, (1, width), True, least="F32")

    saved = weights.checkpoint.read_json("config_sentence_transformers.json", required=False)
    activation = config.get("sbert_ce_default_activation_function", str, _SIGMOID)
    for settings in (config.section("sentence_transformers"), saved):
        activation = settings.get("activation_fn", str, activation)
    Config({"activation_fn": activation}, config.path).refuse_unless(
        activation_fn=(_SIGMOID, _IDENTITY)
    )
    weights.model_keys(
        {"pooling_type": POOLING_TYPES["rank"], "classifier.sigmoid": activation == _SIGMOID}
    )
    modules.add_length(weights)


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    config = checkpoint.config
    config.refuse_unless(hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    width, hidden = config.count("hidden_size"), config.count("intermediate_size")
    layers = config.count("num_hidden_layers", most=limits.LAYERS)
    positions, types = config.count("max_position_embeddings"), config.count("type_vocab_size", 2)
    # RoBERTa counts positions from after its padding token.
    unused = (
        0 if config.get("model_type", str) == "bert" else config.get("pad_token_id", int, 1) + 1
    )
    if not 0 <= unused < positions:
        raise config.error("'pad_token_id' leaves no positions; repair it")
    weights = WeightMap(checkpoint, "bert")
    weights.tensors = {_plain_name(name): tensor for name, tensor in weights.tensors.items()}
    weights.ignored = tuple(filter(_FOR_PRETRAINING.match, weights.tensors))
    weights.vocabulary = config.count("vocab_size")
    weights.keys["tokenizer.ggml.token_type_count"] = types
    weights.model_keys(
        {
            "block_count": layers,
            "context_length": positions - unused,
            "embedding_length": width,
            "feed_forward_length": hidden,
            "attention.head_count": config.count("num_attention_heads"),
            "attention.layer_norm_epsilon": config.positive("layer_norm_eps", 1e-12),
            "attention.causal": False,
        }
    )
    table = "embeddings.{}_embeddings.weight".format
    weights.tensor("token_embd.weight", table("word"), (weights.vocabulary, width))
    weights.tensor("token_types.weight", table("token_type"), (types, width), least="F32")
    shape = positions, width
    weights.tensor("position_embd.weight", table("position"), shape, lambda x: x[unused:], "F32")
    weights.reshape_last(positions - unused, width)
    weights.layer_norm("token_embd_norm", "embeddings.LayerNorm", width)
    for layer in range(layers):
        ours, theirs = f"blk.{layer}", f"encoder.layer.{layer}"
        for name, source, shape in (
            ("attn_q", "attention.self.query", (width, width)),
            ("attn_k", "attention.self.key", (width, width)),
            ("attn_v", "attention.self.value", (width, width)),
            ("attn_output", "attention.output.dense", (width, width)),
            ("ffn_up", "intermediate.dense", (hidden, width)),
            ("ffn_down", "output.dense", (width, hidden)),
        ):
            weights.linear(f"{ours}.{name}", f"{theirs}.{source}", shape, needs_bias=True)
        weights.layer_norm(
            f"{ours}.attn_output_norm", f"{theirs}.attention.output.LayerNorm", width
        )
        weights.layer_norm(f"{ours}.layer_output_norm", f"{theirs}.output.LayerNorm", width)
    if "ForSequenceClassification" in str(config.get("architectures", list, [])):
        _add_classifier(weights, config, width)
    else:
        modules.add_modules(weights)
    return weights


FAMILY = Family(
    None,
    map_weights,
    model_types=("bert", "roberta", "xlm-roberta", "camembert"),
    write_encoder=write_encoder,
)
