"""The inputs to validate on: those given, and generated ones of several sizes for the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from graphrun.arguments import as_integer, bad_argument
from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, located, require, tolerating_failure
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.formats.inputs.random_feeds import random_feeds
from graphrun.ir import Graph, TensorType, Value
from graphrun.passes.interface import specialized
from graphrun.validation.case import Case
from graphrun.validation.diagnose.lowerings import mistyped_op
from graphrun.validation.given import Inputs, Sample, listed

_SAMPLES_FOR_FREE_SIZES = 3
# Odd sizes reach the code that finishes a vector loop, and 1 is a special case everywhere.
_SMALL = (3, 1, 2, 5, 1, 4)
_LARGE = (17, 1, 45, 7, 64, 2)


@dataclass(frozen=True)
class Sampler:
    """Makes the cases to run: the given inputs, with generated ones for the rest."""

    graph: Graph
    inputs: Inputs
    count: int | None
    seed: int
    dims: Mapping[str, int]
    # For each set of given inputs, the case whose graph and prepared ops its samples share.
    _templates: dict[frozenset[str], Case] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        as_integer("seed", self.seed)
        if self.count is not None:
            as_integer("the number of samples", self.count, 1)
        if not isinstance(self.dims, Mapping):
            raise bad_argument("dims", self.dims, "a dict of sizes by name")
        for name, size in self.dims.items():
            as_integer(f"the size of {name!r}", size)

    @cached_property
    def samples(self) -> list[Sample]:
        """What was given. There is at least one, which may be empty."""
        return listed(self.inputs, self.graph)

    @cached_property
    def given(self) -> dict[str, Value]:
        """The first sample's inputs."""
        return self.samples[0].read(self.graph)

    @property
    def generated(self) -> list[str]:
        """The names of the inputs that are not given."""
        return [name for name in self.graph.required_inputs if name not in self.given]

    def total(self) -> int:
        """The number of samples."""
        if (given := len(self.samples)) > 1:
            require(not self.count, f"{given} samples are given, so leave out their number.")
        if given > 1 or not self.generated:
            return given
        varies = any(dim not in self.dims for name in self.generated for dim in self._free(name))
        return self.count or (_SAMPLES_FOR_FREE_SIZES if varies else 1)

    def cases(self) -> Iterator[Case]:
        """Give a case for each sample. Only one is in memory at a time."""
        require(
            self.generated or not self.dims,
            "dimensions size generated inputs, but all inputs are given.",
        )
        first = self._completed(self.given, 0)
        yield first
        for at in range(1, self.total()):
            if len(self.samples) > 1:
                yield self._completed(self.samples[at].read(self.graph), at)
            else:
                yield self._resized(first.graph, first.feeds, at)

    def _completed(self, given: Mapping[str, Value], at: int) -> Case:
        name = self.samples[at].name
        if (inputs := frozenset((*given, *self.generated))) not in self._templates:
            with located(name or f"sample {at + 1}" * bool(at)):
                graph = specialized(self.graph, self.graph.outputs, inputs)
            self._templates[inputs] = Case(graph, {})
        template = self._templates[inputs]
        if self.generated:
            given = random_feeds(
                self.graph,
                given,
                seed=self.seed + at,
                dims=self.dims,
                trial=lambda feeds: _try_sizes(Case(template.graph, feeds)),
            )
            given = checked_feeds(self.graph, given)
        return Case(template.graph, given, at, name, template)

    def _resized(self, graph: Graph, first: Mapping[str, Value], sample: int) -> Case:
        """The first choice of sizes that the model accepts. The last is the first sample's."""
        sizes = {
            dim: first[name].shape[axis]
            for name in self.generated
            for dim, axis in self._free(name).items()
            if dim not in self.dims
        }
        *choices, unchanged = _choices(sizes, sample - 1)
        for dims in choices:
            with tolerating_failure():
                case = self._case(graph, dims, sample)
                case.run()
                return case
        return self._case(graph, unchanged, sample)

    def _case(self, graph: Graph, dims: Mapping[str, int], sample: int) -> Case:
        dims = {**dims, **self.dims}
        feeds = random_feeds(self.graph, self.given, seed=self.seed + sample, dims=dims)
        return Case(graph, checked_feeds(self.graph, feeds), sample)

    def _free(self, name: str) -> dict[str, int]:
        """The axis of each dimension whose size may vary, by the name that `--dim` knows."""
        declared = self.graph.types.get(name)
        shape = declared.shape or () if isinstance(declared, TensorType) else ()
        return {
            dim if isinstance(dim, str) and dim != "?" else f"{name}:{axis}": axis
            for axis, dim in enumerate(shape)
            if not isinstance(dim, int)
        }


def _try_sizes(case: Case) -> None:
    try:
        case.run()
    except GraphrunError:
        if not mistyped_op(case):  # That is no fault of the sizes, and will be a finding.
            raise


def _choices(sizes: Mapping[str, int], turn: int) -> list[dict[str, int]]:
    """Sizes to try, from the most changed down, as models have limits that they do not declare."""
    small = {dim: _SMALL[turn % len(_SMALL)] for dim, size in sizes.items() if size == 1}
    large = [dim for dim, size in sizes.items() if size > 3]
    distinct = {dim: _LARGE[(turn + 2 * at) % len(_LARGE)] for at, dim in enumerate(large)}
    equal = dict.fromkeys(large, _LARGE[turn % len(_LARGE)])
    multiples = {dim: sizes[dim] * (2 + turn % 2) for dim in large}
    changes = [batch | rest for batch in (small, {}) for rest in (distinct, equal, multiples, {})]
    unique = {tuple(change.items()): change for change in changes}
    return [{**sizes, **change} for change in unique.values() if change] + [dict(sizes)]
