"""Find out why an export diverges from its module at a site."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from graphrun.errors import listing
from graphrun.ir import Tensor, describe
from graphrun.ops import BoundOp, is_random
from graphrun.validation.diagnose.exports.advice import advice_for
from graphrun.validation.diagnose.exports.alignment import Alignment
from graphrun.validation.diagnose.exports.search import Site, with_fixed_size
from graphrun.validation.diagnose.exports.weights import other_weights
from graphrun.validation.references.pytorch.recording import Decision, Operation, Snapshot, history

_STRING_CHOICES = {
    "mode": ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "constant", "reflect"),
    "padding_mode": ("zeros", "border", "reflection"),
    "approximate": ("none", "tanh"),
}
_USUAL_EPSILONS = (1e-3, 1e-5, 1e-6, 1e-12)
_MOST_EXPERIMENTS = 200

_AS_TENSORS = (
    "Keep it in tensors, with `torch.where` or `torch.cond` in place of `if` and with no "
    "`.item()`, and export again."
)


@dataclass(frozen=True)
class Cause:
    """Why a site differs, and what to do. `operation` is the one at fault, if known."""

    summary: str
    evidence: str
    remedy: str
    operation: Operation | None = None


ACCUMULATED = Cause(
    "small differences add up",
    "No single module is further off than rounding explains.",
    "If that is close enough for you, say how close with `rtol`.",
)
ANOTHER_TENSOR = Cause(
    "the output is another of the module's tensors",
    "",
    "Check that the module returns what the export does, in the same order.",
)
TRAINING = "training mode"


def branch(decision: Decision, alignment: Alignment) -> Cause:
    """The cause for a branch whose other side has been shown to be what the export holds."""
    return Cause(
        f"a branch was fixed {advice_for(alignment.graph).how}",
        f"On this input, {decision.line} goes the other way than it did during the export. Forced "
        "that way, the module gives what the export does.",
        _AS_TENSORS,
    )


def cause_at(site: Site, alignment: Alignment) -> Cause:
    """The first cause that can be shown. If none can, its summary is empty."""
    causes = (_training, _argument, _weights, _unread_input, _fixed_size, _decision)
    found = next(filter(None, (each(site, alignment) for each in causes)), None)
    return found or Cause(
        _missing_or_extra(site, alignment), "", advice_for(alignment.graph).unknown
    )


def _training(site: Site, alignment: Alignment) -> Cause | None:
    for node in site.nodes:
        is_dropout = node.op == "Dropout" and is_random(node, alignment.values)
        if is_dropout or node.attributes.get("training_mode"):
            return _in_training("export", node.op, None)
    return None


def _in_training(who: str, op: str, operation: Operation | None) -> Cause:
    remedy = "Call `module.eval()` before you export it, and before you compare."
    return Cause(TRAINING, f"The {who} runs {op} in training mode.", remedy, operation)


def _argument(site: Site, alignment: Alignment) -> Cause | None:
    """Change one argument of one operation at a time, until the module gives what the graph has."""
    advice = advice_for(alignment.graph)
    trials = (
        (operation, name, old, new)
        for operation in site.operations
        for name, old in operation.arguments().items()
        for new in _alternatives(name, old, _attributes(site, alignment))
    )
    for _, (operation, name, old, new) in zip(range(_MOST_EXPERIMENTS), trials, strict=False):
        changes = {name: new} | ({"align_corners": None} if "nearest" in str(new) else {})
        result = _rerun(site, operation, changes)
        if result is None or not alignment.find(result):
            continue
        if name in ("training", "train"):
            return _in_training("export" if new else "module", operation.name, operation)
        sentence = (
            f"The module calls {operation.name} with {name}={_text(old)}. "
            f"With {name}={_text(new)}, it gives what the export does."
        )
        if decision := _decision_before(site, alignment):
            sentence += f" The number may come from {decision.line}."
            return Cause("a number was fixed by tracing", sentence, _AS_TENSORS, operation)
        if _is_a_size(name, old, site, alignment):
            return Cause(f"a size was fixed {advice.how}", sentence, advice.size, operation)
        words = f"the operand of {operation.name}" if name == "other" else f"`{name}`"
        return Cause(f"{words} differs", sentence, advice.argument.format(name=name), operation)
    return None


def _attributes(site: Site, alignment: Alignment) -> list[Any]:
    """The numbers, and short lists of them, that the site's nodes hold or read."""
    found = [x for node in site.nodes for x in BoundOp(node).attributes.values()]
    read = (alignment.values.get(name) for node in site.nodes for name in node.inputs)
    small = (x for x in read if isinstance(x, np.ndarray) and x.size <= 8 and x.dtype.kind in "fi")
    return found + [x.item() if x.size == 1 else tuple(x.ravel().tolist()) for x in small]


