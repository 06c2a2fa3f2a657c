"""Chooses the inputs on which a new library is checked, and says what they leave untried."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, listing, require
from graphrun.formats.inputs.dimensions import free_dims, is_batch
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.formats.inputs.random_feeds import random_feeds
from graphrun.ir import Value, describe
from graphrun.library.interface import LibraryInterface
from graphrun.limits import check_deadline
from graphrun.validation.case import Case

Shapes = Mapping[str, Sequence[int]]
# A free size: its name, and how often that has come up before in one input's shape.
FreeSize = tuple[str, int]
Sizes = dict[FreeSize, int]

# Tried in turn, since an integer input may be an index into a table that is not known.
_LARGEST_INTEGERS = (1, 0)
# The tokens of a decoder's runs. The third is the first to append in place.
_TOKEN_COUNTS = (37, 1, 1)
# Of the free sizes that stay at one value, so many are also varied alone.
_MOST_VARIED = 4
# An odd size is the best test, but many models take only multiples of some power of two.
_CHANGES: list[Callable[[int, int], int]] = [
    lambda size, least: max(size // 2 + 3, least) | 1,
    lambda size, least: size - size // 4,
    lambda size, least: 2 * size,
]
_ADVICE = "Add a sample with -i"


class SampleFinder:
    """Collects `cases`, which the numpy engine has run. `caches` are as in `LibraryBuilder`.

    The first cases, as many as are `required`, have sizes for which the library must have code.
    """

    def __init__(self, interface: LibraryInterface, caches: Mapping[str, int]) -> None:
        self._interface, self._graph, self._caches = interface, interface.graph, caches
        self.cases: list[Case] = []
        self.required = 0
        self._template = Case(self._graph, {})
        self._failure: GraphrunError | None = None
        self._has_decoded = False
        self._axes: dict[FreeSize, list[tuple[str, int]]] = defaultdict(list)
        for name, kind in self._graph.input_types.items():
            seen = Counter[str]()
            for axis, dim in free_dims(name, kind).items():
                self._axes[dim, seen[dim]].append((name, axis))
                seen[dim] += 1

    def find(self, examples: Sequence[Shapes], given: Sequence[Mapping[str, Value]]) -> None:
        """Add generated samples in the shapes of `examples`, those `given`, and more sizes."""
        for shapes in examples:
            self._try(self._generated(self._sizes_in(shapes)))
        for sample in given:
            feeds = random_feeds(self._graph, {**self._interface.state, **sample})
            for name, value in feeds.items():
                require(
                    self._interface.takes(name, value.shape),
                    f"the sample's {name!r} is {describe(value)}, which the chosen sizes rule out.",
                )
            self.cases.append(self._case(feeds))
        self.required = len(self.cases)
        if self._caches:
            self._decode(self._sizes_in(examples[0]))
        require(
            self.cases,
            f"{self._failure}\nThat was on generated inputs, so the library could not be checked, "
            "and nothing was written. Give a sample of the inputs with -i.",
        )
        values = self._values(self.cases)
        never_odd = [x for x in values if not any(n > 1 and n % 2 for n in values[x])]
        self._vary([*never_odd, *self._unvaried(self.cases)])
        for size in self._unvaried(self.cases)[:_MOST_VARIED]:
            self._vary([size])

    def sizes(self, cases: Sequence[Case]) -> dict[str, list[int]]:
        """Return the values that each free size has in some cases."""
        values: dict[str, set[int]] = defaultdict(set)
        for (dim, _), each in self._values(cases).items():
            values[dim] |= each
        return {dim: sorted(each) for dim, each in values.items()}

    def gaps(self, cases: Sequence[Case]) -> Iterator[str]:
        """Yield a sentence on each kind of input that some cases leave out."""
        if unvaried := self._unvaried(cases):
            names = listing(dict.fromkeys(dim for dim, _ in unvaried))
            yield f"It was checked at only one size of {names}. {_ADVICE}, or fix it with --dim."
        inputs = {
            name: [case.feeds[name] for case in cases] for name in self._graph.required_inputs
        }
        if zeros := [name for name, values in inputs.items() if _are_zeros(values)]:
            yield f"It was checked with only zeros in {listing(zeros)}. {_ADVICE}."
        if self._caches and not self._has_decoded:
            yield f"Appending to {listing(self._caches, 2)} in place was not checked."

    def _sizes_in(self, shapes: Shapes) -> Sizes:
        return {size: shapes[name][axis] for size, ((name, axis), *_) in self._axes.items()}

    def _values(self, cases: Sequence[Case]) -> dict[FreeSize, set[int]]:
        sizes = [self._sizes_in(_shapes_of(case)) for case in cases]
        return {size: {each[size] for each in sizes} for size in self._axes}

    def _unvaried(self, cases: Sequence[Case]) -> list[FreeSize]:
        """Return the free sizes that have had one value besides 0, though they could have more."""
        return [
            size
            for size, values in self._values(cases).items()
            if len(values - {0}) < 2 and self._within(size, 1) < self._within(size, 1 << 31)
        ]

    def _within(self, size: FreeSize, value: int) -> int:
        name, axis = self._axes[size][0]
        low, high = self._interface.bounds(name)[axis]
        return min(max(value, low), high)

    def _vary(self, varied: Sequence[FreeSize]) -> None:
        """Add a case in which some sizes differ from those of the first, if the model takes one."""
        first = self._sizes_in(_shapes_of(self.cases[0]))
        for change in _CHANGES:
            sizes = first | {
                x: self._within(x, change(first[x], self._within(x, 0))) for x in varied
            }
            if sizes != first and self._try(self._generated(sizes)):
                return

    def _decode(self, sizes: Sizes) -> None:
        """Add the runs of a decoder, from an empty cache. Their sizes go by their names."""
        in_caches = {x for x, axes in self._axes.items() if any(n in self._caches for n, _ in axes)}
        pasts = {x for x in in_caches if any(self._caches.get(n) == at for n, at in self._axes[x])}
        others = [x for x in self._axes if x not in in_caches and not self._is_batch(x)]
        sizes |= {size: self._within(size, 0) for size in pasts}
        for count in _TOKEN_COUNTS:
            past = max(sizes[size] for size in pasts)
            sizes |= {x: self._within(x, count) for x in others if not self._is_total(x)}
            count = max((sizes[x] for x in others if not self._is_total(x)), default=count)
            sizes |= {x: self._within(x, past + count) for x in others if self._is_total(x)}
            feeds = self._generated(sizes)
            # A flag picks the branch that uses the cache. Padding would make the op copy that.
            flags = (name for name, x in feeds.items() if x.dtype == bool and x.size == 1)
            feeds |= {name: np.full_like(feeds[name], past > 0) for name in flags}
            feeds |= {name: np.ones_like(x) for name, x in feeds.items() if _is_mask(name)}
            if not self._try(feeds):
                return
            grown = {size: self._within(size, self._grown(size, sizes[size])) for size in pasts}
            if grown.items() <= sizes.items():
                return
            sizes |= grown
        self._has_decoded = True

    def _grown(self, size: FreeSize, rows: int) -> int:
        """Return the rows of the output that continues a cache, in the last case."""
        case = self.cases[-1]
        name, axis = next((n, at) for n, at in self._axes[size] if self._caches.get(n) == at)
        past, front = case.feeds[name], (*[slice(None)] * axis, slice(rows))
        alike = (x for x in case.outputs if x.ndim == past.ndim and np.array_equal(x[front], past))
        return min((x.shape[axis] for x in alike if x.shape[axis] > rows), default=rows)

    def _is_batch(self, size: FreeSize) -> bool:
        return any(is_batch(self._graph.types[name], axis) for name, axis in self._axes[size])

    def _is_total(self, size: FreeSize) -> bool:
        """Whether a size counts a decoder's earlier tokens as well as its new ones."""
        is_of_masks = all(_is_mask(name) for name, _ in self._axes[size])
        return is_of_masks or any(word in size[0].lower() for word in ("+", "total", "past"))

    def _try(self, feeds: Mapping[str, Value]) -> bool:
        """Add a case, unless the model refuses it even with small integers."""
        integers = [name for name, value in feeds.items() if value.dtype.kind in "iu"]
        limits = [dict.fromkeys(integers, most) for most in _LARGEST_INTEGERS if integers]
        for largest in ({}, *limits):
            if case := self._accepted(feeds, largest):
                break
        else:
            return False
        for name in list(largest):  # One input's small table should not hold back the others.
            wider = {other: most for other, most in largest.items() if other != name}
            if wider and (better := self._accepted(feeds, wider)):
                case, largest = better, wider
        self.cases.append(case)
        return True

    def _accepted(self, feeds: Mapping[str, Value], largest: Mapping[str, int]) -> Case | None:
        clipped = {name: np.asarray(np.minimum(feeds[name], x)) for name, x in largest.items()}
        try:
            return self._case(checked_feeds(self._graph, {**feeds, **clipped}))
        except GraphrunError as error:
            check_deadline()
            self._failure = self._failure or error
            return None

    def _case(self, feeds: Mapping[str, Value]) -> Case:
        case = Case(self._graph, feeds, template=self._template)
        case.set_outputs(case.run())
        return case

    def _generated(self, sizes: Sizes) -> dict[str, Value]:
        """Make up inputs of these sizes. State has its first value, if that has the shape."""
        types: dict[str, Any] = dict(self._graph.types)
        shapes = {name: list(types[name].shape) for name in self._graph.inputs}
        named, dims = {name: list(shape) for name, shape in shapes.items()}, dict[str, int]()
        # Each free size gets a name of its own, since those of one input may differ under one name.
        for size, axes in self._axes.items():
            for name, axis in axes:
                named[name][axis] = dim = f"{types[name].shape[axis] or ''}:{len(dims)}"
                shapes[name][axis] = dims[dim] = sizes[size]
        types |= {name: replace(types[name], shape=tuple(shape)) for name, shape in named.items()}
        state = {n: x for n, x in self._interface.state.items() if list(x.shape) == shapes[n]}
        graph = replace(self._graph, types=types)
        feeds = random_feeds(graph, state, seed=len(self.cases), dims=dims)
        # An index is made all zeros if its table's size is not known. `_try` will find a bound.
        rng = np.random.default_rng(0)
        zeros = {name: x for name, x in feeds.items() if name not in state and _are_zeros([x])}
        return feeds | {
            name: rng.integers(8, size=x.shape).astype(x.dtype) for name, x in zeros.items()
        }


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _shapes_of(case: Case) -> Shapes:
    return {name: value.shape for name, value in case.feeds.items()}


def _are_zeros(values: Sequence[Value]) -> bool:
    """Whether the values of an input of several integers are all zeros."""
    has_integers = any(x.dtype.kind in "iu" and x.size > 1 for x in values)
    return has_integers and not any(x.any() for x in values)
