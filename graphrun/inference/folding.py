"""The constant folder: a node's outputs, worked out ahead of the run from constant inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.formats.storage.mapping import release
from graphrun.ir import Node, Tensor
from graphrun.limits import memory_narrowed
from graphrun.ops import BoundOp, is_random

# Whether to fold a node, given its constant inputs.
FoldPolicy: TypeAlias = Callable[[Node, Sequence[Tensor]], bool]

# A fold may make its inputs this many times larger, as decoding 4-bit weights does, plus the slack.
MOST_GROWTH, SLACK_BYTES = 8, 1 << 20
# A larger Cast may be that of a weight, and not of sizes.
_LARGEST_CAST = 16


def keeps_size(node: Node, inputs: Sequence[Tensor]) -> bool:
    """Fold all but the nodes that decode weights, which would undo a file's compression."""
    decodes = node.op in ("Cast", "DequantizeLinear", "DequantizePacked", "Unpack")
    return not decodes or (node.op == "Cast" and inputs[0].size <= _LARGEST_CAST)


def fold(node: Node, constants: Mapping[str, Any], policy: FoldPolicy) -> Sequence[Tensor] | None:
    """The node's outputs, read-only. `constants` has the value of each that it reads.

    None if the node is random, or its results are too large or are not tensors. Also None if it
    fails, since it may lie in a branch that never runs. A malformed node is an error.
    """
    if node.subgraphs or is_random(node, constants):
        return None
    bound, given = BoundOp(node), [constants[name] for name in node.reads]
    if not policy(node, given):
        return None
    room = MOST_GROWTH * sum(x.nbytes for x in given) + SLACK_BYTES
    try:
        with np.errstate(all="ignore"), memory_narrowed(room):
            values = bound([constants.get(name) for name in node.inputs])
    except GraphrunError:
        return None
    finally:
        for value in given:
            release(value)
    return list(map(read_only, values)) if all(type(x) is np.ndarray for x in values) else None


def read_only(value: Tensor) -> Tensor:
    if value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return value


def stated_value(node: Node) -> Tensor | None:
    """The tensor of a Constant node in its usual form. Some files have thousands."""
    if node.op != "Constant" or node.domain or node.inputs or len(node.outputs) != 1:
        return None
    value = node.attributes.get("value") if len(node.attributes) == 1 else None
    return value if type(value) is np.ndarray else None
