"""What a quantization came to: the figures that were measured, and what kept more precision."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from graphrun.ir import Node
from graphrun.quantizer.bounds import Bounds, percent
from graphrun.quantizer.formats import FLOAT32
from graphrun.quantizer.outputs import ComparedOutput
from graphrun.quantizer.ranking import Errors
from graphrun.quantizer.samples import Samples
from graphrun.quantizer.trials import Trial, Trials
from graphrun.quantizer.tuning import Tuned
from graphrun.quantizer.weights import Weight

CONFIDENCE = 0.95

Probed: TypeAlias = Mapping[Weight | Node, Errors]


@dataclass(frozen=True, slots=True)
class Kept:
    """A weight's storage or, if `weight` is None, a node's arithmetic that kept more precision.

    `effect` is the outputs' error if it alone were lowered, where that was the reason.
    """

    node: str
    op: str
    weight: str | None
    precision: str
    reason: str
    effect: float | None = None


@dataclass(frozen=True, slots=True)
class Figures:
    """What was measured on some samples. Each sample counts with its worst output and runtime.

    The errors are None without a float output, and `agreement` is None without predictions.
    `changed` names the samples in which a prediction changed.
    """

    samples: int
    median_error: float | None
    worst_error: float | None
    worst_sample: str | None
    agreement: float | None
    changed: list[str]


@dataclass(frozen=True, slots=True)
class HeldOut(Figures):
    """The figures on samples that the search had not seen.

    `least_agreement` is the lowest agreement on new samples that these leave plausible. Unless
    the check `met_the_bounds`, the search went on, and these are the figures of an earlier model.
    """

    least_agreement: float | None
    met_the_bounds: bool


@dataclass(frozen=True, slots=True)
class OutputBounds:
    """The bounds that one output was held to. `error_over` is "each file" or "all samples"."""

    max_error: float | None
    error_over: str
    min_agreement: float | None


@dataclass(frozen=True, slots=True)
class Seconds:
    """The time of one run of the source, and of the quantized model."""

    before: float
    after: float


@dataclass(frozen=True)
class QuantizationReport:
    """`errors` and `seconds` are by runtime. `weights` and `nodes` count those by precision."""

    to: str
    bounds: dict[str, OutputBounds]
    errors: dict[str, float]
    all_samples: Figures
    held_out: HeldOut | None
    seconds: dict[str, Seconds]
    weights: dict[str, int]
    nodes: dict[str, int]
    kept: list[Kept]
    warnings: list[str] = field(default_factory=list)


def report_of(
    bounds: Bounds,
    trials: Trials,
    tuned: Tuned,
    probed: Probed,
    check: Trial,
    held_out: HeldOut | None,
    seconds: dict[str, Seconds],
) -> QuantizationReport:
    """The report on `tuned`, which has passed `check`."""
    kept = [*_kept_weights(tuned, probed, bounds.target), *_kept_nodes(tuned, probed)]
    kept.sort(
        key=lambda each: (each.weight is None, -(np.inf if each.effect is None else each.effect))
    )
    return QuantizationReport(
        bounds.target,
        {output.name: _bounds_of(output) for output in check.loads},
        {name: comparison.worst_error() for name, comparison in check.comparisons.items()},
        _figures(check, trials.samples, range(len(trials.samples))),
        held_out,
        seconds,
        _weight_counts(tuned),
        _node_counts(tuned),
        kept,
    )


def held_out_figures(check: Trial, samples: Samples, numbers: Sequence[int]) -> HeldOut:
    """The figures on those of the checked samples that the search had not seen."""
    x = _figures(check, samples, numbers)
    least = None if x.agreement is None else least_agreement(x.agreement, x.samples)
    measured = x.samples, x.median_error, x.worst_error, x.worst_sample, x.agreement, x.changed
    return HeldOut(*measured, least, check.load <= 1)


def least_agreement(agreement: float, samples: int) -> float:
    """The Clopper-Pearson lower limit. It counts samples, as one sample's predictions are alike."""
    from scipy.special import betaincinv

    same = agreement * samples
    return float(betaincinv(same, samples - same + 1, 1 - CONFIDENCE)) if same else 0.0


def _figures(check: Trial, samples: Samples, numbers: Sequence[int]) -> Figures:
    pairs = [(each, output) for each in check.comparisons.values() for output in check.loads]
    median = worst = worst_sample = agreement = None
    if errors := [each.sample_errors(x)[numbers] for each, x in pairs if not x.is_labels]:
        by_sample = np.max(errors, axis=0)
        median, worst = float(np.median(by_sample)), float(by_sample.max())
        worst_sample = samples.name(numbers[int(by_sample.argmax())])
    counts = [np.array(each.sample_counts(x))[:, numbers] for each, x in pairs if x.has_predictions]
    if counts:
        agreement = 1 - max(float(flips.sum() / max(total.sum(), 1)) for total, flips in counts)
    changed = sorted({numbers[int(at)] for _, flips in counts for at in np.flatnonzero(flips)})
    names = [samples.name(number) for number in changed]
    return Figures(len(numbers), median, worst, worst_sample, agreement, names)


def _bounds_of(output: ComparedOutput) -> OutputBounds:
    agreement = None if output.max_changed is None else round(1 - output.max_changed, 12)
    return OutputBounds(
        output.max_error, "all samples" if output.is_pooled else "each file", agreement
    )


def _weight_counts(tuned: Tuned) -> dict[str, int]:
    formats = sorted(tuned.formats.values(), key=lambda form: form.bits)
    return dict(Counter(form.name for form in formats))


def _node_counts(tuned: Tuned) -> dict[str, int]:
    arithmetic, lowered = tuned.arithmetic, len(tuned.lowered)
    rest = len(arithmetic.costs) + len(arithmetic.excluded) - lowered
    return {name: n for name, n in ((arithmetic.precision, lowered), ("float32", rest)) if n}


def _kept_weights(tuned: Tuned, probed: Probed, target: str) -> Iterator[Kept]:
    for weight, form in tuned.formats.items():
        if form.name == target:
            continue
        smallest, node = weight.formats(target)[0], weight.uses[0].node
        effect = None if form == smallest else _effect(probed.get(weight))
        if form != smallest:
            reason = _because(smallest.name, effect)
        elif weight.is_idle and target != "float16":
            reason = "the samples used for calibration never reach it"
        elif form == FLOAT32:
            reason = f"its values reach {weight.peak:.2g}, which is outside float16's range"
        else:
            reason = f"{weight.name!r} is not of a kind or a shape that {target} can hold"
        yield Kept(node.label, node.op, weight.name, form.name, reason, effect)


def _kept_nodes(tuned: Tuned, probed: Probed) -> Iterator[Kept]:
    arithmetic = tuned.arithmetic
    for node, reason in arithmetic.excluded.items():
        yield Kept(node.label, node.op, None, "float32", reason)
    for node in arithmetic.costs:
        if node not in tuned.lowered:
            effect = None if tuned.why_not else _effect(probed.get(node))
            reason = tuned.why_not or _because(arithmetic.precision, effect)
            yield Kept(node.label, node.op, None, "float32", reason, effect)


def _effect(errors: Errors | None) -> float | None:
    floats = [error for output, error in (errors or {}).items() if not output.is_labels]
    return max(floats, default=None)


def _because(precision: str, effect: float | None) -> str:
    if not effect:
        return f"the bounds leave no room for {precision}"
    return f"in {precision}, it alone gives {percent(effect)} error"
