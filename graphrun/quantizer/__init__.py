"""Find the smallest model that keeps a model's answers. See docs/quantize.md."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping

from graphrun.arguments import as_flag, as_instance, as_integer
from graphrun.errors import require
from graphrun.formats import Source
from graphrun.formats.storage.options import PerChannel, scaling_images
from graphrun.model import Model
from graphrun.quantizer.bounds import Bounds, Metric
from graphrun.quantizer.clock import Clock
from graphrun.quantizer.run import Generation, quantized
from graphrun.validation.given import Inputs, model_for


def quantize(
    model: Model | Source,
    inputs: Inputs = None,
    *,
    to: str,
    max_error: float | None = None,
    min_agreement: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    time_budget: float | None = None,
    random: bool = False,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    normalize: str | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    progress: Callable[[str, float], object] | None = None,
) -> Model:
    """A copy of `model` in "float16", "int8" or "int4", but for what must keep more precision.

    `inputs` are real samples: a dict of arrays, a list of them, a file or a folder. `normalize`, or
    `mean` and `std`, scale images. With `random`, missing inputs are made from `seed` and `dims`.

    `min_agreement` is the share of predictions that must stay the same. `max_error` bounds each
    output's relative error on each input. `metric` gets a model's `run` and returns a score, of
    which at most `max_drop` may be lost. If the bounds cannot be met, a GraphrunError says what
    can be.

    After `time_budget` seconds, the best model so far is returned. `progress` gets a few words,
    with the time left, and the fraction done.
    """
    clock = Clock(time_budget, progress)
    bounds = Bounds(to, max_error, min_agreement, metric, max_drop)
    if max_error is not None:
        require(
            max_error < 1,
            f"max_error={max_error:g} would allow an error of {max_error:.0%}. For {max_error:g}%, "
            f"give {max_error / 100:g}.",
        )
    sizes = as_instance("dims", dims or {}, Mapping, "a dict of sizes")  # type: ignore[type-abstract]
    sizes = {name: as_integer(f"dims[{name!r}]", size) for name, size in sizes.items()}
    generation = Generation(as_flag("random", random), as_integer("seed", seed), sizes)
    with scaling_images(normalize, mean, std):
        source = model_for(model, inputs)
        result = quantized(source, inputs, bounds, generation, clock)
    for warning in result.report.warnings:
        warnings.warn(warning, stacklevel=2)
    return result.model
