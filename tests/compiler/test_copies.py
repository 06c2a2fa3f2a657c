import numpy as np
import pytest

from tests.compiler.general import count_general_blocks
from tests.compiler.support import blocks, models, node, noise

SHAPES = [(9, 17), *np.ndindex(3, 4), (40, 2)]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_from_data_take_one_block(each_cpu, mode):
    rng = np.random.default_rng(0)
    feeds = [
        {"x": noise(rng, *shape), "pads": rng.choice([-1, 0, 1, 2, 45], 4)}
        for shape in rng.integers(3, 20, (30, 2))
    ]
    feeds.append({"x": noise(rng, 1, 1), "pads": np.array([2, 3, 4, 5])})
    feeds.append({"x": noise(rng, 0, 3), "pads": np.array([0, 3, 0, 5])})
    if mode == "constant":
        feeds.append({"x": noise(rng, 0, 3), "pads": np.array([2, -5, 1, 4])})
    assert count_general_blocks([node("Pad", "x pads", mode=mode)], feeds) == 1


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ([node("Tile", "x n")], {"n": [2, 3]}),
        ([node("Concat", "x x x", axis=1)], {}),
        ([node("CenterCropPad", "x n")], {"n": [2, 5]}),
        ([node("Split", "x", "a b", axis=1, num_outputs=2), node("Concat", "b a", axis=1)], {}),
    ],
)
def test_copies_take_one_block_for_all_sizes(nodes, constants):
    rng = np.random.default_rng(0)
    assert count_general_blocks(nodes, [{"x": noise(rng, *s)} for s in SHAPES], constants) == 1


@pytest.mark.parametrize(("start", "stop", "step"), [(1, -1, 1), (0, 4, 2), (-1, -(2**63), -3)])
def test_a_crop_takes_one_block_for_all_sizes(start, stop, step):
    constants = {"start": [start], "stop": [stop], "axes": [0], "step": [step]}
    feeds = [{"x": np.arange(size)} for size in range(9)]
    assert count_general_blocks([node("Slice", "x start stop axes step")], feeds, constants) == 1


def test_integers_that_are_no_sizes_are_joined_without_a_block_of_their_own():
    nodes = [node("Neg", "x", "n"), node("Concat", "first n", "c", axis=0), node("Neg", "c")]
    feeds = {"x": np.array([2**63 - 1, 5])}
    compiled, _ = models(nodes, feeds, {"first": [1]})
    assert compiled.run(feeds)["y"].tolist() == [-1, 2**63 - 1, 5]
    assert len(blocks(compiled, feeds)) == 1
