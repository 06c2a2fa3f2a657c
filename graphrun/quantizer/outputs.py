"""What each output holds, and so which bound applies to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphrun.errors import require
from graphrun.ir import Graph, Node, Tensor, Value
from graphrun.ops import Trait, has_trait
from graphrun.quantizer.bounds import DEFAULT_AGREEMENTS, DEFAULT_ERRORS, Bounds
from graphrun.validation.compare.distance import flat, is_continuous, magnitudes

_WORDS_FOR_SCORES = ("logit", "prob", "score")
_LABEL_LOOKUPS = ("ArrayFeatureExtractor", "CategoryMapper", "LabelEncoder")
# Channels that are this many times smaller than the others are in another unit.
_UNIT_GAP = 12
# Training leaves some channels dead, near zero. So none counts as smaller than this.
_SMALLEST_UNIT = 1e-3
# A channel with fewer elements than this can be small by chance.
_FEWEST_ELEMENTS = 4


@dataclass(frozen=True, eq=False)
class Channels:
    """Indices along an axis of an output, and the mean square of the elements there."""

    axis: int
    indices: Tensor
    mean_square: float


@dataclass(frozen=True, eq=False)
class ComparedOutput:
    """A value that is compared between the source and a quantized model, with its bounds.

    Labels are predictions, and so is the best of the scores along `class_axis`. `max_changed` is
    the share of predictions that may change. `max_error` holds for each of the user's inputs or,
    with `is_pooled`, for all of them together. It also holds for each of `small_channels` alone.
    An `is_internal` value is no output of the model, but the scores behind one's labels.
    """

    name: str
    is_labels: bool
    class_axis: int | None = None
    max_changed: float | None = None
    max_error: float | None = None
    is_pooled: bool = False
    small_channels: tuple[Channels, ...] = ()
    is_internal: bool = False

    @property
    def has_predictions(self) -> bool:
        return self.is_labels or self.class_axis is not None


def scores_behind_labels(graph: Graph) -> dict[str, int]:
    """The input and the axis of each ArgMax whose result becomes an output."""
    found, wanted = {}, set(graph.outputs)
    for node in reversed(graph.nodes):
        if wanted.isdisjoint(node.outputs):
            continue
        if node.full_op == "ArgMax":
            found[node.inputs[0]] = node.attributes.get("axis", 0)
        elif has_trait(node, Trait.MOVES, Trait.CONVERTS) or node.op in _LABEL_LOOKUPS:
            wanted.update(node.inputs)
    return found


def describe_outputs(
    graph: Graph, values: Mapping[str, Sequence[Value]], bounds: Bounds
) -> list[ComparedOutput]:
    """A ComparedOutput for each of `values`, which holds what the source gives for each batch."""
    arrays = {name: [as_array(x) for x in each] for name, each in values.items()}
    floats = {name: each for name, each in arrays.items() if any(map(is_continuous, each))}
    labels = [name for name in graph.outputs if name not in floats]
    axes = _class_axes(graph, floats, bool(labels), bounds.min_agreement is not None)
    require(
        bounds.min_agreement is None or labels or axes,
        "min_agreement bounds labels and rows of scores, and no output holds either. Give "
        "--max-error, or a metric in Python.",
    )
    outputs = []
    for name in values:
        output = ComparedOutput(
            name, name in labels, axes.get(name), is_internal=name not in graph.outputs
        )
        if output.is_internal and name not in axes:
            continue
        output = _with_bounds(output, bounds)
        if output.max_error is not None:
            output = replace(output, small_channels=tuple(_small_channels(floats[name])))
        outputs.append(output)
    return outputs


def as_array(value: Value) -> Tensor:
    """A value as one array. A list of maps, which ZipMap makes, becomes a matrix of scores."""
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        return flat(value).reshape(len(value), -1)
    return flat(value)


def _with_bounds(output: ComparedOutput, bounds: Bounds) -> ComparedOutput:
    max_error, agreement = bounds.max_error, bounds.min_agreement
    if bounds.are_defaults:
        agreement = DEFAULT_AGREEMENTS[bounds.target]
    max_changed = None if agreement is None or not output.has_predictions else 1 - agreement
    if output.is_labels or output.is_internal:
        shares = (share for share in (max_changed, max_error) if share is not None)
        return replace(output, max_changed=min(shares, default=None))
    # Scores near a tie have a large relative error, which says little about the predictions.
    is_pooled = bounds.are_defaults and output.has_predictions
    if max_error is None and bounds.metric is None and (is_pooled or not output.has_predictions):
        max_error = DEFAULT_ERRORS[bounds.target]
    return replace(output, max_changed=max_changed, max_error=max_error, is_pooled=is_pooled)


def _class_axes(
    graph: Graph, floats: Mapping[str, Sequence[Tensor]], has_labels: bool, is_asked: bool
) -> dict[str, int]:
    """The axis of the classes, for each value that holds scores.

    The signs are tried from the surest to the weakest. The last counts only if the user `is_asked`
    for agreement, and so says that the model predicts something.
    """
    behind_labels = scores_behind_labels(graph)
    axes, linear, others = {}, {}, {}
    for name, arrays in floats.items():
        scores, node = arrays[0], _computing_node(graph, name)
        if not scores.ndim or not scores.size:
            continue
        axis = behind_labels.get(name, _likely_class_axis(scores)) % scores.ndim
        if scores.shape[axis] == 1:
            if node and node.op == "Sigmoid" and scores.ndim <= 2:
                axes[name] = axis
        elif name in behind_labels or _looks_like_scores(name, node, scores, axis):
            axes[name] = axis
        elif node and scores.ndim == 2 and _is_classifier_head(graph, node, scores.shape[1]):
            linear[name] = axis
        else:
            others[name] = axis
    if axes or has_labels:
        return axes
    matrices = {name: axis for name, axis in others.items() if floats[name][0].ndim <= 2}
    return linear or ((matrices or others) if is_asked else {})


def _likely_class_axis(scores: Tensor) -> int:
    """The axis along which they sum to 1. Otherwise the last, or an image's channels."""
    for axis in (-1, 1)[: scores.ndim]:
        if scores.shape[axis] > 1 and are_probabilities(scores, axis):
            return axis
    is_channels_first = scores.ndim > 3 and not 1 < scores.shape[-1] < scores.shape[1]
    return 1 if is_channels_first or (scores.ndim == 3 and scores.shape[-1] == 1) else -1


