"""Which of the drawn cases must run as machine code, and not in NumPy."""

import numpy as np

from graphrun.compiler import kernel_ops, strings

# The ops whose kernels take only some float32 nodes, and what they leave to NumPy.
PARTLY_COVERED = {
    "Attention": "the scores as an output",
    "Cast": "targets that kernels cannot hold, such as float8 and strings",
    "GRU": "directions with different activations",
    "GroupNormalization": "a scale for each group",
    "LSTM": "directions with different activations",
    "QuantizeLinear": "blocks, and targets of fewer than 8 bits",
    "RNN": "directions with different activations",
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


def needs_kernel(case):
    """Whether its data is float32, with no input that is empty or of another kind of float."""
    inputs = [x for x in case.inputs if x is not None]
    is_plain = all(
        isinstance(x, np.ndarray) and x.size and (x.dtype == np.float32 or x.dtype.kind in "biu")
        for x in inputs
    )
    has_floats = is_plain and any(x.dtype == np.float32 for x in inputs[:1])
    return has_floats and case.op not in PARTLY_COVERED


def is_numpy_step(timing):
    """Strings are turned into integers, and back, outside the program."""
    return timing.runner == "numpy" and timing.reason != strings.REASON
