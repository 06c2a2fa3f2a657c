"""The ops of ai.onnx.ml, other than tree ensembles."""

from collections.abc import Sequence

from graphrun.compiler.lowering.arrays import Array, apply, constant
from graphrun.compiler.lowering.launches import FLOAT, needs
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.kernels import formulas


@rule("ai.onnx.ml.Scaler")
def scaler(x: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    needs(x.dtype == FLOAT and x.ndim in (1, 2) and len(offset) == len(scale) in (1, x.shape[-1]))
    return apply(formulas.rescale, x, constant(offset, FLOAT), constant(scale, FLOAT))
