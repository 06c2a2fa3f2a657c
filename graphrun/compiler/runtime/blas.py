"""Keeps BLAS's threads from competing with ours, for nodes that run in NumPy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from graphrun.concurrency import fork_guard

# The token of the one call that has limited BLAS. Unlike a lock, it can be taken inside `try`.
_blas_claim: dict[str, object] = {}


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. That is process-wide, so only one caller at a time does it."""
    token = object()
    try:
        if _blas_claim.setdefault("token", token) is token:
            with _thread_pools().limit(limits=1, user_api="blas"):
                yield
        else:
            yield
    finally:
        if _blas_claim.get("token") is token:
            _blas_claim.clear()


@cache
def _thread_pools() -> Any:
    with fork_guard():
        from threadpoolctl import ThreadpoolController  # Most models never need it.

        return ThreadpoolController()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blas_claim.clear)
