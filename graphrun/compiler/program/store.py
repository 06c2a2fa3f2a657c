"""Programs on disk, each under a key that covers all that it depends on."""

import hashlib
import io
import pickle
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import onnx
import xxhash

from graphrun.compiler.program.blocks import Block, Kernel
from graphrun.formats.storage.mapping import mapped_file
from graphrun.ir import Graph, Node, Tensor
from graphrun.ir.dtypes import STRING, code_of_dtype, dtype_of_code
from graphrun.kernels import cache, loader
from graphrun.kernels.opcodes import Opcode

# Those whose code has a say in a program.
_PACKAGES = ("compiler", "interpreter", "ir", "ops", "passes")
# A program that holds more constants than this is quicker made than kept.
_MOST_BYTES = 32 << 20


def graph_digest(graph: Graph) -> str:
    """Of its nodes, its types and the contents of its tensors."""
    return hashlib.sha256(_dumped(_Summarizer, graph)).hexdigest()


def program_key(*settings: object) -> str:
    return cache.kernel_key(
        cache.source_digest(*_PACKAGES), np.__version__, onnx.__version__, settings
    )


def save(key: str, blocks: Sequence[Block]) -> None:
    data = _dumped(_Packer, tuple(blocks))
    if len(data) <= _MOST_BYTES:
        cache.write(key, data)


def load(key: str) -> list[Block]:
    """Nothing, unless the program is whole, and so are its kernels."""
    data = cache.read(key)
    blocks: list[Block] = [] if data is None else list(pickle.loads(data))
    kernels: list[Kernel] = [i[1] for b in blocks for i in b.body if i[0] == Opcode.LAUNCH]
    return blocks if all(map(loader.address, {kernel.key for kernel in kernels})) else []


def packed_node(node: Node) -> bytes:
    """Equal for equal nodes."""
    return _dumped(_Packer, node)


def _dumped(kind: type[pickle.Pickler], thing: object) -> bytes:
    stream = io.BytesIO()
    pickler = kind(stream, protocol=5)
    # Otherwise the bytes depend on which equal strings are one object.
    pickler.fast = isinstance(thing, Graph | Node)
    pickler.dump(thing)
    return stream.getvalue()


class _Packer(pickle.Pickler):
    """Leaves out what nodes and graphs have cached."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Graph | Node):
            return type(item), tuple([getattr(item, field.name) for field in fields(item)])
        if isinstance(item, np.dtype) and item.kind != "U":
            return dtype_of_code, (code_of_dtype(item),)
        return NotImplemented


class _Summarizer(pickle.Pickler):
    """Writes equal bytes for equal graphs. They are not meant to be read."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is Node:
            names = item.op, item.domain, item.opset, item.name, item.inputs, item.outputs
            return tuple, (*names, dict(item.attributes))
        if type(item) is Graph:
            types = {name: str(kind) for name, kind in item.types.items()}
            return tuple, (item.nodes, item.inputs, item.outputs, dict(item.constants), types)
        if isinstance(item, np.ndarray):
            return tuple, (code_of_dtype(item.dtype), item.shape, _contents(item))
        return NotImplemented


def _contents(tensor: Tensor) -> object:
    if tensor.dtype == STRING:
        return tuple(tensor.flat)
    if tensor.nbytes <= 64:
        return tensor.tobytes()
    if file := mapped_file(tensor):
        file.check_unchanged()
        return file.checksum, file.bounds(tensor), tensor.strides
    return xxhash.xxh3_128_digest(tensor.ravel().view(np.uint8).data)
