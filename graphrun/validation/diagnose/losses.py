"""Where a second model's results differ, ranked by the effect on the outputs.

A large loss may fade on its way, and a small one grow. So each is planted alone in the first model,
which then runs on to its outputs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.ir import Graph, Node, Value, pruned
from graphrun.validation.case import Case, constant_values
from graphrun.validation.compare.changes import Difference, GraphDiff
from graphrun.validation.compare.distance import Tolerance, converted, flat, is_continuous
from graphrun.validation.compare.effects import effects_of_values
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.compare.pairing import overflows
from graphrun.validation.compare.sensitivity import MARGIN, Judge
from graphrun.validation.compare.verdict import Status, is_minor, verdict_on
from graphrun.validation.report.table import Table

# A loss accounts for an error if its effect is at least this share of it.
LEAST_SHARE = 0.1
# The effect is measured for this many of the largest losses, if their values fit in these bytes.
_FEWEST_MEASURED, _MOST_MEASURED, _MOST_BYTES = 5, 96, 1 << 30
# Beside an overflow, a smaller loss than this is not worth measuring.
_BESIDE_OVERFLOW = 0.01
# In up to this many nodes, rounding has no room to grow.
_FEW_NODES = 12


@dataclass(eq=False)
class Loss:
    """`value` is what the second model makes of `right`, when its nodes get the right inputs.

    `name` is the first model's name for it, and `own_name` the second's.
    """

    diff: GraphDiff
    own_name: str
    right: Value
    value: Value
    size: float
    effect: float = 0.0

    @property
    def name(self) -> str:
        return self.diff.pairs[self.own_name].partner

    @property
    def node(self) -> Node:
        return self.diff.first.producers[self.name]

    @cached_property
    def segments(self) -> tuple[list[Node], list[Node]]:
        return self.diff.segments(self.own_name)


class Losses:
    """The values of one sample that the second model computes otherwise from equal inputs."""

    def __init__(self, case: Case, diff: GraphDiff, table: Table) -> None:
        self.case, self.diff, self.table = case, diff, table
        self.nodes: set[Node] = set()  # Those with any loss, even one too small to be kept.
        self.is_complete = True  # Whether all was compared, up to the outputs.
        self._losses: dict[str, Loss] = {}
        # By op, the first loss that overflows and all the nodes that do.
        self.overflows: dict[str, tuple[Loss, dict[Node, None]]] = {}
        # The nodes that read an overflow, so that their own loss is unknown, with its source.
        self.inherited: dict[Node, Node] = {}
        self._ranking: list[Loss] | None = None

    def add(self, own_name: str, right: Value, own: Value, size: float) -> None:
        """Record what the second model makes of a paired value, which is off by `size`."""
        loss = Loss(self.diff, own_name, right, own, size)
        self.nodes.update(loss.segments[0])
        if overflows(right, own):
            self.overflows.setdefault(loss.node.full_op, (loss, {}))[1][loss.node] = None
        elif loss.name not in self._losses or size > self._losses[loss.name].size:
            self._losses[loss.name] = replace(loss, value=converted(own, flat(right).dtype))
            while len(self._losses) > _FEWEST_MEASURED and self._is_too_much():
                del self._losses[min(self._losses.values(), key=lambda loss: loss.size).name]

    def status(self, outputs: Sequence[str], error: float) -> Status:
        """What the nodes say about outputs that are off by `error`.

        They differ if a loss that is no rounding accounts for that error, and agree if all losses
        are rounding. Values that are paired wrongly can leave the question open.
        """
        if self.overflows:
            return "differ"
        by_size = sorted(self._losses.values(), key=lambda loss: -loss.size)
        if self.is_complete and all(self._status(loss) == "agree" for loss in by_size):
            return "agree"
        causes = (
            loss
            for loss in self.ranked(outputs)
            if LEAST_SHARE * error <= loss.effect <= MARGIN * error
        )
        return "differ" if any(self._status(loss) == "differ" for loss in causes) else "unchecked"

    def edits(self, differences: Iterable[Difference]) -> list[Difference]:
        """Drop the differences that come from the second model's being a smaller copy."""
        return [x for x in differences if not self.precision or _is_edit(x, self.diff)]

    def _status(self, loss: Loss) -> Status:
        """Whether one loss is more than the rounding of the few nodes that make it."""
        is_small = is_minor(loss.right, loss.value, self.case.epsilon)
        if not is_small and self.edits_of(loss):
            return "differ"
        nodes = loss.segments[0]
        graph = Graph(tuple(nodes), (), (loss.name,), self.case.graph.constants)
        feeds = {name: self._segment_inputs[name] for name in graph.captures}
        part = Case(replace(graph, inputs=tuple(feeds)), feeds)
        status, _ = verdict_on(Judge(part, [loss.right], Tolerance(), worst=True), 0, loss.value)
        varying = [node for node in nodes if self._constants.isdisjoint(node.outputs)]
        is_short = len(varying) <= _FEW_NODES and not any(node.subgraphs for node in nodes)
        return "unchecked" if status == "agree" and not (is_small or is_short) else status

    @cached_property
    def _constants(self) -> set[str]:
        return constant_values(self.case.graph)

    @cached_property
    def _segment_inputs(self) -> dict[str, Value]:
        graph = self.case.graph
        parts = (Graph(tuple(loss.segments[0]), (), ()) for loss in self._losses.values())
        names = {name: None for part in parts for name in part.captures if name in graph.producers}
        return {**self.case.feeds, **self.case.values(names)}

    def differences_of(self, loss: Loss) -> list[Difference]:
        """How the nodes behind a loss differ as they are written."""
        found = self.diff.differences_in(loss.segments[0])
        return [each for each in found if each.node in self.table.ran]

    def edits_of(self, loss: Loss) -> list[Difference]:
        """The `edits` among the differences behind a loss."""
        return self.edits(self.differences_of(loss))

    @cached_property
    def precision(self) -> str:
        """The smaller type that the second model is a copy in, if it is one."""
        second = precision_of(self.diff.second)
        return second if second != precision_of(self.diff.first) else ""

    def _is_too_much(self) -> bool:
        held = sum(2 * flat(loss.value).nbytes for loss in self._losses.values())
        return len(self._losses) > _MOST_MEASURED or held > _MOST_BYTES

    def ranked(self, outputs: Sequence[str]) -> list[Loss]:
        """Each node's worst loss, by its effect on these outputs."""
        if self._ranking is None:
            self._measure_effects(outputs)
            ranked = sorted(self._losses.values(), key=lambda loss: -loss.effect)
            worst = {loss.node: loss for loss in reversed(ranked)}
            self._ranking = [loss for loss in ranked if worst[loss.node] is loss]
            for loss in self._ranking:
                self.table[loss.node].effect = loss.effect
        return self._ranking

    def _measure_effects(self, outputs: Sequence[str]) -> None:
        case = Case(pruned(self.case.graph, outputs), self.case.feeds)
        case.set_outputs([self.case.outputs[self.case.graph.outputs.index(x)] for x in outputs])
        least = _BESIDE_OVERFLOW if self.overflows else 0
        planted = {}
        for name in filter(self._losses.__contains__, case.graph.producers):
            loss = self._losses[name]
            if isinstance(loss.value, np.ndarray) and least <= loss.size < math.inf:
                planted[name] = loss.value
            elif loss.size >= least:  # A sequence or another shape cannot be planted.
                loss.effect = relative_error(loss.right, loss.value)
        for name, effect in zip(planted, effects_of_values(case, planted), strict=True):
            self._losses[name].effect = effect


