"""The program cache. Each program's key covers all that it depends on."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from graphrun.compiler.program.blocks import Block, Kernel
from graphrun.compiler.program.weights import SMALL
from graphrun.formats.storage.mapping import mapped_file
from graphrun.ir import Graph, Tensor
from graphrun.ir.dtypes import STRING
from graphrun.ir.pickling import dumped, reduced_tensor
from graphrun.kernels import cache, loader

# Those whose code has a say in a program.
_PACKAGES = ("compiler", "inference", "interpreter", "ir", "ops", "passes", "rewrite")
# A program that holds more constants than this is quicker made than kept.
_MOST_BYTES = 32 << 20


def graph_digest(graph: Graph) -> str:
    """Hash a graph's nodes, its types and the contents of its tensors."""
    return cache.secure_digest(dumped(graph, _summary))


def _summary(tensor: Tensor) -> Any:
    """Reduce a tensor for hashing. A weight becomes its checksum, which cannot be read back."""
    if tensor.size <= SMALL or tensor.dtype == STRING:
        return reduced_tensor(tensor)
    if file := mapped_file(tensor):
        file.check_unchanged()
        contents: object = file.checksum, file.bounds(tensor), tensor.strides
    else:
        contents = xxhash.xxh3_128_digest(tensor.ravel().view(np.uint8).data)
    return tuple, (tensor.dtype, tensor.shape, contents)


def program_key(*settings: object) -> str:
    """Return the cache key for these settings, and for the installed code."""
    code = cache.source_digest(*_PACKAGES), np.__version__, cache.package_stamp("onnx")
    return cache.kernel_key(code, settings)


def save(key: str, blocks: Sequence[Block]) -> None:
    """Write a program to the cache, unless it is too large to be worth it."""
    kernels = {x.key for b in blocks for each in b.body for x in each if type(x) is Kernel}
    if len(data := dumped((kernels, tuple(blocks)))) <= _MOST_BYTES:
        cache.write(key, data)


def load(key: str) -> list[Block]:
    """Return a cached program's blocks, or none unless it and all its kernels are intact."""
    data = cache.read(key)
    kernels, blocks = pickle.loads(data) if data else ((), ())
    return list(blocks) if all(map(loader.address, kernels)) else []
