"""Constant matrices that stay quantized to a few bits. See `kernels/block_quantized.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.arrays import Array, ArraySpec, constant, derived, empty
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.launches import launch, needs, target
from graphrun.compiler.lowering.products import Panels, panels_of, product, tile_for_weights
from graphrun.compiler.lowering.strides import Ints
from graphrun.compiler.program import recipes
from graphrun.ir.dtypes import dtype_name
from graphrun.ir.sizes import ceil_div, maximum, surely_equal
from graphrun.kernels import block_quantized as kernels
from graphrun.kernels.language import INT32
from graphrun.kernels.language.special import SHORT_SUM, UINT8

BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8)}
# The most products that are summed before they are scaled.
_LONGEST_RUN = 128
# Intel's CPUs fetch so many panels side by side a tenth faster than one after another. AMD's
# take 40% longer.
_STREAMS = 3


class QuantizedMatrix(NamedTuple):
    """A matrix whose columns are packed in `words`. `scales` and `zeros` have a row for each
    `block` of values, which is whole words. With no `zeros`, the zero point is mid-range."""

    words: Array
    bits: int
    block: int
    scales: Array
    zeros: Array | None

    @classmethod
    def of_integers(
        cls, integers: Array, block: int, scales: Array, zeros: Array | None
    ) -> QuantizedMatrix:
        """Pack a matrix with one value in each element. With no `zeros`, the zero point is 0."""
        bits, (depth, columns) = BITS[dtype_name(integers.dtype)], integers.shape
        spec = ArraySpec(INT32, (ceil_div(depth * bits, 32), columns))
        if zeros is not None:
            zeros = derived(recipes.as_unsigned, zeros, bits, like=ArraySpec(UINT8, zeros.shape))
        elif dtype_name(integers.dtype).startswith("u"):
            zeros = constant(0, UINT8).broadcast_to(scales.shape)
        words = derived(recipes.pack_bits, integers, bits, like=spec)
        return cls(words, bits, block, scales, zeros)

    @classmethod
    def of_bytes(
        cls, rows: Array, bits: int, block: int, scales: Array, zeros: Array | None
    ) -> QuantizedMatrix:
        """Wrap matrices that have a row for each column, and one or more values in each byte."""
        (count, length), rows = rows.shape, rows.contiguous()
        needs(length % 4 == 0 == rows.offset % 4)
        words = Array(rows.buffer, INT32, (length // 4, count), (1, length // 4), rows.offset // 4)
        if zeros is not None and zeros.dtype == UINT8:
            spec = ArraySpec(UINT8, (count, zeros.shape[1] * 8 // bits))
            zeros = derived(recipes.unpack_bits, zeros, bits, like=spec)[:, : scales.shape[1]]
        return cls(words, bits, block, scales.transpose(), zeros and zeros.transpose())

    def times(self, a: Array, shape: Ints, epilogue: Epilogue, *, in_bytes: bool = False) -> Array:
        """`a` times the matrix. With `in_bytes`, `a` may be rounded to int8 in short runs."""
        cpu, per_word = target().cpu, 32 // self.bits
        depth, columns = self.words.shape
        a, run, steps = _zero_padded(a, depth * per_word), _LONGEST_RUN, per_word
        if in_bytes and (cpu.byte_products or self.bits < 8):
            run = math.gcd(self.block, a.shape[-1], run if cpu.byte_products else SHORT_SUM)
            a, steps = _in_runs(a, run, self.bits), per_word // 4
        words, arguments, options = self._packed()
        tile = words.tile._replace(rows=4) if cpu.registers == 16 else words.tile
        kernel: Callable[..., None] = kernels.block_matmul
        if surely_equal(math.prod(a.shape[:-1]), 1):
            kernel, options["width"] = kernels.block_matvec, tile.columns
            streams = _STREAMS if cpu.is_intel and tile.held == tile.columns else 1
            tile = tile._replace(rows=1, columns=tile.columns * streams)
        return product(
            a,
            Panels(words.array, tile, steps),
            columns,
            shape,
            epilogue,
            run // per_word,
            *arguments,
            kernel=kernel,
            **options,
        )

    def columns(self, indices: Array, length: int, *, checks_indices: bool = False) -> Array:
        """The first `length` numbers of each column that a vector of indices names, as rows."""
        out, (words, arguments, options) = empty((indices.size, length)), self._packed()
        launch(
            kernels.gather_dequantized,
            [out],
            indices.contiguous(),
            self.words.shape[1],
            words.array,
            words.depth,
            *arguments,
            block=(4, length),
            cycles=4 * out.size,
            may_trap=checks_indices,
            width=words.tile.columns,
            checks_indices=checks_indices,
            **options,
        )
        return out

    def _packed(self) -> tuple[Panels, list[int | Array], dict[str, Any]]:
        """The packed words, and the kernels' last arguments and options. They are the same for
        every use, so that a table of embeddings that is also a weight is stored once."""
        parts = [part for part in (self.words, self.scales, self.zeros) if part]
        needs(all(part.is_constant for part in parts), "its weights are not constant")
        tile = tile_for_weights()
        words, *others = (panels_of(x, tile, may_narrow=x is self.scales) for x in parts)
        arguments = [ceil_div(self.block * self.bits, 32), *(each.array for each in others)]
        return words, arguments, {"bits": self.bits, "half": others[0].tile.narrow}


def _zero_padded(a: Array, depth: int) -> Array:
    """Pad each row with zeros to the length `depth`."""
    if a.shape[-1] == depth:
        return a
    filled = empty((*a.shape[:-1], depth))
    filled[..., : a.shape[-1]], filled[..., a.shape[-1] :] = a, constant(0, np.float32)
    return filled


def _in_runs(a: Array, run: int, bits: int) -> Array:
    rows, count = (
        a.reshape(math.prod(a.shape[:-1]), a.shape[-1]).with_dense_rows(),
        a.shape[-1] // run,
    )
    runs = empty((rows.shape[0], count * (run // 4 + kernels.RUN_TRAILER)), INT32)
    launch(
        kernels.quantize_runs,
        [runs, rows],
        run,
        size=(rows.shape[0], count),
        block=(maximum(1, 4096 // a.shape[-1]), count),
        cycles=a.size,
        bits=bits,
    )
    return runs.reshape(*a.shape[:-1], runs.shape[1])
