"""A node of the file as a call of an op, with its arguments as Python values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphrun.formats.failures import damaged
from graphrun.importers.pytorch import schema
from graphrun.importers.pytorch.schema import SYSTEM, Argument, Named, TensorMeta, ValueReference
from graphrun.ir import TensorType

_NOT_FINITE = ("Infinity", "-Infinity", "NaN")


@dataclass(frozen=True)
class Input:
    """In a call's arguments: the node's input at this position."""

    at: int


class Unreadable:
    """An argument of a kind that no op here takes, such as a TorchScript object."""


@dataclass(frozen=True, eq=False)
class AtenCall:
    """What an op's function needs beside the node's inputs.

    `arguments` are named as in the op's schema. Those of a higher-order op have no names, and are
    numbered. The metas are what the file declares, with None for a value that is not a tensor.
    """

    arguments: Mapping[str, Any]
    input_metas: tuple[TensorMeta | None, ...]
    output_metas: tuple[TensorMeta | None, ...]
    output_types: tuple[TensorType | None, ...]

    def given(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The arguments, with the node's `inputs` in their places."""

        def filled(item: Any) -> Any:
            return inputs[item.at] if isinstance(item, Input) else item

        return {name: mapped(filled, value) for name, value in self.arguments.items()}


def op_name(target: str) -> str:
    """`torch.ops.aten.add.Tensor` is `aten.add`. The arguments' names tell overloads apart."""
    if target.startswith("torch.ops."):
        return ".".join(target.split(".")[2:4])
    return target.removeprefix("_")


def module_path(node: schema.ExportedNode) -> str:
    """The innermost module that made the node, such as `encoder.layers.0.fc`."""
    innermost = node.metadata.nn_module_stack.rpartition(";")[2].split(",")
    return innermost[1] if len(innermost) > 2 and "empty_nn_module" not in innermost[1] else ""


def value_of(argument: Argument, refer: Callable[[str], Any]) -> Any:
    """The argument in Python's terms. `refer` gives what stands for a value of the graph."""

    def item(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(item, x))
        if isinstance(x, Named):
            return refer(x.name)
        if not isinstance(x, ValueReference):
            return x
        if x.as_name is not None:
            return refer(x.as_name)
        given = (x.as_tensor, x.as_int, x.as_bool, _float(x.as_float))
        return item(next((part for part in given if part is not None), None))

    for kind in Argument.__struct_fields__:
        if (value := getattr(argument, kind)) is not None:
            match kind:
                case "as_none":
                    return None
                case "as_float":
                    return _float(value)
                case "as_floats":
                    return list(map(_float, value))
                case "as_complex":
                    return complex(value.real, value.imag)
                case "as_scalar_type":
                    return schema.dtype_of(value)
            return item(value)
    return Unreadable()


def leaves(value: Any) -> Iterator[Any]:
    """The items of nested lists, or the value itself."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Nested lists with each item changed."""
    is_list = isinstance(value, list | tuple)
    return [mapped(change, x) for x in value] if is_list else change(value)


def _float(value: float | str | None) -> float | None:
    if isinstance(value, str) and value not in _NOT_FINITE:
        raise damaged(SYSTEM, f"{value[:20]!r} is not a number")
    return None if value is None else float(value)
