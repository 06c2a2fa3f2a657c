"""Graphs with free sizes, strung together from steps that the rules act on or nearly do."""

import re

from graphrun.errors import tolerating_failure
from graphrun.interpreter import Interpreter
from tests.export.support import floats, graph_of


def numbers(*shape):
    return ", ".join(f"{x:.2f}" for x in floats(*shape, seed=sum(shape)).flat)


CONSTANTS = f"""<int64 i0 = {{0}}, int64 i1 = {{1}}, int64[1] v0 = {{0}}, int64[1] v1 = {{1}},
    int64[1] v2 = {{2}}, int64[1] v4 = {{4}}, int64[1] back = {{-1}},
    int64[1] start = {{{-(2**63) + 1}}}, int64[1] end = {{{2**63 - 1}}},
    int64[3] halves = {{-1, 2, 2}}, int64[4] split = {{0, 0, 2, 2}}, int64[2] rows = {{-1, 4}},
    int64[3] ones = {{1, 1, 1}}, int64[6] pads = {{0, 0, 1, 0, 0, 2}}, float zero = {{0}},
    int64[6] shift = {{0, 0, 1, 0, 0, -1}}, float one = {{1}}, float two = {{2}},
    float[1, 1, 1, 1] deep = {{1}}, float[4] b = {{{numbers(4)}}}, float[4] var = {{1, 2, 3, 4}},
    float[4, 1] column = {{{numbers(4, 1)}}}, float[4, 4] w = {{{numbers(4, 4)}}},
    float[4, 4, 2] k = {{{numbers(4, 4, 2)}}}, bool yes = {{1}},
    float[4] twin = {{{numbers(4)}}}, int64[2] twice = {{1, 1}}, int64[2] swap = {{1, 0}},
    int64[2] flat = {{0, -1}}, float[16, 4] dense = {{{numbers(16, 4)}}}, float step = {{0.0625}},
    int8[4, 4] levels = {{1, -2, 3, 0, 5, 1, -7, 2, 0, 0, 4, -1, 6, 2, -3, 1}},
    float[4] steps = {{0.5, 0.25, 1, 2}}, int8 origin = {{0}},
    float lowest = {{-inf}}, int64[1] v3 = {{3}},
    float[4, 1, 2] waves = {{1, 2, 1, -2, 0, 0, 0, 0}},
    float[257, 4] table = {{{numbers(257, 4)}}},
    int64[3] wide = {{1, 1, 8}}, int64[6] nothing = {{0, 0, 0, 0, 0, 0}}>"""

