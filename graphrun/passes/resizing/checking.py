"""Run a resized model beside the original, and name the node at which it goes wrong."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphrun.errors import GraphrunError, LimitError
from graphrun.formats.inputs.random_feeds import random_feeds
from graphrun.interpreter import Interpreter, Visit
from graphrun.ir import Graph, Node, TensorType, Value, describe
from graphrun.ir.dtypes import FLOATS, NARROW_FLOATS
from graphrun.ops import Trait, has_trait, is_random
from graphrun.ops.common import with_size
from graphrun.passes.resizing.changes import AxisChange, with_sizes

Feeds = dict[str, Value]

_SAMPLES = 3
# As a share of an output's root mean square. A batch sums in another order, which tips roundings to
# few bits, and dynamic quantization finds one range for all its samples. Those get the second.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 0.1


def check_new_sizes(original: Graph, resized: Graph, changes: Sequence[AxisChange]) -> None:
    """Check that the model runs at the new sizes, and that a batch matches single runs."""
    before, after = (Interpreter(graph, hold_weights=False) for graph in (original, resized))
    batched = [each for each in changes if each.is_batch]
    try:
        first = random_feeds(with_sizes(resized, {x: x.old for x in changes}), trial=before.run)
        sized = _with_shapes_of(resized, first)
        samples = [first]
        for at in range(1, _SAMPLES if batched else 1):
            other = random_feeds(sized, seed=at)
            samples.append(first | {x.input: _varied(other, first, x.input, at) for x in batched})
        singles = [before.run(sample) for sample in samples]
    except LimitError:
        raise
    except GraphrunError as error:
        cause = f"that cannot be checked, as generated inputs fail at the old size too: {error}"
        raise _refusal(changes, cause) from None
    if len(batched) < len(changes):
        sizes = {x: x.new if isinstance(x.new, int) else 2 * x.old for x in changes}
        _run(after, random_feeds(with_sizes(sized, sizes)), changes)
    batch = first | {
        x.input: np.concatenate([sample[x.input] for sample in samples], x.axis) for x in batched
    }
    outputs, tolerance = _run(after, batch, changes), _tolerance(original)
    for name, output, parts in zip(
        resized.outputs, outputs, zip(*singles, strict=True), strict=True
    ):
        if not _is_joined(output, parts, tolerance):
            node = _first_mixing_node(before, after, samples, batch) or resized.producers.get(name)
            raise _refusal(
                changes,
                f"from {node} on, it gives other results than single runs do. The output "
                f"{name!r} is {describe(output)} for {len(samples)} runs of {describe(parts[0])}. "
                "If this axis is no batch, give it a name such as `length`."
                if batched
                else f"from {node} on, it would give other results at the old size.",
            )


def _varied(feeds: Feeds, first: Feeds, name: str, count: int) -> Value:
    """Vary a generated mask or length, as equal ones would hide a mix-up of samples."""
    value = feeds[name]
    if value.dtype.kind not in "biuf" or not np.array_equal(value, first[name]):
        return value
    if not np.isin(value, (0, 1)).all():
        return np.where(value > count, value - count, value)
    flipped = value.copy()
    flipped[..., max(1, value.shape[-1] - count) :] = value[..., -1:] == 0
    return flipped


def _with_shapes_of(graph: Graph, feeds: Feeds) -> Graph:
    tensors = {n: TensorType(x.dtype, x.shape) for n, x in feeds.items() if type(x) is np.ndarray}
    return replace(graph, types={**graph.types, **tensors})


def _run(interpreter: Interpreter, feeds: Feeds, changes: Sequence[AxisChange]) -> list[Value]:
    try:
        return interpreter.run(feeds)
    except LimitError:
        raise
    except GraphrunError as error:
        raise _refusal(changes, f"the old size is built into its nodes: {error}") from None


def _refusal(changes: Sequence[AxisChange], cause: str) -> GraphrunError:
    listed = ", ".join(f"{x.input}:{x.axis} from {x.old} to {x.new or '?'}" for x in changes)
    return GraphrunError(
        f"cannot change {listed}, since {cause} To get the new size, export the model with it."
    )


def _tolerance(graph: Graph) -> float:
    if any(is_random(node, graph.constants) for node in graph.nodes):
        return np.inf  # Only shapes can be compared.
    is_narrow = any(getattr(x, "dtype", None) in NARROW_FLOATS for x in graph.constants.values())
    is_quantized = any(has_trait(node, Trait.QUANTIZES) for node in graph.all_nodes())
    return _COARSE_TOLERANCE if is_narrow or is_quantized else _TOLERANCE


def _is_joined(whole: Value, parts: Sequence[Value], tolerance: float) -> bool:
    """Whether `whole` is the parts joined along some axis, or else equals each of them."""
    if isinstance(whole, list):
        joined = [item for part in parts for item in part]
        if len(whole) == len(joined):
            return all(_is_close(a, b, tolerance) for a, b in zip(whole, joined, strict=True))
        items = zip(whole, zip(*parts, strict=False), strict=False)
        is_even = all(len(part) == len(whole) for part in parts)
        return is_even and all(_is_joined(item, each, tolerance) for item, each in items)
    for axis in range(np.ndim(whole)):
        fits = len({with_size(np.shape(x), axis, 0) for x in (whole, *parts)}) == 1
        if fits and _is_close(whole, np.concatenate(parts, axis), tolerance):
            return True
    return all(_is_close(whole, part, tolerance) for part in parts)


def _is_close(got: Value, wanted: Value, tolerance: float) -> bool:
    if isinstance(got, dict):
        got, wanted = (np.array(list(each.values())) for each in (got, wanted))
    if np.shape(got) != np.shape(wanted) or tolerance == np.inf or got is None:
        return np.shape(got) == np.shape(wanted)
    if got.dtype not in FLOATS and (got.dtype.kind not in "iu" or tolerance == _TOLERANCE):
        return bool(np.array_equal(got, wanted))
    a, b = got.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(b)
    error = np.linalg.norm(a[finite] - b[finite])
    is_same = np.array_equal(a[~finite], b[~finite], equal_nan=True)
    return is_same and bool(error <= tolerance * np.linalg.norm(b[finite]))


def _first_mixing_node(
    before: Interpreter, after: Interpreter, samples: Sequence[Feeds], batch: Feeds
) -> Node | None:
    """The first node whose output depends on the sample, and differs in norm from single runs."""
    singles, whole = [_magnitudes(before, each) for each in samples], _magnitudes(after, batch)
    for name, (node, magnitude) in whole.items():
        parts = [single[name][1] for single in singles if name in single]
        is_per_sample = len(parts) == len(samples) and (len(set(parts)) > 1 or len(parts) == 1)
        if is_per_sample and not np.isclose(magnitude, sum(parts), _TOLERANCE, 0):
            return node.source
    return None


def _magnitudes(interpreter: Interpreter, feeds: Feeds) -> dict[str, tuple[Node, float]]:
    """The sum of each value's squares, which does not depend on the order of its elements."""
    found = {}

    def measure(visit: Visit) -> Sequence[Value]:
        outputs = visit.outputs()
        for name, x in zip(visit.node.outputs, outputs, strict=True):
            if isinstance(x, np.ndarray) and x.dtype in FLOATS:
                found[name] = visit.node, float(np.sum(np.square(x[np.isfinite(x)], dtype=float)))
        return outputs

    interpreter.run(feeds, measure)
    return found
