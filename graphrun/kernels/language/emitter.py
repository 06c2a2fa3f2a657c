"""The function that is being written. The rest of the language adds instructions to it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise, zip_longest
from typing import Any, TypeVar

from llvmlite import ir

from graphrun.kernels.cpu import Cpu

POINTER = ir.PointerType()
WORD = ir.IntType(64)
# Every function takes its arguments' words, the run's flag for faults, a task and scratch space.
SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, WORD, POINTER])

Result = TypeVar("Result")

_current: ContextVar[tuple[Any, Cpu]] = ContextVar("emitter")


@contextmanager
def new_function(name: str, target: Cpu, signature: Any = SIGNATURE) -> Iterator[Any]:
    """Write the enclosed code into an LLVM function, in a module of its own."""
    module = ir.Module()
    module.triple = target.triple
    function = ir.Function(module, signature, name)
    function.attributes.add("nounwind")
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    token = _current.set((ir.IRBuilder(body), target))
    try:
        yield function
        if not emit().block.is_terminated:
            emit().ret_void()
    finally:
        _current.reset(token)


def emit() -> Any:
    """Return LLVM's builder for the function that is being written."""
    return _current.get()[0]


def cpu() -> Cpu:
    """Return the CPU that the function is being written for."""
    return _current.get()[1]


def system_convention() -> str:
    """Return LLVM's name for the convention of calls between our code and the system's.

    Kernels call each other as on Linux. Windows on x86-64 passes arguments in other registers, and
    its functions may overwrite 32 bytes of their caller's stack.
    """
    return "win64cc" if cpu().system == "windows" and cpu().is_x86 else ""


def interleaved(steps: Iterable[Callable[[], Result]]) -> list[Result]:
    """Emit independent computations, with their instructions taking turns.

    A CPU overlaps only a few long chains that follow each other, as it cannot look far ahead.
    """
    block, ends, results = emit().block, [len(emit().block.instructions)], []
    for step in steps:
        results.append(step())
        ends.append(len(block.instructions))
    if emit().block is block:  # Code with branches stays as it is.
        chains = [block.instructions[start:stop] for start, stop in pairwise(ends)]
        turns = (each for turn in zip_longest(*chains) for each in turn)
        block.instructions[ends[0] :] = [each for each in turns if each is not None]
    return results


def stack_slot(kind: Any, count: int | None = None) -> Any:
    """Allocate on the stack, in the entry block, where LLVM can promote it to registers."""
    builder = ir.IRBuilder()
    builder.position_at_start(emit().function.entry_basic_block)
    slot = builder.alloca(kind, count)
    slot.type = POINTER
    if count is not None:
        slot.align = 64
    return slot


def intrinsic(name: str, result: Any, *arguments: Any) -> Any:
    """Call `llvm.NAME`, in which `{0}` stands for the first argument's type and so on."""
    kinds = [argument.type for argument in arguments]
    full_name = "llvm." + name.format(*map(_mangled, kinds))
    module = emit().module
    if full_name not in module.globals:
        ir.Function(module, ir.FunctionType(result, kinds), full_name)
    return emit().call(module.globals[full_name], arguments)


def _mangled(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_mangled(kind.element)}"
    return kind.intrinsic_name