# Each makes @ from #, the value before it. `x` is the graph's input.
STEPS = """
    @ = Identity(#)
    @ = Dropout(#)
    @ = Relu(#)
    @ = Neg(#)
    @ = Add(#, x)
    @ = Add(#, zero)
    @ = Sub(zero, #)
    @ = Mul(#, deep)
    @ = Div(one, #)
    @ = Div(#, two)
    @ = Add(b, #)
    @ = Mul(#, b)
    @ = Sub(#, column)
    @ = Mul(column, #)
    @ = MatMul(#, w)
    @ = Gemm<transB=1, beta=0.5, alpha=2.0>(#, w, b)
    @ = Conv(#, k, b)
    @ = Conv<auto_pad="SAME_UPPER", strides=[2]>(#, k)
    @ = ConvTranspose(#, k)
    @ = BatchNormalization(#, b, b, b, var)
    @ = Pad(#, pads)
    @ = Pad(#, pads, one)
    @ = Pad(#, shift)
    @ = Transpose<perm=[0, 2, 1]>(#)
    @ = Transpose<perm=[1, 2, 0]>(#)
    @ = Transpose(#)
    @ = Reshape(#, halves)
    @ = Reshape(#, split)
    @ = Reshape(#, rows)
    @ = Flatten<axis=2>(#)
    @ = Unsqueeze(#, v1)
    @ = Unsqueeze(#, back)
    @ = Squeeze(#, v1)
    @ = ReduceSum<keepdims=0>(#, v1)
    @ = Slice(#, v0, end, v1)
    @ = Slice(#, v1, end, back)
    @ = Slice(#, v0, v2, v1)
    @ = Slice(#, back, start, v1, back)
    @ = Slice(#, v0, v0, v1)
    @ = Tile(#, ones)
    @ = Concat<axis=1>(#, x)
    @ = Concat<axis=-1>(#, #)
    @a = Cast<to=11>(#) @ = Cast<to=1>(@a)
    @a = Cast<to=10>(#) @ = Cast<to=1>(@a)
    @a = Cast<to=6>(#) @b = Cast<to=7>(@a) @ = CastLike(@b, x)
    @a = Less(#, zero) @b = Not(@a) @ = Where(@b, #, two)
    @ = Where(yes, two, #)
    @a = Shape(x) @ = Reshape(#, @a)
    @a = Shape(x) @ = Expand(#, @a)
    @a = Shape<end=1>(#) @b = Concat<axis=0>(@a, back) @ = Reshape(#, @b)
    @a = Shape<start=1, end=2>(x) @b = Concat<axis=0>(@a, back, v4) @ = Reshape(#, @b)
    @a = Shape<start=1, end=2>(x) @ = Slice(#, v0, @a, v1)
    @a = Shape(#) @b = Gather(@a, i1) @c = Unsqueeze(@b, v0) @d = Cast<to=1>(@c) @ = Mul(#, @d)
    @a = Size(#) @b = Sub(@a, i1) @c = Div(@b, i1) @d = Cast<to=1>(@c) @ = Add(#, @d)
    @a = Shape<start=1, end=2>(#) @b = Equal(@a, v4) @ = If(@b) <BRANCHES>
    @a = Loop(i1, yes, #) <LOOP> @ = Identity(@a)
    @a = Shape<end=1>(#) @b = Squeeze(@a) @c, @ = Loop(@b, yes, #) <SCAN>
    @a = Shape<end=1>(x) @b = Squeeze(@a) @c, @d = Loop(@b, yes, #) <SCAN> @ = SIZES(@d)
    @ = If(yes) <BRANCHES>
    @a, @ = Scan(#, b) <num_scan_inputs=1, DISTANCES>
    @ = Add(#, other)
    @a = Add(#, other) @ = SIZES(@a)
    @a = Concat<axis=1>(#, other) @ = SIZES(@a)
    @a = Shape<start=1, end=2>(other) @b = Slice(#, v0, @a, v1) @c = Add(@b, other) @ = SIZES(@c)
    @a = Shape(other) @b = Shape(x) @c = Sub(@a, @b) @ = Cast<to=1>(@c)
    @a = Shape<start=1, end=2>(x) @b = Concat<axis=0>(@a, back) @c = Reshape(#, @b) @ = SIZES(@c)
    @a = Shape(x) @b = Sub(@a, ones) @c = Slice(@b, v1, v2) @d = Reshape(#, @c) @ = SIZES(@d)
    @a = Shape(x) @b = ReduceSum(@a) @c = ConstantOfShape(@b) @ = SIZES(@c)
    @a = Shape(x) @b = Gather(@a, i1) @c = Unsqueeze(@b, v0) @ = Cast<to=1>(@c)
    @a = ROUNDED(#) @ = MaxPool<kernel_shape=[2]>(@a)
    @a = Concat<axis=1>(#, x) @ = ROUNDED(@a)
    @a = DequantizeLinear<axis=0>(levels, steps) @b = Transpose(@a) @ = MatMul(#, @b)
    @a = ArgMax(#) @b = Gather(table, @a) @c = Reshape(@b, rows) @ = Gemm<transB=1>(@c, table)
    @a = Shape(#) @b = Shape(x) @c = Mul(@a, @b) @ = Cast<to=1>(@c)
    @a = Transpose<perm=[0, 2, 1]>(#) @b = MaxPool<kernel_shape=[2], strides=[2]>(@a) @ = SIZES(@b)
    @a = Transpose<perm=[0, 2, 1]>(#) @b = Conv(@a, k) @ = SIZES(@b)
    @a = Transpose<perm=[0, 2, 1]>(#) @ = SIZES(@a)
    @a = Neg(#) @b = Neg(#) @c = Neg(@a) @ = Mul(@c, @b)
    @a = Mul(b, twin) @ = Add(#, @a)
    @ = Pad(#, nothing)
    @a = Slice(#, v1, end, v1) @ = Slice(@a, v0, v2, v0)
    @a = Unsqueeze(#, v1) @ = Unsqueeze(@a, back)
    @a = ReduceSum<keepdims=0>(#, v1) @ = Unsqueeze(@a, v1)
    @a = Flatten(#) @ = Reshape(@a, halves)
    @a = Unsqueeze(#, v1) @ = Flatten(@a)
    @a = Flatten(#) @b = Shape(x) @ = Reshape<allowzero=1>(@a, @b)
    @a = Concat<axis=1>(#, x) @ = Concat<axis=1>(@a, #)
    @ = Where(yes, #, two)
    @a = Transpose<perm=[0, 2, 1]>(#) @b = Pad(@a, pads) @c = Conv(@b, k, b) @ = Mul(@c, column)
    @a = Transpose<perm=[0, 2, 1]>(#) @b = ConvTranspose(@a, k) @ = NORMALIZED(@b)
    @a = Reshape(#, rows) @b = MatMul(@a, w) @ = Add(@b, b)
    @a = MatMul(#, w) @b = Add(@a, b) @ = Reshape(@b, halves)
    @a = Transpose<perm=[0, 2, 1]>(#) @b = Add(@a, column) @ = Transpose<perm=[0, 2, 1]>(@b)
    @a = DequantizeLinear<axis=0>(levels, steps) @b = Transpose(@a) @ = MatMul(#, @b)
    @a = Unsqueeze(#, v1) @ = Transpose<perm=[0, 2, 1, 3]>(@a)
    @a = ReduceSum(#, v1) @ = Transpose<perm=[0, 2, 1]>(@a)
    @a = Shape(#) @b = ReduceSum(#, back) @ = Expand(@b, @a)
    @a = SplitToSequence<axis=-1>(#) @b = SequenceErase(@a, i1) @ = ConcatFromSequence<axis=0>(@b)
    @a = SequenceEmpty() @b = SequenceInsert(@a, #) @n = SequenceLength(@b) PICKED_BY_LENGTH
    @a = Flatten(#) @b = Shape(other) @ = Reshape<allowzero=1>(@a, @b)
    @q = Tile(#, wide) @n = Shape<end=1>(#) @l = Shape<start=1, end=2>(#) GROUPED_ATTENTION
    @a = Transpose<perm=[0, 2, 1]>(#) @b = Flatten(@a) @ = MatMul(@b, dense)
    @a = Cast<to=10>(#) @b = Neg(@a) @c = Abs(@b) @ = Cast<to=1>(@c)
    @a = Mul(#, #) @b = ReduceMean<keepdims=1>(@a, v2) @c = Add(@b, one) SCALED_BY_ROOT
    @a = Mul(#, #) @b = Mul(x, x) @c = Add(@a, @b) @d = Sqrt(@c) @ = Pow(@d, two)
    @a = Reshape(#, rows) @b = Gemm(@a, w, b) @c = Shape(#) @ = Reshape<allowzero=1>(@b, @c)
    @a = Unsqueeze(#, v0) @t = Transpose<perm=[0, 1, 3, 2]>(@a) FLATTENED_PRODUCT
    @q = Unsqueeze(#, v1) @k = Transpose<perm=[0, 1, 3, 2]>(@q) @s = MatMul(@q, @k) SAFE_MIX
    @a = Unsqueeze(twice, v1) @b = Gather(#, twice) @ = ScatterND<reduction="add">(#, @a, @b)
    @a = ReduceSum(#, v1) @ = Conv(@a, waves)
    @ = ReduceSum(#, twice)
    @, @a = Split<axis=-1>(#)
    @a = Unsqueeze(#, v0) @ = MeanVarianceNormalization(@a)
    @a = Mul(#, #) @b = ReduceMean(@a, back) @c = Add(@b, one) @d = Sqrt(@c) @ = Div(#, @d)
    @a = Transpose<perm=[0, 2, 1]>(#) @b = MatMul(#, @a) @c = Softmax(@b) @ = MatMul(@c, #)
    @a = QuantizeLinear(x, step, origin) @b = DequantizeLinear(@a, step, origin) INTEGER_PRODUCT
"""
BRANCHES = """then_branch = t () => (r) { r = Neg(#) },
    else_branch = e () => (r) { s = Shape(#) r = Expand(two, s) }"""
