"""onnxruntime's `OrtValue`. Here it is only a wrapper, and copies nothing."""

from collections.abc import Sequence
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphrun.compat.errors import BAD_BINDING, catchable, checking_arguments, wrong_type
from graphrun.compat.metadata import type_string
from graphrun.compiler.runtime.growing_cache import is_shared
from graphrun.errors import GraphrunError
from graphrun.ir import MapType, SequenceType, Tensor, TensorType, Type, Value, describe
from graphrun.ir.dtypes import STRING, DType, code_of_dtype, dtype_of_code


class OrtValue:
    """A tensor, a sequence or a map. One made from an array shares that array's memory."""

    def __init__(self, value: Value) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Tensor, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        check_device(device_type)
        with checking_arguments("ortvalue_from_numpy"):
            return cls(np.asarray(numpy_obj))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Tensor, onnx_element_type: int) -> "OrtValue":
        """Reinterpret an array's bits, as when uint16 stands for bfloat16."""
        dtype = element_dtype(onnx_element_type)
        if not isinstance(data, np.ndarray):
            raise wrong_type("data", data, "an array")
        if dtype.itemsize != data.itemsize:
            raise binding_error(f"{describe(data)} cannot stand for {dtype}.")
        return cls(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> "OrtValue":
        check_device(device_type)
        with checking_arguments("ortvalue_from_shape_and_type"):
            return cls(np.zeros(shape, element_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> "OrtValue":
        """Share the memory of a tensor that has `__dlpack__`, or of a DLPack capsule."""
        is_capsule = type(data).__name__ == "PyCapsule"
        if not (is_capsule or hasattr(data, "__dlpack__")):
            raise wrong_type("data", data, "a tensor with `__dlpack__`, or a DLPack capsule")
        with checking_arguments("from_dlpack"):
            return cls(_from_capsule(data) if is_capsule else np.from_dlpack(data))

    def numpy(self) -> Tensor:
        if not isinstance(self._value, np.ndarray):
            raise binding_error(f"this value is no tensor: {describe(self._value)}.")
        return self._value

    def update_inplace(self, data: "Tensor | OrtValue") -> None:
        target, source = self._unshared(), plain_value(data)
        if not isinstance(source, np.ndarray):
            raise wrong_type("data", data, "an array or an OrtValue")
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise binding_error(f"{describe(source)} does not fit into {describe(target)}.")
        with checking_arguments("update_inplace"):
            target[...] = source.reshape(target.shape)

    def data_ptr(self) -> int:
        """Return the address of the tensor, which is in C order from then on."""
        self._value = np.require(self._unshared(), requirements="C")
        return self._value.ctypes.data

    def _unshared(self) -> Tensor:
        """Return the tensor for writing. A growing cache's view is first replaced by a copy."""
        if is_shared(tensor := self.numpy()):
            self._value = tensor = tensor.copy()
        return tensor

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return type_string(_type_of(self._value))

    def element_type(self) -> int:
        return code_of_dtype(self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(type(x) is np.ndarray for x in self._value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Tensor:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._unshared().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def _from_capsule(capsule: Any) -> Tensor:
    """Import a DLPack capsule, which NumPy takes only from an object that gives one."""
    is_versioned = "dltensor_versioned" in repr(capsule)
    array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    if is_versioned:
        return array
    # An older capsule has no flag for it. NumPy takes it as read-only, and onnxruntime as writable.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def plain_value(value: Any) -> Any:
    """Unwrap an `OrtValue`, be it graphrun's or onnxruntime's. Anything else stays as it is."""
    if isinstance(value, OrtValue):
        return value._value
    return value.numpy() if type(value).__name__ == "OrtValue" else value


def element_dtype(element_type: Any) -> DType:
    """Return the dtype for ONNX's number of it, or for anything that NumPy takes for one."""
    with checking_arguments("a dtype"):
        if isinstance(element_type, Integral):
            return dtype_of_code(int(element_type))
        return np.dtype(element_type)


def check_device(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise binding_error(f"graphrun runs on the CPU, not on {device_type!r}.")


def binding_error(message: str) -> GraphrunError:
    """Return a GraphrunError that is also a RuntimeError, as onnxruntime's bindings raise."""
    return catchable(GraphrunError(message), BAD_BINDING)


def _type_of(value: Value) -> Type | None:
    """Return a value's type. That of a sequence or a map follows from its first item."""
    if isinstance(value, list):
        return SequenceType(_type_of(value[0]) if value else None)
    if isinstance(value, dict):
        key, item = next(iter(value.items()), ("", None))
        return MapType(STRING if isinstance(key, str) else np.dtype(np.int64), _type_of(item))
    if isinstance(value, float):  # As ZipMap gives them.
        return TensorType(np.dtype(np.float32))
    return TensorType(getattr(value, "dtype", None))
