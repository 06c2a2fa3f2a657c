"""Turn a model's layers and their calls into one flat graph, with nested models inlined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, LimitError, require
from graphrun.formats.failures import damaged
from graphrun.importers.keras.config import (
    EXPORT_INSTEAD,
    MODELS,
    Layer,
    checked,
    dtype_named,
)
from graphrun.importers.keras.layers.core import IDENTITIES
from graphrun.importers.keras.layers.table import InputSlot, LayerCall, mapped
from graphrun.importers.keras.links import Arguments, Link, ends, leaves, read_calls
from graphrun.importers.request import Request, require_shapes
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.ir import Dim, Tensor, TensorType, Type
from graphrun.limits import check_deadline, current_limits, reserve


class _ValueName(str):
    """The name of a value, where it stands among a call's other arguments."""


def source_graph(model: Layer, request: Request) -> SourceGraph:
    require(model.op in MODELS, f"it is a subclassed model, {model.op!r}. {EXPORT_INSTEAD}")
    inputs = _input_types(model)
    types = request.input_types(inputs)
    require_shapes(types, "it was saved without the shape of its input")
    first = next(iter(types.values()), None)
    graph = _Flattener(first.shape[0] if isinstance(first, TensorType) and first.shape else None)
    outputs = graph.body(model, "", [_ValueName(name) for name in inputs])
    return graph.finished(inputs, outputs)


def _input_types(model: Layer) -> dict[str, Type | None]:
    if model.op in ("Functional", "Model"):
        layers = {layer.name: layer for layer, _ in model.members}
        names = [link.layer for link in leaves(ends(model, "input_layers"), Link)]
        if not names or not all(name in layers for name in names):
            raise damaged("Keras", "an input has no layer")
        return {name: _input_type(name, layers[name].config, False) for name in names}
    require(model.members, "it has no layers.")
    first = model.members[0][0]
    name = first.name if first.op == "InputLayer" else "input_0"
    while first.op in MODELS and first.members:
        first = first.members[0][0]
    has_shape = first.config.keys() & {"batch_shape", "batch_input_shape"}
    config = first.config if has_shape else {"batch_shape": model.config.get("build_input_shape")}
    # A Sequential model that was built from data records the size of that batch, but takes any.
    is_stateful = any(layer.config.get("stateful") for layer in model.walk())
    return {name: _input_type(name, config, not is_stateful)}


def _input_type(name: str, config: dict[str, Any], frees_batch: bool) -> TensorType:
    for key in ("sparse", "ragged", "optional"):
        require(not config.get(key), f"its input {name!r} is {key}, which is not supported.")
    policy = config.get("dtype") or "float32"
    dtype = dtype_named("float32" if str(policy).startswith("mixed_") else policy)
    saved = config.get("batch_shape") or config.get("batch_input_shape")
    if saved is None:
        return TensorType(dtype, None)
    sizes = checked(saved, list[int | None], "an input's shape")
    require(all(0 <= (size or 0) < 1 << 63 for size in sizes), f"{name!r} has a size out of range.")
    shape = [f"{name}:{axis}" if size is None else size for axis, size in enumerate(sizes)]
    if sizes and (frees_batch or sizes[0] is None):
        shape[0] = "batch"
    return TensorType(dtype, tuple(shape))


