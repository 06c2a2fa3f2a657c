"""A run's outputs, in a few lines each."""

import textwrap
from collections.abc import Iterator, Mapping

import numpy as np

from graphrun.cli.terminal import heading, say
from graphrun.errors import printable
from graphrun.formats.tensors.arrays import widened
from graphrun.ir import Tensor, Value, describe

_ELEMENTS_SHOWN, _ITEMS_SHOWN = 120, 4


def show_values(values: Mapping[str, Value]) -> None:
    for name, value in values.items():
        heading(f"{printable(name)}: {describe(value)}")
        for text in _details(value):
            say(textwrap.indent(text, "  "))


def _details(value: Value) -> Iterator[str]:
    if isinstance(value, np.ndarray):
        yield from _tensor_details(widened(value))
    elif isinstance(value, dict):
        shown = list(value.items())[:_ELEMENTS_SHOWN]
        entries = ", ".join(f"{key!r}: {_scalar(item)}" for key, item in shown)
        yield f"{{{entries}{', ...' * (len(value) > len(shown))}}}"
    elif isinstance(value, list):
        for at, item in enumerate(value[:_ITEMS_SHOWN]):
            yield f"[{at}]: {describe(item)}"
            yield from (textwrap.indent(text, "  ") for text in _details(item))
        if len(value) > _ITEMS_SHOWN:
            yield f"and {len(value) - _ITEMS_SHOWN:,} more"


def _scalar(item: Value) -> str:
    if isinstance(item, float | np.floating):
        return f"{item:.7g}"
    return repr(item) if isinstance(item, str) else str(item)


def _tensor_details(array: Tensor) -> Iterator[str]:
    if array.size <= _ELEMENTS_SHOWN:
        yield np.array2string(array, max_line_width=98, separator=", ")
        return
    if array.dtype.kind in "biuf":
        yield _statistics(array)
    yield np.array2string(array.reshape(-1), 98, precision=6, separator=", ", threshold=0)


def _statistics(array: Tensor) -> str:
    if array.dtype.kind == "b":
        return f"{np.count_nonzero(array):,} of {array.size:,} are true"
    is_finite = np.isfinite(array)
    finite = array if is_finite.all() else array[is_finite]
    parts = []
    if finite.size:
        style = "d" if array.dtype.kind in "iu" else ".6g"
        with np.errstate(all="ignore"):
            mean = finite.mean(dtype=np.float64)
        parts += [f"min {finite.min():{style}}", f"mean {mean:.6g}", f"max {finite.max():{style}}"]
    odd = {"NaN": np.count_nonzero(np.isnan(array)), "infinite": np.count_nonzero(np.isinf(array))}
    return ", ".join(parts + [f"{count:,} {kind}" for kind, count in odd.items() if count])
