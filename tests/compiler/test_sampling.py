import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun import GraphrunError
from tests.compiler.general import count_general_blocks
from tests.compiler.support import (
    check,
    models,
    node,
    noise,
    rngs,
    sizes,
    small,
    threads,
    with_specials,
)

few = settings(max_examples=8)


def grid_feeds(rng, channels, space, places, dtype="f4"):
    """Half of the coordinates are eighths, which fall on pixels and between them."""
    grid = noise(rng, 2, *places, len(space))
    grid = np.where(rng.random(grid.shape) < 0.5, grid, (grid * 8).round() / 8)
    x = with_specials(rng, noise(rng, 2, channels, *space))
    x = x if dtype[0] == "f" else np.nan_to_num(x * 99).clip(-999, 999)
    return {"x": x.astype(dtype), "grid": with_specials(rng, grid)}


@pytest.mark.parametrize(
    ("mode", "padding", "align", "rank"),
    [
        ("linear", "zeros", 0, 2),
        ("linear", "reflection", 1, 3),
        ("nearest", "border", 1, 2),
        ("nearest", "reflection", 0, 1),
        ("cubic", "border", 0, 2),
    ],
)
def test_grid_sample(each_cpu, mode, padding, align, rank):
    rng = np.random.default_rng(0)
    sample = node("GridSample", "x grid", mode=mode, padding_mode=padding, align_corners=align)
    for channels, side, places in [(3, 8, 9), (19, 9, 11), (33, 1, 8), (2, 0, 8), (0, 8, 8)]:
        feeds = grid_feeds(rng, channels, (side, 9, 10)[:rank], (places, 8, 9)[:rank])
        assert "numpy" not in check([sample], feeds, threads=3)


@pytest.mark.parametrize(("dtype", "mode"), [("f8", "cubic"), ("i4", "linear"), ("i2", "nearest")])
def test_grid_sample_of_other_dtypes(dtype, mode):
    feeds = grid_feeds(np.random.default_rng(0), 3, (8, 9), (9, 9), dtype)
    feeds["grid"] = np.nan_to_num(feeds["grid"])
    assert "numpy" not in check([node("GridSample", "x grid", mode=mode)], feeds, tolerance=1e-15)


@few
@given(rngs, small, st.lists(sizes, min_size=2, max_size=3), st.integers(0, 1))
def test_affine_grid(each_cpu, rng, batch, space, align):
    feeds = {"theta": noise(rng, batch, len(space), len(space) + 1)}
    grid = node("AffineGrid", "theta size", align_corners=align)
    assert "numpy" not in check([grid], feeds, {"size": [batch, 1, *space]})


@pytest.mark.parametrize(("group", "offset_group", "mask"), [(1, 1, "mask"), (2, 3, "_")])
def test_deform_conv(each_cpu, group, offset_group, mask):
    rng, output = np.random.default_rng(0), (5, 10)
    feeds = {
        "x": noise(rng, 2, 18, 9, 11),
        "offset": with_specials(rng, 3 * noise(rng, 2, offset_group * 12, *output)),
        "mask": noise(rng, 2, offset_group * 6, *output),
    }
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    conv = node(
        "DeformConv", f"x w offset b {mask}", group=group, offset_group=offset_group, **window
    )
    weights = {"w": noise(rng, 10, 18 // group, 3, 2), "b": noise(rng, 10)}
    assert "numpy" not in check([conv], feeds, weights)


def region_feeds(rng, channels, count):
    """Boxes may be upside down, or reach out of the image."""
    return {
        "x": with_specials(rng, noise(rng, 2, channels, 9, 14)),
        "rois": rng.integers(-12, 120, (count, 4)).astype("f4") / 4,
        "images": rng.integers(2, size=count),
    }


@few
@given(rngs, sizes, st.sampled_from(["avg", "max"]), st.integers(0, 2), st.booleans(), threads)
def test_roi_align(each_cpu, rng, channels, mode, ratio, is_half, threads):
    align = node(
        "RoiAlign",
        "x rois images",
        mode=mode,
        sampling_ratio=ratio,
        output_height=3,
        output_width=2,
        spatial_scale=0.5,
        coordinate_transformation_mode="half_pixel" if is_half else "output_half_pixel",
    )
    assert "numpy" not in check([align], region_feeds(rng, channels, 19), threads=threads)


@few
@given(rngs, sizes, small, small)
def test_max_roi_pool(each_cpu, rng, channels, height, width):
    x, rois, images = region_feeds(rng, channels, 19).values()
    feeds = {"x": x, "rois": np.column_stack([images, rois]).astype("f4")}
    pool = node("MaxRoiPool", "x rois", pooled_shape=[height, width], spatial_scale=0.5)
    assert "numpy" not in check([pool], feeds)


def test_a_few_regions_of_a_large_image_are_gathered(each_cpu):
    rng = np.random.default_rng(0)
    feeds = region_feeds(rng, 19, 2) | {"x": noise(rng, 2, 19, 20, 30)}
    assert check([node("RoiAlign", "x rois images")], feeds) == ["roi_align"]


def test_any_number_of_regions_takes_one_block():
    rng = np.random.default_rng(0)
    feeds = [region_feeds(rng, channels, count) for channels, count in np.ndindex(3, 3)]
    assert count_general_blocks([node("RoiAlign", "x rois images")], feeds[::-1]) == 1


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("images", 2, r"batch_indices holds 2, outside the range \[0, 2\)"),
        ("images", -1, "batch_indices holds -1"),
        ("rois", np.nan, "must be finite"),
        ("rois", [0, 0, 1e30, 1e30], "roi 1 takes too many samples"),
    ],
)
def test_a_faulty_region_is_named(guard_pages, name, value, cause):
    feeds = region_feeds(np.random.default_rng(0), 9, 3)
    feeds[name][1] = value
    with pytest.raises(GraphrunError, match=cause):
        models([node("RoiAlign", "x rois images")], feeds)[0].run(feeds)
