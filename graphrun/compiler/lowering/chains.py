"""Elementwise nodes that run as one formula, alone or as another kernel's epilogue."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphrun.compiler.fusion.pointwise import Derived, Pointwise
from graphrun.compiler.lowering.arrays import Array, apply, derived
from graphrun.compiler.lowering.checks import refuse_any
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import Unsupported, speculate
from graphrun.compiler.lowering.launches import NATIVE, Buffer, needs
from graphrun.compiler.lowering.strides import Ints
from graphrun.errors import GraphrunError
from graphrun.ir import Tensor
from graphrun.ir.dtypes import DType, dtype_name
from graphrun.kernels.formulas import Chain, Term, cast, dequantize, quantize, round_trip
from graphrun.kernels.language.halves import HALVES
from graphrun.ops import BoundOp


class Member(NamedTuple):
    bound: BoundOp
    pointwise: Pointwise


class _ChainOperand(NamedTuple):
    """A value's name or a constant, and how many axes of size 1 to add after its own."""

    source: str | Derived
    extra_axes: int = 0


class _ElementwisePass(NamedTuple):
    """One loop over the elements. With no formula, it passes its operand through."""

    output: str
    formula: Chain | None
    operands: tuple[_ChainOperand, ...]
    dtype: DType


class Elementwise:
    """A chain of elementwise nodes, of which only the last is read from outside.

    `anchor`, if any, is an input that another kernel gives, in whose epilogue these nodes can run.
    """

    def __init__(self, members: Sequence[Member], anchor: str | None = None) -> None:
        self.members = members
        self._anchor = anchor
        self.output = members[-1].bound.node.outputs[0]
        inside = {anchor, *(member.bound.node.outputs[0] for member in members)}
        reads = dict.fromkeys(name for member in members for name in member.bound.node.reads)
        self.inputs = tuple(name for name in reads if name not in inside)
        self._passes: dict[Hashable, list[_ElementwisePass] | str] = {}

    def __call__(self, inputs: Mapping[str, Array]) -> Array:
        values = {name: inputs[name] for name in self.inputs}
        passes, (bound, pointwise) = self._passes_for(values), self.members[0]
        if pointwise.check and values[bound.node.inputs[0]].dtype.kind != "f":
            refuse_any(*pointwise.check, *[values[name] for name in bound.node.inputs])
        self._run(passes, values)
        return values[self.output]

    def unevaluated(self, inputs: Mapping[str, Array]) -> tuple[Chain, list[Array], DType]:
        """The last formula, its inputs and its dtype, for a kernel that applies it as it reads."""
        values = {name: inputs[name] for name in self.inputs}
        *earlier, last = self._passes_for(values)
        first = values[self.members[0].bound.node.inputs[0]]
        needs(not self.members[0].pointwise.check or first.dtype.kind == "f")
        if last.formula is None or last.dtype not in NATIVE:
            raise Unsupported
        self._run(earlier, values)
        return last.formula, _operands(last, values), last.dtype

    def epilogue(self, inputs: Mapping[str, Array], shape: Ints, dtype: DType) -> Epilogue:
        assert self._anchor is not None
        values = {name: inputs[name] for name in self.inputs}
        values[self._anchor] = Array(Buffer(0), dtype, shape, shape)
        *earlier, last = self._passes_for(values)
        needs(last.operands[0] == (self._anchor, 0))
        needs(all(source != self._anchor for each in earlier for source, _ in each.operands))
        self._run(earlier, values)
        if last.formula is None:
            return Epilogue(dtype)
        _, *others = _operands(last, values)
        return Epilogue(last.dtype, last.formula, tuple([a.broadcast_to(shape) for a in others]))

    def _run(self, passes: Sequence[_ElementwisePass], values: dict[str, Array]) -> None:
        for each in passes:
            given = _operands(each, values)
            values[each.output] = (
                given[0] if each.formula is None else apply(each.formula, *given, dtype=each.dtype)
            )

    def _passes_for(self, values: dict[str, Array]) -> list[_ElementwisePass]:
        """The cached passes for these values. They depend only on dtypes, and on which axes have
        size 1."""
        specs = [(a.dtype, tuple(map(_sample_size, a.shape))) for a in values.values()]
        key = tuple(specs)
        if key not in self._passes:
            samples = {name: np.ones(s, d) for name, (d, s) in zip(values, specs, strict=True)}
            try:
                self._passes[key] = _Splitter(self.members, samples, self._anchor).passes(
                    self.output
                )
            except GraphrunError as error:
                self._passes[key] = str(error)
        if isinstance(passes := self._passes[key], str):
            raise Unsupported(passes)
        return passes


def _sample_size(size: int) -> int:
    """An empty axis counts as a long one, so that it fits a size that may turn out to be 1."""
    return 1 if speculate(lambda: size <= 1) and size == 1 else 2


def _operands(each: _ElementwisePass, values: dict[str, Array]) -> list[Array]:
    arrays = []
    for source, extra_axes in each.operands:
        if isinstance(source, str):
            array = values[source]
        else:
            array = derived(source.function, *map(values.get, source.constants), *source.arguments)
        arrays.append(array.reshape(array.shape + (1,) * extra_axes) if extra_axes else array)
    return [x.bits if each.formula and x.dtype in HALVES else x for x in arrays]


