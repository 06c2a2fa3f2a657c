"""Time the compiled engine on odd but real shapes, and print a Markdown table.

    python benchmarks/odd_shapes.py [WORD]

With WORD, only the rows whose op or use holds it. All run on one thread, by CPU time. The script
fails if the compiled engine is over 3 times slower than onnxruntime or the numpy engine.
"""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx
import onnxruntime
from op_workloads import Workload, below, node, real
from ops import best_time, model_of
from threadpoolctl import threadpool_limits

import graphrun

MOST_RATIO = 3
# What a call costs, whatever it computes.
OVERHEAD_SECONDS = 30e-6

Cases = Iterator[tuple[str, Workload]]


def convolutions() -> Cases:
    def conv(x: tuple[int, ...], w: tuple[int, ...], **attributes: object) -> Workload:
        attributes.setdefault("pads", [size // 2 for size in w[2:]] * 2)
        return node("Conv", real(*x), real(*w), **attributes)

    yield "blur", conv((1, 1, 480, 640), (1, 1, 5, 5))
    yield "wide blur", conv((1, 1, 256, 256), (1, 1, 31, 31))
    yield "colour blur", conv((1, 3, 256, 256), (3, 1, 11, 11), group=3)
    yield "mask head", conv((1, 32, 128, 128), (1, 32, 3, 3))
    yield "colour head", conv((1, 64, 128, 128), (3, 64, 3, 3))
    yield "pointwise head", conv((1, 16, 256, 256), (1, 16, 1, 1))
    yield "pitch contours", conv((1, 8, 172, 264), (8, 8, 3, 39))
    yield "pitch head", conv((1, 8, 172, 264), (1, 8, 5, 5))
    yield "grey stem", conv((1, 1, 172, 264), (32, 1, 7, 7), strides=[1, 3])
    yield "low-pass filter", conv((1, 1, 44000), (1, 1, 256), strides=[2])
    yield "resampler", conv((1, 1, 48000), (1, 1, 41), strides=[3])
    yield "vocoder head", conv((1, 32, 30000), (1, 32, 7))
    yield "STFT", conv((1, 1, 48000), (514, 1, 512), strides=[160])
    yield "patches", conv((1, 3, 224, 224), (96, 3, 32, 32), strides=[32, 32], pads=[0] * 4)
    yield "long depthwise", conv((1, 256, 500), (256, 1, 127), group=256)
    yield "large depthwise", conv((1, 64, 28, 28), (64, 1, 31, 31), group=64)
    yield "multiplier", conv((1, 32, 64, 64), (64, 1, 3, 3), group=32)
    yield "thin groups", conv((1, 128, 56, 56), (128, 4, 3, 3), group=32)
    yield "atrous", conv((1, 64, 16, 16), (64, 64, 3, 3), dilations=[24, 24], pads=[24] * 4)
    yield "one pixel", conv((1, 960, 1, 1), (240, 960, 1, 1))
    yield "one column", conv((1, 1, 20000, 1), (1, 1, 9, 1))
    yield "volume", conv((1, 1, 48, 48, 48), (1, 1, 3, 3, 3))


def transposed_convolutions() -> Cases:
    def up(x: tuple[int, ...], w: tuple[int, ...], stride: int, group: int = 1) -> Workload:
        strides = [stride] * (len(x) - 2)
        return node("ConvTranspose", real(*x), real(*w), strides=strides, group=group)

    yield "inverse STFT", up((1, 1026, 200), (1026, 1, 1024), 256)
    yield "short inverse STFT", up((1, 22, 8000), (22, 1, 20), 5)
    yield "overlap and add", up((1, 512, 2000), (512, 1, 16), 8)
    yield "mask head", up((1, 32, 128, 128), (32, 1, 4, 4), 2)
    yield "colour head", up((1, 56, 64, 64), (56, 3, 9, 9), 4)
    yield "bilinear", up((1, 21, 16, 16), (21, 1, 64, 64), 32, 21)
    yield "segmentation", up((1, 21, 16, 16), (21, 21, 16, 16), 8)
    yield "anti-aliasing", up((1, 48, 4000), (48, 1, 12), 2, 48)
    yield "from one pixel", up((1, 100, 1, 1), (100, 256, 4, 4), 1)


def pools() -> Cases:
    def pool(op: str, x: tuple[int, ...], *kernel: int, stride: int = 1) -> Workload:
        pads = [size // 2 * (stride == 1) for size in kernel] * 2
        return node(op, real(*x), kernel_shape=kernel, pads=pads, strides=[stride] * len(kernel))

    yield "keypoints", pool("MaxPool", (1, 1, 480, 640), 9, 9)
    yield "heat maps", pool("MaxPool", (1, 3, 256, 256), 3, 3)
    yield "pyramid", pool("MaxPool", (1, 256, 20, 20), 13, 13)
    yield "halving", pool("MaxPool", (1, 1, 512, 512), 2, 2, stride=2)
    yield "envelope", pool("MaxPool", (1, 1, 160000), 400, stride=160)
    yield "over time", pool("MaxPool", (8, 128, 500), 500, stride=500)
    yield "box filter", pool("AveragePool", (1, 1, 352, 352), 31, 31)
    yield "trend", pool("AveragePool", (32, 7, 336), 25)
    yield "halving", pool("AveragePool", (1, 3, 512, 512), 2, 2, stride=2)
    yield "thumbnail", pool("AveragePool", (1, 1, 512, 512), 32, 32, stride=32)
    yield "whole image", pool("AveragePool", (1, 512, 64, 64), 64, 64, stride=64)
    yield "one channel", node("GlobalAveragePool", real(1, 1, 1024, 1024))
    yield "tiny images", node("GlobalMaxPool", real(64, 2048, 2, 2))


def rows() -> Cases:
    for op in ("ReduceSum", "ReduceMax", "ReduceProd"):
        yield "short rows", node(op, real(200000, 3), [1])
        yield "few columns", node(op, real(200000, 3), [0])
    yield "two rows", node("ReduceMean", real(2, 300000), [0])
    for op in ("ArgMax", "Softmax"):
        yield "two classes", node(op, real(200000, 2), axis=1)
        yield "one row", node(op, real(1, 250000), axis=1)
        yield "over channels", node(op, real(1, 21, 128, 128), axis=1)
    yield "short rows", node("LayerNormalization", real(100000, 4), real(4), real(4))
    yield "one channel", node("InstanceNormalization", real(1, 1, 500000), real(1), real(1))
    yield "tiny images", node("InstanceNormalization", real(64, 512, 2, 2), real(512), real(512))
    yield "down columns", node("CumSum", real(1000, 512), 0)
    yield "one unit", node("LSTM", real(5000, 1, 1), real(1, 4, 1), real(1, 4, 1), hidden_size=1)
    yield "one step", node("GRU", real(1, 500, 8), real(1, 24, 8), real(1, 24, 8), hidden_size=8)


def moves() -> Cases:
    pixels, twice = real(1, 512, 512, 3), np.float32([1, 2, 2, 1])
    yield "to planes", node("Transpose", pixels, perm=[0, 3, 1, 2])
    yield "to pixels", node("Transpose", real(1, 3, 512, 512), perm=[0, 2, 3, 1])
    yield "colour mean", node("Sub", pixels, real(3))
    yield "alpha", node("Concat", pixels, real(1, 512, 512, 1), axis=3)
    yield "alpha", node("Pad", pixels, [0] * 7 + [1])
    yield "colour swap", node("Gather", pixels, [2, 1, 0], axis=3)
    yield "palette", node("Gather", real(256, 3), below(256, 200000))
    yield "one column", node("GatherElements", real(100000, 4), below(4, 100000, 1), axis=1)
    yield "points", node("GatherND", real(512, 512), below(512, 100000, 2))
    yield "rows", node("ScatterND", real(5000, 64), np.arange(0, 5000, 2)[:, None], real(2500, 64))
    yield "pairs", node("Tile", real(200000, 1), [1, 2])
    yield "one channel", node("DepthToSpace", real(1, 9, 224, 224), blocksize=3)
    for mode in ("nearest", "linear"):
        yield (
            f"{mode}, pixels",
            node("Resize", pixels[:, :256, :256].copy(), None, twice, mode=mode),
        )
        yield f"{mode}, thumbnail", node("Resize", pixels, None, None, [1, 32, 32, 3], mode=mode)
        signal, longer = real(1, 1, 500), np.float32([1, 1, 300])
        yield f"{mode}, signal", node("Resize", signal, None, longer, mode=mode)


def products() -> Cases:
    yield "one column", node("MatMul", real(20000, 64), real(64, 1))
    yield "points", node("MatMul", real(200000, 3), real(3, 3))
    yield "outer", node("MatMul", real(1000, 1), real(1, 1000))
    yield "dot", node("MatMul", real(1, 500000), real(500000, 1))
    yield "tiny stacks", node("MatMul", real(20000, 4, 4), real(20000, 4, 4))


def declared(content: bytes, shape: list[int | str]) -> bytes:
    model = onnx.load_from_string(content)
    kind = model.graph.input[0].type
    kind.CopyFrom(onnx.helper.make_tensor_type_proto(kind.tensor_type.elem_type, shape))
    return model.SerializeToString()


def race(work: Workload) -> list[float]:
    """The seconds with fixed sizes, with the long axes free, in NumPy and in onnxruntime."""
    content, feeds, shape = model_of(work), {"x0": work.inputs[0]}, work.inputs[0].shape
    fixed = declared(content, list(shape))
    free = declared(content, [f"d{at}" if size > 8 else size for at, size in enumerate(shape)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    runs = [
        partial(graphrun.load(each, engine=engine, threads=1).run, feeds)
        for each, engine in ((fixed, "compiled"), (free, "compiled"), (fixed, "numpy"))
    ]
    session = onnxruntime.InferenceSession(fixed, options)
    return list(map(best_time, [*runs, partial(session.run, None, feeds)]))


def main(word: str = "") -> bool:
    print("| Op | Use | Fixed (ms) | Free (ms) | numpy engine (ms) | onnxruntime (ms) | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|")
    worst = 0.0
    for cases in (convolutions, transposed_convolutions, pools, rows, moves, products):
        for use, work in cases():
            if word.lower() in f"{cases.__name__} {work.op} {use}".lower():
                times = race(work)
                ratio = max(times[:2]) / (min(times[2:]) + OVERHEAD_SECONDS)
                columns = " | ".join(f"{seconds * 1e3:.2f}" for seconds in times)
                print(f"| {work.op} | {use} | {columns} | {ratio:.1f} |", flush=True)
                worst = max(worst, ratio)
    return worst > MOST_RATIO


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main(*sys.argv[1:2]))
