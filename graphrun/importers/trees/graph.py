"""A Booster as ONNX nodes: one TreeEnsembleRegressor for the margin, then the objective's ops.

That op is in every runtime that has trees. Its own post transforms and TreeEnsembleClassifier are
left alone, since runtimes disagree on what they mean.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.errors import listing, require
from graphrun.formats.tables.named import with_columns
from graphrun.formats.tables.thresholds import rounded_down, with_thresholds
from graphrun.importers.converter import Converter
from graphrun.importers.request import Request
from graphrun.importers.trees.booster import Booster, Tree
from graphrun.importers.trees.linear_leaves import centres, in_two_parts, with_coefficients
from graphrun.ir import Node, Program, Tensor, TensorType
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import code_of_dtype
from graphrun.limits import check_deadline

_FLOAT, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_INPUT = "input"
_MODES = np.array(["BRANCH_LEQ", "BRANCH_EQ", "LEAF"], object)
_AT_MOST, _EQUAL, _LEAF = range(3)
# A categorical feature is made whole before it is tested, so it never has this value.
_NO_CATEGORY = 0.5


def imported(booster: Booster, request: Request) -> Program:
    """The model's program. A classifier also has `prediction` and `margin`, if they are named."""
    table = booster.objectives
    require(
        booster.objective.op in table.functions,
        f"graphrun does not know {table.system}'s objective {booster.objective.op!r}. "
        f"It knows {listing(table.functions, len(table.functions))}.",
    )
    is_double = booster.thresholds is not None and request.dtypes.get(_INPUT, _FLOAT) == _DOUBLE
    kind = TensorType(_DOUBLE if is_double else _FLOAT, ("rows", booster.features))
    b = Converter(table, {_INPUT: kind})
    margin = _margin(b, booster, b.var(_INPUT))
    values = {**b.apply(booster.objective, margin), "margin": margin}
    usual = ("label", "probabilities") if "label" in values else ("prediction",)
    names = dict.fromkeys([*usual, *(name for name in request.outputs or () if name in values)])
    program = b.program({name: values[name] for name in names})
    if booster.columns:
        program = replace(program, graph=with_columns(program.graph, _INPUT, booster.columns))
    if booster.thresholds and not is_double:
        program = replace(program, graph=with_thresholds(program.graph, _INPUT, booster.thresholds))
    shapes = {name: shape for name, shape in request.shapes.items() if name not in request.inputs}
    return replace(request, shapes=shapes, inputs=()).applied(program)


def _margin(b: Builder, booster: Booster, x: Var) -> Var:
    if booster.missing is not None:
        x = b.Where(b.Equal(x, booster.missing), np.nan, x)
    if booster.weights is not None:
        return b.Where(b.IsNaN(x), 0, x) @ booster.weights + booster.base.astype(_FLOAT)
    if any(tree.linear for tree in booster.trees):
        margins = (_linear_margin(b, booster, x, target) for target in range(len(booster.base)))
        return b.Concat(*margins, axis=1)
    return _ensemble(
        b, booster, x, booster.trees or [_single_leaf(len(booster.base))], booster.base
    )


def _ensemble(b: Builder, booster: Booster, x: Var, trees: Sequence[Tree], base: Tensor) -> Var:
    """Add the tree op. Its input is the views that the trees read, side by side."""
    used = np.unique(np.concatenate([tree.view for tree in trees])).tolist() or [0]
    views = [booster.views[view - 1](b, x) if view else x for view in used]
    parts: dict[str, list[Tensor]] = {}
    for number, tree in enumerate(trees):
        check_deadline()
        columns = tree.feature + booster.features * np.searchsorted(used, tree.view)
        for name, values in _tree_attributes(replace(tree, feature=columns), number).items():
            parts.setdefault(name, []).append(values)
    thresholds = np.concatenate(parts.pop("nodes_values"))
    attributes: dict[str, Any] = {k: tuple(np.concatenate(v).tolist()) for k, v in parts.items()}
    if x.dtype == _DOUBLE:
        attributes["nodes_values_as_tensor"] = thresholds
    else:
        attributes["nodes_values"] = tuple(rounded_down(thresholds).tolist())
    attributes["n_targets"] = len(base)
    features = b.Concat(*views, axis=1) if views[1:] else views[0]
    outputs = (b.fresh_name("trees"),)
    attributes["base_values"] = tuple(base.astype(_FLOAT).tolist())
    return b.add(
        Node("TreeEnsembleRegressor", (features.name,), outputs, attributes, 3, "ai.onnx.ml")
    )


