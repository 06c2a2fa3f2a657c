"""A float32 workload, after each of the tools that onnxruntime offers for deployment."""

import tempfile
from dataclasses import replace
from pathlib import Path

import onnx
from sources import Feeds, Workload


def in_float16(source: Workload) -> Workload:
    """The inputs and outputs stay in float32."""
    from onnxruntime.transformers import float16

    proto = float16.convert_float_to_float16(
        onnx.load_from_string(source.model), keep_io_types=True
    )
    return replace(source, model=proto.SerializeToString())


def in_int4(source: Workload) -> Workload:
    """MatMulNBits in blocks of 32, which may round its activations to int8."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    proto = onnx.load_from_string(source.model)
    tool = MatMulNBitsQuantizer(proto, block_size=32, is_symmetric=True, accuracy_level=4)
    tool.process()
    return replace(source, model=tool.model.model.SerializeToString())


def in_int8(source: Workload) -> Workload:
    """QuantizeLinear and DequantizeLinear around each op, calibrated on the workload's input."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.left = [None, source.feeds]

        def get_next(self) -> Feeds | None:
            return self.left.pop()

    with tempfile.TemporaryDirectory() as folder:
        source.save(Path(folder))
        before, after = Path(folder, "model.onnx"), Path(folder, "int8.onnx")
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            before, after, Samples(), per_channel=True, activation_type=unsigned
        )
        return replace(source, model=after.read_bytes())


def fused(source: Workload) -> Workload:
    """A BERT model, with its attention and normalizations as com.microsoft ops."""
    from onnxruntime.transformers import optimizer

    tool = optimizer.optimize_by_fusion(onnx.load_from_string(source.model), "bert")
    tool.topological_sort()
    return replace(source, model=tool.model.SerializeToString())
