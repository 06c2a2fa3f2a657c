"""What differs between two graphs as they are written: ops, attributes, weights and wiring."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from graphrun.interpreter import loaded_constant
from graphrun.ir import Graph, Node, SparseTensor, Tensor, pruned
from graphrun.ops import BoundOp, find_op
from graphrun.validation.compare.distance import is_continuous
from graphrun.validation.compare.pairing import Pair, compared_pairs, pairs
from graphrun.validation.compare.verdict import is_plain_rounding

# A list of integers up to this long is taken for axes or sizes, which have many equal spellings.
_MOST_AXES = 8


@dataclass(frozen=True, eq=False)
class Difference:
    """One thing that `node`, of the first graph, has as `old` and its counterpart as `new`."""

    node: Node
    what: Literal["op", "attribute", "weight", "input"]
    name: str
    old: Any
    new: Any

    @property
    def is_precision(self) -> bool:
        """Whether it is the same weight in a float of another width."""
        old, new = self.old, self.new
        if not (is_continuous(old) and is_continuous(new)) or old.dtype == new.dtype:
            return False
        narrow = min(old.dtype, new.dtype, key=lambda dtype: dtype.itemsize)
        return is_plain_rounding(np.asarray(old, np.float64), np.asarray(new, narrow))

    @property
    def is_data(self) -> bool:
        """Whether it holds other numbers or texts, and is not another way to say the same."""
        old, new = as_tensor(self.old), as_tensor(self.new)
        if self.what in ("op", "input") or old is None or new is None or old.dtype != new.dtype:
            return False
        is_reshaped = old.shape != new.shape and old.size == new.size
        are_axes = old.dtype == np.int64 and old.size <= _MOST_AXES
        return not (is_reshaped or are_axes or isinstance(self.old, str))


class GraphDiff:
    """Pairs the values of two graphs, and compares the nodes that compute them.

    `inputs` and `outputs` map the second graph's names to the first's. Subgraphs are included.
    """

    def __init__(
        self, first: Graph, second: Graph, inputs: Mapping[str, str], outputs: Mapping[str, str]
    ) -> None:
        self.first, self.second = first, second
        self.differences: dict[Node, list[Difference]] = {}
        # The nodes of both graphs whose counterpart reads the same values, and those equal to it.
        self.aligned: set[Node] = set()
        self.unchanged: set[Node] = set()
        found = self._compare(first, second, inputs, outputs, (ChainMap(), ChainMap()))
        # By the second graph's names, the values to compare when the two run.
        self.pairs = compared_pairs(found, second) | _output_pairs(first, second, outputs)
        self._partners = {pair.partner for pair in self.pairs.values()}

    def segments(self, name: str) -> tuple[list[Node], list[Node]]:
        """In each graph, the nodes that compute a paired value from the pairs before it."""
        ours = _segment(self.first, self.pairs[name].partner, self._partners)
        return ours, _segment(self.second, name, self.pairs)

    def differences_in(self, nodes: Iterable[Node]) -> list[Difference]:
        """The differences of these nodes of the first graph, and of the nodes inside them."""
        return [each for node in with_inner(nodes) for each in self.differences.get(node, ())]

    def _compare(
        self,
        first: Graph,
        second: Graph,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
        outer: tuple[ChainMap[str, Any], ChainMap[str, Any]],
    ) -> dict[str, Pair]:
        found = pairs(first, second, inputs) | _output_pairs(first, second, outputs)
        found = {name: x for name, x in found.items() if second.producers[name].op != "Constant"}
        partners = {**inputs, **{name: pair.partner for name, pair in found.items()}}
        weights = outer[0].new_child(_weights(first)), outer[1].new_child(_weights(second))
        twins = {first.producers[x.partner]: second.producers[name] for name, x in found.items()}
        for ours, theirs in twins.items():
            differences, is_aligned = _input_differences(ours, theirs, partners, weights)
            if ours.full_op == theirs.full_op:
                differences += _attribute_differences(ours, theirs)
                for key in ours.subgraphs.keys() & theirs.subgraphs.keys():
                    bodies = pruned(ours.subgraphs[key]), pruned(theirs.subgraphs[key])
                    differences += self._compare_bodies(ours, bodies, partners, weights)
            elif is_aligned:
                op = Difference(ours, "op", theirs.full_op, ours.full_op, theirs.full_op)
                differences.insert(0, op)
            else:
                continue
            if is_aligned:
                self.aligned |= {ours, theirs}
            if differences:
                self.differences[ours] = differences
            elif is_aligned:
                self.unchanged |= {ours, theirs}
        return found

    def _compare_bodies(
        self,
        node: Node,
        bodies: tuple[Graph, Graph],
        outer: Mapping[str, str],
        weights: tuple[ChainMap[str, Any], ChainMap[str, Any]],
    ) -> list[Difference]:
        """Compare two subgraphs. Gives the differences in results that no inner node computes."""
        first, second = bodies
        inputs = {**outer, **dict(zip(second.inputs, first.inputs, strict=False))}
        outputs = dict(zip(second.outputs, first.outputs, strict=False))
        self._compare(first, second, inputs, outputs, weights)
        ours, theirs = weights[0].new_child(_weights(first)), weights[1].new_child(_weights(second))
        return [
            Difference(node, "weight", old, *values)
            for new, old in outputs.items()
            if old in ours and new in theirs
            if not _are_equal(*(values := (_loaded(ours[old]), _loaded(theirs[new]))))
        ]


def with_inner(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, after the nodes in its subgraphs that their results need."""
    for node in nodes:
        for body in node.subgraphs.values():
            yield from with_inner(pruned(body).nodes)
        yield node


