"""Has MediaPipe itself run a small model for each of its custom ops, and stores the results.

pip install mediapipe==0.10.14 ai-edge-litert onnx "numpy<2"
python -m tests.importers.tflite.save_mediapipe_cases
"""

import struct
import tempfile
from array import array
from pathlib import Path

import mediapipe
import numpy as np
from flatbuffers import flexbuffers

from tests.importers.stored import Case, write_cases
from tests.importers.tflite.files import Tensor, fed, model_of, written
from tests.importers.tflite.support import RELU_N1_TO_1, RNG, numbers, op

SAME, VALID = 1, 2
GRAPH = """
input_stream: "matrix" output_stream: "floats"
node { calculator: "TfLiteCustomOpResolverCalculator" output_side_packet: "OP_RESOLVER:ops" }
node { calculator: "TensorConverterCalculator"
       input_stream: "MATRIX:matrix" output_stream: "TENSORS:x" }
node { calculator: "InferenceCalculator" input_side_packet: "OP_RESOLVER:ops"
       input_stream: "TENSORS:x" output_stream: "TENSORS:y"
       options { [mediapipe.InferenceCalculatorOptions.ext] {
           model_path: "PATH" delegate { tflite {} } } } }
node { calculator: "TensorsToFloatsCalculator"
       input_stream: "TENSORS:y" output_stream: "FLOATS:floats" }
"""


def run_in_mediapipe(data, values):
    results = []
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tflite")).write_bytes(data)
        graph = mediapipe.CalculatorGraph(graph_config=GRAPH.replace("PATH", str(path)))
        graph.observe_output_stream(
            "floats", lambda _, y: results.extend(mediapipe.packet_getter.get_float_list(y))
        )
        graph.start_run()
        matrix = mediapipe.packet_creator.create_matrix(values.reshape(-1, 1))
        graph.add_packet_to_input_stream("matrix", matrix.at(0))
        graph.close()
    return np.float32(results)


def case(name, value, *constants, shape, options=b"", outputs=1):
    """MediaPipe feeds one column and gives one tensor, so the op lies between ops that adapt it."""
    column = fed(value.reshape(1, -1, 1, 1))
    first = op("RESHAPE", column, value.shape, to=Tensor(shape=value.shape))
    results = [Tensor(shape=shape) for _ in range(outputs)]
    custom = op(name, *first.outputs, *constants, to=results, custom_options=options)
    stacked = Tensor(shape=(outputs, *shape))
    last = op("PACK", *results, to=stacked, kind="Pack", values_count=outputs)
    data = written(model_of(first, custom, last))
    expected = run_in_mediapipe(data, column.value).reshape(stacked.shape)
    return Case(f"{name}-{shape}", data, [({"x0": column.value}, {"y0": expected})])


def window(padding, strides, kernel=(0, 0), activation=0):
    return struct.pack("<10i", padding, *strides[::-1], *kernel[::-1], activation, *[0] * 4)


def cases():
    image = np.round(numbers(2, 5, 7, 2) * 2) - 1  # With ties, and mostly below a padding of 0.
    for shape, options in (
        ((2, 3, 3, 2), window(SAME, (2, 3), (3, 4), RELU_N1_TO_1)),
        ((2, 5, 4, 2), window(SAME, (1, 2), (4, 2))),
        ((2, 2, 5, 2), window(VALID, (2, 1), (2, 3))),
    ):
        yield case("MaxPoolingWithArgmax2D", image, shape=shape, options=options, outputs=2)
    indices = RNG.integers(6, size=(2, 2, 3, 2)) + 0.1
    options = window(SAME, (2, 3), (2, 3))
    yield case("MaxUnpooling2D", numbers(2, 2, 3, 2), indices, shape=(2, 4, 9, 2), options=options)
    operands = numbers(1, 3, 4, 2), numbers(3, 2, 3, 2), numbers(3)
    options = window(VALID, (2, 1))
    yield case("Convolution2DTransposeBias", *operands, shape=(1, 6, 6, 3), options=options)

    places = RNG.uniform(-1.5, 5.5, (2, 4, 5, 2))
    yield case("Resampler", numbers(2, 4, 5, 3), places, shape=(2, 4, 5, 3))
    settings = {"left_rotation_idx": 4, "right_rotation_idx": 1, "target_rotation_radians": 0.3}
    settings |= {"output_height": 5, "output_width": 6, "scale_x": 1.5, "scale_y": 1.25}
    options = bytes(flexbuffers.Dumps(settings | {"subset_idxs": array("i", [0, 2, 3, 5])}))
    yield case("Landmarks2TransformMatrix", numbers(1, 7, 3), shape=(1, 4, 4), options=options)
    matrix = np.float32([[[0.9, -0.4, 7, 0.6], [0.5, 1.1, 8, -1.3], [1, 2, 3, 4], [5, 6, 7, 8]]])
    for width in (2, 3):
        yield case("TransformLandmarks", numbers(1, 5, width), matrix, shape=(1, 5, width))
    options, shape = bytes(flexbuffers.Dumps({"output_height": 5, "output_width": 6})), (1, 5, 6, 2)
    yield case("TransformTensorBilinear", numbers(1, 4, 5, 2), matrix, shape=shape, options=options)


if __name__ == "__main__":
    write_cases(Path(__file__).with_name("mediapipe.tar.xz"), cases())
