"""Replace the user's values in a fault's case with generated ones, wherever the fault stays."""

from __future__ import annotations

import math
import string
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from graphrun.errors import GraphrunError
from graphrun.interpreter import loaded_constant
from graphrun.ir import Graph, Node, Notes, Program, SparseTensor, Tensor
from graphrun.ir.dtypes import FLOATS
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import Tolerance
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.diagnose.evidence import Fault
from graphrun.validation.diagnose.shrink import fewest
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import Deployer
from graphrun.validation.references.process import Outcome
from graphrun.validation.references.runtimes import Setting
from graphrun.validation.report.privacy import is_setting, size_operands

_SEEDS, _SECONDS = 3, 60
_ALPHABETS = (string.digits, string.ascii_lowercase, string.ascii_uppercase)
_BEYOND_ASCII = "äéñøšжλ中"

# Given a place's name and the user's value there, it gives the value to put in its place.
_Substitute = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Synthetic:
    """A fault on generated values. It names the user's `data` and `sizes` that it still holds."""

    fault: Fault
    data: list[str]
    sizes: list[str]


def with_generated_values(fault: Fault, deployer: Deployer, tolerance: Tolerance) -> Synthetic:
    """The same fault with as few of the user's values as were found to be needed."""
    places: dict[str, None] = {}
    _substituted(fault.case, lambda name, value: places.setdefault(name) or value)
    operands = {name for node in fault.case.graph.all_nodes() for name in size_operands(node)}
    sizes = [name for name in places if name in operands]
    data = [name for name in places if name not in operands]
    best = Synthetic(replace(fault, case=_substituted(fault.case, lambda _, x: x)), data, sizes)
    deadline = time.monotonic() + _SECONDS

    def shows_with(kept: list[str]) -> bool:
        nonlocal best
        for seed in range(_SEEDS):
            case = _substituted(fault.case, _Generator(seed, {*kept, *sizes}))
            if found := _same_fault(fault, case, deployer, tolerance):
                best = Synthetic(found, kept, sizes)
                return True
            if time.monotonic() > deadline:
                break
        return False

    if not shows_with([]):
        fewest(data, shows_with, deadline)
    return best


def _same_fault(fault: Fault, case: Case, deployer: Deployer, tolerance: Tolerance) -> Fault | None:
    """The fault in another case, if that fails in the same way or has the same output wrong."""

    def run(setting: Setting | None) -> Outcome:
        if setting is None:
            return deployer.run(case, None)
        model = deployer.serialized(Program(case.graph, {}), fault.opset)
        return deployer.process.run(model, case.feeds, setting, deployer.threads or 0)

    try:
        ours, theirs = case.run(), run(fault.setting)
        avoided = [run(fault.workaround)] if fault.workaround else []
    except GraphrunError:  # Generated values may be invalid, or ask for more than the limits allow.
        return None
    judge = Judge(case, ours, tolerance, worst=True)
    if any(isinstance(each, Failure) or judge.wrong(each) for each in avoided):
        return None
    if isinstance(theirs, Failure) or isinstance(fault.theirs, Failure):
        is_same = getattr(theirs, "what", None) == getattr(fault.theirs, "what", None)
    else:
        is_same = fault.wrong[0] in judge.wrong(theirs)
    return replace(fault, case=case, ours=ours, theirs=theirs) if is_same else None


def _substituted(case: Case, substitute: _Substitute) -> Case:
    """The case with each input, constant and data attribute put through `substitute`.

    Notes are dropped, as exporters keep source code and paths there.
    """

    def node_with(node: Node) -> Node:
        data = {
            key: substitute(f"{node.label}.{key}", value)
            for key, value in node.attributes.items()
            if not is_setting(node, key)
        }
        return replace(node, attributes={**node.attributes, **data}, notes=Notes())

    def graph_with(graph: Graph) -> Graph:
        constants = {name: substitute(name, x) for name, x in graph.constants.items()}
        nodes = tuple(map(node_with, graph.nodes))
        return replace(graph, nodes=nodes, constants=constants, notes=Notes(), value_notes={})

    feeds = {name: substitute(name, value) for name, value in case.feeds.items()}
    return Case(case.graph.map_graphs(graph_with), feeds)


