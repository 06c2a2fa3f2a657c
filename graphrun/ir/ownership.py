"""Makes sure that a run's results share no memory with weights, inputs or each other."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from graphrun.ir import Value
from graphrun.limits import hold


def owned(value: Value, taken: set[int]) -> Value:
    """`value` for the caller to keep and change: no view of a weight, an input or an output.

    `taken` holds the ids of the objects whose memory the caller already has.
    """
    if isinstance(value, np.ndarray):
        owner, flags = _owner(value), value.flags
        if owner in taken or not (flags.writeable and flags.c_contiguous):
            copy = value.copy()
            hold(copy, copy.nbytes)
            return copy
        taken.add(owner)
    elif isinstance(value, list):
        return [owned(item, taken) for item in value]
    return value


def owners(values: Iterable[Value]) -> set[int]:
    found = set()
    for value in values:
        if isinstance(value, list):
            found |= owners(value)
        else:
            found.add(_owner(value))
    return found


def _owner(array: Any) -> int:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return id(array)