class _Flattener:
    """Collects nodes. A layer's result is called `layer`, `layer@CALL` or `layer:OUTPUT`."""

    def __init__(self, batch: Dim) -> None:
        self._batch = batch if isinstance(batch, int) else None
        self._nodes: list[SourceNode] = []
        self._states: dict[str, tuple[TensorType, Tensor]] = {}
        self._stateful: set[Layer] = set()
        self._makers: dict[str, str] = {}
        # For the result of a layer that hands on the very tensor it got: that tensor's first name.
        self._tensors: dict[str, str] = {}
        self._unmasked: set[str] = set()

    def body(self, model: Layer, prefix: str, inputs: Any) -> list[_ValueName]:
        """Add the nodes of `model`, and give its outputs."""
        if model.op in ("Functional", "Model"):
            return self._functional(model, prefix, inputs)
        values = list(leaves(inputs, _ValueName))
        for at, (layer, _) in enumerate(model.members):
            if layer.op != "InputLayer" or prefix:
                earlier = sum(layer is other for other, _ in model.members[:at])
                arguments = [values[0] if len(values) == 1 else values]
                values = self._call(layer, prefix, earlier, (arguments, {}), 1)
        return values

    def _functional(self, model: Layer, prefix: str, inputs: Any) -> list[_ValueName]:
        layers = {layer.name: layer for layer, _ in model.members}
        calls, outputs = read_calls(model)

        def value(link: Link) -> _ValueName:
            return _value_name(prefix + link.layer, link.call, link.output)

        if prefix:
            for link, given in _paired(model, inputs):
                require(link.layer in layers, f"{model.name!r} has no input {link.layer!r}.")
                self._call(layers[link.layer], prefix, 0, ([given], {}), 1)
        for layer, number, arguments, used in calls:
            self._call(layer, prefix, number, mapped(arguments, Link, value), used)
        return [value(link) for link in outputs]

    def _call(
        self, layer: Layer, prefix: str, number: int, arguments: Arguments, count: int
    ) -> list[_ValueName]:
        """Add one call of a layer, of which the first `count` outputs are used."""
        check_deadline()
        if len(self._nodes) > (most := current_limits().max_nodes):
            raise LimitError(f"it has over {most:,} nodes. If that is intended, raise --max-nodes.")
        name = _value_name(prefix + layer.name, number, 0)
        results = self._nested(layer, name, arguments) if layer.op in MODELS else []
        outputs = [
            _value_name(prefix + layer.name, number, n) for n in range(len(results) or count)
        ]
        self._makers |= dict.fromkeys(outputs, prefix + layer.name)
        for result, output in zip(results, outputs, strict=False):
            self._add(_identity(layer), output, ([result], {}), [output])
        if not results:
            states = self._new_states(layer, name)
            given = (arguments[0], arguments[1] | ({"state": states} if states else {}))
            self._add(layer, name, given, [*(f"{x}.next" for x in states), *outputs])
        return outputs

    def _nested(self, model: Layer, name: str, arguments: Arguments) -> list[_ValueName]:
        args, kwargs = arguments
        inputs, masks = args[0] if args else kwargs.get("inputs"), kwargs.get("mask")
        require(
            not kwargs.get("training"),
            f"{model.name!r} is called with training=True, which is not supported.",
        )
        if isinstance(inputs, _ValueName) and isinstance(masks, _ValueName):
            masked = _ValueName(f"{name}/masked")
            self._add(_identity(model), masked, ([inputs], {"mask": masks}), [masked])
            inputs = masked
        return self.body(model, f"{name}/", inputs)

    def _add(self, layer: Layer, name: str, arguments: Arguments, outputs: Sequence[str]) -> None:
        inputs = list(dict.fromkeys(leaves(arguments, _ValueName)))
        tensors = {x: self._tensors.get(x, x) for x in inputs}
        args, kwargs = mapped(
            arguments,
            _ValueName,
            lambda x: InputSlot(inputs.index(x), tensors[x] in self._unmasked),
        )
        if layer.op in (*IDENTITIES, "InputLayer") and len(inputs) == 1:
            self._tensors[outputs[0]] = tensors[inputs[0]]
        if layer.op == "MultiHeadAttention" and layer.version == 3:
            # It removes the masks from its inputs, so that all later layers see none.
            self._unmasked.update(tensors.values())
        attributes = {**self._children(layer, name), "call": LayerCall(layer, args, kwargs)}
        self._nodes.append(
            SourceNode(layer.op, str(name), [*map(str, inputs)], [*map(str, outputs)], attributes)
        )

    def _children(self, layer: Layer, name: str) -> dict[str, Any]:
        """Make the attributes that stand for the layers inside `layer`."""
        if layer.op == "TimeDistributed":
            inner, step = _Flattener(None), _ValueName(f"{name}/step")
            outputs = inner._call(layer.children["layer"], f"{name}/", 0, ([step], {}), 1)
            require(not inner._states, f"{name!r} wraps a stateful layer, which is not supported.")
            return {"layer": SourceGraph(inner._nodes, {step: None}, outputs)}
        nodes = {
            path: SourceNode(
                x.op, x.name, attributes={**self._children(x, name), "call": LayerCall(x)}
            )
            for path, x in layer.children.items()
        }
        return {"cells": list(nodes.values())} if layer.op == "StackedRNNCells" else nodes

    def _new_states(self, layer: Layer, name: str) -> list[_ValueName]:
        """Declare the state of a stateful layer as optional inputs, which start as zeros."""
        if not any(part.config.get("stateful") for part in layer.walk()):
            return []
        require(layer not in self._stateful, f"the stateful layer {name!r} is called twice.")
        self._stateful.add(layer)
        names: list[_ValueName] = []
        for cell in (part for part in layer.walk() if part.op.endswith("Cell")):
            kernel = cell.weights.get("recurrent_kernel", np.zeros((1, 1), np.float32))
            # The size of a convolutional cell's images is not in its configuration.
            sizes = kernel.shape[:1] if kernel.ndim == 2 else (None,) * kernel.ndim
            shape = (self._batch, *sizes[: max(kernel.ndim - 1, 1)])
            dtype = np.dtype(np.float64 if kernel.dtype == np.float64 else np.float32)
            reserve(filled := [size or 1 for size in shape], dtype.itemsize)
            for _ in range(2 if "LSTM" in cell.op else 1):
                names.append(_ValueName(f"{name}/state_{len(names)}"))
                self._states[str(names[-1])] = TensorType(dtype, shape), np.zeros(filled, dtype)
        return names

    def finished(self, inputs: dict[str, Type | None], results: Sequence[str]) -> SourceGraph:
        """Make the graph. A layer that makes one of the model's outputs gives it its own name."""
        results = list(dict.fromkeys(map(str, results)))
        counts = Counter(self._makers.get(name) for name in results)
        renames: dict[str, str] = {}
        for name in results:
            maker = self._makers.get(name)
            if maker and maker != name and counts[maker] == 1:
                renames |= {name: maker, maker: f"{maker}:0"}
        outputs = [renames.get(name, name) for name in results]
        makers = {name: node for node in self._nodes for name in node.outputs}
        casts = []
        for name, output in zip(results, outputs, strict=True):
            if dtype := _half_precision(name, makers):
                renames[name] = wide = f"{output}/float32"
                cast = LayerCall(Layer("Identity", output, (3, 0), {}), narrow_dtype=dtype)
                casts.append(SourceNode("Identity", output, [wide], [output], {"call": cast}))
        nodes = [
            replace(
                node,
                inputs=[renames.get(name, name) for name in node.inputs],
                outputs=[renames.get(name, name) for name in node.outputs],
            )
            for node in self._nodes
        ]
        return SourceGraph(
            nodes + casts,
            inputs | {name: kind for name, (kind, _) in self._states.items()},
            [*outputs, *(f"{name}.next" for name in self._states)],
            {name: zeros for name, (_, zeros) in self._states.items()},
        )


