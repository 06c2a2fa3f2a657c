"""Small models for the tests, written in ONNX's text format."""

import numpy as np
from onnx import numpy_helper, parser


def model(text, opset=19, domains="", **constants):
    """Each node is named after its first output."""
    proto = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {text}')
    for name, value in constants.items():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return proto


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def deep_network():
    """The same ops recur, so a test must tell the faulty node from its twins by its channels."""
    widths = [3, 8, 12, 16, 20, 8]
    lines, constants = [], {}
    for at, width in enumerate(widths[1:]):
        constants[f"w{at}"] = normal(width, widths[at], 3, 3, seed=at, scale=0.2)
        lines.append(f"""
            pad{at} = Pad(x{at}, pads)
            conv{at} = Conv(pad{at}, w{at})
            tanh{at} = Tanh(conv{at})
            x{at + 1} = Add(tanh{at}, conv{at})
        """)
    text = f"""g (float[1, 3, 10, 10] x0) => (float[1, 10] y) {{ {"".join(lines)}
        mean = GlobalAveragePool(x5)
        flat = Flatten(mean)
        logits = MatMul(flat, head)
        y = Softmax(logits)
    }}"""
    return model(text, pads=[0, 0, 1, 1, 0, 0, 1, 1], head=normal(8, 10), **constants)


def double_quantization(fine=0.03):
    """onnxruntime merges the two pairs, and so drops the coarse rounding."""
    return model(
        """g (float[n, 16] x) => (float[n, 16] y) {
            a = MatMul(x, w)
            b = Tanh(a)
            q1 = QuantizeLinear(b, coarse, zero)
            d1 = DequantizeLinear(q1, coarse, zero)
            q2 = QuantizeLinear(d1, fine, zero)
            d2 = DequantizeLinear(q2, fine, zero)
            c = Sin(d2)
            d = MatMul(c, w)
            e = Softplus(d)
            y = Sigmoid(e)
        }""",
        w=normal(16, 16, scale=0.3),
        coarse=np.float32(0.25),
        fine=np.float32(fine),
        zero=np.int8(0),
    )


def chaotic(bias=0.0, rounded=False, stem=""):
    """Smooth, but each implementation's rounding grows to a result of its own.

    `rounded` changes last bits at the start. `bias` counts only where the input is 0.
    """
    start = (
        f"t = Mul(x0, three) {stem}h0 = Div(t, three)" if rounded else f"{stem}h0 = Identity(x0)"
    )
    layers = " ".join(
        f"{stem}a{at} = MatMul({stem}h{at}, w) {stem}h{at + 1} = Sin({stem}a{at})"
        for at in range(8)
    )
    end = f"zeros = Equal(x0, zero) b = Where(zeros, bias, zero) y = Add({stem}h8, b)"
    numbers = {"bias": np.float32(bias), "zero": np.float32(0), "three": np.float32(3)}
    text = f"g (float[64, 64] x0) => (float[64, 64] y) {{ {start} {layers} {end} }}"
    return model(text, w=normal(64, 64, seed=1, scale=0.7), **numbers)


def backward_slice():
    """onnxruntime runs to the front, where the standard clamps the end and selects nothing."""
    return model(
        """g (float[6] x) => (float[n] y) {
            a = Exp(x)
            cut = Slice(a, start, end, axis, step)
            y = Neg(cut)
        }""",
        start=[4],
        end=[np.iinfo(np.int64).max],
        axis=[0],
        step=[-1],
    )


def counting_loop(trips):
    """`wave` sees the number of the iteration."""
    return model(
        """g (float[4] x) => (float[4] y) {
            y = Loop(trips, always, x) <body =
            b (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
                d = Identity(c)
                number = Cast<to = 1>(i)
                wave = Sin(number)
                t = Add(s, wave)
            }>
        }""",
        trips=np.int64(trips),
        always=True,
    )


def named(report):
    return [finding.nodes for finding in report.findings]


def notes(report):
    return {note.kind: note for note in report.notes}
