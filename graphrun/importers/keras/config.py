"""Read a model's JSON configuration into a tree of layers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.formats.failures import damaged
from graphrun.formats.onnx.reader import check_depth
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, DType

# The major and the minor version of the Keras that saved the file.
Release = tuple[int, int]

MODELS = ("Functional", "Model", "Sequential", "Pipeline")
CELLS = {"SimpleRNN": "SimpleRNNCell", "LSTM": "LSTMCell", "GRU": "GRUCell"} | {
    f"ConvLSTM{rank}D": "ConvLSTMCell" for rank in (1, 2, 3)
}
# The settings of a recurrent layer that are not its cell's.
_LOOP_SETTINGS = (
    *("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "time_major"),
    "zero_output_for_mask",
)
EXPORT_INSTEAD = (
    "Load the model in Keras with its code, call model.export('folder'), and use that folder."
)
_FUNCTION_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_OWN_MODULES = ("keras", "tf_keras", "tensorflow")
_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 bfloat16 float16 float32 float64"


@dataclass(eq=False)
class Layer:
    """A layer, a model, or an op that was applied to tensors.

    `op` is its key in the table: a layer's class, `ops.Add` or `tf.math.add`.
    """

    op: str
    name: str
    release: Release
    config: dict[str, Any]
    is_trainable: bool = True
    # The layers inside it, by their path in the weights of a `.keras` file.
    children: dict[str, Layer] = field(default_factory=dict)
    # For a model: each of its layers, with that layer's calls as they were saved.
    members: list[tuple[Layer, list[Any]]] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    # Why its weights could not be read. That matters only if an output needs the layer.
    problem: str = ""

    @property
    def version(self) -> int:
        return self.release[0]

    @property
    def is_op(self) -> bool:
        return self.op.startswith(("ops.", "tf."))

    def walk(self) -> Iterator[Layer]:
        yield self
        for child in self.children.values():
            yield from child.walk()


class _SavedLayer(msgspec.Struct):
    class_name: str
    config: dict[str, Any] | list[Any]
    module: str | None = "keras"  # An .h5 file names none.
    name: str = ""
    inbound_nodes: list[Any] = []
    build_config: dict[str, Any] | None = None
    shared_object_id: int | None = None


def checked(value: Any, kind: Any, what: str) -> Any:
    """Give a part of the file's structure, if it has the type `kind`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise damaged("Keras", f"{what} is malformed ({error})") from error


def dtype_named(name: object) -> DType:
    require(name in (*_DTYPES.split(), "string"), f"the dtype {name!r} is not supported.")
    return STRING if name == "string" else np.dtype(str(name))


def read_layer(saved: Any, release: Release, is_known: Callable[[str], bool]) -> Layer:
    """Read a layer and those inside it. `is_known` tells whether the table has an op."""
    return _ConfigReader(release, is_known).layer(saved, 0)


