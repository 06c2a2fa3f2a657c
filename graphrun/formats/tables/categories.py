"""Spelling a CSV file's categories as the model's encoders do.

To an encoder, `Rome ` with a space is an unknown category, and it gives its default in silence.
"""

import unicodedata
from collections import Counter

import numpy as np

from graphrun.errors import listing
from graphrun.formats.storage.notes import note
from graphrun.ir import Graph, Tensor

# The attributes in which LabelEncoder, OneHotEncoder and CategoryMapper list their strings.
_CATEGORY_LISTS = ("keys_strings", "keys_tensor", "cats_strings", "classes_strings")


def as_it_looks(text: str) -> str:
    """Text without what a spreadsheet does not show: outer spaces, and how accents are encoded."""
    return unicodedata.normalize("NFC", text.strip())


def with_known_spellings(graph: Graph, name: str, cells: Tensor) -> Tensor:
    """An input's strings, where each that looks just like one category becomes that category."""
    known = _categories(graph, name)
    looks = Counter(map(as_it_looks, known))
    by_look = {as_it_looks(x): x for x in known if looks[as_it_looks(x)] == 1}
    unknown = set(cells.flat) - known if known else ()
    changes = {cell: by_look[look] for cell in unknown if (look := as_it_looks(cell)) in by_look}
    if not changes:
        return cells
    note(
        f"in {name!r}, read {listing(sorted(changes), 5)} as the model's category that differs "
        "only in spaces or in the encoding of accents."
    )
    return np.array([changes.get(cell, cell) for cell in cells.flat], object).reshape(cells.shape)


def _categories(graph: Graph, name: str) -> set[str]:
    """The strings that are listed by the first encoders that an input reaches."""
    found: set[str] = set()
    reached = {name}
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            listed = [text for key in _CATEGORY_LISTS for text in node.attributes.get(key, ())]
            found.update(text for text in listed if isinstance(text, str))
            if not listed:
                reached.update(node.outputs)
    return found
