"""The GGUF files of a repository: their types, their parts, and the one that a tag chooses."""

import re
from collections.abc import Collection

PREFERRED = (  # near Q4_K_M in size, then better, then worse, then not quantized
    *("Q4_K_M", "Q4_K", "Q4_K_S", "Q4_K_L", "Q4_K_XL", "Q4_0", "IQ4_XS", "IQ4_NL", "Q4_1"),
    *("Q5_K_M", "Q5_K", "Q5_K_S", "Q5_0", "Q5_1", "Q6_K", "Q8_0"),
    *("Q3_K_L", "Q3_K_M", "Q3_K", "Q3_K_S", "Q2_K", "TQ2_0", "F16", "BF16", "F32"),
)
_TYPE = re.compile(
    r"(?<![A-Z\d])([IT]?Q\d(?:_(?:X*[SL]|[KM\d]|NL))*|B?FP?16|FP?32|MXFP4(?:_MOE)?)(?![A-Z\d])"
)
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
ACCESSORY = re.compile(r"(?i)mmproj|(?<![a-z])(lora|adapter)(?![a-z])(?!.*merged)|(^|/)mtp-")


def _stem(file: str) -> str:
    return _PART.sub("", file)[: -len(".gguf")]


def type_of(file: str) -> str:
    types: list[str] = _TYPE.findall(_stem(file).upper())
    return re.sub("^FP", "F", types[-1]) if types else ""


def parts(file: str) -> list[str]:
    if not (split := _PART.search(file)):
        return [file]
    return [_PART.sub(f"-{n + 1:05}-of-{split[2]}", file) for n in range(int(split[2]))] or [file]


def is_model(file: str) -> bool:
    return not ACCESSORY.search(file) and bool(type_of(file) or "imatrix" not in file.lower())


def ggufs(files: Collection[str]) -> set[str]:
    """Part 1 stands for a split file."""
    return {parts(file)[0] for file in files if file.lower().endswith(".gguf")}


def fits(file: str, tag: str) -> bool:
    ending = re.search(rf"(?i)(^|[-./]){re.escape(tag)}$", _stem(file))
    return not tag or type_of(file) == tag.upper() or bool(ending)


def choose(files: Collection[str], tag: str) -> str | None:
    """A tag is a type, the end of a file's name, or all of it."""

    def rank(file: str) -> tuple[int, int, str]:  # of several with one type, the plainest name
        return (*PREFERRED, type_of(file)).index(type_of(file)), len(_stem(file)), file

    named = [file for file in files if file.lower() == tag.lower()]
    return min(named or [f for f in files if is_model(f) and fits(f, tag)], key=rank, default=None)


def tag_of(file: str, files: Collection[str]) -> str:
    """The shortest that chooses this file."""
    tags = (type_of(file), _stem(file).rpartition("/")[2])
    return next((tag for tag in tags if tag and choose(files, tag) == file), file)
