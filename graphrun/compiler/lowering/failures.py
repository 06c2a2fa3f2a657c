"""The errors that a program can end in, worded ahead of time so that no host needs the graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphrun.compiler.lowering.arrays import Array
from graphrun.compiler.lowering.emitter import Action, Emitter
from graphrun.compiler.program.blocks import RunFailure
from graphrun.ir import Node
from graphrun.ir.dtypes import dtype_name
from graphrun.kernels.opcodes import CAUSE_MARK, INTEGER_MARK
from graphrun.ops.binding import failed_assertion

_MOST_INPUTS = 12


def trap_check(
    emitter: Emitter, within: Sequence[str], node: Node, values: Mapping[Any, Any]
) -> Action:
    """Return the action that fails if a kernel has trapped, in the numpy engine's words."""
    given = [(name, values.get(name)) for name in node.inputs[:_MOST_INPUTS]]
    arrays = [(name, x) for name, x in given if isinstance(x, Array)]
    inputs = ", ".join(
        f"{name!r} {dtype_name(x.dtype)}[{', '.join(INTEGER_MARK * x.ndim)}]" for name, x in arrays
    )
    message = " failed: ".join([*within, str(node), f"{CAUSE_MARK}."])
    message += f" Its inputs: {inputs}." if inputs else ""
    if asserted := failed_assertion(node):
        message, arrays = asserted, []

    def write() -> None:
        sizes = tuple([emitter.size(size) for _, x in arrays for size in x.shape])
        emitter.fail(RunFailure(message, sizes), "$trapped")

    return Action((), write)
