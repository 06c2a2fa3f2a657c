"""Cleaning up before SIGTERM or SIGHUP ends the process."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Terminated(BaseException):
    pass


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Let the enclosed `finally` blocks run, as on Ctrl-C, and only then let the signal kill.

    A program's own handlers are left alone, and so is any thread but the main one, where Python
    runs no handler.
    """
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second signal must not break off the cleaning.
            raise _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    fatal = [
        number for number in _SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
