"""The fused cells of `tf.contrib.rnn`. Keras's layers are plain loops."""

from graphrun.importers import slicing
from graphrun.importers.slicing import int64
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir import TensorType
from graphrun.ir.builder import Builder, Var


@tf_op("LSTMBlockCell")
def lstm_cell(
    b: Builder, x: Var, cell: Var, h: Var, w: Var, *rest: Var, node: SourceNode
) -> tuple[Var, ...]:
    *peepholes, bias = rest
    is_v2, settings = node.op == "BlockLSTMV2", node.attributes
    i, c, f, o = slicing.split(b, b.Concat(x, h, axis=1) @ w + bias, 1, 4)
    if is_v2:
        c, f = f, c
    else:
        f += settings.get("forget_bias", 1.0)
    if peeps := settings.get("use_peephole"):
        i, f = i + cell * peepholes[0], f + cell * peepholes[1]
    i, c, f = b.Sigmoid(i), b.Tanh(c), b.Sigmoid(f)
    cell = c * i + cell * f
    if (clip := settings.get("cell_clip", 0 if is_v2 else 3.0)) > 0:
        cell = b.Clip(cell, -clip, clip)
    o, squashed = b.Sigmoid(o + cell * peepholes[2] if peeps else o), b.Tanh(cell)
    return i, cell, f, o, c, squashed, squashed * o


@tf_op("BlockLSTM", "BlockLSTMV2")
def block_lstm(
    b: Builder, steps: Var, xs: Var, cell: Var, h: Var, *weights: Var, node: SourceNode
) -> tuple[Var, ...]:
    """Run the cell over the first axis of `xs`. Past `steps`, the results are 0."""

    def step(cell: Var, h: Var, x: Var) -> list[Var]:
        results = lstm_cell(b, x, cell, h, *weights, node=node)
        return [results[1], results[6], *results]

    body = b.subgraph(step, cell.type, h.type, TensorType(xs.dtype, xs.shape and xs.shape[1:]))
    results = b.Scan(cell, h, xs, body=body, num_scan_inputs=1, outputs=9)[2:]
    is_run = b.Unsqueeze(b.Range(0, b.Gather(b.Shape(xs), 0), 1) < int64(steps), [1, 2])
    return tuple(b.Where(is_run, result, 0) for result in results)


@tf_op("GRUBlockCell")
def gru_cell(
    b: Builder, x: Var, h: Var, w_gates: Var, w: Var, bias_gates: Var, bias: Var
) -> tuple[Var, ...]:
    r, u = slicing.split(b, b.Sigmoid(b.Concat(x, h, axis=1) @ w_gates + bias_gates), 1, 2)
    c = b.Tanh(b.Concat(x, h * r, axis=1) @ w + bias)
    return r, u, c, u * (h - c) + c
