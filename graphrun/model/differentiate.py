"""The gradients of a model, and a check that they are right."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.arguments import as_flag, as_instance, as_integer, as_names, as_number
from graphrun.errors import GraphrunError, listing, require
from graphrun.formats import Source
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.formats.inputs.random_feeds import random_feeds
from graphrun.gradients import differentiated
from graphrun.gradients.checker import comparisons
from graphrun.inference import inferred
from graphrun.ir import Graph, TensorType
from graphrun.ir.builder import OPSET
from graphrun.ir.dtypes import FLOATS
from graphrun.model import Model, as_model, loaded
from graphrun.passes.interface import without_listed_constants


def grad(
    model: Model | Source,
    of: str | None = None,
    wrt: str | Sequence[str] | None = None,
    *,
    upstream: bool = False,
) -> Model:
    """Return a model whose outputs are `of`, and then `NAME_grad` for each name in `wrt`.

    `of` is by default the model's only output, and `wrt` its float inputs. `wrt` may name inputs,
    weights and values in between. Its weights become optional inputs of the new model.

    The gradient is that of the sum of `of`. With `upstream`, the new model has the further input
    `OF_upstream`, by which each element of `of` is weighted.
    """
    upstream, model = as_flag("upstream", upstream), as_model(model)
    source = loaded(model)
    graph = without_listed_constants(source.graph, source.program)
    with source.in_use():
        of = _only_output(graph) if of is None else as_instance("of", of, str, "a name")
        derivative = differentiated(graph, of, _variables(graph, wrt), upstream=upstream)
    for name in derivative.unreached:
        warnings.warn(
            f"the gradient for {name!r} is zero: {of!r} does not depend on it, or only through "
            "steps such as Floor, ArgMax and comparisons.",
            stacklevel=2,
        )
    opsets = {"": OPSET}
    for node in derivative.graph.all_nodes():
        opsets[node.domain] = max(node.opset, opsets.get(node.domain, 0))
    program = replace(
        source.program, graph=derivative.graph, opsets=opsets, functions=(), ir_version=None
    )
    return Model(
        program, engine=model.engine, threads=model.threads, exact=model.exact, limits=model.limits
    )


def check_gradients(
    model: Model | Source,
    inputs: Mapping[str, Any] | None = None,
    *,
    of: str | None = None,
    wrt: str | Sequence[str] | None = None,
    order: int = 1,
    tolerance: float = 1e-5,
    seed: int = 0,
) -> float:
    """Compare the gradients of `grad` with central differences in float64, up to `order`.

    Gives the largest relative error, or raises a GraphrunError if one is above `tolerance`.
    By default it checks every float output against every float input. Inputs that are not given
    are drawn at random.
    """
    order, seed = as_integer("order", order, 1), as_integer("seed", seed)
    tolerance, source = as_number("tolerance", tolerance), loaded(as_model(model))
    graph, random, largest = source.graph, np.random.default_rng(seed), 0.0
    with source.in_use():
        feeds = random_feeds(
            graph, checked_feeds(graph, {} if inputs is None else inputs), seed=seed
        )
        if of is None:
            targets = _floats(inferred(graph), graph.outputs, "output")
        else:
            targets = [as_instance("of", of, str, "a name")]
        for target in targets:
            for found in comparisons(graph, feeds, target, _variables(graph, wrt), order, random):
                if found.error > tolerance:
                    raise GraphrunError(
                        f"the gradient of {found.of!r} with respect to {found.wrt!r} is off by "
                        f"{found.error:.2g} of its size: in a random direction it gives the slope "
                        f"{found.by_gradient:.7g}, and differences give {found.by_differences:.7g}"
                        ". Either an op and its lowering disagree, or the inputs lie on a kink or "
                        "outside an op's domain."
                    )
                largest = max(largest, found.error)
    return largest


def _only_output(graph: Graph) -> str:
    require(
        len(graph.outputs) == 1,
        f"say which value to take the gradient of. The outputs are {listing(graph.outputs)}.",
    )
    return graph.outputs[0]


def _variables(graph: Graph, wrt: str | Sequence[str] | None) -> list[str]:
    if wrt is None:
        return _floats(graph, graph.required_inputs, "input")
    names = list(dict.fromkeys(as_names("wrt", wrt)))
    require(names, "wrt is empty. Name at least one input or weight.")
    return names


def _floats(graph: Graph, names: Sequence[str], role: str) -> list[str]:
    """Return those of `names` that are, or may be, tensors of floats."""
    kinds = {name: graph.types.get(name, TensorType(None)) for name in names}
    floats = [
        name
        for name, kind in kinds.items()
        if isinstance(kind, TensorType) and (kind.dtype is None or kind.dtype in FLOATS)
    ]
    require(floats, f"it has no float {role}. Name the weight or other float value to use.")
    return floats
