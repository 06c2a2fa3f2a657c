"""What a weight is multiplied by, which tells the rounding errors that matter from the rest."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphrun.ir import Tensor

# A few inputs leave some channels quiet by chance, so each counts for this much of the average.
_LEAST_VARIANCE = 0.25
# Directions that are drawn from too few rows tell more about these inputs than about the model.
_ROWS_FOR_A_DIRECTION, _MOST_DIRECTIONS = 16, 8


@dataclass(frozen=True, slots=True)
class Activations:
    """Their second moments, in any one unit: `diag(variances) + directions @ directions.T`.

    The first direction is their mean.
    """

    variances: Tensor
    directions: Tensor

    @classmethod
    def unknown(cls, channels: int) -> Activations:
        return cls(np.ones(channels, np.float32), np.zeros((channels, 0), np.float32))

    @property
    def squares(self) -> Tensor:
        return self.variances + np.square(self.directions).sum(axis=1)

    def weighed(self, rows: Tensor) -> float:
        """The summed mean squares of the products with these rows."""
        own = np.square(rows, dtype=np.float64) @ self.variances
        return float(own.sum() + np.square(rows @ self.directions, dtype=np.float64).sum())

    def repeated(self, taps: int) -> Activations:
        """For a kernel, whose taps all see about the same."""
        return Activations(self.variances.repeat(taps), self.directions.repeat(taps, axis=0))


def estimated(sums: Tensor, rows: Tensor) -> Activations:
    """From what `Calibration` has gathered."""
    count, typical = sums[0, 0], sums[2].mean()
    if not 0 < typical < np.inf:
        return Activations.unknown(sums.shape[1])
    squares, unit = sums[2] / typical, np.sqrt(typical / count)
    wanted = int(min(count // _ROWS_FOR_A_DIRECTION, _MOST_DIRECTIONS))
    directions = (sums[1] / count / unit)[:, None][:, :wanted]
    if wanted > 1 and len(rows):
        centred = (rows / unit - directions.T) / np.sqrt(len(rows))
        strongest = np.linalg.eigh(centred @ centred.T)[1][:, 1 - wanted :]
        directions = np.hstack([directions, centred.T @ strongest])
    variances = np.maximum(squares - np.square(directions).sum(axis=1), 0) + _LEAST_VARIANCE
    return Activations(variances.astype(np.float32), directions.astype(np.float32))
