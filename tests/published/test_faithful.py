"""On a quantized file, we lie no further from PyTorch than llama.cpp does."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import atomic
from atomic.bench.perplexity import chunks_of
from support import corpus
from support.checkpoints import kl, logits_of

CONTEXT, CHUNKS = 256, 16  # of each text
MIXES = ["q6_k", "q5_k_m", "q4_k_m", "q4_k_s", "iq4_xs", "iq4_nl", "q3_k_m", "q2_k"]


@pytest.mark.native_peer
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_divergence_beside_llama_cpp(smollm2, llama_cpp, size):
    from llama_cpp import Llama

    smol, engines = smollm2(size), {}
    for kind in ("q8_0", "q4_0", "q4_1"):
        path = smol.quantized_by(llama_cpp("llama-quantize"), kind)
        peer = Llama(str(path), n_ctx=CONTEXT, logits_all=True, n_threads=2, verbose=False)
        engines[kind] = atomic.load(path), peer

    divergences = {kind: [] for kind in engines}
    for name in corpus.NAMES:
        chunks = chunks_of(engines["q8_0"][0], corpus.text(name), CONTEXT)
        for ids in chunks[:: len(chunks) // CHUNKS][:CHUNKS]:
            expected = logits_of(smol.pytorch, ids)
            for kind, (model, peer) in engines.items():
                peer.reset()
                peer.eval(ids)
                ours = model.session().feed(ids, all_logits=True)
                divergences[kind].append([kl(expected, ours), kl(expected, peer.scores[:CONTEXT])])

    means = {kind: np.mean(pairs, axis=0) for kind, pairs in divergences.items()}
    for kind, (ours, theirs) in means.items():
        print(f"{size} {kind}: KL {ours:.5f}, llama.cpp {theirs:.5f}, ratio {ours / theirs:.3f}")
    assert all(ours <= 1.05 * theirs for ours, theirs in means.values())


@pytest.mark.peer
@pytest.mark.published
@pytest.mark.parametrize(
    ("kinds", "count"),
    [(["q4_0", "q4_k_m"], 3), pytest.param(MIXES, 12, marks=pytest.mark.slow)],
    ids=["quick", "all"],
)
def test_the_usual_mixes_beside_llama_cpp(smollm2, llama_cpp, llama_logits, kinds, count):
    smol = smollm2("135M")
    # Many short texts, since the rounding of a first token colours all that follow it.
    texts = [smol.tokenizer.encode(corpus.text(name)[:60_000]) for name in corpus.NAMES]
    samples = [ids[start:][:96] for ids in texts for start in range(0, 1000 * count, 1000)]
    expected = [logits_of(smol.pytorch, ids) for ids in samples]
    ratios = []
    for kind in kinds:
        path = smol.quantized_by(llama_cpp("llama-quantize"), kind)
        model = atomic.load(path)
        with ThreadPoolExecutor(2) as pool:  # llama.cpp is the slow part, on one thread
            peers = list(pool.map(partial(llama_logits, path), samples))
        pairs = [
            (kl(logits, model.session().feed(ids, True)), kl(logits, peer))
            for ids, logits, peer in zip(samples, expected, peers, strict=True)
        ]
        ours, theirs = np.mean(pairs, axis=0)
        print(f"135M {kind}: KL {ours:.5f}, llama.cpp {theirs:.5f}, ratio {ours / theirs:.3f}")
        ratios.append(ours / theirs)
    assert max(ratios) <= 1.05
