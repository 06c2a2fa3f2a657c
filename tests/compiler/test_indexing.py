"""Gathers, scatters, sorting and selection, held to the numpy engine."""

import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import parser

import graphrun
from graphrun.errors import GraphrunError
from graphrun.model import profile
from tests.compiler.support import blocks, check, models, node, rngs, sizes, threads

few = settings(max_examples=15)
lengths = st.sampled_from([0, 1, 2, 3, 8, 17, 70])
DTYPES = "f4 f8 f2 i1 i2 i4 i8 u1 u2 u4 u8".split()  # noqa: SIM905
REDUCTIONS = ["none", "add", "mul", "max", "min", "mean"]


def exactly(nodes, feeds, constants=None, outputs="y", threads=1):
    """Hold the engines to equal results, with no step in NumPy, and give the names of what ran."""
    ran = check(nodes, feeds, constants, outputs, threads=threads, tolerance=0)
    assert "numpy" not in ran
    return ran


def values(rng, shape, dtype="f4", spread=None):
    """Numbers with ties and extremes, often not contiguous."""
    dtype, spread = np.dtype(dtype), spread or rng.choice([2, 30, 10**6])
    if dtype.kind in "iu":
        extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        extremes = [np.nan, -np.nan, np.inf, -np.inf, -0.0]
    with np.errstate(all="ignore"):
        x = np.asarray(rng.integers(-spread, spread, shape)).astype(dtype)
    for extreme in extremes:
        if x.size and rng.random() < 0.4:
            x.flat[rng.integers(x.size, size=2)] = extreme
    return np.asarray(x, order=rng.choice(["C", "F"]))


def indices_into(rng, size, shape):
    return rng.integers(-size, size, shape) if size else np.zeros(shape, np.int64)


def refusals(nodes, feeds):
    """The compiled engine's error, which a kernel must have raised, and the numpy engine's."""
    messages = []
    for model in models(nodes, feeds):
        with pytest.raises(GraphrunError) as caught:
            model.run(feeds)
        messages.append(str(caught.value))
        if len(messages) == 1:
            assert "Fallback" not in repr(blocks(model, feeds))
    return messages


@few
@given(rngs, st.lists(lengths, min_size=1, max_size=3), lengths, threads)
def test_gathers(each_cpu, rng, shape, count, threads):
    axis = rng.integers(len(shape))
    count *= shape[axis] > 0
    x, own = values(rng, shape), [*shape[:axis], count, *shape[axis + 1 :]]
    for op, each in (("Gather", (count,)), ("GatherElements", own)):
        feeds = {"x": x, "i": indices_into(rng, shape[axis], each)}
        exactly([node(op, "x i", axis=int(axis))], feeds, threads=threads)
    depth = rng.integers(1, len(shape) - axis + 1)
    count *= all(shape[axis : axis + depth])
    columns = [indices_into(rng, n, (*shape[:axis], count)) for n in shape[axis : axis + depth]]
    exactly([node("GatherND", "x i", batch_dims=int(axis))], {"x": x, "i": np.stack(columns, -1)})


@few
@given(rngs, st.lists(sizes, min_size=1, max_size=3), lengths, st.booleans(), threads)
def test_scatter_elements(each_cpu, rng, shape, count, is_expanded, threads):
    axis, reduction = int(rng.integers(len(shape))), str(rng.choice(["none", "add", "max"]))
    own = [count if at == axis else rng.integers(1, size + 1) for at, size in enumerate(shape)]
    given = [size if at == axis or not is_expanded else 1 for at, size in enumerate(own)]
    nodes = [
        node("Expand", "i shape", "spread"),
        node("ScatterElements", "x spread u", axis=axis, reduction=reduction),
    ]
    feeds = {"x": values(rng, shape), "i": indices_into(rng, shape[axis], given)}
    exactly(nodes, feeds | {"u": values(rng, own)}, {"shape": own}, threads=threads)


@few
@given(rngs, st.lists(sizes, min_size=1, max_size=3), lengths, threads)
def test_scatter_slices(each_cpu, rng, shape, count, threads):
    depth, reduction = rng.integers(1, len(shape) + 1), str(rng.choice(["none", "add", "min"]))
    indices = np.stack([indices_into(rng, size, (2, count)) for size in shape[:depth]], -1)
    feeds = {"x": values(rng, shape), "i": indices, "u": values(rng, (2, count, *shape[depth:]))}
    exactly([node("ScatterND", "x i u", reduction=reduction)], feeds, threads=threads)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["f8", "f2", "i1", "u8", "?"])
def test_each_reduction(dtype, reduction):
    rng = np.random.default_rng(0)
    x, updates = (values(rng, (n, 19), dtype, spread=3) for n in (4, 9))
    feeds = {"x": x, "i": indices_into(rng, 4, (9, 1)), "u": updates}
    if (dtype, reduction) != ("?", "mean"):
        exactly([node("ScatterND", "x i u", opset=29, reduction=reduction)], feeds)


