"""A float32 workload, after each of the tools that onnxruntime offers for deployment."""

import tempfile
from collections.abc import Callable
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


def quantized(source: Workload, quantize: Callable[..., None], **options: object) -> Workload:
    proto = onnx.load_from_string(source.model)
    proto.graph.ClearField("value_info")  # It would be stale for the weights that get transposed.
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "model.onnx"), Path(folder, "int8.onnx")
        onnx.save(proto, before)
        quantize(before, after, **options)
        return replace(source, model=after.read_bytes())


def in_int8(source: Workload, op_types: list[str] | None = None) -> Workload:
    """QuantizeLinear and DequantizeLinear around each op, calibrated on the workload's input."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.left = [None, source.feeds]

        def get_next(self) -> Feeds | None:
            return self.left.pop()

    return quantized(
        source,
        quantization.quantize_static,
        calibration_data_reader=Samples(),
        op_types_to_quantize=op_types,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def in_dynamic_int8(source: Workload) -> Workload:
    """Weights in int8, and activations scaled to uint8 in each run."""
    from onnxruntime import quantization

    return quantized(source, quantization.quantize_dynamic)


def fused(source: Workload) -> Workload:
    """A BERT model, with its attention and normalizations as com.microsoft ops."""
    from onnxruntime.transformers import optimizer

    tool = optimizer.optimize_by_fusion(onnx.load_from_string(source.model), "bert")
    tool.topological_sort()
    return replace(source, model=tool.model.SerializeToString())
