"""Tensors in nested arguments, as arrays, and a torch call that is kept to be run again."""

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

from graphrun.ir import Tensor
from graphrun.validation.references.pytorch.recording import (
    Snapshot,
)


def mapped(tree: Any, change: Any, kind: Any = torch.Tensor) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)(mapped(item, change, kind) for item in tree)
    if type(tree) is dict:
        return {key: mapped(item, change, kind) for key, item in tree.items()}
    return tree


def tensors_in(tree: Any) -> list[Any]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif is_dataclass(tree):
        tree = [getattr(tree, field.name, None) for field in fields(tree)]
    return [x for item in tree for x in tensors_in(item)] if isinstance(tree, list | tuple) else []


def array_of(tensor: Any, copy: bool = True) -> Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return np.array(array, order="C") if copy else array


class StoredCall:
    """A torch function with its arguments, where each tensor is a `StoredTensor`."""

    def __init__(self, function: Any, arguments: Any) -> None:
        self._function, (self._args, self._kwargs) = function, arguments

    def arguments(self) -> dict[str, Any]:
        """By name, defaults included. A tensor is its snapshot."""
        given = dict(zip(self._formals(), self._args, strict=False)) | self._kwargs
        defaults = {n: x.default for n, x in self._formals().items() if x.default is not x.empty}
        return mapped(defaults | given, lambda stored: stored.snapshot, StoredTensor)

    def run(self, values: Mapping[Snapshot, Tensor], changes: Mapping[str, Any]) -> list[Tensor]:
        def tensor(stored: StoredTensor) -> Any:
            array = values.get(stored.snapshot, stored.snapshot.value)
            return torch.from_numpy(np.array(array)).to(stored.dtype)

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
    snapshot: Snapshot
    dtype: Any
