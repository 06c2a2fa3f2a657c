"""Random graphs that take inputs of any size.

Each layer turns a float32 tensor of rank 3 into another. Its elements stay small whole numbers, so
that rounding cannot change a branch or a size. Ops that round only give outputs.
"""

from dataclasses import dataclass, field

import numpy as np

from graphrun.ir import Graph, TensorType
from tests.compiler.support import node

FLOAT, INT32, BOOL, FLOAT8 = 1, 6, 9, 17
LAYERS, NESTING_LAYERS = [], []


@dataclass
class Draft:
    """`visible` are the layers' results so far, in this graph and in those around it."""

    rng: np.random.Generator
    visible: list = field(default_factory=lambda: ["x", "other"])
    nodes: list = field(default_factory=list)
    constants: dict = field(default_factory=dict)
    depth: int = 0
    count: int = 0

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def axis(self):
        return self.pick(0, 1, 2)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def add(self, op, *inputs, outputs=1, **attributes):
        """An input that is not a name becomes a constant."""
        reads = [x if isinstance(x, str) else self.name() for x in inputs]
        self.constants |= {
            name: np.asarray(x) for name, x in zip(reads, inputs, strict=True) if name is not x
        }
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(node(op, " ".join(reads), " ".join(names), **attributes))
        return names[0] if outputs == 1 else names

    def layers(self, x, count):
        for _ in range(count):
            may_nest = self.depth < 2 and self.rng.random() < 0.3
            x = self.pick(*(NESTING_LAYERS if may_nest else LAYERS))(self, x)
            self.visible.append(x)
        return x

    def subgraph(self, count, make_outputs):
        inputs = [self.name() for _ in range(count)]
        inner = Draft(self.rng, [*self.visible], [], self.constants, self.depth + 1, self.count)
        outputs = [inner.add("Identity", name) for name in make_outputs(inner, *inputs)]
        self.count = inner.count
        return Graph(tuple(inner.nodes), tuple(inputs), tuple(outputs))

    def whole(self, *shape):
        return self.rng.integers(-2, 3, shape).astype(np.float32)

    def size(self, x, axis=None):
        """A vector with the size of one axis."""
        axis = self.axis() if axis is None else axis
        if self.pick(True, False):
            return self.add("Shape", x, start=axis, end=axis + 1)
        return self.add("Gather", self.add("Shape", x), [axis])

    def number(self):
        """A vector with one small count: a constant, an input, or one made from sizes."""
        size = self.size(self.pick(*self.visible))
        return self.pick(
            lambda: self.add("Identity", [self.pick(0, 1, 2, 3)]),
            lambda: self.add("Reshape", "n", [1]),
            lambda: self.add("Mod", size, [self.pick(2, 3, 5)]),
            lambda: self.add("Min", self.add("Div", size, [2]), [4]),
            lambda: self.add("Min", self.add("Abs", self.add("Sub", size, [3])), [3]),
        )()

    def scalar(self, vector):
        return self.add("Squeeze", vector, [0])

    def total(self, x, *axes):
        return self.add("ReduceSum", x, *([list(axes)] if axes else []), keepdims=int(bool(axes)))

    def condition(self, x):
        return self.pick(
            lambda: self.add("Greater", self.total(x), np.float32(0)),
            lambda: self.add("Less", self.scalar(self.size(x)), self.pick(1, 3, 6)),
            lambda: self.add("Equal", self.scalar(self.number()), 1),
            lambda: self.add("Cast", "n", to=BOOL),
        )()

    def tamed(self, x):
        return self.add("Clip", x, np.float32(-5), np.float32(5))

    def capped(self, x, axis):
        return self.add("Slice", x, [self.pick(0, -24)], [self.pick(24, 2**62)], [axis])


def layer(function):
    LAYERS.append(function)
    return function


def nesting_layer(function):
    NESTING_LAYERS.append(function)
    return function


def random_graph(rng):
    """It takes `x` and `other`, of rank 3, and a count `n`. Its first output continues `x`."""
    d = Draft(rng)
    x = d.layers("x", d.pick(2, 3, 4))
    grown = d.add("Concat", "x", d.add("Slice", d.add("Neg", "x"), [0], d.number(), [1]), axis=1)
    outputs = grown, x, d.pick(*d.visible), _rounding(d, d.pick(*d.visible))
    shapes = d.pick((), (("a", "b", 3), ("a", "c", "d")), ((None, "b", None), ("b", None, "b")))
    types = {
        name: TensorType(np.dtype("f4"), shape)
        for name, shape in zip(("x", "other"), shapes, strict=False)
    }
    inputs = "x", "other", "n"
    return Graph(tuple(d.nodes), inputs, tuple(dict.fromkeys(outputs)), d.constants, types)


