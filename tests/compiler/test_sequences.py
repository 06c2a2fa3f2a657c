"""Sequences and optionals, and loops that run no iteration, held to the numpy engine."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import parser

import graphrun
from graphrun.errors import GraphrunError
from graphrun.model import loaded, profile
from graphrun.ops import sequence
from tests.compiler import test_ahead
from tests.compiler.support import noise, rngs

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1},
    int64[1] first = {0}>"""
X = np.arange(6, dtype=np.float32).reshape(3, 2)


def engines(inputs, nodes, outputs="y"):
    head = '<ir_version: 10, opset_import: ["": 21]>'
    model = parser.parse_model(f"{head} g ({inputs}) => ({outputs}) {CONSTANTS} {{ {nodes} }}")
    return [graphrun.load(model, engine=engine) for engine in ("compiled", "numpy")]


def agree(pair, numpy_steps=0, **feeds):
    """Hold the engines to equal results, and give the names of what ran."""
    compiled, reference = pair
    actual, expected = compiled.run(feeds), reference.run(feeds)
    assert list(map(type, actual.values())) == list(map(type, expected.values()))
    for ours, theirs in zip(actual.values(), expected.values(), strict=True):
        pairs = zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]
        for a, b in pairs:
            np.testing.assert_array_equal(a, b, strict=True)
    ran = [timing.runner for timing in profile(compiled, feeds)]
    assert ran.count("numpy") == numpy_steps
    return ran


def loop(body, start="SequenceEmpty()", result="all"):
    """A Loop of `n` passes whose body makes `new` of `old`. `row` is `x` times the pass."""
    return f"""{result}_0 = {start}
        {result} = Loop(n, "", {result}_0) <body = body (int64 i, bool go, old) => (on, new) {{
            on = Identity(go) scale = Cast<to=1>(i) row = Mul(x, scale) {body} }}>"""


def branches(condition, then, otherwise):
    return f"""If({condition}) <then_branch = t () => (r) {{ {then} }},
        else_branch = e () => (r) {{ {otherwise} }}>"""


JOIN = "y = ConcatFromSequence<axis=0>(all)"
IS_ODD = "rest = Mod(i, two) odd = Equal(rest, one)"
IN_PIECES_OF_N = """rows = Shape<end=1>(x) k = Expand(n, rows) t = SplitToSequence(x, k)
    y = SequenceLength(t)"""
BODIES = {
    "append": "new = SequenceInsert(old, row)",
    "prepend": "new = SequenceInsert(old, row, zero)",
    "middle": "new = SequenceInsert(old, row, last)",
    "ragged": "k = Unsqueeze(i, first) part = Slice(row, first, k) new = SequenceInsert(old, part)",
    "last item": "h = SequenceAt(old, last) s = Add(h, row) new = SequenceInsert(old, s)",
    "queue": "more = SequenceInsert(old, row) new = SequenceErase(more, zero)",
    "stack": "a = SequenceInsert(old, x) b = SequenceErase(a) new = SequenceInsert(b, row)",
    "sometimes": f"{IS_ODD} new = "
    + branches("odd", "r = SequenceInsert(old, row)", "r = Identity(old)"),
    "two inserts into one": """a = SequenceInsert(old, row) b = SequenceInsert(old, x)
        h = SequenceAt(a, last) new = SequenceInsert(b, h)""",
    "nested": loop("new = SequenceInsert(old, x)", "Identity(outer)", "inner")
    .replace("old", "before")
    .replace("outer", "old")
    .replace("Loop(n", "Loop(two")
    + " new = Identity(inner)",
}


@pytest.mark.parametrize("body", BODIES)
def test_a_loop_changes_a_sequence(guard_pages, body):
    pair = engines("int64 n, float[a, b] x", loop(BODIES[body], "SequenceConstruct(x)") + JOIN)
    for passes in (0, 1, 30):
        agree(pair, n=np.array(passes), x=X)


@pytest.mark.parametrize(("kind", "dtype"), [("float16", "f2"), ("int64", "i8"), ("bool", "?")])
def test_items_of_other_dtypes(guard_pages, kind, dtype):
    body = "h = SequenceAt(old, one) new = SequenceInsert(old, h)"
    nodes = loop(body, "SplitToSequence<axis=1>(items)") + JOIN
    pair = engines(f"int64 n, float[a, b] x, {kind}[a, b] items", nodes)
    agree(pair, n=np.array(20), x=X, items=X.astype(dtype))


@pytest.mark.parametrize("body", ["last item", "queue"])
def test_sequences_compile_ahead_of_time(body):
    model, _ = engines("int64 n, float[a, 2] x", loop(BODIES[body], "SequenceConstruct(x)") + JOIN)
    graph = loaded(model).graph
    runs = [{"n": np.array(n), "x": X[:rows]} for n in (0, 30) for rows in (0, 1, 3)]
    test_ahead.assert_right(graph, test_ahead.compiled(graph), runs)


