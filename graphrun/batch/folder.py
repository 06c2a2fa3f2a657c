"""Which inputs a folder holds, which of them are done, and handing out the rest."""

import hashlib
import os
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeAlias

from graphrun.batch.ledger import Ledger, ledger_in
from graphrun.batch.task import Job, Pool, WorkerDiedError
from graphrun.errors import GraphrunError, require
from graphrun.formats.inputs.tensor_files import INPUT_FILES, SUFFIXES, input_suffixes
from graphrun.formats.storage.atomic import make_folder
from graphrun.formats.storage.files import nearest_file
from graphrun.formats.storage.protection import check_writable

Outcome: TypeAlias = Literal["done", "skipped", "failed"]


def first_input(source: Path) -> Path:
    """Also explains a folder that is missing, or holds no inputs."""
    if not os.path.isdir(source):  # noqa: PTH112 - Path.is_dir raises for some bad names.
        is_file = os.path.exists(source)  # noqa: PTH110
        require(not is_file, f"{str(source)!r} is not a folder. For one input, use `graphrun run`.")
        raise GraphrunError(f"there is no folder {str(source)!r}.{nearest_file(source)}")
    first = min((name for name, stem in _entries(source) if stem), default="")
    require(
        first,
        f"{str(source)!r} holds no inputs. They are {INPUT_FILES}, or folders with an input_0.pb.",
    )
    return source / first


@contextmanager
def open_batch(source: Path, target: Path, suffix: str) -> Iterator["Batch"]:
    """The inputs in `source`, each to get a result with that suffix in `target`."""
    make_folder(target)
    require(not target.samefile(source), "the results need another folder than the inputs.")
    with ledger_in(target) as ledger:
        yield Batch(source, target, suffix, ledger)


class Batch:
    def __init__(self, source: Path, target: Path, suffix: str, ledger: Ledger) -> None:
        self._source, self._target, self._suffix, self._ledger = source, target, suffix, ledger
        self.counts: Counter[Outcome] = Counter()
        # How many entries are no inputs, and the first of them.
        self.others, self.first_other = 0, ""
        self.size = ledger.list_inputs(self._inputs())

    def run(self, pool: Pool, fingerprint: bytes) -> Generator[Outcome, None, None]:
        """Run what is not yet done, and then close the pool. Yields once for each input."""
        running: dict[Future[str | None], tuple[Job, bytes]] = {}
        # The pool closes first, which frees the threads that wait on it.
        with ThreadPoolExecutor(pool.width) as threads, closing(pool):
            for name, stem in self._ledger.inputs():
                job = Job(self._source / name, self._target / f"{stem}{self._suffix}")
                check_writable(job.target)  # The workers know nothing of the model's files.
                try:
                    origin = _origin(job, fingerprint)
                except OSError as error:
                    yield self._failed(job, f"it cannot be read: {error.strerror or error}.")
                    continue
                if self._ledger.stamp(job.target.name) == origin + _state(job.target):
                    yield self._counted("skipped")
                    continue
                running[threads.submit(_attempt, pool, job)] = job, origin
                if len(running) >= 2 * pool.width:
                    yield from self._collect(running)
            while running:
                yield from self._collect(running)

    def failures(self) -> Iterator[tuple[Path, str]]:
        return ((self._source / name, cause) for name, cause in self._ledger.failures())

    def _inputs(self) -> Iterator[tuple[str, str]]:
        for name, stem in _entries(self._source):
            if stem:
                yield name, stem
            elif os.path.realpath(self._source / name) != os.path.realpath(self._target):
                self.others, self.first_other = self.others + 1, self.first_other or name

    def _collect(self, running: dict[Future[str | None], tuple[Job, bytes]]) -> Iterator[Outcome]:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            job, origin = running.pop(future)
            if (cause := future.result()) is not None:
                yield self._failed(job, cause)
            else:
                self._ledger.add_result(job.target.name, origin + _state(job.target))
                yield self._counted("done")

    def _failed(self, job: Job, cause: str) -> Outcome:
        if self._ledger.stamp(job.target.name):  # An earlier result must not pass for this one's.
            with suppress(OSError):
                job.target.unlink()
        self._ledger.add_failure(job.source.name, cause)
        return self._counted("failed")

    def _counted(self, outcome: Outcome) -> Outcome:
        self.counts[outcome] += 1
        return outcome


def _entries(folder: Path) -> Iterator[tuple[str, str]]:
    """Each name that is not hidden, with its stem if it is an input's."""
    suffixes = input_suffixes(folder)
    suffixes += (".tsv",) if suffixes == SUFFIXES else ()
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            stem, suffix = os.path.splitext(entry.name)  # noqa: PTH122
            if entry.is_dir():
                is_input = os.path.exists(Path(entry, "input_0.pb"))  # noqa: PTH110
                yield entry.name, entry.name if is_input else ""
            else:
                yield entry.name, stem if suffix.lower() in suffixes else ""


def _attempt(pool: Pool, job: Job) -> str | None:
    """A worker may die through no fault of its job, so the job gets a second chance."""
    with suppress(WorkerDiedError):
        return pool.run(job)
    try:
        return pool.run(job)
    except WorkerDiedError as death:
        return str(death)


def _origin(job: Job, fingerprint: bytes) -> bytes:
    """A hash of all that a result comes from."""
    digest = hashlib.sha256(fingerprint)
    for path in job.files:
        if path.exists() and not path.is_file():  # Reading a pipe could wait for ever.
            raise OSError("it is not a regular file")
        with path.open("rb") as file:
            digest.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    return digest.digest()


def _state(result: Path) -> bytes:
    """Tells whether a result is still the file that was recorded."""
    try:
        status = result.stat()
    except OSError:
        return b""
    return b"%d %d" % (status.st_size, status.st_mtime_ns)
