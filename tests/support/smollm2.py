"""The published SmolLM2 models, in every form that the tests compare."""

import functools
import subprocess

from filelock import FileLock

from atomic.convert.conversion import convert


class SmolLM2:
    def __init__(self, size, folder):
        self.name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def file(self, kind):
        path = self.folder / f"{kind}.gguf"
        with FileLock(path.with_suffix(".making")):
            if not path.exists():
                convert(self.name, path, kind)
        return path

    def quantized_by(self, llama_quantize, kind):
        path = self.folder / f"llama-quantize-{kind}.gguf"
        with FileLock(path.with_suffix(".making")):
            if not path.exists():
                command = [llama_quantize, self.file("f16"), path, kind, "2"]
                subprocess.run(command, check=True, capture_output=True)
        return path

    @functools.cached_property
    def pytorch(self):
        import torch
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)

    @functools.cached_property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.name)
