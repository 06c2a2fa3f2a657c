"""Which of the drawn cases must run as machine code, and not in NumPy."""

import numpy as np

from graphrun.compiler import kernel_ops, strings
from graphrun.compiler.lowering.launches import NATIVE

# The ops whose kernels take only some nodes, and what they leave to NumPy.
PARTLY_COVERED = {
    "Attention": "the scores as an output",
    "GRU": "directions with different activations",
    "LSTM": "directions with different activations",
    "MatMulInteger": "a vector as B, and zero points for each row",
    "QuantizeLinear": "a stated precision for its division",
    "RNN": "directions with different activations",
    "com.microsoft.GatherBlockQuantized": "weights that are not constant",
    "com.microsoft.GroupQueryAttention": "a softmax with a sink",
    "com.microsoft.MatMulNBits": "weights that are not constant",
}
# Versions whose meaning no later version can express.
OLD_VERSIONS = {("Scan", 8), ("Tile", 1)}


def has_kernel(op, version):
    """A lone op's sequence is the model's own, so `compiler/test_sequences.py` covers those."""
    if op.startswith("Sequence") or op in ("ConcatFromSequence", "SplitToSequence"):
        return False
    return op in kernel_ops() and (op, version) not in OLD_VERSIONS


def needs_kernel(case, outputs):
    """Whether it has only integers, bools, float32 and float64, and no input that is empty."""
    inputs = [x for x in case.inputs if x is not None]
    if not all(isinstance(x, np.ndarray) and x.dtype in NATIVE for x in (*inputs, *outputs)):
        return False
    # Later opsets of BatchNormalization cannot express these.
    is_old = case.op == "BatchNormalization" and (
        case.outputs > 3 or case.attributes.get("spatial") == 0
    )
    return all(x.size for x in inputs) and not is_old and case.op not in PARTLY_COVERED


def is_numpy_step(timing):
    """Strings are turned into integers, and back, outside the program."""
    return timing.runner == "numpy" and timing.reason != strings.REASON
