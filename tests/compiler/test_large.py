"""Very long sums, and nodes with very many inputs."""

import numpy as np
import pytest

from tests.compiler.support import check, models, node

rng = np.random.default_rng(0)
LONG = 1 << 21


def page(*shape):
    """Mostly one value, so that the rounding errors of a running sum all point the same way."""
    return np.where(rng.random(shape, np.float32) < 0.02, np.float32(20.1), np.float32(250.3))


def standardized(x, axes):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def log_softmax(x):
    return x - np.log(np.exp(x.astype(float)).sum())


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (node("LayerNormalization", "x one"), lambda x: standardized(x, 1)),
        (node("RMSNormalization", "x one", opset=23), lambda x: x / np.mean(x**2.0) ** 0.5),
        (node("Softmax", "x"), lambda x: np.exp(log_softmax(x))),
        (node("LogSoftmax", "x"), log_softmax),
        (node("ReduceMean", "x"), np.mean),
    ],
    ids=lambda each: getattr(each, "op", ""),
)
def test_a_long_row_is_summed_accurately(op, expected):
    x = page(1, LONG + 5) / 64
    tolerance = 1e-4 if op.op == "LayerNormalization" else 5e-6  # The mean cancels most digits.
    for model in models([op], ["x"], {"one": np.float32([1])}):
        np.testing.assert_allclose(model.run({"x": x})["y"], expected(x.astype(float)), tolerance)


@pytest.mark.parametrize("op", ["InstanceNormalization", "GroupNormalization", "ReduceMean"])
def test_a_large_image_with_its_channels_last_is_summed_accurately(op):
    x = page(1, LONG // 8, 16)
    last = {
        "InstanceNormalization": node(op, "image one zero"),
        "GroupNormalization": node(op, "image one zero", num_groups=16),
        "ReduceMean": node(op, "image axes"),
    }[op]
    image = x.transpose(0, 2, 1)
    expected = image.mean(2, float, keepdims=True) if op == "ReduceMean" else standardized(image, 2)
    constants = {"one": np.ones(16, "f4"), "zero": np.zeros(16, "f4"), "axes": [2]}
    for model in models([node("Transpose", "x", "image", perm=[0, 2, 1]), last], ["x"], constants):
        np.testing.assert_allclose(model.run({"x": x})["y"], expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 3e38])
def test_a_long_sum_keeps_an_infinity_or_a_nan(special):
    x = np.ones((2, 8000), "f4")
    x[0, [0, 4096]] = special
    assert "numpy" not in check([node("ReduceSum", "x axes")], {"x": x}, {"axes": [1]})


@pytest.mark.parametrize("count", [60, 1000])
def test_a_concat_of_many_free_sizes(count):
    feeds = {f"x{at}": rng.random((2, 8 + at % 5), np.float32) for at in range(count)}
    ran = check([node("Concat", " ".join(feeds), axis=1)], feeds)
    assert "numpy" not in ran


def test_many_kernels_whose_scratch_space_has_a_free_size():
    feeds = {f"x{at}": rng.random(8 + at % 5, np.float32) for at in range(1100)}
    nodes = [node("Softmax", name, f"y{name}") for name in feeds]
    assert set(check(nodes, feeds, outputs=" ".join(f"y{name}" for name in feeds))) == {"softmax"}
