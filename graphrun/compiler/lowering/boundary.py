"""How values enter a block, and how they leave it for the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.arrays import Array, Opaque, constant
from graphrun.compiler.lowering.emitter import Action, Emitter
from graphrun.compiler.lowering.guards import Guards, is_fixed
from graphrun.compiler.lowering.launches import Buffer, NeedsData, needs
from graphrun.compiler.lowering.strides import dense_strides
from graphrun.compiler.memory import view_at
from graphrun.compiler.program.blocks import (
    InMemory,
    InPython,
    InRegisters,
    InWeights,
    Operand,
    Placement,
)
from graphrun.compiler.runtime.registers import Registers
from graphrun.ir import Dim, Graph, Tensor
from graphrun.ir.sizes import INT32_MAX, Expression, evaluated, expression
from graphrun.kernels.opcodes import Opcode
from graphrun.ops.size_arithmetic import MOST_OPERATIONS, MOST_SIZES

_FAR = 1 << 62
# An axis that is shorter, and has not yet varied, is more likely channels than a length.
_SHORT = 8


class BlockInputs:
    """Reads a block's inputs from the current run, and emits guards for what it assumes."""

    def __init__(
        self, registers: Registers, guards: Guards, emitter: Emitter, graph: Graph
    ) -> None:
        self._registers, self._guards, self._emitter = registers, guards, emitter
        self._inputs = graph.input_types
        self._symbols: dict[str, Any] = {}
        self._twins: dict[tuple[Dim, int], Any] = {}

    def value(self, name: str) -> Array | Opaque:
        placement = self._registers.placement(name)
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
        name, width = array.buffer.name, array.dtype.itemsize
        if (symbol := f"{name}[{place}]") not in self._symbols:
            address, emitter = self._registers[f"{name}.address"] + place * width, self._emitter
            value = view_at(address, np.dtype(f"i{width}"), ()).item()
            if array.dtype.kind != "i":
                self._guards.pin(symbol, value)
            emitter.guards.append(
                (Opcode.ADD, at := emitter.register(), f"{name}.address", place * width)
            )
            emitter.guards.append((Opcode.LOAD, symbol, at, width))
            is_fixed = array.dtype.kind != "i" or self._has_not_varied(symbol, value)
            self._symbols[symbol] = self._within(symbol, value, *_range_of(value, is_fixed))
        return self._symbols[symbol]

    def _sizes(self, formulas: tuple[Expression, ...]) -> tuple[Any, ...]:
        return tuple([evaluated(formula, self._symbol) for formula in formulas])

    def _symbol(self, name: str) -> Any:
        if name not in self._symbols:
            value = self._registers[name]
            is_element = name.endswith("]")
            self._symbols[name] = (
                self._within(name, value, *_range_of(value))
                if is_element
                else self._axis(name, value)
            )
        return self._symbols[name]

    def _axis(self, name: str, size: int) -> Any:
        """The symbol or fixed size for an axis. Sizes 0 and 1 change what ops mean, so each gets
        its own blocks."""
        value, _, axis = name.rpartition(":")
        shape = getattr(self._inputs.get(value), "shape", None) or ()
        declared = axis if axis == "room" else next(iter(shape[int(axis) :]), None)
        is_fixed = isinstance(declared, int) or (not declared and self._has_not_varied(name, size))
        if is_fixed or not 2 <= size <= INT32_MAX:
            return self._within(name, size, size, size)
        if (twin := self._twins.get((declared, size))) is not None:
            self._emitter.guard(Opcode.WITHIN, name, twin.parts, twin.parts)
            return twin
        symbol = self._within(name, size, 2, INT32_MAX)
        if declared:
            self._twins[declared, size] = symbol
        return symbol

    def _has_not_varied(self, name: str, value: int) -> bool:
        seen = self._guards.pins.setdefault(("seen", name, 0), set())
        if len(seen) < 2:
            seen.add(value)
        return abs(value) < _SHORT and seen == {value}

    def _within(self, name: str, value: int, low: int, high: int) -> Any:
        self._emitter.guard(Opcode.WITHIN, name, low, high)
        return self._guards.symbol(name, low, high, value)


def _range_of(element: int, is_fixed: bool = False) -> tuple[int, int]:
    if is_fixed or abs(element) > _FAR:
        return element, element
    if abs(element) <= INT32_MAX:
        return -INT32_MAX, INT32_MAX
    return (INT32_MAX + 1, _FAR) if element > 0 else (-_FAR, -INT32_MAX - 1)


class Varying(NamedTuple):
    """A block's output whose elements, or sizes along `axes`, get new symbols. The next block then
    serves any values of them."""

    value: Array
    axes: tuple[int, ...]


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
        if array.is_known and array.dtype.kind in "ib" and array.size <= _SHORT and not axes:
            elements = [named(f"{name}[{at}]", x) for at, x in enumerate(array.elements.flat)]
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
            value.dtype, value.shape, tuple(map(expression, value.elements.flat))
        ), None
    strides = dense_strides(value.shape) if value.is_contiguous else value.strides
    shape_and_strides = (tuple(map(expression, sizes)) for sizes in (value.shape, strides))
    return InMemory(value.dtype, *shape_and_strides), value  # type: ignore[arg-type]


def is_heavy(array: Array) -> bool:
    sizes = (*array.shape, *array.strides, array.offset)
    return any(getattr(size, "weight", 0) > MOST_OPERATIONS for size in sizes)
