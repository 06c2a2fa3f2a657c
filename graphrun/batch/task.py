"""What a worker is given, wherever it runs: the recipe once, and then one job at a time."""

import hashlib
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from graphrun.errors import cause_of
from graphrun.formats.inputs.output_files import write_values
from graphrun.formats.inputs.tensor_files import read_values
from graphrun.formats.storage.options import ReadOptions, read_options
from graphrun.ir import Program
from graphrun.ir.dtypes import STRING
from graphrun.ir.pickling import PackedProgram
from graphrun.model import Model, loaded


@dataclass(frozen=True)
class Job:
    source: Path
    target: Path

    @property
    def files(self) -> list[Path]:
        """The input's file or, for a test_data_set folder, its files."""
        return sorted(self.source.glob("input_*.pb")) if self.source.is_dir() else [self.source]


class WorkerDiedError(Exception):
    """A worker's process ended while it had a job."""


class Pool(Protocol):
    """Workers. Up to `width` threads call `run` at once."""

    width: int

    def run(self, job: Job) -> str | None:
        """Why the job failed, if it did. A GraphrunError means that no job can succeed."""

    def close(self) -> None:
        """Give up the workers. Calls of `run` that are under way end soon after."""


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs. The model stays pickled, as it cannot load before its plugins."""

    model: bytes
    plugins: dict[Path, bytes]
    text: ReadOptions
    # Changes when the results could.
    fingerprint: bytes

    @classmethod
    def of(cls, model: Model, plugins: Sequence[str], uncut: Program | None = None) -> "Recipe":
        """`uncut` is the program that the model was cut from, by which records know it."""
        sources = {Path(path).resolve(): Path(path).read_bytes() for path in plugins}
        pickled = pickle.dumps(model, protocol=5)
        packed = PackedProgram.of(uncut or loaded(model).program)
        digest = hashlib.sha256(packed.structure)
        engine = f"{model.engine}, exact" if model.exact else model.engine
        digest.update(repr((engine, *model.outputs, *sources.values())).encode())
        if (text := read_options()) != ReadOptions():
            digest.update(repr(text).encode())
        for tensor in packed.tensors:
            digest.update(repr(tensor.shape).encode())
            is_text = tensor.dtype == STRING
            digest.update(
                repr(tensor.tolist()).encode() if is_text else tensor.ravel().view(np.uint8).data
            )
        return cls(pickled, sources, text, digest.digest())


class Runner:
    """A worker's loaded model."""

    def __init__(self, recipe: Recipe, threads: int) -> None:
        """The recipe's plugins have been loaded. `threads` serves if the model names no number."""
        self._model: Model = pickle.loads(recipe.model)
        self._model.threads = self._model.threads or threads
        self._text = recipe.text

    def run(self, job: Job) -> str | None:
        """Why the job failed, if it did."""
        model, graph = self._model, loaded(self._model).graph
        try:
            with model.limits.enforced(), self._text.applied():
                feeds = read_values(job.source, graph)
            write_values(job.target, model.run(feeds), graph.types)
        except Exception as error:  # Whatever one input sets off, the others go on.
            return cause_of(error).removeprefix(f"{job.source}: ")
        return None
