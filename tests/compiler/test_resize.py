import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun import GraphrunError
from tests.compiler.general import count_general_blocks
from tests.compiler.support import check, models, node, noise, rngs, sizes, threads, with_specials

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}

modes = st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": st.sampled_from(TRANSFORMS),
        "exclude_outside": st.integers(0, 1),
        "antialias": st.integers(0, 1),
    }
)
factors = st.sampled_from([1, 1, 2, 3, 0.5, 0.7, 1 / 3, 1.01, np.pi])


@settings(max_examples=10)
@given(rngs, st.tuples(sizes, sizes, sizes), st.tuples(factors, factors, factors), modes, threads)
def test_resize(each_cpu, rng, shape, scales, mode, threads):
    order = rng.permutation(3).tolist()
    x = with_specials(rng, noise(rng, *shape)).transpose(np.argsort(order))
    nodes = [node("Transpose", "t", "x", perm=order), node("Resize", "x _ scales", **mode)]
    assert "numpy" not in check(nodes, {"t": x}, {"scales": np.float32(scales)}, threads=threads)


@pytest.mark.parametrize(
    ("transform", "rounding"),
    [
        *zip(TRANSFORMS, ROUNDINGS * 2, strict=False),
        ("asymmetric", "floor"),
        ("half_pixel", "ceil"),
    ],
)
def test_the_nearest_element_is_numpys_at_every_size(transform, rounding):
    resize = node(
        "Resize", "x _ _ n", coordinate_transformation_mode=transform, nearest_mode=rounding
    )
    pairs = [(old, new) for old in range(1, 15) for new in range(30)] + [(0, 0), (7, 5000)]
    feeds = [{"x": np.arange(old), "n": np.array([new])} for old, new in pairs]
    assert count_general_blocks([resize], feeds) == 1


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
def test_whole_scales_repeat_pixels_only_where_the_mode_does(transform, rounding):
    resize = node(
        "Resize", "x _ s", coordinate_transformation_mode=transform, nearest_mode=rounding
    )
    feeds = [{"x": np.arange(size * 18).reshape(size, 2, 9)} for size in (9, 1, 2, 30)]
    assert count_general_blocks([resize], feeds, {"s": np.float32([2, 3, 1])}) == 1


@pytest.mark.parametrize("scale", [0.7, 1.01, 2, np.e])
def test_a_scale_takes_one_block_for_all_sizes(scale):
    rng = np.random.default_rng(0)
    shapes = [(9, 9), *np.ndindex(4, 4), (10, 150), (100, 30)]
    feeds = [{"x": with_specials(rng, noise(rng, *shape))} for shape in shapes]
    resize = node("Resize", "x _ scales", mode="linear", antialias=1)
    assert count_general_blocks([resize], feeds, {"scales": np.float32([scale] * 2)}) == 1


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_sizes_from_data_take_one_block(policy):
    rng = np.random.default_rng(0)
    feeds = [
        {"x": with_specials(rng, noise(rng, *old)), "n": new}
        for old, new in rng.integers(1, 7, (40, 2, 3))
    ]
    resize = node("Resize", "x _ _ n", mode="cubic", antialias=1, keep_aspect_ratio_policy=policy)
    assert count_general_blocks([resize], feeds) == 1


def test_sizes_computed_in_floats_leave_the_channels_alone():
    nodes = [
        node("Shape", "x", "front", end=2),
        node("Shape", "x", "space", start=2),
        node("Cast", "space", "floats", to=1),
        node("Mul", "floats factor", "scaled"),
        node("Floor", "scaled", "whole"),
        node("Cast", "whole", "back", to=7),
        node("Concat", "front back", "n", axis=0),
        node("Resize", "x _ _ n", mode="linear"),
    ]
    rng, constants = np.random.default_rng(0), {"factor": np.float32(0.7)}
    feeds = [{"x": noise(rng, 2, 9, *space)} for space in rng.integers(2, 40, (20, 2))]
    assert count_general_blocks(nodes, feeds, constants) == 2
    assert check(nodes, feeds[0], constants).count("resize_taps") == 2


