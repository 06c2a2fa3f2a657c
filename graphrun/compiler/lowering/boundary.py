"""How values enter a block, and how they leave it for the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.arrays import Array, Opaque, constant
from graphrun.compiler.lowering.emitter import Action, Emitter
from graphrun.compiler.lowering.examples import Example
from graphrun.compiler.lowering.guards import Guards, is_fixed
from graphrun.compiler.lowering.launches import Buffer, NeedsData, needs
from graphrun.compiler.lowering.strides import dense_strides
from graphrun.compiler.program.blocks import (
    InMemory,
    InPython,
    InRegisters,
    InWeights,
    Operand,
    Placement,
)
from graphrun.ir import Dim, Graph, Tensor
from graphrun.ir.sizes import Expression, Size, evaluated, expression
from graphrun.kernels.opcodes import Opcode
from graphrun.ops.size_arithmetic import MOST_OPERATIONS, MOST_SIZES

# So many integers that vary can pass to the next block in registers.
_MOST_IN_REGISTERS = 8


class BlockInputs:
    """Reads a block's inputs from its example, and emits guards for what it assumes."""

    def __init__(self, example: Example, guards: Guards, emitter: Emitter, graph: Graph) -> None:
        self._example, self._guards, self._emitter = example, guards, emitter
        self._inputs = graph.input_types
        self._symbols: dict[str, Any] = {}
        self._twins: dict[tuple[Dim, int], Any] = {}

    def value(self, name: str) -> Array | Opaque:
        placement = self._example.placement(name)
        self._emitter.guard(Opcode.WITHIN, f"{name}.placement", placement, placement)
        match placement:
            case InMemory(dtype, shape, strides, grows):
                buffer = Buffer(0, name=name, grows=grows)
                buffer.capacity = 0 if grows is None else self._symbol(f"{name}:room")
                array = Array(buffer, dtype, self._sizes(shape), self._sizes(strides))
                buffer.whole = array if name in self._inputs else None
                return array
            case InRegisters(dtype, shape, elements):
                return constant(np.array(self._sizes(elements), object).reshape(shape), dtype)
            case InWeights(recipe, view):
                return Array(Buffer(0, recipe), *view) if view else Opaque(Buffer(0, recipe))
        return Opaque(Buffer(0, name=name))

    def load(self, array: Array) -> Tensor:
        """Read an array's elements. Signed integers become sizes, and others are specialized on."""
        needs(array.size <= MOST_SIZES, "it depends on the values of a large tensor")
        if array.buffer.name is None or not is_fixed(array.offset):
            raise NeedsData
        shape = tuple(map(int, array.shape))
        strides = [
            int(step) if size > 1 else 0 for size, step in zip(shape, array.strides, strict=True)
        ]
        places = [array.offset + int(np.dot(index, strides)) for index in np.ndindex(shape)]
        elements = np.array([self._element(array, place) for place in places], object).reshape(
            shape
        )
        if array.dtype.kind == "i":
            return elements
        return elements.astype(f"i{array.dtype.itemsize}").view(array.dtype)

    def _element(self, array: Array, place: int) -> Any:
        name, width = str(array.buffer.name), array.dtype.itemsize
        if (symbol := f"{name}[{place}]") not in self._symbols:
            found, emitter = self._example.element(symbol, name, place, array.dtype), self._emitter
            emitter.guards.append(
                (Opcode.ADD, at := emitter.register(), f"{name}.address", place * width)
            )
            emitter.guards.append((Opcode.LOAD, symbol, at, width))
            self._symbols[symbol] = self._within(symbol, *found)
        return self._symbols[symbol]

    def _sizes(self, formulas: tuple[Expression, ...]) -> tuple[Any, ...]:
        return tuple([evaluated(formula, self._symbol) for formula in formulas])

    def _symbol(self, name: str) -> Any:
        if name not in self._symbols:
            is_element = name.endswith("]")
            self._symbols[name] = (
                self._within(name, *self._example.number(name)) if is_element else self._axis(name)
            )
        return self._symbols[name]

    def _axis(self, name: str) -> Any:
        """The symbol or fixed size for an axis. Equal axes of one declared name share a symbol."""
        value, _, axis = name.rpartition(":")
        shape = getattr(self._inputs.get(value), "shape", None) or ()
        declared = axis if axis == "room" else next(iter(shape[int(axis) :]), None)
        size, low, high = self._example.axis(name, declared)
        if low < high and (twin := self._twins.get((declared, size))) is not None:
            self._emitter.guard(Opcode.WITHIN, name, twin.parts, twin.parts)
            return twin
        symbol = self._within(name, size, low, high)
        if declared and type(symbol) is Size:
            self._twins[declared, size] = symbol
        return symbol

    def _within(self, name: str, value: int, low: int, high: int) -> Any:
        self._emitter.guard(Opcode.WITHIN, name, low, high)
        return self._guards.symbol(name, low, high, value)


