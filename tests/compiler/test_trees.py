import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.support import check, node, rngs, sizes, threads, with_specials

# Features and thresholds come from a few values, so that ties are common.
LEVELS = np.array([-np.inf, -3e9, -1, -0.0, 0, 0.1, 0.5, 1, 2, 2**31 - 1, 1e30, np.inf])
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
FEATURES = 4


def features(rng, rows, dtype):
    values = np.where(rng.random((rows, FEATURES)) < 0.6, rng.choice(LEVELS, (rows, FEATURES)), 0)
    values[:, 0] = rng.integers(-1, 80, rows)
    if np.dtype(dtype).kind == "f":
        return np.where(rng.random(values.shape) < 0.1, np.nan, values).astype(dtype)
    whole = values.clip(-(2**31), 2**31 - 1).astype(dtype)
    return np.select([values == np.inf, values == -np.inf], np.array(bounds(dtype), dtype), whole)


def bounds(dtype):
    return np.iinfo(dtype).max, np.iinfo(dtype).min


def grown(rng, trees, votes, weights):
    """Attributes of proper trees, in which the first feature is tested by chains of categories.

    `weights(tree)` gives a leaf's votes by target.
    """
    nodes, leaves = [], []

    def grow(tree, first, depth):
        own, at = len(nodes) - first, len(nodes)
        if not depth or rng.random() < 0.15:
            nodes.append([tree, own, "LEAF", 0, 0.0, 0, 0, 0])
            leaves.extend((tree, own, *vote) for vote in weights(tree).items())
            return own
        if feature := int(rng.integers(FEATURES)):
            tests = [(str(rng.choice(MODES)), rng.choice([*LEVELS, np.nan]))]
        else:
            tests = [("BRANCH_EQ", x) for x in rng.choice(80, rng.choice([1, 3, 40]))]
        for step, (mode, value) in enumerate(tests):
            missing = int(rng.random() < 0.5 / len(tests))
            nodes.append([tree, own + step, mode, feature, value, 0, own + step + 1, missing])
        chain = nodes[at:]
        yes, chain[-1][6] = grow(tree, first, depth - 1), grow(tree, first, depth - 1)
        for link in chain:
            link[5] = yes
        return own

    for tree in range(trees):
        grow(tree, len(nodes), 4)
    names = "treeids nodeids modes featureids values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    names += [f"{votes}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    lists = [*zip(*nodes, strict=True), *zip(*leaves, strict=True)]
    attributes = dict(zip(names, lists, strict=True))
    attributes["nodes_values_as_tensor"] = np.array(attributes.pop("nodes_values"), float)
    return attributes


def votes_for(rng, targets, is_dense):
    def weights(tree):
        chosen = rng.choice(targets, 3) if is_dense else [tree % targets]
        return {int(target): float(np.float32(rng.normal())) for target in chosen}

    return weights


@pytest.mark.usefixtures("each_cpu")
@pytest.mark.parametrize(("rows", "kernel"), [(1, "forest_walk"), (150, "forest_scan")])
@pytest.mark.parametrize(
    ("dtype", "targets", "aggregate", "is_dense"),
    [
        ("float32", 3, "SUM", False),
        ("float32", 11, "MAX", True),
        ("float64", 2, "AVERAGE", True),
        ("int32", 1, "MIN", False),
        ("int64", 1, "SUM", False),
    ],
)
def test_both_kernels_take_the_same_turns(rows, kernel, dtype, targets, aggregate, is_dense):
    rng = np.random.default_rng(rows)
    regressor = node(
        "ai.onnx.ml.TreeEnsembleRegressor",
        "x",
        opset=3,
        n_targets=targets,
        aggregate_function=aggregate,
        base_values=rng.normal(size=targets).tolist(),
        **grown(
            rng,
            3 if aggregate in ("MIN", "MAX") else 60,
            "target",
            votes_for(rng, targets, is_dense),
        ),
    )
    ran = check([regressor], {"x": features(rng, rows, dtype)}, threads=3)
    assert "numpy" not in ran
    assert kernel in ran or (rows > 1 and "64" in dtype)  # Those have half as many lanes.


