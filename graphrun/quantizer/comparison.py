"""How far a quantized model's outputs are from the source's, and how much of each bound that uses.

The use of a bound is its *load*: 1 is all of it. A load grows in proportion to the rounding errors.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphrun.ir import Tensor, Value
from graphrun.quantizer.outputs import ComparedOutput, are_probabilities, as_array
from graphrun.validation.compare.distance import SENTINEL, form, gaps

# The expected share of changes is raised by so many standard errors, to be enough 9 times in 10.
_STANDARD_ERRORS = 1.7


@dataclass(frozen=True)
class OutputDifference:
    """One output's difference on one batch. The last axis of the first four is the batch's samples.

    `errors` and `sizes` are sums of squares: a row for the whole output, then one for each group
    of small channels. `headroom` holds, for each row of scores, how many times larger its error
    would have to be, in either direction, to change the prediction.
    """

    errors: Tensor
    sizes: Tensor
    predictions: Tensor
    changed: Tensor
    headroom: Tensor


def difference(
    output: ComparedOutput, expected: Value, actual: Value | None, samples: int
) -> OutputDifference:
    """`actual` is None if the run failed. That, or another shape, changes every prediction."""
    is_comparable = form(expected, dtypes=False) == form(actual, dtypes=False)
    wanted = as_array(expected)
    got = as_array(actual) if is_comparable else wanted
    if samples == 1 and output.has_predictions and _repeats_one_row(output, wanted):
        wanted, got = wanted[:1], got[:1]
    flips, headroom = np.zeros(0, bool), np.zeros(0)
    with np.errstate(all="ignore"):
        if output.is_labels:
            flips = np.asarray(gaps(wanted, got) > 0)
            errors, sizes = _sums(flips, samples)[None], _sums(np.ones(flips.shape), samples)[None]
        else:
            errors, sizes = _squares(output, wanted, got, samples)
            if output.class_axis is not None and wanted.size:
                flips, headroom = _compare_scores(wanted, got, output.class_axis)
    predictions, changed = _sums(np.ones(flips.shape), samples), _sums(flips, samples)
    if not is_comparable:
        errors = np.full_like(errors, np.inf)
        predictions = changed = np.maximum(predictions, output.has_predictions)
    return OutputDifference(errors, sizes, predictions, changed, headroom)


def _repeats_one_row(output: ComparedOutput, values: Tensor) -> bool:
    """Whether it is one sample, repeated to fill a batch of a fixed size."""
    has_rows = values.ndim > 1 and output.class_axis and not output.small_channels
    return bool(has_rows and (values == values[:1]).all())


def _sums(values: Tensor, samples: int) -> Tensor:
    """The sum for each sample. Internal scores may have no row for each, and are shared evenly."""
    if values.size % samples:
        return np.full(samples, values.sum(dtype=np.float64) / samples)
    return np.asarray(values.reshape(samples, values.size // samples).sum(1, dtype=np.float64))


def _squares(
    output: ComparedOutput, wanted: Tensor, got: Tensor, samples: int
) -> tuple[Tensor, Tensor]:
    """Masks, NaNs and infinities add nothing to the size."""
    errors = np.square(gaps(wanted, got), dtype=np.float64)
    sizes = np.square(wanted.astype(np.float64))
    sizes = np.where(sizes < SENTINEL**2, sizes, 0)
    rows = [(_sums(errors, samples), _sums(sizes, samples))]
    for group in output.small_channels:
        if group.axis == 0 and samples > 1:
            continue
        own_errors, own_sizes = (x.take(group.indices, group.axis) for x in (errors, sizes))
        # Where a sample's scores are all near zero, the usual size of those scores counts.
        usual = group.mean_square * own_sizes.size / samples
        rows.append((_sums(own_errors, samples), np.maximum(_sums(own_sizes, samples), usual)))
    return np.array([row[0] for row in rows]), np.array([row[1] for row in rows])


def _compare_scores(wanted: Tensor, got: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """For each row, whether another score has become the best, and the row's headroom."""
    wanted, got = (np.moveaxis(x, axis, -1).astype(np.float32) for x in (wanted, got))
    if wanted.shape[-1] == 1:  # The probability of one of two classes.
        wanted, got = (np.concatenate([1 - x, x], axis=-1) for x in (wanted, got))
    best = wanted.argmax(-1)[..., None]
    is_broken = (np.isnan(got) & ~np.isnan(wanted)).any(-1)
    flips = (got.argmax(-1) != best[..., 0]) | is_broken
    if are_probabilities(wanted, -1):  # Near 0 and 1, probabilities hide the error of the logits.
        wanted, got = (np.log(np.maximum(x, 1e-6)) for x in (wanted, got))
    before, after = (np.take_along_axis(x, best, -1) - x for x in (wanted, got))
    ratios = before / np.abs(after - before)
    return flips, np.where(np.isnan(ratios), np.inf, ratios).min(-1).ravel()


