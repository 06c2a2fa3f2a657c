"""The FlatBuffer as plain subgraphs, tensors and operators."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import tflite
from flatbuffers.number_types import Int32Flags

from graphrun.errors import require
from graphrun.importers.tflite.tensors import StoredTensor, item, numbers, read_tensor, union
from graphrun.ir.names import Names
from graphrun.limits import check_deadline

# Where `builtin_code`, the fourth field of an OperatorCode, is listed in its vtable.
_BUILTIN_CODE = 10


@dataclass(frozen=True, eq=False)
class Operator:
    """`options` has the schema's names. A custom op has its bytes as `custom_options`."""

    op: str
    inputs: list[StoredTensor | None]
    outputs: list[StoredTensor]
    options: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Its operators are in the order in which they run."""

    operators: list[Operator]
    inputs: list[StoredTensor]
    outputs: list[StoredTensor]
    tensors: list[StoredTensor]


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
        signatures[_text(signature.SignatureKey())] = signature.SubgraphIndex()
    return signatures


def _op_name(code: Any) -> str:
    check_deadline()
    # A writer may fill in either field, but the package's BuiltinCode() trusts the older one.
    number = max(code.DeprecatedBuiltinCode(), code._tab.GetSlot(_BUILTIN_CODE, 0, Int32Flags))
    if number == tflite.BuiltinOperator.CUSTOM:
        return _text(code.CustomCode())
    return tflite.BUILTIN_OPCODE2NAME.get(number, f"builtin {number}")


def _subgraph(table: Any, ops: list[str], model: Any, data: memoryview) -> Subgraph:
    edges = numbers(table, "Inputs"), numbers(table, "Outputs")
    names, tensors = Names(), dict[int, StoredTensor]()

    def tensor(index: int) -> StoredTensor:
        if index not in tensors:
            check_deadline()
            stored = item(table, "Tensors", index)
            name = names.fresh(_text(stored.Name()) or f"tensor_{index}")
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
        operators.append(Operator(ops[operator.OpcodeIndex()], reads, writes, _options(operator)))
    return Subgraph(operators, inputs, outputs, list(tensors.values()))


def _options(operator: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if operator.CustomOptionsLength():
        options["custom_options"] = operator.CustomOptionsAsNumpy().tobytes()
    for field in ("BuiltinOptions", "BuiltinOptions2"):
        kind = _options_class(field, getattr(operator, f"{field}Type")())
        if kind and (table := getattr(operator, field)()):
            member = union(kind, table)
            for name, getter in _fields(kind).items():
                is_vector = hasattr(kind, f"{getter}AsNumpy")
                value = numbers(member, getter) if is_vector else getattr(member, getter)()
                options[name] = _text(value) if isinstance(value, bytes) else value
    return options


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


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
