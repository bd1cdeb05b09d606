"""Compares a converted model with the PyTorch model of its checkpoint."""

import numpy as np

from atomic.convert import fp8
from atomic.convert.divergence import Divergence
from atomic.errors import ModelError
from atomic.model import Model
from atomic.models import Checkpoint, Reference

_TOKENS = 256
TEXT = """\
A river rises in the hills, gathers the water of many streams, and slows as it nears the sea. The
towns along it grew where it could be crossed, first by ferry and later by bridge. In dry summers
the boats carried half a load, and the price of grain went up in every market downstream.

Question: A cyclist rides at 18 km/h for 4 hours. How far does she go?
The distance is the speed times the time, so it is 18 * 4 = 72 km.

def mean(values):
    if not values:
        raise ValueError("no values")
    return sum(values) / len(values)

To bake bread, mix flour, water, salt and yeast, let the dough rise until it has doubled in size,
shape it, and put it in a hot oven for about 40 minutes.
"""


def has_tokenizer(model: Model) -> bool:
    try:
        return model.tokenizer is not None
    except ModelError:
        return False


def sample_ids(model: Model) -> list[int]:
    if has_tokenizer(model):
        ids = model.tokenizer.vocabulary.with_bos(model.tokenizer.encode(TEXT))
    else:
        ids = np.random.default_rng(0).integers(model.engine.plan.vocabulary, size=_TOKENS).tolist()
    return ids[: min(_TOKENS, model.engine.context or _TOKENS)]


def in_transformers(checkpoint: Checkpoint) -> Reference:
    import torch
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        AutoConfig,
    )
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    config = AutoConfig.from_pretrained(checkpoint.config.path)
    if quantized := getattr(config, "quantization_config", None):
        quantized["dequantize"] = True
        if quantized.get("quant_method") == fp8.METHOD:  # the checkpoint gives floats already
            del config.quantization_config
    given = checkpoint.config.section("text_config").values or checkpoint.config.values
    if "vocab_size" in given:  # an adapter may have added tokens
        config.get_text_config().vocab_size = given["vocab_size"]
    kind = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    kind = kind or MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    model = kind.from_pretrained(
        None,
        config=config if isinstance(config, kind.config_class) else config.get_text_config(),
        state_dict={
            name: torch.tensor((t.read_bytes or t.read)()).reshape(t.shape)
            for name, t in checkpoint.tensors.items()
        },
        dtype=torch.float32,
    )
    return lambda ids: model(ids).logits


def compare(model: Model, reference: Reference) -> Divergence:
    import torch

    ids = sample_ids(model)
    with torch.inference_mode():
        expected = reference(torch.tensor([ids]))[0].numpy()
        if short := model.engine.plan.short_context:  # one call takes one set of factors
            expected[:short] = reference(torch.tensor([ids[:short]]))[0].numpy()
    divergence = Divergence()
    divergence.add_logits(expected, model.session().feed(ids, all_logits=True))
    return divergence