def _rounding(d, x):
    window = {"kernel_shape": [3], "pads": [1, 1], "strides": [2], "ceil_mode": d.pick(0, 1)}
    return d.pick(
        lambda: d.add("Softmax", x, axis=d.axis()),
        lambda: d.add("ReduceMean", x, [d.axis()]),
        lambda: d.add("Resize", x, "_", np.float32([1, 1, 1.5]), mode="linear"),
        lambda: d.add("AveragePool", x, **window),
        lambda: d.add("Shape", x),
        lambda: _attention(d, x),
        lambda: _attention_with_a_cache(d, x),
    )()


def _attention(d, x):
    keys = d.add("Mul", d.add("Transpose", x, perm=[0, 2, 1]), np.float32(1 / 64))
    return d.add("MatMul", d.add("Softmax", d.add("MatMul", x, keys), axis=-1), x)


def _attention_with_a_cache(d, x):
    """The last rows of `x` are new, and the rest are the past. Samples may be padded."""
    column = d.add("Mul", d.tamed(d.total(x, 2)), np.float32(1 / 8))
    rows, cut = d.add("MatMul", column, d.whole(1, 8)), d.add("Neg", d.add("Add", d.number(), [1]))
    new = d.add("Slice", rows, cut, [2**62], [1])
    past = d.add("Unsqueeze", d.add("Slice", rows, [0], cut, [1]), [1])
    inputs = d.add("Concat", new, d.add("Neg", new), axis=2), new, new
    if d.pick(True, False):
        heads = {"q_num_heads": 2, "kv_num_heads": 1, "is_causal": d.pick(0, 1)}
        return d.add("Attention", *inputs, "_", past, past, outputs=3, opset=23, **heads)[0]
    total, samples = d.size(x, 1), d.add("Range", 0, d.scalar(d.size(x, 0)), 1)
    lasts = d.add("Sub", d.add("Sub", total, [1]), d.add("Mod", samples, d.pick(1, 2)))
    inputs += past, past, *(d.add("Cast", each, to=INT32) for each in (lasts, d.scalar(total)))
    op = "com.microsoft.GroupQueryAttention"
    return d.add(op, *inputs, outputs=3, opset=1, num_heads=2, kv_num_heads=1)[d.pick(0, 0, 1)]


@layer
def broadcast(d, x):
    other = d.pick(d.total(x, d.axis()), d.total(d.pick(*d.visible)))
    return d.tamed(d.add("Sub", x, other))


@layer
def size_as_data(d, x):
    return d.tamed(d.add("Sub", x, d.add("Cast", d.number(), to=FLOAT)))


@layer
def transpose(d, x):
    return d.add("Transpose", x, perm=d.rng.permutation(3).tolist())


@layer
def reshape(d, x):
    a, b, c = (d.size(x, axis) for axis in range(3))
    dims = d.pick((c, a, b), (d.add("Mul", a, b), [1], c), (a, [-1], [1]), ([1], [-1], c))
    return d.add("Reshape", x, d.add("Concat", *dims, axis=0), allowzero=d.pick(0, 1, 1))


@layer
def slicing(d, x):
    first, last = d.number(), d.pick(d.add("Neg", d.number()), d.size(x), [2**63 - 1])
    ends = d.pick((first, last, [1]), (first, last, [2]), (last, first, [-1]))
    return d.add("Slice", x, *ends[:2], [d.axis()], ends[2])


@layer
def split(d, x):
    axis = d.axis()
    half = d.add("Div", d.size(x, axis), [2])
    lengths = d.add("Concat", half, d.add("Sub", d.size(x, axis), half), axis=0)
    return d.add("Concat", *d.add("Split", x, lengths, axis=axis, outputs=2)[::-1], axis=axis)


@layer
def gather_a_range(d, x):
    axis = d.axis()
    start, stop = d.scalar(d.number()), d.scalar(d.size(x, axis))
    return d.add("Gather", x, d.add("Range", start, stop, d.pick(1, 2)), axis=axis)


@layer
def expand(d, x):
    shape = d.add("Concat", [1], d.number(), [1], axis=0)
    column = d.tamed(d.total(x, 1))
    return d.pick(d.add("Expand", column, shape), d.capped(d.add("Tile", x, shape), 1))


@layer
def filled(d, x):
    ones = d.add("ConstantOfShape", d.add("Shape", x), value=np.float32([1]))
    return d.add("Mul", x, d.add("Trilu", ones, d.scalar(d.number())))


@layer
def pad(d, x):
    pads = d.add("Concat", d.number(), d.pick([1], [-1], d.number()), axis=0)
    mode = d.pick("constant", "constant", "edge", "reflect", "wrap")
    return d.add("Pad", x, pads, "_", [d.axis()], mode=mode)


@layer
def resize(d, x):
    if d.pick(True, False):
        return d.capped(d.add("Resize", x, "_", np.float32([1, 1, d.pick(2, 0.5, 1.5)])), 2)
    return d.add("Resize", x, "_", "_", d.add("Add", d.number(), [2]), axes=[d.axis()])


@layer
def concat(d, x):
    axis = d.axis()
    more = d.pick(x, d.tamed(d.total(x, axis)))
    return d.capped(d.add("Concat", x, more, axis=axis), axis)


