"""The table of PyTorch's ops, and how a node's arguments reach an op's function.

A function's parameters are named as in the op's schema, with the same defaults, so one function
serves all overloads. `self` is called `x`, and so is a first argument of any other name. An
argument that the function does not name is refused. The annotations say what it gets:

    Var        a tensor as it is, or a Python number as a scalar
    Converted  the same, in the dtype of the op's result. That is how types are promoted
    Numeric    the same, but with bool and small integers as int32, which ONNX can compute with
    Precise    the same, and with 16-bit floats as float32, to be rounded once as PyTorch does
    Axis       an axis of `x`, counted from 0. A scalar `x` is given one axis first
    Axes       a list of such axes. None or an empty list means all
    Size       an int, or an int64 scalar where it is free
    Number     a Python number, or a scalar where it is computed
    int, bool, float, str and lists of them must be constants

A parameter `dtype` gets the dtype of the result, and `call` the `AtenCall`. Each result is cast to
the dtype that the file declares.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.importers.complex_values import Complex, on_parts, part_dtype
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.calls import AtenCall, Unreadable, leaves, mapped
from graphrun.importers.pytorch.ops.common import axis_of, is_float, numeric, precise, tensor
from graphrun.importers.pytorch.schema import STRIDED, SYSTEM
from graphrun.importers.table import OpTable
from graphrun.ir import TensorType
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import NARROW_FLOATS, DType
from graphrun.limits import reserve

Converted: TypeAlias = Var
Numeric: TypeAlias = Var
Precise: TypeAlias = Var
Axis: TypeAlias = int
Axes: TypeAlias = Sequence[int]
Size: TypeAlias = Any
Number: TypeAlias = Any

_Function = TypeVar("_Function", bound=Callable[..., Any])

TABLE = OpTable(SYSTEM)
FUNCTIONS: dict[str, Callable[..., Any]] = {}
COMPLEX_FUNCTIONS: dict[str, Callable[..., Any]] = {}
_LINEAR: set[str] = set()

# Arguments that bear only on memory, speed or gradients.
IGNORED = frozenset(
    [
        "allow_tf32",
        "benchmark",
        "check_errors",
        "deterministic",
        "cudnn_enable",
        "cudnn_enabled",
        "device",
        "implicit",
        "memory_format",
        "non_blocking",
        "pin_memory",
        "scale_grad_by_freq",
        "sparse",
        "sparse_grad",
    ]
)
_WORKING_DTYPES: dict[str, Callable[[DType], DType]] = {
    "Converted": lambda dtype: dtype,
    "Numeric": numeric,
    "Precise": precise,
}
_CONSTANTS = ("int", "bool", "float", "str", "Axis", "Axes")


def aten(names: str, *, linear: bool = False) -> Callable[[_Function], _Function]:
    """Add a function for these ops, given as in "abs absolute". Other namespaces are written out.

    A `linear` op only moves or adds elements, so it also serves each part of a complex tensor.
    """

    def add(function: _Function) -> _Function:
        for op in _full_names(names):
            FUNCTIONS[op] = function
            _register(op)
            if linear:
                _LINEAR.add(op)
        return function

    return add


def aten_complex(names: str) -> Callable[[_Function], _Function]:
    """Add the function for nodes of these ops that take or give a complex tensor."""

    def add(function: _Function) -> _Function:
        for op in _full_names(names):
            COMPLEX_FUNCTIONS[op] = function
            _register(op)
        return function

    return add


def _full_names(names: str) -> list[str]:
    return [name if "." in name else f"aten.{name}" for name in names.split()]


def _register(op: str) -> None:
    def convert(b: Builder, *inputs: Any, call: AtenCall) -> tuple[Any, ...]:
        return _converted(b, op, call, inputs)

    if op not in TABLE.functions:
        TABLE(op)(convert)


def _converted(b: Builder, op: str, call: AtenCall, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    kinds = call.output_types
    if all(kind and _is_empty(kind) for kind in kinds):
        return tuple(_empty(b, kind) for kind in kinds)
    require(
        all(meta is None or meta.layout == STRIDED for meta in call.output_metas),
        "its result is a sparse tensor.",
    )
    inputs = tuple(_with_parts(b, x) for x in inputs)
    dtype: Any = kinds[0].dtype if kinds and kinds[0] else None
    is_complex = any(isinstance(x, Complex) for x in inputs) or (
        dtype is not None and dtype.kind == "c"
    )
    if function := (COMPLEX_FUNCTIONS if is_complex else FUNCTIONS).get(op):
        result = _called(b, function, call, dtype, inputs)
    else:
        require(
            op in _LINEAR, f"it is not supported on {'complex' if is_complex else 'real'} tensors."
        )
        is_mixed = any(isinstance(x, Var) and is_float(x) for x in inputs)
        require(not is_mixed, "it mixes real and complex tensors.")
        result = on_parts(partial(_called, b, FUNCTIONS[op], call, part_dtype(dtype)), inputs)
    return tuple(_conformed(b, x, kind) for x, kind in zip(leaves(result), kinds, strict=False))


def _called(
    b: Builder, function: Callable[..., Any], call: AtenCall, dtype: DType | None, inputs: Any
) -> Any:
    formals = parameters(function)
    given: dict[str, Any] = {}
    for at, (name, value) in enumerate(call.given(inputs).items()):
        key = parameter_for(name, at, formals)
        require(not isinstance(value, Unreadable), f"its argument {name!r} is no tensor or number.")
        if key in formals:
            given[key] = value
        else:
            is_harmless = value is None or name in IGNORED or name == "layout"
            require(is_harmless, f"its argument {name!r} is not supported.")
    given |= {key: x for key, x in (("dtype", dtype), ("call", call)) if key in formals}
    # PyTorch does not round a number to 16 bits before it computes with it.
    is_lossy = dtype in NARROW_FLOATS and any(_is_rounded(x, dtype) for x in given.values())
    for name, formal in formals.items():
        value = given.get(name, formal.default)
        require(value is not formal.empty, f"it lacks the argument {name!r}.")
        annotation = formal.annotation.replace("Numeric", "Precise" if is_lossy else "Numeric")
        given[name] = _prepared(b, name, annotation, value, dtype, given)
    result = function(b, **given)
    return tuple(result) if isinstance(result, list) else result


def _is_rounded(value: Any, dtype: DType | None) -> bool:
    with np.errstate(all="ignore"):
        return isinstance(value, int | float) and np.array(value).astype(dtype).item() != value


def parameter_for(name: str, at: int, formals: Mapping[str, Any]) -> str:
    """The parameter that gets the argument of this name and position."""
    name = {"self": "x", "b": "other", "from": "start"}.get(name.lower(), name.lower())
    return "x" if at == 0 and name not in formals and "x" in formals else name


def _prepared(
    b: Builder, name: str, annotation: str, value: Any, dtype: Any, others: dict[str, Any]
) -> Any:
    """An argument as its parameter's annotation asks for it."""
    kind = annotation.rpartition("[")[2].partition("]")[0].partition(" ")[0]
    if kind in _CONSTANTS:
        value = mapped(partial(_constant, name), value)
    if kind in ("Axis", "Axes"):
        if rank_of(others["x"]) == 0:
            others["x"] = b.Unsqueeze(others["x"], [0])
        every = list(range(rank_of(others["x"])))
        axes = mapped(lambda axis: axis and axis_of(others["x"], axis), value)
        return axes if kind == "Axis" else [x for x in leaves(axes) if x is not None] or every
    if kind in ("Size", "Number"):
        return mapped(lambda x: x if _is_computed(x) else _constant(name, x), value)
    if kind == "Var" or kind in _WORKING_DTYPES:
        wanted = _WORKING_DTYPES[kind](dtype) if kind in _WORKING_DTYPES else None
        return mapped(lambda x: None if x is None else tensor(b, x, wanted, dtype), value)
    return value


