"""Bring tensors that were dumped from a device into the model's own layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphrun.errors import tolerating_failure
from graphrun.ir import Tensor, Value
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import distance, form, is_continuous
from graphrun.validation.compare.verdict import like

# A layout other than the last one's is taken only if its error is this much smaller.
_CLEARLY = 2


def in_our_layout(case: Case, dumped: Mapping[str, Any]) -> tuple[dict[str, Value], set[str]]:
    """The values, and the names of those whose channels had been moved.

    A value may be raw bytes, and is left out if they fit no type. Where the shape does not tell the
    layout, the numbers do. So the graph runs, and goes on from each dumped value.
    """
    fitted: dict[str, Value] = {}
    rearranged: set[str] = set()
    was_moved = False

    def fit(name: str) -> None:
        nonlocal was_moved
        ours = values[name]
        readings = list(_readings(ours, dumped[name])) if isinstance(ours, np.ndarray) else []
        if not readings:
            return
        errors = [
            distance(ours, reading).rms * (1 if is_moved == was_moved else _CLEARLY)
            for is_moved, reading in readings
        ]
        is_moved, fitted[name] = readings[int(np.argmin(errors))]
        rearranged.update([name] * is_moved)
        was_moved = is_moved if ours.ndim > 3 and min(ours.shape[1:]) > 1 else was_moved
        if form(value := like(ours, fitted[name])) == form(ours) and name not in case.feeds:
            values[name] = value

    values = dict(case.feeds)
    for name in values.keys() & dumped.keys():
        fit(name)
    with tolerating_failure():
        for node in case.steps(values):
            for name in dumped.keys() & node.outputs:
                fit(name)
    others = {name: x for name, x in dumped.items() if not isinstance(x, bytes)}
    return others | fitted, rearranged


def _readings(ours: Tensor, dumped: Any) -> Iterator[tuple[bool, Tensor]]:
    """Each way to read `dumped` with our shape, and whether that moves the channels."""
    for array in _arrays(ours, dumped):
        if array.size != ours.size:
            continue
        if _fits(array, ours.shape):
            yield False, array.reshape(ours.shape)
        for source, target in ((-1, 1), (1, -1)) if ours.ndim > 2 else ():
            stored = np.moveaxis(ours, target, source).shape
            if _fits(array, stored) and (source == -1 or array.ndim > 1):
                moved = np.moveaxis(array.reshape(stored), source, target)
                yield True, np.ascontiguousarray(moved)


def _arrays(ours: Tensor, dumped: Any) -> list[Tensor]:
    if not isinstance(dumped, bytes):
        return [dumped] if isinstance(dumped, np.ndarray) else []
    # Devices write every tensor as float32, or keep floats in 16 bits and integers in 32.
    others = ("<f4", "<f2") if is_continuous(ours) else ("<i4", "<f4")
    dtypes = dict.fromkeys((ours.dtype, *(np.dtype(name) for name in others)))
    fitting = (x for x in dtypes if x.itemsize * ours.size == len(dumped) and x.kind != "O")
    return [np.frombuffer(dumped, dtype) for dtype in fitting]


def _fits(array: Tensor, shape: tuple[int, ...]) -> bool:
    """Dumps are often flat, or lack axes of size 1."""
    return array.ndim <= 1 or array.squeeze().shape == tuple(size for size in shape if size != 1)
