"""Recurrent layers. A saved cell is a graph of plain layers, so one Scan serves them all."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphrun.importers.bigdl.network import Activity, Network, layer, leaves, table_layer
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.source import SourceNode
from graphrun.ir import TensorType
from graphrun.ir.builder import Var
from graphrun.ops.portable import zeros


@layer("BiRecurrent")
def bidirectional(b: Network, x: Var, *, birnn: SourceNode) -> Var:
    return b.forward(birnn, x)


@layer("Recurrent", "InternalRecurrent")
def recurrent(
    b: Network, x: Var, *, topology: SourceNode, preTopology: SourceNode | None = None
) -> Var:
    steps = b.forward(preTopology, x) if preTopology else x
    batch, _, _, *space = sizes(b, x)
    state = _zero_state(b, topology, batch, space, x)
    return _scan(b, state, steps, lambda state, step: b.forward(topology, [step, state]))


@layer("RecurrentDecoder")
def decoder(b: Network, x: Var, *, topology: SourceNode, seqLength: int) -> Var:
    """Run the cell `seqLength` times, with each step's output as the next one's input."""

    def advance(last: Any, _: Var) -> tuple[Var, Activity]:
        result = b.forward(topology, last)
        return result[0], result

    batch, _, *space = sizes(b, x)
    state = _zero_state(b, topology, batch, space, x)
    return _scan(b, [x, state], zeros(b, [1, seqLength], np.float32), advance)


@table_layer("Cell")
def cell_step(
    b: Network,
    x: Var,
    state: Activity,
    *,
    cell: SourceNode,
    preTopology: SourceNode | None = None,
    includePreTopology: bool = False,
) -> Activity:
    if includePreTopology and preTopology:
        x = b.forward(preTopology, x)
    return b.forward(cell, [x, state])


@table_layer("MultiRNNCell")
def stacked_cells(b: Network, x: Var, states: list[Any], *, cells: list[SourceNode]) -> Activity:
    following = []
    for cell, state in zip(cells, states, strict=True):
        x, new = b.forward(cell, [x, state])
        following.append(new)
    return [x, following]


def _zero_state(b: Network, cell: SourceNode, batch: Any, space: list[Any], like: Var) -> Activity:
    given = cell.attributes
    if "cells" in given:
        return [_zero_state(b, inner, batch, space, like) for inner in given["cells"]]
    if "kernel" in given:  # Only the Keras-style convolutional cell changes the image's size.
        step = given["stride"]
        pad = given["padding"]
        reach = 1 if pad == -1 else given["kernel"] - 2 * pad
        space = [(size - reach) // step + 1 for size in space]
    width = given.get("hiddenSize") or given["outputSize"]
    state = zeros(b, [batch, width, *space], like.dtype)
    return [state, state] if "LSTM" in given["class"] else state


def _scan(b: Network, state: Activity, steps: Var, advance: Callable[..., Any]) -> Var:
    """Run `advance(state, step)`, which gives an output and the next state, along axis 1."""

    def body(*values: Var) -> list[Var]:
        output, following = advance(_nested_as(state, iter(values)), values[-1])
        return [*leaves(following), output]

    start, shape = leaves(state), steps.shape or (None,) * rank_of(steps)
    step = TensorType(steps.dtype, (shape[0], *shape[2:]))
    graph = b.subgraph(body, *(x.type for x in start), step)
    axes = {"scan_input_axes": [1], "scan_output_axes": [1]}
    return b.Scan(*start, steps, body=graph, num_scan_inputs=1, outputs=len(start) + 1, **axes)[-1]


def _nested_as(model: Activity, values: Iterator[Var]) -> Activity:
    return [_nested_as(item, values) for item in model] if isinstance(model, list) else next(values)
