"""FP8 checkpoints, against the floats that PyTorch makes of them."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import atomic
from atomic.convert.conversion import convert
from atomic.models.tensor_files import open_weights
from support import checkpoints


def quantized_folder(folder, block):
    """Returns the weights that the folder stands for."""
    checkpoints.llama_folder(folder)
    floats = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    stored, generator = dict(floats), torch.Generator().manual_seed(0)
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        rows, cols = floats[name].shape
        grid = (-(-rows // block[0]), -(-cols // block[1])) if block else ()
        scales = (0.01 + 0.01 * torch.rand(grid, generator=generator)).bfloat16()
        each = scales.float()
        if block:
            each = torch.kron(each, torch.ones(block))[:rows, :cols]
        stored[name] = (floats[name] / each).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        stored[name.replace("weight", "activation_scale")] = torch.tensor(0.3)
        floats[name] = stored[name].float() * each
    save_file(stored, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": block}
    checkpoints.edit_json(folder / "config.json", quantization_config=settings)
    return floats


@pytest.mark.parametrize("block", [None, [24, 40]])
def test_it_gives_the_file_of_its_floats(tmp_path, block):
    floats = quantized_folder(folder := tmp_path / "model", block)
    assert convert(str(folder), tmp_path / "fp8.gguf", "f32", verify=True).kl < 1e-5
    save_file(floats, folder / "model.safetensors")
    checkpoints.edit_json(folder / "config.json", quantization_config=None)
    convert(str(folder), tmp_path / "floats.gguf", "f32")
    assert (tmp_path / "fp8.gguf").read_bytes() == (tmp_path / "floats.gguf").read_bytes()


@pytest.mark.parametrize(("block", "cause"), [([8, 8], "do not fit"), ([0], "weight_block_size")])
def test_blocks_that_are_not_those_of_the_scales(tmp_path, block, cause):
    quantized_folder(tmp_path / "model", [24, 40])
    settings = {"quant_method": "fp8", "weight_block_size": block}
    checkpoints.edit_json(tmp_path / "model/config.json", quantization_config=settings)
    with pytest.raises(atomic.ModelError, match=cause):
        convert(str(tmp_path / "model"), tmp_path / "m.gguf", "f32")


def test_every_code(tmp_path):
    codes = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)
    save_file({"codes": codes}, path := tmp_path / "codes.safetensors")
    found = torch.tensor(open_weights(path)["codes"].read())
    torch.testing.assert_close(found, codes.float(), rtol=0, atol=0, equal_nan=True)
