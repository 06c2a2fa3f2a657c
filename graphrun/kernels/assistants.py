"""Other processes that compile kernels into the cache, while this one compiles too.

llvmlite lets one thread at a time into LLVM. An assistant only saves time: whatever it has not
written when a kernel is needed, this process compiles itself.
"""

import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from graphrun.kernels.cpu import Cpu

_MOST = 3
# The packages' places come first, as the path may have been changed since Python started.
_SCRIPT = (
    "import sys; sys.path[:0] = sys.argv[1:]; import graphrun.kernels.assistants as a; a.serve()"
)


class Assistants:
    def __init__(self, threads: int) -> None:
        # In an embedded or frozen Python, the executable is the application.
        is_python = Path(sys.executable or "").name.lower().startswith("python")
        self._wanted = min(threads - 1, _MOST) if is_python else 0
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        """They take as long to start as a few kernels do to compile."""
        command = [sys.executable, "-P", "-c", _SCRIPT, *filter(None, sys.path)]
        with suppress(OSError):
            while len(self._processes) < self._wanted:
                self._processes.append(
                    subprocess.Popen(
                        command, 0, None, subprocess.PIPE, subprocess.DEVNULL, subprocess.DEVNULL
                    )
                )

    def offer(self, kernels: Sequence[object], cpu: Cpu) -> None:
        """They take these from the last, so this process should take them from the first."""
        for at, process in enumerate(self._processes):
            with suppress(OSError):
                assert process.stdin
                pickle.dump((kernels[::-1][at :: len(self._processes)], cpu), process.stdin)

    def dismiss(self) -> None:
        while self._processes:
            with self._processes.pop() as process:
                process.kill()


def serve() -> None:
    from graphrun.kernels.jit import compiled

    while True:
        kernels, cpu = pickle.load(sys.stdin.buffer)
        for kernel in kernels:
            compiled(kernel, cpu)
