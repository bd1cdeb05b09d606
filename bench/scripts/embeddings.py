"""Times the embedding of passages by Atomic, ONNX Runtime, llama.cpp and sentence-transformers.

    python -m bench.scripts.embeddings [--passages 2000] [--llama-server PROGRAM]

It needs `pip install onnxruntime sentence-transformers`. The model is all-MiniLM-L6-v2, and the
passages are cut from Python's manual. Tokenizing is timed too. The peers sort the passages by
length, and each takes the batch size that was fastest on a sample. The engines take turns, a part
of the passages at a time. The cosine is the lowest to sentence-transformers.
"""

import argparse
import base64
import json
import random
import re
import resource
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

import atomic
from atomic import platform

NAME, ONNX_NAME, LONGEST = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2", 256
_PART, _SAMPLE = 500, 128  # passages

Vectors = NDArray[np.float32]
Embed = Callable[[list[str], int], Vectors]  # of texts and a batch size


def passages(count: int) -> list[str]:
    """Of 8 to 150 words, and none so long that an engine would have to truncate it."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    words = [word for word in " ".join(topics.values()).split() if re.search(r"\w", word)]
    rng, found = random.Random(0), list[str]()
    while len(found) < count:
        start = rng.randrange(len(words) - 150)
        text = " ".join(words[start : start + rng.randint(8, 150)])
        found += [text] * (len(tokenizer.encode(text).ids) <= LONGEST)
    return found


def _onnx_runtime(file: str, threads: int) -> Embed:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_NAME, f"onnx/{file}"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_NAME, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)

    def embed(texts: list[str], batch: int) -> Vectors:
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(ids)), key=lambda i: len(ids[i]))
        out = np.empty((len(ids), 384), np.float32)
        for start in range(0, len(ids), batch):
            chosen = order[start : start + batch]
            padded = np.array([ids[i] + [0] * (len(ids[chosen[-1]]) - len(ids[i])) for i in chosen])
            inputs = {"input_ids": padded, "attention_mask": (padded > 0) * 1}
            (states,) = session.run(None, inputs | {"token_type_ids": padded * 0})
            for i, rows in zip(chosen, states, strict=True):
                out[i] = rows[: len(ids[i])].mean(0)
        return out

    return embed


def _sentence_transformers(threads: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(NAME, device="cpu")
    return lambda texts, batch: np.asarray(model.encode(texts, batch_size=batch))


def _llama_cpp(program: str, file: Path, threads: int, running: ExitStack) -> Embed:
    """Its batch size is in tokens, and is set as a server starts."""
    urls: dict[int, str] = {}
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def start(batch: int) -> str:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        slots = batch // 64
        words = f"--port {port} -t {threads} -b {batch} -ub {batch} -np {slots} -c {slots * 512}"
        command = [program, "-m", str(file), "--embeddings", "--cache-ram", "0", *words.split()]
        quiet = subprocess.DEVNULL
        process = running.enter_context(subprocess.Popen(command, stdout=quiet, stderr=quiet))
        running.callback(process.kill)
        while process.poll() is None:
            with suppress(OSError), client.open(f"http://127.0.0.1:{port}/health"):
                return f"http://127.0.0.1:{port}/v1/embeddings"
            time.sleep(0.1)
        raise SystemExit(f"{program} ended with status {process.returncode}")

    def embed(texts: list[str], batch: int) -> Vectors:
        url = urls[batch] = urls.get(batch) or start(batch)
        body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
        with client.open(url, body) as response:
            data = sorted(json.load(response)["data"], key=lambda item: item["index"])
        return np.array([np.frombuffer(base64.b64decode(d["embedding"]), "<f4") for d in data])

    return embed


def _timed(embed: Embed, texts: list[str], batch: int) -> tuple[float, Vectors]:
    embed(texts[:2], batch)
    time.sleep(0.2)  # for the threads of the engine before to stop spinning
    started = time.perf_counter()
    vectors = embed(texts, batch)
    return time.perf_counter() - started, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _scaling(model: atomic.Model, texts: list[str]) -> None:
    for times in (1, 10):
        started, vectors = time.perf_counter(), model.embed(texts * times)
        seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF)
        print(
            f"Atomic Q8_0, {len(vectors):,} passages: {seconds:.1f} s, peak resident "
            f"{peak.ru_maxrss / 1e3:.0f} MB, of which the output is {vectors.nbytes / 1e6:.0f} MB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--llama-server", metavar="PROGRAM")
    parser.add_argument("--scaling", action="store_true", help="only Atomic, on ten times as many")
    parser.add_argument("-t", "--threads", type=int, default=platform.default_threads())
    arguments = parser.parse_args()
    texts, threads = passages(arguments.passages), arguments.threads
    quantized = atomic.load(f"{NAME}:Q8_0", threads=threads)
    if arguments.scaling:
        _scaling(quantized, texts)
        return
    halves = atomic.load(f"{NAME}:F16", threads=threads)
    engines: dict[str, tuple[Embed, list[int]]] = {
        "Atomic Q8_0": (lambda texts, _: quantized.embed(texts), [0]),
        "Atomic F16": (lambda texts, _: halves.embed(texts), [0]),
        "ONNX Runtime INT8": (_onnx_runtime("model_quantized.onnx", threads), [1, 2, 4, 8, 16]),
        "ONNX Runtime float": (_onnx_runtime("model.onnx", threads), [1, 4, 16]),
        "sentence-transformers": (_sentence_transformers(threads), [4, 8, 16, 32]),
    }
    with ExitStack() as running:
        if arguments.llama_server:
            server = _llama_cpp(arguments.llama_server, quantized.origin.path, threads, running)
            engines["llama.cpp Q8_0"] = server, [256, 512]
        best = {
            name: min(sizes, key=partial(lambda e, n: _timed(e, texts[:_SAMPLE], n)[0], embed))
            for name, (embed, sizes) in engines.items()
        }
        runs = [
            {name: _timed(engines[name][0], texts[i : i + _PART], best[name]) for name in engines}
            for i in range(0, len(texts), _PART)
        ]
    seconds = {name: sum(run[name][0] for run in runs) for name in engines}
    vectors = {name: np.concatenate([run[name][1] for run in runs]) for name in engines}
    tokens = sum(len(quantized.encoder.tokenize(text, "a passage").ids) for text in texts)
    print(f"{len(texts):,} passages, {tokens:,} tokens; {platform.cpu_name()}, threads: {threads}")
    rows = [["", "batch", "passages/s", "time over Q8_0's", "lowest cosine"]]
    for name, spent in seconds.items():
        cosine = (vectors[name] * vectors["sentence-transformers"]).sum(1, np.float64).min()
        rate, ratio = len(texts) / spent, spent / seconds["Atomic Q8_0"]
        rows.append([name, str(best[name] or ""), f"{rate:.0f}", f"{ratio:.2f}", f"{cosine:.6f}"])
    for name, *cells in rows:
        print(f"{name:28}", *(f"{cell:>14}" for cell in cells))


if __name__ == "__main__":
    main()
