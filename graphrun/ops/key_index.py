"""Looking up all the elements of a tensor in a list of keys."""

from itertools import repeat

import numpy as np

from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING

ABSENT = -1


class KeyIndex:
    """Finds numbers or strings among `keys`. NaN finds NaN, and of equal keys the last counts.

    For numbers, `sorted` has the distinct keys, with any NaN last, and `positions` their positions.
    """

    def __init__(self, keys: Tensor) -> None:
        self.keys = keys
        if keys.dtype == STRING:
            self._by_text = {key: at for at, key in enumerate(keys.tolist())}
        else:
            self.sorted, from_end = np.unique(keys[::-1], return_index=True)
            self.positions = len(keys) - 1 - from_end

    def find(self, x: Tensor) -> Tensor:
        """Each element's position among the keys, or ABSENT."""
        if not len(self.keys):
            return np.full(x.shape, ABSENT, np.int64)
        if self.keys.dtype == STRING:
            positions = map(self._by_text.get, x.reshape(-1).tolist(), repeat(ABSENT))
            return np.fromiter(positions, np.int64, x.size).reshape(x.shape)
        at = np.minimum(self.sorted.searchsorted(x), len(self.sorted) - 1)
        nearest = self.sorted[at]
        found = (nearest == x) | (np.isnan(nearest) & np.isnan(x))
        return np.where(found, self.positions[at], ABSENT)
