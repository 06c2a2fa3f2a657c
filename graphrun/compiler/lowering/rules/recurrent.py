"""RNN, GRU and LSTM, and the LSTM that dynamic quantization writes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.launches import FLOAT, builder, launch, needs, needs_floats
from graphrun.compiler.lowering.narrow import before_cast, float_product
from graphrun.compiler.lowering.products import Panels, even_parts, panels_of, tile_for_weights
from graphrun.compiler.lowering.rules.indexing import counting
from graphrun.compiler.lowering.rules.integer_products import integer_product, integer_weights
from graphrun.compiler.lowering.rules.quantized import dynamic_quantize
from graphrun.compiler.lowering.rules.reductions import MAX, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.ir.sizes import minimum
from graphrun.kernels import formulas
from graphrun.kernels import recurrent as kernels
from graphrun.kernels.attention import row_floats
from graphrun.kernels.attention_formulas import zero_from
from graphrun.kernels.language.special import INT8, UINT8
from graphrun.kernels.tiles import MAX_TILE_ROWS
from graphrun.ops.microsoft.quantized_lstm import passes_of
from graphrun.ops.recurrent import activations_of

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")


class _RecurrentLayer:
    """The checks and the launch that all cells share. A state is [direction, batch, size].

    `x` is [step * batch, features], and the weights are [direction, inputs, gates * size].
    """

    def __init__(
        self,
        gates: int,
        usual_activations: tuple[str, ...],
        x: Array,
        w: Array,
        r: Array,
        bias: Array | None,
        lengths: Array | None,
        *,
        direction: str,
        hidden_size: int | None = None,
        layout: int = 0,
        activations: Sequence[str] | None = None,
        activation_alpha: Sequence[float] | None = None,
        activation_beta: Sequence[float] | None = None,
        clip: float | None = None,
        output_sequence: int = 0,
    ) -> None:
        needs_floats(x, bias)
        needs(x.ndim == r.ndim == 3 and w.size and r.size)
        needs(direction in _BACKWARDS and layout in (0, 1))
        (self.steps, batch, features), self.size = x.moveaxis(layout, 0).shape, r.shape[1]
        self.x = x.moveaxis(layout, 0).reshape(self.steps * batch, features)
        self._backwards, self._layout = constant(_BACKWARDS[direction]), layout
        count, width = self._backwards.size, gates * self.size
        needs(hidden_size in (None, self.size) and w.shape == (count, features, width))
        needs(r.shape == (count, self.size, width))
        needs(bias is None or bias.shape == (count, 2 * width))
        needs(lengths is None or (lengths.shape == (batch,) and lengths.dtype.kind == "i"))
        bias = bias or constant(0, FLOAT).broadcast_to((count, 2 * width))
        self.input_bias, self.state_bias = bias[:, None, :width], bias[:, None, width:]
        self._lengths, self._state_shape = lengths, (count, batch, self.size)
        self.projected_shape = count, self.steps * batch, width
        given = activations, activation_alpha, activation_beta, clip
        chosen, own = activations_of(usual_activations, count, *given), len(usual_activations)
        needs(chosen == chosen[:own] * count, "its directions have different activations")
        self._activations = tuple(
            formulas.with_options(kernels.activate, 1, name=name, parameters=parameters, clip=clip)
            for name, parameters in chosen[:own]
        )

    def biased(self, bias: Array | None = None) -> Epilogue:
        """The epilogue that adds `bias` to the projected input, or else both of the op's biases."""
        bias = bias or apply(operator.add, self.input_bias, self.state_bias)
        return Epilogue(FLOAT, operator.add, (bias,))

    def projected(self, w: Array, bias: Array | None = None) -> Array:
        return float_product(self.x, w, self.projected_shape, self.biased(bias))

    def _state(self, initial: Array | None) -> Array:
        first = constant(0, FLOAT)
        if initial:
            needs(initial.dtype == FLOAT and initial.ndim == 3)
            first = initial.moveaxis(self._layout, 0)
            needs(first.shape == self._state_shape)
        return first.broadcast_to(self._state_shape).copy()

    def run(
        self,
        kernel: Callable[..., None],
        projected: Array,
        initial: Sequence[Array | None],
        *own: Array | Panels,
        in_one_task: bool = False,
        **options: Any,
    ) -> tuple[Array, ...]:
        """Launch a kernel with the cell's `own` matrices, and return Y and the last states."""
        (count, batch, size), steps, width = self._state_shape, self.steps, projected.shape[2]
        y, states = empty((steps, count, batch, size)), list(map(self._state, initial))
        lengths = self._lengths or constant(steps, np.int64).broadcast_to((batch,))
        given = lengths[:, None], self._backwards[:, None, None]
        tile = next(each.tile for each in own if isinstance(each, Panels))
        most = batch if in_one_task else minimum(48, batch * count // builder().threads)
        samples = even_parts(batch, most, 1)
        launch(
            kernel,
            [
                y.view(self._state_shape, y.strides[1:]),
                projected.view((count, batch, width), projected.strides),
                *(each.broadcast_to(self._state_shape) for each in given),
                *states,
                *(each.stack((count,)) if isinstance(each, Panels) else each for each in own),
            ],
            (steps, y.strides[0], batch * width),
            block=(samples, size),
            cycles=steps * count * batch * width * size // 8,
            may_trap=bool(self._lengths),
            scratch=4 * 3 * (samples + MAX_TILE_ROWS) * row_floats(4 * size, tile),
            cell=kernels.Cell(tile, self._activations, bool(self._lengths)),
            **options,
        )
        finals = (state.moveaxis(0, self._layout) for state in states)
        return y.transpose(2, 0, 1, 3) if self._layout else y, *finals


def _transposed(*weights: Array) -> list[Array]:
    """View the standard ops' weights with a row for each input."""
    needs(all(each.ndim == 3 for each in weights))
    return [each.moveaxis(1, 2) for each in weights]


def _packed(r: Array) -> Panels:
    return panels_of(before_cast(r), tile_for_weights())


@rule("RNN", outputs=2)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    w, r = _transposed(w, r)
    layer = _RecurrentLayer(1, ("Tanh",), x, w, r, bias, lengths, **attributes)
    return layer.run(kernels.rnn, layer.projected(w), [hidden], _packed(r))


@rule("GRU", outputs=2)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    *,
    linear_before_reset: int,
    **attributes: Any,
) -> tuple[Array, ...]:
    w, r = _transposed(w, r)
    layer = _RecurrentLayer(3, ("Sigmoid", "Tanh"), x, w, r, bias, lengths, **attributes)
    gates, last = (..., slice(2 * layer.size)), (..., slice(2 * layer.size, None))
    biases = layer.input_bias.copy()
    apply(operator.add, layer.input_bias[gates], layer.state_bias[gates], out=biases[gates])
    own = layer.state_bias[last].copy(), _packed(r[gates]), _packed(r[last])
    projected = layer.projected(w, biases)
    return layer.run(kernels.gru, projected, [hidden], *own, reset_last=bool(linear_before_reset))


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
    input_forget: int,
    **attributes: Any,
) -> tuple[Array, ...]:
    w, r = _transposed(w, r)
    layer = _RecurrentLayer(4, _LSTM_ACTIVATIONS, x, w, r, bias, lengths, **attributes)
    needs(peepholes is None or peepholes.shape == (r.shape[0], 3 * layer.size))
    own: list[Array | Panels] = [_packed(r)]
    own += [peepholes[:, None].with_dense_rows()] if peepholes else []
    projected = layer.projected(w)
    return layer.run(
        kernels.lstm, projected, [hidden, memory], *own, input_forget=bool(input_forget)
    )


