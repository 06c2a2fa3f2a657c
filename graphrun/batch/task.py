"""What a worker is given, wherever it runs: the setup once, and then one job at a time."""

import hashlib
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from graphrun.batch.plugin_files import installed_op_files, load_watched
from graphrun.errors import cause_of
from graphrun.formats.inputs.output_files import write_values
from graphrun.formats.inputs.tensor_files import read_values
from graphrun.formats.storage.options import ReadOptions, read_options
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING
from graphrun.ir.pickling import dumped
from graphrun.model import Model, loaded
from graphrun.version import __version__


@dataclass(frozen=True)
class Job:
    """One input file or folder, and the path of its result."""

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
class WorkerSetup:
    """All that a worker needs. The model stays pickled, as it cannot load before its plugins."""

    model: bytes
    plugins: dict[Path, bytes]
    read_options: ReadOptions
    # A hash that changes whenever the results could.
    fingerprint: bytes

    @classmethod
    def of(cls, model: Model, plugins: Sequence[str]) -> "WorkerSetup":
        sources = {Path(path).resolve(): Path(path).read_bytes() for path in plugins}
        return cls(pickle.dumps(model, protocol=5), sources, read_options(), _hash(model, plugins))


def _hash(model: Model, plugins: Sequence[str]) -> bytes:
    """Hash all that a result depends on, apart from its input."""
    program = loaded(model).program
    settings = __version__, model.engine, model.exact, read_options()
    digest = hashlib.sha256(repr(settings).encode())

    def add_tensor(tensor: Tensor) -> Any:
        is_text = tensor.dtype == STRING
        digest.update(
            ascii(tensor.tolist()).encode() if is_text else tensor.ravel().view("u1").data
        )
        return str, (f"{tensor.dtype}{tensor.shape}",)

    digest.update(dumped(program.graph, add_tensor))
    for function in program.functions:
        digest.update(dumped(function.body, add_tensor))
        digest.update(dumped((function.domain, function.name, function.attributes), add_tensor))
    for path in sorted(installed_op_files(program).union(*map(load_watched, plugins))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.digest()


class Runner:
    """A worker's loaded model."""

    def __init__(self, setup: WorkerSetup, threads: int) -> None:
        """Load the model, after its plugins. `threads` applies if the model names no number."""
        self._model: Model = pickle.loads(setup.model)
        self._model.threads = self._model.threads or threads
        self._read_options = setup.read_options

    def run(self, job: Job) -> str | None:
        """Why the job failed, if it did."""
        model, graph = self._model, loaded(self._model).graph
        try:
            with model.limits.enforced(), self._read_options.applied():
                feeds = read_values(job.source, graph)
            write_values(job.target, model.run(feeds), graph.types)
        except Exception as error:  # Whatever one input sets off, the others go on.
            return cause_of(error).removeprefix(f"{job.source}: ")
        return None
