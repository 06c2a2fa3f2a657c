"""A small vector language. Running Python code that is written in it emits LLVM IR."""

from graphrun.kernels.language.control import cases, choice, loop, loop_while, when
from graphrun.kernels.language.emitter import cpu
from graphrun.kernels.language.memory import Pointer, Span, constant_array, local_array, spans
from graphrun.kernels.language.values import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    INT32,
    UINT,
    Number,
    Value,
    Variable,
    constant,
    fma,
    larger,
    smaller,
    vector,
    where,
)

__all__ = [
    "BOOL",
    "DOUBLE",
    "FLOAT",
    "INT",
    "INT32",
    "UINT",
    "Number",
    "Pointer",
    "Span",
    "Value",
    "Variable",
    "cases",
    "choice",
    "constant",
    "constant_array",
    "cpu",
    "fma",
    "larger",
    "local_array",
    "loop",
    "loop_while",
    "smaller",
    "spans",
    "vector",
    "when",
    "where",
]