class _Generator:
    """Makes random values of the same type, shape and rough size. Those in `kept` stay.

    Equal tensors and equal strings stay equal, as scales and lookups depend on that.
    """

    def __init__(self, seed: int, kept: Collection[str]) -> None:
        self._random, self._kept = np.random.default_rng(seed), kept
        self._stretch = 2.0**seed  # Later tries reach further, for faults that need large numbers.
        self._tensors: dict[tuple[object, ...], Tensor] = {}
        self._strings: dict[str, str] = {}
        self._used: set[str] = set()

    def __call__(self, name: str, value: Any) -> Any:
        return value if name in self._kept else self._value(value)

    def _value(self, value: Any) -> Any:
        if isinstance(value, SparseTensor):
            value = loaded_constant(value)
        if isinstance(value, np.ndarray):
            return self._tensor(value)
        if isinstance(value, dict):
            keys, items = self._value(tuple(value)), self._value(tuple(value.values()))
            return dict(zip(keys, items, strict=True))
        if isinstance(value, str):
            return self._string(value)
        if isinstance(value, int | float | np.generic):
            return type(value)(self._tensor(np.asarray(value)).item())
        if not value:
            return value
        if isinstance(value[0], int | float):
            return type(value)(self._tensor(np.array(value)).tolist())
        return type(value)(map(self._value, value))

    def _tensor(self, tensor: Tensor) -> Tensor:
        if tensor.dtype.kind in "OU":
            return np.array([*map(self._string, tensor.ravel())], object).reshape(tensor.shape)
        key = (tensor.dtype, tensor.shape, hash(tensor.tobytes()))
        if tensor.size and key not in self._tensors:
            numbers = tensor.real.astype(np.float64).ravel()
            if tensor.dtype in FLOATS:
                numbers = self._floats(numbers, float(ml_dtypes.finfo(tensor.dtype).max))
            else:
                numbers = self._integers(numbers)
            self._tensors[key] = numbers.reshape(tensor.shape).astype(tensor.dtype)
        return self._tensors.get(key, tensor)

    def _floats(self, numbers: Tensor, largest: float) -> Tensor:
        """Random floats of the same signs and magnitude, with any NaN, infinity or 0 mixed in."""
        finite = numbers[np.isfinite(numbers)]
        peak = np.abs(finite).max(initial=0)
        bound = min(self._stretch * 2.0 ** math.floor(math.log2(peak)), largest) if peak else 0
        low, high = -bound * (finite < 0).any(), bound * (finite > 0).any()
        drawn = self._random.uniform(low / 2, high / 2, numbers.size) * 2
        if (np.rint(finite) == finite).all():
            drawn = np.rint(drawn)
        special = np.unique(numbers[~np.isfinite(numbers) | (numbers == 0)])
        count = max(len(special), numbers.size // 8) if len(special) else 0
        drawn[self._random.permutation(numbers.size)[:count]] = np.resize(special, count)
        return drawn

    def _integers(self, numbers: Tensor) -> Tensor:
        """Random integers within the same range, as indices must be, and distinct if those are."""
        low, high = -_power_of_two(-numbers.min()), _power_of_two(numbers.max() + 1)
        if len(np.unique(numbers)) == numbers.size > 1:
            return low + self._random.choice(max(high - low, numbers.size), numbers.size, False)
        return self._random.integers(low, max(high, low + 1), numbers.size)

    def _string(self, text: str) -> str:
        """Letters and digits become others of their kind, and the punctuation stays."""
        if text not in self._strings:
            made = "".join(self._characters(text))
            while made in self._used:
                made += str(self._random.integers(10))
            self._strings[text] = made
            self._used.add(made)
        return self._strings[text]

    def _characters(self, text: str) -> Iterator[str]:
        for char in text:
            own = (each for each in _ALPHABETS if char in each)
            alphabet = next(own, char if char.isascii() else _BEYOND_ASCII)
            yield alphabet[self._random.integers(len(alphabet))]


def _power_of_two(number: float) -> int:
    """The number rounded down to a power of two that fits an int64, or 0 if it is below 1."""
    return 1 << min(int(number).bit_length() - 1, 61) if number >= 1 else 0
