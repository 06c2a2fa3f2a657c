"""Compare a graph's gradients with central differences, both computed in float64."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from graphrun.gradients.transform import Derivative, differentiated
from graphrun.interpreter import Interpreter, Visit
from graphrun.ir import Graph, Node, Tensor, Value, pruned
from graphrun.ir.dtypes import FLOATS, code_of_dtype
from graphrun.ops import BoundOp

_STEP = 1e-6
_DIRECTIONS = 2
_SUSPECT = 1e-7
# What rounding may add to the outputs, as a share of their size.
_NOISE = 1e-14
_FLOAT_CODES = {code_of_dtype(dtype) for dtype in FLOATS}
_PRECISION_ATTRIBUTES = ("to", "stash_type", "softmax_precision")


@dataclass(frozen=True, slots=True)
class SlopeComparison:
    """The slope of a random sum of `of` as `wrt` moves in a random direction, found in two ways."""

    of: str
    wrt: str
    by_gradient: float
    by_differences: float
    error: float


def comparisons(
    graph: Graph,
    feeds: Mapping[str, Value],
    of: str,
    wrt: Sequence[str],
    order: int,
    random: np.random.Generator,
) -> Iterator[SlopeComparison]:
    """Compare the first derivatives, then their derivatives, and so on up to `order`."""
    derivative = differentiated(graph, of, wrt, upstream=True)
    point = {name: _widened(value) for name, value in feeds.items()}
    y, *values = _evaluated(pruned(graph, [of, *wrt]), point)
    weights = random.standard_normal(y.shape)
    point[derivative.upstream] = weights
    gradients = _evaluated(derivative.graph, point)[1:]
    forward = pruned(graph, [of])
    noise = _NOISE / _STEP * (1 + float(np.linalg.norm(_finite(y) * weights)))
    for name, x, gradient in zip(wrt, values, gradients, strict=True):
        for _ in range(_DIRECTIONS):
            # Large elements take large steps, or their own rounding would hide the step.
            direction = random.standard_normal(x.shape) * np.maximum(np.abs(_finite(x)), 1)
            terms = gradient * direction
            slope = partial(_slope, forward, point, name, x, direction, weights)
            by_differences = slope(_STEP)
            error = _error(terms, by_differences, noise)
            if error > _SUSPECT:  # Among millions of Relus, a step is likely to cross a kink.
                error = min(error, _error(terms, slope(_STEP / 100), noise=0))
            yield SlopeComparison(of, name, float(terms.sum()), by_differences, error)
    if order > 1:
        yield from _of_gradients(derivative, point, wrt, order - 1, random)


def _of_gradients(
    derivative: Derivative,
    point: Mapping[str, Value],
    wrt: Sequence[str],
    order: int,
    random: np.random.Generator,
) -> Iterator[SlopeComparison]:
    variables = [*wrt, derivative.upstream]
    for gradient in derivative.graph.outputs[1:]:
        yield from comparisons(derivative.graph, point, gradient, variables, order, random)


def _slope(
    graph: Graph,
    point: Mapping[str, Value],
    name: str,
    x: Tensor,
    direction: Tensor,
    weights: Tensor,
    step: float,
) -> float:
    """The central difference of the weighted output around `x`. Outputs may stay infinite."""
    ahead, behind = (
        _evaluated(graph, point, {name: x + by * direction})[0] for by in (step, -step)
    )
    with np.errstate(all="ignore"):
        return float((np.where(ahead == behind, 0, ahead - behind) * weights).sum() / (2 * step))


def _error(terms: Tensor, slope: float, noise: float) -> float:
    """The slope's relative error. The terms' size counts too, as their sum may be near 0."""
    total = float(terms.sum())
    excess = abs(total - slope) - noise
    if not math.isfinite(excess):
        return math.inf
    return excess / max(abs(total), abs(slope), float(np.linalg.norm(terms))) if excess > 0 else 0.0


def _finite(x: Tensor) -> Tensor:
    return np.where(np.isfinite(x), x, 0)


def _evaluated(
    graph: Graph, feeds: Mapping[str, Value], moved: Mapping[str, Tensor] | None = None
) -> list[Value]:
    """The outputs, with all floats as float64 whatever schemas allow. `moved` replaces values."""
    moved = {name: np.asarray(value) for name, value in (moved or {}).items()}
    own_nodes = set(graph.nodes)

    def visitor(visit: Visit) -> list[Value]:
        node, inputs = visit.node, list(map(_widened, visit.inputs))
        bound = BoundOp(_in_float64(node))
        try:
            outputs = bound.compute(inputs, visit.bodies)
        except Exception as error:
            raise bound.failure(error, inputs) from error
        replaced = moved if node in own_nodes else {}
        return [replaced.get(n, _widened(x)) for n, x in zip(node.outputs, outputs, strict=True)]

    interpreter = Interpreter(graph, hold_weights=False)
    return list(map(_widened, interpreter.run({**feeds, **moved}, visitor)))


def _widened(value: Value) -> Value:
    is_float = isinstance(value, np.ndarray) and value.dtype in FLOATS
    return value.astype(np.float64, copy=False) if is_float else value


def _in_float64(node: Node) -> Node:
    attributes = BoundOp(node).attributes
    double = code_of_dtype(np.dtype(np.float64))
    raised: dict[str, int | str] = {
        key: double for key in _PRECISION_ATTRIBUTES if attributes.get(key) in _FLOAT_CODES
    }
    if attributes.get("to") in ("FLOAT", "FLOAT16"):  # Cast at opset 1.
        raised["to"] = "DOUBLE"
    return replace(node, attributes={**node.attributes, **raised}) if raised else node