LOOP = """body = l (i, go, now) => (on, next) { on = Identity(go) s = Shape(now)
    r = Reshape(now, s) next = Concat<axis=0>(r, #) }"""
SCAN = """body = l (i, go, now) => (on, next, float[?, ?, ?] row) { on = Identity(go)
    next = Neg(now) row = Relu(x) }"""
PARTS = {
    "BRANCHES": BRANCHES,
    "DISTANCES": """body = s (state, item) => (same, far) { same = Identity(state)
        gap = Sub(state, item) far = ReduceSumSquare<keepdims=0>(gap, back) }""",
    "LOOP": LOOP,
    "SCAN": SCAN,
    "PICKED_BY_LENGTH": "@c = SequenceInsert(@b, x, i0) @ = SequenceAt(@c, @n)",
    "SCALED_BY_ROOT": "@d = Sqrt(@c) @e = Div(#, @d) @ = Mul(@e, b)",
    "FLATTENED_PRODUCT": """@s = Shape<start=1>(@a) @b = Reshape<allowzero=1>(@a, @s)
        @u = Shape<start=1>(@t) @c = Reshape<allowzero=1>(@t, @u) @d = MatMul(@b, @c)
        @e = Shape(@d) @f = Concat<axis=0>(v1, @e) @ = Reshape<allowzero=1>(@d, @f)""",
    "SAFE_MIX": """@p = Softmax<axis=3>(@s) @e = Equal(@s, lowest) @n = Not(@e) @c = Cast<to=1>(@n)
        @r = ReduceSum<keepdims=1>(@c, v3) @g = Greater(@r, zero) @w = Where(@g, @p, zero)
        @ = MatMul(@w, @q)""",
    "GROUPED_ATTENTION": """@t = Cast<to=6>(@l) @e = Sub(@l, v1) @f = Expand(@e, @n)
        @g = Cast<to=6>(@f) @, @k, @v = com.microsoft.GroupQueryAttention
        <num_heads=2, kv_num_heads=2>(@q, @q, @q, , , @g, @t)""",
    "INTEGER_PRODUCT": "@c = DequantizeLinear<axis=1>(levels, steps) @ = MatMul(@b, @c)",
    r"@ = NORMALIZED\((@\w)\)": r"@ = BatchNormalization(\1, b, b, b, var)",
    r"(@\w?) = ROUNDED\((\S+)\)": r"""@q = QuantizeLinear(\2, step, origin)
        \1 = DequantizeLinear(@q, step, origin)""",
    r"@ = SIZES\((@\w)\)": r"@s = Shape(\1) @ = Cast<to=1>(@s)",
}
for pattern, text in PARTS.items():
    STEPS = re.sub(pattern, text.replace("\n", ""), STEPS)
