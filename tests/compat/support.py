import numpy as np
import onnx


def model_bytes(text):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> {text}'
    ).SerializeToString()


MODEL = model_bytes("""
g (float[N, 2] x, int64[1] row) => (float[N, 2] sum, float[1, 2] picked) <float[2] w = {1, 2}> {
    sum = Add(x, w)
    picked = Gather(x, row)
}""")


def feeds(rows=3, row=0):
    return {"x": np.arange(2 * rows, dtype=np.float32).reshape(rows, 2), "row": np.array([row])}
