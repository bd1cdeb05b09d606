"""Random GGUF models, written with the `gguf` package alone."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

TYPES = ["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ATOMIC_SPECIALS = "<pad> <unk> <bos> <eos> <think> </think> <answer> </answer>".split()  # noqa: SIM905
ATOMIC_WORDS = ["Question:", " the", " then", "km", "km/h", "sixteen letters!", "seventeen letters"]
ATOMIC_TOKENS = [*ATOMIC_SPECIALS, *map(chr, range(256)), *ATOMIC_WORDS]


def byte_tokens():
    """Byte-level BPE's spelling of bytes 0 to 255."""
    hidden = iter(range(256, 512))
    visible = [chr(byte).isprintable() and byte != 32 for byte in range(256)]
    return [chr(byte if visible[byte] else next(hidden)) for byte in range(256)]


class Blueprint:
    """A model's keys and float tensors, for a test to change before it writes them."""

    def __init__(self, architecture, seed):
        self.architecture = architecture
        self.keys = {}
        self.tensors = {}
        self.random = np.random.default_rng(seed)

    def vector(self, name, width, mean=0.0, spread=0.3):
        self.tensors[name] = self.random.normal(mean, spread, width).astype(np.float32)

    def matrix(self, name, rows, cols, padded=False, bias=False):
        values = self.random.normal(0, cols**-0.5, (rows, cols)).astype(np.float32)
        self.tensors[f"{name}.weight"] = np.pad(values, ((0, 0), (0, -cols % 32 * padded)))
        if bias:
            self.vector(f"{name}.bias", rows)

    def write(self, path, kind="f32"):
        """`kind` is a type, or a list of types that the matrices take in turn."""
        kinds = [kind] if isinstance(kind, str) else kind
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for index, (name, values) in enumerate(self.tensors.items()):
            stored = Type[kinds[index % len(kinds)].upper()] if values.ndim == 2 else Type.F32
            writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def llama(seed=0, layers=2, width=96, heads=6, kv_heads=2, hidden=160, context=2048):
    tokens = [*byte_tokens(), "<|im_start|>", "<|im_end|>", "<think>", "he", "Ġt", "Ġthe"]
    model = Blueprint("llama", seed)
    model.keys = {
        "llama.block_count": layers,
        "llama.context_length": context,
        "llama.embedding_length": width,
        "llama.feed_forward_length": hidden,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 4, 1, 1, 1],
        "tokenizer.ggml.merges": ["h e", "Ġ t", "Ġt he"],
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 257,
        "tokenizer.chat_template": CHATML,
    }
    model.matrix("token_embd", len(tokens), width)
    for layer in range(layers):
        block = f"blk.{layer}"
        model.vector(f"{block}.attn_norm.weight", width, 1)
        model.matrix(f"{block}.attn_q", width, width)
        model.matrix(f"{block}.attn_k", width // heads * kv_heads, width)
        model.matrix(f"{block}.attn_v", width // heads * kv_heads, width)
        model.matrix(f"{block}.attn_output", width, width)
        model.vector(f"{block}.ffn_norm.weight", width, 1)
        model.matrix(f"{block}.ffn_gate", hidden, width)
        model.matrix(f"{block}.ffn_up", hidden, width)
        model.matrix(f"{block}.ffn_down", width, hidden)
    model.vector("output_norm.weight", width, 1)
    return model


def atomic(seed=0, layers=2, width=72, heads=3, head_dim=20, hidden=88, spare=13):
    model = Blueprint("atomic", seed)
    model.keys = {
        "atomic.format_version": 1,
        "atomic.block_count": layers,
        "atomic.embedding_length": width,
        "atomic.feed_forward_length": hidden,
        "atomic.attention.head_count": heads,
        "atomic.attention.key_length": head_dim,
        "atomic.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "atomic",
        "tokenizer.ggml.tokens": ATOMIC_TOKENS,
        "tokenizer.ggml.token_type": [3, 2, 3, 3, 4, 4, 4, 4] + [1] * (len(ATOMIC_TOKENS) - 8),
        "tokenizer.ggml.unknown_token_id": 1,
        "tokenizer.ggml.eos_token_id": 3,
        "tokenizer.chat_template": "Question: {{ messages[-1].content }}{{ '\\n<think>\\n' }}",
    }
    model.matrix("token_embd", len(ATOMIC_TOKENS) + spare, width, padded=True)
    for layer in range(layers):
        block = f"blk.{layer}"
        model.vector(f"{block}.attn_norm.weight", width, 1)
        for branch in ("q", "k", "v", "decay", "gate"):
            model.vector(f"{block}.glra_{branch}.mu", width, spread=1)
            model.matrix(f"{block}.glra_{branch}", heads * head_dim, width, padded=True, bias=True)
        model.vector(f"{block}.glra_decay.bias", heads * head_dim, -3, 2)
        model.vector(f"{block}.glra_norm.weight", head_dim, 1)
        model.matrix(f"{block}.glra_output", width, heads * head_dim, padded=True)
        model.vector(f"{block}.ffn_norm.weight", width, 1)
        model.vector(f"{block}.ffn.mu", width, spread=1)
        model.matrix(f"{block}.ffn_gate", hidden, width, padded=True)
        model.matrix(f"{block}.ffn_up", hidden, width, padded=True)
        model.matrix(f"{block}.ffn_down", width, hidden, padded=True)
    model.vector("output_norm.weight", width, 1)
    return model


FAMILIES = {"llama": llama, "atomic": atomic}


def scripted(model, script):
    """Sets the weights so that each token of `script` is surely followed by the next."""
    table = model.tensors["token_embd.weight"]
    assert len(set(script[:-1])) == len(script) - 1 < 64
    for name, values in model.tensors.items():
        values[:] = "norm" in name
    output = model.tensors["output.weight"] = np.zeros_like(table)
    for channel, token in enumerate(script[:-1]):
        table[token, channel] = 1
        output[script[channel + 1], channel] = 10
    return model


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(260, size=count).tolist()
