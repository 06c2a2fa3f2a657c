"""The kernels of linear models, SVMs and feature preparation, against the numpy engine."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun.errors import GraphrunError
from tests.compiler.support import check, models, node, noise, rngs, sizes, threads, with_specials

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
DTYPES = ["float32", "float64", "int32", "int64"]
CLASSIFIED = "label scores"


def ml(op, inputs="x", outputs="y", opset=1, **attributes):
    return node(f"ai.onnx.ml.{op}", inputs, outputs, opset=opset, **attributes)


def floats(rng, count):
    return rng.standard_normal(count, np.float32).tolist()


def is_native(nodes, feeds, *rest, **settings):
    return "numpy" not in check(nodes, feeds, *rest, **{"tolerance": 3e-7, **settings})


def svm_classifier(rng, features, counts, kernel, degree=3.0, *, platt=False):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    return ml(
        "SVMClassifier",
        outputs=CLASSIFIED,
        classlabels_ints=rng.permutation(classes).tolist(),
        vectors_per_class=counts,
        kernel_type=kernel,
        kernel_params=[1 / features, 0.5, degree],
        support_vectors=floats(rng, vectors * features),
        coefficients=floats(rng, (classes - 1) * vectors),
        rho=floats(rng, pairs),
        **({"prob_a": floats(rng, pairs), "prob_b": floats(rng, pairs)} if platt else {}),
    )


@pytest.mark.usefixtures("each_cpu")
@pytest.mark.parametrize("rows", [1, 37])
def test_kernels_stay_inside_their_buffers(rows):
    rng = np.random.default_rng(rows)
    nodes = [
        ml("Normalizer", outputs="unit", norm="L2"),
        svm_classifier(rng, 19, [5, 0, 28], "RBF", platt=True).renamed({"x": "unit"}),
        node("com.microsoft.CDist", "x x", "distances", opset=1),
        ml("OneHotEncoder", "label", "hot", cats_int64s=[2, 0]),
        node(
            "TfIdfVectorizer",
            "label",
            "counts",
            pool_int64s=[0, 2, 2, 1],
            ngram_counts=[0, 2],
            ngram_indexes=[2, 0, 1],
            min_gram_length=1,
            max_gram_length=2,
            max_skip_count=1,
            mode="TF",
        ),
    ]
    outputs = "label scores distances hot counts"
    assert is_native(nodes, {"x": noise(rng, rows, 19)}, outputs=outputs, threads=3)


@given(rngs, sizes, sizes, st.sampled_from([1, 2, 3, 9, 35]), threads)
def test_linear_classifier(rng, rows, features, targets, threads):
    classifier = ml(
        "LinearClassifier",
        outputs=CLASSIFIED,
        classlabels_ints=rng.permutation(max(2, targets)).tolist(),
        coefficients=floats(rng, targets * features),
        intercepts=floats(rng, targets),
    )
    x = with_specials(rng, noise(rng, rows, features))
    assert is_native([classifier], {"x": x}, outputs=CLASSIFIED, threads=threads)


@pytest.mark.parametrize("dtype", DTYPES)
def test_terms_that_cancel_keep_their_digits(dtype):
    x = np.array([[2**24 - 1, 3, 2**24 - 2]] * 3, dtype)
    regressor = ml("LinearRegressor", coefficients=[0.7, 0.1, -0.7])
    assert is_native([regressor], {"x": x})


def test_classes_with_equal_coefficients_tie_in_any_column():
    rng = np.random.default_rng(0)
    x, row = abs(noise(rng, 9, 45)), abs(noise(rng, 45)).tolist()
    coefficients = [0.0] * 45 + row * 6
    tied = ml(
        "LinearClassifier", outputs="y _", classlabels_ints=[*range(7)], coefficients=coefficients
    )
    assert models([tied], ["x"])[0].run({"x": x})["y"].tolist() == [1] * 9


@pytest.mark.parametrize("platt", [False, True])
@pytest.mark.parametrize("counts", [[3, 4], [17, 1, 40, 0, 6]])
@pytest.mark.parametrize(
    ("kernel", "degree"),
    [("LINEAR", 0), ("RBF", 0), ("SIGMOID", 0), ("POLY", 3), ("POLY", 0), ("POLY", 1.5)],
)
def test_svm_classifier(kernel, degree, counts, platt):
    rng = np.random.default_rng(0)
    x = noise(rng, 70, 21)
    x[3, 2], x[4, 20], x[5] = np.nan, np.inf if kernel == "RBF" else 9, 0
    classifier = svm_classifier(rng, 21, counts, kernel, float(degree), platt=platt)
    assert is_native([classifier], {"x": x}, outputs=CLASSIFIED, threads=3)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_float64_scores_are_transformed_in_float64(transform):
    weights = np.array([1e-300, 1e-20, 0.01, 0.3, 0.5, 0.9, 1 - 1e-15, 1e-9])
    count = len(weights)
    stumps = ml(
        "TreeEnsemble",
        opset=5,
        n_targets=count,
        post_transform=TRANSFORMS.index(transform),
        nodes_modes=np.zeros(count, np.uint8),
        nodes_splits=np.zeros(count),
        leaf_weights=weights,
        **dict.fromkeys(["tree_roots", "leaf_targetids"], (*range(count),)),
        **dict.fromkeys(["nodes_truenodeids", "nodes_falsenodeids"], (*range(count),)),
        **dict.fromkeys(["nodes_trueleafs", "nodes_falseleafs"], (1,) * count),
        nodes_featureids=[0] * count,
    )
    assert is_native([stumps], {"x": np.zeros((2, 1))}, tolerance=1e-15)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distances_do_not_cancel_far_from_the_origin(dtype):
    a = (1000 + np.arange(15).reshape(3, 5) / 8).astype(dtype)
    distance = node("com.microsoft.CDist", "a a", opset=1, metric="euclidean")
    assert is_native([distance], {"a": a})


@given(rngs, sizes, sizes, st.sampled_from(["MAX", "L1", "L2"]), st.sampled_from(DTYPES[:3]))
def test_normalizer(rng, rows, columns, norm, dtype):
    x = noise(rng, rows, columns) * np.float32(
        rng.choice([1e-42, 9, 1e30]) if dtype != "int32" else 9
    )
    x[0] = 0
    x = x.astype(dtype) if dtype == "int32" else with_specials(rng, x).astype(dtype)
    assert is_native([ml("Normalizer", norm=norm)], {"x": x})


def test_preparation_shares_a_pass_with_the_nodes_that_follow():
    nodes = [ml("Scaler", outputs="s", offset=[1.0, 2.0], scale=[3.0]), node("Relu", "s")]
    assert check(nodes, {"x": np.arange(6).reshape(3, 2)}) == ["elementwise"]


@given(rngs, st.integers(0, 40), st.sampled_from(["float32", "int64"]))
def test_label_encoder(rng, count, dtype):
    levels = np.array([*range(-9, 30), *([np.nan, -0.0, np.inf] * 3) * (dtype == "float32")], dtype)
    encoder = ml(
        "LabelEncoder",
        opset=4,
        keys_tensor=rng.choice(levels, count),
        values_tensor=rng.standard_normal(count),
        default_tensor=np.array([7.0]),
    )
    assert is_native([encoder], {"x": rng.choice(levels, (9, 7)).T}, tolerance=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_hot_encoder_cuts_off_fractions_and_takes_the_last_of_equal_categories(dtype):
    x = np.array([[-1.9, -0.5, 0.5], [2.9, 7, 3]]).astype(dtype)
    assert is_native([ml("OneHotEncoder", cats_int64s=[2, -1, 0, 2, 3])], {"x": x})


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (ml("OneHotEncoder", "at", cats_int64s=[1, 2], zeros=0), "-1 is not one of its categories"),
        (ml("ArrayFeatureExtractor", "x at"), "index -1 is out of range for 3 features"),
    ],
)
def test_a_bad_value_is_refused(faulty, cause):
    feeds = {"x": np.zeros((2, 3), np.float32), "at": np.array([1, -1])}
    for model in models([faulty], feeds):
        with pytest.raises(GraphrunError, match=cause):
            model.run(feeds)


@pytest.mark.parametrize(("indices", "kernels"), [([1, 2], 1), ([2, 0], 2)])
def test_adjacent_features_are_extracted_as_a_view(indices, kernels):
    nodes = [ml("ArrayFeatureExtractor", "x at", "some"), node("Relu", "some")]
    x = noise(np.random.default_rng(0), 5, 4)
    assert len(check(nodes, {"x": x}, {"at": indices})) == kernels


@given(
    rngs, st.sampled_from(["TF", "IDF", "TFIDF"]), st.integers(0, 3), st.integers(0, 30), threads
)
def test_ngrams(rng, mode, skips, length, threads):
    counts = rng.integers([1, 0, 0], 9)
    shortest = int(rng.integers(1, 4))
    vectorizer = node(
        "TfIdfVectorizer",
        "x",
        pool_int64s=rng.integers(-1, 3, counts @ [1, 2, 3]).tolist(),
        ngram_counts=[0, int(counts[0]), int(counts[0] + 2 * counts[1])],
        ngram_indexes=rng.integers(0, 20, counts.sum()).tolist(),
        weights=floats(rng, counts.sum()),
        min_gram_length=shortest,
        max_gram_length=int(rng.integers(shortest, 5)),
        max_skip_count=skips,
        mode=mode,
    )
    x = rng.integers(-1, 4, (rng.choice([1, 40]), length))
    assert is_native([vectorizer], {"x": x}, threads=threads)


@pytest.mark.parametrize("op", ["Sum", "Mean", "Max", "Min"])
def test_an_ensemble_of_many_models_is_combined_in_kernels(op):
    rng = np.random.default_rng(0)
    feeds = {f"x{at}": noise(rng, 5 if at else 1, 3) for at in range(20)}
    assert is_native([node(op, " ".join(feeds))], feeds)
