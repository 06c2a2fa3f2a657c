"""The FlatBuffer as plain subgraphs, tensors and operators."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import flatbuffers
import tflite
from flatbuffers.number_types import Int32Flags, SOffsetTFlags, VOffsetTFlags

from graphrun.errors import require
from graphrun.formats.failures import damaged
from graphrun.importers.tflite.tensors import TfliteTensor, item, numbers, read_tensor, text, union
from graphrun.ir.names import Names
from graphrun.limits import check_deadline

# Where these fields of an OperatorCode and of FullyConnectedOptions are listed in the vtable.
_BUILTIN_CODE, _QUANT_SPEC = 10, 14
# What is read of some ops before the op table checks their inputs.
_LEAST_INPUTS = {"ASSIGN_VARIABLE": 2, "HASHTABLE_IMPORT": 3}
_LEAST_INPUTS |= dict.fromkeys(("DEQUANTIZE", "QUANTIZE", "READ_VARIABLE"), 1)
_WITH_RESULT = {"DEQUANTIZE", "HASHTABLE", "QUANTIZE", "READ_VARIABLE", "VAR_HANDLE"}


@dataclass(frozen=True, eq=False)
class Operator:
    """One op, with `options` by the schema's names. A custom op has `custom_options`."""

    op: str
    inputs: list[TfliteTensor | None]
    outputs: list[TfliteTensor]
    options: Mapping[str, Any]

    def option(self, name: str) -> Any:
        """Give an option that the op must have."""
        if name not in self.options:
            raise damaged("TFLite", f"its {self.op} lacks {name}")
        return self.options[name]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A function of the model, with its operators in the order in which they run."""

    operators: list[Operator]
    inputs: list[TfliteTensor]
    outputs: list[TfliteTensor]
    tensors: list[TfliteTensor]


def read_subgraphs(data: memoryview) -> list[Subgraph]:
    model = tflite.Model.GetRootAs(data)
    require(model.Version() == 3, f"its TFLite schema has version {model.Version()}, not 3.")
    require(model.SubgraphsLength(), "it is a TFLite model with no graph.")
    ops = [_op_name(model.OperatorCodes(at)) for at in range(model.OperatorCodesLength())]
    count = model.SubgraphsLength()
    return [_subgraph(model.Subgraphs(at), ops, model, data) for at in range(count)]


def read_signatures(data: memoryview) -> dict[str, int]:
    """The index of each signature's subgraph."""
    model = tflite.Model.GetRootAs(data)
    signatures = {}
    for at in range(model.SignatureDefsLength()):
        check_deadline()
        signature = model.SignatureDefs(at)
        item(model, "Subgraphs", signature.SubgraphIndex())
        signatures[text(signature.SignatureKey())] = signature.SubgraphIndex()
    return signatures


def _op_name(code: Any) -> str:
    check_deadline()
    # A writer may fill in either field, but the package's BuiltinCode() trusts the older one.
    number = max(code.DeprecatedBuiltinCode(), code._tab.GetSlot(_BUILTIN_CODE, 0, Int32Flags))
    if number == tflite.BuiltinOperator.CUSTOM:
        return text(code.CustomCode())
    return tflite.BUILTIN_OPCODE2NAME.get(number, f"builtin {number}")


def _subgraph(table: Any, ops: list[str], model: Any, data: memoryview) -> Subgraph:
    edges = numbers(table, "Inputs"), numbers(table, "Outputs")
    names, tensors = Names(), dict[int, TfliteTensor]()

    def tensor(index: int) -> TfliteTensor:
        if index not in tensors:
            check_deadline()
            stored = item(table, "Tensors", index)
            name = names.fresh(text(stored.Name()) or f"tensor_{index}")
            tensors[index] = read_tensor(stored, name, model, data)
        return tensors[index]

    # Names may repeat, and these have the first claim.
    inputs, outputs = (list(map(tensor, indices)) for indices in edges)
    operators = []
    for at in range(table.OperatorsLength()):
        check_deadline()
        operator = table.Operators(at)
        reads = [None if index == -1 else tensor(index) for index in numbers(operator, "Inputs")]
        writes = list(map(tensor, numbers(operator, "Outputs")))
        if operator.OpcodeIndex() >= len(ops):
            raise damaged("TFLite", "an operator has no code")
        op, options = ops[operator.OpcodeIndex()], _options(operator, data)
        if len(reads) < _LEAST_INPUTS.get(op, 0) or (op in _WITH_RESULT and not writes):
            raise damaged("TFLite", f"its op {op!r} lacks an input or its result")
        if newer := options.get("newer"):
            op = f"{op} with {newer}"  # No table has that, so it is listed as an unknown op.
        operators.append(Operator(op, reads, writes, options))
    return Subgraph(operators, inputs, outputs, list(tensors.values()))


def _options(operator: Any, data: memoryview) -> dict[str, Any]:
    """The op's options by name. `newer` names one that graphrun does not know, if it has any."""
    options: dict[str, Any] = {}
    if (start := operator.LargeCustomOptionsOffset()) > 1:
        options["custom_options"] = bytes(data[start : start + operator.LargeCustomOptionsSize()])
    if operator.CustomOptionsLength():
        options["custom_options"] = operator.CustomOptionsAsNumpy().tobytes()
    for field in ("BuiltinOptions", "BuiltinOptions2"):
        kind = _options_class(field, getattr(operator, f"{field}Type")())
        if kind and (table := getattr(operator, field)()):
            member = union(kind, table)
            options["newer"] = _newer_option(kind, table)
            for name, getter in _fields(kind).items():
                is_vector = hasattr(kind, f"{getter}AsNumpy")
                value = numbers(member, getter) if is_vector else getattr(member, getter)()
                options[name] = text(value) if isinstance(value, bytes) else value
    return options


def _newer_option(kind: Any, table: Any) -> str | None:
    """Name an option that is newer than our schema. It may change what the op means."""
    if kind is tflite.FullyConnectedOptions and (offset := table.Offset(_QUANT_SPEC)):
        return "quant_spec" if table.VectorLen(offset) else None
    vtable_bytes = table.Get(VOffsetTFlags, table.Pos - table.Get(SOffsetTFlags, table.Pos))
    unknown = range(4 + 2 * _field_count(kind), vtable_bytes, 2)
    return "an unknown option" if any(map(table.Offset, unknown)) else None


@cache
def _field_count(kind: Any) -> int:
    """How many fields the schema gives a table, with those that it has dropped."""
    builder = flatbuffers.Builder(0)
    getattr(tflite, f"{kind.__name__}Start")(builder)
    return len(builder.current_vtable)


@cache
def _options_class(field: str, number: int) -> Any:
    names = {code: name for name, code in vars(getattr(tflite, field)).items() if name[0] != "_"}
    return getattr(tflite, names.get(number, "NONE"), None)


@cache
def _fields(kind: Any) -> dict[str, str]:
    """The getter of each field: `stride_w` has `StrideW`."""
    helpers = re.compile(r"^(_|Init$|GetRootAs)|(BufferHasIdentifier|AsNumpy|Length|IsNone)$")
    getters = (name for name in vars(kind) if not helpers.search(name))
    return {re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): name for name in getters}
