"""The sizes that a model's inputs can have, and which of them are the usual ones."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from graphrun.compiler.ahead.samples import Sample, SampleTable
from graphrun.compiler.ahead.terms import Interval, Term
from graphrun.compiler.program.blocks import InMemory, InPython, Placement
from graphrun.errors import listing, require, suggestion
from graphrun.formats.inputs.size_guards import size_guards
from graphrun.ir import Graph, Tensor, TensorType
from graphrun.ir.dtypes import is_plain
from graphrun.ir.sizes import INT32_MAX

_USUAL_BATCH, _USUAL_LENGTH = 1, 128


class NewCaches(Exception):
    """More inputs are growing caches than was assumed. `axes` has the axis of each."""

    def __init__(self, axes: dict[str, int]) -> None:
        self.axes = axes


class FreeSizes:
    """The free sizes of a graph's inputs. Axes of one name in different inputs are one size.

    `aliases` has each axis's symbol or fixed size, and `ranges` the bounds of each symbol.
    `refusals` says which inputs cannot be compiled. `guards` are what the export requires.
    `caches` has the inputs that may come as growing caches, with their axes. With None, none may.
    """

    def __init__(
        self, graph: Graph, dims: Mapping[str, Interval], caches: Mapping[str, int] | None = None
    ) -> None:
        self._caches = caches
        self.placements: dict[str, Placement] = {}
        self.aliases: dict[str, Term] = {}
        self.ranges: dict[Term, Interval] = {}
        self.refusals: list[str] = []
        self.guards = size_guards(graph)
        self._shapes: dict[str, tuple[str, ...]] = {}
        # By symbol: its name in the model, and the rank and the axis of its first input.
        self._axes: dict[str, tuple[str, int, int]] = {}
        self._symbols: dict[tuple[str, int], str] = {}
        for name, kind in graph.input_types.items():
            self._add_input(name, kind)
        names = [name for name, _, _ in self._axes.values()]
        for name in dims:
            free = f"its free sizes are {listing(names)}" if names else "all its sizes are fixed"
            hint = suggestion(name, names)
            require(name in names, f"the model has no free size {name!r}; {free}.{hint}")
        for symbol, (name, _, _) in self._axes.items():
            self.ranges[symbol] = dims.get(name, (0, INT32_MAX))

    def _add_input(self, name: str, kind: object) -> None:
        self.placements[name] = InPython()
        if not isinstance(kind, TensorType) or not (kind.dtype is None or is_plain(kind.dtype)):
            cause = f"is {kind}" if kind else "has no declared type"
            self.refusals.append(f"input {name!r} {cause}, but a library takes only numbers")
        elif kind.dtype is None or kind.shape is None:
            self.refusals.append(f"input {name!r} has no declared rank or dtype: give it --shape")
        else:
            self._shapes[name] = axes = tuple(f"{name}:{at}" for at in range(len(kind.shape)))
            grows, seen = (self._caches or {}).get(name), Counter[str]()
            self.placements[name] = InMemory.of_input(name, kind.dtype, len(axes), grows)
            for at, (axis, dim) in enumerate(zip(axes, kind.shape, strict=True)):
                if isinstance(dim, int):
                    self.aliases[axis] = dim
                    continue
                # Exporters give one name to all the free axes of an input, whatever their sizes.
                seen[label := dim or axis] += 1
                self.aliases[axis] = symbol = self._symbols.setdefault((label, seen[label]), axis)
                self._axes.setdefault(symbol, (label, len(axes), at))

    def check_caches(self, continued: Mapping[str, int]) -> None:
        """Raise `NewCaches` if an output continues a plain input along an axis that is free."""
        if self._caches is not None:
            free = {x: at for x, at in continued.items() if self.aliases[f"{x}:{at}"] in self._axes}
            if free.keys() - self._caches.keys():
                raise NewCaches({**free, **self._caches})

    def usual(self) -> Sample:
        """Return the sizes to start from."""
        return {
            symbol: int(np.clip(self._usual(symbol), *self.ranges[symbol])) for symbol in self._axes
        }

    def _usual(self, symbol: str) -> int:
        return _USUAL_BATCH if self._axes[symbol][2] == 0 else _USUAL_LENGTH

    def rarity(self, samples: SampleTable) -> Tensor:
        """Score each sample, from 0 for the usual sizes. Empty and tiny ones score highest."""
        total = np.zeros(samples.count)
        for symbol, values in samples.columns.items():
            if symbol not in self._axes:  # It comes from data, or counts a loop's iterations.
                scores = 0.001 * abs(np.log2(np.maximum(values, 1) / _USUAL_LENGTH))
                scores = np.where(values > INT32_MAX, 4, scores)
                total += np.where(values > 0, scores, np.where(values < 0, 4, 0.01))
                continue
            doublings = np.log2(np.maximum(values, 1) / self._usual(symbol))
            if self._usual(symbol) == _USUAL_BATCH:
                scores = np.where(values > 1, 0.3 + 0.1 * abs(doublings - 1.5), 0)
            else:
                # One token is usual, and one pixel is not.
                one = 1.5 if self._axes[symbol][1] < 4 else 3
                scores = np.where(values > 1, np.maximum(-0.3 * doublings, 0.15 * doublings), one)
            total += np.where(values > 0, scores, 4)
        return total

    def rarity_of(self, sample: Sample) -> float:
        return float(self.rarity(SampleTable.repeating(sample))[0])

    def kind_of(self, sample: Sample) -> list[int]:
        """Return which free sizes are 0, which are 1, and which are larger."""
        return [min(sample[symbol], 2) for symbol in self._axes]

    def shapes(self, sample: Sample) -> dict[str, tuple[int, ...]]:
        """Return the inputs' shapes in a sample."""
        sizes = {
            axis: x if isinstance(x, int) else sample[str(x)] for axis, x in self.aliases.items()
        }
        return {name: tuple(sizes[axis] for axis in axes) for name, axes in self._shapes.items()}

    def described(self, sample: Sample) -> str:
        """Return the free sizes in a sample, as in "batch=1, length=0"."""
        return ", ".join(f"{name}={sample[symbol]}" for symbol, (name, _, _) in self._axes.items())
