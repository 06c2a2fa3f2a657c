"""What a quantization came to, and what it kept in higher precision."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from graphrun.quantizer.codes import FLOAT32
from graphrun.quantizer.judge import Errors
from graphrun.quantizer.tuning import Tuned


@dataclass(frozen=True, slots=True)
class Kept:
    """A weight's storage or, if `weight` is None, a node's arithmetic.

    `effect` is the outputs' error if it alone were lowered, where that was the reason.
    """

    node: str
    op: str
    weight: str | None
    precision: str
    reason: str
    effect: float | None = None


@dataclass(frozen=True, slots=True)
class HeldOut:
    """The error on inputs that the search had not seen. If it missed the bound, it went on."""

    inputs: int
    error: float
    met_the_bound: bool


@dataclass(frozen=True)
class Report:
    """`weights` counts them by format, and `nodes` those that could be lowered by precision."""

    to: str
    max_error: float
    errors: Errors
    inputs: int
    held_out: HeldOut | None
    weights: dict[str, int]
    nodes: dict[str, int]
    kept: list[Kept]
    warnings: list[str]


def percent(share: float) -> str:
    return f"{share * 100:.3g}%"


def weight_counts(tuned: Tuned) -> dict[str, int]:
    formats = sorted(tuned.formats.values(), key=lambda form: form.bits)
    return dict(Counter(form.name for form in formats))


def node_counts(tuned: Tuned) -> dict[str, int]:
    arithmetic, lowered = tuned.arithmetic, len(tuned.lowered)
    rest = len(arithmetic.costs) + len(arithmetic.barred) - lowered
    return {name: n for name, n in ((arithmetic.precision, lowered), ("float32", rest)) if n}


def kept_in(tuned: Tuned, target: str) -> list[Kept]:
    """Those that would ruin the outputs come first, and then the rest by their effect."""
    kept = [*_kept_weights(tuned, target), *_kept_nodes(tuned)]
    return sorted(kept, key=lambda each: (each.weight is None, -(each.effect or float("inf"))))


def _kept_weights(tuned: Tuned, target: str) -> Iterator[Kept]:
    for weight, form in tuned.formats.items():
        if form.name == target:
            continue
        smallest, node = weight.formats(target)[0], weight.uses[0].node
        effect = None if form == smallest else tuned.effects.get(weight)
        if form != smallest:
            reason = _because(smallest.name, effect)
        elif form == FLOAT32:
            reason = f"its values reach {weight.peak:.2g}, as a mask's do"
        else:
            reason = f"{weight.name!r} is not of a kind or a shape that {target} can hold"
        yield Kept(node.label, node.op, weight.name, form.name, reason, effect)


def _kept_nodes(tuned: Tuned) -> Iterator[Kept]:
    arithmetic = tuned.arithmetic
    for node, reason in arithmetic.barred.items():
        yield Kept(node.label, node.op, None, "float32", reason)
    for node in arithmetic.costs:
        if node not in tuned.lowered:
            effect = tuned.effects.get(node)
            reason = _because(arithmetic.precision, effect)
            yield Kept(node.label, node.op, None, "float32", reason, effect)


def _because(precision: str, effect: float | None) -> str:
    if effect is None:
        return "the weights have used up the bound"
    return f"in {precision}, it alone gives {percent(effect)} error"
