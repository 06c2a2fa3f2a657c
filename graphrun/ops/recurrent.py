"""RNN, GRU and LSTM: one driver for directions, layouts and lengths, and a cell for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops.activation import elu, hard_sigmoid, leaky_relu, relu, sigmoid, softplus, softsign
from graphrun.ops.common import choose
from graphrun.ops.linalg import matmul
from graphrun.ops.operands import check_indices, check_rank, check_shape
from graphrun.ops.registry import op

Activation: TypeAlias = Callable[[Tensor], Tensor]
States: TypeAlias = tuple[Tensor, ...]

# Each activation, and the defaults of its alpha and beta, as far as it has them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float | None, ...]]] = {
    "Relu": (relu, ()),
    "Tanh": (np.tanh, ()),
    "Sigmoid": (sigmoid, ()),
    "Affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "LeakyRelu": (lambda x, alpha: leaky_relu(x, alpha=alpha), (0.01,)),
    "ThresholdedRelu": (lambda x, alpha: np.where(x < alpha, 0, x), (1.0,)),
    "ScaledTanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (None, None)),
    "HardSigmoid": (lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "Elu": (lambda x, alpha: elu(x, alpha=alpha), (1.0,)),
    "Softsign": (softsign, ()),
    "Softplus": (softplus, ()),
}
_SPELLINGS = {name.lower(): name for name in _ACTIVATIONS}

# Whether each pass runs backwards.
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True, slots=True)
class _Direction:
    """What a cell needs for one direction."""

    direction: int
    recurrence: Tensor
    bias: Tensor
    activations: Sequence[Activation]


# From a step's input, already multiplied by W and biased, and the states, to the next states.
Cell: TypeAlias = Callable[[_Direction, Tensor, States], States]


@op("RNN", widen=True)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    *,
    activations: tuple[str, ...],
    **attributes: Any,
) -> States:
    def cell(given: _Direction, projected: Tensor, states: States) -> States:
        return (given.activations[0](projected + states[0] @ given.recurrence + given.bias),)

    inputs = (x, w, r, bias, lengths, [initial_h])
    return _recur(cell, 1, ("Tanh",), *inputs, activations=activations, **attributes)


@op("GRU", widen=True)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> States:
    def cell(given: _Direction, projected: Tensor, states: States) -> States:
        (h,), (f, g) = states, given.activations
        size = h.shape[1]

        def recurrent(state: Tensor, gates: slice) -> Tensor:
            return state @ given.recurrence[:, gates] + given.bias[gates]

        both, last = slice(2 * size), slice(2 * size, None)
        gates = f(projected[:, both] + recurrent(h, both))
        update, reset = gates[:, :size], gates[:, size:]
        memory = reset * recurrent(h, last) if linear_before_reset else recurrent(reset * h, last)
        return ((1 - update) * g(projected[:, last] + memory) + update * h,)

    return _recur(cell, 3, ("Sigmoid", "Tanh"), x, w, r, bias, lengths, [initial_h], **attributes)


@op("LSTM", widen=True)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> States:
    check_rank("R", r, 3)
    size = r.shape[2]
    check_shape("P", peepholes, (len(r), 3 * size))

    def cell(given: _Direction, projected: Tensor, states: States) -> States:
        (h, c), (f, g, squash) = states, given.activations
        gates = (projected + h @ given.recurrence + given.bias).reshape(len(h), 4, size)
        if peepholes is None:
            admit, emit, keep = f(gates[:, :3]).swapaxes(0, 1)
        else:
            peep = peepholes[given.direction].reshape(3, size)
            admit, keep = f(gates[:, 0] + peep[0] * c), f(gates[:, 2] + peep[2] * c)
        c = (1 - admit if input_forget else keep) * c + admit * g(gates[:, 3])
        if peepholes is not None:
            emit = f(gates[:, 1] + peep[1] * c)
        return emit * squash(c), c

    inputs = (x, w, r, bias, lengths, [initial_h, initial_c])
    return _recur(cell, 4, ("Sigmoid", "Tanh", "Tanh"), *inputs, **attributes)


def _recur(
    cell: Cell,
    gates: int,
    usual_activations: tuple[str, ...],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    activations: tuple[str, ...] | None = None,
    activation_alpha: tuple[float, ...] | None = None,
    activation_beta: tuple[float, ...] | None = None,
    clip: float | None = None,
    output_sequence: int = 0,  # Before opset 7, it only says whether Y may be left out.
) -> States:
    """Y, and then the last value of each state."""
    direction = "forward" if direction == "foward" else direction  # GRU's default at opset 1.
    passes = choose("direction", direction, _DIRECTIONS)
    require(layout in (0, 1), f"its layout must be 0 or 1, not {layout}")
    check_rank("X", x, 3)
    check_rank("R", r, 3)
    x = x.swapaxes(0, layout)
    (steps, batch, features), count = x.shape, len(passes)
    size = r.shape[2] if hidden_size is None else hidden_size
    check_shape("W", w, (count, gates * size, features))
    check_shape("R", r, (count, gates * size, size))
    check_shape("B", bias, (count, 2 * gates * size))
    check_shape("sequence_lens", lengths, (batch,))
    if lengths is not None:
        check_indices("sequence_lens", lengths, steps + 1)
    for state in initial:
        check_shape(
            "initial state", state, (batch, count, size) if layout else (count, batch, size)
        )
    chosen = activations_of(
        usual_activations, count, activations, activation_alpha, activation_beta, clip
    )
    functions, each = [_activation(*pair, clip) for pair in chosen], len(usual_activations)
    reserve((steps + 1, count, batch, gates * size), x.itemsize)
    y, zeros = np.zeros((steps, count, batch, size), x.dtype), np.zeros((batch, size), x.dtype)
    biases = np.zeros((count, 2 * gates * size), x.dtype) if bias is None else bias
    finals = []
    for at, backwards in enumerate(passes):
        given = _Direction(at, r[at].T, biases[at, gates * size :], functions[at * each :][:each])
        projected = matmul(x, w[at].T) + biases[at, : gates * size]
        states = tuple(zeros if s is None else s.swapaxes(0, layout)[at] for s in initial)
        finals.append(_sweep(cell, given, projected, states, lengths, backwards, y[:, at]))
    last = (np.stack(state, axis=layout) for state in zip(*finals, strict=True))
    return y.transpose(2, 0, 1, 3) if layout else y, *last


def _sweep(
    cell: Cell,
    given: _Direction,
    projected: Tensor,
    states: States,
    lengths: Tensor | None,
    backwards: bool,
    y: Tensor,
) -> States:
    """Run one direction into `y`, and give the last states. Past a sample's length, its states stay
    and its Y is 0."""
    steps = range(len(y) if y.size else 0)
    shortest = len(y) if lengths is None else lengths.min(initial=len(y))
    for step in reversed(steps) if backwards else steps:
        check_deadline()
        updated = cell(given, projected[step], states)
        if lengths is None or step < shortest:
            y[step], states = updated[0], updated
        else:
            running = (step < lengths)[:, None]
            y[step] = np.where(running, updated[0], 0)
            states = tuple(np.where(running, *pair) for pair in zip(updated, states, strict=True))
    if lengths is not None and shortest == 0:  # A sample of no steps has no last output.
        return tuple(np.where(lengths[:, None] > 0, state, 0) for state in states)
    return states


def activations_of(
    usual: tuple[str, ...],
    directions: int,
    names: Sequence[str] | None,
    alphas: Sequence[float] | None,
    betas: Sequence[float] | None,
    clip: float | None,
) -> list[tuple[str, tuple[Any, ...]]]:
    """Return the name and the parameters of each direction's activations, all checked.

    Each takes the next alpha and beta, if it has a use for them.
    """
    names, count = names or usual * directions, len(usual) * directions
    names = names[:1] if (len(names), count) == (2, 1) else names  # RNN's default lists two.
    require(len(names) == count, f"it needs {count} activations, not {len(names)}")
    require(clip is None or clip > 0, f"its clip must be positive, not {clip}")
    supplies, chosen = (iter(alphas or ()), iter(betas or ())), []
    for given in names:
        name = _SPELLINGS.get(given.lower(), given)
        defaults = choose("activation", name, _ACTIVATIONS)[1]
        parameters = tuple(map(next, supplies, defaults))
        if None in parameters:
            raise GraphrunError(
                f"its activation {given} needs activation_alpha and activation_beta"
            )
        chosen.append((name, parameters))
    return chosen


def _activation(name: str, parameters: Sequence[float], clip: float | None) -> Activation:
    function = _ACTIVATIONS[name][0]
    if clip is None:
        return lambda x: function(x, *parameters)
    return lambda x: function(x.clip(-clip, clip), *parameters)