def _with_fused_round_trips(terms: tuple[Term, ...], inputs: int) -> Chain:
    """Fuse each quantize with a matching dequantize, so the value never becomes an integer."""

    def shorter(term: Term) -> Term:
        if term.function is not dequantize or (place := term.arguments[0] or 0) < inputs:
            return term
        source = terms[place - inputs]
        is_undone = source.function is quantize and source.arguments[1:] == term.arguments[1:]
        return source._replace(function=round_trip) if is_undone else term

    return Chain(tuple(map(shorter, terms)))


class _Splitter:
    """Turns nodes into passes. Their NumPy ops, run on tiny samples of the inputs, refuse whatever
    is invalid and tell each result's dtype and rank."""

    def __init__(
        self, members: Sequence[Member], samples: dict[str, Tensor], anchor: str | None
    ) -> None:
        self._members = {member.bound.node.outputs[0]: member for member in members}
        self._samples, self._anchor = samples, anchor
        self._passes: dict[str, _ElementwisePass] = {}
        for name, (bound, pointwise) in self._members.items():
            given = [samples.get(source) for source in bound.node.inputs]
            (samples[name],) = bound(given)
            first, result = samples[bound.node.inputs[0]].dtype, samples[name].dtype
            takes = HALVES if pointwise.formula is cast else frozenset()
            is_taken = first in takes or (first in NATIVE and first.kind in pointwise.kinds)
            halves = HALVES.intersection(x.dtype for x in given if x is not None)
            is_taken &= halves <= takes
            if pointwise.check and first.kind != "f" and (anchor or len(members) > 1):
                raise GraphrunError("the inputs of one of its nodes must be checked")
            if not is_taken or result not in NATIVE | takes:
                lacking = result if is_taken else first
                raise GraphrunError(f"it has no kernel for {dtype_name(lacking)}")

    def passes(self, output: str) -> list[_ElementwisePass]:
        self._add_pass(output)
        return list(self._passes.values())

    def _add_pass(self, output: str) -> None:
        inputs: list[_ChainOperand] = []
        inside: dict[str, list[_ChainOperand | None]] = {}

        def visit(operand: _ChainOperand) -> None:
            name = operand.source
            if isinstance(name, str) and name in self._members:
                if not operand.extra_axes and not self._is_better_apart(name, output):
                    if name not in inside:
                        arguments = self._arguments(self._members[name])
                        for argument in filter(None, arguments):
                            visit(argument)
                        inside[name] = arguments
                    return
                if name not in self._passes:
                    self._add_pass(name)
            if operand not in inputs:
                inputs.append(operand)

        visit(_ChainOperand(output))
        inputs.sort(key=lambda operand: operand != (self._anchor, 0))
        places = {operand: at for at, operand in enumerate([*inputs, *map(_ChainOperand, inside)])}
        terms = tuple(
            self._term(name, tuple(argument and places[argument] for argument in arguments))
            for name, arguments in inside.items()
        )
        dtype = self._samples[output].dtype
        only_casts = all(term.function is cast for term in terms)
        changes = not only_casts or any(
            self._samples[source].dtype != dtype for source, _ in places if isinstance(source, str)
        )
        self._passes[output] = _ElementwisePass(
            output,
            _with_fused_round_trips(terms, len(inputs)) if changes else None,
            tuple(inputs),
            dtype,
        )

    def _is_better_apart(self, name: str, output: str) -> bool:
        is_repeated = 1 < self._samples[name].size < self._samples[output].size
        return is_repeated and self._is_costly(name)

    def _is_costly(self, name: str) -> bool:
        """Whether the node, or any before it in the chain, is expensive to compute."""
        pending, seen = [name], set()
        while pending:
            member = self._members.get(source := pending.pop())
            if member and source not in seen:
                if member.pointwise.is_costly:
                    return True
                seen.add(source)
                pending += member.bound.node.reads
        return False

    def _arguments(self, member: Member) -> list[_ChainOperand | None]:
        node, pointwise = member.bound.node, member.pointwise
        rank = self._samples[node.inputs[0]].ndim
        arguments: list[_ChainOperand | None] = []
        for at, source in enumerate(pointwise.operands or node.inputs):
            sample = self._samples.get(source if isinstance(source, str) else source.constants[0])
            if sample is None:
                arguments.append(None)
            elif at and pointwise.axis is not None and sample.size != 1:
                arguments.append(_ChainOperand(source, rank - 1 - pointwise.axis % rank))
            elif sample.ndim > self._samples[node.outputs[0]].ndim:
                raise GraphrunError("an operand does not simply broadcast")
            else:
                arguments.append(_ChainOperand(source))
        return arguments

    def _term(self, name: str, arguments: tuple[int | None, ...]) -> Term:
        pointwise = self._members[name].pointwise
        options = pointwise.options
        if pointwise.takes_dtype:
            options = {**options, "dtype": self._samples[name].dtype}
        if (source := self._samples[self._members[name].bound.node.inputs[0]].dtype) in HALVES:
            options = {**options, "half": source}
        return Term(pointwise.formula, arguments, tuple(options.items()))
