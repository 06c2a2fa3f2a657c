"""Range. One of floats takes two steps, as its length depends on their rounding."""

from typing import Any

from graphrun.compiler.lowering.arrays import Array, apply
from graphrun.compiler.lowering.checks import refuse_any
from graphrun.compiler.lowering.launches import needs, needs_floats
from graphrun.compiler.lowering.rules.indexing import counting
from graphrun.compiler.lowering.rules.registry import Goto, fill_rule, rule
from graphrun.compiler.lowering.rules.selection import size_in
from graphrun.ir.sizes import all_surely_equal
from graphrun.kernels import formulas
from graphrun.kernels.language import INT
from graphrun.ops.constant import range_shape

# The number of tasks is a quotient by a multiple of the step, which must not overflow.
_LONGEST_STEP = 1 << 44


@rule("Range")
def arange(start: Array, limit: Array, delta: Array, **_: Any) -> Array | Goto:
    needs(start.size == limit.size == delta.size == 1)
    start, limit, delta = (each.reshape(()) for each in (start, limit, delta))
    if start.dtype.kind != "i":
        needs_floats(start, or_double=True)
        refuse_any(formulas.is_zero, "its delta cannot be 0", delta)
        refuse_any(
            formulas.is_endless, "from {} to {} by {} is no finite range", start, limit, delta
        )
        count = apply(formulas.range_length, start, limit, delta, dtype=INT)
        return Goto(outputs=(start, delta, count))
    bounds = [each.elements for each in (start, limit, delta)]
    first, step = bounds[0].item(), int(bounds[2].item())
    needs(0 < abs(step) <= _LONGEST_STEP, "its delta is 0 or huge")
    places = counting(*range_shape(*bounds))
    if start.dtype == places.dtype and all_surely_equal((first, step), (0, 1)):
        return places
    return apply(formulas.range_element, places, start, delta, dtype=start.dtype)


@fill_rule("Range", passed=3)
def fill_range(start: Array, delta: Array, count: Array, **_: Any) -> Array:
    return apply(formulas.range_element, counting(size_in(count)), start, delta, dtype=start.dtype)
