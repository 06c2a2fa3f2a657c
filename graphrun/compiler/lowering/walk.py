"""Builds one block: steps are lowered in turn, until the next sizes depend on data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrun.compiler.fusion.nodes import DOMAIN, is_internal, leaves, parts
from graphrun.compiler.lowering import contents
from graphrun.compiler.lowering.arrays import Array, Opaque, constant, made_by
from graphrun.compiler.lowering.boundary import BlockInputs, in_one_form, is_heavy, leaving
from graphrun.compiler.lowering.emitter import Action, Emitter
from graphrun.compiler.lowering.examples import Example
from graphrun.compiler.lowering.failures import trap_check
from graphrun.compiler.lowering.guards import Guards, Unsupported
from graphrun.compiler.lowering.launches import BlockBuilder, Buffer, Launch, NeedsData, current
from graphrun.compiler.lowering.rules.registry import Goto, InNumpy, Values, lowered
from graphrun.compiler.lowering.rules.views import FREE_OPS
from graphrun.compiler.lowering.schedule import Step
from graphrun.compiler.program.blocks import Block, Fallback, Position
from graphrun.errors import GraphrunError, LimitError
from graphrun.ir import Node, SparseTensor
from graphrun.ir.sizes import Generality, surely_equal
from graphrun.kernels.opcodes import RANDOM_REGISTERS, Opcode
from graphrun.limits import MOST_THREADS, check_deadline
from graphrun.ops import is_random
from graphrun.ops.plugins import is_built_in
from graphrun.ops.size_arithmetic import measured

if TYPE_CHECKING:
    from graphrun.compiler.lowering import Compiler

# Making a block takes memory for each step, so a long one ends where few values have to pass on.
_LONG_BLOCK, _FEW_VALUES = 8192, 16


class Walk:
    def __init__(self, compiler: Compiler, start: int, example: Example) -> None:
        self._compiler, self._start = compiler, start
        self._steps, self._births = compiler.schedule.steps, compiler.schedule.births
        self._emitter = emitter = Emitter()
        self._is_stepwise = example.generality == Generality.STEPWISE
        guards = Guards(emitter.guard, example.pin, example.generality)
        self._inputs = BlockInputs(example, guards, emitter, compiler.graph)
        shared = compiler.target, compiler.weights, compiler.context, compiler.prepared
        threads = guards.symbol("$threads", 1, MOST_THREADS, example.number("$threads")[0])
        random = tuple(guards.symbol(name, -1 << 63, (1 << 63) - 1, 0) for name in RANDOM_REGISTERS)
        self._builder = BlockBuilder(*shared, self._inputs.load, threads, random)
        # What has been read from earlier blocks, what this one has made, and what it has used up.
        self._read: dict[str, Any] = {}
        self._made: dict[str, Any] = {}
        self._taken: dict[str, None] = {}

    def block(self) -> Block:
        token = current.set(self._builder)
        try:
            with np.errstate(all="ignore"):
                following = self._walk()
            taken = [self._buffer_of(name) for name in self._taken]
            self._emitter.write(self._builder, taken)
        finally:
            current.reset(token)
            # Actions refer back to this walk, and so would keep the weights until a collection.
            self._builder.actions.clear()
        body = self._emitter.body
        if following is None:
            del body[[each[0] for each in body].index(Opcode.RETURN) + 1 :]
        else:
            body.append((Opcode.JUMP, Position(following)))
        return Block(self._start, tuple(self._emitter.guards), tuple(body))

    def _walk(self) -> int | None:
        """Lower the block's steps. Gives the next block's position, or None at the end."""
        position, ends = self._start, False
        while position < len(self._steps) and not ends:
            check_deadline()
            step = self._steps[position]
            values = Values({name: self._value(name) for name in step.node.reads})
            try:
                result = self._attempt(step, values, is_first=position == self._start)
            except NeedsData:
                break
            if isinstance(result, Unsupported) and parts(step.node):
                position += 1
                continue
            if isinstance(result, Unsupported | InNumpy):
                self._fall_back(position, values, result)
                return step.following
            following, names = step.following, step.node.outputs
            if isinstance(result, Goto):
                is_exit = result.otherwise and step.otherwise
                following, result = step.otherwise if is_exit else position + 1, result.outputs
                names = step.passed or names
            self._advance(position, following, dict(zip(names, result, strict=False)))
            ends = self._is_stepwise or any(type(x) is Array and is_heavy(x) for x in result)
            position = following
            ends |= position < len(self._steps) and self._steps[position].starts_block
            ends |= position - self._start > _LONG_BLOCK and len(self._made) <= _FEW_VALUES
        if position < len(self._steps):
            self._leave()
            return position
        self._return()
        return None

    def _value(self, name: str) -> Any:
        if name in self._made:
            return self._made[name]
        if name not in self._read:
            self._read[name] = (
                self._inputs.value(name) if name in self._births else self._constant(name)
            )
        return self._read[name]

    def _constant(self, name: str) -> Array | Opaque:
        tensor = self._compiler.context.constants[name]
        tensor = tensor.dense() if isinstance(tensor, SparseTensor) else tensor
        return made_by(self._builder.weights.recipe(tensor), tensor)

    def _buffer_of(self, name: str) -> Buffer:
        buffer = self._read[name].buffer if name in self._read else None
        return buffer if buffer is not None and buffer.name == name else Buffer(0, name=name)

    def _advance(self, position: int, following: int, outputs: Mapping[str, Any]) -> None:
        """Note a step's outputs, and let go of what nothing from `following` on needs."""
        if following <= position:  # The next pass's values take the places of this one's.
            self._taken |= dict.fromkeys(outputs)
        self._made |= outputs
        self._made.pop("", None)
        for step in self._steps[position : max(following, position + 1)]:
            for name in step.finished:
                if self._made.pop(name, None) is None and self._births[name] < position:
                    self._taken[name] = None

    def _attempt(self, step: Step, values: Values, is_first: bool) -> Any:
        """Try to lower a step. Gives its rule's result, or an `Unsupported` with the reason."""
        builder, node = self._builder, step.node
        builder.nodes, count = leaves(node), len(builder.actions)
        builder.is_sensitive = not self._compiler.sensitive.isdisjoint(builder.nodes)
        builder.is_returned = not self._compiler.returned.isdisjoint(node.outputs)
        builder.iterations = self._iterations(step)
        try:
            result = self._known(step, values) or lowered(node, values)
        except (NeedsData, Unsupported, GraphrunError, ZeroDivisionError) as error:
            del builder.actions[count:]
            if isinstance(error, NeedsData) and not is_first:
                raise
            if isinstance(error, LimitError) or is_internal(node):
                places = (*step.within, *map(str, builder.nodes[:1]))
                kind = type(error) if isinstance(error, GraphrunError) else GraphrunError
                raise kind(" failed: ".join([*places, f"{error}".rstrip(".") + "."])) from None
            # If anything is wrong, the NumPy op will say what.
            return Unsupported(str(error) or "it depends on data that it computes itself")
        launches = [each for each in builder.actions[count:] if type(each) is Launch]
        for launch in launches:
            self._compiler.compile_pool.offer(launch.variant, builder.target.cpu)
        for at in reversed(range(count, len(builder.actions))):
            if type(launch := builder.actions[at]) is Launch and launch.may_trap:
                check = trap_check(self._emitter, places_of(step), launch.nodes[0], values)
                builder.actions.insert(at + 1, check)
        return result

    def _iterations(self, step: Step) -> tuple[int, ...]:
        """The counters of the loops around a random node, on which its numbers depend."""
        counters = step.counters if step.counters and is_random(step.node) else ()
        return tuple([self._value(name).elements.item() for name in counters])

    def _known(self, step: Step, values: Values) -> Sequence[Any] | None:
        """The outputs, if they follow from constants and symbols."""
        node = step.node
        if node.subgraphs and not step.otherwise:
            raise Unsupported("its subgraphs have no jumps to stand for them")
        are_known = all(type(x) is Array and x.is_known for x in values.values())
        if parts(node) and are_known:
            raise Unsupported
        if node.domain == DOMAIN or node.subgraphs:
            return None
        inputs: list[Any] = [values[name] for name in node.inputs]
        bound = self._builder.context.bound[node]
        if node.full_op in ("Shape", "Size") and type(x := inputs[0]) is Array:
            bound.check_dtypes((x.dtype,))
            return [constant(*measured(node, x.shape))]
        is_free = node.full_op in FREE_OPS and Opaque not in map(type, inputs)
        if is_free or is_random(node) or not is_built_in(bound.op):
            return None
        if all(map(_is_constant, values.values())):
            return contents.folded(bound, inputs)
        if are_known and all(node.inputs):
            bound.check_dtypes(tuple([x.dtype for x in inputs]))
            try:
                return [result] if (result := contents.of_sizes(bound, inputs)) else None
            except (ValueError, IndexError):  # The node is faulty.
                return None
        return None

    def _arguments(self, values: Mapping[Any, Any]) -> tuple[list[Buffer], Any]:
        """The buffers that Python needs to see the values, and a function that describes them."""
        buffers = [x.buffer for x in values.values() if not _is_constant(x)]
        return buffers, lambda: {name: self._emitter.argument(x) for name, x in values.items()}

    def _fall_back(
        self, position: int, values: Mapping[str, Any], why: Unsupported | InNumpy
    ) -> None:
        step, emitter = self._steps[position], self._emitter
        node, function, reason = step.node, None, str(why)
        if isinstance(why, InNumpy):
            function, reason = why.function, why.reason
            values = {str(at): x for at, x in enumerate(why.inputs)}
            node = Node(node.op, (), node.outputs, domain=node.domain, name=node.label)
        passes = self._iterations(step)
        self._advance(position, step.following, dict.fromkeys(node.outputs, True))
        results = tuple(name for name in node.outputs if self._made.pop(name, None))
        buffers, arguments = self._arguments(values)
        self._leave()

        def write() -> None:
            emitter.body += [(Opcode.ALLOCATE, f"{name}.owner", 0) for name in results]
            numbers = tuple(map(emitter.size, passes))
            emitter.request(
                Fallback(node, reason, places_of(step), arguments(), results, numbers, function)
            )

        self._builder.actions.append(Action(buffers, write))

    def _leave(self) -> None:
        self._name_last_copies()
        for name in self._compiler.outputs.keys() & self._made:
            self._made[name] = self._handed_over(self._made[name])
        values = {n: in_one_form(x) if self._is_stepwise else x for n, x in self._made.items()}
        self._builder.actions.append(leaving(values, self._emitter))

    def _return(self) -> None:
        self._name_last_copies()
        outputs = [self._handed_over(self._value(name)) for name in self._compiler.graph.outputs]
        buffers = [x.buffer for x in outputs if not _is_constant(x)]
        write = partial(self._emitter.return_outputs, outputs)
        self._builder.actions.append(Action(buffers, write))

    def _name_last_copies(self) -> None:
        """Attribute the block's final copies to the nodes of the last launch."""
        launches = (each for each in reversed(self._builder.actions) if type(each) is Launch)
        self._builder.nodes = next((launch.nodes for launch in launches), ())

    def _handed_over(self, value: Any) -> Any:
        """Arrange that an output of this block is written into the array that the caller gets."""
        if type(value) is not Array or value.is_constant:
            return value
        buffer, new = value.buffer, self._emitter.handed_over
        if not buffer.is_local and value.is_contiguous:
            return value
        if buffer.is_local and buffer.whole is value and buffer not in new:
            new[buffer] = value
            return value
        is_whole = value.is_contiguous and surely_equal(
            math.prod(value.shape) * value.dtype.itemsize, buffer.size
        )
        if not (buffer.is_local and is_whole) or buffer in new or buffer.continues:
            value = value.copy()
        new[value.buffer] = value
        return value


def _is_constant(value: Array | Opaque) -> bool:
    return value.is_constant if isinstance(value, Array) else value.buffer.recipe is not None


def places_of(step: Step) -> tuple[str, ...]:
    """The nodes around a step's, and the op that it is a piece of, for its errors to name."""
    node = leaves(step.node)[0]
    return (*step.within, str(node.source)) if node.source.op != node.op else step.within