def test_threads_add_in_the_order_of_the_updates():
    rng = np.random.default_rng(0)
    feeds = {
        "x": np.zeros((3, 300), np.float32),
        "i": rng.integers(3, size=(2000, 1)),
        "u": rng.standard_normal((2000, 300), np.float32),
    }
    exactly([node("ScatterND", "x i u", reduction="add")], feeds, threads=3)


@pytest.mark.parametrize(("outputs", "copies"), [("y", 1), ("y first", 2)])
def test_a_chain_of_scatters_copies_only_what_others_see(outputs, copies):
    nodes = [node("ScatterND", "x i u", "first"), node("ScatterND", "first j u")]
    x = np.zeros((4, 3), np.float32)
    feeds = {"x": x, "i": np.array([[0]]), "j": np.array([[2]]), "u": np.ones((1, 3), np.float32)}
    assert exactly(nodes, feeds, outputs=outputs).count("elementwise") == copies
    assert not x.any()


@pytest.mark.parametrize(("reader", "copies"), [("Shape", 0), ("ReduceMax", 10)])
def test_a_loop_scatters_in_place_unless_the_old_value_is_needed(reader, copies):
    text = f"""<ir_version: 10, opset_import: ["": 21]>
    fill (int64 n, float[m, 2] x, float[2] row) => (y, z) {{
        y, z = Loop(n, "", x) <body = body (int64 i, bool go, old) => (on, new, seen) {{
            on = Identity(go)
            axes = Constant<value_ints = [0]>()
            index = Unsqueeze(i, axes)
            new = ScatterND<reduction = "add">(old, index, row)
            part = Gather(old, i)
            seen = {reader}(part)
        }}>
    }}"""
    feeds = {"n": np.array(10), "x": np.zeros((10, 2), np.float32), "row": np.ones(2, np.float32)}
    compiled, reference = (
        graphrun.load(parser.parse_model(text), engine=engine) for engine in ("compiled", "numpy")
    )
    for _ in range(2):
        np.testing.assert_equal(compiled.run(feeds), reference.run(feeds))
    assert not feeds["x"].any()
    timings = profile(compiled, feeds)
    scattering = [each.runner for each in timings if "ScatterND" in repr(each.nodes)]
    assert scattering.count("elementwise") == copies


