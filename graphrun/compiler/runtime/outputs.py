"""The outputs that the native call cannot finish: Python's own objects, and new growing caches."""

from array import array
from collections.abc import Iterable

import numpy as np

from graphrun.compiler.memory import address_of, view_at
from graphrun.compiler.runtime import growing_cache
from graphrun.ir import Value
from graphrun.ir.dtypes import dtype_of_code
from graphrun.ir.ownership import owned, owners
from graphrun.kernels.opcodes import OUTPUT_WORDS, Output

_ADDRESS, _ALLOCATION, _OWNER, _GROWS, _DTYPE, _ROWS, _RANK, _SIZES = map(int, Output)


def finish(
    results: list[Value], records: "array[int]", objects: dict[int, Value], feeds: Iterable[Value]
) -> bool:
    """Complete `results` from their records. Return whether any is the first of a growing cache.

    An object that shares memory with an input, a weight or an earlier output is copied.
    """
    taken, has_first = None, False
    for number, result in enumerate(results):
        at = number * OUTPUT_WORDS
        is_new, axis, rows = records[at + _ALLOCATION], records[at + _GROWS], records[at + _ROWS]
        if is_new and axis >= 0:
            growing_cache.register(result if rows < 0 else result.base, axis)
            has_first |= rows < 0
        elif not is_new and axis < 0:
            taken = owners(feeds) if taken is None else taken
            results[number] = _from_object(records[at : at + OUTPUT_WORDS], objects, taken)
    return has_first


def _from_object(record: "array[int]", objects: dict[int, Value], taken: set[int]) -> Value:
    whole = objects[record[_OWNER]]
    if not record[_DTYPE]:
        return owned(whole, taken)
    shape = tuple(record[_SIZES : _SIZES + record[_RANK]])
    layout = record[_ADDRESS], dtype_of_code(record[_DTYPE]), shape
    is_whole = (
        type(whole) is np.ndarray
        and (address_of(whole), whole.dtype, whole.shape) == layout
        and whole.flags.c_contiguous
    )
    return owned(whole, taken) if is_whole else view_at(*layout).copy()
