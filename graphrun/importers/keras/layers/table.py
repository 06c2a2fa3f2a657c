"""The table of layers, and what all layers share: settings, weights, dtypes and masks."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import numpy as np

from graphrun.errors import GraphrunError, counted, listing, require
from graphrun.importers.keras.config import EXPORT_INSTEAD, Layer
from graphrun.importers.keras.layers.masks import mask_of, with_mask
from graphrun.importers.source import SourceNode, with_nested
from graphrun.importers.table import OpTable
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS, DType

_Function = TypeVar("_Function", bound=Callable[..., Any])

# An input that is cast to the dtype that the layer computes in, even if it holds integers.
Floats = Annotated[Var, "floats"]
Weights = Mapping[str, Var]
Size = Annotated[int, range(1, 1 << 31)]
Count = Annotated[int, range(1 << 31)]
Axis = Annotated[int, range(-32, 32)]

# Settings that bear only on training, on speed, or on how the layer was built.
_NO_EFFECT = re.compile(
    r".*_(initializer|regularizer|constraint)|(recurrent_)?dropout|(renorm|lora)(_.*)?|seed|name"
    r"|momentum|synchronized|fused|virtual_batch_size|unit_forget_bias|unroll|implementation"
    r"|use_cudnn|flash_attention|rng_type|autocast|input_(dim|length)|batch_input_shape"
    r"|(query|key|value)_shape|(softmax_)?robust_masking"
)
# Features that are supported only when they are off.
_MUST_BE_OFF = (
    *("training", "sparse", "ragged", "optional", "conjugate", "enable_caching_device", "invert"),
    *("preserve_aspect_ratio", "crop_to_aspect_ratio", "pad_to_aspect_ratio"),
)
# These pass a mask on only in Keras 3.
_UNMASKING_IN_2 = ("Identity", "Normalization", "Rescaling")


@dataclass(frozen=True)
class InputSlot:
    """Stands for one of the node's inputs, in a call's arguments."""

    index: int
    has_lost_mask: bool = False

    def among(self, inputs: Sequence[Any]) -> Any:
        return with_mask(inputs[self.index], None) if self.has_lost_mask else inputs[self.index]


@dataclass(frozen=True)
class LayerCall:
    """A layer with its arguments. Without `args`, the node's inputs are the arguments."""

    layer: Layer
    args: Sequence[Any] | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # For an output of the model that Keras gives in 16 bits: that dtype.
    narrow_dtype: str | None = None


def mapped(tree: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each item of that `kind`, in nested lists and dicts."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: mapped(item, kind, function) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [mapped(item, kind, function) for item in tree]
    return tree


class LayerTable(OpTable):
    """A function's parameters are the layer's arguments and settings, checked by annotation.

    A setting that it does not name is refused. It may also name `weights`, `compute_dtype`,
    `version`, `release` and `node`.
    """

    def __init__(self) -> None:
        super().__init__("Keras")
        self._keep_masks: set[Callable[..., Any]] = set()
        # For an op with another name: its function's key, and that function's names for keywords.
        self.aliases: dict[str, tuple[str, Mapping[str, str]]] = {}

    def keeps_mask(self, function: _Function) -> _Function:
        """Mark a layer whose output has the mask of its input."""
        self._keep_masks.add(function)
        return function

    def knows(self, op: str) -> bool:
        return op in self.functions or op in self.aliases

    def check(self, nodes: Sequence[SourceNode]) -> None:
        """Refuse all the layers that have no function, in one message."""
        unknown = [node for node in with_nested(nodes) if not self.knows(node.op)]
        if unknown:
            kinds = "; ".join(
                f"{op!r} ({listing((node.name for node in unknown if node.op == op), 3)})"
                for op in Counter(node.op for node in unknown)
            )
            raise GraphrunError(
                f"it has {counted(len(unknown), 'layer')} that graphrun cannot import: {kinds}. "
                f"The code of a Lambda or a custom layer is never run. {EXPORT_INSTEAD} "
                "Or take a part of the model, with --output or --input."
            )

    def call(self, b: Builder, node: SourceNode, inputs: Sequence[Any]) -> Any:
        call: LayerCall = node.attributes["call"]
        source = call.layer
        op, renames = self.aliases.get(node.op, (node.op, {}))
        function = self.functions[op]
        args, kwargs = mapped((call.args, call.kwargs), InputSlot, lambda x: x.among(inputs))
        args = list(inputs) if args is None else args
        given = {**source.config, **node.attributes, **kwargs}
        settings = {renames.get(key, key): x for key, x in given.items() if key != "call"}
        dtype = np.dtype(np.float32) if source.is_op else _compute_dtype(settings.get("dtype"))
        formals = _formals(function)
        _refuse_unknown(settings, formals, source)
        require(not source.problem, source.problem)
        positional = [x for x in formals.values() if x.kind == x.POSITIONAL_OR_KEYWORD]
        for formal in positional[len(args) :]:
            value = settings.pop(formal.name, formal.default)
            require(value is not formal.empty, f"it lacks {formal.name!r}.")
            args.append(value)
        if not source.is_op and args:
            args[0] = _with_masks(args[0], settings.get("mask"))
            if "dtype" in settings:
                args = mapped(args, Var, lambda x: _cast(x, dtype) if x.dtype in FLOATS else x)
        for at, formal in enumerate(positional):
            args[at] = _checked(b, formal, args[at], dtype)
        settings = {
            k: _checked(b, formals[k], x, dtype) for k, x in settings.items() if k in formals
        }
        settings |= {"weights": _weights(b, source, dtype), "compute_dtype": dtype}
        settings |= {"version": source.version, "release": source.release}
        result = super().call(b, replace(node, op=op, attributes=settings), args)
        if call.narrow_dtype and result.dtype in FLOATS:
            return result.astype(call.narrow_dtype)
        if function in self._keep_masks and (source.version == 3 or op not in _UNMASKING_IN_2):
            return with_mask(result, mask_of(args[0]))
        return with_mask(result, None) if any(result is x for x in args) else result


def _compute_dtype(policy: object) -> DType:
    """Choose the dtype to compute in. Half precision is widened, as the weights mostly are."""
    require(
        not isinstance(policy, dict) and "_from_" not in str(policy),
        f"its dtype policy {policy!r} is quantized, which is not supported. Save the model "
        "before quantizing it, and use graphrun quantize.",
    )
    return np.dtype(np.float64 if policy == "float64" else np.float32)


@cache
def _formals(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(function).parameters.items())[1:])


