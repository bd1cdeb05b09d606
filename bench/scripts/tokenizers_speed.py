"""Compares Atomic's BPE with `tokenizers` and `tiktoken`, built from the same vocabulary.

    python -m bench.scripts.tokenizers_speed MODEL.gguf... [--megabytes 10]

Each is measured in a fresh process, by CPU time on one thread. The text is Python's own library.
A SentencePiece vocabulary is measured too, without `tiktoken`, which cannot express it.
"""

import argparse
import os
import resource
import sysconfig
import time
import zlib
from array import array
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from atomic.store.gguf import GGUF

Encode = Callable[[str], list[int]]


def _atomic(file: GGUF) -> Encode:
    from atomic.text import tokenizer_of

    tokenizer = tokenizer_of(file, len(file.get("tokenizer.ggml.tokens", list)))
    assert tokenizer
    return tokenizer.encode


def _tokenizers(file: GGUF) -> Encode:
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

    tokens = file.get("tokenizer.ggml.tokens", list)
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    merges = [tuple(merge.split(" ")) for merge in file.get("tokenizer.ggml.merges", list)]
    if file.get("tokenizer.ggml.model", str) != "gpt2":
        tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    else:
        from atomic.text.splitting import splitting_of

        splitting = splitting_of(file, ids)
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
        steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, spelling])
    return lambda text: tokenizer.encode_batch_fast([text])[0].ids


def _tiktoken(file: GGUF) -> Encode:
    import tiktoken

    from atomic.text.bpe import BytePairs
    from atomic.text.splitting import splitting_of

    tokens = file.get("tokenizer.ggml.tokens", list)
    ranks = {bytes([byte]): len(tokens) + byte for byte in range(256)}  # it needs every byte
    ranks |= {BytePairs.bytes_of(text): token for token, text in enumerate(tokens)}
    pattern = splitting_of(file, tokens).patterns[-1]  # it takes only one
    encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return encoding.encode_ordinary


def _sample(megabytes: float) -> str:
    size, parts = int(megabytes * 1e6), []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("**/*.py")):
        parts.append(path.read_bytes().decode("ascii", "ignore")[:size])
        if not (size := size - len(parts[-1])):
            break
    return "".join(parts)


def _now() -> tuple[float, float]:
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _measure(build: Callable[[GGUF], Encode], path: Path, megabytes: float) -> str:
    text, file = _sample(megabytes), GGUF(path)
    file.get("tokenizer.ggml.tokens", list)
    start = _now()
    (encode := build(file))("Hello")
    loaded = _now()
    ids = encode(text)
    done = _now()
    return (
        f"{loaded[0] - start[0]:.2f} s, {loaded[1] - start[1]:.0f} MB"
        f" | {done[0] - loaded[0]:.2f} s, {done[1] - loaded[1]:.0f} MB"
        f" | {len(ids):,} ({zlib.crc32(array('i', ids)):08x})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--megabytes", type=float, default=10)
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    print(f"| vocabulary | tokenizer | load | {options.megabytes:g} MB of text | ids (checksum) |")
    print("|---|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for path in options.models:
            byte_level = pool.submit(_is_byte_level, path).result()
            for build in (_atomic, _tokenizers, _tiktoken)[: 2 + byte_level]:
                row = pool.submit(_measure, build, path, options.megabytes).result()
                print(f"| {path.name} | {build.__name__[1:]} | {row} |", flush=True)


def _is_byte_level(path: Path) -> bool:
    return GGUF(path).get("tokenizer.ggml.model", str) == "gpt2"


if __name__ == "__main__":
    main()