@given(rngs, st.integers(1, 19), st.integers(1, 40), sizes, sizes, threads, st.data())
def test_trees_may_share_their_nodes(rng, trees, branches, targets, rows, threads, data):
    dtype = data.draw(st.sampled_from(["float32", "float64"]))
    attributes = {}
    for side in ("true", "false"):
        child = np.arange(branches) + rng.integers(1, 4, branches)
        is_leaf = (child >= branches) | (rng.random(branches) < 0.2)
        attributes[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
        attributes[f"nodes_{side}nodeids"] = np.where(
            is_leaf, rng.integers(0, 9, branches), child
        ).tolist()
    modes = rng.integers(0, 7, branches, np.uint8)
    sets = [[*rng.choice(LEVELS, rng.integers(4)), np.nan] for _ in range((modes == 6).sum())]
    if sets:
        attributes["membership_values"] = np.concatenate(sets).astype(dtype)
    ensemble = node(
        "ai.onnx.ml.TreeEnsemble",
        "x",
        opset=5,
        n_targets=targets,
        aggregate_function=int(rng.integers(2)),
        tree_roots=rng.integers(0, branches, trees).tolist(),
        nodes_featureids=rng.integers(0, FEATURES, branches).tolist(),
        nodes_splits=rng.choice(LEVELS, branches).astype(dtype),
        nodes_modes=modes,
        nodes_missing_value_tracks_true=rng.integers(0, 2, branches).tolist(),
        leaf_targetids=rng.integers(0, targets, 9).tolist(),
        leaf_weights=rng.standard_normal(9).astype(dtype),
        **attributes,
    )
    x = with_specials(rng, rng.choice(LEVELS, (rows, FEATURES)).astype(dtype))
    tolerance = 1e-13 if dtype == "float64" else 2e-7
    assert "numpy" not in check([ensemble], {"x": x}, threads=threads, tolerance=tolerance)


def lookup(scores, labels, transform):
    """A classifier of one tree, which gives row n of `scores` for the feature n."""
    count, (rows, columns) = len(scores), np.indices(scores.shape).reshape(2, -1)
    branches = list(range(count - 1))
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    classifier = node(
        "ai.onnx.ml.TreeEnsembleClassifier",
        "x",
        "label scores",
        opset=3,
        post_transform=transform,
        nodes_treeids=[0] * (2 * count - 1),
        nodes_nodeids=list(range(2 * count - 1)),
        nodes_featureids=[0] * (2 * count - 1),
        nodes_modes=["BRANCH_LEQ"] * (count - 1) + ["LEAF"] * count,
        nodes_values=[*map(float, branches), *[0.0] * count],
        nodes_truenodeids=[count - 1 + at for at in branches] + [0] * count,
        nodes_falsenodeids=[*branches[1:], 2 * count - 2] + [0] * count,
        class_treeids=[0] * scores.size,
        class_nodeids=(count - 1 + rows).tolist(),
        class_ids=columns.tolist(),
        class_weights_as_tensor=scores.ravel(),
        **{f"classlabels_{kind}": labels},
    )
    x = np.arange(count, dtype=np.float32)[:, None]
    return check([classifier], {"x": x}, outputs="label scores", tolerance=4e-7)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_scores_are_finished_in_a_kernel(transform):
    rng = np.random.default_rng(0)
    odd = [
        [0, 0, 0],
        [1e-8, 2, 2],
        [1, np.nan, np.nan],
        [1e4, 1e4 + 0.1, -5],
        [1e-30, 1 - 1e-12, 1],
    ]
    scores = np.concatenate([odd, rng.random((30, 3)), rng.random((9, 3)) ** 20])
    assert "numpy" not in lookup(scores, [7, -2, 5], transform)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_one_score_serves_two_labels(transform):
    assert "numpy" not in lookup(np.array([[0], [0.5], [0.7]]), [3, 4], transform)


def test_only_the_lookup_of_string_labels_is_left_to_numpy():
    ran = lookup(np.eye(3), ["a", "b", "c"], "SOFTMAX")
    assert ran[-2:] == ["finish_scores", "numpy"]


def test_a_tie_of_many_small_votes_goes_to_the_first_label():
    """Summed in float32, the two classes' totals would differ by their order."""
    trees = list(range(100))
    classifier = node(
        "ai.onnx.ml.TreeEnsembleClassifier",
        "x",
        "label scores",
        opset=3,
        classlabels_int64s=[0, 1, 2],
        nodes_modes=["LEAF"] * 100,
        nodes_values=[0.0] * 100,
        **dict.fromkeys(["nodes_treeids", "class_treeids"], trees),
        **{f"nodes_{name}ids": [0] * 100 for name in ("node", "feature", "truenode", "falsenode")},
        class_nodeids=[0] * 100,
        class_ids=[0] * 50 + [1] * 50,
        class_weights=[*(spread := (np.float32(0.1) * np.arange(50)).tolist()), *spread[::-1]],
    )
    assert "numpy" not in check([classifier], {"x": np.ones(1, np.float32)}, outputs="label scores")
