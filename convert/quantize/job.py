"""From a GGUF file to a smaller one that is known to load, and how much it lost."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from atomic._kernels import native
from atomic.convert import verify
from atomic.convert.agreement import agreement
from atomic.convert.divergence import Divergence
from atomic.convert.quantize import (
    allocation,
    calibration,
    files,
    mixes,
    rotation,
    rounding,
    scaling,
    texts,
)
from atomic.convert.quantize.dataflow import TABLE, changeable, draft_head, quantizable
from atomic.convert.quantize.edits import Edits
from atomic.convert.quantize.formats import BY_NAME
from atomic.convert.quantize.request import Request
from atomic.convert.quantize.sensitivity import Survey
from atomic.convert.quantize.streams import Stepper, Text
from atomic.convert.writer import Progress, general_keys
from atomic.errors import InputError, ModelError, Notice
from atomic.model import Model, load
from atomic.store.files import remove, replacing, same_file, scratch_beside
from atomic.store.gguf import GGUF, TensorType

_SCALING_TEXTS = 8
_LOGITS_AT_ONCE = 32  # rows


class Report(NamedTuple):
    size: int
    bits: float  # of tensors, for each weight
    shares: dict[str, float]  # of the weights, in each type
    divergence: Divergence  # from the source
    needs_atomic: bool
    agreement: dict[str, float] | None = None  # an encoder's, in place of the divergence


def _weights_in(file: GGUF) -> Counter[str]:
    counts = Counter[str]()
    for tensor in file.tensors.values():
        counts[tensor.type.name] += math.prod(tensor.shape)
    return counts


class _Job:
    def __init__(
        self, model: Model, request: Request, folder: Path, pool: Executor, progress: Progress
    ) -> None:
        self._plan, self._workers = model.engine.plan, model.engine.workers
        self._request, self._folder, self._pool, self._progress = request, folder, pool, progress
        self._file, self._matrices = self._plan.file, quantizable(self._plan)
        self._sizes = {name: math.prod(self._file.tensors[name].shape) for name in self._matrices}
        # No text runs through a draft head, so it is rounded plainly.
        head = mixes.types_for(mixes.MIXES[request.mix or "q4_k_m"], draft_head(self._plan), 1)
        self._head = {name: BY_NAME[kind] for name, kind in head.items()}
        self._edited = 0
        self._choices = {
            name: allocation.choices_for(cols)
            for name, cols in self._matrices.items()
            if cols % native.BLOCK == 0
        }

    def _phase(self, label: str) -> Callable[[str], None]:
        done = 0

        def finished(name: str) -> None:
            nonlocal done
            done += self._sizes[name]
            self._progress(f"{label} {name}", done, sum(self._sizes.values()))

        return finished

    def _edit(self, edits: Edits) -> None:
        """At most two copies are on the disk at once."""
        self._edited += 1
        path = self._folder / f"{self._edited}.gguf"
        self._file = edits.write(self._file, path, changeable(self._plan))
        remove(self._folder / f"{self._edited - 1}.gguf")

    def _stepper(self) -> Stepper:
        if any(self._file.tensors[name].type.block > 1 for name in changeable(self._plan)):
            self._edit(Edits())
        return Stepper(self._file, self._workers)

    def rotate(self) -> None:
        stepper = self._stepper()
        self._edit(rotation.edits_for(stepper.plan, stepper.flow.scalables()))

    def _types(self, chosen: dict[str, int]) -> dict[str, TensorType]:
        types = {name: kinds[chosen.get(name, 0)] for name, kinds in self._choices.items()}
        return dict.fromkeys(self._matrices, BY_NAME["F16"]) | types | self._head

    def spare_bytes(self) -> int:
        """Over the smallest file that there can be."""
        slots, request = files.slots_of(self._file, self._types({})), self._request
        tensors, weights = sum(s.size for s in slots.values()), _weights_in(self._file).total()
        size = files.size_of(self._file, slots, general_keys("q8_0"))
        most = int((request.bits or 0) * weights / 8)
        spare = request.size - size if request.size else most - tensors
        if spare >= 0:
            return spare
        narrow = any(self._matrices[name] % 256 for name in self._choices)
        raise InputError(
            f"this model's smallest file has {math.ceil(size / 1e4) / 100} MB, or "
            f"{math.ceil(800 * tensors / weights) / 100} bits a weight"
            + narrow * ", and rows that are not a multiple of 256 need 4.5"
            + (len(self._choices) < len(self._matrices)) * ", and those not of 32 need 16"
            + "; ask for at least that"
        )

    def _mix_types(self, mix: str) -> dict[str, TensorType]:
        shape = self._plan.shape
        sharing = shape.get("heads", 1) // shape.get("kv_heads", shape.get("heads", 1))
        names = mixes.types_for(mixes.MIXES[mix], self._matrices, sharing)
        return {name: BY_NAME[kind] for name, kind in names.items()} | self._head

    def _round(self, writer: files.Writer, types: dict[str, TensorType]) -> None:
        file = self._file
        for name, kind in types.items():
            for rows in files.float_rows(file, name) if kind != file.tensors[name].type else ():
                files.check_range(file, name, rows, kind)
                writer.add(name, rounding.encode(rows, kind, self._pool))

    def write_plainly(self, path: Path, mix: str) -> None:
        file, types, finished = self._file, self._mix_types(mix), self._phase("rounding")
        with files.rewriting(file, path, files.slots_of(file, types), general_keys(mix)) as writer:
            self._round(writer, self._head)
            for name in self._matrices:
                self._round(writer, {name: types[name]})
                finished(name)

    def _allocate(self, losses: dict[str, list[float]]) -> dict[str, TensorType]:
        sizes = {
            name: [files.Slot(kind, self._file.tensors[name].shape).size for kind in kinds]
            for name, kinds in self._choices.items()
        }
        return self._types(allocation.allocate(sizes, losses, self.spare_bytes()))

    def _nearest_mix(self, types: dict[str, TensorType]) -> str:
        """For the file's header, which has no name for a mix of its own."""
        counts = Counter[str]()
        for name, kind in types.items():
            counts[kind.name.lower()] += self._sizes.get(name, 0)
        most = counts.most_common(1)[0][0]
        return mixes.ALIASES.get(most, most)

    def write_calibrated(self, path: Path, chunks: list[Text]) -> None:
        some, mix = texts.spread(chunks, _SCALING_TEXTS), self._request.mix
        self._edit(scaling.edits_for(self._stepper(), some, self._phase("scaling")))
        stepper = self._stepper()
        survey = Survey(stepper, chunks, self._pool)
        if not mix:
            types = self._allocate(survey.run(self._choices, self._phase("probing")))
        else:
            types = self._mix_types(mix)
            if TABLE in self._choices and "output.weight" not in self._matrices:
                survey.run({TABLE: []}, self._phase("probing"))
        table_metric, keys = survey.table_metric, general_keys(mix or self._nearest_mix(types))
        del survey
        with files.rewriting(self._file, path, files.slots_of(self._file, types), keys) as writer:
            self._round(writer, self._head)
            calibration.write(
                stepper, chunks, table_metric, writer, self._pool, self._phase("rounding")
            )