@rule("com.microsoft.DynamicQuantizeLSTM", outputs=3)
def dynamic_quantize_lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None,
    lengths: Array | None,
    hidden: Array | None,
    memory: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    *,
    hidden_size: int,
    direction: str,
    input_forget: int,
    activations: Sequence[str],
    activation_alpha: Sequence[float],
    activation_beta: Sequence[float],
) -> tuple[Array, ...]:
    needs(peepholes is None and passes_of(direction, activations))
    given = x, w, r, bias, lengths
    layer = _RecurrentLayer(
        4, _LSTM_ACTIVATIONS, *given, direction=direction, hidden_size=hidden_size
    )
    (w_scale, w_zero), (r_scale, r_zero) = (
        _by_column(w, w_scale, w_zero),
        _by_column(r, r_scale, r_zero),
    )
    if lengths:  # The steps that no sample takes do not count toward the input's range.
        x = apply(zero_from, x, counting(layer.steps)[:, None, None], _longest(lengths))
    quantized, scale, zero = dynamic_quantize(x.reshape(layer.x.shape))
    scaled = layer.biased().after(formulas.scale_sums, scale, w_scale)
    projected = integer_product(quantized, zero, w, w_zero, layer.projected_shape, scaled)
    packed = integer_weights(r[:, None], r_zero[:, None])
    by_column = packed.sums[:, None], r_zero if packed.zero else constant(0, INT8), r_scale
    rows = (each.broadcast_to((r.shape[0], 1, r.shape[2])).contiguous() for each in by_column)
    return layer.run(
        kernels.quantized_lstm,
        projected,
        [hidden, memory],
        packed.panels,
        *rows,
        in_one_task=True,
        input_forget=bool(input_forget),
    )


def _by_column(weights: Array, scale: Array, zero: Array) -> list[Array]:
    """Check the scale and the zero point of quantized weights, and shape them to broadcast."""
    needs(weights.dtype in (INT8, UINT8) and zero.dtype == weights.dtype and scale.dtype == FLOAT)
    needs(zero.shape == scale.shape and scale.shape in (weights.shape[:1], weights.shape[::2]))
    return [each.reshape(weights.shape[0], 1, -1) for each in (scale, zero)]


def _longest(lengths: Array) -> Array:
    wide = formulas.with_options(formulas.cast, 1, dtype=np.dtype(np.int64))
    return reduced(MAX._replace(initial=0, each=wide, dtype=np.dtype(np.int64)), [0], lengths)
