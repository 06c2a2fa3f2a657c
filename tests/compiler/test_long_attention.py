"""Attention over many keys, as in a speech encoder, must not gather rounding errors."""

import numpy as np
import onnx

import graphrun


def test_the_error_does_not_grow_with_the_number_of_keys():
    """One chain of float32 additions over these keys is off by over 1e-6."""
    kinds = ", ".join(f"float[1, 1, {n}, 16] {x}" for x, n in (("q", 32), ("k", 8000), ("v", 8000)))
    proto = onnx.parser.parse_model(
        f'<ir_version: 11, opset_import: ["": 23]> g ({kinds}) => (float[1, 1, 32, 16] y)'
        "{y = Attention(q, k, v)}"
    )
    random = np.random.default_rng(0)
    q, k, v = (random.random((1, 1, n, 16), np.float32) for n in (32, 8000, 8000))
    weights = np.exp(q.astype(float) @ k.swapaxes(2, 3) / 4)
    wanted = weights / weights.sum(-1, keepdims=True) @ v
    y = graphrun.load(proto, threads=1).run({"q": q, "k": k, "v": v})["y"]
    error = np.linalg.norm(y - wanted) / np.linalg.norm(wanted)
    assert error < 4e-7
