"""The scan outputs of a Loop or Scan that runs no iteration."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from graphrun.compiler.lowering.arrays import Array, empty
from graphrun.compiler.lowering.guards import Unsupported, is_fixed
from graphrun.compiler.lowering.launches import needs
from graphrun.inference import Scope
from graphrun.ir import Graph, TensorType
from graphrun.ir.dtypes import is_plain
from graphrun.ir.sizes import evaluated, expression, maximum


def empty_stacks(
    body: Graph, names: Sequence[str], inputs: Sequence[Any], captured: Mapping[str, Any]
) -> list[Array]:
    """A stack of no rows for each of these outputs, with the type that the numpy engine gives it.

    That is the declared one, or else that of a trial iteration on `inputs`.
    """
    own = body.inputs if len(body.inputs) == len(inputs) else body.required_inputs
    values = {name: captured[name] for name in body.captures} | dict(zip(own, inputs, strict=True))
    has_trial = not any(node.op == "Loop" for node in body.all_nodes())
    stacks = []
    for name in names:
        kind = body.types.get(name)
        dtype, shape = (kind.dtype, kind.shape) if isinstance(kind, TensorType) else (None, None)
        dims = [dim if isinstance(dim, int) else 0 for dim in shape or ()]
        if has_trial and (dtype is None or shape is None):
            dtype, dims = _inferred(body, name, values)
        if dtype is None or not is_plain(dtype):
            raise Unsupported(f"it runs no iteration, so {name!r} needs a numeric type")
        stacks.append(empty((0, *dims), dtype))
    return stacks


def _inferred(body: Graph, name: str, values: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """The dtype and shape that an iteration would give one output."""
    reason = f"it runs no iteration, so {name!r} needs a declared dtype and shape"
    arrays = {key: x for key, x in values.items() if isinstance(x, Array)}
    needs(all(x.size for x in arrays.values()), reason)  # The trial may well fail on these.
    known = {key: x.elements for key, x in arrays.items() if x.is_known and x.is_constant}
    free = dict.fromkeys(size for x in arrays.values() for size in x.shape if not is_fixed(size))
    symbols = {size: f"size{at}" for at, size in enumerate(free)}
    types = {
        key: TensorType(x.dtype, tuple([symbols.get(size, size) for size in x.shape]))
        for key, x in arrays.items()
    }
    inputs = tuple([key for key in values if key not in known])
    scope = Scope(nominal=True).learn(
        replace(body, inputs=inputs, constants={**body.constants, **known}, types=types)
    )
    sizes, shape = {symbol: size for size, symbol in symbols.items()}, scope.shape(name)
    if shape is not None and all(size is not None for size in shape):
        with suppress(KeyError):  # A size comes from data.
            dims = [evaluated(expression(size), sizes.__getitem__) for size in shape]
            return scope.dtype(name), [maximum(size, 0) for size in dims]
    raise Unsupported(reason)
