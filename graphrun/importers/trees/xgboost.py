"""Read the document that XGBoost's `save_model` writes, as JSON or as UBJSON."""

import json
import re
from itertools import pairwise
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from graphrun.errors import require
from graphrun.formats.failures import damaged
from graphrun.formats.storage.files import decoded
from graphrun.formats.storage.notes import note
from graphrun.formats.tables.named import Category, Columns
from graphrun.importers.source import SourceNode
from graphrun.importers.trees.booster import Booster, Tree
from graphrun.importers.trees.objectives import XGBOOST, XGBOOST_EXPONENTIAL, XGBOOST_LOGISTIC
from graphrun.importers.trees.ubjson import parse_ubjson
from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.limits import check_deadline, reserve

_Int = Annotated[int, Meta(ge=-(2**31), lt=2**32)]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class _TreeParameters(Struct):
    size_leaf_vector: _Count = 0


class _SavedTree(Struct):
    tree_param: _TreeParameters
    left_children: list[_Int]
    right_children: list[_Int]
    split_indices: list[_Int]
    split_conditions: list[float]
    default_left: list[bool]
    base_weights: list[float] = []
    leaf_weights: list[float] | None = None
    categories: list[_Count] = []
    categories_nodes: list[_Count] = []
    categories_segments: list[_Count] = []
    categories_sizes: list[_Count] = []


class _Encoding(Struct):
    """One column's categories: numbers or, with `offsets`, the bytes of strings."""

    values: list[int | float]
    offsets: list[_Count] | None = None


class _Categories(Struct):
    enc: list[_Encoding] | None = None


class _ForestParameters(Struct):
    num_parallel_tree: _Count = 1


class _SavedModel(Struct):
    trees: list[_SavedTree] = []
    tree_info: list[_Count] = []
    iteration_indptr: list[_Count] = []
    gbtree_model_param: _ForestParameters = msgspec.field(default_factory=_ForestParameters)
    cats: _Categories = msgspec.field(default_factory=_Categories)
    weights: list[float] | None = None


class _SavedBooster(Struct):
    name: str
    model: _SavedModel | None = None
    gbtree: "_SavedBooster | None" = None
    weight_drop: list[float] | None = None


class _Parameters(Struct):
    base_score: str
    num_feature: _Count
    num_class: _Count = 0
    num_target: _Count = 1


class _Objective(Struct):
    name: str


class _Attributes(Struct):
    best_iteration: _Int | None = None
    best_ntree_limit: _Int | None = None
    scikit_learn: str | None = None


class _Learner(Struct):
    gradient_booster: _SavedBooster
    learner_model_param: _Parameters
    objective: _Objective
    attributes: _Attributes = msgspec.field(default_factory=_Attributes)
    feature_names: list[str] = []
    feature_types: list[str] = []


class _Document(Struct):
    learner: _Learner
    version: list[int] = []


def read_booster(data: memoryview, is_binary: bool) -> Booster:
    document = _document(data, is_binary)
    learner = document.learner
    booster, parameters = learner.gradient_booster, learner.learner_model_param
    require(
        booster.name in ("gbtree", "dart", "gblinear"),
        f"graphrun does not know XGBoost's booster {booster.name!r}.",
    )
    model = (booster.gbtree or booster).model
    _check(model, "it has no model")
    assert model
    # XGBoost keeps the name that a model was trained with, and this one is an old alias.
    objective = learner.objective.name.replace("reg:linear", "reg:squarederror")
    base = _base_margin(parameters, objective)
    scales = [1.0] * len(model.trees) if booster.weight_drop is None else booster.weight_drop
    _check(len(model.trees) == len(model.tree_info) == len(scales), "it lacks some of its trees")
    trees = list(zip(model.trees, model.tree_info, scales, strict=True))
    weights = None
    if booster.name == "gblinear":
        shape = parameters.num_feature + 1, len(base)
        _check(len(model.weights or ()) == shape[0] * shape[1], "it lacks some of its weights")
        table = _floats(model.weights).reshape(shape)
        require(
            document.version[:2] <= [3, 2] or (base == base[0]).all(),
            "it is a linear booster with several base scores, from an XGBoost newer than 3.2.",
        )
        # XGBoost's linear booster starts every target from the first base score.
        weights, base = table[:-1], base[0] + table[-1]
    return Booster(
        XGBOOST,
        SourceNode(objective, "objective"),
        parameters.num_feature,
        base,
        [_tree(*each) for each in trees[: _trees_used(learner.attributes, model, len(base))]],
        [_as_category],
        weights,
        _columns(document, model),
        _missing_value(learner.attributes),
    )


def _as_category(b: Builder, x: Var) -> Var:
    """XGBoost drops a fraction, and takes no negative value for a category."""
    return b.Floor(x)


def _check(condition: object, sign: str) -> None:
    if not condition:
        raise damaged("XGBoost", sign)


def _floats(values: Any) -> Tensor:
    with np.errstate(all="ignore"):
        return np.array(values, np.float32)


def _document(data: memoryview, is_binary: bool) -> _Document:
    try:
        # Python's own parser, as XGBoost writes NaN and Infinity.
        fields = parse_ubjson(data) if is_binary else json.loads(decoded(data))
        # A checkpoint has the model beside the settings for training.
        return msgspec.convert(fields.get("Model", fields), _Document, strict=False)
    except (json.JSONDecodeError, msgspec.ValidationError) as error:
        raise damaged("XGBoost", str(error)) from None


