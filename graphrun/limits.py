"""How much memory, time and nesting a graph may ask for."""

import gc
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from graphrun.arguments import as_number
from graphrun.errors import LimitError

T = TypeVar("T")

# Results from this size on count together against the memory limit.
COUNTED_BYTES = 1 << 16
MOST_THREADS = 4096
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@cache
def machine_memory() -> int:
    """The bytes that this process can have: the least of the machine's, its container's and
    what `ulimit` allows."""
    sizes = []
    if hasattr(os, "sysconf"):
        import resource

        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        sizes += [cap for cap in caps if cap != resource.RLIM_INFINITY]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                sizes.append(int((folder / name).read_text()))
    return min(sizes, default=16 << 30)


def usable_cpus() -> int:
    """How many CPUs this process may keep busy, by its affinity and its container's quota."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(count or 1 for count in counts)


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's own cgroup and all above it, as the limits of each hold for it."""
    lines = ["0::/", f"1:{controller}:/"]
    with suppress(OSError):
        lines = _MEMBERSHIP.read_text().splitlines()
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            top = _CGROUPS / controller if controllers else _CGROUPS
            yield from (top / folder for folder in (own, *own.parents))


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on what loading or running a model may use. See docs/limits.md."""

    max_memory: int = field(default_factory=machine_memory)
    timeout: float | None = None
    max_depth: int = 64
    max_nodes: int = 2_000_000

    def __post_init__(self) -> None:
        as_number("max_memory", self.max_memory)
        as_number("timeout", 0 if self.timeout is None else self.timeout)
        as_number("max_depth", self.max_depth)
        as_number("max_nodes", self.max_nodes)

    def enforced(self) -> AbstractContextManager[None]:
        """Hold the enclosed work to these limits."""
        return _within(_new_budget(self))


class _LiveBytes:
    """Counts the bytes of the large results that are still alive."""

    __slots__ = ("_entries", "held")

    def __init__(self) -> None:
        self.held = 0
        self._entries: dict[int, weakref.ref[object]] = {}

    def add(self, owner: object, size: int) -> None:
        if id(owner) not in self._entries:
            self._entries[id(owner)] = weakref.ref(owner, partial(self._remove, id(owner), size))
            self.held += size

    def _remove(self, key: int, size: int, _: object) -> None:
        del self._entries[key]
        self.held -= size


class _Budget(NamedTuple):
    limits: Limits
    deadline: float
    timeout: float
    most_bytes: int
    ledger: _LiveBytes
    is_stopped: Callable[[], object] | None = None


_DEFAULT_BUDGET = _Budget(Limits(), math.inf, 0, machine_memory(), _LiveBytes())
_budget: ContextVar[_Budget] = ContextVar("budget", default=_DEFAULT_BUDGET)


def _new_budget(limits: Limits) -> _Budget:
    """Start counting. A timeout that is already running still holds if it ends sooner."""
    outer = _budget.get()
    deadline = math.inf if limits.timeout is None else time.monotonic() + limits.timeout
    ending = min((deadline, limits.timeout or 0), (outer.deadline, outer.timeout))
    # The machine counts bytes in integers, and users write 2e9.
    most_bytes = int(min(limits.max_memory, 1 << 62))
    return _Budget(limits, *ending, most_bytes, _LiveBytes(), outer.is_stopped)


@contextmanager
def _within(budget: _Budget) -> Iterator[None]:
    outer = _budget.get()
    try:
        _budget.set(budget)
        yield
    except (MemoryError, RecursionError) as error:
        raise _exhausted(error) from None
    except GeneratorExit:  # Ctrl-C skipped the exit. This runs later, maybe on another thread.
        outer = outer if _budget.get() is budget else _budget.get()
        raise
    finally:
        _budget.set(outer)


def call_within(limits: Limits, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` under `limits`, in a copy of the caller's context.

    Unlike with `enforced`, no moment of Ctrl-C can leave the deadline, or any other context
    variable, set for the caller.
    """
    context = copy_context()
    context.run(_budget.set, _new_budget(limits))
    try:
        return context.run(function, *arguments)
    except (MemoryError, RecursionError) as error:
        raise _exhausted(error) from None


def _exhausted(error: Exception) -> LimitError:
    if isinstance(error, MemoryError):
        return LimitError("the machine ran out of memory.")
    return LimitError("it nests deeper than Python can follow.")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector for work that makes many lasting objects.

    That is process-wide, so use it inside `fork_guard()`, or a child would inherit the pause.
    """
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # Or this could undo another thread's `enable`.
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def current_limits() -> Limits:
    return _budget.get().limits


def memory_narrowed(size: int) -> AbstractContextManager[None]:
    """Let the enclosed work take at most `size` more bytes. The other limits stay as they are."""
    budget = _budget.get()
    return _within(budget._replace(most_bytes=min(budget.most_bytes, budget.ledger.held + size)))


def stopped_when(is_stopped: Callable[[], object]) -> AbstractContextManager[None]:
    """Let another thread stop the enclosed work, at its next node or kernel launch."""
    return _within(_budget.get()._replace(is_stopped=is_stopped))


def may_be_stopped() -> bool:
    budget = _budget.get()
    return budget.deadline < math.inf or budget.is_stopped is not None


def memory_left() -> int:
    budget = _budget.get()
    return budget.most_bytes - budget.ledger.held


def reserve(shape: Iterable[int], itemsize: int = 1) -> None:
    """Raise a LimitError if an array would not fit. Call it where input data sets the size."""
    # The compiler's symbolic sizes count as their examples, and its programs check the rest.
    dims = [int(getattr(dim, "example", dim)) for dim in shape]
    size, budget = math.prod(dims) * itemsize, _budget.get()
    if size + budget.ledger.held > budget.most_bytes:
        needs = f"a tensor of shape {dims} needs {byte_size(size)}"
        if size <= budget.most_bytes:
            needs += f" beside the {byte_size(budget.ledger.held)} of those in use"
        raise over_memory(needs)


def hold(owner: object, size: int) -> None:
    """Count `size` bytes against the memory limit for as long as `owner` lives."""
    if size < COUNTED_BYTES:
        return
    budget = _budget.get()
    budget.ledger.add(owner, size)
    if budget.ledger.held > budget.most_bytes:
        raise over_memory(f"the tensors in use need {byte_size(budget.ledger.held)}")


def over_memory(needs: str) -> LimitError:
    """Return the error for work that `needs` more than the memory limit."""
    return LimitError(
        f"{needs}, over the memory limit of {byte_size(_budget.get().most_bytes)}. "
        "If that is intended, raise --max-memory."
    )


def check_deadline() -> None:
    """Raise a LimitError if time is up or the work was stopped. Call it in any loop whose length a
    file or a value dictates."""
    budget = _budget.get()
    if time.monotonic() > budget.deadline:
        raise LimitError(f"stopped after {budget.timeout:g} s. To allow longer, raise --timeout.")
    if budget.is_stopped is not None and budget.is_stopped():
        raise LimitError("it was told to stop.")


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count = min(count, 1e300) / 1000
    return f"{count:.3g} PB"
