"""Recurrent layers: ONNX's RNN, GRU or LSTM where one can express the cell, and else a Scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays, windows
from graphrun.importers.converter import Converter, rank_of, sizes
from graphrun.importers.keras.config import CELLS, Release
from graphrun.importers.keras.layers.activations import activate
from graphrun.importers.keras.layers.convolutions import (
    Layout,
    Sizes,
    onnx_filter,
    to_keras_layout,
    to_onnx_layout,
    window_of,
)
from graphrun.importers.keras.layers.masks import across_steps, mask_of, spread, with_mask
from graphrun.importers.keras.layers.table import Floats, Size, Weights, cast_like, layer, shape_of
from graphrun.importers.slicing import reverse
from graphrun.importers.source import SourceNode
from graphrun.ir import TensorType
from graphrun.ir.builder import Builder, Var

# For each of ONNX's gates, its place among Keras's.
_GATES = {"RNN": [0], "GRU": [0, 1, 2], "LSTM": [0, 3, 1, 2]}
_ACTIVATIONS = {name.lower(): name for name in ("Relu", "Sigmoid", "Softsign", "Tanh")}


@dataclass(frozen=True)
class _Cell:
    kind: str  # ONNX's name for it.
    units: int
    weights: Weights
    activation: Any
    gate_activation: Any
    version: int
    reset_after: bool = False
    # For a convolutional cell.
    window: windows.Window | None = None
    layout: str = "channels_last"

    @property
    def state_count(self) -> int:
        return 2 if self.kind == "LSTM" else 1


@layer("SimpleRNNCell", "GRUCell", "LSTMCell")
def dense_cell(
    b: Builder,
    *,
    units: Size,
    activation: Any,
    recurrent_activation: Any = None,
    use_bias: bool,
    reset_after: bool = False,
    weights: Weights,
    version: int,
    node: SourceNode,
) -> _Cell:
    kind = node.op.removeprefix("Simple").removesuffix("Cell")
    width = units * len(_GATES[kind])
    shapes = {
        "kernel": [shape_of(weights["kernel"], 2)[0], width],
        "recurrent_kernel": [units, width],
        "bias": [2, width] if reset_after else [width],
    }
    for role, weight in weights.items():
        require(shape_of(weight) == shapes[role], f"its {role} is not for {units} units.")
    return _Cell(kind, units, weights, activation, recurrent_activation, version, reset_after)


@layer("ConvLSTMCell")
def convolutional_cell(
    b: Builder,
    *,
    filters: Size,
    kernel_size: list[Size],
    strides: Sizes,
    padding: Literal["valid", "same"],
    data_format: Layout,
    dilation_rate: Sizes,
    activation: Any,
    recurrent_activation: Any,
    use_bias: bool,
    weights: Weights,
    version: int,
) -> _Cell:
    window = window_of(len(kernel_size), kernel_size, strides, dilation_rate, padding)
    activations = activation, recurrent_activation
    return _Cell("LSTM", filters, weights, *activations, version, False, window, data_format)


@layer("StackedRNNCells")
def stacked_cells(b: Converter, *, cells: Any) -> list[_Cell]:
    return [b.apply(cell) for cell in cells]


@layer("RNN", *CELLS)
def recurrent(
    b: Converter,
    sequences: list[Floats],
    initial_state: Any = None,
    state: Any = None,
    *,
    cell: Any,
    return_sequences: bool,
    return_state: bool = False,
    go_backwards: bool,
    stateful: bool,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    mask: Any = None,
    release: Release,
) -> tuple[Var, ...]:
    """Give the next `state` if it is stateful, then the output, and then the final states."""
    found = b.apply(cell)
    cells = found if isinstance(found, list) else [found]
    require(cells and all(isinstance(x, _Cell) for x in cells), "its cell is not a recurrent one.")
    x, states = sequences[0], _initial(sequences, initial_state, state)
    mask = _mask_in_use(x, mask, initial_state, release)
    count = sum(part.state_count for part in cells)
    require(len(states) in (0, count), f"it takes {count} initial states, not {len(states)}.")
    require(rank_of(x) >= 3, "its input must have a batch, steps and features.")
    require(mask is None or mask.rank == 2, "its mask must have one flag for each step.")
    # The steps come first from here on, as in ONNX.
    x, steps = (
        _swapped(b, x, not time_major),
        None if mask is None else _swapped(b, mask, not time_major),
    )
    if go_backwards:
        x, steps = _reversed(b, x, 0), None if steps is None else _reversed(b, steps, 0)
    finals: list[Var] = []
    for part in cells:
        first = [cast_like(b, s, x) for s in states[len(finals) : len(finals) + part.state_count]]
        run = _scan if _native_activations(part) is None else _native
        x, ends = run(b, part, x, first, steps)
        finals += ends
    last = finals[-cells[-1].state_count]
    if steps is not None:
        # A masked step repeats the last output, which is 0 before the first step that counts.
        is_shown = steps if zero_output_for_mask else b.CumSum(steps.astype(np.int64), 0) > 0
        x = b.Where(spread(b, is_shown, x), x, 0)
        last = b.Gather(x, -1)
    x = across_steps(_swapped(b, x, not time_major), mask_of(sequences[0]), release)
    y = x if return_sequences else last
    return *(finals if state else ()), y, *(finals if return_state else ())


def _mask_in_use(x: Var, given: Any, initial_state: Any, release: Release) -> Var | None:
    """Keras 3 hands a layer the mask of its input only if the call has no other tensors."""
    has_states = isinstance(initial_state, Var) or bool(initial_state)
    return None if release[0] == 3 and has_states and given is None else mask_of(x)


def _initial(sequences: list[Var], initial_state: Any, state: Any) -> list[Var]:
    """Find the initial states. Keras 2 saves them as further inputs."""
    given: list[Any] = [sequences[1:], initial_state]
    while any(isinstance(item, list) for item in given):
        given = [x for item in given for x in (item if isinstance(item, list) else [item])]
    states = [x for x in given if x is not None]
    require(all(isinstance(x, Var) for x in states), "its initial state is not a tensor.")
    require(not (states and state), "it is stateful and has an initial state too.")
    return states or state or []


def _swapped(b: Builder, x: Var, swaps: bool = True) -> Var:
    return b.Transpose(x, perm=[1, 0, *range(2, rank_of(x))]) if swaps else x


def _reversed(b: Builder, x: Var, axis: int) -> Var:
    return reverse(b, x, b.constant([axis]))


def _native_activations(cell: _Cell) -> dict[str, Any] | None:
    """Give the attributes for the cell's activations, or None if ONNX's op cannot express it."""
    names = {
        "RNN": [],
        "GRU": [cell.gate_activation],
        "LSTM": [cell.gate_activation, cell.activation],
    }
    listed = [str(name) for name in (*names[cell.kind], cell.activation)]
    known = _ACTIVATIONS | {"hard_sigmoid": "HardSigmoid", "linear": "Affine"}
    if cell.window or not all(name in known for name in listed):
        return None
    lines = {"hard_sigmoid": (1 / 6 if cell.version == 3 else 0.2, 0.5), "linear": (1.0, 0.0)}
    used = [lines[name] for name in listed if name in lines]
    return {
        "activations": [known[name] for name in listed],
        "activation_alpha": [slope for slope, _ in used] or None,
        "activation_beta": [offset for _, offset in used] or None,
    }


def _native(
    b: Converter, cell: _Cell, x: Var, first: Sequence[Var], mask: Var | None
) -> tuple[Var, list[Var]]:
    """Run one of ONNX's recurrent ops. Give each step's hidden state, and the final states."""
    units, weights = cell.units, cell.weights
    order = np.concatenate([np.arange(units) + gate * units for gate in _GATES[cell.kind]])
    w, r = (
        b.Unsqueeze(b.Transpose(b.Gather(weights[role], order, axis=1)), [0])
        for role in ("kernel", "recurrent_kernel")
    )
    bias = None
    if "bias" in weights:
        bias = b.Reshape(b.Gather(weights["bias"], order, axis=-1), [1, -1])
        bias = bias if cell.reset_after else b.Pad(bias, [0, 0, 0, len(order)])
    first = [b.Expand(state, [sizes(b, x)[1], units]) for state in first]
    lengths = None
    if mask is not None:
        # ONNX can only skip steps at the end, so each sequence's masked steps are moved there.
        flags = mask.astype(np.int64)
        seen, total = b.CumSum(flags, 0), b.ReduceSum(flags, [0], keepdims=0)
        places = b.Where(mask, seen, total + b.CumSum(1 - flags, 0)) - 1
        x = b.ScatterElements(x, b.Expand(spread(b, places, x), b.Shape(x)), x)
        lengths = b.Max(total, 1).astype(np.int32)
    y, *ends = b.emit(
        cell.kind,
        *(x, w, r, bias, lengths, *(b.Unsqueeze(state, [0]) for state in first)),
        hidden_size=units,
        linear_before_reset=cell.reset_after or None,
        outputs=1 + cell.state_count,
        **_native_activations(cell) or {},
    )
    y, ends = b.Squeeze(y, [1]), [b.Squeeze(end, [0]) for end in ends]
    if mask is None:
        return y, ends
    y = b.GatherElements(y, b.Expand(spread(b, b.Max(seen - 1, 0), y), b.Shape(y)))
    has_steps = b.Unsqueeze(total > 0, [1])
    starts = first or [0] * len(ends)
    return y, [b.Where(has_steps, end, start) for end, start in zip(ends, starts, strict=True)]


def _scan(
    b: Converter, cell: _Cell, x: Var, first: Sequence[Var], mask: Var | None
) -> tuple[Var, list[Var]]:
    """Run the cell in a Scan. Give each step's hidden state, and the final states."""
    terms = _input_terms(b, cell, x)
    shape = sizes(b, terms)[1:]
    shape[1 if cell.layout == "channels_first" else -1] = cell.units
    starts = first or [b.constant(0, x.dtype)] * cell.state_count
    starts = [b.Expand(start, shape) for start in starts]
    scanned = [terms] if mask is None else [terms, spread(b, mask, terms)]

    def step(*values: Var) -> list[Var]:
        old, (term, *flag) = values[: len(starts)], values[len(starts) :]
        new = _step(b, cell, term, old)
        if flag:
            new = [b.Where(flag[0], *pair) for pair in zip(new, old, strict=True)]
        return [*new, new[0]]

    state = TensorType(x.dtype, tuple(size if isinstance(size, int) else None for size in shape))
    slices = [TensorType(value.dtype, (value.shape or ())[1:]) for value in scanned]
    body = b.subgraph(step, *[state] * len(starts), *slices)
    *ends, y = b.Scan(
        *starts, *scanned, body=body, num_scan_inputs=len(scanned), outputs=len(starts) + 1
    )
    return y, ends


