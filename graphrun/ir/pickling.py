"""A program in a form that survives pickling and copying.

Plain pickling would make weights writable, copy dtypes that are compared by identity, and carry
along whatever the graph has cached.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from graphrun.ir.dtypes import STRING, DType, code_of_dtype, dtype_of_code, is_onnx_dtype
from graphrun.ir.graph import Graph, Node, Program
from graphrun.ir.types import Tensor

_MOST_PICKLED_AXES = 32


@dataclass(frozen=True, eq=False)
class PackedProgram:
    """A program that can be pickled.

    The tensors stay apart from the structure, so that packing copies none of them.
    """

    structure: bytes
    tensors: list[Tensor]

    @classmethod
    def of(cls, program: Program) -> "PackedProgram":
        stream = io.BytesIO()
        packer = _Packer(stream)
        packer.dump(program)
        return cls(stream.getvalue(), packer.tensors)

    def unpacked(self) -> Program:
        return _Unpacker(self).load()


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5)
        self.tensors: list[Tensor] = []

    def persistent_id(self, item: Any) -> tuple[Any, ...] | None:
        """Replace a dtype by its code, and a tensor by that and its index in `tensors`.

        A tensor of more axes than NumPy can pickle is flattened, and its sizes follow.
        """
        if isinstance(item, np.ndarray):
            sizes = item.shape if item.ndim > _MOST_PICKLED_AXES else ()
            self.tensors.append(item.ravel() if sizes else item)
            return code_of_dtype(item.dtype), len(self.tensors) - 1, *sizes
        return (code_of_dtype(item), None) if isinstance(item, np.dtype) else None

    def reducer_override(self, item: Any) -> Any:
        return _without_caches(item)


def _without_caches(item: Any) -> Any:
    if not isinstance(item, Graph | Node):
        return NotImplemented
    return type(item), tuple(getattr(item, field.name) for field in fields(item) if field.init)


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: PackedProgram) -> None:
        super().__init__(io.BytesIO(packed.structure))
        self._tensors = packed.tensors

    def persistent_load(self, key: tuple[Any, ...]) -> Any:
        code, place, *sizes = key
        if place is None:
            return dtype_of_code(code)
        tensor = self._tensors[place].view(dtype_of_code(code))
        tensor.flags.writeable = False
        return tensor.reshape(sizes) if sizes else tensor


def reduced_tensor(tensor: Tensor) -> Any:
    """A `__reduce__` result for a tensor, which unpickles as read-only."""
    data = tuple(tensor.ravel()) if tensor.dtype == STRING else tensor.tobytes()
    return tensor_from, (tensor.dtype, tensor.shape, data)


def tensor_from(dtype: DType, shape: tuple[int, ...], data: Any) -> Tensor:
    flat = np.array(data, STRING) if dtype == STRING else np.frombuffer(data, np.uint8).view(dtype)
    flat.flags.writeable = False
    return flat.reshape(shape)


def dumped(thing: object, reduce: Callable[[Tensor], Any] = reduced_tensor) -> bytes:
    """Pickle anything that holds nodes, for the cache on disk. Unlike a `PackedProgram`, it is read
    only by the code that wrote it."""

    class Dumper(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, np.ndarray):
                return reduce(item)
            if isinstance(item, np.dtype) and is_onnx_dtype(item):
                return dtype_of_code, (code_of_dtype(item),)
            return _without_caches(item)

    pickler = Dumper(stream := io.BytesIO(), protocol=5)
    # Equal nodes then give equal bytes, whichever of their strings are one object.
    pickler.fast = isinstance(thing, Graph | Node)
    pickler.dump(thing)
    return stream.getvalue()