class Varying(NamedTuple):
    """A block's output whose elements, or sizes along `axes`, get new symbols. The next block then
    serves any values of them."""

    value: Array
    axes: tuple[int, ...]


def in_one_form(value: Array | Opaque | Varying) -> Array | Opaque | Varying:
    """Make an output's placement independent of the way in which the run has come here."""
    array = value.value if isinstance(value, Varying) else value
    if not isinstance(array, Array):
        return value
    if _fits_registers(array):
        return Varying(array, ())
    return (
        value if value is array and array.is_constant else Varying(array, tuple(range(array.ndim)))
    )


def _fits_registers(array: Array) -> bool:
    return array.is_known and array.dtype.kind in "ib" and array.size <= _MOST_IN_REGISTERS


def leaving(values: Mapping[str, Array | Opaque | Varying], emitter: Emitter) -> Action:
    """The action that puts the values where later blocks look for them."""
    symbols: dict[str, Any] = {}
    placed = {name: _placed(name, value, symbols) for name, value in values.items()}

    def write() -> None:
        # A loop may swap two values, so all are read before any is written.
        assignments: dict[str, Operand] = {
            name: emitter.copied(emitter.size(size)) for name, size in symbols.items()
        }
        for name, (placement, value) in placed.items():
            owner = emitter.owner(value.buffer) if value else 0
            assignments |= {f"{name}.placement": placement, f"{name}.owner": owner}
            emitter.body += [(Opcode.RETAIN, owner)] * (owner != 0)
            if isinstance(value, Array):
                assignments[f"{name}.address"] = emitter.address(value)
        for register, operand in assignments.items():
            emitter.assign(register, operand)

    return Action([value.buffer for _, value in placed.values() if value], write)


def _placed(
    name: str, value: Array | Opaque | Varying, symbols: dict[str, Any]
) -> tuple[Placement, Array | Opaque | None]:
    """Decide where a block's output is stored, and what must be in memory for that."""

    def named(symbol: str, size: Any) -> str:
        symbols[symbol] = size
        return symbol

    if isinstance(value, Opaque):
        recipe = value.buffer.recipe
        return (InWeights(recipe, None), None) if recipe else (InPython(), value)
    if isinstance(value, Array) and is_heavy(value):
        value = Varying(value, tuple(range(value.ndim)))
    if isinstance(value, Varying):
        array, axes = value
        if _fits_registers(array) and not axes:
            elements = [named(f"{name}[{at}]", x) for at, x in enumerate(array.elements.ravel())]
            return InRegisters(array.dtype, array.shape, tuple(elements)), None
        shape = [
            named(f"{name}:{axis}", size) if axis in axes else expression(size)
            for axis, size in enumerate(array.shape)
        ]
        return InMemory.dense(array.dtype, shape), array.contiguous()
    if value.is_constant:
        assert value.buffer.recipe
        view = value.dtype, value.shape, value.strides, value.offset
        return InWeights(value.buffer.recipe, view), None
    if value.is_known:
        return InRegisters(
            value.dtype, value.shape, tuple(map(expression, value.elements.ravel()))
        ), None
    strides = dense_strides(value.shape) if value.is_contiguous else value.strides
    shape_and_strides = (tuple(map(expression, sizes)) for sizes in (value.shape, strides))
    return InMemory(value.dtype, *shape_and_strides), value  # type: ignore[arg-type]


def is_heavy(array: Array) -> bool:
    sizes = (*array.shape, *array.strides, array.offset)
    return any(getattr(size, "weight", 0) > MOST_OPERATIONS for size in sizes)
