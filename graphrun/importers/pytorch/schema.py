"""The parts of torch.export's JSON that an import needs.

The fields that are not listed, such as stack traces, are skipped while parsing. A union is an
object with one key, which tells its kind. A free size is SymPy's source text, which is only ever
matched as text.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from graphrun.errors import GraphrunError, printable
from graphrun.formats.failures import damaged
from graphrun.ir import Dim, TensorType
from graphrun.ir.dtypes import DType, dtype_named
from graphrun.ir.types import MAX_RANK

SYSTEM = "PyTorch"
MAJOR_VERSION = 8
STRIDED = 7

_T = TypeVar("_T")
_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")
_LINEAR = re.compile(
    rf"(?:Add\()?(?:Mul\(Integer\(([1-9]\d{{0,17}})\), )?{_SYMBOL.pattern}\)?"
    r"(?:, Integer\((-?\d{1,18})\)\))?"
)


def parsed(text: bytes | str, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise damaged(SYSTEM, printable(str(error))) from None


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        raise GraphrunError(f"it uses PyTorch's dtype number {code}, which ONNX lacks.")
    return dtype_named(_DTYPES[code])


class Hint(Struct, frozen=True):
    as_int: int | None = None


class Expression(Struct, frozen=True):
    expr_str: str
    # The value in the example that was exported. A size that comes from data has none.
    hint: Hint | None = None


class SymInt(Struct, frozen=True):
    as_int: _Count | None = None
    as_expr: Expression | None = None

    @property
    def example(self) -> int | None:
        """Its value when the model was exported."""
        hint = self.as_expr and self.as_expr.hint
        return hint.as_int if hint else self.as_int

    @property
    def dim(self) -> Dim:
        """A number, a symbol's name, or None for a formula."""
        symbol = self.as_expr and _SYMBOL.fullmatch(self.as_expr.expr_str)
        return symbol[1] if symbol else self.as_int

    @property
    def linear(self) -> tuple[int, str, int] | None:
        """The parts of a size that is `a * symbol + b`."""
        found = self.as_expr and _LINEAR.fullmatch(self.as_expr.expr_str)
        return (int(found[1] or 1), found[2], int(found[3] or 0)) if found else None


class Device(Struct, frozen=True):
    type: str
    index: int | None = None


class TensorMeta(Struct, frozen=True):
    code: int = msgspec.field(name="dtype")
    sizes: Annotated[tuple[SymInt, ...], msgspec.Meta(max_length=MAX_RANK)]
    strides: tuple[SymInt, ...]
    storage_offset: SymInt
    device: Device
    layout: int

    @property
    def dtype(self) -> DType:
        return dtype_of(self.code)

    @property
    def shape(self) -> tuple[Dim, ...]:
        return tuple(size.dim for size in self.sizes)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def permuted(self, order: Sequence[int]) -> TensorMeta:
        sizes, strides = (tuple(x[axis] for axis in order) for x in (self.sizes, self.strides))
        return msgspec.structs.replace(self, sizes=sizes, strides=strides)

    @property
    def is_contiguous(self) -> bool | None:
        """Whether its elements lie in order, with no gaps. None if that depends on data."""
        step: int | None = 1
        for size, stride in zip(self.sizes[::-1], self.strides[::-1], strict=False):
            if size.example == 1:
                continue
            if step is None or stride.example is None:
                return None
            if stride.example != step:
                return False
            step = None if size.example is None else step * size.example
        return True


class Named(Struct):
    name: str


class ValueReference(Struct):
    """An item of a list: the name of a value, a number, or nothing."""

    as_name: str | None = None
    as_tensor: Named | None = None
    as_int: int | None = None
    as_bool: bool | None = None
    as_float: float | str | None = None


class GraphArgument(Struct):
    graph: ExportedGraph


class ComplexNumber(Struct):
    real: float
    imag: float


