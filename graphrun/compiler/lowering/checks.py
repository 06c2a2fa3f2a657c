"""Refuses elements that an op cannot take, such as an integer divisor of zero, at run time."""

from graphrun.compiler.lowering.arrays import Array, joint, stacked
from graphrun.compiler.lowering.launches import launch
from graphrun.compiler.lowering.strides import axis_order, merged
from graphrun.kernels.elementwise import check_elements
from graphrun.kernels.formulas import Formula


def refuse_any(is_bad: Formula, cause: str, *inputs: Array) -> None:
    """Make the run fail if `is_bad` holds anywhere in the inputs, which broadcast.

    Each `{}` in `cause` shows the bad element of the next input.
    """
    shape = joint(inputs)
    arrays = [array.broadcast_to(shape) for array in inputs]
    axes = merged(shape, [array.strides for array in arrays], axis_order(arrays[0].strides))
    matrices = stacked(arrays, [(1, (0,) * len(arrays))] * (2 - len(axes)) + axes)
    launch(
        check_elements,
        # Nothing is written, but a launch takes its first matrix for an output.
        [matrices[0], *matrices],
        block=(16, 4096),
        cycles=arrays[0].size // 4,
        may_trap=True,
        is_bad=is_bad,
        cause=cause,
    )
