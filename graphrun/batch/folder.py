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
from graphrun.formats.storage.protection import check_writable, is_protected, record_read

FileStatus: TypeAlias = Literal["done", "skipped", "failed"]

# A stamp is a hash of the result's origin, and then the state of its file.
_HASH_BYTES = hashlib.sha256().digest_size


def first_input(source: Path) -> Path:
    """Find a folder's first input, or explain that the folder is missing or holds none."""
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
    """One run over a folder. It replaces or removes only the files that its ledger lists."""

    # The subfolder for results whose input is gone, as they cannot be computed again.
    ORPHANS = ".graphrun-orphans"

    def __init__(self, source: Path, target: Path, suffix: str, ledger: Ledger) -> None:
        self._source, self._target, self._suffix, self._ledger = source, target, suffix, ledger
        self.counts: Counter[FileStatus] = Counter()
        # How many entries are no inputs, and the first of them.
        self.others, self.first_other = 0, ""
        self.orphans = 0
        self.size = ledger.list_inputs(self._inputs())
        # Relative, so that the two folders can be moved together.
        self._recorded_source = source.resolve()
        with suppress(ValueError):  # Windows has no path from one drive to another.
            self._recorded_source = Path(os.path.relpath(source.resolve(), target.resolve()))
        for job in self._jobs():
            self._claim(job.target)

    def run(self, pool: Pool, fingerprint: bytes) -> Generator[FileStatus, None, None]:
        """Run what is not yet done, and then close the pool. Yields once for each input."""
        running: dict[Future[str | None], tuple[Job, bytes]] = {}
        # The pool closes first, which frees the threads that wait on it.
        with ThreadPoolExecutor(pool.width) as threads, closing(pool):
            for name, stamp, source in self._ledger.other_results():
                self._remove_if_stale(self._target / Path(name).name, stamp, source, fingerprint)
            for job in self._jobs():
                try:
                    input_hash = _input_hash(job, fingerprint)
                except OSError as error:
                    yield self._record_failure(
                        job, f"it cannot be read: {error.strerror or error}."
                    )
                    continue
                if self._ledger.stamp(job.target.name) == input_hash + _file_state(job.target):
                    yield self._count("skipped")
                    continue
                source = str(self._recorded_source / job.source.name)
                self._ledger.begin_result(job.target.name, source)
                running[threads.submit(_run_with_retry, pool, job)] = job, input_hash
                if len(running) >= 2 * pool.width:
                    yield from self._collect(running)
            while running:
                yield from self._collect(running)

    def failures(self) -> Iterator[tuple[Path, str]]:
        return ((self._source / name, cause) for name, cause in self._ledger.failures())

    def _inputs(self) -> Iterator[tuple[str, str]]:
        for name, stem in _entries(self._source):
            if stem:
                if (self._source / name).is_symlink():  # It may lead among the results.
                    record_read(self._source / name)
                yield name, stem
            elif os.path.realpath(self._source / name) != os.path.realpath(self._target):
                self.others, self.first_other = self.others + 1, self.first_other or name

    def _jobs(self) -> Iterator[Job]:
        for name, stem in self._ledger.inputs():
            yield Job(self._source / name, self._target / f"{stem}{self._suffix}")

    def _claim(self, result: Path) -> None:
        """Check, before any work, that a result would replace no file of the user's."""
        check_writable(result)  # The workers do not know what this process has read.
        require(
            not os.path.lexists(result)
            or (self._ledger.stamp(result.name) is not None and not result.is_symlink()),
            f"cannot write {str(result)!r}: that file exists, and no batch has made it. "
            "Choose another folder for the results, or delete the file.",
        )
        self._ledger.add_target(result.name)

    def _remove_if_stale(self, result: Path, stamp: bytes, source: str, fingerprint: bytes) -> None:
        """Deal with an earlier run's result that this run will not replace.

        It stays if it is still right, came from another folder, or was changed by the user.
        """
        if source and Path(source).parent != self._recorded_source:
            return
        if not source and not self._ledger.has_input_called(result.stem):
            return
        job = Job(self._source / Path(source).name, result)
        is_untouched = not stamp or stamp[_HASH_BYTES:] == _file_state(result)
        if is_untouched and result.is_file() and not is_protected(result):
            if not os.path.lexists(job.source):
                make_folder(self._target / self.ORPHANS)
                result.replace(self._target / self.ORPHANS / result.name)
                self.orphans += 1
            else:
                with suppress(OSError):
                    if source and stamp[:_HASH_BYTES] == _input_hash(job, fingerprint):
                        return
                result.unlink()
        self._ledger.forget_result(result.name)

    def _collect(
        self, running: dict[Future[str | None], tuple[Job, bytes]]
    ) -> Iterator[FileStatus]:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            job, input_hash = running.pop(future)
            if (cause := future.result()) is not None:
                yield self._record_failure(job, cause)
            else:
                self._ledger.add_result(job.target.name, input_hash + _file_state(job.target))
                yield self._count("done")

    def _record_failure(self, job: Job, cause: str) -> FileStatus:
        with suppress(OSError):  # An earlier result must not pass for this one's.
            job.target.unlink(missing_ok=True)
            self._ledger.forget_result(job.target.name)
        self._ledger.add_failure(job.source.name, cause)
        return self._count("failed")

    def _count(self, outcome: FileStatus) -> FileStatus:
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


def _run_with_retry(pool: Pool, job: Job) -> str | None:
    """Run a job, and retry it once if its worker dies, which may be no fault of the job."""
    with suppress(WorkerDiedError):
        return pool.run(job)
    try:
        return pool.run(job)
    except WorkerDiedError as death:
        return str(death)


def _input_hash(job: Job, fingerprint: bytes) -> bytes:
    """Hash the model's fingerprint and the job's input files."""
    digest = hashlib.sha256(fingerprint)
    for path in job.files:
        if path.exists() and not path.is_file():  # Reading a pipe could wait for ever.
            raise OSError("it is not a regular file")
        with path.open("rb") as file:
            digest.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    return digest.digest()


def _file_state(result: Path) -> bytes:
    """A result's size and modification time, which tell whether it has been changed."""
    try:
        status = result.stat()
    except OSError:
        return b""
    return b"%d %d" % (status.st_size, status.st_mtime_ns)
