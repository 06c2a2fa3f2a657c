"""The block formats of GGUF files.

Each decoder takes a matrix with the bytes of one block in each row, and gives a matrix of float32
with that block's values. gguf_codebooks.npz holds the ggml authors' tables for the IQ formats, one
int8 matrix each, under the licence beside it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import TypeAlias

import ml_dtypes
import numpy as np

from graphrun.ir import Tensor

Decoder: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class BlockFormat:
    values: int
    size: int
    decode: Decoder


FORMATS: dict[str, BlockFormat] = {}

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


def _format(values: int, size: int) -> Callable[[Decoder], Decoder]:
    def register(decode: Decoder) -> Decoder:
        FORMATS[f"gguf:{decode.__name__}"] = BlockFormat(values, size, decode)
        return decode

    return register


def _view(columns: Tensor, dtype: str) -> Tensor:
    return np.ascontiguousarray(columns).view(dtype)


def _half(blocks: Tensor, at: int = 0) -> Tensor:
    return _view(blocks[:, at : at + 2], "<f2").astype(np.float32)


def _fields(words: Tensor, bits: int, run: int = 1, count: int | None = None) -> Tensor:
    """The words cut into fields of `bits`, low ones first. Each word holds `count` of them.

    Each `run` of words gives all its first fields, then all its second ones, and so on.
    """
    shifts = bits * np.arange(count or 8 * words.itemsize // bits, dtype=words.dtype)
    fields = (words.reshape(len(words), -1, 1, run) >> shifts[:, None]) & (2**bits - 1)
    return fields.reshape(len(words), -1).astype(np.int16)


def _scaled(scale: Tensor, *factors: Tensor) -> Tensor:
    """The product, in order. Each column so far serves an equal stretch of the next factor."""
    for factor in factors:
        stretches = factor.astype(np.float32).reshape(*scale.shape, -1)
        scale = (scale[..., None] * stretches).reshape(len(scale), -1)
    return scale


@_format(32, 18)
def q4_0(blocks: Tensor) -> Tensor:
    return _scaled(_half(blocks), _fields(blocks[:, 2:], 4, 16) - 8)


@_format(32, 20)
def q4_1(blocks: Tensor) -> Tensor:
    return _scaled(_half(blocks), _fields(blocks[:, 4:], 4, 16)) + _half(blocks, 2)


def _five_bit_quants(columns: Tensor) -> Tensor:
    return _fields(columns[:, :4], 1) << 4 | _fields(columns[:, 4:], 4, 16)


@_format(32, 22)
def q5_0(blocks: Tensor) -> Tensor:
    return _scaled(_half(blocks), _five_bit_quants(blocks[:, 2:]) - 16)


@_format(32, 24)
def q5_1(blocks: Tensor) -> Tensor:
    return _scaled(_half(blocks), _five_bit_quants(blocks[:, 4:])) + _half(blocks, 2)


@_format(32, 34)
def q8_0(blocks: Tensor) -> Tensor:
    return _scaled(_half(blocks), _view(blocks[:, 2:], "i1"))


@_format(32, 36)
def q8_1(blocks: Tensor) -> Tensor:
    return _scaled(_half(blocks), _view(blocks[:, 4:], "i1"))


@_format(256, 292)
def q8_k(blocks: Tensor) -> Tensor:
    return _scaled(_view(blocks[:, :4], "<f4"), _view(blocks[:, 4:260], "i1"))


@_format(128, 18)
def q1_0(blocks: Tensor) -> Tensor:
    return _scaled(_half(blocks), 2 * _fields(blocks[:, 2:], 1) - 1)


@_format(64, 18)
def q2_0(blocks: Tensor) -> Tensor:
    return _scaled(_half(blocks), _fields(blocks[:, 2:], 2) - 1)


@_format(256, 84)
def q2_k(blocks: Tensor) -> Tensor:
    values = _scaled(_half(blocks, 80), blocks[:, :16] & 15, _fields(blocks[:, 16:80], 2, 32))
    return values - _scaled(_half(blocks, 82), blocks[:, :16] >> 4).repeat(16, axis=1)


@_format(256, 110)
def q3_k(blocks: Tensor) -> Tensor:
    quants = _fields(blocks[:, :32], 1, 32) << 2 | _fields(blocks[:, 32:96], 2, 32)
    scales = _fields(blocks[:, 104:108], 2, 4) << 4 | _fields(blocks[:, 96:104], 4, 8)
    return _scaled(_half(blocks, 108), scales - 32, quants - 4)


def _with_six_bit_ranges(blocks: Tensor, quants: Tensor) -> Tensor:
    """Dequantize eight sub-blocks, whose 6-bit scales and minima are in twelve bytes."""
    first_scales, first_minima, rest = np.hsplit(blocks[:, 4:16], 3)
    scales = np.hstack([first_scales & 63, first_scales >> 6 << 4 | rest & 15])
    minima = np.hstack([first_minima & 63, first_minima >> 6 << 4 | rest >> 4])
    offsets = _scaled(_half(blocks, 2), minima).repeat(32, axis=1)
    return _scaled(_half(blocks), scales, quants) - offsets


@_format(256, 144)
def q4_k(blocks: Tensor) -> Tensor:
    return _with_six_bit_ranges(blocks, _fields(blocks[:, 16:], 4, 32))


@_format(256, 176)
def q5_k(blocks: Tensor) -> Tensor:
    quants = _fields(blocks[:, 16:48], 1, 32) << 4 | _fields(blocks[:, 48:], 4, 32)
    return _with_six_bit_ranges(blocks, quants)


@_format(256, 210)
def q6_k(blocks: Tensor) -> Tensor:
    quants = _fields(blocks[:, 128:192], 2, 32) << 4 | _fields(blocks[:, :128], 4, 64)
    return _scaled(_half(blocks, 208), _view(blocks[:, 192:208], "i1"), quants - 32)


def _trits(columns: Tensor, count: int) -> Tensor:
    """Unpack ternary values: each byte is a fraction of 256, and they are its base-3 digits."""
    fractions = np.hstack([columns * np.uint8(3**place) for place in range(count)])
    return fractions.astype(np.int16) * 3 >> 8


@_format(256, 54)
def tq1_0(blocks: Tensor) -> Tensor:
    parts = _trits(blocks[:, :32], 5), _trits(blocks[:, 32:48], 5), _trits(blocks[:, 48:52], 4)
    return _scaled(_half(blocks, 52), np.hstack(parts) - 1)


@_format(256, 66)
def tq2_0(blocks: Tensor) -> Tensor:
    return _scaled(_half(blocks, 64), _fields(blocks[:, :64], 2, 32) - 1)


@_format(32, 17)
def mxfp4(blocks: Tensor) -> Tensor:
    halved_scale = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return _scaled(halved_scale, _DOUBLED_FLOAT4[_fields(blocks[:, 1:], 4, 16)])


@_format(64, 36)
def nvfp4(blocks: Tensor) -> Tensor:
    """The scales are float8 with no sign. Of its two NaN patterns, 127 is 0 and 255 is 480."""
    scales = (blocks[:, :4] & 127).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    scales[blocks[:, :4] == 127], scales[blocks[:, :4] == 255] = 0, 480
    return _scaled(scales / 2, _DOUBLED_FLOAT4[_fields(blocks[:, 4:], 4, 8)])


@_format(32, 18)
def iq4_nl(blocks: Tensor) -> Tensor:
    return _scaled(_half(blocks), _NONLINEAR[_fields(blocks[:, 2:], 4, 16)])


@_format(256, 136)
def iq4_xs(blocks: Tensor) -> Tensor:
    scales = _fields(blocks[:, 2:4], 2) << 4 | _fields(blocks[:, 4:8], 4)
    return _scaled(_half(blocks), scales - 32, _NONLINEAR[_fields(blocks[:, 8:], 4, 16)])


@cache
def _codebook(name: str) -> Tensor:
    with files(__package__).joinpath("gguf_codebooks.npz").open("rb") as file:
        return np.load(file)[name]


def _signed_entries(codebook: str, indices: Tensor, sign_bytes: Tensor) -> Tensor:
    magnitudes = _codebook(codebook)[indices].reshape(len(indices), -1)
    return magnitudes * (1 - 2 * _fields(sign_bytes, 1))


def _with_parity(seven_signs: Tensor) -> Tensor:
    """Add the eighth sign, which is not stored: it makes the number of minuses even."""
    signs = seven_signs.astype(np.uint8)
    return signs | np.bitwise_count(signs) << 7


@_format(256, 66)
def iq2_xxs(blocks: Tensor) -> Tensor:
    words = _view(blocks[:, 2:], "<u4")
    indices, extras = _fields(words[:, ::2], 8), words[:, 1::2]
    entries = _signed_entries("iq2_xxs", indices, _with_parity(_fields(extras, 7)))
    return _scaled(_half(blocks), ((extras >> 28) + 0.5) / 4, entries)


@_format(256, 74)
def iq2_xs(blocks: Tensor) -> Tensor:
    words = _view(blocks[:, 2:66], "<u2")
    entries = _signed_entries("iq2_xs", words & 511, _with_parity(words >> 9))
    return _scaled(_half(blocks), (_fields(blocks[:, 66:], 4) + 0.5) / 4, entries)


@_format(256, 82)
def iq2_s(blocks: Tensor) -> Tensor:
    indices = _fields(blocks[:, 66:74], 2) << 8 | blocks[:, 2:34]
    entries = _signed_entries("iq2_s", indices, blocks[:, 34:66])
    return _scaled(_half(blocks), (_fields(blocks[:, 74:], 4) + 0.5) / 4, entries)


@_format(256, 98)
def iq3_xxs(blocks: Tensor) -> Tensor:
    extras = _view(blocks[:, 66:], "<u4")
    entries = _signed_entries("iq3_xxs", blocks[:, 2:66], _with_parity(_fields(extras, 7)))
    return _scaled(_half(blocks), ((extras >> 28) + 0.5) / 2, entries)


@_format(256, 110)
def iq3_s(blocks: Tensor) -> Tensor:
    indices = _fields(blocks[:, 66:74], 1) << 8 | blocks[:, 2:66]
    entries = _signed_entries("iq3_s", indices, blocks[:, 74:106])
    return _scaled(_half(blocks), 2 * _fields(blocks[:, 106:], 4) + 1, entries)


def _shifted_entries(indices: Tensor, shifts_down: Tensor) -> Tensor:
    """Entries of -1, 0 and 1, each moved by an eighth."""
    shifts = np.where(shifts_down, np.float32(-0.125), np.float32(0.125))
    return _codebook("iq1_s")[indices] + shifts[..., None]


@_format(256, 50)
def iq1_s(blocks: Tensor) -> Tensor:
    words = _view(blocks[:, 34:], "<u2")
    indices = _fields(words, 3, count=4) << 8 | blocks[:, 2:34]
    entries = _shifted_entries(indices, (words >> 15).repeat(4, axis=1))
    return _scaled(_half(blocks), 2 * (words >> 12 & 7) + 1, entries)


@_format(256, 56)
def iq1_m(blocks: Tensor) -> Tensor:
    """The block's float16 scale is spread over the top four bits of four words."""
    extras, words = _fields(blocks[:, 32:48], 4), _view(blocks[:, 48:], "<u2")
    scale_bytes = (words[:, ::2] >> 12 | words[:, 1::2] >> 12 << 4).astype(np.uint8)
    entries = _shifted_entries((extras & 7) << 8 | blocks[:, :32], extras >> 3)
    return _scaled(_half(scale_bytes), 2 * _fields(words, 3, count=4) + 1, entries)
