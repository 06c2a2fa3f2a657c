"""Tell a bug from rounding, by running a graph with simulated rounding errors and in float64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, LimitError, tolerating_failure
from graphrun.interpreter import Visit
from graphrun.ir import Tensor, Value
from graphrun.ir.dtypes import NARROW_FLOATS
from graphrun.ops import BoundOp, Trait, has_trait
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import (
    BLOCK,
    INCOMPARABLE,
    Distance,
    Tolerance,
    distance,
    epsilon,
    flat,
    form,
    gaps,
    is_continuous,
    is_surprising,
    magnitudes,
    wide,
)
from graphrun.validation.compare.rounding import (
    can_flip_at_ties,
    is_cast,
    is_exact,
    is_sum,
    rounding,
)

# A difference is rounding if it is at most this many times what simulated rounding does.
MARGIN = 4
_FEWEST_TRIALS, _MOST_TRIALS = 2, 10
_MOST_NODE_TRIALS = 16
_ALWAYS_ROUNDING = 4  # Epsilons.
# Where no tie can flip, more trials will not move a result this many times as far as the first did.
_OUT_OF_REACH = 8


class Noise:
    """A visitor that simulates rounding errors.

    Each odd trial mirrors the one before, so a near tie flips in one of them.
    """

    def __init__(self, trial: int, worst: bool = False) -> None:
        self._worst = worst
        self._random = np.random.default_rng(trial // 2)
        self._sign = -1 if trial % 2 else 1
        self.met_discontinuity = False

    @cached_property
    def _uniform(self) -> Tensor:
        """Drawing a number for each element would take longer than the model's own arithmetic."""
        return self._random.random(2 * BLOCK, np.float32) * (1.5 * self._sign)

    def perturbed(self, x: Tensor, size: Tensor, spare_exact: bool = True) -> Tensor:
        """`x` with each element moved by up to `size`, but never across zero."""
        # Approximations err on the same side everywhere, so a part of the noise is shared.
        shared = self._random.random() / 2 - 1
        result = np.empty(x.shape, x.dtype)
        elements, sizes, results = x.ravel(), np.broadcast_to(size, x.shape).ravel(), result.ravel()
        for start in range(0, x.size, BLOCK):
            part, moved = elements[start : start + BLOCK], results[start : start + BLOCK]
            offset, widened = self._random.integers(BLOCK), wide(part)
            shift = self._uniform[offset : offset + len(part)] + self._sign * shared
            moved[:] = np.copysign(widened + shift * sizes[start : start + BLOCK], widened)
            kept = ~np.isfinite(moved) | (spare_exact and _looks_exact(part))
            np.copyto(moved, part, where=kept)
        return result

    def __call__(self, visit: Visit) -> Sequence[Value]:
        """A node's outputs, as another correct runtime might round them."""
        node = visit.node
        if can_flip_at_ties(node):
            visit.inputs = self.inputs(visit)
        outputs = visit.outputs()
        self.met_discontinuity = self.met_discontinuity or _is_discontinuous(visit, outputs)
        if is_exact(node) or node.subgraphs:
            return outputs
        return _with_ties_flipped(visit.op, visit.inputs, [self._result(visit, y) for y in outputs])

    def _result(self, visit: Visit, y: Value) -> Value:
        if not is_continuous(y) or not y.size:
            return y
        if is_cast(visit.node) and _is_wider(y, visit.inputs[0]):
            return y
        # Rounded terms can cancel to a round number, which then only looks exact.
        cancels = is_sum(visit.node) and not _looks_exact(visit.inputs[0]).all()
        bound = rounding(visit.op, visit.inputs, y)
        size = bound.usual(y)
        if self._worst:
            size = np.maximum(size, bound.allowance(y) / MARGIN)
        return self.perturbed(y, size, not cancels)

    def inputs(self, visit: Visit) -> list[Value]:
        """A node's inputs, each off by a few roundings."""
        spare_first = can_flip_at_ties(visit.node)
        return [
            self.perturbed(x, _few_roundings(x), spare_first or at > 0) if is_continuous(x) else x
            for at, x in enumerate(visit.inputs)
        ]


