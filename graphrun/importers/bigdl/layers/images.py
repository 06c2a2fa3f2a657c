"""What the layers on images share: their layout, and their windows."""

from collections.abc import Callable

from graphrun.errors import require
from graphrun.importers.bigdl.network import Network
from graphrun.importers.converter import rank_of
from graphrun.importers.layout import channels_first, channels_last
from graphrun.importers.source import SourceNode
from graphrun.importers.windows import Window
from graphrun.ir.builder import Var

_SAME = -1


def on_images(
    b: Network, x: Var, apply: Callable[[Var], Var], layout: str = "NCHW", axes: int = 2
) -> Var:
    """Call `apply` on a batch with its channels first, and restore the layout of `x`."""
    rank, is_last = rank_of(x), layout.upper() == "NHWC"
    require(rank in (axes + 1, axes + 2), f"its input has rank {rank}, not {axes + 2}")
    batch = x if rank == axes + 2 else b.Unsqueeze(x, [0])
    y = channels_last(b, apply(channels_first(b, batch))) if is_last else apply(batch)
    return y if rank == axes + 2 else b.Squeeze(y, [0])


def per_axis(node: SourceNode, *prefixes: str) -> list[int]:
    """Attributes such as kT, kH and kW, in ONNX's order. Layers differ in their prefixes."""
    names = (prefix + axis for axis in "THW" for prefix in prefixes)
    return [node.attributes[name] for name in names if name in node.attributes]


def window_of(node: SourceNode, kernel: list[int] | None = None) -> Window:
    kernel = kernel or per_axis(node, "k", "kernel")
    pads = per_axis(node, "p", "pad") or [0] * len(kernel)
    strides, dilations = per_axis(node, "d", "s", "stride"), per_axis(node, "dilation") or None
    return Window(kernel, strides, dilations, "SAME" if _SAME in pads else [(n, n) for n in pads])


def layout_of(node: SourceNode) -> str:
    return node.attributes.get("format") or node.attributes.get("dataFormat") or "NCHW"
