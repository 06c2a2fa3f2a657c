"""Convert between torch's tensors and arrays, and store a torch call to run it again."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import get_testing_overrides

from graphrun.errors import GraphrunError, cause_of, require
from graphrun.ir import Tensor
from graphrun.validation.references.pytorch.recording import Snapshot


def mapped(tree: Any, change: Any, kind: Any = torch.Tensor) -> Any:
    """Apply `change` to each leaf of this `kind` in nested lists, tuples and dicts."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)(mapped(item, change, kind) for item in tree)
    if type(tree) is dict:
        return {key: mapped(item, change, kind) for key, item in tree.items()}
    return tree


def tensors_in(tree: Any) -> list[Any]:
    """The tensors in nested sequences, mappings and dataclasses, in order."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif is_dataclass(tree):
        tree = [getattr(tree, field.name, None) for field in fields(tree)]
    return [x for item in tree for x in tensors_in(item)] if isinstance(tree, list | tuple) else []


def array_of(tensor: Any, copy: bool = True) -> Tensor:
    """A dense array of the tensor's numbers. Floats that NumPy lacks become float32."""
    try:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach()
        tensor = tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()
        if tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16:
            tensor = tensor.float()
        array = tensor.numpy(force=True)
    except (RuntimeError, TypeError) as error:
        raise GraphrunError(f"graphrun cannot read this tensor: {cause_of(error)}") from error
    return np.array(array, order="C") if copy else array


def tensor_of(array: Tensor) -> Any:
    """A copy of the array as a tensor, also of a type such as bfloat16."""
    dtype = getattr(torch, array.dtype.name, None)
    require(isinstance(dtype, torch.dtype), f"PyTorch has no tensors of the type {array.dtype}.")
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(np.array(array, order="C"))
    return torch.from_numpy(np.array(array, order="C").view(f"i{array.itemsize}")).view(dtype)


class StoredCall:
    """A torch function with its arguments, where each tensor is a `StoredTensor`."""

    def __init__(self, function: Any, arguments: Any) -> None:
        self._function, (self._args, self._kwargs) = function, arguments

    def arguments(self) -> dict[str, Any]:
        """The arguments by name, defaults included, with a snapshot for each tensor."""
        given = dict(zip(self._formals(), self._args, strict=False)) | self._kwargs
        defaults = {n: x.default for n, x in self._formals().items() if x.default is not x.empty}
        return mapped(defaults | given, lambda stored: stored.snapshot, StoredTensor)

    def run(self, values: Mapping[Snapshot, Tensor], changes: Mapping[str, Any]) -> list[Tensor]:
        """Call again with other `values` for some tensors, and `changes` to some arguments."""

        def tensor(stored: StoredTensor) -> Any:
            array = values.get(stored.snapshot, stored.snapshot.value)
            return tensor_of(array).to(stored.dtype)

        args, kwargs = mapped((self._args, self._kwargs), tensor, StoredTensor)
        names = [*self._formals(), *[""] * len(args)][: len(args)]
        args = [changes.get(name, x) for name, x in zip(names, args, strict=True)]
        kwargs |= {name: x for name, x in changes.items() if name not in names}
        # A changed argument may be refused in any way, or warned of.
        with suppress(Exception), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return list(map(array_of, tensors_in(self._function(*args, **kwargs))))
        return []

    def _formals(self) -> Mapping[str, inspect.Parameter]:
        """torch's built-in functions have no signature, but their stand-ins for testing do."""
        is_python = inspect.isfunction(self._function)
        described = self._function if is_python else get_testing_overrides().get(self._function)
        return inspect.signature(described).parameters if described else {}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor among the arguments of a stored call."""

    snapshot: Snapshot
    dtype: Any
