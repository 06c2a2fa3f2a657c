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
from graphrun.importers.converter import Converter
from graphrun.importers.request import Request
from graphrun.importers.trees.booster import Booster, LinearLeaves, Tree
from graphrun.ir import Node, Program, Tensor, TensorType
from graphrun.ir.builder import Builder, Var
from graphrun.limits import check_deadline, reserve

_FLOAT = np.dtype(np.float32)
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
    b = Converter(table, {_INPUT: TensorType(_FLOAT, ("rows", booster.features))})
    margin = _margin(b, booster, b.var(_INPUT))
    values = {**b.apply(booster.objective, margin), "margin": margin}
    usual = ("label", "probabilities") if "label" in values else ("prediction",)
    names = dict.fromkeys([*usual, *(name for name in request.outputs or () if name in values)])
    program = b.program({name: values[name] for name in names})
    if booster.columns:
        program = replace(program, graph=with_columns(program.graph, _INPUT, booster.columns))
    shapes = {name: shape for name, shape in request.shapes.items() if name not in request.inputs}
    return replace(request, shapes=shapes, inputs=()).applied(program)


def _margin(b: Builder, booster: Booster, x: Var) -> Var:
    if booster.missing is not None:
        x = b.Where(b.Equal(x, booster.missing), np.nan, x)
    if booster.weights is not None:
        return b.Where(b.IsNaN(x), 0, x) @ booster.weights + booster.base.astype(_FLOAT)
    if any(tree.linear for tree in booster.trees):
        return _margin_of_linear_trees(b, booster, x)
    return _ensemble(b, booster, x)


def _ensemble(b: Builder, booster: Booster, x: Var) -> Var:
    """Add the tree op. Its input is the views that the trees read, side by side."""
    trees = booster.trees or [_single_leaf(len(booster.base))]
    used = np.unique(np.concatenate([tree.view for tree in trees])).tolist() or [0]
    views = [booster.views[view - 1](b, x) if view else x for view in used]
    parts: dict[str, list[Tensor]] = {}
    for number, tree in enumerate(trees):
        check_deadline()
        columns = tree.feature + booster.features * np.searchsorted(used, tree.view)
        for name, values in _tree_attributes(replace(tree, feature=columns), number).items():
            parts.setdefault(name, []).append(values)
    attributes: dict[str, Any] = {k: tuple(np.concatenate(v).tolist()) for k, v in parts.items()}
    attributes["n_targets"] = len(booster.base)
    attributes["base_values"] = tuple(booster.base.astype(_FLOAT).tolist())
    features = b.Concat(*views, axis=1) if views[1:] else views[0]
    outputs = (b.fresh_name("trees"),)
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
    leaves, targets = tree.values.shape
    # With the leaves last and reversed, a negative child indexes this too.
    ids = np.concatenate([starts, tests + np.arange(leaves)[::-1]])
    modes, thresholds = np.full(tests, _AT_MOST), tree.threshold[owner].astype(_FLOAT)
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
        "target_treeids": np.full(tree.values.size, number),
        "target_nodeids": np.repeat(tests + np.arange(leaves), targets),
        "target_ids": np.tile(tree.target + np.arange(targets), leaves),
        "target_weights": tree.values.astype(_FLOAT).ravel(),
    }


def _margin_of_linear_trees(b: Builder, booster: Booster, x: Var) -> Var:
    """The tree op finds each tree's leaf, and other ops apply that leaf's model, in float64.

    A leaf that would read a NaN gives its plain value.
    """
    trees, count = booster.trees, len(booster.trees)
    numbered = [
        replace(tree, values=np.arange(len(tree.values))[:, None], target=at)
        for at, tree in enumerate(trees)
    ]
    firsts = np.cumsum([0, *(len(tree.values) for tree in trees[:-1])])
    found = _ensemble(b, replace(booster, trees=numbered, base=np.zeros(count)), x)
    leaves = found.astype(np.int64) + firsts
    constants, features, coefficients = _leaf_models(trees, booster.features)
    padded = b.Pad(x, [0, 0, 0, 1])
    values = b.Gather(constants, leaves)
    is_missing = None
    for feature, coefficient in zip(features, coefficients, strict=True):
        term = b.GatherElements(padded, b.Gather(feature, leaves), axis=1)
        values += term.astype(np.float64) * b.Gather(coefficient, leaves)
        is_missing = b.IsNaN(term) if is_missing is None else is_missing | b.IsNaN(term)
    if is_missing is not None:
        plain = np.concatenate([tree.values[:, 0] for tree in trees])
        values = b.Where(is_missing, b.Gather(plain, leaves), values)
    # The trees take the targets in turn.
    rounds = b.Reshape(values, [-1, count // len(booster.base), len(booster.base)])
    return b.ReduceSum(rounds, [1], keepdims=0).astype(_FLOAT)


def _leaf_models(trees: Sequence[Tree], padding: int) -> tuple[Tensor, Tensor, Tensor]:
    """All leaves' constants, and their features and coefficients as [terms, leaves]."""
    none = np.zeros(0, np.int64)
    models = [
        tree.linear or LinearLeaves(tree.values[:, 0], np.zeros(len(tree.values), int), none, none)
        for tree in trees
    ]
    sizes = np.concatenate([model.sizes for model in models])
    reserve((len(sizes), int(sizes.max())), 16)
    is_term = np.arange(sizes.max()) < sizes[:, None]
    features, coefficients = np.full(is_term.shape, padding), np.zeros(is_term.shape)
    features[is_term] = np.concatenate([model.features for model in models])
    coefficients[is_term] = np.concatenate([model.coefficients for model in models])
    return np.concatenate([model.constants for model in models]), features.T, coefficients.T
