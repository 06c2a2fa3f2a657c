"""Products, convolutions, attention and recurrent ops, in blocks that serve all sizes."""

import numpy as np
import pytest

from tests.compiler.general import count_general_blocks
from tests.compiler.support import node, noise

rng = np.random.default_rng(0)
pytestmark = pytest.mark.usefixtures("guard_pages")
IMAGES = [(2, 9, 14), (1, 1, 1), (1, 30, 21), (0, 5, 5), (3, 2, 1)]


@pytest.mark.parametrize(
    ("op", "channels", "weights", "attributes"),
    [
        ("Conv", 32, (32, 32, 3, 3), {"pads": [1] * 4}),
        ("Conv", 3, (24, 3, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("Conv", 20, (20, 1, 3, 3), {"pads": [1] * 4, "group": 20}),
        ("Conv", 20, (2, 20, 3, 3), {"pads": [1] * 4}),
        ("Conv", 20, (40, 10, 1, 1), {"group": 2}),
        ("ConvTranspose", 20, (20, 24, 3, 3), {"strides": [2, 2], "pads": [1] * 4}),
        ("ConvTranspose", 20, (20, 24, 2, 2), {"strides": [2, 2]}),
        ("ConvTranspose", 20, (20, 2, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
        ("ConvInteger", 3, (24, 3, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("ConvInteger", 16, (24, 16, 3, 3), {"pads": [1] * 4}),
    ],
)
def test_convolutions(op, channels, weights, attributes):
    def values(*shape):
        return rng.integers(0, 256, shape, "u1") if op == "ConvInteger" else noise(rng, *shape)

    feeds = [{"x": values(batch, channels, *space)} for batch, *space in IMAGES]
    nodes = [node(op, "x w", **attributes)]
    assert count_general_blocks(nodes, feeds, {"w": values(*weights)}, tolerance=1e-5) == 1


def test_attention():
    feeds = [
        {"q": noise(rng, batch, 2, queries, depth), "k": noise(rng, batch, 2, keys, depth)}
        for batch, queries, keys, depth in [(2, 5, 7, 8), (1, 1, 1, 3), (1, 3, 0, 8), (0, 4, 9, 5)]
    ]
    assert count_general_blocks([node("Attention", "q k k", opset=23, is_causal=1)], feeds) == 1


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers(op, gates):
    weights = {"w": noise(rng, 2, gates * 9, 5), "r": noise(rng, 2, gates * 9, 9) / 9}
    feeds = [{"x": noise(rng, *sizes, 5)} for sizes in [(4, 3), (1, 1), (0, 2), (3, 0)]]
    nodes = [node(op, "x w r", "y h", direction="bidirectional", hidden_size=9)]
    assert count_general_blocks(nodes, feeds, weights, "y h") == 1
