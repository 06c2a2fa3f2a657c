"""What to tell the user, in words that fit the exporter that made the graph."""

from dataclasses import dataclass

from graphrun.ir import Graph

_COMPARE = (
    "Compare this module's code with these nodes, and export it alone to try changes quickly."
)
_EXPORT_AGAIN = "Export the module as it is now. If nothing changes, the exporter loses `{name}`"
_SIZES = "Take sizes from `x.shape` with no `int()` or `len()` around them, and export again with "
_DYNAMIC_SHAPES = "`torch.onnx.export(..., dynamo=True, dynamic_shapes=...)`"
_EXAMPLE = "Export with an example on which that input matters, such as a mask with padding."


@dataclass(frozen=True)
class Advice:
    """Each remedy for one exporter. Only one that `traces` can lose a condition or a number."""

    traces: bool
    unknown: str
    argument: str
    size: str
    unread_input: str

    @property
    def how(self) -> str:
        """The end of a phrase such as "a size was fixed ..."."""
        return "by tracing" if self.traces else "at export"


_TORCHSCRIPT = Advice(
    traces=True,
    unknown=f"{_COMPARE} Tracing fixes each Python condition and size at what it was on the "
    "example input.",
    argument=f"{_EXPORT_AGAIN}: try `dynamo=True`, or a newer opset.",
    size=f"{_SIZES}those axes marked as free: {_DYNAMIC_SHAPES}.",
    unread_input=_EXAMPLE,
)
_DYNAMO = Advice(
    traces=False,
    unknown=f"{_COMPARE} If `optimize=False` cures it, the exporter's optimizer is at fault.",
    argument=f"{_EXPORT_AGAIN}: try `optimize=False`, a newer opset or a newer onnxscript.",
    size=f"{_SIZES}those axes in `dynamic_shapes`, and an example in which none is 0 or 1.",
    unread_input="Export the module as it is now, with a tensor for that argument.",
)
_OTHER = Advice(
    traces=False,
    unknown=_COMPARE,
    argument=f"{_EXPORT_AGAIN}.",
    size=f"{_SIZES}those axes marked as free.",
    unread_input=_EXAMPLE,
)


def advice_for(graph: Graph) -> Advice:
    """The exporter is told by the nodes' notes and names, which outlast later tools."""
    for node in graph.nodes:
        if node.name.startswith("node_") or any("pkg.torch" in key for key in node.notes.metadata):
            return _DYNAMO
    is_traced = any(node.name.startswith("/") for node in graph.nodes)
    return _TORCHSCRIPT if is_traced or any("onnx::" in name for name in graph.defined) else _OTHER
