"""Code that many kernels hold, compiled once.

Its machine code goes into each of them as a constant, so a kernel still calls nothing by name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir

from graphrun.kernels import jit
from graphrun.kernels.cpu import Cpu
from graphrun.kernels.language import INT, Number, Pointer, Value, cpu, local_array
from graphrun.kernels.language.emitter import POINTER, emit
from graphrun.kernels.language.special import call
from graphrun.kernels.language.values import DType, as_value

# Arm's code finds its constants by their places within pages.
_PAGE = 4096


@dataclass(frozen=True)
class _Subroutine:
    """A function as a routine. `kinds` has what each argument points at, or None for an int."""

    function: Callable[..., None]
    kinds: tuple[DType | None, ...]
    options: tuple[tuple[str, Any], ...]

    def __call__(self, words: Pointer, *_: Any) -> None:
        arguments = [
            words[at] if kind is None else Pointer.at(words[at], kind)
            for at, kind in enumerate(self.kinds)
        ]
        self.function(*arguments, **dict(self.options))


def call_shared(
    function: Callable[..., None], *arguments: Number | Pointer, **options: Any
) -> None:
    """Call `function(*arguments, **options)` as a subroutine that is compiled only once."""
    words = local_array(INT, len(arguments))
    for at, argument in enumerate(arguments):
        words[at] = argument.address if isinstance(argument, Pointer) else argument
    kinds = tuple([each.dtype if isinstance(each, Pointer) else None for each in arguments])
    subroutine = _Subroutine(function, kinds, tuple(options.items()))
    call(_address_of(_code(subroutine, cpu())), words, words, as_value(0), words)


@cache
def _code(subroutine: _Subroutine, target: Cpu) -> bytes:
    parts = subroutine.function, subroutine.kinds, subroutine.options
    return jit.cached_code(subroutine, target, jit.key_of(parts, target))


def _address_of(code: bytes) -> Value:
    """Embed machine code in the current kernel, and return its address."""
    module, name = emit().module, f"code{id(code)}"
    if name not in module.globals:
        kind = ir.ArrayType(ir.IntType(8), len(code))
        held = ir.GlobalVariable(module, kind, name)
        held.initializer, held.global_constant = ir.Constant(kind, bytearray(code)), True
        held.linkage, held.align = "private", 64 if cpu().is_x86 else _PAGE
    # Behind an empty instruction, or LLVM would make a call by name of it.
    start = module.globals[name]
    hidden = emit().asm(ir.FunctionType(POINTER, [start.type]), "", "=r,0", [start], False)
    return Pointer(hidden, INT).address
