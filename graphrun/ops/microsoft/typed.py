"""The type constraints of these ops, which have no ONNX schema, as annotations."""

from collections.abc import Callable
from typing import Annotated, ParamSpec, TypeAlias, TypeVar

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ops.registry import OpDefinition, Trait, op
from graphrun.ops.signature import Constraint

P = ParamSpec("P")
R = TypeVar("R")

# Real inputs of 16 bits come in as float32, and Real outputs are rounded back once.
Real: TypeAlias = Annotated[Tensor, Constraint("float float16 bfloat16 double", "T")]
OtherReal: TypeAlias = Annotated[Tensor, Constraint("float float16 bfloat16 double", "U")]
QuantizedTensor: TypeAlias = Annotated[Tensor, Constraint("uint8 int8", "T1")]
OtherQuantizedTensor: TypeAlias = Annotated[Tensor, Constraint("uint8 int8", "T2")]
OutputQuantizedTensor: TypeAlias = Annotated[Tensor, Constraint("uint8 int8", "T3")]
Floats: TypeAlias = Annotated[Tensor, Constraint("float")]
Bytes: TypeAlias = Annotated[Tensor, Constraint("uint8")]
Integers: TypeAlias = Annotated[Tensor, Constraint("int32 int64")]
Flags: TypeAlias = Annotated[Tensor, Constraint("bool")]
Strings: TypeAlias = Annotated[Tensor, Constraint("string")]
UnsupportedInput: TypeAlias = Annotated[Tensor, Constraint("")]


def microsoft_op(name: str, *traits: Trait) -> Callable[[Callable[P, R]], OpDefinition[P, R]]:
    return op(f"com.microsoft.{name}", *traits, widen=True)


def refuse(**in_use: object) -> None:
    """Refuse, by name, each of these attributes that asks for something."""
    for name, asks in in_use.items():
        require(not asks, f"graphrun does not support its attribute {name!r}")
