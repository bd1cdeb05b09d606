"""Random encoders as sentence-transformers saves them, with what transformers computes."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

from support import checkpoints

_SIZES = {
    "vocab_size": 509,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "max_position_embeddings": 302,
}
_DECODER = {"num_key_value_heads": 1, "head_dim": 48}
_GEMMA = {
    "use_bidirectional_attention": True,
    "sliding_window": 40,
    "query_pre_attn_scalar": 48,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_ROBERTA = {"type_vocab_size": 1, "pad_token_id": 1}
# The class in transformers, its settings, and the pooling.
KINDS = {
    "bert": ("BertModel", {}, "mean"),
    "narrow-bert": ("BertModel", {"hidden_size": 78, "num_attention_heads": 3}, "cls"),
    "xlm-roberta": ("XLMRobertaModel", _ROBERTA, "cls"),
    "nomic": ("NomicBertModel", {}, "mean"),
    "gemma": ("Gemma3TextModel", _DECODER | _GEMMA, "mean"),
    "qwen3": ("Qwen3Model", _DECODER, "lasttoken"),
    "bert-reranker": ("BertForSequenceClassification", {"num_labels": 1}, None),
    "roberta-reranker": ("RobertaForSequenceClassification", _ROBERTA | {"num_labels": 1}, None),
    "qwen3-reranker": ("Qwen3ForCausalLM", _DECODER, None),
}
EMBEDDERS = [name for name, (*_, pooling) in KINDS.items() if pooling]
RERANKERS = [name for name in KINDS if name not in EMBEDDERS]


def _word_piece():
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    letters = "abcdefghijklmnopqrstuvwxyz0123456789.,?"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{each}" for each in letters)]
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.add_special_tokens(tokens[:4])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def _byte_pairs(kind):
    from tokenizers import Tokenizer, processors

    parts = json.loads(checkpoints.bpe_tokenizer().to_str())
    for word in ("yes", "no"):
        parts["model"]["vocab"].setdefault(word, len(parts["model"]["vocab"]))
    tokenizer = Tokenizer.from_str(json.dumps(parts))
    if "roberta" in kind:  # its pad token, 1, takes no position
        tokenizer.post_processor = processors.RobertaProcessing(*[("<|im_start|>", 0)] * 2)
    elif kind != "qwen3-reranker":
        closing = [("<|im_end|>", 1)]
        tokenizer.post_processor = processors.TemplateProcessing("$A <|im_end|>", None, closing)
    return tokenizer


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


class Saved:
    def __init__(self, folder, kind):
        import transformers

        name, settings, self.pooling = KINDS[kind]
        build = getattr(transformers, name)
        self.kind, self.folder, self.dense = kind, folder / kind, []
        self.model = checkpoints.randomize(build(build.config_class(**_SIZES | settings)), 0)
        for part, values in self.model.named_parameters():
            if kind == "gemma" and "norm" in part:  # it adds 1 to these
                values.data -= 1
        self.model.save_pretrained(self.folder)
        self.tokenizer = _word_piece() if name.startswith(("Bert", "Nomic")) else _byte_pairs(kind)
        self.tokenizer.save(str(self.folder / "tokenizer.json"))
        if self.pooling:
            self._save_modules()

    def _save_modules(self):
        width = self.model.config.hidden_size
        modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
        pooling = {"embedding_dimension": width, "pooling_mode": self.pooling}
        write_json(self.folder / "1_Pooling/config.json", pooling)
        layers = [(width, 96, "activation.Tanh"), (96, 40, "linear.Identity")]
        for number, (columns, rows, activation) in enumerate(layers * (self.kind == "gemma"), 2):
            linear, folder = torch.nn.Linear(columns, rows, number == 2), f"{number}_Dense"
            config = {"in_features": columns, "out_features": rows, "bias": number == 2}
            config["activation_function"] = f"torch.nn.modules.{activation}"
            write_json(self.folder / folder / "config.json", config)
            tensors = {f"linear.{name}": values for name, values in linear.state_dict().items()}
            save_file(tensors, self.folder / folder / "model.safetensors")
            self.dense += [linear, getattr(torch.nn, activation.partition(".")[2])()]
            modules.append(("Dense", folder))
        modules += [("Normalize", "9_Normalize")] * (self.kind != "nomic")
        listed = [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(modules)
        ]
        write_json(self.folder / "modules.json", listed)

    @torch.inference_mode()
    def vector(self, ids):
        states = self.model(torch.tensor([ids])).last_hidden_state[0]
        pooled = {"mean": states.mean(0), "cls": states[0], "lasttoken": states[-1]}[self.pooling]
        vector = torch.nn.Sequential(*self.dense)(pooled).numpy()
        return vector if self.kind == "nomic" else vector / np.linalg.norm(vector)

    @torch.inference_mode()
    def score(self, query, document, template=""):
        if template:
            ids = self.tokenizer.encode(template.format(query=query, document=document)).ids
            answers = [self.tokenizer.token_to_id(word) for word in ("yes", "no")]
            return self.model(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[0].item()
        pair = self.tokenizer.encode(query, document)
        types = torch.tensor([pair.type_ids])
        return self.model(torch.tensor([pair.ids]), token_type_ids=types).logits.sigmoid().item()


def cosines(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
