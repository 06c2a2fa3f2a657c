"""Fused recurrent layers. Each gives its new state after its output."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from graphrun.errors import require
from graphrun.importers.converter import sizes
from graphrun.importers.source import SourceNode
from graphrun.importers.tflite.ops.table import activated, tflite_op
from graphrun.ir import TensorType
from graphrun.ir.builder import Builder, Var

_NORM_EPSILON = 1e-8


@tflite_op("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(
    b: Builder,
    x: Var,
    *operands: Any,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    diagonal_recurrent_tensors: bool = False,
) -> tuple[Var, ...]:
    """Build an LSTM as a Scan, since ONNX's LSTM cannot clip the cell as the converter asks.

    The gates are input, forget, cell and output. With no input gate, it is 1 - the forget gate.
    """
    require(not diagonal_recurrent_tensors, "its recurrent weights are diagonal.")
    given: list[Any] = [*operands, *[None] * (23 - len(operands))]
    from_input, from_state, biases, norms = given[:4], given[4:8], given[11:15], given[19:]
    peepholes = [given[8], given[9], None, given[10]]
    projection, projection_bias, *state = given[15:19]
    gates = [gate for gate in range(4) if from_input[gate] is not None]
    w, r = (b.Concat(*(part[g] for g in gates), axis=0) for part in (from_input, from_state))
    sums = x @ b.Transpose(w)
    if norms[1] is None:
        sums += b.Concat(*(biases[gate] for gate in gates), axis=0)

    def step(hidden: Var, cell: Var, row: Var) -> list[Var]:
        total = b.Gemm(hidden, r, row, transB=1)
        split = b.Split(total, axis=1, num_outputs=len(gates), outputs=len(gates))
        parts = dict(zip(gates, split, strict=True))

        def gate(at: int, cell: Var) -> Var:
            y = parts[at] if peepholes[at] is None else parts[at] + peepholes[at] * cell
            if norms[at] is not None:
                y = b.LayerNormalization(y, norms[at], biases[at], epsilon=_NORM_EPSILON)
            return activated(b, y, fused_activation_function) if at == 2 else b.Sigmoid(y)

        forget = gate(1, cell)
        admit = gate(0, cell) if 0 in parts else 1 - forget
        cell = _clipped(b, forget * cell + admit * gate(2, cell), cell_clip)
        hidden = gate(3, cell) * activated(b, cell, fused_activation_function)
        if projection is not None:
            hidden = _clipped(b, b.Gemm(hidden, projection, projection_bias, transB=1), proj_clip)
        return [hidden, cell, hidden]

    return _scanned(b, step, state, sums, time_major)


@tflite_op("UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    b: Builder,
    x: Var,
    w: Var,
    r: Var,
    bias: Var,
    state: Var,
    *,
    fused_activation_function: int,
    time_major: bool,
) -> tuple[Var, ...]:
    def step(hidden: Var, row: Var) -> list[Var]:
        return [activated(b, b.Gemm(hidden, r, row, transB=1), fused_activation_function)] * 2

    return _scanned(b, step, [state], x @ b.Transpose(w) + bias, time_major)


@tflite_op("LSTM", "RNN")
def one_step(b: Builder, x: Var, *operands: Any, node: SourceNode) -> tuple[Var, ...]:
    require(not node.attributes.get("kernel_type"), "it is of the basic kind, with merged weights.")
    options = {**node.attributes, "time_major": True}
    sequence = replace(node, op=f"UNIDIRECTIONAL_SEQUENCE_{node.op}", attributes=options)
    y, *state = tflite_op.call(b, sequence, [b.Unsqueeze(x, [0]), *operands])
    return b.Squeeze(y, [0]), *state


@tflite_op("SVDF")
def svdf(
    b: Builder,
    x: Var,
    by_feature: Var,
    by_time: Var,
    bias: Var | None,
    state: Var,
    *,
    rank: int,
    fused_activation_function: int,
) -> tuple[Var, Var]:
    """Run one step of an SVDF layer.

    Each filter weighs its last results, which are the state. A unit sums `rank` filters.
    """
    filters, memory = sizes(b, by_time)
    older = b.Slice(b.Reshape(state, [-1, filters, memory]), [1], [memory], [2])
    recent = b.Concat(older, b.Unsqueeze(b.Gemm(x, by_feature, transB=1), [2]), axis=2)
    y = b.ReduceSum(b.Reshape(recent * by_time, [0, -1, rank * memory]), [2], keepdims=0)
    y = activated(b, y if bias is None else y + bias, fused_activation_function)
    return y, b.Flatten(recent)


def _clipped(b: Builder, x: Var, bound: float) -> Var:
    return b.Clip(x, -bound, bound) if bound > 0 else x


def _scanned(
    b: Builder, step: Callable[..., list[Var]], state: Sequence[Var], rows: Var, time_major: bool
) -> tuple[Var, ...]:
    """Run `step` over time. A state that is stored for a batch of 1 serves any batch."""
    time, batch = (0, 1) if time_major else (1, 0)
    require(rows.rank == 3, "its input must have rank 3.")
    state = [b.Expand(x, [*sizes(b, rows, [batch]), 1]) for x in state]
    dims = rows.shape or ()
    types = [
        TensorType(rows.dtype, (dims[batch], (x.shape or (None,))[-1])) for x in (*state, rows)
    ]
    *last, outputs = b.Scan(
        *state,
        rows,
        body=b.subgraph(step, *types),
        num_scan_inputs=1,
        scan_input_axes=[time],
        scan_output_axes=[time],
        outputs=len(state) + 1,
    )
    return outputs, *last