def _alternatives(name: str, old: Any, attributes: list[Any]) -> Iterator[Any]:
    """Other values to try for an argument: the usual ones, and those that the graph holds."""
    numbers = [x for x in attributes if type(x) in (int, float)]
    options: list[Any] = []
    if isinstance(old, bool) or name == "align_corners":
        options = [not old]
    elif isinstance(old, str):
        options = list(_STRING_CHOICES.get(name, ()))
    elif isinstance(old, int | float) or name == "scale":
        # A graph may multiply where the module divides, or scale two factors by a root each.
        floats = [y for x in numbers if isinstance(x, float) and x for y in (x, 1 / x, x * x)]
        options = [*numbers, *floats, *_USUAL_EPSILONS * (name == "eps")]
    elif isinstance(old, tuple | list) and all(type(x) in (int, float) for x in old):
        lists = [x for x in attributes if isinstance(x, tuple) and len(x) >= len(old)]
        options = [part for x in lists for part in (x[: len(old)], x[-len(old) :])]
        old = tuple(old)
    yield from (new for new in dict.fromkeys(options) if new != old)


def _rerun(site: Site, changed: Operation, changes: dict[str, Any]) -> Tensor | None:
    """The site's tensor, had one operation been called otherwise."""
    values: dict[Snapshot, Tensor] = {}
    for operation in site.operations:
        if operation is changed or values.keys() & operation.inputs:
            results = operation.rerun(values, changes if operation is changed else {})
            if len(results) != len(operation.outputs):
                return None
            values.update(zip(operation.outputs, results, strict=True))
    return values.get(site.tensor)


def _is_a_size(name: str, number: Any, site: Site, alignment: Alignment) -> bool:
    """Whether an argument is a size, or a count of elements, in a model whose sizes are free."""
    tensors = [x for call in (site.call, alignment.recording.calls[0]) for x in call.inputs]
    shapes = {x.value.shape for x in (*tensors, site.tensor)}
    counts = {math.prod(x[a:b]) for x in shapes for a, b in combinations(range(len(x) + 1), 2)}
    is_count = name == "other" and number in counts - {1}
    return alignment.has_free_sizes and (is_count or name in ("size", "output_size"))


def _text(argument: Any) -> str:
    return f"{argument:.6g}" if isinstance(argument, float) else repr(argument)


def _weights(site: Site, alignment: Alignment) -> Cause | None:
    if found := other_weights(site, alignment):
        remedy = "Load the same checkpoint into the module as into the export, or export again."
        return Cause("it has other weights", found[1], remedy, found[0])
    return None


def _unread_input(site: Site, alignment: Alignment) -> Cause | None:
    read = {x.name for each in history([site.tensor]) for x in each.inputs if x.varies and x.name}
    if unread := sorted(read - alignment.graph.consumers.keys()):
        advice = advice_for(alignment.graph)
        return Cause(
            f"an input was dropped {advice.how}",
            f"Here the module depends on {listing(unread)}, which the export never reads.",
            advice.unread_input,
        )
    return None


def _fixed_size(site: Site, alignment: Alignment) -> Cause | None:
    if site.name or not site.nodes or not alignment.has_free_sizes:
        return None
    fails = alignment.failure is not None and alignment.failure[0] in site.nodes
    made = alignment.values.get(site.nodes[-1].outputs[0])
    if not fails and getattr(made, "shape", None) == site.tensor.value.shape:
        return None
    node = with_fixed_size(alignment, site.nodes[0]) or (site.nodes[0] if fails else None)
    if node is None:
        return None
    fixed = (alignment.values[name] for name in node.inputs if name in alignment.constants)
    # Floats may be weights, which a report does not show.
    shown = [
        str(x.tolist()) if x.size <= 8 and x.dtype == np.int64 else describe(x)
        for x in fixed
        if x.size
    ]
    sentence = f"The export holds {' and '.join(shown) or 'its shape'} as a constant in {node}."
    advice = advice_for(alignment.graph)
    return Cause(f"a size was fixed {advice.how}", sentence, advice.size)


def _decision(site: Site, alignment: Alignment) -> Cause | None:
    if decision := _decision_before(site, alignment):
        sentence = (
            f"Just before, {decision.line} reads a tensor's data, which tracing cannot follow."
        )
        return Cause("a branch or number seems fixed by tracing", sentence, _AS_TENSORS)
    return None


def _decision_before(site: Site, alignment: Alignment) -> Decision | None:
    """The last decision that tracing lost, in or around the site, with nothing verified since."""
    if not advice_for(alignment.graph).traces:
        return None
    operations = alignment.recording.operations
    end = operations.index(site.operations[-1]) if site.operations else None
    for decision in reversed(alignment.recording.decisions):
        if end is None:
            is_near = decision.call is site.call
        else:
            since = (x for x in operations[decision.after : end] if not x.is_view)
            is_around = decision.call in site.call.with_parents() and decision.after <= end
            is_near = is_around and alignment.verified_operations.isdisjoint(since)
        if is_near:
            return decision
    return None


def _missing_or_extra(site: Site, alignment: Alignment) -> str:
    """A summary for a site where only one side does something."""
    if site.name is None:
        return ""
    if site.name in alignment.pairs:
        return "the export leaves out a step"
    return "" if site.operations else "the export does more than the module"
