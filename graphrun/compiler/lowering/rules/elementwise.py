"""Elementwise ops that join no chain, as they need more than a formula of their inputs."""

from typing import Any

from graphrun.compiler.lowering.arrays import Array, apply
from graphrun.compiler.lowering.launches import NATIVE, needs
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.kernels import formulas
from graphrun.kernels.formulas import Formula, with_options
from graphrun.kernels.language.halves import HALVES

_GELUS = {"none": formulas.gelu, "tanh": formulas.gelu_tanh}


@rule("CastLike")
def cast_like(x: Array, like: Array, *, round_mode: str = "up", **_: Any) -> Array:
    needs(round_mode in ("up", "down", "nearest") and x.dtype in NATIVE | HALVES)
    return x.astype(like.dtype)


@rule("SwiGLU")
def swiglu(gate: Array, value: Array, *, alpha: float) -> Array:
    return _gated(with_options(formulas.swish, 1, alpha=alpha), gate, value)


@rule("GeGLU")
def geglu(gate: Array, value: Array, *, approximate: str) -> Array:
    needs(approximate in _GELUS)
    return _gated(_GELUS[approximate], gate, value)


def _gated(activation: Formula, gate: Array, value: Array) -> Array:
    needs(gate.shape == value.shape)
    return apply(with_options(formulas.gated, 2, activation=activation), gate, value)
