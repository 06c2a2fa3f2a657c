"""Complex tensors between real inputs and outputs, and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers import spectra
from graphrun.importers.complex_values import Complex, part_dtype
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.ops import arithmetic
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.convolution import col2im
from graphrun.importers.pytorch.ops.joining import constant_pad
from graphrun.importers.pytorch.ops.table import (
    FUNCTIONS,
    Size,
    aten,
    aten_complex,
)
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType
from graphrun.limits import reserve
from graphrun.ops.portable import scaled, sliced


def _complex(b: Builder, value: Any, dtype: DType) -> Complex:
    """A tensor or a number, real or not, with parts of the precision of `dtype`."""
    part = part_dtype(dtype)
    if isinstance(value, Complex | complex):
        return Complex(c.tensor(b, value.real, part), c.tensor(b, value.imag, part))
    return Complex.of(b, c.tensor(b, value, part))


_UNARY: dict[str, Callable[[Builder, Complex], Any]] = {
    "abs absolute": lambda b, z: z.magnitude(b),
    "angle": lambda b, z: arithmetic.atan2(b, z.imag, z.real),
    "_conj conj_physical _conj_physical": lambda b, z: z.conjugate(),
    "exp": lambda b, z: Complex(*(b.Exp(z.real) * b.emit(op, z.imag) for op in ("Cos", "Sin"))),
    "imag": lambda b, z: z.imag,
    "neg negative": lambda b, z: Complex(-z.real, -z.imag),
    "real": lambda b, z: z.real,
    "view_as_real": lambda b, z: z.pairs(b),
    "view_as_complex": Complex.from_pairs,  # type: ignore[dict-item]
}


def _add_unary(names: str, formula: Callable[[Builder, Complex], Any]) -> None:
    @aten_complex(names)
    def unary(b: Builder, x: Any) -> Any:
        return formula(b, x)


for _item in _UNARY.items():
    _add_unary(*_item)


@aten_complex("complex")
def complex_(b: Builder, real: Var, imag: Var) -> Complex:
    return Complex(c.like(b, real, imag), c.like(b, imag, real))


@aten_complex("polar")
def polar(b: Builder, abs: Var, angle: Var) -> Complex:
    return Complex(abs * b.Cos(angle), abs * b.Sin(angle))


@aten_complex("to _to_copy type_as")
def to(b: Builder, x: Any, dtype: DType, other: Any = None, copy: bool = False) -> Any:
    require(dtype != np.bool_, "it makes a complex tensor bool.")
    return _complex(b, x, dtype) if dtype.kind == "c" else x.real


@aten_complex("sym_size")
def sym_size(b: Builder, x: Any, dim: int) -> Any:
    return FUNCTIONS["aten.sym_size"](b, x.real, dim)


@aten_complex("add")
def add(b: Builder, x: Any, other: Any, dtype: DType, alpha: float = 1) -> Complex:
    x, other = _complex(b, x, dtype), _complex(b, other, dtype)
    return Complex(x.real + scaled(other.real, alpha), x.imag + scaled(other.imag, alpha))


@aten_complex("sub")
def sub(b: Builder, x: Any, other: Any, dtype: DType, alpha: float = 1) -> Complex:
    return add(b, x, other, dtype, -alpha)


@aten_complex("mul")
def mul(b: Builder, x: Any, other: Any, dtype: DType) -> Complex:
    return _complex(b, x, dtype) * _complex(b, other, dtype)


@aten_complex("div")
def div(b: Builder, x: Any, other: Any, dtype: DType) -> Complex:
    return _complex(b, x, dtype) / _complex(b, other, dtype)


def _transform(
    b: Builder, x: Any, kind: str, axes: Sequence[int], lengths: Sequence[Any], exponent: float
) -> Any:
    """A transform such as "irfft", divided by the number of its points to this exponent."""
    if isinstance(x, Var):
        x = Complex.of(b, x if c.is_float(x) else x.astype(np.float32))
    axes = [c.axis_of(x.real, axis) for axis in axes]
    is_inverse, is_hermitian = kind.startswith("i") != ("h" in kind), "h" in kind
    # The Hermitian transforms are the real ones of the conjugate, in the other direction.
    pairs = (x.conjugate() if kind == "hfft" else x).pairs(b)
    gives_real, gives_half = kind in ("irfft", "hfft"), kind in ("rfft", "ihfft")
    points = []
    for axis, length in zip(axes, lengths, strict=True):
        is_last = axis == axes[-1]
        if length is None or (isinstance(length, int) and length < 0):
            length = c.size(b, pairs, axis)
            length = 2 * (length - 1) if gives_real and is_last else length
        points.append(length)
        if gives_real and is_last:
            y = c.moved(
                b, spectra.irfft(b, c.moved(b, pairs, [axis], [-2]), [length]), [-1], [axis]
            )
        else:
            pairs = b.DFT(pairs, length, axis, inverse=is_inverse)
    if gives_half:
        pairs = sliced(b, pairs, axes[-1], 0, c.quotient(b, points[-1], 2) + 1)
    y = y if gives_real else pairs
    if exponent != is_inverse:
        y = y * c.tensor(b, c.product(points), y.dtype) ** (is_inverse - exponent)
    if gives_real:
        return y
    return Complex.from_pairs(b, y).conjugate() if is_hermitian else Complex.from_pairs(b, y)


def _add_transforms(kind: str) -> None:
    @aten(f"fft_{kind}n")
    @aten_complex(f"fft_{kind}n")
    def over_any(
        b: Builder,
        x: Any,
        s: list[Size] | None = None,
        dim: Sequence[int] | None = None,
        norm: Any = None,
    ) -> Any:
        count = len(s) if s else rank_of(x if isinstance(x, Var) else x.real)
        axes = list(range(-count, 0)) if dim is None else dim
        is_divided = (norm == "forward") != kind.startswith("i")
        return _transform(
            b, x, kind, axes, s or [None] * len(axes), 0.5 if norm == "ortho" else is_divided
        )

    @aten(f"fft_{kind}2")
    @aten_complex(f"fft_{kind}2")
    def over_two(
        b: Builder,
        x: Any,
        s: list[Size] | None = None,
        dim: Sequence[int] = (-2, -1),
        norm: Any = None,
    ) -> Any:
        return over_any(b, x, s, dim, norm)

    @aten(f"fft_{kind}")
    @aten_complex(f"fft_{kind}")
    def over_one(b: Builder, x: Any, n: Size = None, dim: int = -1, norm: Any = None) -> Any:
        return over_any(b, x, [n], [dim], norm)


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _add_transforms(_kind)


@aten_complex("_fft_r2c")
def fft_r2c(b: Builder, x: Var, dim: Sequence[int], normalization: int, onesided: bool) -> Complex:
    return _transform(
        b, x, "rfft" if onesided else "fft", dim, [None] * len(dim), normalization / 2
    )


@aten_complex("_fft_c2c")
def fft_c2c(b: Builder, x: Any, dim: Sequence[int], normalization: int, forward: bool) -> Complex:
    return _transform(b, x, "fft" if forward else "ifft", dim, [None] * len(dim), normalization / 2)


@aten_complex("_fft_c2r")
def fft_c2r(b: Builder, x: Any, dim: Sequence[int], normalization: int, last_dim_size: Size) -> Var:
    lengths = [*[None] * (len(dim) - 1), last_dim_size]
    return _transform(b, x, "irfft", dim, lengths, normalization / 2)


def _full_window(b: Builder, window: Var | None, length: int | None, n_fft: int, x: Var) -> Var:
    """In the middle of `n_fft` points."""
    length = length or n_fft
    window = c.full(b, [length], 1, x.dtype) if window is None else window.astype(c.dtype_of(x))
    return constant_pad(b, window, [(n_fft - length) // 2, (n_fft - length + 1) // 2])


@aten("stft")
@aten_complex("stft")
def stft(
    b: Builder,
    x: Var,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Var | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Any:
    window, hop = _full_window(b, window, win_length, n_fft, x), hop_length or n_fft // 4
    bins = n_fft if onesided is False else n_fft // 2 + 1

    def transform(rows: Var) -> tuple[Var, Var]:
        if n_fft.bit_count() == 1:
            pairs = b.STFT(b.Unsqueeze(rows, [2]), hop, window, n_fft, onesided=bins < n_fft)
            z = Complex.from_pairs(b, c.permute(b, pairs, [0, 2, 1, 3]))
            return z.real, z.imag
        # At other lengths, onnxruntime's STFT is slow, and loses the digits of quiet bins.
        reserve([bins, 2, n_fft], 16)
        angles = np.outer(np.arange(bins), np.arange(n_fft)) % n_fft * (-2 * np.pi / n_fft)
        waves = np.concatenate([np.cos(angles), np.sin(angles)])[:, None].astype(c.dtype_of(x))
        parts = b.Conv(b.Unsqueeze(rows, [1]), waves * window, strides=[hop])
        return b.Split(parts, axis=1, num_outputs=2, outputs=2)

    y = Complex(
        *(scaled(z, n_fft**-0.5 if normalized else 1) for z in c.batched(b, 2, transform, x))
    )
    return y if return_complex else y.pairs(b)


@aten_complex("istft")
def istft(
    b: Builder,
    x: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Var | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size = None,
    return_complex: bool = False,
) -> Var:
    require(not return_complex, "its argument 'return_complex' is not supported.")
    window = b.Unsqueeze(_full_window(b, window, win_length, n_fft, x.real), [1])
    frames = _transform(b, x, "irfft", [-2], [n_fft], 0.5 if normalized else 1) * window
    hop, count = hop_length or n_fft // 4, c.size(b, frames, -1)
    whole = (count - 1) * hop + n_fft

    def overlapped(parts: Var) -> Var:
        return b.Squeeze(col2im(b, parts, [1, whole], [1, n_fft], [1], [0], [1, hop]), [-3, -2])

    start = n_fft // 2 * center
    end = whole - start if length is None else start + length
    y, weights = (
        sliced(b, overlapped(z), -1, start, end) for z in (frames, b.Expand(window**2, [count]))
    )
    return constant_pad(b, y / weights, [0, c.most(b, end - whole, 0)])