def as_tensor(value: object) -> Tensor | None:
    """A weight or an attribute as a tensor, if it is made of numbers or texts."""
    if isinstance(value, np.ndarray | SparseTensor):
        return _loaded(value)
    items = value if isinstance(value, tuple) else (value,)
    kinds = set(map(type, items))
    if kinds <= {int, float}:  # ONNX stores a float attribute in 32 bits.
        return np.array(value, np.float32 if float in kinds else np.int64)
    return np.array(value, object) if kinds == {str} else None


def _segment(graph: Graph, name: str, stop: Container[str]) -> list[Node]:
    """Like `upstream`, but in time that does not grow with the rest of the graph."""
    done: dict[Node, None] = {}
    pending = [graph.producers[name]]
    while pending:
        reads = (x for x in pending[-1].reads if x not in stop and x in graph.producers)
        if sources := [graph.producers[x] for x in reads if graph.producers[x] not in done]:
            pending += sources[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def _output_pairs(first: Graph, second: Graph, outputs: Mapping[str, str]) -> dict[str, Pair]:
    computed = (name for name in outputs if name in second.producers)
    return {name: Pair(outputs[name]) for name in computed if outputs[name] in first.producers}


def _weights(graph: Graph) -> dict[str, Any]:
    """The constants by name, whether they are initializers or Constant nodes."""
    nodes = {node.outputs[0]: node for node in graph.nodes if node.full_op == "Constant"}
    return {**graph.constants, **nodes}


def _loaded(weight: Any) -> Any:
    if isinstance(weight, Node):
        return BoundOp(weight)([])[0]
    return None if weight is None else loaded_constant(weight)


def _input_differences(
    ours: Node,
    theirs: Node,
    partners: Mapping[str, str],
    weights: tuple[Mapping[str, Any], Mapping[str, Any]],
) -> tuple[list[Difference], bool]:
    """Compare the weights and the wiring. Also gives whether the two read the same values."""
    differences, is_aligned = [], True
    for old, new in zip_longest(ours.inputs, theirs.inputs, fillvalue=""):
        if (not old or old in weights[0]) and (not new or new in weights[1]):
            values = _loaded(weights[0].get(old)), _loaded(weights[1].get(new))
            if not _are_equal(*values):
                differences.append(Difference(ours, "weight", old or new, *values))
        elif partners.get(new) != old:
            is_aligned = False
            if old and new in partners and old not in weights[0]:
                differences.append(Difference(ours, "input", old, old, partners[new]))
    return differences, is_aligned


def _attribute_differences(ours: Node, theirs: Node) -> Iterator[Difference]:
    """Compare with the defaults filled in, so that spelling one out is no difference."""
    if find_op(ours) is not find_op(theirs):
        ops = (f"{node.full_op} of opset {node.opset}" for node in (ours, theirs))
        yield Difference(ours, "op", theirs.full_op, *ops)
    old, new = BoundOp(ours).attributes, BoundOp(theirs).attributes
    for name in old:
        if name in new and name not in ours.subgraphs and not _are_equal(old[name], new[name]):
            yield Difference(ours, "attribute", name, old[name], new[name])


def _are_equal(old: Any, new: Any) -> bool:
    """Whether two weights or attributes are equal, but for the last bits of a float."""
    first, second = as_tensor(old), as_tensor(new)
    if first is None or second is None:
        return first is second and bool(old == new)
    return first.dtype == second.dtype and is_plain_rounding(first, second)
