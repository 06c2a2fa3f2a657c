"""The outputs that the native call cannot finish: Python's own objects, and growing caches."""

from array import array
from collections.abc import Container, Iterable

import numpy as np

from graphrun.compiler.memory import address_of, view_at
from graphrun.compiler.runtime import growing_cache
from graphrun.ir import Value
from graphrun.ir.dtypes import dtype_of_code
from graphrun.ir.ownership import owned, owners
from graphrun.kernels.opcodes import OUTPUT_WORDS, Output

_ADDRESS, _ALLOCATION, _OWNER, _GROWS, _DTYPE, _RANK, _SIZES = map(int, Output)


def finish(
    results: list[Value],
    records: "array[int]",
    objects: dict[int, Value],
    caches: Container[int],
    feeds: Iterable[Value],
) -> bool:
    """Complete `results` from their records, and return whether any may come back as a cache.

    `caches` has the keys of the `objects` that were extended in place. Any other object that shares
    memory with an input, a weight or an earlier output is copied.
    """
    taken, may_return = None, False
    for number, result in enumerate(results):
        at = number * OUTPUT_WORDS
        if records[at + _ALLOCATION]:
            if 0 <= (axis := records[at + _GROWS]) < result.ndim:
                growing_cache.register_first(result, axis)
                may_return = True
        elif not records[at + _DTYPE] and records[at + _OWNER] in caches:
            results[number], may_return = objects[records[at + _OWNER]], True
        else:
            taken = owners(feeds) if taken is None else taken
            results[number] = _from_object(records[at : at + OUTPUT_WORDS], objects, taken)
    return may_return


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
