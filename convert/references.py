"""The PyTorch models that conversions are verified against."""

import contextlib
import io
import os
from typing import TYPE_CHECKING

from atomic.convert.checkpoint import Checkpoint

if TYPE_CHECKING:
    from atomic.convert.verify import Reference


def in_transformers(checkpoint: Checkpoint) -> "Reference":
    import torch
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    config = AutoConfig.from_pretrained(checkpoint.config.path)
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = kind.from_pretrained(
        None,
        config=config if isinstance(config, kind.config_class) else config.get_text_config(),
        state_dict={name: torch.tensor(t.read()) for name, t in checkpoint.tensors.items()},
        dtype=torch.float32,
    )
    return lambda ids: model(ids).logits


def in_rwkv(checkpoint: Checkpoint) -> "Reference":
    os.environ["RWKV_V7_ON"], os.environ["RWKV_JIT_ON"] = "1", "0"  # read as it is imported
    with contextlib.redirect_stdout(io.StringIO()):
        from rwkv.model import RWKV

        model = RWKV(str(checkpoint.weight_files[0].with_suffix("")), "cpu fp32")
    return lambda ids: model.forward(ids[0].tolist(), None, full_output=True)[0][None]