def _is_discontinuous(visit: Visit, outputs: Sequence[Value]) -> bool:
    """Whether the least change in the node's inputs could make its result jump."""
    node, is_discrete = visit.node, not all(map(is_continuous, outputs))
    jumps = is_discrete or has_trait(node, Trait.STEPWISE) or can_flip_at_ties(node)
    if not jumps or has_trait(node, Trait.SHAPE_ONLY):
        return False
    return any(is_continuous(x) and not _looks_exact(x).all() for x in visit.inputs)


def _few_roundings(x: Tensor) -> Tensor:
    return (1 if x.dtype in NARROW_FLOATS else 4) * epsilon(x.dtype) * magnitudes(x)


def _is_wider(result: Tensor, source: Tensor) -> bool:
    return is_continuous(source) and epsilon(result.dtype) <= epsilon(source.dtype)


def _looks_exact(x: Tensor) -> Tensor:
    """A mask of round numbers, such as 0.5 and 640. They are sizes or ties, and never rounded."""
    unit = epsilon(x.dtype)
    bits = x.view(f"u{x.itemsize}")
    is_short = bits & (int(unit**-0.5) - 1) == 0
    widened = wide(x)
    return is_short | ((np.rint(widened) == widened) & (np.abs(widened) < 0.25 / unit))


def _with_ties_flipped(op: BoundOp, inputs: Sequence[Value], outputs: list[Value]) -> list[Value]:
    """Give a classifier the runner-up's label wherever rounding decides between the two."""
    classes = next((v for k, v in op.attributes.items() if k.startswith("classlabels") and v), ())
    if not has_trait(op.node, Trait.CLASSIFIES) or len(classes) < 2:
        return outputs
    labels, scores = outputs
    if scores is None or not scores.size or scores.shape != (labels.size, len(classes)):
        return outputs
    slack = rounding(op, inputs, scores).allowance(scores)
    names = np.array(classes, labels.dtype)
    rivals = (scores + slack >= scores.max(1, keepdims=True)) & (names != labels.reshape(-1, 1))
    flipped = np.where(rivals.any(1), names[rivals.argmax(1)], labels.ravel())
    return [flipped.reshape(labels.shape), scores]


def node_spreads(visit: Visit, at: int, ours: Tensor) -> Iterator[Tensor]:
    """Ever better measures of how far each element of one output moves when inputs are rounded.

    Two perturbed runs are compared with each other, not with `ours`. So a fault that strikes only
    the exact input does not pass for sensitivity.
    """
    spread = np.zeros(ours.shape)
    for trial in range(0, _MOST_NODE_TRIALS, 2):
        inputs, mirrored = Noise(trial).inputs(visit), Noise(trial + 1).inputs(visit)
        try:
            one = flat(visit.op(inputs)[at])
            other = flat(_with_ties_flipped(visit.op, mirrored, list(visit.op(mirrored)))[at])
        except GraphrunError:
            continue
        if one.shape == other.shape == ours.shape:
            apart = gaps(one, other)
            spread = np.maximum(spread, np.where(np.isfinite(apart), apart, 0))
            yield spread


def in_float64(case: Case) -> list[Value] | None:
    """Compute the outputs in float64. Gives None if the graph cannot run so."""
    with tolerating_failure():
        return case.run(_visit_in_float64)
    return None


def _visit_in_float64(visit: Visit) -> Sequence[Value]:
    # Picking a few rows of a large table needs no wider copy of it.
    if visit.node.op in ("BitCast", "Gather"):
        return visit.outputs()
    try:
        return visit.op.compute([_cast(x, np.float64) for x in visit.inputs], visit.bodies)
    except LimitError:
        raise
    except Exception:  # Some ops, such as DequantizeLinear, have no meaning in float64.
        return visit.op([_cast(x, np.float32) for x in visit.inputs], visit.bodies)


