"""The matrices of Winograd's method."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Where the polynomials are evaluated, besides infinity. Points near 1 in size round least, and
# these are exact in binary.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


class Transforms(NamedTuple):
    """For one axis, outputs = `results` @ ((`weights` @ taps) * (`patch` @ inputs))."""

    patch: NDArray[np.float64]
    weights: NDArray[np.float64]
    results: NDArray[np.float64]


@cache
def transforms(side: int) -> Transforms:
    """Derive the matrices for `side` outputs, by Toom and Cook's method."""
    points = np.array(_POINTS[side], float)
    others = [np.delete(points, at) for at in range(len(points))]

    def powers(count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    patch = [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    divisors = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    weights = powers(3) / np.array([*divisors, 1])[:, None]
    return Transforms(np.array(patch), weights, powers(side).T)
