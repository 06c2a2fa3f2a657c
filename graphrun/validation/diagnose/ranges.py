"""Notes on NaN, infinity and the range of float16."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from graphrun.errors import counted
from graphrun.ir import Graph, Node, Value
from graphrun.ops import Trait, has_trait
from graphrun.validation.compare.distance import is_continuous, magnitudes, wide
from graphrun.validation.report.results import Note, NoteKind
from graphrun.validation.report.words import joined

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_NAMED = 5
_NOT_FINITE: dict[NoteKind, tuple[str, np.ufunc]] = {
    "nan": ("NaN", np.isnan),
    "infinity": ("infinity", np.isinf),
}


class RangeMonitor:
    """Watches the values of a run for NaN, infinity and numbers too large for float16."""

    def __init__(self, opening: str = "The first") -> None:
        self._opening = opening
        self._first: dict[str, Note] = {}
        self._too_large: dict[str, tuple[float, str]] = {}
        self._seen: set[str] = set()

    def watch(self, node: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        """Look at the inputs and outputs of a node that has run."""
        # Inputs and weights have no node of their own, so they are looked at when first read.
        for name, value in zip(node.inputs, inputs, strict=True):
            if name not in self._seen:
                self._check_range(node, name, value)
        for name, value in zip(node.outputs, outputs, strict=True):
            if not self._check_range(node, name, value):
                self._trace(node, name, wide(value), inputs)

    def next_sample(self, graph: Graph) -> None:
        """Forget the values of the last run, but for the weights, which do not change."""
        self._seen &= graph.constants.keys() - graph.inputs

    def _check_range(self, node: Node, name: str, value: Value) -> bool:
        """Whether all is finite."""
        self._seen.add(name)
        if not name or not is_continuous(value) or not value.size:
            return True
        numbers = wide(value)
        peak = float(max(numbers.max(), -numbers.min()))
        finite = bool(np.isfinite(peak))
        peak = peak if finite else float(magnitudes(value).max())
        if peak > max(_FLOAT16_MAX, self._too_large.get(name, (0.0, ""))[0]):
            self._too_large[name] = peak, node.label
        return finite

    def _trace(self, node: Node, name: str, value: Value, inputs: Sequence[Value]) -> None:
        if has_trait(node, Trait.MOVES):  # Such as a constant mask: the model asks for these.
            return
        given = [wide(x) for x in inputs if is_continuous(x)]
        if any(np.isnan(x).any() for x in given):
            return
        source = "finite inputs" if all(np.isfinite(x).all() for x in given) else "an infinity"
        for kind, (word, found) in _NOT_FINITE.items():
            count = int(np.count_nonzero(found(value)))
            if count and kind not in self._first and (kind == "nan" or source == "finite inputs"):
                message = (
                    f"{self._opening} {word} comes from {node}, out of {source}: "
                    f"{count:,} of {counted(value.size, 'element')} of {name!r}."
                )
                self._first[kind] = Note(kind, message, [node.label])

    def first_notes(self) -> list[Note]:
        """Notes on the first NaN and the first infinity."""
        return list(self._first.values())

    def notes(self) -> list[Note]:
        """The `first_notes`, and one on the values that would overflow float16."""
        notes = self.first_notes()
        if large := self._too_large:
            largest = heapq.nlargest(_NAMED, large, key=lambda name: large[name][0])
            shown = [
                f"{name!r} (over 1e{math.floor(math.log10(large[name][0]))})" for name in largest
            ]
            rest = [f"{len(large) - _NAMED:,} more"] * (len(large) > _NAMED)
            message = (
                f"{counted(len(large), 'value')} would overflow float16, which ends at "
                f"{_FLOAT16_MAX:,.0f}: {joined(shown + rest)}."
            )
            nodes = list(dict.fromkeys(label for _, label in large.values()))
            notes.append(Note("float16", message, nodes))
        return notes
