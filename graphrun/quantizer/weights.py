"""A model's weights: how nodes use each, and so which formats it can take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.ir import Graph, Node, Tensor
from graphrun.quantizer.activations import Activations
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.formats import (
    FLOAT16,
    FLOAT16_MAX,
    FLOAT32,
    INT8,
    INT8_BLOCKS,
    LARGEST_FLOOR,
    PACKED_FORMATS,
    Format,
    QuantizedWeight,
    packed,
    quantize_blocks,
    quantize_rows,
    rounding_loss,
    to_float16,
)

# A smaller weight saves less than the nodes that decode it take.
_FEWEST_ELEMENTS = 128


@dataclass(frozen=True, slots=True)
class Use:
    """`axis` is that of the weight's output channels, if the node has such."""

    node: Node
    kind: Literal["product", "lookup", "convolution", "other"]
    axis: int | None = None


@dataclass(eq=False)
class Weight:
    name: str
    array: Tensor
    uses: list[Use]
    calibration: Calibration
    is_16_bit: bool = False
    _quantized: dict[Format, QuantizedWeight] = field(default_factory=dict)

    @cached_property
    def axis(self) -> int:
        """That of the rows. Where no node tells, it is the one whose scales are the smallest."""
        told = [use.axis for use in self.uses if use.axis is not None]
        if told or self.array.ndim < 2:
            return told[0] if told else 0
        sizes, axes = np.abs(self.array), range(self.array.ndim)
        others = {axis: tuple(other for other in axes if other != axis) for axis in axes}
        return min(axes, key=lambda axis: sizes.max(axis=others[axis]).mean())

    @property
    def matrix(self) -> Tensor:
        rows = np.moveaxis(self.array, self.axis, 0)
        return rows.reshape(len(rows), -1)

    @property
    def activations(self) -> Activations | None:
        return self.calibration.activations.get(self.name)

    @property
    def is_idle(self) -> bool:
        """Whether calibration has run, and no node has read this weight."""
        return bool(self.calibration.dtypes) and self.name not in self.calibration.ranges

    def formats(self, target: str) -> list[Format]:
        """The formats that it can take, from the smallest to the first that loses nothing."""
        if self.peak > FLOAT16_MAX:  # Such as a mask.
            return [FLOAT32]
        blocks = [form for form in PACKED_FORMATS if target == "int4" and self._takes(form.block)]
        is_table = any(use.kind == "lookup" for use in self.uses)
        has_blocks = (
            not is_table
            and self._columns % INT8_BLOCKS.block == 0
            and self._columns > INT8_BLOCKS.block
        )
        is_float_only = target == "float16" or self.is_idle  # No trial would show the harm.
        integers = [] if is_float_only else blocks or [INT8, *[INT8_BLOCKS] * has_blocks]
        halves = [] if 0 < self.peak <= LARGEST_FLOOR else [FLOAT16]
        last = FLOAT16 if self._was_float16 else FLOAT32
        ladder = [last]
        for form in reversed((*integers, *halves)):
            if self.byte_count(form) < self.byte_count(ladder[0]):
                ladder.insert(0, form)
        return ladder

    @cached_property
    def _was_float16(self) -> bool:
        return self.is_16_bit and np.array_equal(self.as_float16, self.array)

    @cached_property
    def peak(self) -> float:
        return float(np.abs(self.array).max())

    def _takes(self, block: int) -> bool:
        """Only a product can read blocks, and a lookup if its rows need no padding."""
        if self.array.ndim != 2:
            return False
        kinds = ("product",) if self._columns % block else ("product", "lookup")
        return all(use.kind in kinds and use.axis == self.axis for use in self.uses)

    def byte_count(self, form: Format) -> int:
        return form.byte_count(self.array.shape[self.axis], self._columns)

    @property
    def _columns(self) -> int:
        return int(self.array.size // self.array.shape[self.axis])

    def loss(self, form: Format) -> float:
        return rounding_loss(self.matrix, self.activations, form)

    @cached_property
    def as_float16(self) -> Tensor:
        return to_float16(self.array)

    def quantized(self, form: Format) -> QuantizedWeight:
        if form not in self._quantized:
            matrix = self.matrix
            if form.block:
                blocks = quantize_blocks(matrix, self.activations, form)
                self._quantized[form] = packed(blocks, form.bits) if form.packed else blocks
            else:
                self._quantized[form] = quantize_rows(matrix, self.activations)
        return self._quantized[form]


def find_weights(
    graph: Graph, calibration: Calibration, target: str, is_16_bit: bool = False
) -> list[Weight]:
    """In the order in which they are first read. Integers are not worth it for biases."""
    readers: dict[str, list[Node]] = {}
    for node in graph.all_nodes():
        for name in dict.fromkeys(node.inputs):
            readers.setdefault(name, []).append(node)
    edges = {name for part in graph.walk() for name in (*part.inputs, *part.outputs)}
    top = set(graph.nodes)

    def uses(name: str, rank: int, is_transposed: bool = False) -> Iterator[Use]:
        """A language model's last product reads the table of embeddings through a Transpose."""
        for node in readers.get(name, ()):
            swaps = node.full_op == "Transpose" and node.attributes.get("perm", (1, 0)) == (1, 0)
            if swaps and rank == 2 and node in top and node.outputs[0] not in edges:
                yield from uses(node.outputs[0], rank, not is_transposed)
            else:
                yield _use(node, name, rank, is_transposed)

    weights = []
    for name in dict.fromkeys(name for node in graph.nodes for name in node.reads):
        array = graph.constants.get(name)
        if not isinstance(array, np.ndarray) or array.dtype != np.float32 or name in edges:
            continue
        is_worth_it = array.size >= _FEWEST_ELEMENTS and (array.ndim > 1 or target == "float16")
        if is_worth_it and np.isfinite(array).all():
            weights.append(
                Weight(name, array, list(uses(name, array.ndim)), calibration, is_16_bit)
            )
    for weight in weights if target != "float16" else ():
        for use in weight.uses:
            is_dense = use.kind != "lookup" and use.node.attributes.get("group", 1) == 1
            if is_dense and use.axis == weight.axis:
                calibration.watched[use.node] = weight.name
    return weights


def _use(node: Node, name: str, rank: int, is_transposed: bool) -> Use:
    places = [at for at, each in enumerate(node.inputs) if each == name]
    setting = node.attributes.get
    is_plain = setting("alpha", 1) == setting("beta", 1) == 1 and not setting("transA")
    match node.full_op, places:
        case "MatMul" | "Gemm", [1] if rank == 2 and is_plain:
            return Use(node, "product", int(bool(setting("transB")) == is_transposed))
        case "Gather", [0] if setting("axis", 0) == 0:
            return Use(node, "lookup", int(is_transposed))
        case "Conv", [1]:
            return Use(node, "convolution", 0)
    return Use(node, "other")
