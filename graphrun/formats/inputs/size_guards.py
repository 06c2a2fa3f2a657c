"""What a model requires of its inputs' free sizes. ONNX's types cannot say it, so metadata does."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from graphrun.errors import GraphrunError, require
from graphrun.ir import Graph, Notes, Value

METADATA_KEY = "graphrun.sizes"
_WAY_OUT = (
    "The model was exported for such sizes only, and could be wrong for others. "
    "Export it again with an example of this size."
)


@dataclass(frozen=True)
class InputSizes:
    """One input's metadata.

    `names` has a name for each axis, or None. Axes of one name must be equal, in all inputs.
    A scalar input has one name, which stands for its value. `example` has sizes that are allowed.
    """

    names: list[str | None]
    conditions: list[str] = field(default_factory=list)
    example: list[int | None] = field(default_factory=list)


class SizeGuards:
    """The requirements of all of a graph's inputs."""

    def __init__(self, inputs: Mapping[str, InputSizes], scalars: frozenset[str]) -> None:
        from graphrun.formats.inputs.conditions import Condition

        self.inputs, self._scalars = inputs, scalars
        texts = dict.fromkeys(text for each in inputs.values() for text in each.conditions)
        self.conditions = list(map(Condition, texts))
        self._check_once = lru_cache(256)(self._check_in_order)

    def check(self, feeds: Mapping[str, Value]) -> None:
        """Raise if these tensors break a requirement. This is on the path of every run."""
        key: list[Any] = []
        for name in self.inputs:
            x = feeds.get(name)
            key.append(() if x is None else x.shape or (x.item(),))
        self._check_once(*key)

    def _check_in_order(self, *shapes: tuple[int, ...]) -> None:
        self.check_shapes(dict(zip(self.inputs, shapes, strict=True)))

    def check_shapes(self, shapes: Mapping[str, tuple[Any, ...]]) -> None:
        """Raise if the sizes break a requirement. One on a size that is None or absent is skipped.

        A size is an int, or anything that computes and compares as one.
        """
        sizes: dict[str, Any] = {}
        places: dict[str, tuple[str, int]] = {}
        for name, each in self.inputs.items():
            for axis, (key, size) in enumerate(zip(each.names, shapes.get(name, ()), strict=False)):
                if key is None or size is None:
                    continue
                first = places.setdefault(key, (name, axis))
                if sizes.setdefault(key, size) != size:
                    raise GraphrunError(
                        f"{self._stated(name, axis, size)} and {self._stated(*first, sizes[key])}, "
                        "but the model requires them to be equal."
                    )
        for condition in self.conditions:
            if sizes.keys() >= set(condition.names) and not condition.holds(sizes):
                facts = " and ".join(self._stated(*places[x], sizes[x]) for x in condition.names)
                spelled = {x: self._spelled(*places[x]) for x in condition.names}
                text = re.sub(r"\w+", lambda x: spelled.get(x[0], x[0]), condition.text)  # noqa: B023
                raise GraphrunError(f"{facts}, but the model requires {text!r}. {_WAY_OUT}")

    def _stated(self, name: str, axis: int, size: int) -> str:
        fact = f"is {size}" if name in self._scalars else f"has size {size} on axis {axis}"
        return f"input {name!r} {fact}"

    def _spelled(self, name: str, axis: int) -> str:
        return name if name in self._scalars else f"{name}.shape[{axis}]"


_GUARDS: WeakKeyDictionary[Graph, SizeGuards | None] = WeakKeyDictionary()


def size_guards(graph: Graph) -> SizeGuards | None:
    """The graph's requirements, or None if it has none."""
    if graph not in _GUARDS:
        notes = {name: graph.value_notes.get(name, Notes()).metadata for name in graph.inputs}
        texts = {name: x[METADATA_KEY] for name, x in notes.items() if METADATA_KEY in x}
        _GUARDS[graph] = _parsed(graph, texts) if texts else None
    return _GUARDS[graph]


def _parsed(graph: Graph, texts: Mapping[str, str]) -> SizeGuards:
    import msgspec

    shapes: Any = {name: getattr(graph.types.get(name), "shape", None) for name in texts}
    try:
        inputs = {name: msgspec.json.decode(text, type=InputSizes) for name, text in texts.items()}
        for name, shape in shapes.items():
            fits = shape is not None and len(inputs[name].names) == max(len(shape), 1)
            require(fits, f"it does not name each axis of {name!r}")
        return SizeGuards(inputs, frozenset(name for name in texts if not shapes[name]))
    except (msgspec.DecodeError, UnicodeError, GraphrunError) as error:
        raise GraphrunError(
            f"the inputs' metadata {METADATA_KEY!r} is not valid ({error}). "
            "Convert the model from its source again."
        ) from None


def example_sizes(graph: Graph) -> dict[tuple[str, int], int]:
    """Sizes that meet the requirements, by input and axis."""
    guards = size_guards(graph)
    return {
        (name, axis): size
        for name, each in (guards.inputs if guards else {}).items()
        for axis, size in enumerate(each.example)
        if size is not None
    }


def with_size_guards(graph: Graph, inputs: Mapping[str, InputSizes]) -> Graph:
    """Put requirements in the metadata of those of `inputs` that the graph has."""
    for name in (name for name in graph.inputs if name in inputs):
        text = json.dumps({key: x for key, x in asdict(inputs[name]).items() if x})
        graph = graph.with_metadata(name, METADATA_KEY, text)
    return graph
