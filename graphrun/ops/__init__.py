"""Every op as a NumPy function. These define what is right."""

from graphrun.ops.binding import Body, BoundOp, check_ops, unknown_nodes
from graphrun.ops.random import is_random
from graphrun.ops.registry import (
    OpDefinition,
    Trait,
    find_op,
    has_trait,
    leaves_order_open,
    op,
    registered_ops,
)

__all__ = [
    "Body",
    "BoundOp",
    "OpDefinition",
    "Trait",
    "check_ops",
    "find_op",
    "has_trait",
    "is_random",
    "leaves_order_open",
    "op",
    "registered_ops",
    "unknown_nodes",
]
