"""Pooling and resizing."""

import math

import numpy as np

from graphrun.errors import require
from graphrun.importers import windows
from graphrun.importers.bigdl.layers.images import layout_of, on_images, window_of
from graphrun.importers.bigdl.network import Network, layer, table_layer
from graphrun.importers.converter import fixed, sizes
from graphrun.importers.source import SourceNode
from graphrun.importers.windows import Window
from graphrun.ir.builder import Var


@layer("SpatialMaxPooling", "VolumetricMaxPooling")
def max_pooling(
    b: Network, x: Var, *, node: SourceNode, ceil_mode: bool = False, ceilMode: bool = False
) -> Var:
    window = window_of(node)
    rounds_up = (ceil_mode or ceilMode) and window.padding != "SAME"

    def pooled(x: Var) -> Var:
        return windows.max_pool(b, x, window, rounds_up=rounds_up)

    return on_images(b, x, pooled, layout_of(node), len(window.kernel))


@layer("SpatialAveragePooling", "VolumetricAveragePooling")
def average_pooling(
    b: Network,
    x: Var,
    *,
    node: SourceNode,
    ceilMode: bool,
    countIncludePad: bool,
    globalPooling: bool = False,
    divide: bool = True,
) -> Var:
    window = window_of(node)
    rounds_up = ceilMode and window.padding != "SAME"
    require(divide or not globalPooling, "a global pool that does not divide is not supported")

    def pooled(x: Var) -> Var:
        if globalPooling:
            return b.GlobalAveragePool(x)
        return windows.average_pool(
            b, x, window, counts_padding=countIncludePad, rounds_up=rounds_up
        )

    y = on_images(b, x, pooled, layout_of(node), len(window.kernel))
    return y if divide else y * math.prod(window.kernel)


@layer("TemporalMaxPooling")
def temporal_max_pooling(b: Network, x: Var, *, kW: int, dW: int) -> Var:
    window = Window([kW], [kW if dW == -1 else dW])
    return on_images(b, x, lambda x: windows.max_pool(b, x, window), "NHWC", 1)


@layer("tf.MaxPool")
def tf_max_pool(
    b: Network, x: Var, *, ksize: list[int], strides: list[int], padding: str, format: str
) -> Var:
    space = slice(1, 3) if format == "NHWC" else slice(2, 4)
    window = Window(ksize[space], strides[space], None, "SAME" if padding == "SAME" else "VALID")
    return on_images(b, x, lambda x: windows.max_pool(b, x, window), format)


@layer("ResizeBilinear")
def resize(
    b: Network,
    x: Var,
    *,
    outputHeight: int,
    outputWidth: int,
    alignCorners: bool,
    dataFormat: str = "NHWC",
) -> Var:
    def resized(x: Var) -> Var:
        mapping = "align_corners" if alignCorners else "asymmetric"
        shape = [*sizes(b, x)[:2], outputHeight, outputWidth]
        return b.Resize(x, None, None, shape, mode="linear", coordinate_transformation_mode=mapping)

    return on_images(b, x, resized, dataFormat)


@table_layer("ops.ResizeBilinearOps")
def resize_by_input(b: Network, x: Var, size: Var, *, alignCorner: bool) -> Var:
    height, width = map(int, fixed(size, "size"))
    return resize(b, x, outputHeight=height, outputWidth=width, alignCorners=alignCorner)


@layer("UpSampling2D", "UpSampling3D")
def upsample(b: Network, x: Var, *, size: list[int], format: str = "NCHW") -> Var:
    def repeated(x: Var) -> Var:
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return b.Resize(x, None, np.array([1, 1, *size], np.float32), **nearest)

    return on_images(b, x, repeated, format, len(size))


@layer("UpSampling1D")
def upsample_steps(b: Network, x: Var, *, length: int) -> Var:
    return upsample(b, x, size=[length], format="NHWC")
