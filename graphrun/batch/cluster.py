"""Workers on a dask.distributed cluster. Files travel as bytes, so no disk need be shared."""

import logging
import threading
import uuid
import warnings
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from distributed import Client, KilledWorker, WorkerPlugin, get_worker

from graphrun.batch.task import Job, Runner, WorkerDiedError, WorkerSetup
from graphrun.errors import GraphrunError, located
from graphrun.formats.storage.atomic import write_bytes
from graphrun.ops.plugins import load_plugin

_CONNECT_SECONDS = 10
# Bounds on the jobs under way. The least leaves room for workers that join later.
_LEAST_WIDTH, _MOST_WIDTH = 16, 512


class ClusterPool:
    """Runs a batch's jobs on a dask cluster."""

    def __init__(self, setup: WorkerSetup, address: str) -> None:
        self._address = address
        self._name = f"graphrun-{uuid.uuid4().hex}"
        # What goes wrong is reported once, as an error, and not also as dask's tracebacks.
        for logger in ("distributed", "distributed.client"):
            logging.getLogger(logger).setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            self._client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise GraphrunError(
                f"cannot reach a dask scheduler at {address!r}: {error}. "
                "Give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786."
            ) from None
        try:
            self._client.register_plugin(_ModelPlugin(setup), name=self._name)
            self.threads = sum(self._client.nthreads().values())
        except Exception as error:  # Whatever was raised on the other side.
            self.close()
            raise GraphrunError(
                f"the cluster at {address!r} cannot take the model: {error}. "
                "Install this version of graphrun for its scheduler and its workers."
            ) from None
        self.width = min(max(2 * self.threads, _LEAST_WIDTH), _MOST_WIDTH)

    def run(self, job: Job) -> str | None:
        try:
            files = {str(path.relative_to(job.source)): path.read_bytes() for path in job.files}
        except OSError as error:
            return f"it cannot be read: {error.strerror}."
        result = self._result(_RemoteJob(self._name, job.source.name, files, job.target.suffix))
        if isinstance(result, str):
            return result
        try:
            write_bytes(job.target, result)
        except GraphrunError as error:
            return str(error)
        return None

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(Exception):  # The plugin may never have got there.
                self._client.unregister_worker_plugin(self._name)
        self._client.close()

    def _result(self, remote: "_RemoteJob") -> bytes | str:
        """Submit a job and wait for its result.

        The scheduler itself runs a task again if its worker is lost.
        """
        try:
            key = f"graphrun-{uuid.uuid4().hex}"
            return self._client.submit(_RemoteJob.run, remote, key=key).result()
        except KilledWorker:
            raise WorkerDiedError("each worker that took it died.") from None
        except GraphrunError:
            raise
        except (CancelledError, Exception) as error:
            raise GraphrunError(
                f"the cluster at {self._address!r} failed or was lost ({type(error).__name__}). "
                "What is done is kept: run the command again to go on."
            ) from error


class _ModelPlugin(WorkerPlugin):
    """Keeps the model on each worker. The scheduler also gives it to workers that join later."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._runner: Runner | None = None

    def setup(self, worker: object) -> None:
        self._loading = threading.Lock()

    def runner(self) -> Runner:
        """Load the model on the first task, as loading in `setup` would stall the worker's
        heartbeat.
        """
        with self._loading, located("a worker cannot load the model"):
            if self._runner is None:
                self._load_plugins()
                self._runner = Runner(self._setup, threads=1)
            return self._runner

    def _load_plugins(self) -> None:
        for path, source in self._setup.plugins.items():
            with TemporaryDirectory(prefix="graphrun-") as folder:
                copy = Path(folder, path.name)
                copy.write_bytes(source)
                load_plugin(copy)


class _RemoteJob:
    """A job on its way to a worker. It is no dataclass, as dask would take that apart."""

    def __init__(self, plugin: str, name: str, files: dict[str, bytes], suffix: str) -> None:
        self._plugin, self._name, self._files, self._suffix = plugin, name, files, suffix

    def run(self) -> bytes | str:
        """The output file's bytes, or why there is none."""
        plugin = get_worker().plugins[self._plugin]
        assert isinstance(plugin, _ModelPlugin)
        with TemporaryDirectory(prefix="graphrun-") as folder:
            job = Job(Path(folder, "in", self._name), Path(folder, f"out{self._suffix}"))
            for name, data in self._files.items():
                path = job.source / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            failure = plugin.runner().run(job)
            return job.target.read_bytes() if failure is None else failure