def _base_margin(parameters: _Parameters, objective: str) -> Tensor:
    """What each target's margin starts from. The file has one score, or a list of them."""
    targets = max(parameters.num_class, parameters.num_target, 1)
    reserve([targets], 64)
    try:
        scores = _floats([float(x) for x in parameters.base_score.strip("[]").split(",")])
    except ValueError:
        raise damaged("XGBoost", "its base_score is not a number") from None
    _check(len(scores) in (1, targets), f"it has {len(scores)} base scores for {targets} outputs")
    with np.errstate(all="ignore"):
        if objective in XGBOOST_LOGISTIC:
            scores = -np.log(1 / scores - 1)
        elif objective in XGBOOST_EXPONENTIAL:
            scores = np.log(scores)
    return np.broadcast_to(scores, targets)


def _trees_used(attributes: _Attributes, model: _SavedModel, targets: int) -> int:
    """How many trees the object that saved the file predicts with."""
    best, count = attributes.best_iteration, len(model.trees)
    if best is None or best < 0:
        return count
    if best + 1 < len(model.iteration_indptr):
        up_to_best = model.iteration_indptr[best + 1]
    else:  # Before XGBoost 2, each round has the same number of trees.
        per_target = (best + 1) * model.gbtree_model_param.num_parallel_tree
        up_to_best = max(per_target, attributes.best_ntree_limit or 0) * targets
    if attributes.scikit_learn is None and up_to_best < count:
        note(
            "a Booster saved this model, so all its trees are used, as in Booster.predict. "
            f"To stop at its best iteration, save booster[:{best + 1}]."
        )
        return count
    return up_to_best


def _missing_value(attributes: _Attributes) -> float | None:
    """An estimator's `missing`, unless that is NaN. Only XGBoost 1 saves it."""
    found = re.search(
        r'"missing": (-?(Infinity|\d+(\.\d*)?(e[+-]?\d+)?))', attributes.scikit_learn or ""
    )
    return float(found[1]) if found else None


def _tree(tree: _SavedTree, target: int, scale: float) -> Tree:
    check_deadline()
    lists = tree.left_children, tree.right_children, tree.split_indices, tree.default_left
    count = len(tree.split_conditions)
    _check(count and all(len(each) == count for each in lists), "a tree's lists differ in length")
    left, right, feature, default_left = (np.array(each, np.int64) for each in lists)
    conditions = _floats(tree.split_conditions)
    branches = np.flatnonzero(left != -1)
    children = np.concatenate([left[branches], right[branches]])
    _check(((children > 0) & (children < count)).all(), "a node's child does not exist")
    # Pruning leaves nodes behind that are no one's child.
    leaves = np.setdiff1d(np.append(children, 0), branches)
    links = np.zeros(count, np.int64)
    links[branches], links[leaves] = np.arange(len(branches)), ~np.arange(len(leaves))

    sets = zip(tree.categories_nodes, tree.categories_segments, tree.categories_sizes, strict=False)
    categories = {
        int(links[node]): np.array(tree.categories[start : start + size])
        for node, start, size in sets
        if node < count and left[node] != -1
    }
    # The categories that are listed go right.
    is_set = np.isin(np.arange(len(branches)), list(categories))
    lower, upper = links[left[branches]], links[right[branches]]
    with np.errstate(all="ignore"):
        return Tree(
            feature=feature[branches],
            view=is_set.astype(np.int64),
            threshold=np.nextafter(conditions[branches], np.float32(-np.inf)),
            left=np.where(is_set, upper, lower),
            right=np.where(is_set, lower, upper),
            missing_goes_left=default_left[branches].astype(bool) ^ is_set,
            categories=categories,
            values=_leaf_values(tree, leaves, conditions, right) * scale,
            target=target,
        )


def _leaf_values(tree: _SavedTree, leaves: Tensor, conditions: Tensor, right: Tensor) -> Tensor:
    width = tree.tree_param.size_leaf_vector
    if width <= 1:
        return conditions[leaves, None]
    # Before XGBoost 3.2, each node has a vector. Since then, only each leaf has.
    is_by_node = tree.leaf_weights is None
    weights = _floats(tree.base_weights if is_by_node else tree.leaf_weights)
    rows = leaves if is_by_node else right[leaves]
    _check(rows.min() >= 0 and (rows.max() + 1) * width <= len(weights), "a leaf has no values")
    return weights[rows[:, None] * width + np.arange(width)]


def _columns(document: _Document, model: _SavedModel) -> Columns | None:
    names, types = document.learner.feature_names, document.learner.feature_types
    if not names:
        return None
    features = document.learner.learner_model_param.num_feature
    _check(len(set(names)) == len(names) == features, "its features and their names do not match")
    stored = dict(zip(names, model.cats.enc or (), strict=False))
    categories = {
        name: _categories(stored[name], document.version) if name in stored else []
        for name, kind in zip(names, types, strict=False)
        if kind == "c"
    }
    return Columns(names, categories)


def _categories(encoding: _Encoding, version: list[int]) -> list[Category]:
    if encoding.offsets is None:
        return list(encoding.values)
    _check(all(type(byte) is int for byte in encoding.values), "a category is not text")
    data, spans = bytes(int(byte) % 256 for byte in encoding.values), pairwise(encoding.offsets)
    if version[:2] > [3, 2]:
        return [data[start:stop].decode(errors="replace") for start, stop in spans]
    # The offsets count characters, but the file holds only so many bytes. So beyond ASCII, the last
    # names are lost.
    text = data.decode(errors="ignore")
    return [text[start:stop] if stop <= len(text) else None for start, stop in spans]
