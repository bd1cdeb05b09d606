"""Each family's reference implementation, with random weights, saved as its users hold it."""

import warnings

import torch

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.conversion import convert
from atomic.convert.random_weights import RandomCheckpoint
from atomic.models import rwkv7
from support import checkpoints, families, tiny

IDS = tiny.ids(70)


def _save_rwkv(path, config):
    class Recording(RandomCheckpoint):
        def stand_in(self, name, shape):
            stored = super().stand_in(name, shape)
            values = torch.tensor(stored.read()) - 0.5 * name.endswith(("0", "bias"))
            held[name] = values[None, None] if values.ndim == 1 and "ln" not in name else values
            return stored

    held = {}
    rwkv7.map_weights(Recording("rwkv7", config))
    torch.save(held, path)
    return rwkv7.FAMILY.reference(Checkpoint(str(path)))


def save(folder, config):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    kind = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    model = checkpoints.randomize(kind.from_config(AutoConfig.for_model(**config)), 0)
    for name, values in model.state_dict().items():
        if name.endswith(("expert_bias", "correction_bias", "conv1d.weight", "conv.weight")):
            values.normal_(0, 0.4)
        elif name.endswith(("A_log", "dt_bias", "dt_proj.bias")):  # memories of many tokens
            values.normal_(-1, 0.7)
        elif (
            "norm" in name
            and "linear_attn" not in name
            and config["model_type"].startswith(("gemma3", "qwen3_5"))
        ):
            values -= 1  # these add 1 to it
        elif name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            values.uniform_(0.5, 1.5)
        elif name.endswith("q_norm.weight") and config["model_type"].startswith("gemma4"):
            values *= len(values) ** -0.5  # which it does not scale its scores by
        elif values.ndim == 3:
            values.normal_(0, values.shape[2] ** -0.5)
    model.save_pretrained(folder)
    return model


class Reference:
    def __init__(self, folder, config):
        self.folder, self.gguf = folder, folder / "f32.gguf"
        is_rwkv = config["model_type"] == "rwkv7"
        self.source = folder / "model.pth" if is_rwkv else folder
        with warnings.catch_warnings(action="ignore"):  # that it has no tokenizer
            model = (_save_rwkv if is_rwkv else save)(self.source, config)
            self.logits = checkpoints.logits_of(model, IDS)
            self.one_pass = self.logits.copy()  # LongRoPE takes its long factors throughout
            if short := config.get("original_max_position_embeddings"):
                self.logits[:short] = checkpoints.logits_of(model, IDS[:short])
            convert(str(self.source), self.gguf, "f32")


def of(folder, family, **changes):
    return Reference(folder, families.CONFIGS[family] | changes)
