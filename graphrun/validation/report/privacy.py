"""Tell a model's settings from its data, which a report or a reproducer must not pass on.

Data is the inputs, the weights and the vocabularies. Only what is known to be a setting is shown.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from graphrun.ir import Graph, Node, SparseTensor
from graphrun.ops import Trait, has_trait
from graphrun.ops.signature import find_schema

_SIZE_OPERANDS = re.compile(
    r"(\w+_)?shape|sizes?|ax[ei]s|starts|ends|steps|pads|repeats|split|scales|roi|K|depth"
    r"|dft_length|frame_step|frame_length"
)
_CHOICES = re.compile(
    r"\w*(mode|modes|type|policy|format)|activations?|aggregate_function|approximate|auto_pad"
    r"|case_change_action|cast_to|direction|equation|locale|map_form|norm|post_transform"
    r"|reduction|to|update_rule"
)
_DATA = re.compile(r"(\w+_)?value(_\w+)?|default_\w+|pool_\w+|ngram_\w+|weights|\w+_id")
_FLOAT_LISTS = ("activation_alpha", "activation_beta", "scales")

# An error's own words, after ours. Those that start as listed are known to quote no value.
_QUOTED_ERROR = re.compile(
    r"(^Cause|\bfails[\w ]*|\bcannot take it): "
    r"(?!Could not find an implementation|its process |no answer after).*",
    re.DOTALL,
)
_LEFT_OUT = r"\1: see the text report, as an error's words may quote the model's data."


def is_setting(node: Node, name: str) -> bool:
    """Whether an attribute says how the op works, as `strides` and `epsilon` do."""
    value = node.attributes[name]
    kinds = set(map(type, value)) if isinstance(value, tuple) else {type(value)}
    if any(issubclass(kind, np.ndarray | SparseTensor) for kind in kinds) or _DATA.fullmatch(name):
        return False
    if any(issubclass(kind, str | bytes) for kind in kinds):
        return bool(_CHOICES.fullmatch(name))
    if node.domain not in ("", "com.microsoft"):  # These keep weights and labels in attributes.
        return not isinstance(value, tuple | float)
    is_float_list = isinstance(value, tuple) and any(issubclass(kind, float) for kind in kinds)
    return not is_float_list or name in _FLOAT_LISTS


def size_operands(node: Node) -> Iterator[str]:
    """The inputs that a standard op takes as sizes, axes or bounds."""
    if node.full_op == "ConstantOfShape":
        yield from node.inputs
    elif not node.domain and (schema := find_schema(node.op, node.opset)):
        for formal, name in zip(schema.inputs, node.inputs, strict=False):
            if name and _SIZE_OPERANDS.fullmatch(formal.name):
                yield name


def input_independent(graph: Graph, outer: set[str]) -> set[str]:
    """The values that no element of an input reaches. `outer` has those of the graphs around."""
    names = (outer - graph.defined) | (graph.constants.keys() - set(graph.inputs))
    for node in graph.nodes:
        if has_trait(node, Trait.SHAPE_ONLY) or names.issuperset(node.reads):
            names.update(node.outputs)
    return names


def without_quoted_error(sentence: str) -> str:
    """The sentence up to where it quotes an error, such as that of an index out of range."""
    return _QUOTED_ERROR.sub(_LEFT_OUT, sentence)