def expected_change(headroom: Tensor, changed: float) -> float:
    """An upper estimate of the share of predictions that will change on new samples.

    Among 100 samples, a share of 1% shows as one change or none, so counting cannot guide a search.
    But margins near zero are spread evenly, so an error that is ten times as large changes ten
    times as many predictions. This finds the factor at which enough rows would change to count
    them, and scales the count back. Half of those rows err in the safe direction.
    """
    if not (count := len(headroom)):
        return 0.0
    near = max(math.ceil(math.sqrt(count)), int(np.count_nonzero(headroom <= 1)))
    factor = max(float(np.partition(headroom, near - 1)[near - 1]), 1)
    expected = max(near / 2 / factor, changed if changed >= math.sqrt(count) else 0)
    return expected / count * (1 + _STANDARD_ERRORS / math.sqrt(near))


@dataclass(frozen=True)
class OutputComparison:
    """Each output's differences on a list of batches, in one runtime."""

    differences: Mapping[ComparedOutput, Sequence[OutputDifference]]

    @classmethod
    def of(
        cls,
        outputs: Sequence[ComparedOutput],
        expected: Sequence[Mapping[str, Value]],
        actual: Sequence[Mapping[str, Value]],
        sizes: Sequence[int],
    ) -> OutputComparison:
        """Compare the outputs of each batch, which has so many samples. A failed run has none."""
        runs = list(zip(expected, actual, sizes, strict=True))
        return cls(
            {
                x: [difference(x, old[x.name], new.get(x.name), size) for old, new, size in runs]
                for x in outputs
            }
        )

    def error(self, output: ComparedOutput, is_pooled: bool) -> float:
        """The relative error over all batches together, or else in the worst batch."""
        each = self.differences[output]
        errors, sizes = (
            np.array([getattr(x, f).sum(1) for x in each]) for f in ("errors", "sizes")
        )
        if is_pooled:
            errors, sizes = errors.sum(0), sizes.sum(0)
        return float(_relative(errors, sizes).max())

    def worst_error(self) -> float:
        """The largest error of any output, in the way that its bound counts it."""
        return max(
            self.changed_share(x) if x.is_labels else self.error(x, x.is_pooled)
            for x in self.differences
            if not x.is_internal
        )

    def sample_errors(self, output: ComparedOutput) -> Tensor:
        return np.concatenate(
            [_relative(x.errors, x.sizes).max(0) for x in self.differences[output]]
        )

    def sample_counts(self, output: ComparedOutput) -> tuple[Tensor, Tensor]:
        """For each sample, the number of predictions and the number that changed."""
        each = self.differences[output]
        return np.hstack([x.predictions for x in each]), np.hstack([x.changed for x in each])

    def changed_share(self, output: ComparedOutput) -> float:
        predictions, changed = self.sample_counts(output)
        return float(changed.sum() / max(predictions.sum(), 1))

    def loads(self, part_of: int | None = None) -> dict[ComparedOutput, float]:
        """The load of each output's bounds.

        In a search, these samples are `part_of` a larger number, and must also foretell new ones.
        """
        return {
            x: max(self._error_load(x), self._change_load(x, part_of)) for x in self.differences
        }

    def worst_samples(self) -> list[int]:
        """The samples' positions, from the one that was hurt most. Changed predictions go first."""
        outputs = list(self.differences)
        errors = np.max([self.sample_errors(x) / (x.max_error or 1) for x in outputs], axis=0)
        counts = [self.sample_counts(x) for x in outputs if x.max_changed is not None]
        changed = sum(
            (flips / np.maximum(total, 1) for total, flips in counts), 0 * errors.clip(0, 1)
        )
        return [int(at) for at in np.lexsort((-errors, -changed))]

    def _error_load(self, output: ComparedOutput) -> float:
        if output.max_error is None:
            return 0.0
        return load_of(self.error(output, output.is_pooled), output.max_error)

    def _change_load(self, output: ComparedOutput, part_of: int | None) -> float:
        if output.max_changed is None:
            return 0.0
        predictions, changed = self.sample_counts(output)
        total = predictions.sum() * (part_of or len(predictions)) / len(predictions)
        allowed, flips = math.floor(output.max_changed * total + 1e-6), float(changed.sum())
        load = flips / (allowed + 0.5) if flips > allowed + 1e-6 else 0.0
        if part_of is None:
            return load
        headroom = np.concatenate([x.headroom for x in self.differences[output]])
        expected = expected_change(headroom, flips)
        if output.is_labels and flips >= math.sqrt(predictions.sum()):
            expected = self.changed_share(output)
        # No estimate can promise that nothing changes, so 100% speaks of the given samples only.
        return max(load, expected / (output.max_changed or 0.5 / max(total, 1)))


def load_of(amount: float, bound: float) -> float:
    return amount / bound if bound else math.inf if amount > 0 else 0.0


def _relative(errors: Tensor, sizes: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        return np.where(errors > 0, np.sqrt(errors / sizes), 0.0)
