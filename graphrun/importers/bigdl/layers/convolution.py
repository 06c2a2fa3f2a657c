"""Convolutions: plain, dilated, separable, transposed, and with weights that are not shared."""

import numpy as np

from graphrun.errors import require
from graphrun.importers import windows
from graphrun.importers.bigdl.layers.images import layout_of, on_images, per_axis, window_of
from graphrun.importers.bigdl.network import Network, layer, table_layer
from graphrun.importers.converter import fixed, sizes
from graphrun.importers.source import SourceNode
from graphrun.ir import Tensor
from graphrun.ir.builder import Var
from graphrun.limits import reserve


@layer(
    *("SpatialConvolution", "SpatialShareConvolution", "SpatialDilatedConvolution"),
    "VolumetricConvolution",
)
def convolution(
    b: Network,
    x: Var,
    *,
    node: SourceNode,
    parameters: list[Tensor],
    nOutputPlane: int,
    nGroup: int = 1,
    withBias: bool = True,
) -> Var:
    window, weight, layout = window_of(node), parameters[0], layout_of(node)
    require(window.padding != "SAME" or not window.dilations, "its padding is negative")
    if layout == "NHWC":
        weight = weight.reshape(*window.kernel, -1, nOutputPlane).transpose(3, 2, 0, 1)
    kernels = b.constant(weight.reshape(nOutputPlane, -1, *window.kernel))
    bias = b.constant(parameters[1]) if withBias else None

    def convolved(x: Var) -> Var:
        return windows.conv(b, x, kernels, bias, window, nGroup)

    return on_images(b, x, convolved, layout, len(window.kernel))


@layer("SpatialSeparableConvolution")
def separable(
    b: Network, x: Var, *, node: SourceNode, parameters: list[Tensor], hasBias: bool
) -> Var:
    depth, point, bias = parameters
    kernel = per_axis(node, "k")  # The weight is shaped [kW, kH], but read as [kH, kW].
    if layout_of(node) == "NHWC":
        depth = depth.reshape(*kernel, *depth.shape[2:]).transpose(2, 3, 0, 1)
        point = point.transpose(3, 2, 0, 1)
    else:
        depth = depth.swapaxes(0, 1)
    kernels = b.constant(depth.reshape(-1, 1, *kernel))

    def convolved(x: Var) -> Var:
        spread = windows.conv(b, x, kernels, None, window_of(node), len(depth))
        return b.Conv(spread, point, bias if hasBias else None)

    return on_images(b, x, convolved, layout_of(node))