def _divergence(base: Model, other: Model, chunks: list[Text]) -> Divergence:
    divergence = Divergence()
    for chunk in chunks:
        sessions = base.session(), other.session()
        for start in range(0, len(chunk), _LOGITS_AT_ONCE):
            ids = chunk[start : start + _LOGITS_AT_ONCE]
            expected, found = (session.feed(ids, all_logits=True) for session in sessions)
            if not (np.isfinite(expected).all() and np.isfinite(found).all()):
                raise ModelError("the model's sums overflow; use another file, or more bits")
            divergence.add_logits(expected, found)
    return divergence


def _check(model: Model, output: Path, request: Request) -> None:
    file = model.engine.plan.file
    inputs = [part.path for part in (file, *file.parts)]
    inputs += [request.text] if isinstance(request.text, Path) else []
    if any(same_file(output, path) for path in inputs):
        raise InputError(f"{output} is an input of this run; choose another name with -o")
    if model.task != "generate" and (request.text or request.rotate or not request.mix):
        raise InputError(f"{file.path} is an encoder, which is not calibrated; give --type alone")
    if request.rotate:
        rotation.check(file)
    if isinstance(request.text, Path) and not verify.has_tokenizer(model):
        raise file.error("it has no tokenizer to read a text with; use --calibrate self")
    if model.engine.longest < 2 and (request.text or not request.mix):
        raise file.error("its context is too short to calibrate in; give --type alone")


def _warn(model: Model, request: Request) -> None:
    file = model.engine.plan.file
    if not (request.mix or request.text):
        warning = "the model writes its own calibration text; --calibrate gives it yours"
        warnings.warn(warning, Notice, stacklevel=3)
    kinds = {file.tensors[name].type for name in quantizable(model.engine.plan)}
    if lossy := sorted(kind.name for kind in kinds if kind.block > 1):
        warning = (
            f"{file.path} is quantized already ({', '.join(lossy)}), and its losses add to the new "
            "ones; start from an F16 or BF16 file if there is one"
        )
        warnings.warn(warning, Notice, stacklevel=3)


def quantize(
    source: Path, output: Path, request: Request, progress: Progress = lambda *_: None
) -> Report:
    model = load(source, threads=request.threads, pack=False, speculate=False)
    _check(model, output, request)
    with (
        model,
        replacing(output) as temporary,
        scratch_beside(output) as folder,
        ThreadPoolExecutor(model.engine.threads) as pool,
    ):
        job = _Job(model, request, folder, pool, progress)
        read = None
        if isinstance(request.text, Path):
            read = texts.from_file(model, request.text, request.encoding, request.chunks)
        if request.rotate:
            job.rotate()
        if not request.mix:
            job.spare_bytes()  # refuses before the long part
        _warn(model, request)
        if request.mix and not request.text:
            job.write_plainly(temporary, request.mix)
            held_out = [verify.sample_ids(model)]
        else:
            chunks, held_out = read or texts.written_by(model, request.chunks, progress)
            job.write_calibrated(temporary, chunks)
        del job
        with load(temporary, threads=request.threads, pack=False, speculate=False) as result:
            if model.task != "generate":
                report = _report(result.engine.plan.file, Divergence())
                return report._replace(agreement=agreement(model, result))
            return _report(result.engine.plan.file, _divergence(model, result, held_out))


def _report(file: GGUF, divergence: Divergence) -> Report:
    counts = _weights_in(file)
    return Report(
        len(file.data),
        8 * sum(tensor.size for tensor in file.tensors.values()) / counts.total(),
        {name: count / counts.total() for name, count in counts.most_common()},
        divergence,
        file.is_rotated,
    )