def _input_terms(b: Builder, cell: _Cell, x: Var) -> Var:
    """Apply the kernel and the bias to all steps at once."""
    kernel, bias = cell.weights["kernel"], cell.weights.get("bias")
    if cell.window is None:
        if bias is None:
            return x @ kernel
        return x @ kernel + (b.Gather(bias, 0) if cell.reset_after else bias)
    images = arrays.reshape(b, x, [-1, *sizes(b, x)[2:]])
    y = _convolved(b, cell, images, kernel, bias, cell.window)
    return arrays.reshape(b, y, [*sizes(b, x)[:2], *sizes(b, y)[1:]])


def _convolved(
    b: Builder, cell: _Cell, x: Var, kernel: Var, bias: Var | None, window: windows.Window
) -> Var:
    x = to_onnx_layout(b, x, cell.layout, len(window.kernel))
    y = windows.conv(b, x, onnx_filter(b, kernel, window), bias, window)
    return to_keras_layout(b, y, cell.layout)


def _step(b: Converter, cell: _Cell, term: Var, states: Sequence[Var]) -> list[Var]:
    """Compute the next states from the input's `term`."""
    hidden, kernel = states[0], cell.weights["recurrent_kernel"]

    def squashed(x: Var) -> Var:
        return activate(b, x, cell.activation, cell.version)

    def gate(x: Var) -> Var:
        return activate(b, x, cell.gate_activation, cell.version)

    def parts(x: Var) -> Sequence[Var]:
        count, axis = len(_GATES[cell.kind]), 1 if cell.layout == "channels_first" else -1
        return b.Split(x, axis=axis, num_outputs=count, outputs=count)

    if cell.window:
        window = window_of(len(cell.window.kernel), cell.window.kernel, 1, 1, "same")
        recurrent_term = _convolved(b, cell, hidden, kernel, None, window)
    else:
        recurrent_term = hidden @ kernel
    if cell.kind == "RNN":
        return [squashed(term + recurrent_term)]
    if cell.kind == "LSTM":
        admit, forget, candidate, emit = parts(term + recurrent_term)
        memory = gate(forget) * states[1] + gate(admit) * squashed(candidate)
        return [gate(emit) * squashed(memory), memory]
    if cell.reset_after and "bias" in cell.weights:
        recurrent_term += b.Gather(cell.weights["bias"], 1)
    (x_update, x_reset, x_new), (h_update, h_reset, h_new) = parts(term), parts(recurrent_term)
    update, reset = gate(x_update + h_update), gate(x_reset + h_reset)
    h_new = reset * h_new if cell.reset_after else (reset * hidden) @ parts(kernel)[2]
    return [update * hidden + (1 - update) * squashed(x_new + h_new)]


