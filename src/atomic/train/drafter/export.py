"""Writes a trained drafter as a GGUF file that needs nothing of the model but its hidden states."""

from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from atomic.models import drafter
from atomic.plan import round_up
from atomic.store import files
from atomic.train.drafter.network import EPSILON, Network
from atomic.train.drafter.tables import Table
from atomic.train.parameters import Parameters

_ROWS_AT_ONCE = 4096


class Target(NamedTuple):
    """The model that a drafter is for, which it knows by its hidden states over a few tokens."""

    name: str
    kind: str
    probe: "array[int]"
    hidden: NDArray[np.float32]


def _quantized(matrix: Tensor) -> NDArray[np.uint8]:
    padding = (0, 0), (0, round_up(matrix.shape[1]) - matrix.shape[1])
    return gguf.quantize(np.pad(matrix.numpy(), padding), Type.Q8_0)


def _folded(table: Table, project: Callable[[Tensor], Tensor]) -> NDArray[np.uint8]:
    parts = np.array_split(np.arange(table.count), table.count // _ROWS_AT_ONCE + 1)
    return np.concatenate([_quantized(project(torch.tensor(table.rows(part)))) for part in parts])


@torch.no_grad()
def export(path: Path, network: Network, parameters: Parameters, target: Target) -> None:
    scale, bias = 1 / network.deviation, -network.mean / network.deviation
    listed = torch.tensor(network.outputs.rows(network.shortlist))
    gains, gain_biases = network.gains(parameters)
    gate, up = parameters["matrix.gate_up"].chunk(2)
    units, width = gate.shape
    matrices = {
        "from_model": parameters["matrix.from_model"],
        "from_self": parameters["matrix.from_self"],
        "blk.0.ffn_gate": gate,
        "blk.0.ffn_up": up,
        "blk.0.ffn_down": parameters["matrix.down"],
        "output": torch.cat([network.output_rows(parameters, listed), gains]),
    }
    quantized = {key: _quantized(matrix) for key, matrix in matrices.items()} | {
        "token_embd": _folded(network.embeddings, lambda x: x @ parameters["matrix.from_token"].T),
        "unlisted": _folded(network.outputs, lambda x: network.output_rows(parameters, x)),
    }
    floats = {
        "standardize.weight": scale,
        "standardize.bias": bias,
        "blk.0.ffn_norm.weight": torch.ones(width),
        "output_norm.weight": torch.ones(width),
        "output.bias": torch.cat([network.biases(parameters, network.shortlist), gain_biases]),
        "unlisted.bias": parameters["logit.tokens"][-1:],
        "probe": torch.tensor(target.hidden) * scale + bias,
    }
    keys: dict[str, Any] = {
        "format_version": drafter.FORMAT_VERSION,
        "target.name": target.name.encode(errors="replace").decode(),
        "target.kind": target.kind,
        "training_tokens": network.tokens,
        "block_count": 1,
        "embedding_length": width,
        "feed_forward_length": units,
        "attention.layer_norm_rms_epsilon": EPSILON,
        "shortlist": network.shortlist.tolist(),
        "probe_tokens": target.probe.tolist(),
    }
    with files.replacing(path) as temporary:
        writer = gguf.GGUFWriter(temporary, drafter.ARCHITECTURE)
        for key, value in keys.items():
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{drafter.ARCHITECTURE}.{key}", value, kind)
        for key, codes in quantized.items():
            writer.add_tensor(f"{key}.weight", codes, raw_dtype=Type.Q8_0)
        for key, values in floats.items():
            writer.add_tensor(key, values.detach().numpy())
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
