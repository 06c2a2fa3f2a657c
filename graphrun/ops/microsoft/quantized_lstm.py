"""The LSTM that dynamic quantization writes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops.common import choose
from graphrun.ops.microsoft.typed import (
    Integers,
    QuantizedTensor,
    Real,
    UnsupportedInput,
    microsoft_op,
    refuse,
)
from graphrun.ops.operands import check_indices, check_rank, check_shape
from graphrun.ops.quantization.integer import dequantized
from graphrun.ops.quantization.linear import centred, dynamic_quantize_linear
from graphrun.ops.recurrent import lstm
from graphrun.ops.registry import Trait

# For each pass, its step through time.
_DIRECTIONS = {"forward": (1,), "reverse": (-1,), "bidirectional": (1, -1)}
_USUAL_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")


def _weights(name: str, quantized: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Dequantize weights for the standard LSTM. Scales are per direction or per column."""
    check_rank(name, quantized, 3)
    fits = (
        scale.shape in (quantized.shape[:1], quantized.shape[::2])
        and zero_point.shape == scale.shape
    )
    require(fits, f"the scale and zero point of its {name} do not fit it")
    shape = len(quantized), 1, -1
    return (centred(quantized, zero_point.reshape(shape)) * scale.reshape(shape)).mT


def passes_of(direction: str, activations: Sequence[str]) -> tuple[int, ...]:
    passes = choose("direction", direction, _DIRECTIONS)
    refuse(activations=activations and tuple(activations) != _USUAL_ACTIVATIONS * len(passes))
    return passes


def _as_if_quantized(x: Tensor) -> Tensor:
    return dequantized(*dynamic_quantize_linear(x))


@microsoft_op("DynamicQuantizeLSTM", Trait.SPECIALIZED, Trait.QUANTIZES)
def dynamic_quantize_lstm(
    x: Real,
    w: QuantizedTensor,
    r: QuantizedTensor,
    bias: Real | None,
    sequence_lens: Integers | None,
    initial_h: Real | None,
    initial_c: Real | None,
    peepholes: UnsupportedInput | None,
    w_scale: Real,
    w_zero_point: QuantizedTensor,
    r_scale: Real,
    r_zero_point: QuantizedTensor,
    *,
    hidden_size: int,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    input_forget: int = 0,
) -> tuple[Real, Real, Real]:
    """The input is quantized once, and the hidden state anew at every step.

    The only supported activations take no alpha or beta. A sample that has ended counts as zeros.
    """
    refuse(clip=clip is not None)
    passes = passes_of(direction, activations)
    check_rank("X", x, 3)
    w, r = _weights("W", w, w_scale, w_zero_point), _weights("R", r, r_scale, r_zero_point)
    check_shape("W", w, (len(passes), 4 * hidden_size, x.shape[2]))
    check_shape("R", r, (len(passes), 4 * hidden_size, hidden_size))
    check_shape("B", bias, (len(passes), 8 * hidden_size))
    state = len(passes), x.shape[1], hidden_size
    check_shape("initial_h", initial_h, state)
    check_shape("initial_c", initial_c, state)
    reserve((len(x) + 2, *state), x.itemsize)
    h, c = (np.zeros(state, x.dtype) if s is None else s.copy() for s in (initial_h, initial_c))
    lengths = np.full(x.shape[1], len(x)) if sequence_lens is None else sequence_lens
    check_shape("sequence_lens", lengths, x.shape[1:2])
    check_indices("sequence_lens", lengths, len(x) + 1)
    longest, samples = lengths.max(initial=0), np.arange(len(lengths))
    x, y = _as_if_quantized(x[:longest]), np.zeros((len(x), *state), x.dtype)
    h[:, lengths == 0] = c[:, lengths == 0] = 0
    for at, stride in enumerate(passes):
        own = slice(at, at + 1)
        weights = w[own], r[own], None if bias is None else bias[own]
        for step in range(longest):
            check_deadline()
            going = step < lengths
            times = np.where(going & (stride < 0), lengths - 1 - step, step)
            states = _as_if_quantized(h[own] * (step <= lengths)[:, None]), c[own]
            _, new_h, new_c = lstm(
                x[times, samples][None], *weights, None, *states, None, input_forget=input_forget
            )
            h[at, going], c[at, going] = new_h[0, going], new_c[0, going]
            y[times[going], at, going] = h[at, going]
    return y, h, c