def test_a_sequence_from_before_a_loop_stays_as_it_was():
    inside = """t = SequenceInsert(all, row) back = Neg(two) h = SequenceAt(old, back)
        new = SequenceInsert(t, h)"""
    nodes = loop(BODIES["append"]) + loop(inside, "SequenceConstruct(x, x)", "more") + JOIN
    pair = engines(
        "int64 n, float[a, b] x", f"{nodes} z = ConcatFromSequence<axis=0>(more)", "y, z"
    )
    agree(pair, n=np.array(3), x=X)


@pytest.mark.parametrize("body", ["append", "prepend", "last item", "sometimes", "nested"])
def test_filling_copies_the_sequence_only_as_it_doubles(body):
    pair = engines("int64 n, float[a, b] x", loop(BODIES[body], "SequenceConstruct(x)") + JOIN)
    ran = agree(pair, n=np.array(500), x=X)
    assert 0 < ran.count("compact_items") < 12
    assert "insert_item" not in ran


def test_the_numpy_engine_appends_without_copying(monkeypatch):
    lists, start = [], sequence.ListPrefix.__init__
    monkeypatch.setattr(
        sequence.ListPrefix,
        "__init__",
        lambda self, items: lists.append(items) or start(self, items),
    )
    _, reference = engines("int64 n, float[a, b] x", loop(BODIES["append"]), "all")
    assert type(reference.run({"n": np.array(9), "x": X})["all"]) is list
    assert len(lists) == 10
    assert all(each is lists[0] for each in lists)