def _cast(value: Value, dtype: type[np.floating[Any]]) -> Value:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.astype(dtype, copy=False) if is_continuous(value) else value


class Judge:
    """Decides whether other results for a case are within what rounding does to its outputs.

    With `worst`, each node is granted all that it would be alone, and not just its usual error.
    """

    def __init__(
        self, case: Case, ours: Sequence[Value], tolerance: Tolerance, worst: bool = False
    ) -> None:
        self._worst = worst
        self.case, self.ours, self.tolerance = case, ours, tolerance
        self.sensitivity = [Distance()] * len(ours)
        self.reshaped: set[int] = set()
        self.trials = 0
        self._is_smooth = True
        self._trials_wanted = _FEWEST_TRIALS

    def calibrate(self, correct: Sequence[Value]) -> None:
        """Learn the sensitivity from the outputs of another correct run, which saves trials.

        A large distance is not trusted. Where ties can flip, a small one may be luck.
        """
        apart = list(map(distance, self.ours, correct))
        if not any(is_surprising(x.largest, y) for x, y in zip(apart, self.ours, strict=True)):
            self.sensitivity = apart
            self._trials_wanted = int(any(map(can_flip_at_ties, self.case.graph.all_nodes())))

    def wrong(self, theirs: Sequence[Value], *also_right: Sequence[Value]) -> list[int]:
        """The outputs that are far from ours, and from each of `also_right`."""
        references = (self.ours, *also_right)
        return [
            at
            for at, value in enumerate(theirs)
            if not self.accepts(at, value, [reference[at] for reference in references])
        ]

    def accepts(self, at: int, theirs: Value, references: Sequence[Value]) -> bool:
        """Whether rounding explains the distance to any reference. Trials run only as needed."""
        if self.tolerance:
            return any(_within(each, theirs, self.tolerance) for each in references)
        apart = [distance(ours, theirs) for ours in references if form(ours) == form(theirs)]
        while not self._explains(at, apart):
            is_upgraded = self._is_smooth and self.trials >= _FEWEST_TRIALS
            if self.trials >= _MOST_TRIALS or (
                is_upgraded and not self._explains(at, apart, MARGIN * _OUT_OF_REACH)
            ):
                return False
            self._trial()
        return True

    def is_out_of_reach(self, at: int, theirs: Value) -> bool:
        """Whether the first trials already show that rounding cannot explain this value."""
        self.measured_sensitivity()
        apart = [distance(self.ours[at], theirs)] * (form(self.ours[at]) == form(theirs))
        return not self._explains(at, apart, MARGIN * _OUT_OF_REACH)

    def measured_sensitivity(self) -> list[Distance]:
        """For each output, the furthest that rounding, real or simulated, has moved it."""
        while self.trials < self._trials_wanted:
            self._trial()
        return self.sensitivity

    def _explains(self, at: int, apart: Sequence[Distance], margin: float = MARGIN) -> bool:
        if not apart:
            return at in self.reshaped
        noise, floor = self.sensitivity[at], _ALWAYS_ROUNDING * epsilon(flat(self.ours[at]).dtype)
        return any(
            each.largest <= margin * noise.largest + floor
            and each.rms <= margin * noise.rms + floor
            for each in apart
        )

    def _trial(self) -> None:
        self.trials += 1
        noise = Noise(self.trials - 1, self._worst)
        with tolerating_failure():
            moved = self.case.run(noise)
            for at, (ours, value) in enumerate(zip(self.ours, moved, strict=True)):
                if (apart := distance(ours, value)) == INCOMPARABLE:
                    self.reshaped.add(at)
                else:
                    self.sensitivity[at] |= apart
        self._is_smooth &= not noise.met_discontinuity


def _within(ours: Value, theirs: Value, tolerance: Tolerance) -> bool:
    if form(ours) != form(theirs):
        return False
    return bool((gaps(flat(ours), flat(theirs)) <= tolerance.allowance(flat(ours))).all())
