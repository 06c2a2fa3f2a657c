"""Give each layer its weights. Neither format names them reliably, so their order decides."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from graphrun.importers.keras.config import Layer
from graphrun.ir import Tensor

_NEVER_TRAINED = ("moving_mean", "moving_variance", "mean", "variance", "count", "vector_u")
_Slot = tuple[Layer, str]


def _roles(layer: Layer) -> list[str]:
    """List a layer's own weights in Keras's order. A sublayer's are `sublayer/role`."""
    config = layer.config

    def when(key: str, role: str) -> list[str]:
        return [role] if config.get(key, True) else []

    bias, affine = when("use_bias", "bias"), [*when("scale", "gamma"), *when("center", "beta")]
    match re.sub(r"\dD", "", layer.op):
        case "Dense" | "Conv" | "ConvTranspose" | "DepthwiseConv" | "LocallyConnected":
            return ["kernel", *bias]
        case "EinsumDense":
            return ["kernel", *(["bias"] if config.get("bias_axes") else [])]
        case "SeparableConv":
            return ["kernel", "pointwise_kernel", *bias]
        case "SimpleRNNCell" | "LSTMCell" | "GRUCell" | "ConvLSTMCell":
            return ["kernel", "recurrent_kernel", *bias]
        case "Embedding":
            return ["embeddings"]
        case "SpectralNormalization":
            return ["wrapped_kernel", "vector_u"]
        case "PReLU":
            return ["alpha"]
        case "BatchNormalization":
            return [*affine, "moving_mean", "moving_variance"]
        case "LayerNormalization" | "GroupNormalization":
            return ["gamma"] if config.get("rms_scaling") else affine
        case "RMSNormalization" | "LayerScale":
            return ["gamma"]
        case "Normalization":
            return ["mean", "variance", "count"] if config.get("mean") is None else []
        case "Attention" | "AdditiveAttention":
            is_concat = config.get("score_mode") == "concat" and layer.op == "Attention"
            return [*when("use_scale", "scale"), *["concat_score_weight"] * is_concat]
        case "MultiHeadAttention" | "GroupedQueryAttention":
            parts = ["query", "key", *["gate"] * bool(config.get("use_gate")), "value", "output"]
            return [f"{part}_dense/{role}" for part in parts for role in ("kernel", *bias)]
    return []


def assign_by_path(
    model: Layer, saved: Mapping[str, Tensor], asset: Callable[[str], bytes]
) -> None:
    """Assign the arrays and assets of a `.keras` file, whose paths follow the layers."""
    arrays = {_plain_path(path): array for path, array in saved.items()}
    counts = Counter(path.rpartition("/")[0] for path in arrays)
    seen: set[Layer] = set()

    def assign(layer: Layer, path: str) -> None:
        seen.add(layer)
        for sublayer, group in groupby(_roles(layer), lambda role: role[: role.find("/") + 1]):
            roles, folder = list(group), f"{path}{sublayer}vars"
            paths = [f"{folder}/{at}" for at in range(len(roles))]
            if counts[folder] == len(roles) and all(x in arrays for x in paths):
                layer.weights |= {role: arrays[x] for role, x in zip(roles, paths, strict=True)}
            else:
                layer.problem = _mismatch(counts[folder], len(roles))
        if layer.op == "IntegerLookup" and layer.config.get("vocabulary") is None:
            words = asset(f"assets/{path}vocabulary.txt").split()
            is_sound = all(re.fullmatch(rb"-?\d{1,18}", word) for word in words)
            layer.config["vocabulary"] = list(map(int, words)) if is_sound else None
        # A layer that two models share is saved once. Keras 2 then gives the next one its number.
        paths = list(layer.children)
        for key, child in layer.children.items():
            stem = re.sub(r"_\d+$", "", key)
            if child not in seen or layer.version == 3:
                key = next(x for x in paths if re.sub(r"_\d+$", "", x) == stem)
                paths.remove(key)
            if child not in seen:
                assign(child, f"{path}{key}/")

    assign(model, "")


def _plain_path(path: str) -> str:
    """Undo what differs between versions of Keras, and between Windows and other systems."""
    path = re.sub("(^|/)_", r"\1", path.replace("\\", "/"))
    return path.replace("layer_checkpoint_dependencies", "layers")


def assign_by_order(model: Layer, saved: Mapping[str, Sequence[tuple[str, Tensor]]]) -> None:
    """Assign the arrays of an `.h5` file, which has one list for each of the model's layers."""
    for member, _ in model.members:
        trainable, frozen = _slots(member)
        slots, arrays = list(dict.fromkeys(trainable + frozen)), saved.get(member.name, ())
        problem = "" if len(slots) == len(arrays) else _mismatch(len(arrays), len(slots))
        for (layer, role), (name, array) in zip(slots, arrays, strict=False):
            layer.weights[role] = array
            if name.rpartition("/")[2].startswith("moving_") and not role.startswith("moving_"):
                problem = problem or f"the weight {name!r} is out of order."
        for layer in member.walk():
            layer.problem = problem and f"in {member.name!r}, {problem}"


def _own_slots(layer: Layer) -> list[_Slot]:
    if layer.op == "SpectralNormalization":  # Its first weight is the wrapped layer's.
        return [*_own_slots(layer.children["layer"])[:1], (layer, "vector_u")]
    return [(layer, role) for role in _roles(layer)]


def _slots(layer: Layer) -> tuple[list[_Slot], list[_Slot]]:
    """List the trainable weights of a layer and all inside it, and then the others."""
    trainable = [slot for slot in _own_slots(layer) if slot[1] not in _NEVER_TRAINED]
    frozen = [slot for slot in _own_slots(layer) if slot[1] in _NEVER_TRAINED]
    for child in layer.children.values():
        inner = _slots(child)
        trainable, frozen = trainable + inner[0], frozen + inner[1]
    if layer.is_trainable:
        return trainable, frozen
    if layer.version == 3:
        return [], [slot for part in layer.walk() for slot in _own_slots(part)]
    return [], trainable + frozen


def _mismatch(found: int, needed: int) -> str:
    return (
        f"the file has {found} weights where Keras's own layer has {needed}. "
        "It may be a custom layer of the same name: export the model with model.export('folder')."
    )
