"""Random LoRA adapters, as PEFT and llama.cpp store them, written without PyTorch."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file


def factors(rows, cols, rank, rng):
    """A and B, whose product is a third as large as a random matrix of that shape."""
    a, b = rng.normal(0, cols**-0.5, (rank, cols)), rng.normal(0, rank**-0.5 / 3, (rows, rank))
    return a.astype(np.float32), b.astype(np.float32)


def write_peft(folder, shapes, rank=4, seed=0, extra=None, **settings):
    """`shapes` has the (rows, columns) of each module."""
    rng, tensors = np.random.default_rng(seed), dict(extra or {})
    for module, shape in shapes.items():
        a, b = factors(*shape, rank, rng)
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    folder.mkdir(exist_ok=True)
    named = {f"base_model.model.{name}": values for name, values in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    return folder


def write_gguf(path, architecture, tensors, alpha=0.0, kind="f32", **keys):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_float32("adapter.lora.alpha", alpha)
    for key, value in ({"adapter.type": "lora"} | keys).items():
        (writer.add_array if isinstance(value, list) else writer.add_string)(key, value)
    for name, values in tensors.items():
        own = gguf.GGMLQuantizationType[kind.upper() if values.shape[-1] % 32 == 0 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def for_every_matrix(path, plan, rank=4, seed=0):
    """A GGUF adapter for the layers of a loaded model."""
    rng, tensors = np.random.default_rng(seed), {}
    for name in sorted(name for name in plan.multiplied_tensors if name.startswith("blk.")):
        *stack, rows, cols = (1, *plan.file.tensors[name].shape)[-3:]
        pairs = [factors(rows, cols, rank, rng) for _ in range(stack[0] if stack else 1)]
        for part, values in zip("ab", zip(*pairs, strict=True), strict=True):
            tensors[f"{name}.lora_{part}"] = np.stack(values) if len(values) > 1 else values[0]
    return write_gguf(path, plan.file.architecture, tensors)
