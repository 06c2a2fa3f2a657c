"""Small graphs, run on both engines."""

import numpy as np
from hypothesis import strategies as st

from graphrun.ir import Graph, Node, Program
from graphrun.model import Model, profile

# Around the widths of vectors and tiles, where remainders are handled.
sizes = st.sampled_from([1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33, 49, 70])
small = st.integers(1, 4)
threads = st.sampled_from([1, 3])
rngs = st.integers(0, 2**16).map(np.random.default_rng)


def node(op, inputs, outputs="y", *, opset=21, **attributes):
    """Names are separated by spaces, and `_` leaves one out."""
    domain, _, op = op.rpartition(".")

    def names(text):
        return tuple("" if name == "_" else name for name in text.split())

    attributes = {k: tuple(v) if isinstance(v, list) else v for k, v in attributes.items()}
    return Node(op, names(inputs), names(outputs), attributes, opset, domain)


def noise(rng, *shape):
    """Often not contiguous."""
    values = rng.standard_normal(shape, np.float32)
    return np.asarray(values, order=rng.choice(["C", "F"]))


def with_specials(rng, values):
    values = values.copy()
    for special in (np.nan, np.inf, -np.inf):
        if values.size and rng.random() < 0.5:
            values.flat[rng.integers(values.size)] = special
    return values


def models(nodes, inputs, constants=None, outputs="y", threads=1):
    constants = {name: np.asarray(value) for name, value in (constants or {}).items()}
    graph = Graph(tuple(nodes), tuple(inputs), tuple(outputs.split()), constants)
    program = Program(graph, {"": 21})
    return Model(program, engine="compiled", threads=threads), Model(program, engine="numpy")


def assert_close(actual, expected, tolerance=2e-6):
    """Floats may differ by `tolerance` times the largest finite magnitude. The rest is exact."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def check(nodes, feeds, constants=None, outputs="y", *, threads=1, tolerance=2e-6):
    """Hold the compiled engine to the numpy engine, and give the names of what ran."""
    compiled, reference = models(nodes, feeds, constants, outputs, threads)
    expected = reference.run(feeds)
    for name, actual in compiled.run(feeds).items():
        assert_close(actual, expected[name], tolerance)
    return [timing.runner for timing in profile(compiled, feeds)]


def blocks(model, feeds):
    """Those of the program that has run on such inputs."""
    return model._engine(model._output_names(None), feeds).blocks


def split_weights(is_constant, feeds, **weights):
    """The feeds and the constants, with the weights among the one or the other."""
    return (feeds, weights) if is_constant else (feeds | weights, {})