def _half_precision(name: str, makers: dict[str, SourceNode]) -> str | None:
    """Name the 16-bit dtype that Keras gives a value, if its layer's policy has one."""
    for _ in makers:
        node = makers.get(name)
        if node is None or not node.inputs or node.op in ("ops.Cast", "tf.cast"):
            return None
        layer = node.attributes["call"].layer
        if not layer.is_op and "dtype" in layer.config:
            dtype = str(layer.config["dtype"]).removeprefix("mixed_")
            return dtype if dtype in ("float16", "bfloat16") else None
        name = node.inputs[0]
    return None


def _identity(owner: Layer) -> Layer:
    """Make a layer that hands on a value with its mask."""
    return Layer("Identity", owner.name, (3, 0), {})


def _value_name(layer: str, call: int, output: int) -> _ValueName:
    return _ValueName(layer + (f"@{call}" if call else "") + (f":{output}" if output else ""))


def _paired(model: Layer, given: Any) -> Iterator[tuple[Link, _ValueName]]:
    """Match the arguments of a nested model's call to its inputs."""
    saved = ends(model, "input_layers")
    links = list(leaves(saved, Link))
    if isinstance(given, dict):
        keys = sorted(saved) if isinstance(saved, dict) else [link.layer for link in links]
        given = [given[key] for key in keys] if given.keys() >= set(keys) else given
    values = list(leaves(given, _ValueName))
    if len(values) != len(links):
        raise GraphrunError(f"{model.name!r} takes {len(links)} inputs, not {len(values)}.")
    return zip(links, values, strict=True)
