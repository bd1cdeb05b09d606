"""Qwen2, which is llama with biases, and Qwen3, which norms its heads and may have experts.

Qwen3 also embeds, from its last token, and reranks, by the odds of answering "yes".
"""

import numpy as np

from atomic.models.family import Family
from atomic.models.weights import modules
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.weight_map import Checkpoint, Entry, WeightMap
from atomic.plan import POOLING_TYPES, Attention, EncoderPlan, Plan, add_feed_forward

# What Qwen3-Reranker was trained on.
_RERANK_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def write_plan(plan: Plan) -> None:
    attention = Attention(plan)
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        qkv = attention.project(plan.rmsnorm(x, f"{block}.attn_norm"), layer)
        if plan.file.architecture != "qwen2":
            attention.norm(qkv, layer)
        plan.add_mixed(x, attention(qkv, rope), f"{block}.attn_output")
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.ffn_norm"), layer)
    plan.logits(plan.rmsnorm(x, "output_norm"))


def write_encoder(plan: EncoderPlan) -> None:
    if plan.file.architecture != "qwen3":
        raise plan.file.error("of the Qwen models, only a dense Qwen3 embeds or reranks; use one")
    plan.read_pooling(of_scores="last")
    plan.arena.leave_out("output.")
    attention, causal = Attention(plan), plan.file.get(plan.key("attention.causal"), bool, True)
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        qkv = attention.norm(attention.project(plan.normed(x, f"{block}.attn_norm"), layer), layer)
        attended = plan.attend(x, qkv, attention.heads, rope, causal=causal)
        plan.add_projection(x, attended, f"{block}.attn_output")

        n = plan.normed(x, f"{block}.ffn_norm")
        gated = plan.swiglu(n, f"{block}.ffn_gate", f"{block}.ffn_up", hidden)
        plan.add_projection(x, gated, f"{block}.ffn_down")
    plan.pool(plan.normed(x, "output_norm"))


def _map_reranker(checkpoint: Checkpoint) -> WeightMap:
    """Of the output matrix it keeps two rows."""
    weights = _map_decoder(checkpoint)
    tables = {entry.name: entry for entry in weights.entries}
    head = tables.get("output.weight", tables["token_embd.weight"])
    tokens = checkpoint.read_json("tokenizer.json").section("model").section("vocab")
    rows = [tokens.count(answer, most=weights.vocabulary - 1) for answer in ("yes", "no")]
    shape = len(rows), head.shape[1]
    weights.entries = [entry for entry in weights.entries if entry.name != "output.weight"]
    weights.entries.append(
        Entry("cls.output.weight", head.source, shape, lambda: np.take(head.read(), rows, 0), "F32")
    )
    weights.keys["tokenizer.chat_template.rerank"] = _RERANK_TEMPLATE
    weights.model_keys(
        {"pooling_type": POOLING_TYPES["rank"], "classifier.output_labels": ["yes", "no"]}
    )
    return weights


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    if "qwen3-reranker" in checkpoint.name.lower():  # its files are those of a chat model
        return _map_reranker(checkpoint)
    if not modules.modules_of(checkpoint):
        return _map_decoder(checkpoint)
    weights = _map_decoder(modules.Backbone(checkpoint))
    modules.add_modules(weights)
    return weights


def _map_decoder(checkpoint: Checkpoint) -> WeightMap:
    name = checkpoint.config.get("model_type", str).replace("_", "")
    defaults = {"head_dim": 128} if name == "qwen3" else {}
    model = Decoder(
        checkpoint, name, max_position_embeddings=32768, norm_topk_prob=False, **defaults
    )
    config = model.config
    config.refuse_unless(use_sliding_window=False)
    model.use_attention()
    for _, ours, theirs in model.layers():
        model.both_norms(ours, theirs)
        model.attention(ours, theirs, norm="norm" * (name != "qwen2"), qkv_bias=name == "qwen2")
        if name == "qwen3moe":
            model.experts(ours, f"{theirs}.mlp", config.count("moe_intermediate_size"))
        else:
            model.feed_forward(ours, f"{theirs}.mlp", config.count("intermediate_size"))
    model.norm("output_norm", "model.norm")
    return model


_SHAPES = {
    "qwen2.5-0.5b": decoder_shape("qwen2", 24, 896, 4864, 151_936, 14, 2),
    "qwen3-0.6b": decoder_shape("qwen3", 28, 1024, 3072, 151_936, 16, 8, 128),
    "qwen3-30b-a3b": decoder_shape(
        "qwen3_moe", 48, 2048, 6144, 151_936, 32, 4, 128, tie_word_embeddings=False,
        moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
    ),
}  # fmt: skip

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("qwen2", "qwen3", "qwen3_moe"),
    shapes=_SHAPES,
    write_encoder=write_encoder,
    can_rotate=True,
)
