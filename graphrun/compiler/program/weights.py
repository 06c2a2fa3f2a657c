"""A model's weights, and all that is made from them, once for all its programs."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.memory import Slabs
from graphrun.compiler.program.recipes import ALLOCATING, outputs_of
from graphrun.concurrency import cached_property, compile_lock, fork_guard
from graphrun.formats.storage.mapping import (
    MappedFile,
    mapped_file,
    mapped_files,
    release,
    resident,
)
from graphrun.ir import Graph, Tensor
from graphrun.ir.dtypes import DType
from graphrun.ir.pickling import dumped, reduced_tensor
from graphrun.kernels import cache

# A tensor with more elements is a weight. Smaller ones are written into programs.
SMALL = 1024
_MOST_RECENT = 4
_MOST_ON_DISK = 16 << 20


class Recipe(NamedTuple):
    """A constant: `function(*arguments)`, where a recipe among them stands for its result.

    With no function, the one argument is the place of a weight in its model.
    """

    function: Callable[..., Any] | None
    arguments: tuple[Any, ...]


class WeightStore:
    """Evaluates recipes on one graph's weights, and keeps the results for all its programs.

    Given a `key` that identifies the graph, the small results of folded nodes are kept on disk too.
    To run one of those nodes again, a warm start would have to import the ops and onnx.
    """

    def __init__(self, graph: Graph, key: str | None = None) -> None:
        self._graph, self._key, self._room_on_disk = graph, key, _MOST_ON_DISK
        self._kept: dict[Recipe, Any] = {}
        self._recent: dict[Recipe, Any] = {}

    @cached_property
    def _stored(self) -> list[Tensor]:
        values = [value for part in self._graph.walk() for value in part.constants.values()]
        values += [value for node in self._graph.all_nodes() for value in node.attributes.values()]
        return [value for value in values if type(value) is np.ndarray and value.size > SMALL]

    @cached_property
    def _places(self) -> dict[int, int]:
        return {id(tensor): place for place, tensor in enumerate(self._stored)}

    @cached_property
    def _files(self) -> list[MappedFile]:
        return mapped_files(self._graph)

    @cached_property
    def _slabs(self) -> Slabs:
        return Slabs(sum(tensor.nbytes for tensor in self._stored))

    def check_unchanged(self) -> None:
        """Raise if a file that holds weights has been written over."""
        for file in self._files:
            file.check_unchanged()

    def recipe(self, tensor: Tensor) -> Recipe:
        """Return the recipe that names a weight, or that holds a small tensor."""
        place = self._places.get(id(tensor))
        return literal(tensor) if place is None else Recipe(None, (place,))

    def value(self, recipe: Recipe) -> Any:
        """Return a recipe's result, for brief use. A weight may still lie in its mapped file."""
        if recipe in self._kept:
            return self._kept[recipe]
        if recipe.function is None:
            if file := mapped_file(tensor := self._stored[recipe.arguments[0]]):
                file.check_unchanged()
            return tensor
        with fork_guard(), compile_lock:
            if (value := self._recent.get(recipe)) is None:
                is_folded = recipe.function is outputs_of and self._key is not None
                value = self._folded(recipe) if is_folded else self._computed(recipe)
                self._recent = dict([*self._recent.items(), (recipe, value)][-_MOST_RECENT:])
            return value

    def _computed(self, recipe: Recipe) -> Any:
        assert recipe.function
        given = [self.value(x) if type(x) is Recipe else x for x in recipe.arguments]
        allocator = [self._slabs.empty] if recipe.function in ALLOCATING else []
        with np.errstate(all="ignore"):
            value = recipe.function(*given, *allocator)
        for tensor in given:
            if type(tensor) is np.ndarray:
                release(tensor)
        return value

    def _folded(self, recipe: Recipe) -> Any:
        """Return a folded node's outputs from the disk cache, or compute and store them."""
        key = cache.kernel_key(self._key, _digest(recipe, {}))
        if (stored := cache.read(key)) is not None:
            self._room_on_disk -= len(stored)
            return pickle.loads(stored)
        outputs = self._computed(recipe)
        size = sum(getattr(each, "nbytes", math.inf) for each in outputs)
        if size <= min(self._room_on_disk, _MOST_ON_DISK // 4):
            self._room_on_disk -= int(size)
            cache.write(key, dumped(outputs))
        return outputs

    def kept(self, recipe: Recipe) -> Any:
        """Return a recipe's result, and keep it for as long as the model lives.

        A tensor is dense, read-only and no longer mapped. Threads take turns, so it is made once.
        """
        if recipe not in self._kept:
            with fork_guard(), compile_lock:
                if recipe not in self._kept:
                    self._kept[recipe] = _owned(self.value(recipe))
        return self._kept[recipe]

    def forget_recent(self) -> None:
        """Free the intermediate results that `value` has cached."""
        self._recent = {}


def _digest(recipe: Recipe, known: dict[int, str]) -> str:
    """Hash a recipe, alike in every process. `known` keeps its shared parts from being repeated."""
    if id(recipe) not in known:
        parts = [_digest(x, known) if type(x) is Recipe else x for x in recipe.arguments]
        name = getattr(recipe.function, "__name__", None)
        known[id(recipe)] = cache.secure_digest(repr((name, parts)).encode())
    return known[id(recipe)]


def _owned(value: Any) -> Any:
    """Return a constant as dense, read-only memory that no file backs."""
    if isinstance(value, list):
        return [_owned(item) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    view = np.asarray(resident(value), order="C").view()
    view.flags.writeable = False
    return view


def literal(tensor: Tensor) -> Recipe:
    """Return a recipe that holds a tensor's elements."""
    return Recipe(*reduced_tensor(tensor))


def viewed(
    tensor: Tensor, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> Tensor:
    """Return a strided view of a dense `tensor`. Strides and offset count elements of `dtype`."""
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = tensor.ravel().view(np.uint8)
    start, *steps = (count * dtype.itemsize for count in (offset, *strides))
    return np.ndarray(shape, dtype, memory, start, steps)