def _refuse_unknown(settings: Mapping[str, Any], formals: Mapping[str, Any], source: Layer) -> None:
    for key, value in settings.items():
        is_common = key in ("dtype", "mask") and not source.is_op
        is_idle = value is None or (key in _MUST_BE_OFF and not value) or _NO_EFFECT.fullmatch(key)
        is_taken = key in formals or ("_training_settings" in formals and key != "training")
        if not (is_common or is_idle or is_taken):
            raise _unsupported(key, value)


def _unsupported(key: str, value: Any) -> GraphrunError:
    shown = "a tensor" if isinstance(value, Var) else repr(value)[:80]
    return GraphrunError(f"its setting {key!r} is {shown}, which is not supported.")


def _checked(b: Builder, formal: inspect.Parameter, value: Any, dtype: DType) -> Any:
    """Give `value` as the parameter's annotation asks for it."""
    kind = formal.annotation
    if kind in (Any, formal.empty) or (value is None and type(None) in get_args(kind)):
        return value
    if kind in (Var, Floats, Var | None):
        x = as_tensor(b, value)
        return _cast(x, dtype) if kind == Floats else x
    if kind in (list[Var], list[Floats]):
        values = [as_tensor(b, x) for x in (value if isinstance(value, list) else [value])]
        require(values, "it has no inputs.")
        return [_cast(x, dtype) for x in values] if kind == list[Floats] else values
    if formal.default is not formal.empty and value is None:
        return formal.default
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not _fits(value, kind):
        raise _unsupported(formal.name, value)
    return float(value) if kind in (float, float | None) else value


def _fits(value: Any, kind: Any) -> bool:
    """Tell whether a setting has that type. msgspec would, but crashes on some of these unions."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return value in parts
    if origin is Annotated:
        return type(value) is int and value in parts[1]
    if origin is list:
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if origin:
        return any(_fits(value, part) for part in parts)
    return type(value) is kind or (type(value) is int and kind in (float, bool))


def as_tensor(b: Builder, value: Any) -> Var:
    """Make a tensor of an argument. Python's numbers are float32 or int32, as in Keras."""
    if isinstance(value, Var):
        return value
    if isinstance(value, list) and any(isinstance(item, Var) for item in value):
        like = next(item for item in value if isinstance(item, Var))
        parts = [b.Unsqueeze(cast_like(b, as_tensor(b, item), like), [0]) for item in value]
        return b.Concat(*parts, axis=0)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise GraphrunError("one of its arguments is not a tensor.") from error
    require(array.dtype.kind in "biuf", "one of its arguments is not a tensor of numbers.")
    if not isinstance(value, np.ndarray):
        array = array.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int32))
    return b.constant(array)


def cast_like(b: Builder, x: Var, like: Var) -> Var:
    return b.CastLike(x, like) if like.dtype is None else x.astype(like.dtype)


def _cast(x: Var, dtype: DType) -> Var:
    return with_mask(x.astype(dtype), mask_of(x))


def _with_masks(x: Any, mask: Any) -> Any:
    """Attach the masks that a call was given by keyword."""
    if isinstance(x, list) and isinstance(mask, list):
        return [*map(_with_masks, x, mask), *x[len(mask) :]]
    if isinstance(mask, list):
        return _with_masks(x, mask[0] if mask else None)
    if isinstance(x, list):
        return _with_masks(x, [mask])
    require(mask is None or isinstance(mask, Var), "its mask is not a tensor.")
    return with_mask(x, mask) if isinstance(x, Var) and mask is not None else x


def _weights(b: Builder, source: Layer, dtype: DType) -> Weights:
    for role, array in source.weights.items():
        require(array.dtype.kind in "iuf", f"its {role} has a dtype that is not supported.")
    return {role: b.constant(x.astype(dtype, copy=False)) for role, x in source.weights.items()}


def shape_of(weight: Var, rank: int | None = None) -> list[int]:
    """Give the shape of a weight, which must have that `rank`."""
    shape = [size for size in weight.shape or () if isinstance(size, int) and size]
    is_sound = len(shape) == weight.rank and rank in (None, len(shape))
    require(is_sound, f"a weight of shape {weight.shape} does not fit its settings.")
    return shape


def positive_axes(axes: int | Sequence[int], rank: int) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes
    require(all(-rank <= axis < rank for axis in listed), f"its axis {axes} is out of range.")
    return [axis % rank for axis in listed]


layer = LayerTable()
