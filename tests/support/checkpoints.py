"""Random checkpoints as people hold them, with the PyTorch models that they came from."""

import json
from dataclasses import asdict

import numpy as np
import torch
from safetensors.torch import save_file

from atomic.models.atomic import AtomicConfig
from atomic.models.pytorch.atomic import AtomicLM
from support import tiny

PRESETS = {
    "nano": AtomicConfig(512, 128, 4, 4, 32, 344),
    "micro": AtomicConfig(4096, 256, 6, 8, 32, 688),
    "reasoning": AtomicConfig(512, 384, 8, 8, 48, 1024),
    "base": AtomicConfig(8192, 768, 12, 12, 64, 2048),
}
SMALL = AtomicConfig(300, 40, 2, 3, 12, 56)


def randomize(model, seed):
    """Fresh models have constant norms and zero biases, which would hide mistakes."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, values in model.named_parameters():
            if values.ndim == 2:
                values.normal_(0, values.shape[1] ** -0.5)
            elif name.endswith("w_g.bias"):
                values.normal_(-2, 2)
            else:
                values.normal_(name.endswith(".weight"), 1 if ".mu_" in name else 0.2)
    return model.eval()


def state_of(model):
    return {name: values.clone() for name, values in model.state_dict().items()}


def atomic_folder(folder, config=SMALL, seed=0):
    model = randomize(AtomicLM(config), seed)
    folder.mkdir(exist_ok=True)
    unused = {"max_seq_len": 256, "dropout": 0.0, "decay_min": 0.01, "decay_max": 0.99}
    (folder / "config.json").write_text(json.dumps(asdict(config) | unused, indent=2))
    vocabulary = {text: token for token, text in enumerate(tiny.ATOMIC_TOKENS)}
    tokenizer = {"vocab": vocabulary, "special_tokens": tiny.ATOMIC_SPECIALS}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    save_file(state_of(model), folder / "model.safetensors")
    return model


def bpe_tokenizer(pre_tokenizer=None, **model_options):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    from support.texts import SAMPLES

    tokenizer = Tokenizer(models.BPE(**model_options))
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(SAMPLES, trainer)
    return tokenizer


def llama_folder(folder, seed=0, shard_size="1GB", dtype=torch.float32, tokenizer=None, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {
        "vocab_size": 509,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    model = randomize(LlamaForCausalLM(LlamaConfig(**shape | changes)), seed)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or bpe_tokenizer()).save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": tiny.CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits_of(model, ids):
    with torch.inference_mode():
        out = model(torch.tensor([ids]))
    return getattr(out, "logits", out)[0].numpy()


def kl(expected, actual):
    """Mean KL divergence, by PyTorch."""
    p, q = (torch.tensor(np.asarray(x)).double().log_softmax(-1) for x in (expected, actual))
    return torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
