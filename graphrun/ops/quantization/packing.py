"""Small integers packed into a stream of bits, least significant first."""

from dataclasses import dataclass

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import DType, dtype_of_code
from graphrun.limits import reserve
from graphrun.ops.common import normal_axis
from graphrun.ops.registry import op


@dataclass(frozen=True)
class _Grouping:
    """How values are packed: `size` of them are the digits of one number in base `radix`."""

    radix: int
    size: int

    @property
    def width(self) -> int:
        return (self.radix**self.size - 1).bit_length()

    @property
    def place_values(self) -> Tensor:
        dtype = np.min_scalar_type(self.radix**self.size - 1).newbyteorder("<")
        return np.array([self.radix**place for place in range(self.size)], dtype)

    def groups(self, length: int) -> int:
        return -(-length // self.size)

    def words(self, length: int, word_bytes: int) -> int:
        return -(-self.groups(length) * self.width // (8 * word_bytes))


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> _Grouping:
    spelling = "it needs either bits, or both radix and group_size"
    if bits is not None:
        require(radix is None and group_size is None, spelling)
        require(1 <= bits <= 8, f"its bits is {bits}, but must be 1 to 8")
        return _Grouping(2**bits, 1)
    if radix is None or group_size is None:
        raise GraphrunError(spelling)
    require(2 <= radix <= 256, f"its radix is {radix}, but must be 2 to 256")
    fits = 0 < group_size < 63 and radix**group_size < 2**63
    require(fits, "its group_size must be positive, with radix ** group_size below 2 ** 63")
    return _Grouping(radix, group_size)


def _padded(rows: Tensor, length: int) -> Tensor:
    padded = np.zeros((*rows.shape[:-1], length), rows.dtype)
    padded[..., : rows.shape[-1]] = rows
    return padded


def _bits(numbers: Tensor) -> Tensor:
    """The bits of each row of numbers, in one longer row."""
    little_endian = np.ascontiguousarray(numbers, numbers.dtype.newbyteorder("<"))
    return np.unpackbits(little_endian.view(np.uint8), -1, bitorder="little")


def _numbers(bits: Tensor, count: int, dtype: DType) -> Tensor:
    """`count` numbers from each row of bits, which is first filled up with zeros."""
    packed = np.packbits(_padded(bits, count * dtype.itemsize * 8), -1, bitorder="little")
    return packed.view(dtype.newbyteorder("<")).astype(dtype, copy=False)


@op("Pack", since=29)
def pack(
    x: Tensor,
    *,
    axis: int,
    bits: int | None,
    radix: int | None,
    group_size: int | None,
    output_type: int,
) -> Tensor:
    grouping, word = _grouping(bits, radix, group_size), dtype_of_code(output_type)
    require(word in (np.uint8, np.uint32), "its output_type must be uint8 or uint32")
    require(int(x.max(initial=0)) < grouping.radix, f"its values must be below {grouping.radix}")
    rows = np.moveaxis(x, normal_axis(axis, x.ndim), -1)
    *outer, count = rows.shape
    groups = grouping.groups(count)
    reserve((*outer, groups, grouping.width))
    digits = _padded(rows, groups * grouping.size).reshape(*outer, groups, grouping.size)
    numbers = digits @ grouping.place_values
    stream = _bits(numbers).reshape(*numbers.shape, 8 * numbers.itemsize)[..., : grouping.width]
    stream = stream.reshape(*outer, groups * grouping.width)
    return np.moveaxis(_numbers(stream, grouping.words(count, word.itemsize), word), -1, axis)


@op("Unpack", since=29)
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int,
    bits: int | None,
    radix: int | None,
    group_size: int | None,
) -> Tensor:
    grouping = _grouping(bits, radix, group_size)
    require(count.ndim == 0 and count >= 0, "its count must be a scalar that is not negative")
    rows, length = np.moveaxis(x, normal_axis(axis, x.ndim), -1), int(count)
    *outer, given = rows.shape
    groups, words = grouping.groups(length), grouping.words(length, x.itemsize)
    require(given == words, f"{length} values take {words} words, but axis {axis} has {given}")
    place_values = grouping.place_values
    reserve((*outer, groups, max(8, grouping.size)), place_values.itemsize)
    stream = _bits(rows)[..., : groups * grouping.width].reshape(*outer, groups, grouping.width)
    digits = _numbers(stream, 1, place_values.dtype)
    is_valid = int(digits.max(initial=0)) < grouping.radix**grouping.size
    require(is_valid, f"one of its groups is not {grouping.size} digits in base {grouping.radix}")
    if grouping.size > 1:
        digits = digits // place_values % grouping.radix
    digits = digits.astype(np.uint8, copy=False).reshape(*outer, groups * grouping.size)
    return np.moveaxis(digits[..., :length], -1, axis)
