"""SpaceToBatch and BatchToSpace, and the dilated convolution that TensorFlow writes with them.

A plain convolution between the two is a dilated one of the padded image. The nodes that were built
between them are then built again on that image. The old ones stay, in case `--output` names one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphrun.importers import arrays
from graphrun.importers.converter import Converter, fixed, rank_of
from graphrun.importers.slicing import int64
from graphrun.ir import Node
from graphrun.ir.builder import Var
from graphrun.ops import Trait, has_trait
from graphrun.rewrite import changed

# A quantized convolution in one dimension takes about half as many nodes.
_LONGEST_PATH = 32
_PER_ELEMENT = ("Cast", "DequantizeLinear", "QuantizeLinear")
# What an axis holds, if it is not a spatial one, which has its number.
_BATCH, _CHANNELS, _ADDED = "batch", "channels", "added"


def space_to_batch(b: Converter, x: Var, block_shape: Var, paddings: Var) -> Var:
    tiles = arrays.space_to_batch(b, x, block_shape, paddings)
    b.tilings[tiles.name] = x.name, fixed(block_shape, "block shape").tolist(), paddings.name
    return tiles


def batch_to_space(b: Converter, x: Var, block_shape: Var, crops: Var) -> Var:
    blocks, (start, path) = fixed(block_shape, "block shape").tolist(), _path_from_tiles(b, x)
    image, tiled_by, paddings = b.tilings.get(start, ("", None, ""))
    steps = _dilated(b, path, blocks, rank_of(b.var(image))) if tiled_by == blocks else None
    if steps is None:
        return arrays.batch_to_space(b, x, block_shape, crops)
    # What the crops would cut off is not padded in the first place.
    margins = int64(b.var(paddings)) - int64(crops)
    y = arrays.pad(b, b.var(image), b.Pad(margins, [1, 0, rank_of(x) - len(blocks) - 1, 0]))
    for node in steps:
        outputs = (b.fresh_name(f"{node.outputs[0]}/dilated"),)
        y = b.add(replace(changed(node, y, *node.inputs[1:]), outputs=outputs))
    return y


def _path_from_tiles(b: Converter, x: Var) -> tuple[str, list[Node]]:
    """Go back along first inputs, to a SpaceToBatch if there is one near."""
    name, path = x.name, list[Node]()
    for node in reversed(b.nodes):
        if name in b.tilings or len(path) > _LONGEST_PATH:
            break
        if node.outputs == (name,) and node.inputs:
            name = node.inputs[0]
            path.append(node)
    return name, path[::-1]


def _dilated(b: Converter, path: Sequence[Node], blocks: list[int], rank: int) -> list[Node] | None:
    """The nodes that do to the image what `path` does to its tiles, if there are such."""
    first = [_BATCH, *range(len(blocks)), *[_CHANNELS] * (rank - len(blocks) - 1)]
    axes, nodes = list[Any](first), []
    for node in path:
        setting, operands = node.attributes.get, [b.var(x).constant for x in node.inputs[1:] if x]
        if node.op == "Conv":
            is_plain = {*setting("strides", ()), *setting("dilations", ())} <= {1}
            is_padded = any(setting("pads", ())) or setting("auto_pad", "VALID") != "VALID"
            if (
                is_padded
                or not is_plain
                or axes[:2] != [_BATCH, _CHANNELS]
                or _CHANNELS in axes[2:]
            ):
                return None
            node = changed(node, dilations=tuple(blocks[a] if a != _ADDED else 1 for a in axes[2:]))
        elif node.op == "Transpose":
            axes = [axes[at] for at in setting("perm", ())]
        elif node.op == "Unsqueeze" and operands[0] is not None and operands[0].size == 1:
            axes.insert(operands[0].item() % (len(axes) + 1), _ADDED)
        elif node.op in ("Reshape", "Squeeze") and _drops_added_axis(b, node, axes):
            node = Node(
                "Squeeze", (node.inputs[0], b.constant([axes.index(_ADDED)]).name), node.outputs
            )
            axes.remove(_ADDED)
        elif not (node.op in _PER_ELEMENT or has_trait(node, Trait.ELEMENTWISE)) or not all(
            x is not None and x.size == 1 and x.ndim <= len(axes) for x in operands
        ):
            return None
        nodes.append(node)
    return nodes if axes == first and any(node.op == "Conv" for node in nodes) else None


def _drops_added_axis(b: Converter, node: Node, axes: list[Any]) -> bool:
    """A convolution in one dimension is one over an image that is one pixel high."""
    before, after = b.var(node.inputs[0]).shape, b.var(node.outputs[0]).shape
    if axes.count(_ADDED) != 1 or before is None or after is None or len(after) != len(axes) - 1:
        return False
    kept = (size for size, axis in zip(before, axes, strict=True) if axis != _ADDED)
    fits = all(new == old or not isinstance(new, int) for old, new in zip(kept, after, strict=True))
    return fits and before[axes.index(_ADDED)] == 1