def _is_computed(value: Any) -> bool:
    return isinstance(value, Var) and (value.constant is None or value.rank != 0)


def _constant(name: str, value: Any) -> Any:
    if not isinstance(value, Var):
        return value
    known = value.constant
    if known is None or known.size != 1:
        raise GraphrunError(f"its argument {name!r} must be constant, but is computed at run time.")
    return known.item()


@cache
def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """All but the builder."""
    return dict(list(inspect.signature(function).parameters.items())[1:])


def _with_parts(b: Builder, value: Any) -> Any:
    """A complex weight as its two parts."""
    is_complex = isinstance(value, Var) and value.dtype is not None and value.dtype.kind == "c"
    return Complex.constant(b, value.constant) if is_complex else value


def _is_empty(kind: TensorType) -> bool:
    shape = kind.shape or ()
    return 0 in shape and all(isinstance(size, int) for size in shape)


def _empty(b: Builder, kind: Any) -> Any:
    reserve([max(size, 1) for size in kind.shape])
    return _with_parts(b, b.constant(np.zeros(kind.shape, kind.dtype)))


def _conformed(b: Builder, value: Any, kind: Any) -> Any:
    """A result in the dtype that the file declares. One of another shape is refused."""
    if kind is None or _is_empty(kind):
        return value if kind is None else _empty(b, kind)
    if isinstance(value, Complex):
        part = TensorType(part_dtype(kind.dtype), kind.shape)
        return Complex(_conformed(b, value.real, part), _conformed(b, value.imag, part))
    if value is None:  # A result that only PyTorch's own backward pass can use.
        return None
    value = tensor(b, value, kind.dtype)
    shape = value.shape
    if None in (shape, kind.shape) or shape == kind.shape:
        return value
    if all(size == 1 for size in (*shape, *kind.shape)) and math.prod(kind.shape) == 1:
        return b.Reshape(value, np.array(kind.shape, np.int64))
    pairs = zip(shape, kind.shape, strict=False)
    differs = any(type(x) is type(y) is int and x != y for x, y in pairs)
    require(
        len(shape) == len(kind.shape) and not differs,
        f"it would give {value.type}, but the file declares {kind}.",
    )
    return value
