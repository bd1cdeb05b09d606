"""python -m fuzz READER FOLDER [libFuzzer's flags], guided by coverage, under a memory cap.

FOLDER keeps the corpus, and an input for each fault. With a file in its place, that input is run.
"""

import resource
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["atomic"]):
    from fuzz import readers

_MEMORY = 3 << 30
_SECONDS = 10  # for one input

name, place, *flags = sys.argv[1:]
faults = set()


def run(data):
    try:
        accepts(data)
    except Exception as error:  # goes on, so that one run finds many
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if (fault := f"{Path(frame.filename).stem}-{frame.lineno}") not in faults:
            faults.add(fault)
            traceback.print_exception(error)
            (Path(place) / f"fault-{fault}").write_bytes(data)


with tempfile.TemporaryDirectory() as folder:
    accepts = readers.prepared(name, Path(folder))
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    if Path(place).is_file():
        sys.exit(print("accepted" if accepts(Path(place).read_bytes()) else "refused"))
    (corpus := Path(place) / "corpus").mkdir(parents=True, exist_ok=True)
    usual = [
        "-max_len=48",
        "-len_control=0",
        f"-timeout={_SECONDS}",
        f"-artifact_prefix={place}/fault-",
    ]
    atheris.Setup([sys.argv[0], str(corpus), *usual, *flags], run)
    atheris.Fuzz()