def are_probabilities(scores: Tensor, axis: int) -> bool:
    sums = scores.sum(axis, dtype=np.float64)
    return bool(np.allclose(sums, 1, atol=0.01) and scores.min(initial=0) >= 0)


def _looks_like_scores(name: str, node: Node | None, scores: Tensor, axis: int) -> bool:
    is_named = any(word in name.lower() for word in _WORDS_FOR_SCORES)
    return is_named or are_probabilities(scores, axis) or bool(node and node.op == "LogSoftmax")


def _computing_node(graph: Graph, name: str) -> Node | None:
    """The node that computes a value, looking through those that only move it or add a bias."""
    while node := graph.producers.get(name):
        variables = [x for x in node.inputs if x and x not in graph.constants]
        is_bias = node.full_op == "Add" and len(variables) == 1
        if not (variables and (is_bias or has_trait(node, Trait.MOVES, Trait.CONVERTS))):
            break
        name = variables[0]
    return node


def _is_classifier_head(graph: Graph, node: Node, classes: int) -> bool:
    """Whether it is a linear layer that narrows the features of earlier layers."""
    weight = graph.constants.get(node.inputs[1]) if node.op in ("Conv", "Gemm", "MatMul") else None
    if weight is None or _computing_node(graph, node.inputs[0]) is None:
        return False
    return bool(np.prod(weight.shape) > classes**2)


def _small_channels(arrays: Sequence[Tensor]) -> Iterator[Channels]:
    """Groups of channels that the others dwarf, such as scores beside pixel coordinates."""
    if len({x.ndim for x in arrays}) > 1:
        return
    axes = range(arrays[0].ndim)
    sizes = [np.square(magnitudes(x), dtype=np.float64) for x in arrays]
    for axis in axes:
        length, others = arrays[0].shape[axis], tuple(other for other in axes if other != axis)
        if length < 2 or any(x.shape[axis] != length for x in arrays):
            continue
        if (count := sum(x.size for x in arrays) // length) < _FEWEST_ELEMENTS:
            continue
        squares = np.sum([x.sum(others) for x in sizes], axis=0) / count
        order = np.argsort(-squares)[: np.count_nonzero(squares)]
        gaps = np.flatnonzero(squares[order[:-1]] > _UNIT_GAP**2 * squares[order[1:]])
        for start in (0, *(gaps + 1)):
            rest = order[start:]
            if start:
                least = _SMALLEST_UNIT**2 * min(squares.max(), 1)
                yield Channels(axis, rest, float(max(squares[rest].mean(), least)))
            # Probabilities are all in one unit, however small some of them are.
            picked = (x.take(rest, axis) for x in arrays)
            if all(x.min(initial=0) >= 0 and x.max(initial=0) <= 1 for x in picked):
                break
