"""NumPy's .npy and .npz files. Sizes are checked before unpacking; nothing is unpickled."""

import io
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, BinaryIO

from numpy.lib import format as npy

from graphrun.errors import GraphrunError, located, require
from graphrun.formats.tensors.arrays import widened
from graphrun.formats.tensors.raw import checked_shape
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING
from graphrun.limits import check_deadline, reserve

_PARSER_ERRORS = (
    *(ValueError, TypeError, SyntaxError, OverflowError, RuntimeError, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError),
)


def read_npy(data: memoryview) -> Tensor:
    return _read_array(io.BytesIO(data), len(data))


def read_npz(data: memoryview) -> dict[str, Tensor]:
    arrays = {}
    with _parsing(".npz"):
        archive = zipfile.ZipFile(io.BytesIO(data))
    members = [x for x in archive.infolist() if not x.filename.startswith("__MACOSX/")]
    _check_members(members)
    for member in members:
        check_deadline()
        name = member.filename.removesuffix(".npy")
        with _parsing(".npz"):
            stream = archive.open(member)
        with located(f"the array {name!r}"), stream:
            arrays[name] = _read_array(stream, member.file_size)
    return arrays


def _check_members(members: list[zipfile.ZipInfo]) -> None:
    require(
        not any(member.filename.endswith(".pkl") for member in members),
        "it is a PyTorch file, which graphrun never unpickles. Save the tensors with numpy.savez.",
    )
    # Python unpacks the other methods with no bound on the result.
    methods = {member.compress_type for member in members}
    require(methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "NumPy did not compress it.")
    with located("unpacked"):
        reserve([sum(member.file_size for member in members)])


def _read_array(stream: IO[bytes], size: int) -> Tensor:
    with _parsing(".npy"):
        version = npy.read_magic(stream)
        header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = header(stream)
    require(
        not dtype.hasobject,
        "it holds pickled Python objects, which graphrun never opens. "
        "Save it with a plain dtype, such as float32 or str.",
    )
    reserve(checked_shape(shape), max(1, dtype.itemsize))
    require(math.prod(shape) * dtype.itemsize <= size, "it is cut short.")
    with _parsing(".npy"):
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


@contextmanager
def _parsing(suffix: str) -> Iterator[None]:
    """Explain what NumPy and zipfile raise for bad bytes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except _PARSER_ERRORS:
        raise GraphrunError(f"it is cut short or damaged, or is not an {suffix} file.") from None


def write_npy(file: IO[bytes], array: Tensor) -> None:
    """Write an array as .npy.

    The format has no small floats or ints, so those are widened, which is exact.
    """
    plain = array.astype(str) if array.dtype == STRING else widened(array)
    npy.write_array(file, plain, allow_pickle=False)


def write_npz(file: BinaryIO, arrays: Mapping[str, Tensor]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            fits = "\0" not in name and len(name) < 10_000
            require(fits, f"an .npz file cannot hold the name {name[:60]!r}. Use .safetensors.")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, array)
