"""The table of ops, and the decorator that fills it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from importlib import import_module
from typing import Any, Generic, ParamSpec, TypeVar

from graphrun.ir import Node

P = ParamSpec("P")
R = TypeVar("R")
Function = TypeVar("Function", bound=Callable[..., Any])

# The modules that define ops. Start-up time counts, so they are imported in this order until the
# op that a model needs has turned up. All definitions of one op are in one module.
FAMILIES = """
    shape slicing binary unary activation cast constant indexing linalg reduction softmax pooling
    convolution normalization random control_flow resize quantization.linear quantization.integer
    sorting recurrent attention einsum sequence signal sampling detection
    ml.linear ml.preprocessing ml.encoding ml.trees ml.svm
    microsoft.fused microsoft.normalization microsoft.quantized_products microsoft.qlinear
    microsoft.block_quantized microsoft.attention microsoft.group_query_attention
    microsoft.quantized_lstm microsoft.tokenizer microsoft.experts microsoft.gated microsoft.extras
    text ngrams image losses optimizers gradient linear_attention quantization.packing
    quantization.gguf experimental athena bigdl libnd4j
""".split()  # noqa: SIM905


class Trait(Enum):
    """What the passes, the compiler and the validator may assume of an op."""

    ELEMENTWISE = auto()  # Each element comes from the same place of its broadcast inputs.
    KEEPS_SHAPE = auto()  # Its output has the shape of its first input.
    KEEPS_RANK = auto()  # Its outputs have the rank of its first input.
    MOVES = auto()  # Its outputs hold copies of its inputs' elements, or of constants.
    EXACT = auto()  # It picks or compares, and so never rounds.
    SUMS = auto()  # Each element is a sum of products of its inputs.
    REDUCES = auto()  # It reads every element once, and gives one for many.
    CONVERTS = auto()  # It changes only the dtype.
    QUANTIZES = auto()  # It rounds real numbers to a grid, so a near tie can tip.
    CLASSIFIES = auto()  # It chooses by scores that it computes, so a near tie can tip.
    SHAPE_ONLY = auto()  # It reads none of its inputs' elements.
    STEPWISE = auto()  # Its slope is 0 wherever it has one.
    SPECIALIZED = auto()  # Engines run it whole, as its lowering costs more or checks less.
    RANDOM = auto()  # See `is_random`, which knows when a Dropout is not.
    OPEN_ORDER = auto()  # See `leaves_order_open`.


@dataclass(eq=False)
class OpDefinition(Generic[P, R]):
    """One definition of an op. It holds from opset `since` until the op's next definition."""

    name: str
    since: int
    function: Callable[P, R]
    traits: frozenset[Trait]
    widen: bool
    decomposition: Callable[..., Any] | None = None
    output_shape: Callable[..., Any] | None = None

    def __call__(self, *inputs: P.args, **attributes: P.kwargs) -> R:
        return self.function(*inputs, **attributes)

    def lowering(self, lower: Function) -> Function:
        """Decorate the function that builds this op from other, standard ONNX ops."""
        self.decomposition = lower
        return lower


_OPS: dict[str, dict[int, OpDefinition[..., Any]]] = {}


def op(
    name: str, *traits: Trait, since: int = 1, widen: bool = False
) -> Callable[[Callable[P, R]], OpDefinition[P, R]]:
    """Register a NumPy function as the op `name`: `domain.Name`, or a bare name for ONNX's own.

    Inputs are positional, with None for one that is left out; attributes are keywords. The
    function returns a value, or a tuple of them, and never changes its inputs. If it has a keyword
    `output_count`, that is given the number of the node's outputs. If it has a keyword `cache`,
    that is given one dict for each node, in which to keep what it builds from the attributes.

    With `widen`, floats of 16 bits or fewer come in as float32, and results are rounded back once.
    `traits` are stated on one definition of an op, and hold for all.
    """

    def register(function: Callable[P, R]) -> OpDefinition[P, R]:
        plain = function.function if isinstance(function, OpDefinition) else function
        definition = OpDefinition(name, since, plain, frozenset(traits), widen)
        _OPS.setdefault(name, {})[since] = definition
        return definition

    return register


def shape_function(*definitions: OpDefinition[..., Any]) -> Callable[[Function], Function]:
    """Register the function that gives these ops' output shape, where ONNX's inference will not do.

    It takes the op's own arguments, whose sizes may be `Size`s. It reads an input's `shape`, or its
    elements through `ints`. It returns a tuple with None for any size that cannot be told, a list
    of those if the outputs differ, or None if even the rank is unknown. The op, the compiler and
    inference all call it. If it raises, inference falls back on ONNX's.
    """

    def register(function: Function) -> Function:
        for definition in definitions:
            definition.output_shape = function
        return function

    return register


def find_op(node: Node) -> OpDefinition[..., Any] | None:
    """The definition that `node` has at its opset."""
    definitions = definitions_of(node.full_op)
    since = max((version for version in definitions if version <= node.opset), default=None)
    return None if since is None else definitions[since]


def has_trait(node: Node, *traits: Trait) -> bool:
    """Whether the node's op has any of these traits."""
    return any(not each.traits.isdisjoint(traits) for each in definitions_of(node.full_op).values())


def leaves_order_open(node: Node) -> bool:
    """Whether the standard lets the node give its results in any order."""
    return has_trait(node, Trait.OPEN_ORDER) and not node.attributes.get("sorted", 1)


def definitions_of(name: str) -> Mapping[int, OpDefinition[..., Any]]:
    """An op's definitions, by the opset that brought them."""
    _import_family_of(name)
    return _OPS.get(name, {})


def registered_ops() -> Mapping[str, Mapping[int, OpDefinition[..., Any]]]:
    _import_family_of("")
    return _OPS


@lru_cache(maxsize=1024)
def _import_family_of(name: str) -> None:
    for family in FAMILIES:
        module = import_module(f"graphrun.ops.{family}")
        # Its name alone would not do: another thread may be half way through a later family.
        modules = [each.function.__module__ for each in list(_OPS.get(name, {}).values())]
        if module.__name__ in modules:
            return