class Argument(Struct):
    as_none: bool | None = None
    as_tensor: Named | None = None
    as_tensors: list[Named] | None = None
    as_optional_tensor: ValueReference | None = None
    as_optional_tensors: list[ValueReference] | None = None
    as_int: int | None = None
    as_ints: list[int] | None = None
    as_bool: bool | None = None
    as_bools: list[bool] | None = None
    # A float that JSON lacks is written as text.
    as_float: float | str | None = None
    as_floats: list[float | str] | None = None
    as_complex: ComplexNumber | None = None
    as_string: str | None = None
    as_sym_int: ValueReference | None = None
    as_sym_ints: list[ValueReference] | None = None
    as_sym_bool: ValueReference | None = None
    as_sym_bools: list[ValueReference] | None = None
    as_sym_float: ValueReference | None = None
    as_sym_floats: list[ValueReference] | None = None
    as_scalar_type: int | None = None
    as_layout: int | None = None
    as_memory_format: int | None = None
    as_device: Device | None = None
    as_graph: GraphArgument | None = None


class NamedArgument(Struct):
    name: str
    arg: Argument


class Metadata(Struct):
    nn_module_stack: str = ""


class ExportedNode(Struct):
    target: str
    inputs: list[NamedArgument]
    outputs: list[Argument]
    metadata: Metadata
    name: str | None = None


class ExportedGraph(Struct):
    inputs: list[Argument]
    outputs: list[Argument]
    nodes: list[ExportedNode]
    tensor_values: dict[str, TensorMeta]
    sym_int_values: dict[str, dict[str, Expression | int]] = {}
    sym_bool_values: dict[str, Any] = {}
    sym_float_values: dict[str, Any] = {}

    def type_of(self, name: str) -> TensorType | None:
        """Python's numbers are scalars of the widest dtype of their kind."""
        if name in self.tensor_values:
            return self.tensor_values[name].type
        kinds = {"int64": self.sym_int_values, "bool": self.sym_bool_values}
        for dtype, names in (*kinds.items(), ("float64", self.sym_float_values)):
            if name in names:
                return TensorType(np.dtype(dtype), ())
        return None

    def sizes_of(self, name: str) -> tuple[SymInt, ...]:
        """A tensor's sizes, or an int's value."""
        if name in self.tensor_values:
            return self.tensor_values[name].sizes
        formula = self.sym_int_values.get(name, {}).get("as_expr")
        return (SymInt(as_expr=formula),) if isinstance(formula, Expression) else ()


class SignatureEntry(Struct):
    """What a graph's input or output stands for. At most one of the names is there."""

    parameter_name: str = ""
    buffer_name: str = ""
    tensor_constant_name: str = ""
    user_input_name: str = ""

    @property
    def name(self) -> str:
        stored = self.parameter_name or self.buffer_name or self.tensor_constant_name
        return stored or self.user_input_name


Spec = Annotated[dict[str, SignatureEntry], msgspec.Meta(min_length=1, max_length=1)]


class GraphSignature(Struct):
    input_specs: list[Spec]
    output_specs: list[Spec]


class CallSignature(Struct):
    in_spec: str
    out_spec: str
    forward_arg_names: list[str] | None = None


class ModuleCall(Struct):
    signature: CallSignature | None = None


class Fields(Struct):
    field_names: list[str]


class GraphModule(Struct):
    graph: ExportedGraph
    signature: GraphSignature
    module_call_graph: list[ModuleCall]
    treespec_namedtuple_fields: dict[str, Fields] = {}


class TreeSpec(Struct):
    """The containers that a module's arguments or results come in. A leaf has no type."""

    type: str | None
    context: Any
    children_spec: list[TreeSpec]


class Version(Struct):
    major: int
    minor: int


class ProgramHeader(Struct):
    schema_version: Version
    torch_version: str = ""


class RangeConstraint(Struct):
    min_val: int | None = None
    max_val: int | None = None


class ExportedProgram(Struct):
    graph_module: GraphModule
    range_constraints: dict[str, RangeConstraint]
    guards_code: list[str] = []


class Payload(Struct):
    path_name: str
    use_pickle: bool
    tensor_meta: TensorMeta | None = None


class PayloadConfig(Struct):
    config: dict[str, Payload]