LINES = STEPS.strip().splitlines()

# Both inputs are declared alike, which does not make them equal.
DECLARED = ["n, m, 4", "?, ?, ?", "n, 4, 4"]
SHAPES = [(2, 4, 4), (1, 4, 4), (0, 4, 4), (2, 1, 4), (2, 0, 4), (0, 0, 4), (1, 3, 4), (1, 2, 1)]


def feeds_for(graph):
    """Inputs of each shape that the graph allows: both alike, and then with `other` unlike `x`."""
    declared = graph.types["x"].shape
    shapes = [
        shape
        for shape in SHAPES
        if all(size == dim for size, dim in zip(shape, declared, strict=True) if type(dim) is int)
    ]
    pairs = [(shape, shape) for shape in shapes] + list(
        zip(shapes, shapes[1:] + shapes[:1], strict=True)
    )
    pairs += [(b, a) for a, b in pairs if a != b]
    return [{"x": floats(*a), "other": floats(*b, seed=1)} for a, b in pairs]


def run(graph, feeds):
    """The outputs, or None if the graph does not run on these inputs."""
    with tolerating_failure():
        return Interpreter(graph).run(feeds)
    return None


def graph_with(steps, declared, shown=None):
    """The steps in a row, less those that fit none of the first few inputs.

    The value at `shown` is an output too, so that a rule cannot hide it.
    """
    head = f"g (float[{declared}] x, float[{declared}] other)"
    nodes, names = "", ["x"]
    for at, step in enumerate(steps):
        more = nodes + step.replace("#", names[-1]).replace("@", f"t{at}_")
        graph = graph_of(f"{head} => (t{at}_) {CONSTANTS} {{ {more} }}", opset=18)
        if any(run(graph, feeds) for feeds in feeds_for(graph)[:4]):
            nodes, names = more, [*names, f"t{at}_"]
    outputs = dict.fromkeys([names[-1], *([] if shown is None else names[shown : shown + 1])])
    return graph_of(f"{head} => ({', '.join(outputs)}) {CONSTANTS} {{ {nodes} }}", opset=18)
