"""Small models with seeded weights, in ONNX's text format."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import graphrun
from graphrun.validation.compare.metrics import output_error, relative_error


def model_of(text, opset=17, **weights):
    """A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    random = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = random.standard_normal(value, np.float32) / np.float32(np.sqrt(max(value)))
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def in_onnxruntime(model, feeds):
    return session(model).run(None, feeds)


def error_in_onnxruntime(source, changed, feeds):
    return output_error(in_onnxruntime(source, feeds), in_onnxruntime(changed, feeds))


def language():
    """A table of embeddings that the last product shares, and a mask."""
    text = """g (int64[n] ids, bool[n] seen) => (float[n, 96] y) {
        e = Gather(table, ids)
        q = Gemm<transB=1>(e, wq, bq)
        t = Transpose(e)
        scores = MatMul(q, t)
        mask = Where(seen, zero, lowest)
        masked = Add(scores, mask)
        p = Softmax(masked)
        mixed = MatMul(p, e)
        up = MatMul(mixed, w_up)
        hidden = Relu(up)
        down = MatMul(hidden, w_down)
        sum = Add(down, e)
        head = Transpose(table)
        y = MatMul(sum, head)
    }"""
    weights = {"table": (96, 64), "wq": (64, 64), "bq": (64,), "w_up": (64, 80), "w_down": (80, 64)}
    scalars = {"zero": np.float32(0), "lowest": np.finfo(np.float32).min}
    return model_of(text, **weights, **scalars), {
        "ids": np.arange(0, 96, 4),
        "seen": np.ones(24, bool),
    }


def residual():
    text = """g (float[1, 4, 12, 12] x) => (float[1, 16] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)
        r = Relu(a)
        p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
        b = Conv<pads=[1, 1, 1, 1], group=16>(p, w2)
        c = Conv(b, w3, b3)
        s = Add(c, p)
        t = Relu(s)
        d = Conv(t, w4)
        m = GlobalAveragePool(d)
        f = Flatten(m)
        y = Gemm(f, w5)
    }"""
    kernels = {"w1": (16, 4, 3, 3), "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1), "w4": (16, 16, 1, 1)}
    return model_of(text, **kernels, b1=(16,), b3=(16,), w5=(16, 16)), {"x": noise(1, 4, 12, 12)}


def branching():
    """Both branches read a weight from outside, and one has a weight of its own."""
    text = """g (float[20, 32] x, bool flag) => (float[20, 32] y) {
        y = If(flag) <
            then_branch = t () => (float[20, 32] r) { a = MatMul(x, w) r = Tanh(a) },
            else_branch = e () => (float[20, 32] r) { a = MatMul(x, w) r = MatMul(a, own) }>
    }"""
    model = model_of(text, w=(32, 32), own=(32, 32))
    (body,) = (x.g for x in model.graph.node[0].attribute if x.name == "else_branch")
    body.initializer.append(model.graph.initializer.pop())
    return model, {"x": noise(20, 32), "flag": np.array(False)}


def wide():
    """Rows that are long enough for blocks of int8, in a convolution and in a product."""
    text = """g (float[1, 32, 5, 5] x) => (float[1, 8] y) {
        a = Conv(x, kernel) f = Flatten(a) y = MatMul(f, w) }"""
    return model_of(text, kernel=(8, 32, 2, 2), w=(128, 8)), {"x": noise(1, 32, 5, 5)}


def stored_dtypes(model):
    """The dtype in which each large weight is stored."""
    large = (x for x in model.to_onnx().graph.initializer if np.prod(x.dims) > 1000)
    return {
        x.name.split("/")[0]: onnx.helper.tensor_dtype_to_np_dtype(x.data_type).name for x in large
    }


def error(source, changed, feeds):
    return relative_error(graphrun.load(source).run(feeds)["y"], changed.run(feeds)["y"])


def touchy():
    """The second weight has an outlier in each column, which no activation ever meets."""
    first, second = noise(64, 64) / 8, noise(64, 64, seed=2) / 8
    first[:, 0], second[0] = 0, 20
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, first) [touchy] b = MatMul(a, second) y = MatMul(b, third) }"""
    return model_of(text, first=first, second=second, third=(64, 64))


def ops(model):
    return {node.op_type for node in model.to_onnx().graph.node}
