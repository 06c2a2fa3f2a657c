"""Makes a built-in function of `python_call.enter`. It imports nothing of graphrun, so that a
compiled library can have a copy."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

# What `enter` returns besides the machine's statuses. With the first, nothing has run. With the
# second, the run is done, but some outputs are Python's objects or are new caches.
OTHER_INPUTS, UNFINISHED = -1, -2
_METH_FASTCALL, _MOST_DTYPES = 0x80, 64
_NUMPY_SLOTS = {"PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182, "PyArray_SetBaseObject": 282}


class Api(IntEnum):
    """The words of the table that `enter` reads. Those from Python and NumPy have their C names."""

    RUN = 0
    FREE_CAPSULE = 1
    CAPSULE_NAME = 2
    NONE = 3
    DICT_TYPE = 4
    ARRAY_TYPE = 5
    PyArray_EquivTypes = 6
    PyArray_NewFromDescr = 7
    PyArray_SetBaseObject = 8
    PyCapsule_IsValid = 9
    PyCapsule_New = 10
    PyDict_GetItem = 11
    PyDict_Size = 12
    PyEval_RestoreThread = 13
    PyEval_SaveThread = 14
    PyList_Append = 15
    PyLong_AsSsize_t = 16
    PyLong_FromSsize_t = 17
    Py_DecRef = 18
    Py_IncRef = 19
    DTYPES = 20  # From here on, a dtype for each of ONNX's numbers.


class ExpectedInput(NamedTuple):
    """An array that `enter` accepts, and its registers. A free size is None in `shape`.

    It is dense, unless it is a cache that `grows` along an axis. Its capacity then goes to `room`.
    If such a cache `may_be_plain`, a dense array is accepted too, with a capacity of 0.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Sequence[int | None]
    address: int
    sizes: Sequence[int]
    grows: int = -1
    room: int = 0
    may_be_plain: bool = False


def binding(
    registers: int, inputs: Sequence[ExpectedInput] | None, presets: Iterable[tuple[int, int]] = ()
) -> np.ndarray[Any, Any]:
    """Return a workspace's table for `enter`. Its first word is the address of the registers.

    Keep `inputs` alive with it. With None, no dict is accepted. `presets` are other registers to
    fill when one is, with their values.
    """
    words = [registers, -1 if inputs is None else len(inputs)]
    for name, dtype, shape, address, sizes, grows, room, may_be_plain in inputs or ():
        words += id(name), id(dtype), len(shape), address, grows, room, may_be_plain
        for register, size in zip(sizes, shape, strict=True):
            words += register, -1 if size is None else size
    pairs = [word for pair in presets for word in pair]
    return np.array([*words, len(pairs) // 2, *pairs], np.int64)


def native_function(
    enter: int, free_capsule: int, run: int, dtypes: Mapping[int, np.dtype[Any]]
) -> Callable[[Any, Any, list[Any]], int]:
    """Return `enter(binding, feeds, results)`, given the routines' addresses. It is never freed.

    `feeds` is a dict, which no other thread may change, or else a command for the machine. The
    function returns a status. If the run is done, it has appended the outputs to `results`.
    """
    core = "core" if np.__version__.startswith("1.") else "_core"  # A library runs on either.
    capsule = import_module(f"numpy.{core}._multiarray_umath")._ARRAY_API
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_void_p)
    numpy_table = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    # Its capsules have its name, which tells them from those of another copy of the runtime.
    name = ctypes.create_string_buffer(b"enter_%x" % enter)
    words = [run, free_capsule, ctypes.addressof(name), id(None), id(dict), id(np.ndarray)]
    for entry in list(Api)[len(words) : Api.DTYPES]:
        if slot := _NUMPY_SLOTS.get(entry.name):
            words.append(ctypes.c_size_t.from_address(numpy_table + 8 * slot).value)
        else:
            words.append(address_in(ctypes.pythonapi, entry.name))
    table = np.array(words + [id(dtypes.get(code)) for code in range(_MOST_DTYPES)], np.int64)
    definition = (ctypes.c_size_t * 4)(ctypes.addressof(name), enter, _METH_FASTCALL, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, definition, dtypes)))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    function: Callable[..., int] = new(("PyCFunction_NewEx", ctypes.pythonapi))(
        definition, table, None
    )
    return function


def add_dtype(function: Any, code: int, dtype: np.dtype[Any]) -> None:
    """Let a function from `native_function` make outputs of one more dtype, which must last."""
    function.__self__[Api.DTYPES + code] = id(dtype)


def address_in(library: Any, name: str) -> int:
    """Return the address of a function in a library that ctypes has opened."""
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