def test_erased_items_give_their_memory_back():
    nodes = loop(BODIES["queue"], "SequenceConstruct(x)") + JOIN
    model = parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        g (int64 n, float[a] x) => (y) {CONSTANTS} {{ {nodes} }}"""
    )
    feeds = {"n": np.array(400), "x": np.ones(1 << 14, np.float32)}
    assert (
        graphrun.load(model, limits=graphrun.Limits(max_memory=4 << 20)).run(feeds)["y"][0] == 399
    )


@settings(max_examples=20)
@given(rngs, st.lists(st.sampled_from([0, 1, 3, 17]), min_size=2, max_size=2), st.booleans())
def test_split_and_join(each_cpu, rng, shape, stacks):
    axis, other = rng.integers(-2, 2, 2)
    split = rng.choice(["", ", step", ", lengths"])
    nodes = f"""parts = SplitToSequence<axis={axis}, keepdims={rng.integers(2)}>(x{split})
        y = ConcatFromSequence<axis={other}, new_axis={int(stacks)}>(parts)
        z = SequenceAt(parts, last) count = SequenceLength(parts)"""
    pair = engines("float[a, b] x, int64 step, int64[c] lengths", nodes, "y, z, count")
    cuts = np.sort(rng.integers(shape[axis] + 1, size=rng.integers(3)))
    feeds = {"x": noise(rng, *shape), "step": np.array(rng.integers(1, 4))}
    feeds["lengths"] = np.diff(cuts, prepend=0, append=shape[axis])
    try:
        pair[1].run(feeds)
    except GraphrunError:
        with pytest.raises(GraphrunError, match=r"\((ConcatFromSequence|SequenceAt)\) failed"):
            pair[0].run(feeds)
    else:
        agree(pair, **feeds)


@settings(max_examples=25)
@given(rngs)
def test_random_changes_disturb_no_other_sequence(guard_pages, rng):
    """Each step reads any earlier sequence, so many are shared. Two go on to the next pass."""
    names, lines = ["old", "other"], []
    for at in range(rng.integers(2, 6)):
        source, position = rng.choice(names), rng.choice(["", ", zero", ", last"])
        inserted = f"SequenceInsert({source}, {rng.choice(['row', 'x', 'top'])}{position})"
        steps = [
            f"s{at} = {inserted}",
            f"t{at} = {inserted} s{at} = SequenceErase(t{at}{rng.choice(['', ', zero'])})",
            f"s{at} = " + branches("odd", f"r = {inserted}", f"r = Identity({rng.choice(names)})"),
        ]
        lines.append(rng.choice(steps))
        names.append(f"s{at}")
    nodes = f"""start = SequenceConstruct(x)
        all, more = Loop(n, "", start, start)
        <body = b (int64 i, bool go, old, other) => (on, p, q) {{
            on = Identity(go) scale = Cast<to=1>(i) row = Mul(x, scale) top = Gather(row, first)
            {IS_ODD} {" ".join(lines)}
            p = Identity({names[-1]}) q = Identity({rng.choice(names)}) }}>
        {JOIN} z = ConcatFromSequence<axis=0>(more)"""
    agree(engines("int64 n, float[3, 2] x", nodes, "y, z"), n=np.array(12), x=X)


def test_items_may_differ_in_rank(guard_pages):
    nodes = """s = SequenceConstruct(x) total = ReduceSum<keepdims=0>(x) deep = Unsqueeze(x, first)
        t = SequenceInsert(s, total, n) u = SequenceInsert(t, deep) y = SequenceAt(u, k)"""
    pair = engines("int64 n, int64 k, float[a, b] x", nodes)
    for at in range(-3, 3):
        agree(pair, n=np.array(0), k=np.array(at), x=X)


def test_a_sequence_of_known_items_leaves_no_trace():
    nodes = """parts = SplitToSequence<keepdims=0>(x) a = SequenceAt(parts, last)
        b = SequenceErase(parts, one) c = SequenceInsert(b, a, zero)
        y = ConcatFromSequence<axis=1, new_axis=1>(c)"""
    assert set(agree(engines("float[3, b] x", nodes), x=X)) == {"elementwise"}


def test_sequence_map():
    nodes = f"""s = SplitToSequence(x) t = SplitToSequence(other)
        all, u = SequenceMap(s, t, x) <body = body (a, b, c) => (p, q) {{
            p = Add(a, b) q = Mul(a, c) }}>
        {JOIN} z = SequenceAt(u, one)"""
    pair = engines("float[a, b] x, float[c, b] other", nodes, "y, z")
    agree(pair, x=X, other=X + 1)
    for model in pair:
        with pytest.raises(GraphrunError, match=r"SequenceMap.*must have the same length"):
            model.run({"x": X, "other": X[:2]})


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize(
    ("kind", "value", "use"),
    [
        ("seq(float[])", "SplitToSequence(x)", "SequenceAt(v, last)"),
        ("float[]", "Neg(x)", "Abs(v)"),
    ],
)
def test_optionals(kind, value, use, flag):
    made = branches("flag", f"v = {value} r = Optional(v)", f"r = Optional<type={kind}>()")
    used = branches("has", f"v = OptionalGetElement(maybe) r = {use}", "r = Identity(x)")
    nodes = f"maybe = {made} has = OptionalHasElement(maybe) y = {used}"
    agree(engines("bool flag, float[a, b] x", nodes), flag=np.array(flag), x=X)


def test_only_the_list_that_a_model_gives_is_made_in_python():
    pair = engines("int64 n, float[a, b] x", loop(BODIES["ragged"]), "all")
    for passes in (0, 20):
        agree(pair, numpy_steps=1, n=np.array(passes), x=X)


def test_sequences_of_strings_and_from_the_caller_stay_in_python():
    pair = engines("int64 n, string[a] x", "s = SplitToSequence(x) y = SequenceAt(s, n)")
    feeds = {"n": np.array(1), "x": np.array(["a", "b"], object)}
    assert pair[0].run(feeds)["y"].tolist() == ["b"]
    nodes = loop(BODIES["append"], "Identity(s)") + JOIN
    pair = engines("int64 n, float[a, b] x, seq(float[a, b]) s", nodes)
    agree(pair, numpy_steps=3, n=np.array(2), x=X, s=[X])


@pytest.mark.parametrize(
    ("nodes", "n", "message"),
    [
        ("y = SequenceAt(s, n)", 3, r"At\) failed: position 3 is out of range for a sequence of 3"),
        ("t = SequenceErase(s, n) y = SequenceLength(t)", -4, r"Erase\) failed: position -4 is"),
        ("t = SequenceInsert(s, x, n) y = SequenceLength(t)", 4, r"Insert\) failed: position 4 is"),
        ("t = SequenceInsert(s, n) y = SequenceLength(t)", 0, "of float32 cannot hold int64"),
        (IN_PIECES_OF_N, 2, "adds up to 6,"),
        (IN_PIECES_OF_N, -1, "holds -1"),
        ("t = SplitToSequence(x, n) y = SequenceLength(t)", 0, "split must be positive"),
        ("t = SequenceInsert(s, x) y = ConcatFromSequence<axis=1>(t)", 0, r"Sequence\) failed"),
    ],
)
def test_errors_name_the_node(guard_pages, nodes, n, message):
    for model in engines("int64 n, float[a, b] x", f"s = SplitToSequence(x) {nodes}"):
        with pytest.raises(GraphrunError, match=message):
            model.run({"n": np.array(n), "x": X})


@pytest.mark.parametrize("declared", ["float[3, 4]", "float[a, 4]", "float[]", ""])
@pytest.mark.parametrize(
    "nodes",
    [
        'z, y = Loop(n, "", x) <body = b (int64 i, bool go, old) => (on, new, {} row) {{'
        "on = Identity(go) {} }}>",
        "z, y = Scan(x, none) <num_scan_inputs=1, scan_output_axes=[1], "
        "body = b (old, item) => (new, {} row) {{ {} }}>",
    ],
)
def test_a_loop_may_run_no_iteration(nodes, declared):
    body = "new = Neg(old) row = Concat<axis=1>(old, x)"
    pair = engines("int64 n, float[a, b] x, float[c] none", nodes.format(declared, body), "y, z")
    for x in (X, np.tile(X, (3, 1))):
        agree(pair, n=np.array(0), x=x, none=np.zeros(0, np.float32))
