"""Whether an export holds other weights than its module, allowing for folded BatchNorm."""

from __future__ import annotations

import numpy as np

from graphrun.ir import Tensor
from graphrun.validation.compare.distance import is_continuous
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.diagnose.exports.alignment import Alignment
from graphrun.validation.diagnose.exports.search import Site
from graphrun.validation.references.pytorch.recording import Operation, Snapshot
from graphrun.validation.report.words import amount

_SAME = 1e-5


def other_weights(site: Site, alignment: Alignment) -> tuple[Operation, str] | None:
    """The operation whose weight the site's nodes lack, and a sentence on it."""
    read = [name for node in site.nodes for name in node.inputs if name in alignment.constants]
    held = [x for name in read if is_continuous(x := alignment.values[name])]
    norms = {each.inputs[0].maker: each for each in site.operations if each.name == "batch_norm"}
    is_folded = not any(node.op == "BatchNormalization" for node in site.nodes)
    for operation in site.operations:
        weights = [x for x in operation.inputs if x.name and not x.varies]
        if weights and is_folded and operation in norms:
            return _folded(operation, norms[operation], weights, held)
        for weight in weights:
            if _SAME < (error := _least_error(weight.value, held)) < np.inf:
                return operation, _differs(weight, error)
    return None


def _differs(weight: Snapshot, error: float) -> str:
    return f"The export's copy of {weight.name!r} is off by {amount(error)}."


def _least_error(weight: Tensor, held: list[Tensor]) -> float:
    """The error of the nearest constant, which may be transposed. Infinite if none is its size."""
    forms = (weight.ravel(), weight.T.ravel())
    fitting = [x.ravel() for x in held if x.size == weight.size]
    return min((relative_error(form, x) for form in forms for x in fitting), default=np.inf)


def _folded(
    before: Operation, norm: Operation, weights: list[Snapshot], held: list[Tensor]
) -> tuple[Operation, str] | None:
    """Whether the weights or the BatchNorm folded into them differ.

    Folding scales each output channel's weights, so any other change is the weights' own.
    """
    weight, given = weights[0].value, norm.arguments()
    stored = next((x for x in held if x.shape == weight.shape), None)
    if (
        stored is None
        or given.get("running_var") is None
        or len(weight) != given["running_var"].value.size
    ):
        return None
    gain, shift, mean, variance = (
        default if given.get(name) is None else given[name].value.astype(np.float64)
        for name, default in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1))
    )
    scales = gain / np.sqrt(variance + given["eps"])
    rows, stored = (x.reshape(len(weight), -1).astype(np.float64) for x in (weight, stored))
    found = (rows * stored).sum(1) / np.maximum(np.square(rows).sum(1), 1e-300)
    bias = shift + scales * ((weights[1].value if len(weights) > 1 else 0) - mean)
    has_bias = _least_error(bias, held) <= _SAME or not np.any(bias)
    error = relative_error(rows * scales[:, None], stored)
    if error <= _SAME and has_bias:
        return None
    is_scaled = relative_error(stored, rows * found[:, None]) <= _SAME
    factor = np.median(found / scales)
    if not is_scaled or (
        has_bias and relative_error(stored, rows * factor * scales[:, None]) <= _SAME
    ):
        return before, _differs(weights[0], error)
    sentence = (
        f"The export has folded this BatchNorm into {before.call}, with other statistics or weights"
    )
    if error <= _SAME and len(weights) > 1:
        sentence += f", or else with another {weights[1].name!r}"
    return norm, f"{sentence}."
