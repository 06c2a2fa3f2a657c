"""The custom ops get their gradients from their lowerings."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphrun
from tests.gradients.helpers import in_onnxruntime, model_of, noise
from tests.ops.case import Case


def gradients_of(node, upstream, engine, **feeds):
    """Those of each float input, whose sizes are symbolic. onnxruntime must give the same."""
    types = {"f": "float", "b": "bool", "i": "int64"}
    inputs = (f"{types[x.dtype.kind]}[{','.join('?' * x.ndim)}] {n}" for n, x in feeds.items())
    model = model_of(f"({', '.join(inputs)}) => (y) {{ y = {node} }}", engine=engine)
    gradients, feeds = graphrun.grad(model, upstream=True), {**feeds, "y_upstream": upstream}
    ours = list(gradients.run(feeds).values())[1:]
    assert_array_equal(in_onnxruntime(gradients.to_onnx(), feeds)[1:], ours)
    return ours


def test_mergemax_agrees_with_mergemax_bp_on_ties_and_nan(engine):
    grid = np.meshgrid(*[np.array([0, 1, np.nan, -np.inf], np.float32)] * 3)
    feeds, g = dict(zip("abc", grid, strict=True)), noise(4, 4, 4)
    backward = model_of(
        "(a, b, c, g) => (p, q, r) { p, q, r = libnd4j.mergemax_bp(a, b, c, g) }", engine="numpy"
    )
    expected = list(backward.run({**feeds, "g": g}).values())
    assert_array_equal(gradients_of("libnd4j.mergemax(a, b, c)", g, engine, **feeds), expected)


def test_split_and_select_fills_in_its_slice(engine):
    node, g = "bigdl.SplitAndSelect<dimension=-1, index=2, numSplit=3>(x)", noise(2, 2)
    assert_array_equal(gradients_of(node, g, engine, x=noise(2, 6))[0], np.pad(g, [(0, 0), (2, 2)]))


def test_band_part_bands_the_gradient(engine):
    node, g = "libnd4j.matrix_band_part<lower=1, upper=0>(x)", noise(2, 3, 4)
    assert_array_equal(gradients_of(node, g, engine, x=g * np.nan)[0], np.tril(np.triu(g, -1)))


@pytest.mark.parametrize("from_first", [0, 1])
def test_merge_over_channels_masks_the_gradient(from_first, engine):
    node = f"athena.merge_over_channels<fsource=7.0, from_first_channel={from_first}>(x, mask)"
    g, mask = noise(2, 2, 3), np.array([True, False, True])
    expected = np.stack([g.sum(1), 0 * g[:, 0]], 1) if from_first else g
    assert_array_equal(gradients_of(node, g, engine, x=g, mask=mask)[0], expected * mask)


@pytest.mark.parametrize("dims", [[], [2], [-1, 1]])
def test_sum_broadcasts_the_gradient_over_axes_given_at_run_time(dims, engine):
    x, axes = noise(2, 3, 4), tuple(dim - (dim > 0) for dim in dims)
    g = noise(*x.sum(axes, keepdims=True).shape)
    feeds = {"x": x, "dims": np.array(dims, np.int64)}
    result = gradients_of("bigdl.Sum<keepDims=1>(x, dims)", g, engine, **feeds)[0]
    assert_array_equal(result, np.broadcast_to(g, x.shape))


@pytest.mark.parametrize("size", ["3", "n"])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = libnd4j.MergeMax(a, b)",
        "y = libnd4j.mergeadd(a, b, a)",
        "y = libnd4j.mergeavg(a, b)",
        "y, z = libnd4j.mergemax_bp(a, b, b) ",
        "y = libnd4j.matrix_diag(b)",
        "v = libnd4j.matrix_diag_part(a) y = libnd4j.matrix_set_diag(b, v)",
        "d = Constant<value_ints=[2]>() y = bigdl.Sum(b, d)",
    ],
)
@pytest.mark.filterwarnings("ignore:the gradient for")
def test_the_rest_agree_with_differences(nodes, size):
    model = model_of(f"(float[2, {size}] a, float[2, {size}] b) => (y) {{ {nodes} }}")
    feeds = {"a": noise(2, 3), "b": noise(2, 3, seed=1)}
    assert graphrun.check_gradients(model, feeds, order=2) < 1e-6


def test_a_gradient_passes_through_weights_of_four_bits():
    rng = np.random.default_rng(0)
    inputs = np.eye(16, dtype="f4"), rng.integers(0, 256, (3, 1, 8), "u1"), rng.random((3, 1), "f4")
    case = Case("com.microsoft.MatMulNBits", 1, inputs, {"K": 16, "N": 3, "block_size": 16})
    model = graphrun.load(case.model(), engine="numpy")
    weights, gradient = graphrun.grad(model, wrt=["x0"]).run(case.feeds).values()
    np.testing.assert_allclose(gradient, np.tile(weights.sum(1), (16, 1)), atol=1e-5)