class _ConfigReader:
    def __init__(self, release: Release, is_known: Callable[[str], bool]) -> None:
        self._release, self._is_known = release, is_known
        self._shared: dict[int | None, Layer] = {}
        self._by_name: dict[tuple[str, str], list[Layer]] = {}

    def layer(self, saved: Any, depth: int) -> Layer:
        check_depth(depth)
        entry: _SavedLayer = checked(saved, _SavedLayer, "a layer")
        if entry.shared_object_id in self._shared:
            return self._shared[entry.shared_object_id]
        # A .keras file marks a layer that models share only from its second appearance on.
        given = {"layers": entry.config} if isinstance(entry.config, list) else entry.config
        namesakes = self._by_name.setdefault((entry.class_name, str(given.get("name"))), [])
        if entry.shared_object_id is not None and "module" in saved and len(namesakes) == 1:
            return namesakes[0]
        op, nested = self._op(entry, given), ("layers", "cells", "layer", "backward_layer", "cell")
        config = {key: x if key in nested else decoded(x) for key, x in given.items()}
        name = checked(entry.name or config.get("name") or op, str, "a layer's name")
        layer = Layer(op, name, self._release, config, bool(config.pop("trainable", True)))
        if op == "Sequential" and entry.build_config:
            config.setdefault("build_input_shape", decoded(entry.build_config.get("input_shape")))
        if entry.class_name in _FUNCTION_LAYERS:
            layer.config = {}
        self._read_children(layer, depth + 1)
        namesakes.append(layer)
        if entry.shared_object_id is not None:
            self._shared[entry.shared_object_id] = layer
        return layer

    def _op(self, entry: _SavedLayer, config: dict[str, Any]) -> str:
        # This class is exported under another name than its own, which its weights' paths use.
        kind = entry.class_name.replace("GroupQueryAttention", "GroupedQueryAttention")
        kind = "CustomScaleLayer" if kind == "Custom>CustomScaleLayer" else kind
        module = entry.module or ""
        if module.partition(".")[0] not in _OWN_MODULES:
            # Some versions of Keras 2 name no module for their own models.
            is_own = not module and kind in MODELS and "layers" in config
            return kind if is_own else f"{module or 'custom'}.{kind}"
        if kind in (*_FUNCTION_LAYERS, "TensorFlowOpLayer"):
            return f"tf.{config.get('function', kind)}"
        # In an .h5 file, only its settings tell the op Add from the layer.
        is_op = (
            "trainable" not in config and self._is_known(f"ops.{kind}") and self._release[0] == 3
        )
        return f"ops.{kind}" if ".ops." in module or (is_op and module == "keras") else kind

    def _read_children(self, layer: Layer, depth: int) -> None:
        config, op = layer.config, layer.op
        if op in MODELS or op == "StackedRNNCells":
            key = "layers" if op in MODELS else "cells"
            require(key in config, f"{layer.name!r} is a subclassed model. {EXPORT_INSTEAD}")
            for saved in checked(config.pop(key), list[Any], "a list of layers"):
                layer.members.append((self.layer(saved, depth), saved.get("inbound_nodes", [])))
            layer.children = {f"{key}/{path}": x for path, x in _numbered(layer)}
        elif op in CELLS:
            layer.config = {key: config.pop(key) for key in _LOOP_SETTINGS if key in config}
            layer.config |= {
                key: config[key] for key in ("dtype", "batch_input_shape") if key in config
            }
            cell = Layer(CELLS[op], layer.name, self._release, config, layer.is_trainable)
            layer.children["cell"] = cell
        elif op == "Bidirectional":
            self._read_directions(layer, depth)
        elif op in ("RNN", "TimeDistributed", "SpectralNormalization"):
            key = "cell" if op == "RNN" else "layer"
            layer.children[key] = self.layer(config.pop(key, None), depth)
        for key in ("activation", "recurrent_activation"):
            owner = layer.children["cell"] if op in CELLS else layer
            if isinstance(saved := owner.config.get(key), dict):
                if saved.get("class_name") != "function":
                    owner.children[key] = self.layer(owner.config.pop(key), depth)
                elif str(saved.get("module")).partition(".")[0] in _OWN_MODULES:
                    owner.config[key] = saved.get("config")
                else:
                    owner.config[key] = f"custom.{saved.get('config')}"

    def _read_directions(self, layer: Layer, depth: int) -> None:
        saved, other = layer.config.pop("layer", None), layer.config.pop("backward_layer", None)
        # Each direction has weights of its own, even if one layer was the pattern for both.
        forward, backward = (
            _ConfigReader(self._release, self._is_known).layer(x, depth)
            for x in (saved, other or saved)
        )
        if not other:
            backward.config["go_backwards"] = not forward.config.get("go_backwards")
        for path, child in (("forward_layer", forward), ("backward_layer", backward)):
            child.config["zero_output_for_mask"] = child.config.get("return_sequences", False)
            for part in child.walk():
                part.name = f"{layer.name}/{path}"
            layer.children[path] = child


def _numbered(owner: Layer) -> Iterator[tuple[str, Layer]]:
    """Name each member as a `.keras` file does: by its class, and its place among those."""
    counts: Counter[str] = Counter()
    for layer, _ in owner.members:
        if not layer.is_op:
            words = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", layer.op)
            stem = re.sub("([a-z])([A-Z])", r"\1_\2", words).lower()
            yield f"{stem}_{counts[stem]}" if counts[stem] else stem, layer
            counts[stem] += 1


def decoded(value: Any) -> Any:
    """Turn Keras's JSON for tuples, arrays, slices and dtype policies into Python values."""
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    match value:
        case {"class_name": "__tuple__" | "TensorShape", "items": items}:
            return decoded(items)
        case {"class_name": "__tuple__" | "TensorShape", "config": items}:
            return decoded(items.get("value") if isinstance(items, dict) else items)
        case {"class_name": "__numpy__" | "__tensor__", "config": {"value": items, "dtype": name}}:
            return _array(items, dtype_named(name))
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__slice__", "config": bounds}:
            return decoded(bounds)
        case {"class_name": str(kind), "config": {"name": name}} if kind.endswith("Policy"):
            return name
    return {key: decoded(item) for key, item in value.items()}


def _array(items: Any, dtype: DType) -> Tensor:
    try:
        return np.array(items, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise GraphrunError(f"one of its constants is not an array of {dtype}.") from error
