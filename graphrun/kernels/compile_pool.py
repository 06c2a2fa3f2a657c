"""Processes that compile kernels into the cache, while this one compiles too.

llvmlite lets one thread at a time into LLVM. The pool only saves time: whatever it has not written
when a kernel is needed, this process compiles itself.
"""

import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from graphrun.kernels import jit, loader
from graphrun.kernels.cpu import Cpu

_MOST_PROCESSES = 3
# With this many kernels to compile, starting the processes pays.
_WORTH_STARTING = 6
# The packages' places come first, as the path may have been changed since Python started.
_SCRIPT = (
    "import sys; sys.path[:0] = sys.argv[1:]; import graphrun.kernels.compile_pool as p; p.serve()"
)


class CompilePool:
    """Up to `threads - 1` processes, which are started only if there is much to compile."""

    def __init__(self, threads: int) -> None:
        # In an embedded or frozen Python, the executable is the application.
        is_python = Path(sys.executable or "").name.lower().startswith("python")
        self._wanted = min(threads - 1, _MOST_PROCESSES) if is_python else 0
        self._processes: list[subprocess.Popen[bytes]] = []
        self._offered: dict[object, Cpu] = {}
        self._sent = 0

    def start(self) -> None:
        """Start the processes, which takes as long as compiling a few kernels."""
        command = [sys.executable, "-P", "-c", _SCRIPT, *filter(None, sys.path)]
        with suppress(OSError):
            while len(self._processes) < self._wanted:
                self._processes.append(
                    subprocess.Popen(
                        command, 0, None, subprocess.PIPE, subprocess.DEVNULL, subprocess.DEVNULL
                    )
                )

    def offer(self, kernel: object, cpu: Cpu) -> None:
        """Queue a kernel. The pool goes in this order, so compile from the last one back."""
        if kernel in self._offered or loader.code(jit.key_of(kernel, cpu)):
            return
        self._offered[kernel] = cpu
        if len(self._offered) == _WORTH_STARTING:
            self.start()
        self._send()

    def _send(self) -> None:
        while self._processes and self._sent < len(self._offered):
            pipe = self._processes[self._sent % len(self._processes)].stdin
            with suppress(OSError):
                assert pipe
                pickle.dump(list(self._offered.items())[self._sent], pipe)
            self._sent += 1

    def stop(self) -> None:
        """Kill the processes, and forget the queue."""
        self._offered, self._sent = {}, 0
        while self._processes:
            with self._processes.pop() as process:
                process.kill()


def serve() -> None:
    """Compile each kernel that arrives on standard input. This is a pool process's main loop."""
    while True:
        jit.code_of(*pickle.load(sys.stdin.buffer))
