"""Workers on this machine. Each has its own pipe, so one that dies takes no other job with it."""

import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from queue import LifoQueue

from graphrun.batch.task import Job, WorkerDiedError, WorkerSetup
from graphrun.errors import GraphrunError, require

# How long a worker gets to finish the file that it is writing.
_GRACE_SECONDS = 1.0


class LocalPool:
    """Runs a batch's jobs in child processes."""

    def __init__(self, setup: WorkerSetup, workers: int, threads: int) -> None:
        self.width = workers
        self._workers = [_Worker(setup, threads) for _ in range(workers)]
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
            worker.close_input()
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in self._workers:
            worker.stop_by(deadline)


class _Worker:
    """One child process. It starts with the first job, and again after it has died."""

    def __init__(self, setup: WorkerSetup, threads: int) -> None:
        self._setup, self._threads = setup, threads
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def run(self, job: Job) -> str | None:
        require(not self._is_closed, "the batch has ended.")
        if self._process is None:
            self._start()
        return self._request(job)

    def close_input(self) -> None:
        self._is_closed = True
        if (process := self._process) and process.stdin:
            with suppress(OSError):
                process.stdin.close()

    def stop_by(self, deadline: float) -> int | None:
        """Wait for the process until the deadline, then kill it. Returns its exit status."""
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
            failure = self._request((self._setup, self._threads))
        except WorkerDiedError as death:
            failure = str(death)
        if failure:
            raise GraphrunError(f"a worker cannot load the model: {failure}")

    def _request(self, request: object) -> str | None:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            pickle.dump(request, process.stdin, protocol=5)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, ValueError):
            status = self.stop_by(time.monotonic() + _GRACE_SECONDS) or 0
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        raise WorkerDiedError(f"the worker's process {how}. It may have run out of memory.")
