"""A program as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from graphrun.compiler.program.blocks import (
    Block,
    Fallback,
    HoldConstant,
    InMemory,
    InPython,
    InRegisters,
    Instruction,
    InWeights,
    Kernel,
    Position,
    RunFailure,
)
from graphrun.compiler.program.weights import Recipe
from graphrun.ir.dtypes import dtype_name
from graphrun.ir.sizes import written
from graphrun.kernels.opcodes import CAUSE_MARK, INTEGER_MARK, Opcode

_FORMS = {
    Opcode.ADD: "{} = {} + {}",
    Opcode.MULTIPLY: "{} = {} * {}",
    Opcode.DIVIDE: "{} = {} // {}",
    Opcode.LEAST: "{} = min({}, {})",
    Opcode.GREATEST: "{} = max({}, {})",
    Opcode.LOAD: "{} = load {}, {} bytes",
    Opcode.STORE: "store at {}: {}, {} bytes",
    Opcode.WITHIN: "guard {1} <= {0} <= {2}",
    Opcode.UNLIKE: "guard {} != {}",
    Opcode.JUMP: "jump to {}",
    Opcode.ALLOCATE: "{} = allocate {}",
    Opcode.ALLOCATE_OUTPUT: "{} = allocate {} for the caller",
    Opcode.RETAIN: "retain {}",
    Opcode.RELEASE: "release {}",
    Opcode.OUTPUT: "output {0} is at {2}",
    Opcode.EXTEND: "{0} = extend the cache at {2} from {3} to {5} rows",
    Opcode.OUTPUT_CACHE: "output {0} is the cache at {2}",
    Opcode.RETURN: "return",
    Opcode.FAIL: "if {}: {}",
    Opcode.REQUEST: "if {}: {}",
}


def program_lines(blocks: Sequence[Block]) -> Iterator[str]:
    """Yield the lines that `--program` prints for some blocks."""
    for block in sorted(blocks, key=lambda block: block.position):
        yield f"block at step {block.position}:"
        yield from (f"  {_line(instruction)}" for instruction in (*block.guards, *block.body))


def _line(instruction: Instruction) -> str:
    opcode, *operands = instruction
    texts = [_text(operand) for operand in operands]
    match instruction:
        case Opcode.LAUNCH, Kernel(name, _, nodes), *_:
            labels = ", ".join(label for label, _ in nodes[:3]) + ", ..." * (len(nodes) > 3)
            return f"launch {name}, {texts[1]} tasks ({' '.join(texts[3:])})  # {labels}"
        case Opcode.ADD, _, _, 0:
            return "{} = {}".format(*texts)
        case Opcode.WITHIN, _, low, high if low == high:
            return "guard {} == {}".format(*texts)
        case Opcode.FAIL | Opcode.REQUEST, 1, _:
            return texts[1]
    return _FORMS[Opcode(opcode)].format(*texts)


def _text(operand: Any) -> str:
    match operand:
        case Recipe(None, (place,)):
            return f"weight{place}"
        case Recipe(function, arguments):
            sources = [_text(each) for each in arguments if isinstance(each, Recipe)]
            return (
                f"{function.__name__}({', '.join(sources)})" if function and sources else "constant"
            )
        case Position(step):
            return f"step {step}"
        case InMemory(dtype, shape):
            return f"{dtype_name(dtype)}[{', '.join(map(written, shape))}]"
        case InRegisters(dtype, _, elements):
            return f"{dtype_name(dtype)}({', '.join(map(written, elements))})"
        case InWeights(recipe):
            return _text(recipe)
        case InPython():
            return "object"
        case HoldConstant(recipe, owner):
            return f"{owner} = {_text(recipe)}"
        case Fallback(node, reason):
            return f"run {node} in NumPy: {reason}"
        case RunFailure(message):
            before_cause = message.partition(f" failed: {CAUSE_MARK}")[0]
            return f"fail: {before_cause.replace(INTEGER_MARK, '?')}"
    return str(operand)
