"""A GGUF file's model in PyTorch, with FP32 weights and with state kept between calls."""

import inspect
from importlib.util import find_spec
from typing import Any

import gguf
import torch
from torch import Tensor
from torch.nn import functional

from atomic import platform
from atomic.models.atomic import BRANCHES
from atomic.models.pytorch import glra
from atomic.store.gguf import GGUF

_BATCH_TOKENS = 512  # as in llama.cpp, so that a long prompt's memory is bounded
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # by release and by family


def _step(q: Tensor, k: Tensor, v: Tensor, z: Tensor, state: Tensor) -> Tensor:
    """One token of [1, head, channel]. The state, [head, key, value], changes in place."""
    state.mul_(torch.sigmoid(-z[0, :, :, None])).addcmul_(k[0, :, :, None], v[0, :, None, :])
    return torch.bmm(q.transpose(0, 1), state).transpose(0, 1)


def _chunked(q: Tensor, k: Tensor, v: Tensor, z: Tensor, state: Tensor) -> Tensor:
    """As `_step`, for [token, head, channel]."""
    log_decay = -functional.softplus(z)
    fresh = glra.chunked(q[None], k[None], v[None], log_decay[None])[0]
    from_start = log_decay.cumsum(0).exp()
    earlier = torch.einsum("thk,hkv->thv", q * from_start, state)
    to_end = functional.pad(log_decay[1:], (0, 0, 0, 0, 0, 1)).flip(0).cumsum(0).flip(0).exp()
    state.mul_(from_start[-1, :, :, None]).add_(torch.einsum("thk,thv->hkv", k * to_end, v))
    return fresh + earlier


class Atomic:
    """The recurrent step for one token, and the chunked form for more."""

    def __init__(self, file: GGUF) -> None:
        self._layers = file.count("atomic.block_count")
        self._epsilon = file.positive("atomic.attention.layer_norm_rms_epsilon")
        self._width = file.count("atomic.embedding_length")
        heads, head_dim = (
            file.count(f"atomic.attention.{key}") for key in ("head_count", "key_length")
        )
        self._heads = heads, head_dim
        columns = {
            "glra_output": heads * head_dim,
            "ffn_down": file.count("atomic.feed_forward_length"),
        }
        self._weights: dict[str, Tensor] = {}
        for name, tensor in file.tensors.items():
            stored = tensor.stored().reshape(*tensor.shape[:-1], -1)
            values = gguf.dequantize(stored, gguf.GGMLQuantizationType(tensor.type.number))
            if values.ndim == 2:  # without the file's padding
                values = values[:, : columns.get(name.split(".")[-2], self._width)]
            weight = torch.from_numpy(values.copy())
            self._weights[name] = weight.sigmoid() if name.endswith(".mu") else weight
        platform.let_go(file.data, 0, len(file.data))
        self._output = "output" if "output.weight" in self._weights else "token_embd"
        self.vocabulary = len(self._weights["token_embd.weight"])
        self.weight_bytes: int | None = sum(weight.nbytes for weight in self._weights.values())
        self.reset()

    def reset(self) -> None:
        heads, head_dim = self._heads
        self._states = [torch.zeros(heads, head_dim, head_dim) for _ in range(self._layers)]
        self._previous: dict[str, Tensor] = {}  # the last row of each norm's result

    def _linear(self, x: Tensor, name: str) -> Tensor:
        weights = self._weights
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, [x.shape[-1]], self._weights[f"{name}.weight"], self._epsilon)

    def _shifts(self, x: Tensor, norm: str, mixes: list[str]) -> list[Tensor]:
        n = self._norm(x, norm)
        before = self._previous[norm] if norm in self._previous else torch.zeros(1, self._width)
        self._previous[norm] = n[-1:]
        if len(n) > 1:
            before = torch.cat([before, n[:-1]])
        return [torch.lerp(before, n, self._weights[f"{mix}.mu"]) for mix in mixes]

    def _block(self, x: Tensor, block: str, state: Tensor) -> Tensor:
        names = [f"{block}.glra_{branch}" for branch in BRANCHES]
        q, k, v, z, gate = (
            self._linear(shifted, name).view(-1, *self._heads)
            for shifted, name in zip(
                self._shifts(x, f"{block}.attn_norm", names), names, strict=True
            )
        )
        recalled = (_step if len(x) == 1 else _chunked)(q, k, v, z, state)
        gated = self._norm(recalled, f"{block}.glra_norm") * gate.sigmoid()
        x = x + self._linear(gated.flatten(1), f"{block}.glra_output")
        (f,) = self._shifts(x, f"{block}.ffn_norm", [f"{block}.ffn"])
        gate, up = self._linear(f, f"{block}.ffn_gate"), self._linear(f, f"{block}.ffn_up")
        return x + self._linear(functional.silu(gate) * up, f"{block}.ffn_down")

    @torch.inference_mode()
    def feed(self, ids: list[int]) -> Tensor:
        for start in range(0, len(ids), _BATCH_TOKENS):
            x = self._weights["token_embd.weight"][torch.tensor(ids[start : start + _BATCH_TOKENS])]
            for layer, state in enumerate(self._states):
                x = self._block(x, f"blk.{layer}", state)
        return self._linear(self._norm(x[-1], "output_norm"), self._output)


class Transformers:
    """Whatever `transformers` builds from the file."""

    def __init__(self, file: GGUF) -> None:
        if not find_spec("accelerate"):  # which its GGUF reader asks for
            raise ModuleNotFoundError(name="accelerate")
        from transformers import AutoConfig, AutoModelForCausalLM

        folder, source = file.path.parent, {"gguf_file": file.path.name, "local_files_only": True}
        # Its reader takes the vocabulary from a tokenizer, and leaves GPT-2's positions at 1,024.
        config = AutoConfig.from_pretrained(folder, **source)
        config.vocab_size = self.vocabulary = file.tensor("token_embd.weight").shape[0]
        if positions := file.tensors.get("position_embd.weight"):
            config.max_position_embeddings = positions.shape[0]
        self._model = AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=torch.float32, **source
        )
        parameters = inspect.signature(self._model.forward).parameters
        self._cache_name = next(name for name in _CACHE_NAMES if name in parameters)
        weights = list(self._model.parameters())
        if any(weight.dtype != torch.float32 for weight in weights):
            raise ValueError("transformers did not make its weights FP32")
        self.weight_bytes: int | None = sum(weight.nbytes for weight in weights)
        self.reset()

    def reset(self) -> None:
        self._cache: dict[str, Any] = {}

    @torch.inference_mode()
    def feed(self, ids: list[int]) -> Tensor:
        for start in range(0, len(ids), _BATCH_TOKENS):
            batch = torch.tensor([ids[start : start + _BATCH_TOKENS]])
            out = self._model(batch, use_cache=True, logits_to_keep=1, **self._cache)
            self._cache = {self._cache_name: out[self._cache_name]}
        logits: Tensor = out.logits[0, -1]
        return logits
