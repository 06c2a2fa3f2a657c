"""Finds the values that serve as another op's sizes, pads, bounds or scales."""

from graphrun.ir import Graph

# The first input from which on an op takes such values.
_FIRST = {"ConstantOfShape": 0} | dict.fromkeys(
    (
        "AffineGrid",
        "CenterCropPad",
        "Expand",
        "Pad",
        "Reshape",
        "Resize",
        "Slice",
        "Split",
        "Tile",
        "Upsample",
    ),
    1,
)
_PASSING = frozenset(
    {"Cast", "Concat", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)


def size_operands(graph: Graph) -> set[str]:
    """Return their names, and those of the values that are only rearranged to make them."""
    names: set[str] = set()
    for node in reversed(list(graph.all_nodes())):
        if node.full_op in _FIRST:
            names.update(node.inputs[_FIRST[node.full_op] :])
        if node.full_op in _PASSING and not names.isdisjoint(node.outputs):
            names.update(node.inputs)
    return names