@layer("Bidirectional")
def bidirectional(
    b: Converter,
    sequences: list[Floats],
    initial_state: Any = None,
    state: Any = None,
    *,
    forward_layer: Any,
    backward_layer: Any,
    merge_mode: Literal["concat", "sum", "mul", "ave"] | None,
    mask: Any = None,
    release: Release,
) -> tuple[Var, ...]:
    x, states = sequences[0], _initial(sequences, initial_state, state)
    half = len(states) // 2
    require(forward_layer.op == "RNN" or forward_layer.op in CELLS, "its layer is not recurrent.")
    used = with_mask(x, _mask_in_use(x, mask, initial_state, release))
    # Given as the `state` of a stateful layer, the first states do not hide the mask.
    ahead, behind = (
        b.apply(child, used, None, first)
        for child, first in ((forward_layer, states[:half]), (backward_layer, states[half:]))
    )
    y, other, mask = ahead[half], behind[half], None
    settings = forward_layer.attributes["call"].layer.config
    if settings["return_sequences"]:
        other, mask = _reversed(b, other, 0 if settings.get("time_major") else 1), mask_of(x)
    match merge_mode:
        case None:
            merged = [y, other]
        case "concat":
            merged = [b.Concat(y, other, axis=-1)]
        case "mul":
            merged = [y * other]
        case _:
            merged = [y + other if merge_mode == "sum" else (y + other) / 2]
    following = (*ahead[:half], *behind[:half]) if state else ()
    outputs = [across_steps(value, mask, release) for value in merged]
    return *following, *outputs, *ahead[half + 1 :], *behind[half + 1 :]