def _single_leaf(targets: int) -> Tree:
    """A tree that adds nothing, since runtimes refuse an ensemble with none."""
    none = np.zeros(0, np.int64)
    return Tree(none, none, none, none, none, none, {}, np.zeros((1, targets)), 0)


def _tree_attributes(tree: Tree, number: int) -> dict[str, Tensor]:
    """One tree's part of each list. A set of categories becomes a chain of tests for equality."""
    sets = {
        at: members if len(members) else [_NO_CATEGORY] for at, members in tree.categories.items()
    }
    lengths = np.ones(len(tree.left), np.int64)
    lengths[list(sets)] = [len(members) for members in sets.values()]
    starts, tests = np.cumsum(lengths) - lengths, int(lengths.sum())
    owner = np.repeat(np.arange(len(lengths)), lengths)
    leaves = len(tree.values)
    # Zeros are kept, as onnxruntime can drop the base of a target that gets no vote. But most
    # coefficients are zero, and have no base.
    is_vote = (tree.values != 0) | (np.arange(tree.values.shape[1]) == 0) | (tree.linear is None)
    voters, targets = np.nonzero(is_vote)
    # With the leaves last and reversed, a negative child indexes this too.
    ids = np.concatenate([starts, tests + np.arange(leaves)[::-1]])
    modes, thresholds = np.full(tests, _AT_MOST), tree.threshold[owner].astype(_DOUBLE)
    for at, members in sets.items():
        chain = slice(starts[at], starts[at] + len(members))
        modes[chain], thresholds[chain] = _EQUAL, members
    if_false = np.arange(1, tests + 1)
    if_false[starts + lengths - 1] = ids[tree.right]

    def with_leaves(values: Tensor, filler: int = 0) -> Tensor:
        return np.concatenate([values, np.full(leaves, filler, values.dtype)])

    return {
        "nodes_treeids": np.full(tests + leaves, number),
        "nodes_nodeids": np.arange(tests + leaves),
        "nodes_modes": _MODES[with_leaves(modes, _LEAF)],
        "nodes_featureids": with_leaves(tree.feature[owner]),
        "nodes_values": with_leaves(thresholds),
        "nodes_truenodeids": with_leaves(ids[tree.left][owner]),
        "nodes_falsenodeids": with_leaves(if_false),
        "nodes_missing_value_tracks_true": with_leaves(tree.missing_goes_left[owner].astype(int)),
        "target_treeids": np.full(len(voters), number),
        "target_nodeids": tests + voters,
        "target_ids": tree.target + targets,
        "target_weights": tree.values[voters, targets].astype(_FLOAT),
    }


def _linear_margin(b: Builder, booster: Booster, x: Var, target: int) -> Var:
    """One target's margin, from trees with linear leaves. Their terms are added in float64."""
    trees = [tree for tree in booster.trees if tree.target == target]
    features, centre = centres(trees)
    trees = in_two_parts([with_coefficients(tree, features, centre) for tree in trees])
    width = 1 + len(features)
    sums = b.Cast(_ensemble(b, booster, x, trees, np.zeros(2 * width)), to=code_of_dtype(_DOUBLE))
    coarse, fine = b.Split(sums, [width, width], axis=1, outputs=2)
    constant, slopes = b.Split(coarse + fine, [1, len(features)], axis=1, outputs=2)
    offsets = b.Cast(b.Gather(x, features, axis=1), to=code_of_dtype(_DOUBLE)) - centre
    # A feature that none of the row's leaves reads may be NaN or infinite.
    terms = b.Where(b.Equal(slopes, 0), 0, slopes * offsets)
    margin = constant + float(booster.base[target]) + b.ReduceSum(terms, [1])
    return b.Cast(margin, to=code_of_dtype(_FLOAT))
