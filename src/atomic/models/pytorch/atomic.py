"""The ATOMIC architecture of UnikAI Lab in PyTorch, with its tensor names: the reference."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from atomic.models.atomic import AtomicConfig
from atomic.models.pytorch import glra


def _shift(mu: Tensor, x: Tensor) -> Tensor:
    """Mixes each token of [batch, time, width] with the one before it."""
    mix = torch.sigmoid(mu)
    return mix * x + (1 - mix) * functional.pad(x, (0, 0, 1, 0))[:, :-1]


def _mu(config: AtomicConfig) -> nn.Parameter:
    return nn.Parameter(torch.zeros(config.d_model))


class GLRA(nn.Module):
    """Gated linear recurrent attention."""

    recurrence = staticmethod(glra.chunked)

    def __init__(self, config: AtomicConfig) -> None:
        super().__init__()
        self.heads = (config.n_heads, config.d_head)
        inner = config.n_heads * config.d_head
        self.mu_q, self.mu_k, self.mu_v, self.mu_g, self.mu_r = (_mu(config) for _ in range(5))
        self.w_q, self.w_k, self.w_v = (
            nn.Linear(config.d_model, inner, config.bias) for _ in range(3)
        )
        self.w_g, self.w_r = (nn.Linear(config.d_model, inner) for _ in range(2))
        self.w_o = nn.Linear(inner, config.d_model, config.bias)
        self.head_norm = nn.RMSNorm(config.d_head, config.rms_norm_eps)

    def forward(self, n: Tensor) -> Tensor:
        q = self.w_q(_shift(self.mu_q, n)).unflatten(-1, self.heads)
        k = self.w_k(_shift(self.mu_k, n)).unflatten(-1, self.heads)
        v = self.w_v(_shift(self.mu_v, n)).unflatten(-1, self.heads)
        z = self.w_g(_shift(self.mu_g, n)).unflatten(-1, self.heads)
        u = self.head_norm(self.recurrence(q, k, v, -functional.softplus(z))).flatten(-2)
        out: Tensor = self.w_o(u * torch.sigmoid(self.w_r(_shift(self.mu_r, n))))
        return out


class FeedForward(nn.Module):
    def __init__(self, config: AtomicConfig) -> None:
        super().__init__()
        self.mu_ffn = _mu(config)
        self.w_gate = nn.Linear(config.d_model, config.d_ffn, config.bias)
        self.w_up = nn.Linear(config.d_model, config.d_ffn, config.bias)
        self.w_down = nn.Linear(config.d_ffn, config.d_model, config.bias)

    def forward(self, n: Tensor) -> Tensor:
        f = _shift(self.mu_ffn, n)
        out: Tensor = self.w_down(functional.silu(self.w_gate(f)) * self.w_up(f))
        return out


class Block(nn.Module):
    def __init__(self, config: AtomicConfig) -> None:
        super().__init__()
        self.ln_1 = nn.RMSNorm(config.d_model, config.rms_norm_eps)
        self.glra = GLRA(config)
        self.ln_2 = nn.RMSNorm(config.d_model, config.rms_norm_eps)
        self.ffn = FeedForward(config)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.glra(self.ln_1(x))
        out: Tensor = x + self.ffn(self.ln_2(x))
        return out


class Backbone(nn.Module):
    def __init__(self, config: AtomicConfig) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(config.vocab_size, config.d_model)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.n_layers)))
        self.ln_f = nn.RMSNorm(config.d_model, config.rms_norm_eps)

    def forward(self, ids: Tensor) -> Tensor:
        out: Tensor = self.ln_f(self.blocks(self.embeddings(ids)))
        return out


class AtomicLM(nn.Module):
    """Token ids [batch, time] to logits [batch, time, vocabulary]."""

    def __init__(self, config: AtomicConfig) -> None:
        super().__init__()
        self.model = Backbone(config)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embeddings.weight

    def forward(self, ids: Tensor) -> Tensor:
        out: Tensor = self.lm_head(self.model(ids))
        return out