@table_layer("tf.Conv2D", "ops.DepthwiseConv2D")
def convolution_by_input(b: Network, x: Var, weight: Var, *, node: SourceNode) -> Var:
    require(layout_of(node) == "NHWC", "only its NHWC form is supported")
    *kernel, channels, _ = sizes(b, weight)
    window, groups = window_of(node, kernel), channels if "Depthwise" in node.op else 1
    grouped = b.Reshape(weight, [*kernel, channels // groups, -1])
    kernels = b.Transpose(grouped, perm=[3, 2, 0, 1])
    return on_images(b, x, lambda x: windows.conv(b, x, kernels, None, window, groups), "NHWC")


@layer("SpatialFullConvolution")
def transposed_2d(b: Network, x: Var, *, parameters: list[Tensor], intParams: list[int]) -> Var:
    return _transposed(b, x, parameters, *(intParams[at : at + 2][::-1] for at in (4, 6, 8)))


@layer("VolumetricFullConvolution")
def transposed_3d(b: Network, x: Var, *, node: SourceNode, parameters: list[Tensor]) -> Var:
    kernel, *settings = (per_axis(node, prefix) for prefix in ("k", "d", "pad", "adj"))
    require(
        all(each[-2] == each[-1] for each in (kernel, *settings, x.shape or ())),
        "BigDL mixes up its height and width, so they must be equal in the input and the window",
    )
    return _transposed(b, x, parameters, *settings)


def _transposed(b: Network, x: Var, parameters: list[Tensor], *settings: list[int]) -> Var:
    (grouped, *bias), (strides, pads, extra) = parameters, settings
    require(min(pads) >= 0, "its padding is negative")
    weight = grouped.reshape(-1, *grouped.shape[2:])
    window = {"group": len(grouped), "strides": strides, "pads": pads * 2, "output_padding": extra}
    return on_images(b, x, lambda x: b.ConvTranspose(x, weight, *bias, **window), axes=len(extra))


@layer("TemporalConvolution")
def temporal(b: Network, x: Var, *, parameters: list[Tensor], kernelW: int, strideW: int) -> Var:
    flat, bias = parameters
    weight = flat.reshape(len(flat), kernelW, -1).swapaxes(1, 2)
    return on_images(b, x, lambda x: b.Conv(x, weight, bias, strides=[strideW]), "NHWC", 1)


@layer("LocallyConnected1D", "LocallyConnected2D")
def locally_connected(
    b: Network, x: Var, *, node: SourceNode, parameters: list[Tensor], withBias: bool = True
) -> Var:
    """Multiply each patch by its own matrix. One-hot kernels lay out the patches."""
    kernel, (places, outputs, inputs) = per_axis(node, "kernel"), parameters[0].shape
    layout = "NHWC" if len(kernel) == 1 else layout_of(node)
    weight, area = parameters[0], int(np.prod(kernel))
    if layout == "NHWC":
        weight = weight.reshape(places, outputs, area, -1).swapaxes(2, 3)
    bias = parameters[1].copy() if withBias else np.zeros((places, outputs), weight.dtype)
    if len(kernel) == 1:
        bias[-1] = 0  # BigDL's loop stops one frame short, in training too.
    bias = bias.T if layout == "NHWC" else bias.reshape(outputs, places)
    weight, channels = weight.reshape(places, outputs, inputs), inputs // area
    reserve([inputs, area], weight.itemsize)
    picks = np.tile(np.eye(area, dtype=weight.dtype), (channels, 1)).reshape(inputs, 1, *kernel)

    def connected(x: Var) -> Var:
        patches = windows.conv(b, x, b.constant(picks), None, window_of(node), channels)
        y = b.Einsum(b.Reshape(patches, [0, inputs, places]), weight, equation="nip,poi->nop")
        return b.Reshape(y + bias, [0, outputs, *sizes(b, patches)[2:]])

    return on_images(b, x, connected, layout, len(kernel))


@layer("SpatialConvolutionMap")
def mapped(
    b: Network, x: Var, *, node: SourceNode, parameters: list[Tensor], connTable: Tensor
) -> Var:
    """Convolve the planes that the rows of `connTable` join. BigDL ignores the padding."""
    (kernels, bias), strides = parameters, per_axis(node, "d")
    require(strides[0] == strides[1], "BigDL mixes up its strides, so they must be equal")
    sources, targets = connTable.astype(np.int64).T - 1
    shape = (len(bias), int(sources.max()) + 1, *kernels.shape[1:])
    reserve(shape, kernels.itemsize)
    np.add.at(weight := np.zeros(shape, kernels.dtype), (targets, sources), kernels)
    return on_images(b, x, lambda x: b.Conv(x, weight, bias, strides=strides))


@table_layer("tf.Conv3D")
def convolution_3d_by_input(b: Network, x: Var, weight: Var, *, node: SourceNode) -> Var:
    window = window_of(node, sizes(b, weight)[:3])
    kernels = b.Transpose(weight, perm=[4, 3, 0, 1, 2])
    return on_images(b, x, lambda x: windows.conv(b, x, kernels, None, window), layout_of(node), 3)


@table_layer("tf.Conv2DTranspose")
def transposed_by_input(b: Network, shape: Var, weight: Var, x: Var, *, node: SourceNode) -> Var:
    require(layout_of(node) == "NHWC", "only its NHWC form is supported")
    window, space = window_of(node, sizes(b, weight)[:2]), fixed(shape, "shape").ravel()[1:3]
    kernels = b.Transpose(weight, perm=[3, 2, 0, 1])

    def convolved(x: Var) -> Var:
        return windows.conv_transpose(b, x, kernels, None, window, space.tolist())

    return on_images(b, x, convolved, "NHWC")
