"""LSTM and GRU with their usual activations."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import (
    Array,
    apply,
    constant,
    empty,
)
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.launches import FLOAT, builder, launch, needs, target
from graphrun.compiler.lowering.products import even_parts, panels_of, product
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.ir.sizes import minimum
from graphrun.kernels import recurrent as kernels
from graphrun.kernels.attention import row_floats
from graphrun.kernels.tiles import MAX_TILE_ROWS, best_tile

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _RecurrentLayer:
    """The checks and the launch that LSTM and GRU share. A state is [direction, batch, size]."""

    def __init__(
        self,
        gates: int,
        x: Array,
        w: Array,
        r: Array,
        bias: Array | None,
        lengths: Array | None,
        *,
        direction: str,
        hidden_size: int | None = None,
        layout: int = 0,
    ) -> None:
        needs(x.dtype == FLOAT and x.ndim == r.ndim == 3 and x.size and r.size)
        needs(direction in _BACKWARDS and layout in (0, 1))
        self._x, self._w, self._r, self._layout = x.moveaxis(layout, 0), w, r, layout
        (steps, batch, features), self.size = self._x.shape, r.shape[2]
        self._backwards = constant(_BACKWARDS[direction])
        count, width = self._backwards.size, gates * self.size
        needs(hidden_size in (None, self.size) and w.shape == (count, width, features))
        needs(r.shape == (count, width, self.size))
        needs(bias is None or bias.shape == (count, 2 * width))
        needs(lengths is None or lengths.shape == (batch,))
        bias = bias or constant(0, FLOAT).broadcast_to((count, 2 * width))
        self.input_bias, self.state_bias = bias[:, :width], bias[:, width:]
        self._has_lengths = lengths is not None
        self._lengths = lengths or constant(steps, np.int32).broadcast_to((batch,))
        self._state_shape, self._tile = (count, batch, self.size), best_tile(target().cpu)

    def state(self, initial: Array | None) -> Array:
        first = constant(0, FLOAT)
        if initial:
            needs(
                initial.ndim == 3 and initial.moveaxis(self._layout, 0).shape == self._state_shape
            )
            first = initial.moveaxis(self._layout, 0)
        return first.broadcast_to(self._state_shape).copy()

    def panels(self, gates: slice) -> Array:
        return panels_of(self._r[:, gates].moveaxis(1, 2), self._tile).stack(self._state_shape[:1])

    def run(
        self,
        kernel: Callable[..., None],
        bias: Array,
        states: list[Array],
        *own: Array,
        **options: Any,
    ) -> tuple[Array, ...]:
        (count, batch, size), steps, width = self._state_shape, self._x.shape[0], bias.shape[1]
        shape, biased = (
            (count, steps * batch, width),
            Epilogue(FLOAT, operator.add, (bias[:, None],)),
        )
        rows = self._x.reshape(steps * batch, -1)
        projected = product(rows, panels_of(self._w.moveaxis(1, 2)), width, shape, biased)
        y = empty((steps, count, batch, size))
        lengths, backwards = self._lengths[:, None], self._backwards[:, None, None]
        given = [each.broadcast_to(self._state_shape) for each in (lengths, backwards)]
        samples = even_parts(batch, minimum(48, batch * count // builder().threads), 1)
        launch(
            kernel,
            [y[0], projected[:, :batch], states[0], *given, *states[1:], *own],
            (steps, y.strides[0], batch * width),
            block=(samples, size),
            cycles=steps * count * batch * width * size // 8,
            may_trap=self._has_lengths,
            scratch=4 * 3 * (samples + MAX_TILE_ROWS) * row_floats(4 * size, self._tile),
            tile=self._tile,
            **options,
        )
        finals = (state.moveaxis(0, self._layout) for state in states)
        return y.transpose(2, 0, 1, 3) if self._layout else y, *finals


def _are_usual(activations: tuple[str, ...] | None, usual: tuple[str, ...], r: Array) -> bool:
    return not activations or activations == usual * r.shape[0]


@rule("LSTM", outputs=3)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    memory: Array | None = None,
    peepholes: Array | None = None,
    *,
    direction: str,
    hidden_size: int | None = None,
    layout: int = 0,
    activations: tuple[str, ...] | None = None,
) -> tuple[Array, ...]:
    layer = _RecurrentLayer(
        4, x, w, r, bias, lengths, direction=direction, hidden_size=hidden_size, layout=layout
    )
    needs(peepholes is None and _are_usual(activations, ("Sigmoid", "Tanh", "Tanh"), r))
    both_biases = apply(operator.add, layer.input_bias, layer.state_bias)
    states = [layer.state(hidden), layer.state(memory)]
    return layer.run(kernels.lstm, both_biases, states, layer.panels(slice(None)))


@rule("GRU", outputs=2)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    *,
    direction: str,
    linear_before_reset: int,
    hidden_size: int | None = None,
    layout: int = 0,
    activations: tuple[str, ...] | None = None,
) -> tuple[Array, ...]:
    layer = _RecurrentLayer(
        3, x, w, r, bias, lengths, direction=direction, hidden_size=hidden_size, layout=layout
    )
    needs(_are_usual(activations, ("Sigmoid", "Tanh"), r))
    gates, last = slice(2 * layer.size), slice(2 * layer.size, None)
    biases = layer.input_bias.copy()
    apply(
        operator.add, layer.input_bias[:, gates], layer.state_bias[:, gates], out=biases[:, gates]
    )
    own = layer.state_bias[:, None, last].copy(), layer.panels(gates), layer.panels(last)
    return layer.run(
        kernels.gru, biases, [layer.state(hidden)], *own, reset_last=bool(linear_before_reset)
    )
