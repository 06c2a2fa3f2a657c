"""Models that reach the code which differs by platform: linking, loading, threads and the cache.

    python -m tests.platforms.smoke cold|warm FOLDER

A `warm` start follows a `cold` one, and must find everything on disk.
"""

import platform
import sys
from pathlib import Path

import numpy as np
import onnx

import graphrun
from graphrun.model import profile

# For each model: its text, its weights' shapes, and the shapes of its input in turn.
MODELS = {
    "convolutions": (
        """(float[N, 3, H, W] x) => (float[] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, first)
            b = Relu(a)
            c = Conv <pads = [1, 1, 1, 1]> (b, second)
            d = Conv <group = 64, strides = [2, 2]> (c, depthwise)
            e = MaxPool <kernel_shape = [2, 2]> (d)
            f = Conv <pads = [1, 1, 1, 1]> (e, last)
            g = Sigmoid(f)
            y = GlobalAveragePool(g)
        }""",
        {
            "first": (64, 3, 3, 3),
            "second": (64, 64, 3, 3),
            "depthwise": (64, 1, 3, 3),
            "last": (1, 64, 3, 3),
        },
        [(1, 3, 32, 40), (2, 3, 21, 23)],
    ),
    "attention": (
        """(float[N, T, 64] x) => (float[] y) {
            q = MatMul(x, w)
            k = Transpose <perm = [0, 2, 1]> (x)
            scores = MatMul(q, k)
            shares = Softmax(scores)
            mixed = MatMul(shares, x)
            normal = LayerNormalization(mixed, scale)
            y = Gelu(normal)
        }""",
        {"w": (64, 64), "scale": (64,)},
        [(2, 130, 64), (3, 7, 64)],
    ),
    "integers": (
        """(float[N, 48] x) => (float[] y) {
            codes, step, zero = DynamicQuantizeLinear(x)
            small = Constant <value = float {0.01}> ()
            bytes = QuantizeLinear <output_dtype = 3> (w, small)
            sums = MatMulInteger(codes, bytes, zero)
            y = Cast <to = 1> (sums)
        }""",
        {"w": (48, 40)},
        [(9, 48)],
    ),
    "float64": (
        """(float[N, 24] x) => (double[] y) {
            wide = Cast <to = 11> (x)
            weights = Cast <to = 11> (w)
            product = MatMul(wide, weights)
            noise = RandomNormalLike <seed = 1.0> (product)
            huge = Constant <value = double {1e30}> ()
            angles = Mul(wide, huge)
            waves = Sin(angles)
            sizes = Abs(noise)
            powers = Pow(sizes, waves)
            sum = Add(powers, product)
            y = Softmax(sum)
        }""",
        {"w": (24, 24)},
        [(15, 24)],
    ),
    "a loop": (
        """(float[N, 24] x) => (float[] y, float[] rows) {
            trips = Constant <value = int64 {20}> ()
            y, rows = Loop(trips, "", x) <body = body (int64 i, bool go, float[N, 24] state)
                    => (bool again, float[N, 24] next, float[N, 24] row) {
                product = MatMul(state, w)
                next = Tanh(product)
                row = Exp(next)
                again = Identity(go)
            }>
        }""",
        {"w": (24, 24)},
        [(2, 24), (5, 24)],
    ),
}


def made_model(text, weights, rng):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, key)
        for key, shape in weights.items()
    )
    return model


def check(path, shapes, rng):
    """Gives the kernels that ran."""
    compiled, reference = graphrun.load(path, threads=3), graphrun.load(path, engine="numpy")
    for shape in shapes:
        feeds = {"x": rng.standard_normal(shape, np.float32)}
        results = zip(compiled.run(feeds).values(), reference.run(feeds).values(), strict=True)
        for actual, expected in results:
            np.testing.assert_allclose(actual, expected, 0, 1e-4 * np.abs(expected).max())
    kernels = {timing.runner for timing in profile(compiled, feeds)}
    assert "numpy" not in kernels
    return sorted(kernels)


def main(start, folder):
    """A program is kept under its file's path, so both starts need the same folder."""
    rng = np.random.default_rng(0)
    print(f"A {start} start on {platform.system()}, {platform.machine()}")
    for name, (text, weights, shapes) in MODELS.items():
        onnx.save(made_model(text, weights, rng), path := Path(folder, f"{name}.onnx"))
        print(f"  {name}: {', '.join(check(path, shapes, rng))}", flush=True)
    assert ("llvmlite.binding" in sys.modules) == (start == "cold")


if __name__ == "__main__":
    main(*sys.argv[1:])
