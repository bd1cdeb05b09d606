"""What each part of the drafter adds: `python -m bench.scripts.drafter_parts MODEL FOLDER`.

Small drafters learn from the replies that `atomic train --draft-for MODEL -o FOLDER` left, each
without one part. They are scored on other replies, by how often they name the model's likeliest
token, given the right tokens before it.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

import torch

from atomic.store.gguf import GGUF
from atomic.train import machine
from atomic.train.drafter import shards
from atomic.train.drafter.network import Batch, Network, statistics
from atomic.train.drafter.run import BATCH_TOKENS, learning_rate, taken
from atomic.train.optimizer import Optimizer
from atomic.train.parameters import Parameters

_HELD_OUT = 2  # files of replies
_DEPTH = 3

_Removal = Callable[[Batch], Batch]


def _without_inner_state(batch: Batch) -> Batch:
    batch.hidden[:, : batch.hidden.shape[1] // 2] = 0
    return batch


_FROM_BATCH: dict[str, _Removal] = {
    "the state at three quarters": _without_inner_state,
    "the model's candidates": lambda batch: batch._replace(model_cues=batch.model_cues * 0),
    "the text's cues": lambda batch: batch._replace(text_cues=batch.text_cues * 0),
}
_FROM_PARAMETERS = {"the feed-forward block": "matrix.down", "its own state": "matrix.from_self"}
_PARTS = "nothing", *_FROM_BATCH, *_FROM_PARAMETERS, "the loss of the stand-in"


def _learnt(network: Network, paths: Sequence[Path], steps: int, part: str) -> Parameters:
    parameters, replies = network.initial(0), shards.shuffled(paths, Random(0))
    if part in _FROM_PARAMETERS:
        parameters[_FROM_PARAMETERS[part]].zero_()
    learning = {k: v for k, v in parameters.items() if k != _FROM_PARAMETERS.get(part)}
    optimizer = Optimizer(learning, torch.float32)
    with machine.workers(1) as pool:
        for step in range(1, steps + 1):
            own = {name: value.detach().requires_grad_() for name, value in learning.items()}
            batch = network.batch(taken(replies, BATCH_TOKENS))
            batch = _FROM_BATCH.get(part, lambda same: same)(batch)
            options = {"likeness": 0} if part == _PARTS[-1] else {}
            loss = network.loss(parameters | own, batch, **options)
            gradients = dict(zip(own, torch.autograd.grad(loss, list(own.values())), strict=True))
            optimizer.step(gradients, learning_rate(step, 1 - (step - 1) / steps), step, pool)
    return parameters


@torch.no_grad()
def _accuracy(
    network: Network, paths: Sequence[Path], parameters: Parameters, part: str
) -> list[float]:
    right, rows = torch.zeros(_DEPTH), torch.zeros(_DEPTH)
    for shard in map(shards.read, paths):
        for index in range(len(shard["lengths"])):
            batch = network.batch([shards.reply_of(shard, index)])
            batch = _FROM_BATCH.get(part, lambda same: same)(batch)
            for depth, scores in enumerate(network.scores(parameters, batch, [1] * _DEPTH)[0]):
                right[depth] += (scores[:, :-1].argmax(1) == batch.targets[:, 0])[depth:].sum()
                rows[depth] += len(scores[depth:])
    return (right / rows).tolist()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.scripts.drafter_parts")
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--without", action="append", choices=_PARTS, help="default: each")
    parser.add_argument("--files", type=int, default=12, metavar="N", help="to learn from")
    parser.add_argument("--steps", type=int, default=100, metavar="N")
    flags = parser.parse_args(arguments)
    paths = shards.paths_in(flags.folder)[: flags.files + _HELD_OUT]
    paths, held_out = paths[:-_HELD_OUT], paths[-_HELD_OUT:]
    network = Network(GGUF(flags.model), paths, statistics(paths), torch.float32, held_out)
    print(f"{network.tokens:,} tokens; right at draft tokens 1 to {_DEPTH}")
    for part in flags.without or _PARTS:
        shares = _accuracy(network, held_out, _learnt(network, paths, flags.steps, part), part)
        print(*(f"{share:6.1%}" for share in shares), f" without {part}", flush=True)


if __name__ == "__main__":
    main()
