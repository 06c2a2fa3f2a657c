"""A fault while it is being worked on, and what a finding says about its values."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from graphrun.errors import counted
from graphrun.ir import Node, Tensor, Value
from graphrun.ir.dtypes import INTEGERS
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import (
    INCOMPARABLE,
    contrast,
    distance,
    epsilon,
    errors,
    flat,
    form,
    gaps,
    is_continuous,
    magnitudes,
    wide,
)
from graphrun.validation.compare.sensitivity import in_float64
from graphrun.validation.references import Failure
from graphrun.validation.references.process import Outcome
from graphrun.validation.references.runtimes import Setting
from graphrun.validation.report.results import Element, Finding
from graphrun.validation.report.words import amount

ANOTHER_RESULT = "gives another result"
_WORST_SHOWN = 8
# A common factor or offset is looked for in this many of the wrong elements.
_MOST_STUDIED = 1 << 16
# One side is further from the float64 result if it is this many times as far as the other.
_CLEARLY = 3


@dataclass
class Fault:
    """A finding with the case that shows it. `setting` is None for our compiled engine.

    `wrong` holds the positions of the outputs that differ, and `workaround` avoids that.
    """

    finding: Finding
    nodes: list[Node]
    case: Case
    ours: list[Value]
    theirs: Outcome
    wrong: list[int]
    setting: Setting | None
    workaround: Setting | None = None
    opset: int | None = None

    def explain(self, outside: Tensor | None = None) -> None:
        """Describe the first wrong output. `outside` marks its wrong elements, if known."""
        finding = self.finding
        if isinstance(self.theirs, Failure):
            if self.theirs.cause:
                finding.details.append(f"Cause: {self.theirs.cause}.")
            return
        at = self.wrong[0]
        precise = in_float64(self.case)
        name = self.case.graph.outputs[at]
        describe_difference(
            finding, name, self.ours[at], self.theirs[at], precise and precise[at], outside
        )


def runtime_remedy(runtime: str, nodes: str) -> str:
    """The advice for a fault of a runtime that no setting avoids."""
    return (
        f"Replace {nodes} with other ops, or run the model on graphrun. To report it to "
        f"{runtime}'s makers, `--repro DIR` writes a model and a script that show it."
    )


def describe_difference(
    finding: Finding,
    name: str,
    ours: Value,
    theirs: Value,
    precise: Value = None,
    outside: Tensor | None = None,
) -> None:
    """Add to a finding how two values differ, with the worst elements."""
    first, second = finding.sides
    minds_dtypes = finding.kind != "accuracy"
    if form(ours, minds_dtypes) != form(theirs, minds_dtypes):
        expected, actual = contrast(ours, theirs)
        finding.details.append(f"{name!r} is {actual} in {second}, but {expected} in {first}.")
        return
    has_float64 = is_continuous(flat(ours)) and distance(ours, precise) != INCOMPARABLE
    ours, theirs, precise = flat(ours), flat(theirs), flat(precise) if has_float64 else None
    each = errors(ours, theirs)
    if outside is None:
        outside = each > each.max(initial=0) / 100
    if is_continuous(theirs) and outside.any() and np.isinf(wide(theirs)[outside]).all():
        size = ", which are infinite"
    elif is_continuous(ours):
        size = f", by up to {amount(float(each[outside].max(initial=0)))}"
    else:
        size = f", by up to {gaps(ours, theirs).max(initial=0):,.12g}" * (ours.dtype in INTEGERS)
    finding.details.append(
        f"{name!r} differs in {np.count_nonzero(outside):,} of {counted(ours.size, 'element')}"
        f"{size}.{common_pattern(ours, theirs, outside)}"
    )
    finding.worst_elements = _worst(ours, theirs, precise, outside)
    if precise is not None:
        _add_ruling(finding, distance(precise, ours).largest, distance(precise, theirs).largest)


def _add_ruling(finding: Finding, ours: float, theirs: float) -> None:
    first, second = finding.sides
    if max(ours, theirs) > _CLEARLY * min(ours, theirs):
        finding.further_from_float64 = first if ours > theirs else second
    further = finding.further_from_float64
    ruling = f"{further} is further" if further else "Neither is much further"
    finding.details.append(
        f"{ruling} from the float64 result: {second} by {amount(theirs)}, "
        f"{first} by {amount(ours)}."
    )


def common_pattern(ours: Tensor, theirs: Tensor, outside: Tensor) -> str:
    """A sentence on what the wrong elements have in common, which often tells the cause."""
    if np.count_nonzero(outside) < 4 or ours.dtype.kind in "OUbc":
        return ""
    for axis, size in enumerate(outside.shape):
        others = tuple(other for other in range(outside.ndim) if other != axis)
        hit = np.flatnonzero(outside.any(others))
        if others and size > 2 * len(hit) and len(hit) <= 2:
            return f" All are at index {' or '.join(map(str, hit))} of axis {axis}."
    expected, actual = ours[outside], theirs[outside]
    # Sorting takes long, so it is done only if the sums allow for a permutation.
    sums = [float(wide(x).sum(dtype=np.float64)) for x in (expected, actual)]
    may_be_moved = math.isclose(*sums, abs_tol=1e-9 * magnitudes(expected).sum(dtype=np.float64))
    if may_be_moved and np.array_equal(np.sort(wide(expected)), np.sort(wide(actual))):
        return " They are the same numbers in other places."
    if np.isnan(wide(actual)).all():
        return " All have become NaN."
    if not actual.any():
        return " All have become 0."
    step = len(expected) // _MOST_STUDIED + 1
    expected, actual = expected[::step].astype(np.float64), actual[::step].astype(np.float64)
    if len(np.unique(expected)) < 3:
        return ""
    slack = 0.02 * np.abs(actual - expected).max() + epsilon(ours.dtype) * magnitudes(expected)
    factor, offset = np.median(actual / expected), np.median(actual - expected)
    if (np.abs(actual - factor * expected) <= slack).all():
        return f" All are scaled by {factor:.6g}."
    if (np.abs(actual - expected - offset) <= slack).all():
        return f" All are off by {offset:+.3g}."
    return ""


def _worst(ours: Tensor, theirs: Tensor, precise: Tensor | None, outside: Tensor) -> list[Element]:
    places = np.flatnonzero(outside)
    sizes = gaps(ours, theirs).ravel()[places]
    if len(sizes) > _WORST_SHOWN:
        large = sizes >= np.partition(sizes, -_WORST_SHOWN)[-_WORST_SHOWN]
        places, sizes = places[large], sizes[large]
    order = np.argsort(-sizes, kind="stable")[:_WORST_SHOWN]
    indices = (np.unravel_index(place, ours.shape) for place in places[order])
    return [
        Element(
            [int(at) for at in index],
            _text(ours[index]),
            _text(theirs[index]),
            None if precise is None else f"{float(precise[index]):.12g}",
        )
        for index in indices
    ]


def _text(element: object) -> str:
    return repr(element[:80]) if isinstance(element, str) else str(element)