@pytest.mark.parametrize("bad", [5, -6, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize(
    ("op", "width", "index_shape"),
    [
        ("Gather", 3, (2,)),
        ("Gather", 0, (2,)),
        ("GatherElements", 3, (2, 3)),
        ("GatherND", 3, (2, 1)),
        ("ScatterElements", 3, (2, 3)),
        ("ScatterND", 3, (2, 1)),
    ],
)
def test_a_bad_index_is_named(guard_pages, op, width, index_shape, bad):
    feeds = {"x": np.ones((5, width), np.float32), "i": np.zeros(index_shape, np.int64)}
    feeds["i"].flat[-1] = bad
    if op.startswith("Scatter"):
        feeds["u"] = np.ones((2, 3), np.float32)
    compiled, reference = refusals([node(op, " ".join(feeds))], feeds)
    assert compiled == reference
    assert f"the index {bad} is out of range for an axis of length 5" in compiled


def test_a_bad_index_among_many_is_named(each_cpu):
    feeds = {"x": np.ones(5, np.float32), "i": np.where(np.arange(70) == 21, 5, 0)}
    compiled, reference = refusals([node("Gather", "x i")], feeds)
    assert compiled == reference


def test_no_index_fits_an_empty_axis(guard_pages):
    feeds = {"x": np.ones(0, np.float32), "i": np.zeros(2, np.int64)}
    compiled, reference = refusals([node("Gather", "x i")], feeds)
    assert compiled == reference


def test_reversing_by_one_length_for_all(guard_pages):
    nodes = [node("Expand", "n batch", "lengths"), node("ReverseSequence", "x lengths")]
    x = values(np.random.default_rng(0), (5, 700, 3))
    exactly(nodes, {"x": x, "n": np.array([4])}, {"batch": [700]})


@pytest.mark.parametrize("length", [-1, 4])
def test_a_bad_sequence_length_is_named(length):
    feeds = {"x": np.ones((3, 2), np.float32), "n": np.array([2, length])}
    assert f"sequence_lens holds {length}," in refusals([node("ReverseSequence", "x n")], feeds)[0]


@settings(max_examples=30)
@given(rngs, st.sampled_from([0, 1, 5, 33, 64, 193, 1000, 5000]), lengths, st.booleans(), threads)
def test_top_k(each_cpu, rng, length, rows, largest, threads):
    count = min(length, rng.choice([0, 1, 2, 9, 50, 300, length]))
    x, axis = values(rng, (rows, length)), int(rng.integers(2))
    x = np.sort(x) if rng.random() < 0.2 else x
    nodes = [node("TopK", "x k", "y i", axis=axis, largest=int(largest))]
    exactly(nodes, {"x": x if axis else x.T, "k": np.array([count])}, None, "y i", threads)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_sorts(dtype):
    rng = np.random.default_rng(1)
    for length, count in ((20, 20), (700, 7), (700, 700)):
        feeds = {"x": values(rng, (3, length), dtype, 10**6), "k": np.array([count])}
        exactly([node("TopK", "x k", "y i")], feeds, outputs="y i")


@few
@given(rngs, st.lists(lengths, max_size=3), st.sampled_from(["f4", "?", "i8"]), threads)
def test_non_zero(each_cpu, rng, shape, dtype, threads):
    x = np.where(rng.random(shape) < rng.choice([0, 0.05, 1]), values(rng, shape, dtype), 0)
    exactly([node("NonZero", "x")], {"x": x.astype(dtype)}, threads=threads)


@pytest.mark.parametrize("dtype", ["f8", "f2", ml_dtypes.bfloat16, "u1"])
def test_non_zero_across_chunks(dtype):
    x = values(np.random.default_rng(0), (7, 90, 61), dtype, spread=2)
    exactly([node("NonZero", "x")], {"x": x}, threads=3)


@few
@given(rngs, st.lists(lengths, min_size=1, max_size=3), st.sampled_from([None, 0, -1]))
def test_compress(each_cpu, rng, shape, axis):
    x = values(rng, shape)
    condition = rng.random(rng.integers((x.size if axis is None else shape[axis]) + 1)) < 0.5
    attributes = {} if axis is None else {"axis": axis}
    exactly([node("Compress", "x c", **attributes)], {"x": x, "c": condition})


def test_compress_refuses_a_condition_beyond_its_input():
    feeds = {"x": np.ones(2, np.float32), "c": np.array([True, False, False, True])}
    compiled, _ = refusals([node("Compress", "x c")], feeds)
    assert re.search("Compress.*index 3 is out of range", compiled)


@few
@given(rngs, st.sampled_from([0, 1, 7, 40, 600]), st.booleans(), st.booleans(), threads)
def test_non_max_suppression(each_cpu, rng, count, is_centered, has_lowest, threads):
    images, classes = rng.integers(3), rng.integers(1, 4)
    feeds = {
        "boxes": values(rng, (images, count, 4), spread=rng.choice([2, 8])),
        "scores": values(rng, (images, classes, count)),
        "most": np.array([rng.choice([-1, 0, 1, 5, 40, 2**63 - 1])]),
        "overlap": np.float32([rng.choice([0, 0.25, 0.5, 1])]),
    } | ({"lowest": np.float32([0])} if has_lowest else {})
    nodes = [node("NonMaxSuppression", " ".join(feeds), center_point_box=int(is_centered))]
    exactly(nodes, feeds, threads=threads)


def test_suppression_goes_on_past_the_best_boxes():
    boxes = np.float32([[0, 0, 1, 1]] * 999 + [[5, 5, 6, 6]])[None]
    feeds = {"boxes": boxes, "scores": -np.arange(1000, dtype=np.float32)[None, None]}
    exactly([node("NonMaxSuppression", "boxes scores most")], feeds, {"most": [2]})


def test_a_bad_overlap_is_named():
    feeds = {"boxes": np.ones((1, 2, 4), np.float32), "scores": np.ones((1, 1, 2), np.float32)}
    feeds |= {"most": np.array(1), "overlap": np.array(1.5, np.float32)}
    compiled, reference = refusals([node("NonMaxSuppression", " ".join(feeds))], feeds)
    assert compiled == reference


@few
@given(rngs, st.lists(lengths, min_size=1, max_size=2), st.sampled_from([None, 0, -1]))
def test_unique(each_cpu, rng, shape, axis):
    x = values(rng, shape, rng.choice(["f4", "i8"]))
    attributes = {"sorted": int(rng.integers(2))} | ({} if axis is None else {"axis": axis})
    exactly([node("Unique", "x", "y i j n", **attributes)], {"x": x}, outputs="y i j n")


@few
@given(rngs, st.lists(lengths, max_size=2), sizes, st.sampled_from(["f4", "i8", "u8"]))
def test_one_hot(each_cpu, rng, shape, depth, dtype):
    feeds = {"i": values(rng, shape, dtype, 2 * depth), "values": np.float32([-1, 3])}
    nodes = [node("OneHot", "i depth values", axis=int(rng.integers(-1, len(shape) + 1)))]
    exactly(nodes, feeds | {"depth": np.array(depth)})


@few
@given(rngs, st.lists(lengths, min_size=1, max_size=2), st.sampled_from(["CumSum", "CumProd"]))
def test_running_sums_and_products(each_cpu, rng, shape, op):
    flags = {name: int(rng.integers(2)) for name in ("exclusive", "reverse")}
    feeds = {"x": values(rng, shape, rng.choice(["f4", "i8"]), 3)}
    exactly([node(op, "x axis", opset=26, **flags)], feeds, {"axis": rng.integers(len(shape))})
