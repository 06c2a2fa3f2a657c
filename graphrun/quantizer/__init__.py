"""The smallest model that stays within an error bound. See docs/quantize.md."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping

from graphrun.formats import Source
from graphrun.model import Model
from graphrun.quantizer.run import quantized
from graphrun.validation.given import Inputs, model_for


def quantize(
    model: Model | Source,
    inputs: Inputs = None,
    *,
    to: str,
    max_error: float | None = None,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    progress: Callable[[str, float], object] | None = None,
) -> Model:
    """A copy of `model` in "float16", "int8" or "int4", but for what must keep more precision.

    `max_error` bounds each float output's root mean square error, over its root mean square, on
    `inputs`: a dict of arrays, a list of them, a file or a folder. Inputs that are not given are
    generated from `seed` and `dims`, with a warning. If no smaller model meets the bound, the
    GraphrunError says which bound can be met. `progress` gets a few words and the fraction done.
    """
    source = model_for(model, inputs)
    result = quantized(source, inputs, to, max_error, seed, dims or {}, progress)
    for warning in result.report.warnings:
        warnings.warn(warning, stacklevel=2)
    return result.model
