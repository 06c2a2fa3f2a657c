"""Pair a graph's values with a module's tensors by their content.

Names would not do: each exporter has its own, and optimizers fold, merge and drop values. A tensor
that the graph lacks, such as a convolution's before its folded BatchNorm, is no fault as long as
something computed from it is found.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from functools import lru_cache

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, LimitError
from graphrun.interpreter import loaded_constant
from graphrun.ir import Graph, Node, Tensor, Value
from graphrun.validation.case import Case, constant_values, upstream
from graphrun.validation.compare.distance import distance, epsilon, flat, is_continuous
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.references.pytorch.recording import Operation, Recording, Snapshot, history

# The relative error up to which tensors pair, and a stricter one for faults that hide below it.
BOUND, STRICT_BOUND = 1e-5, 1e-6
_PROBES = 64
_SAME_EPSILONS = 4
_HARMLESS_OFFSET = 8  # Standard deviations.


class Alignment:
    """One run of the graph that goes on from each of the module's tensors that it finds.

    `values` holds all of the graph's, `pairs` those that are tensors of the module, and `errors`
    how far each of those was off. Two tensors are the same up to the relative error `bound`.
    """

    def __init__(self, case: Case, recording: Recording, bound: float) -> None:
        self.graph, self.recording, self._bound = case.graph, recording, bound
        self.values: dict[str, Value] = {}
        self.pairs: dict[str, list[Snapshot]] = {}
        self.errors: dict[str, float] = {}
        self.constants = constant_values(self.graph)
        self.failure: tuple[Node, GraphrunError] | None = None
        self._by_size: dict[int, list[tuple[Snapshot, Tensor]]] = defaultdict(list)
        for snapshot in recording.snapshots:
            if is_distinctive(snapshot.value):
                self._by_size[snapshot.value.size].append((snapshot, _probed(snapshot.value)))
        constants = {name: loaded_constant(x) for name, x in self.graph.constants.items()}
        for name, value in (constants | dict(case.feeds)).items():
            self._add(name, value)
        for _ in self._steps(self.graph.nodes):
            pass

    @cached_property
    def verified_operations(self) -> set[Operation]:
        """The module's operations that the graph is known to compute."""
        return history(snapshot for found in self.pairs.values() for snapshot in found)

    @cached_property
    def verified_nodes(self) -> set[Node]:
        """The nodes that lead to a tensor of the module."""
        return set(upstream(self.graph, self.pairs))

    @property
    def has_free_sizes(self) -> bool:
        shapes = (getattr(kind, "shape", None) for kind in self.graph.input_types.values())
        return any(x is None or not all(isinstance(dim, int) for dim in x) for x in shapes)

    def names_of(self, snapshots: Sequence[Snapshot]) -> list[str]:
        """The values that are paired with any of these tensors."""
        return [name for name, found in self.pairs.items() if not set(found).isdisjoint(snapshots)]

    def find(self, tensor: Tensor) -> str | None:
        """The first value of the graph that holds these elements."""
        if not is_distinctive(tensor):
            return None
        probes = _probed(tensor)
        sized = (
            (n, x) for n, x in self.values.items() if is_continuous(x) and x.size == tensor.size
        )
        return next(
            (name for name, x in sized if self._is_same(tensor, probes, x, _probed(x))), None
        )

    def with_value(self, name: str, snapshot: Snapshot) -> Alignment:
        """What the run becomes if the value `name` is the module's tensor."""
        other, steps = self._resumed(name, snapshot)
        for _ in steps:
            pass
        return other

    def trial(self, name: str, snapshot: Snapshot) -> Iterator[tuple[Node, list[Snapshot]]]:
        """`with_value` a node at a time, each with the tensors that it is newly found to give."""
        other, steps = self._resumed(name, snapshot)
        for node in steps:
            new = (each for each in node.outputs if each not in self.pairs)
            yield node, [found for each in new for found in other.pairs.get(each, ())]

    def _resumed(self, name: str, snapshot: Snapshot) -> tuple[Alignment, Iterator[Node]]:
        other = copy(self)
        for cached in ("verified_operations", "verified_nodes"):
            vars(other).pop(cached, None)
        other.values, other.pairs, other.failure = dict(self.values), dict(self.pairs), None
        other.errors = dict(self.errors)
        other._pair(name, [snapshot])
        stale, nodes = {name}, []
        for node in self.graph.nodes:
            open_ = [each for each in node.outputs if each and each not in other.pairs]
            has_run = all(each in self.values for each in open_)
            if open_ and not (has_run and stale.isdisjoint(node.reads)):
                nodes.append(node)
                stale.update(open_)
        return other, other._steps(nodes)

    def _steps(self, nodes: Sequence[Node]) -> Iterator[Node]:
        live = dict(self.values)
        steps = Case(Graph(tuple(nodes), (), ()), {}).steps(live)
        for node in nodes:
            try:
                next(steps)
            except LimitError:
                raise
            except GraphrunError as error:
                self.failure = node, error
                return
            for name in filter(None, node.outputs):
                if name not in self.pairs:
                    self._add(name, live[name])
                live[name] = self.values[name]
            yield node

    def _add(self, name: str, value: Value) -> None:
        self.values[name] = value
        if is_continuous(value) and value.size in self._by_size:
            probes = _probed(value)
            sized = self._by_size[value.size]
            if found := [x for x, own in sized if self._is_same(x.value, own, value, probes)]:
                self._pair(name, found)

    def _is_same(self, right: Tensor, probes: Tensor, other: Tensor, other_probes: Tensor) -> bool:
        bound = _bound_for(right, other, self._bound)
        if np.abs(probes - other_probes).max() > 100 * bound * np.abs(probes).max():
            return False
        right, other = right.ravel(), other.ravel()
        return relative_error(right, other) <= bound and _undiluted_error(right, other) <= bound

    def _pair(self, name: str, found: list[Snapshot]) -> None:
        old = self.values[name]
        self.errors[name] = distance(found[0].value.ravel(), old.ravel()).rms
        self.values[name] = found[0].value.reshape(old.shape).astype(old.dtype, copy=False)
        self.pairs[name] = [*self.pairs.get(name, ()), *found]


