"""Made-up inputs that a model can run on."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from graphrun.errors import GraphrunError, LimitError, located
from graphrun.formats.inputs.dimensions import (
    USUAL_SIZE,
    decided_sizes,
    free_dims,
    is_batch,
    tensor_shape,
)
from graphrun.formats.inputs.feeds import as_value, checked_feeds
from graphrun.formats.inputs.roles import Role, Roles
from graphrun.formats.tables.named import columns_of
from graphrun.formats.tensors.raw import checked_shape
from graphrun.ir import (
    Graph,
    MapType,
    OptionalType,
    SequenceType,
    Tensor,
    TensorType,
    Type,
    Value,
    describe,
)
from graphrun.ir.dtypes import FLOATS, STRING, DType, integer_bounds
from graphrun.limits import reserve

# Tried in turn for the dimensions that nothing decides.
_SIZES = (USUAL_SIZE, 64, 224, 256, 512, 1024, 3, 1)
# For a categorical column whose categories are not known.
_CODES = 8
_LARGEST_TRIAL = 1 << 22
_WORDS = np.array(["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"], STRING)


def random_feeds(
    graph: Graph,
    given: Mapping[str, Value] | None = None,
    *,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    trial: Callable[[dict[str, Value]], object] | None = None,
) -> dict[str, Value]:
    """`given`, and a made-up value for each required input that it lacks.

    `dims` sets sizes, by symbolic name or as `input:axis`. `trial` runs the model: with it, other
    sizes are tried for the remaining dimensions until the model accepts one.
    """
    given = checked_feeds(graph, given or {})
    maker = _FeedGenerator(graph, given, dims or {})
    feeds = maker.feeds(_SIZES[0], seed)
    if trial is None or not maker.guessed:
        return feeds
    failure = None
    for attempt in maker.attempts(feeds, seed):
        try:
            trial(attempt)
            return attempt
        except LimitError:
            raise
        except GraphrunError as error:
            failure = failure or error
    made = ", ".join(f"{name!r} {describe(feeds[name])}" for name in maker.missing)
    options = " ".join(f"--dim {name}=N" for name in maker.guessed)
    raise GraphrunError(
        f"{failure}\nThat was on the generated inputs {made}, and other sizes failed too. "
        f"Set the sizes with {options}, or give inputs with -i."
    )


class _FeedGenerator:
    def __init__(self, graph: Graph, given: dict[str, Value], dims: Mapping[str, int]) -> None:
        self._graph, self._given = graph, given
        self._roles = Roles(graph)
        self.missing = [name for name in graph.required_inputs if name not in given]
        self._roles.shapes |= {name: getattr(value, "shape", ()) for name, value in given.items()}
        self._sizes = decided_sizes(graph, self._roles, dims, given)
        free = (free_dims(name, graph.types.get(name)).values() for name in self.missing)
        self.guessed = {dim: None for names in free for dim in names if self._sizes[dim] is None}
        self._random = np.random.default_rng(0)
        self._guess = 0

    def attempts(self, first: dict[str, Value], seed: int) -> Iterator[dict[str, Value]]:
        yield first
        for guess in _SIZES[1:]:
            self._guess = guess
            if all(math.prod(self._shape(name)) <= _LARGEST_TRIAL for name in self.missing):
                yield self.feeds(guess, seed)

    def feeds(self, guess: int, seed: int) -> dict[str, Value]:
        self._guess, self._random = guess, np.random.default_rng(seed)
        self._roles.shapes |= {name: self._shape(name) for name in self.missing}
        feeds = dict(self._given)
        for name in self.missing:
            declared = self._graph.types.get(name)
            with located(f"input {name!r}"):
                feeds[name] = as_value(
                    self._with_codes(name, self._value(name, declared)), declared
                )
        return feeds

    def _with_codes(self, name: str, value: Value) -> Value:
        """Fill an input's categorical columns with the codes of their categories."""
        named = columns_of(self._graph).get(name)
        if named and isinstance(value, np.ndarray) and value.shape[1:] == (len(named.names),):
            for at, column in enumerate(named.names):
                if column in named.categories:
                    count = len(named.categories[column]) or _CODES
                    value[:, at] = self._random.integers(count, size=len(value))
        return value

    def _shape(self, name: str) -> tuple[int, ...]:
        declared = self._graph.types.get(name)
        shape = tensor_shape(declared)
        if shape is None:
            return (2, 3)
        sizes = {axis: self._sizes[dim] for axis, dim in free_dims(name, declared).items()}
        known = (sizes.get(axis, dim) for axis, dim in enumerate(shape))
        return tuple(size if isinstance(size, int) else self._guess for size in known)

    def _value(self, name: str, declared: Type | None) -> Value:
        match declared:
            case OptionalType(element):
                return self._value(name, element)
            case SequenceType(element):
                count = 3 if isinstance(element, TensorType) else 1
                return [self._value(name, element) for _ in range(count)]
            case MapType(key, TensorType(dtype)) if dtype is not None:
                keys = _WORDS[:3] if key == STRING else range(3)
                return dict(zip(keys, self._tensor(Role(), dtype, (3,)), strict=True))
            case TensorType(dtype) if dtype is not None:
                shape = checked_shape(self._shape(name))
                reserve(shape, dtype.itemsize)
                return self._tensor(self._roles.role(name, dtype, len(shape)), dtype, shape)
        raise GraphrunError("the model does not say what type it has. Give it with -i.")

    def _tensor(self, role: Role, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        if dtype == STRING:
            return np.array(self._random.choice(_WORDS, shape), STRING)
        if role.kind == "mask":
            return _padding_mask(self._random, shape).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(self._random.random(shape) < 0.5)
        if dtype in FLOATS or dtype.kind == "c":
            return np.asarray(_floats(self._random, role, shape)).astype(dtype)
        least, greatest = integer_bounds(dtype)
        if role.kind == "any" and dtype.itemsize == 1:  # Pixels, or quantized values.
            return np.asarray(self._random.integers(least, greatest + 1, shape)).astype(dtype)
        numbers = np.asarray(self._integers(role, shape))
        return np.asarray(numbers.clip(least, min(greatest, 1 << 62))).astype(dtype)

    def _integers(self, role: Role, shape: tuple[int, ...]) -> Tensor:
        count = math.prod(shape)
        match role.kind:
            case "index":
                return self._random.integers(0, role.number, shape)
            case "length":
                return np.full(shape, self._sequence_length())
            case "choice":
                return np.full(shape, min(role.number, 1 << 62))
            case "shape":
                return np.where(np.arange(count) == count - 1, -1, 1).reshape(shape)
            case "axes":
                return np.arange(count).reshape(shape)
            case "count":
                return self._random.integers(1, 4, shape)
        return self._random.integers(0, 10, shape)

    def _sequence_length(self) -> int:
        """The size of the first dimension that varies and is not a batch."""
        for name in self._graph.required_inputs:
            declared, actual = self._graph.types.get(name), self._roles.shapes[name]
            for axis in free_dims(name, declared):
                if len(actual) > max(axis, 1) and not is_batch(declared, axis):
                    return int(actual[axis] or 1)
        return 1


def _floats(random: np.random.Generator, role: Role, shape: tuple[int, ...]) -> Tensor:
    if role.kind == "positive":
        return random.uniform(1, 2, shape)
    if role.kind == "fraction":
        return random.uniform(0.5, 0.99, shape)
    return random.standard_normal(shape, np.float32)


def _padding_mask(random: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
    """Make a mask in which each row is ones, and then zeros for up to a quarter of its length."""
    if not shape:
        return np.ones((), bool)
    padding = random.integers(0, shape[-1] // 4 + 1, (*shape[:-1], 1))
    return np.arange(shape[-1]) < shape[-1] - padding
