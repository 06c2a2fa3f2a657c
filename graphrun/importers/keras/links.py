"""Read how a functional model's layers are connected."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from graphrun.importers.keras.config import MODELS, Layer, checked, decoded
from graphrun.importers.keras.layers.table import mapped
from graphrun.importers.slicing import checked_count
from graphrun.importers.source import SourceGraph, SourceNode

Arguments = tuple[list[Any], dict[str, Any]]


class Link(NamedTuple):
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int


class LinkedCall(NamedTuple):
    """One call of a layer, with links for tensors. The first `used` of its outputs are read."""

    layer: Layer
    number: int
    arguments: Arguments
    used: int


def read_calls(model: Layer) -> tuple[list[LinkedCall], list[Link]]:
    """Give the model's calls in the order in which Keras runs them, and its outputs."""
    layers = {layer.name: layer for layer, _ in model.members}
    saved = {
        layer.name: [_arguments(x) for x in checked(calls, list[Any], "a layer's calls")]
        for layer, calls in model.members
    }
    saved, outputs = _renumbered(layers, saved, ends(model, "output_layers"))
    used: dict[tuple[str, int], int] = {}
    for name, number, output in leaves([saved, outputs], Link):
        used[name, number] = max(used.get((name, number), 0), checked_count(output) + 1)
    calls = {
        f"{name}@{number}": LinkedCall(layers[name], number, x, used.get((name, number), 1))
        for name, listed in saved.items()
        for number, x in enumerate(listed)
    }
    return _in_running_order(calls, outputs), list(leaves(outputs, Link))


def _in_running_order(calls: dict[str, LinkedCall], outputs: Any) -> list[LinkedCall]:
    """Sort the calls as Keras does: those farthest from the outputs come first."""

    def sources(tree: Any) -> list[str]:
        return [key for x in leaves(tree, Link) if (key := f"{x.layer}@{x.call}") in calls]

    nodes = [SourceNode(x.layer.op, key, sources(x.arguments), [key]) for key, x in calls.items()]
    depths: dict[str, int] = {}
    of_layers: dict[Layer, int] = {}
    for node in reversed(SourceGraph(nodes, {}, ()).needed(sources(outputs))):
        layer = calls[node.name].layer
        depth = max(depths.get(node.name, 0), of_layers.get(layer, 0))
        depths[node.name] = of_layers[layer] = depth
        depths |= {key: max(depth + 1, depths.get(key, 0)) for key in node.inputs}
    return [calls[key] for key in sorted(depths, key=lambda key: -depths[key])]


def leaves(tree: Any, kind: type) -> Iterator[Any]:
    """Give the items of that `kind` in Keras's order, in which a dict is sorted by key."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for item in map(tree.get, sorted(tree)) if isinstance(tree, dict) else tree:
            yield from leaves(item, kind)


def ends(model: Layer, key: str) -> Any:
    """Read the model's `input_layers` or `output_layers`: a link, or a list or dict of them."""
    return _with_links(model.config.get(key), {})


def _arguments(saved: Any) -> Arguments:
    """Read one call of a layer."""
    if isinstance(saved, dict) and "args" in saved:
        args = checked(decoded(saved["args"]), list[Any], "a call")
        kwargs = checked(decoded(saved.get("kwargs", {})), dict[str, Any], "a call")
        return _with_tensors(args), _with_tensors(kwargs)
    # Keras 2 saves the first argument, and the others as keywords in each of its links.
    kwargs = {}
    first = _with_links(decoded(saved), kwargs)
    is_single = isinstance(first, list) and len(first) == 1 and isinstance(first[0], Link)
    return [first[0] if is_single else first], _with_links(kwargs, {})


def _with_tensors(tree: Any) -> Any:
    """Replace each of Keras 3's symbolic tensors with its link."""
    match tree:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": link}}:
            return Link(*checked(link, tuple[str, int, int], "a link"))
        case dict():
            return {key: _with_tensors(item) for key, item in tree.items()}
        case list():
            return list(map(_with_tensors, tree))
    return tree


def _with_links(tree: Any, kwargs: dict[str, Any]) -> Any:
    """Replace each `[layer, call, output]` with a link, and put its keywords in `kwargs`."""
    match tree:
        case ["_CONSTANT_VALUE", -1, value, *rest]:
            found = value
        case [str(layer), int(call), int(output), *rest]:
            found = Link(layer, call, output)
        case dict():
            return {key: _with_links(item, kwargs) for key, item in tree.items()}
        case list():
            return [_with_links(item, kwargs) for item in tree]
        case _:
            return tree
    kwargs |= checked(rest[0], dict[str, Any], "a call") if rest else {}
    return found


def _renumbered(
    layers: dict[str, Layer], calls: dict[str, list[Arguments]], outputs: Any
) -> tuple[dict[str, list[Arguments]], Any]:
    """Count the calls of nested models from 0.

    Whether the file counts them from 1 depends on the version of Keras and on how the model was
    built. But every saved call is used, so the highest number tells.
    """
    models = {name: layer for name, layer in layers.items() if layer.op in MODELS}

    def shifted(offsets: dict[str, int]) -> Callable[[Link], Link]:
        return lambda link: link._replace(call=link.call - offsets.get(link.layer, 0))

    # Keras 3 counts from 1 in the outputs alone.
    extra = {name: 1 for name, x in models.items() if x.version == 3 and x.op == "Functional"}
    outputs = mapped(outputs, Link, shifted(extra))
    offsets = {
        link.layer: 1
        for link in leaves([calls, outputs], Link)
        if link.layer in models and link.call == len(calls[link.layer])
    }
    return mapped((calls, outputs), Link, shifted(offsets))