def are_paired(right: Value, other: Value) -> bool:
    """Whether two values are so close that a search would find nothing between them."""
    return relative_error(right, other) <= _bound_for(flat(right), flat(other), BOUND)


def _bound_for(right: Tensor, other: Tensor, bound: float) -> float:
    return max(bound, _SAME_EPSILONS * max(epsilon(right.dtype), epsilon(other.dtype)))


def _undiluted_error(right: Tensor, other: Tensor) -> float:
    """The relative error without the large numbers that would drown it.

    Beside a mask of -10,000, or under an offset, wrong scores have a tiny relative error. Pairing
    them would clear all the nodes before them, the faulty one too.
    """
    kept = np.isfinite(right)
    right, other = right[kept].astype(np.float64), other[kept].astype(np.float64)
    while True:
        sizes = np.abs(right)
        peak = sizes.max(initial=0)
        kept = sizes < peak / 4
        # A mask's numbers stand apart, with none between them and the rest.
        if np.count_nonzero(kept) < 2 or not 0 < sizes[kept].max() < peak / 16:
            break
        right, other = right[kept], other[kept]
    error = relative_error(right, other)
    spread = _HARMLESS_OFFSET * right.std() if right.size else 0
    return error * max(1, abs(right.mean()) / spread) if spread else error


def is_distinctive(tensor: Tensor) -> bool:
    """Whether a match would be evidence. Masks, indices and round numbers may match by chance."""
    if not is_continuous(tensor) or not tensor.size:
        return False
    return bool((np.rint(tensor) != tensor).any() and (tensor.size == 1 or np.ptp(tensor) != 0))


def rough_error(right: Tensor, other: Tensor) -> float:
    """The relative error between two tensors of one size, from a few of their elements."""
    return relative_error(_probed(right), _probed(other))


def _probed(tensor: Tensor) -> Tensor:
    return tensor.squeeze().flat[_places(tensor.size)].astype(np.float64)


@lru_cache(maxsize=256)
def _places(size: int) -> Tensor:
    return np.random.default_rng(0).integers(size, size=_PROBES)