def _is_edit(difference: Difference, diff: GraphDiff) -> bool:
    """Whether a difference in a smaller copy is more than its conversion brings about.

    A conversion changes the types of weights and Casts, and swaps in ops that take more weights.
    """
    old, new = difference.old, difference.new
    if difference.node.op in ("Cast", "ConstantOfShape") or difference.what == "input":
        return False
    if any(x.what == "weight" and x.old is None for x in diff.differences[difference.node]):
        return False
    is_retyped = getattr(old, "dtype", None) != getattr(new, "dtype", None)
    if is_retyped and is_continuous(old) and is_continuous(new) and old.size > 1:
        return not difference.is_precision
    return not is_retyped


def precision_of(graph: Graph) -> str:
    """The smaller type that the graph's weights are mostly in, if they are in one."""
    if any(node.attributes.get("bits") == 4 for node in graph.all_nodes()):
        return "int4"
    sizes: Counter[str] = Counter()
    for constant in graph.constants.values():
        if isinstance(constant, np.ndarray):
            sizes[constant.dtype.name.removeprefix("u")] += constant.size
    for kind in graph.types.values():
        sizes[getattr(getattr(kind, "dtype", None), "name", "")] += 1
    return max(filter(sizes.get, ("int4", "int8", "float16")), key=sizes.__getitem__, default="")