@pytest.mark.parametrize(
    "resize",
    [
        node("Resize", "x _ scales", mode="linear", antialias=1),
        node("Resize", "x _ scales", coordinate_transformation_mode="asymmetric"),
        node("Resize", "x roi scales", mode="linear", **CROP),
    ],
)
def test_scales_from_data_take_two_blocks(guard_pages, resize):
    rng = np.random.default_rng(0)
    feeds = [
        {"x": noise(rng, *old), "scales": (new / old).astype("f4")}
        for old, new in rng.integers(1, 40, (30, 2, 2))
    ]
    special = [1.01, 1.02], [1.01, np.pi], [1e-30, 2]
    feeds += [{"x": noise(rng, 9, 10), "scales": np.float32(scales)} for scales in special]
    assert count_general_blocks([resize], feeds, {"roi": np.float32([0.1, 0, 0.8, np.e])}) == 2


@pytest.mark.parametrize(
    ("op", "opset", "inputs"), [("Resize", 21, "x _ s"), ("Upsample", 9, "x s")]
)
def test_scales_computed_from_shapes_leave_the_channels_alone(op, opset, inputs):
    nodes = [
        node("Shape", "x", "space", start=2),
        node("Cast", "space", "floats", to=1),
        node("Div", "wanted floats", "factors"),
        node("Concat", "ones factors", "s", axis=0),
        node(op, inputs, opset=opset, mode="linear"),
    ]
    rng, constants = (
        np.random.default_rng(0),
        {"wanted": np.float32([41, 50]), "ones": np.ones(2, "f4")},
    )
    feeds = [{"x": noise(rng, 2, 9, *space)} for space in rng.integers(9, 40, (20, 2))]
    assert count_general_blocks(nodes, feeds, constants) == 2
    assert check(nodes, feeds[0], constants).count("resize_taps") == 2


def test_the_scale_of_a_very_long_axis_is_exact():
    length, scale = 127 * 2**24 + 1, 1 - 2**-24
    feeds = {"x": np.empty((0, length), "f4"), "scales": np.float32([1, scale])}
    compiled, _ = models([node("Resize", "x _ scales")], feeds)
    assert compiled.run(feeds)["y"].shape == (0, length * (2**24 - 1) >> 24)


@pytest.mark.parametrize(
    ("op", "scale", "cause"),
    [("Resize", 0, "positive"), ("Resize", np.nan, "finite"), ("Upsample", 0.5, "at least 1")],
)
def test_a_bad_scale_is_refused(op, scale, cause):
    resize = node(op, "x s", opset=9) if op == "Upsample" else node(op, "x _ s")
    for model in models([resize], ["x", "s"]):
        with pytest.raises(GraphrunError, match=cause):
            model.run({"x": np.ones(9, "f4"), "s": np.float32([scale])})


@pytest.mark.parametrize("dtype", ["u1", "i4", "i8", "f8"])
def test_other_dtypes_are_blended_in_float64(dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (12, 20, 3)) * (np.iinfo(dtype).max if dtype == "u1" else 10**6 + 1)
    for new in ([18, 7, 3], [5, 60, 3]):
        for mode in ("linear", "cubic"):
            resize = node("Resize", "x _ _ n", mode=mode)
            assert "numpy" not in check(
                [resize], {"x": x.astype(dtype)}, {"n": new}, tolerance=1e-14
            )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_crop_by_data_takes_one_block(mode):
    rng = np.random.default_rng(0)
    feeds = [
        {"x": noise(rng, *old), "roi": rng.uniform(-0.3, 1.3, 4).astype("f4"), "n": new}
        for old, new in rng.integers(1, 20, (20, 2, 2))
    ]
    assert count_general_blocks([node("Resize", "x roi _ n", mode=mode, **CROP)], feeds) == 1


def test_a_roi_must_be_finite():
    compiled, _ = models([node("Resize", "x roi _ n", **CROP)], ["x", "roi"], {"n": [5]})
    with pytest.raises(GraphrunError, match=r"roi must be finite, but holds 0.* and inf"):
        compiled.run({"x": np.ones(9, "f4"), "roi": np.float32([0, np.inf])})
