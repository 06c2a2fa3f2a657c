"""What the optimizer's rules share."""

from functools import partial
from typing import Any

import numpy as np

from graphrun.ir.builder import Builder, Var
from graphrun.ir.sizes import Size, surely_equal
from graphrun.ops.common import Shape
from graphrun.rewrite import Op, only_if

# These keep the elements in their order.
VIEWS = "Flatten Reshape Squeeze Unsqueeze"

# A pattern for nodes from opset 7 on. Before that, broadcasting was an attribute.
Modern = partial(Op, where=lambda node: node.opset >= 7 and not node.domain)


def int64s(b: Builder, name: str, values: Any) -> Var:
    return b.Constant(value=np.array(values, np.int64), name=name)


def constant_target(source: Shape, result: Shape) -> list[int]:
    """A constant Reshape target for `result`: 0 copies a size, and -1 takes what is left."""
    target, may_be_empty = [], False
    for at, size in enumerate(result):
        only_if(not surely_equal(size, 0), "a Reshape cannot be asked for a size of 0")
        is_copied = type(size) is Size and at < len(source) and surely_equal(source[at], size)
        target.append(size if type(size) is int else 0 if is_copied else -1)
        may_be_empty |= is_copied and size.low < 1
    # Beside an empty axis, -1 could be anything.
    only_if(target.count(-1) <= (not may_be_empty), "no constant target gives its free sizes")
    return target
