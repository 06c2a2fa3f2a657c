"""Dense layers, embeddings, masking, and the layers that act only in training."""

from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import Converter, rank_of, sizes
from graphrun.importers.keras.config import Release, dtype_named
from graphrun.importers.keras.layers.activations import activate
from graphrun.importers.keras.layers.masks import across_steps, mask_of, with_mask
from graphrun.importers.keras.layers.table import Floats, Weights, cast_like, layer, shape_of
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS

IDENTITIES = (
    *("Identity", "Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
    *("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", "ActivityRegularization"),
)


@layer("InputLayer")
@layer.keeps_mask
def nested_input(
    b: Builder, x: Var, *, dtype: Any = None, batch_shape: Any = None, batch_input_shape: Any = None
) -> Var:
    """Fit a value to a nested model's input. Keras adds or drops a last axis of size 1."""
    shape = batch_shape or batch_input_shape
    if isinstance(shape, list) and len(shape) == rank_of(x) + 1 and shape[-1] == 1:
        x = b.Unsqueeze(x, [-1])
    elif isinstance(shape, list) and len(shape) == rank_of(x) - 1 and sizes(b, x)[-1] == 1:
        x = b.Squeeze(x, [-1])
    wanted = dtype_named(dtype or "float32")
    return x if wanted in FLOATS and x.dtype in FLOATS else x.astype(wanted)


@layer(*IDENTITIES)
@layer.keeps_mask
def identity(b: Builder, inputs: Var, *, _training_settings: None = None) -> Var:
    return inputs


@layer("Dense")
@layer.keeps_mask
def dense(
    b: Converter,
    inputs: Floats,
    *,
    units: int,
    activation: Any,
    use_bias: bool,
    weights: Weights,
    version: int,
) -> Var:
    require(shape_of(weights["kernel"], 2)[1] == units, f"its kernel is not for {units} units.")
    y = inputs @ weights["kernel"]
    return activate(b, y + weights["bias"] if use_bias else y, activation, version)


@layer("EinsumDense")
def einsum_dense(
    b: Converter,
    inputs: Floats,
    *,
    equation: str,
    output_shape: Any,
    bias_axes: str | None = None,
    activation: Any = None,
    weights: Weights,
    version: int,
) -> Var:
    """The kernel's shape already holds the `output_shape`."""
    y = b.Einsum(inputs, weights["kernel"], equation=equation)
    if bias_axes:
        # Keras shapes the bias to broadcast, but for the axes of a trailing ellipsis.
        bias, result = weights["bias"], equation.partition("->")[2]
        if result.endswith("..."):
            first = min(result.find(axis) for axis in bias_axes)
            missing = rank_of(y) - first - rank_of(bias)
            bias = b.Reshape(bias, [*shape_of(bias), *[1] * missing])
        y += bias
    return activate(b, y, activation, version)


@layer("Embedding")
def embedding(
    b: Builder, inputs: Var, *, output_dim: int, mask_zero: bool, weights: Weights
) -> Var:
    table = weights["embeddings"]
    require(shape_of(table, 2)[1] == output_dim, f"its table does not have {output_dim} columns.")
    y = b.Gather(table, inputs if inputs.dtype == np.int32 else inputs.astype(np.int64))
    return with_mask(y, ~b.Equal(inputs, 0) if mask_zero else None)


@layer("Masking")
def masking(b: Builder, inputs: Var, *, mask_value: float) -> Var:
    differs = ~b.Equal(inputs, cast_like(b, b.constant(mask_value, np.float64), inputs))
    mask = arrays.reduce(b, "ReduceMax", differs, b.constant([-1]), keep=False)
    zero = b.constant(0, inputs.dtype)
    return with_mask(arrays.select(b, b.Unsqueeze(mask, [-1]), inputs, zero), mask)


@layer("TimeDistributed")
def time_distributed(b: Converter, inputs: Var, *, layer: Any, release: Release) -> Var:
    """Run the wrapped layer once, with the steps folded into the batch."""
    require(rank_of(inputs) > 1, "its input has no axis of steps.")
    leading, mask = sizes(b, inputs, [0, 1]), mask_of(inputs)

    def folded(x: Var) -> Var:
        return arrays.reshape(b, x, [-1, *sizes(b, x)[2:]])

    def unfolded(y: Var) -> Var:
        return arrays.reshape(b, y, [*leading, *sizes(b, y)[1:]])

    # A mask of the steps themselves means nothing within one step.
    inner_mask = folded(mask) if mask is not None and rank_of(mask) > 2 else None
    (y,) = b.inline(layer, with_mask(folded(inputs), inner_mask))
    if release[0] == 3:
        return across_steps(unfolded(y), mask, release)
    if (made := mask_of(y)) is not None:
        return with_mask(unfolded(y), unfolded(made))
    if mask is not None:
        mask = arrays.reduce(
            b, "ReduceMax", mask, b.constant([*range(2, rank_of(mask))], int), False
        )
    return with_mask(unfolded(y), mask)


@layer("SpectralNormalization")
def spectral_normalization(b: Converter, inputs: Var, *, layer: Any, power_iterations: int) -> Var:
    """Training has already normalized the kernel."""
    return with_mask(b.apply(layer, inputs), None)


# The layers that keras.applications defines for ConvNeXt and InceptionResNetV2.


@layer("LayerScale")
def layer_scale(
    b: Builder, x: Floats, *, init_values: float, projection_dim: int, weights: Weights
) -> Var:
    return x * weights["gamma"]


@layer("StochasticDepth")
def stochastic_depth(b: Builder, x: Var, *, drop_path_rate: float) -> Var:
    return x


@layer("CustomScaleLayer")
def scaled_residual(b: Builder, inputs: list[Floats], *, scale: float) -> Var:
    require(len(inputs) == 2, "it takes two inputs.")
    return inputs[0] + inputs[1] * scale
