"""What the weight maps of Hugging Face's decoders share. They follow llama.cpp's names."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from atomic.models.weights import rope
from atomic.models.weights.config import Config
from atomic.models.weights.weight_map import Checkpoint, Transform, WeightMap
from atomic.store import limits


def decoder_shape(model_type: str, *sizes: int, **more: object) -> dict[str, Any]:
    """Returns a config.json for random weights, from as many as are given of these sizes."""
    names = ["num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"]
    names += ["num_attention_heads", "num_key_value_heads", "head_dim"]
    usual = {"tie_word_embeddings": True, "max_position_embeddings": 131_072}
    return {"model_type": model_type, **usual, **dict(zip(names, sizes, strict=False)), **more}


def _text_config(outer: Config, defaults: dict[str, Any]) -> Config:
    """A null counts as absent, but for a sliding window, which it turns off."""
    given = outer.values | outer.section("text_config").values
    given = {k: v for k, v in given.items() if v is not None or k == "sliding_window"}
    return Config(defaults | given, outer.path)


class Decoder(WeightMap):
    """Its methods take a layer's prefix in the file (`ours`) and in the checkpoint (`theirs`)."""

    def __init__(self, checkpoint: Checkpoint, architecture: str, **defaults: object) -> None:
        """`defaults` are those of the family's config class in transformers."""
        super().__init__(checkpoint, architecture)
        usual = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
        self.config = config = _text_config(checkpoint.config, usual | defaults)
        config.refuse_unless(hidden_act=defaults.get("hidden_act", ("silu", "swish")))
        self.ignored = ("rotary_emb.inv_freq",)
        self.width, self.vocabulary = config.count("hidden_size"), config.count("vocab_size")
        self.layer_count = config.count("num_hidden_layers", most=limits.LAYERS)
        self.norm_transform: Transform | None = None
        self.model_keys(
            {
                "block_count": self.layer_count,
                "context_length": config.count("max_position_embeddings"),
                "embedding_length": self.width,
                "vocab_size": self.vocabulary,
                "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps"),
            }
        )

    def use_attention(
        self, layers: list[bool] | None = None, partial_rope: bool = False, long_rope: bool = False
    ) -> None:
        """`layers` says which ones have it, where the file is to list them."""
        config = self.config
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", self.width // self.heads)
        kv_heads = [self.kv_heads * has for has in layers] if layers else self.kv_heads
        self.model_keys(
            {
                "attention.head_count": self.heads,
                "attention.head_count_kv": kv_heads,
                "attention.key_length": self.head_dim,
                "attention.value_length": self.head_dim,
            }
        )
        rope.add_rope(self, config, self.head_dim, partial_rope, long_rope)

    def layers_of_type(self, *names: str, others: tuple[str, ...] = ()) -> list[bool] | None:
        """Says which layers have one of these types. With `others`, any further type is refused."""
        kinds = self.config.get("layer_types", list, [])
        if kinds and len(kinds) != self.layer_count:
            raise self.config.error("'layer_types' does not list every layer; repair it")
        if others and (unknown := [kind for kind in kinds if kind not in names + others]):
            raise self.config.error(
                f"a layer of type {unknown[0]!r:.40} is not supported; use a published model"
            )
        return [kind in names for kind in kinds] or None

    def layers(
        self, table: str = "model.embed_tokens", prefix: str = "model.layers"
    ) -> Iterator[tuple[int, str, str]]:
        """Takes the embeddings, then gives each layer's number and its two prefixes."""
        tied = self.config.get("tie_word_embeddings", bool, False)
        self.embeddings(f"{table}.weight", (self.vocabulary, self.width), tied)
        for layer in range(self.layer_count):
            yield layer, f"blk.{layer}", f"{prefix}.{layer}"

    def norm(self, name: str, source: str, width: int = 0) -> None:
        self.tensor(
            f"{name}.weight", f"{source}.weight", (width or self.width,), self.norm_transform
        )

    def both_norms(self, ours: str, theirs: str, second: str = "ffn_norm") -> None:
        self.norm(f"{ours}.attn_norm", f"{theirs}.input_layernorm")
        self.norm(f"{ours}.{second}", f"{theirs}.post_attention_layernorm")

    def attention(
        self,
        ours: str,
        theirs: str,
        paired: bool = False,
        norm: str = "",
        q_parts: int = 1,
        output: str = "o_proj",
        qkv_bias: bool = False,
        module: str = "self_attn",
    ) -> None:
        """`norm` ends the names of the heads' norms; `paired` rotates neighbouring channels."""
        bias, size = self.config.get("attention_bias", bool, False), self.head_dim
        counts = {"q": q_parts * self.heads, "k": self.kv_heads, "v": self.kv_heads}
        for letter, count in counts.items():
            name, source = f"{ours}.attn_{letter}", f"{theirs}.{module}.{letter}"
            order = partial(rope.pair_up, heads=count) if paired and letter != "v" else None
            self.linear(name, f"{source}_proj", (count * size, self.width), bias or qkv_bias, order)
            if norm and letter != "v":
                self.norm(f"{name}_norm", f"{source}_{norm}", size)
        shape = self.width, self.heads * size
        self.linear(f"{ours}.attn_output", f"{theirs}.{module}.{output}", shape, bias)

    def feed_forward(
        self, ours: str, source: str, hidden: int, names: tuple[str, ...] = (), suffix: str = ""
    ) -> None:
        """`names` are the checkpoint's for gate, up and down."""
        bias = self.config.get("mlp_bias", bool, False)
        self.model_keys({"expert_shared_" * bool(suffix) + "feed_forward_length": hidden})
        for part, name, shape in self._parts(hidden, names):
            self.linear(f"{ours}.ffn_{part}{suffix}", f"{source}.{name}", shape, bias)

    def _parts(
        self, hidden: int, names: tuple[str, ...]
    ) -> Iterator[tuple[str, str, tuple[int, int]]]:
        shapes = (hidden, self.width), (hidden, self.width), (self.width, hidden)
        theirs = names or ("gate_proj", "up_proj", "down_proj")
        return zip(("gate", "up", "down"), theirs, shapes, strict=True)

    def router(self, ours: str, source: str) -> int:
        """Gives the number of experts."""
        config = self.config
        count = config.count(
            "num_experts" if "num_experts" in config.values else "num_local_experts"
        )
        config.refuse_unless(norm_topk_prob=True)
        self.model_keys(
            {"expert_count": count, "expert_used_count": config.count("num_experts_per_tok")}
        )
        self.tensor(
            f"{ours}.ffn_gate_inp.weight", f"{source}.weight", (count, self.width), least="F32"
        )
        return count

    def joined_experts(self, ours: str, gate_up: str, down: str, count: int, hidden: int) -> None:
        names = f"{ours}.ffn_gate_exps.weight", f"{ours}.ffn_up_exps.weight"
        self.halves(names, gate_up, (count, hidden, self.width))
        self.tensor(f"{ours}.ffn_down_exps.weight", down, (count, self.width, hidden))

    def experts(self, ours: str, source: str, hidden: int, names: tuple[str, ...] = ()) -> None:
        """Stored one by one, or joined."""
        count, experts = self.router(ours, f"{source}.gate"), f"{source}.experts"
        self.keys.setdefault(f"{self.architecture}.feed_forward_length", hidden)
        self.model_keys({"expert_feed_forward_length": hidden})
        if f"{experts}.gate_up_proj" in self.tensors:
            self.joined_experts(
                ours, f"{experts}.gate_up_proj", f"{experts}.down_proj", count, hidden
            )
            return
        for part, name, shape in self._parts(hidden, names):
            sources = [f"{experts}.{expert}.{name}.weight" for expert in range(count)]
            self.stack(f"{ours}.ffn_{part}_exps.weight", sources, (count, *shape))
