"""Workers on this machine. Each has its own pipe, so one that dies takes no other job with it."""

import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from queue import LifoQueue

from graphrun.batch.task import Job, Recipe, WorkerDiedError
from graphrun.errors import GraphrunError, require

# How long a worker gets to finish the file that it is writing.
_GRACE_SECONDS = 1.0


class LocalPool:
    def __init__(self, recipe: Recipe, workers: int, threads: int) -> None:
        self.width = workers
        self._workers = [_Worker(recipe, threads) for _ in range(workers)]
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def run(self, job: Job) -> str | None:
        worker = self._idle.get()
        try:
            return worker.run(job)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in self._workers:
            worker.end_by(deadline)


class _Worker:
    """Its process starts with the first job, and again after it has died."""

    def __init__(self, recipe: Recipe, threads: int) -> None:
        self._recipe, self._threads = recipe, threads
        self._process: subprocess.Popen[bytes] | None = None
        self._dismissed = False

    def run(self, job: Job) -> str | None:
        require(not self._dismissed, "the batch has ended.")
        if self._process is None:
            self._start()
        return self._ask(job)

    def dismiss(self) -> None:
        self._dismissed = True
        if (process := self._process) and process.stdin:
            with suppress(OSError):
                process.stdin.close()

    def end_by(self, deadline: float) -> int | None:
        """The exit status. A process that is still there at the deadline is ended."""
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(OSError), process:  # Closes the pipes, and waits.
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.terminate()  # Lets it remove a file that it has begun.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()
        return process.returncode

    def _start(self) -> None:
        settings = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OPENBLAS_NUM_THREADS": str(self._threads),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "graphrun.batch.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings,
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
        try:
            failure = self._ask((self._recipe, self._threads))
        except WorkerDiedError as death:
            failure = str(death)
        if failure:
            raise GraphrunError(f"a worker cannot load the model: {failure}")

    def _ask(self, request: object) -> str | None:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            pickle.dump(request, process.stdin, protocol=5)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, ValueError):
            status = self.end_by(time.monotonic() + _GRACE_SECONDS) or 0
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        raise WorkerDiedError(f"the worker's process {how}. It may have run out of memory.")