@layer
def product(d, x):
    left = d.capped(x, 1)
    return d.tamed(d.add("MatMul", left, d.add("Transpose", left, perm=[0, 2, 1])))


@layer
def window(d, x):
    geometry = {"strides": [d.pick(1, 2)], "pads": [1, d.pick(0, 2)]}
    op = d.pick("Conv", "ConvTranspose", "MaxPool")
    if op == "MaxPool":
        return d.add(op, x, kernel_shape=[3], ceil_mode=d.pick(0, 1), **geometry)
    weights = d.whole(*((d.pick(1, 9), 1) if op == "Conv" else (1, d.pick(1, 9))), 3)
    return d.tamed(d.add(op, d.tamed(d.total(x, 1)), weights, **geometry))


@layer
def selection(d, x):
    """Its size depends on data."""
    axis = d.axis()
    sums = d.add("Reshape", d.total(x, *{0, 1, 2} - {axis}), [-1])
    is_kept = d.add("Greater", sums, np.float32(-1))
    if d.pick(True, False):
        return d.add("Compress", x, is_kept, axis=axis)
    return d.add("Gather", x, d.scalar(d.add("NonZero", is_kept)), axis=axis)


@layer
def masked_update(d, x):
    places = d.add("Transpose", d.add("NonZero", d.add("Greater", x, np.float32(d.pick(0, 4)))))
    return d.add("ScatterND", x, places, d.add("Neg", d.add("GatherND", x, places)))


@layer
def running_sums(d, x):
    return d.tamed(d.add("CumSum", x, d.axis(), reverse=d.pick(0, 1), exclusive=d.pick(0, 1)))


@layer
def extreme(d, x):
    axis = d.axis()
    places = d.add(d.pick("ArgMax", "ArgMin"), x, axis=axis, select_last_index=d.pick(0, 1))
    return d.tamed(d.add("Sub", x, d.add("GatherElements", x, places, axis=axis)))


@layer
def in_numpy(d, x):
    """Kernels have no float8. The sign survives it, so no rounding differs between the engines."""
    signs = d.add("Cast", d.add("Cast", d.add("Sign", x), to=FLOAT8), to=FLOAT)
    return d.add("Mul", x, signs)


@nesting_layer
def branch(d, x):
    def either(inner):
        return inner.layers(x, inner.pick(0, 1, 2)), inner.pick(*inner.visible)

    branches = {key: d.subgraph(0, either) for key in ("then_branch", "else_branch")}
    return d.pick(*d.add("If", d.condition(x), outputs=2, **branches))


@nesting_layer
def loop(d, x):
    """It carries two tensors, and stacks rows whose shape is that of some outer tensor."""
    other, outer = d.pick(*d.visible), d.pick(*d.visible)

    def one_pass(inner, number, going, a, b):
        inner.visible += a, b
        y = inner.layers(a, inner.pick(0, 1, 2))
        again = inner.pick(going, inner.condition(y), inner.add("Less", number, 2))
        row = inner.add("Sub", inner.total(outer, 0), inner.add("Cast", number, to=FLOAT))
        row = inner.tamed(inner.add("Sub", row, inner.total(y)))
        return again, *inner.pick((y, b), (b, y), (y, a), (y, y), (outer, y)), row

    trips = d.pick(d.scalar(d.number()), d.scalar(d.number()), 3, 18 if not d.depth else 2)
    first = d.pick("_", True, d.condition(x))
    *carried, rows = d.add("Loop", trips, first, x, other, body=d.subgraph(4, one_pass), outputs=3)
    return d.pick(*carried, d.tamed(d.add("Sub", carried[0], d.total(rows))))


@nesting_layer
def loop_with_a_sequence(d, x):
    def one_pass(inner, _, going, state, items):
        item = inner.tamed(inner.add("Sub", x, inner.total(state)))
        return going, inner.layers(state, 1), inner.add("SequenceInsert", items, item)

    items, body = d.add("SequenceConstruct", x), d.subgraph(4, one_pass)
    _, items = d.add("Loop", d.scalar(d.number()), "_", x, items, body=body, outputs=2)
    return d.pick(d.add("SequenceAt", items, -1), d.add("ConcatFromSequence", items, axis=0))


@nesting_layer
def scan(d, x):
    def one_pass(inner, state, row):
        changed = inner.layers(inner.add("Unsqueeze", row, [0]), inner.pick(0, 1))
        total = inner.tamed(inner.add("Sub", inner.total(changed), state))
        return total, inner.tamed(inner.add("Sub", row, state))

    layout = {f"scan_{side}_axes": [d.axis()] for side in ("input", "output")}
    layout |= {f"scan_{side}_directions": [d.pick(0, 1)] for side in ("input", "output")}
    body, short = d.subgraph(2, one_pass), d.capped(x, *layout["scan_input_axes"])
    return d.add("Scan", np.float32(1), short, body=body, num_scan_inputs=1, outputs=2, **layout)[1]
