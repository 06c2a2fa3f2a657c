"""What keeps shared state sound across threads and `fork`.

A forked child has only the thread that forked, so a lock that another thread held stays locked
there for good. That includes Python's import locks and llvmlite's. So work that imports, compiles
or takes a lock runs inside `fork_guard()`, and a fork waits until no other thread is inside one.
"""

import functools
import os
import threading
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """A `functools.cached_property` with no lock. Threads that race all get the first value.

        Python 3.11's own holds one lock for all instances of a class, which a fork can copy locked.
        """

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))


__all__ = ["cached_property", "compile_lock", "fork_guard"]

# Held while a block is compiled or a weight is packed. Take it only inside `fork_guard()`.
compile_lock = threading.RLock()

_this_thread = threading.local()
_guards: WeakSet[Any] = WeakSet()
_guards_lock = threading.RLock()
_held_for_fork: list[Any] = []


def fork_guard() -> "threading.RLock":
    """Return this thread's lock, inside which a fork by another thread has to wait.

    Each thread has its own, so threads never wait for each other. It is a bare lock because
    Ctrl-C can interrupt a context manager that is written in Python.
    """
    if not hasattr(_this_thread, "guard"):
        with _guards_lock:
            _guards.add(guard := threading.RLock())
            _this_thread.guard = guard
    return _this_thread.guard


def _before_fork() -> None:
    _guards_lock.acquire()
    _held_for_fork.append(_guards_lock)
    for guard in list(_guards):
        guard.acquire()
        _held_for_fork.append(guard)


def _after_fork() -> None:
    # Ctrl-C can end the wait early, and Python then forks all the same.
    if _guards_lock.acquire(blocking=False):
        while _held_for_fork:
            _held_for_fork.pop().release()
        _guards_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
