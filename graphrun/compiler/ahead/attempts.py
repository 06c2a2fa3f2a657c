"""Makes one block for a made-up example, and finds out why if a step has no kernel for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.ahead.dry_runs import lacks_only_shapes, on_empty_inputs, outputs_like
from graphrun.compiler.ahead.free_sizes import FreeSizes
from graphrun.compiler.ahead.samples import Sample
from graphrun.compiler.ahead.states import RunState
from graphrun.compiler.ahead.summary import THREADS
from graphrun.compiler.ahead.terms import ANY, Interval, overlap
from graphrun.compiler.fusion.nodes import leaves, parts
from graphrun.compiler.lowering import Compiler
from graphrun.compiler.lowering.arrays import Array, Opaque
from graphrun.compiler.lowering.examples import MOST_VALUES, with_range
from graphrun.compiler.lowering.guards import Unsupported, example, is_fixed
from graphrun.compiler.lowering.rules.registry import InNumpy, Values
from graphrun.compiler.lowering.schedule import Step
from graphrun.compiler.lowering.walk import Walk, places_of
from graphrun.compiler.program.blocks import Block, Placement
from graphrun.errors import GraphrunError, LimitError, listing
from graphrun.formats.inputs.size_guards import SizeGuards
from graphrun.ir import Dim, Node
from graphrun.ir.dtypes import DType, dtype_name
from graphrun.ir.sizes import INT32_MAX, Expression, Generality, written
from graphrun.limits import MOST_THREADS
from graphrun.ops.binding import failed_assertion

_FIRST_ELEMENT = 16
_ARITHMETIC = "Add", "Sub", "Mul", "Div", "Mod", "ReduceProd", "ReduceSum"
# An input's smaller sizes get blocks of their own.
_LEAST_FREE = {Generality.TUNED: 2, Generality.GENERAL: 1, Generality.STEPWISE: 0}


@dataclass
class MadeUpExample:
    """A sample of the symbols, as the `Example` for a block.

    Elements that the block loads are added to `sample`, and the ranges of their dtypes to `loaded`.
    """

    inputs: FreeSizes
    state: RunState
    sample: Sample
    generality: Generality
    loaded: dict[str, Interval] = field(default_factory=dict)

    def placement(self, name: str) -> Placement:
        return self.state.placements[name]

    def axis(self, symbol: str, declared: Dim) -> tuple[int, int, int]:
        if symbol.endswith(":room"):  # Examples that differ keep a guard from tying two together.
            self.loaded[symbol] = 0, INT32_MAX
            return self.sample.setdefault(symbol, 1024 + len(self.sample)), 0, INT32_MAX
        if isinstance(alias := self.inputs.aliases.get(symbol, symbol), int):
            return alias, alias, alias
        size = self.sample[str(alias)]
        if alias not in self.inputs.ranges:
            low, high = self.state.known.get(alias, ANY)
            return (size, size, size) if low == high else (size, 0, INT32_MAX)
        least = _LEAST_FREE[self.generality]
        return size, *overlap(
            self.inputs.ranges[alias], (least, INT32_MAX) if size >= least else (size, size)
        )

    def number(self, symbol: str) -> tuple[int, int, int]:
        if symbol == THREADS:
            self.loaded[symbol] = 1, MOST_THREADS
            self.sample.setdefault(symbol, 2)
        value, low, high = with_range(self.sample[symbol])
        least, greatest = self.state.known.get(symbol, ANY)
        if least == greatest and self.generality == Generality.STEPWISE:
            return value, value, value
        return value, max(low, 0) if least >= 0 else low, high

    def element(self, symbol: str, name: str, place: int, dtype: DType) -> tuple[int, int, int]:
        if dtype.kind == "b":
            self.loaded[symbol] = 0, 1
            return (value := self.sample.setdefault(symbol, 1)), value, value
        if dtype.kind != "i":
            raise Unsupported(f"its code depends on the {dtype_name(dtype)} values of {name!r}")
        self.loaded[symbol] = overlap(ANY, (np.iinfo(dtype).min, np.iinfo(dtype).max))
        self.sample.setdefault(symbol, _FIRST_ELEMENT)
        return self.number(symbol)

    def pin(self, what: Expression, value: int, choices: int) -> None:
        # A step alone does not know that a list of axes, say, always has the same length.
        is_few = self.generality == Generality.STEPWISE and 0 <= value < MOST_VALUES
        if choices > MOST_VALUES and not is_few:
            raise Unsupported(f"its code depends on the very value of {written(what)}")


class Refusal(NamedTuple):
    """Why the step at a position cannot run in a block.

    If it `is_invalid`, the op itself refuses such inputs. Otherwise only a kernel is missing.
    There is no `reason` if an earlier step is to blame.
    """

    position: int
    node: str
    reason: str
    is_invalid: bool
    has_empty_input: bool = False


class AheadWalk(Walk):
    """Builds a block with no step in NumPy.

    A step that would need it ends the block, with a `refusal`. If its inputs are valid, the block
    hands on outputs of the right shapes, so that the steps after it can be tried too.
    """

    def __init__(self, compiler: Compiler, made_up: MadeUpExample) -> None:
        super().__init__(compiler, made_up.state.position, made_up)
        self._sample, self._size_guards = made_up.sample, made_up.inputs.guards
        self._check_caches = made_up.inputs.check_caches
        self.refusal: Refusal | None = None
        self.lowered: set[int] = set()
        self._overflows = False
        self._without_kernel: set[Node] = set()

    def block(self) -> Block:
        try:
            return super().block()
        except LimitError:
            raise
        except GraphrunError as error:
            self.refusal = self.refusal or Refusal(self._start, "", str(error), is_invalid=True)
            return Block(self._start, tuple(self._emitter.guards), ())

    def _walk(self) -> int | None:
        if self._start == 0 and self._size_guards:
            self._check_sizes(self._size_guards)
        return super()._walk()

    def _check_sizes(self, guards: SizeGuards) -> None:
        """Take a guard for each requirement that the model's export has left on its inputs."""
        arrays = {name: self._value(name) for name in guards.inputs if name in self._births}
        try:
            guards.check_shapes({n: x.shape or (x.elements.item(),) for n, x in arrays.items()})
        except (TypeError, Unsupported) as error:
            reason = "a guard on the inputs' sizes needs more than integer arithmetic"
            self.refusal = Refusal(-1, "the export", reason, is_invalid=False)
            raise GraphrunError(reason) from error

    def _return(self) -> None:
        names = self._compiler.graph.outputs
        if others := [name for name in names if isinstance(self._value(name), Opaque)]:
            node, reason = f"output {listing(others)}", "a library gives only numeric tensors"
            self.refusal = Refusal(len(self._steps), node, reason, is_invalid=False)
            raise GraphrunError(reason)
        continued = filter(None, (self._value(name).buffer.continues for name in names))
        self._check_caches({past.name: axis for past, axis, _ in continued})
        super()._return()

    def _attempt(self, step: Step, values: Values, is_first: bool) -> Any:
        # Past this size, shapes are computed by kernels, and that would double the blocks.
        sizes = (x.size for x in values.values() if isinstance(x, Array) and not is_fixed(x.size))
        if max(map(example, sizes), default=0) > INT32_MAX:
            raise LimitError(f"{step.node} would have over {INT32_MAX:,} elements.")
        result = super()._attempt(step, values, is_first)
        if self._overflows:
            reason = "it divides by 0, or its sizes do not fit in 32 bits"
            self.refusal = Refusal(self._start, str(leaves(step.node)[0]), reason, is_invalid=True)
            raise GraphrunError(reason)
        if isinstance(result, Unsupported) and not (parts(step.node) or step.node.subgraphs):
            with suppress(GraphrunError):
                result = on_empty_inputs(step.node, values, self._sample) or result
                self._without_kernel.add(step.node)
        return result

    def _known(self, step: Step, values: Values) -> Sequence[Any] | None:
        """Note if a guard has left a stepwise block's arithmetic on sizes to a kernel.

        The result would then have two placements, and each such value would double the states.
        """
        guards = len(self._emitter.guards)
        result = super()._known(step, values)
        if result is None and self._is_stepwise and step.node.op in _ARITHMETIC:
            self._overflows = len(self._emitter.guards) > guards
        return result

    def _advance(self, position: int, following: int, outputs: Mapping[str, Any]) -> None:
        if self.refusal is None and self._steps[position].node not in self._without_kernel:
            is_fused = parts(self._steps[position].node)
            self.lowered.update(range(position, following if is_fused else position + 1))
        super()._advance(position, following, outputs)

    def _fall_back(
        self, position: int, values: Mapping[str, Any], why: Unsupported | InNumpy
    ) -> None:
        step = self._steps[position]
        node = " in ".join([str(leaves(step.node)[0]), *reversed(places_of(step))])
        reason = why.reason if isinstance(why, InNumpy) else str(why)
        try:
            outputs = outputs_like(step.node, values, self._sample, self._compiler.graph)
        except LimitError:
            raise
        except GraphrunError:
            if asserted := failed_assertion(leaves(step.node)[0]):
                node, reason = "", asserted
            self.refusal = Refusal(position, node, reason, is_invalid=True)
            raise
        if lacks_only_shapes(values, self._compiler.graph):
            reason = ""
        is_empty = any(isinstance(x, Array) and not example(x.size) for x in values.values())
        is_empty |= bool(step.node.subgraphs)  # It is a loop with no iteration.
        self.refusal = Refusal(position, node, reason, is_invalid=False, has_empty_input=is_empty)
        self._advance(position, step.following, outputs)
        self._leave()
