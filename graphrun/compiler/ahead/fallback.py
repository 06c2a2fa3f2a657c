"""Joins a fast program to the stepwise one that takes over where it has no block."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

from graphrun.compiler.ahead.attempts import MadeUpExample
from graphrun.compiler.ahead.explorer import Explorer
from graphrun.compiler.ahead.states import RunState
from graphrun.compiler.ahead.summary import summary_of
from graphrun.compiler.ahead.terms import TermValues
from graphrun.compiler.lowering.walk import Walk
from graphrun.compiler.program.blocks import Block, Instruction, Placement, Position
from graphrun.ir.sizes import Generality
from graphrun.kernels.opcodes import Opcode


def with_fallback(
    fast: Explorer, fast_blocks: Sequence[Block], stepwise: Explorer, blocks: Sequence[Block]
) -> list[Block]:
    """Return both programs as one, in which the stepwise positions come after the others.

    At a position that is known to lack blocks, a run converts its values and goes on stepwise.
    At any other it starts again. What it holds by then is freed when it ends.
    """
    start = len(fast.compiler.schedule.steps) + 1
    spare, restart = count(2 * start), (_jump(start),)
    joined = [*fast_blocks, *(_moved(block, start) for block in blocks)]
    for position in sorted({0, *filter(None, map(_target, fast_blocks))}):
        names = _convertible(stepwise, position) if position in fast.crowded else {}
        places = [position, *(next(spare) for _ in list(names)[1:]), start + position]
        for name, place, following in zip(names, places, places[1:], strict=False):
            joined += _conversions(fast, name, names[name], place, following)
        joined += [Block(place, (), restart) for place in places[:-1]]
    return joined


def _jump(position: int) -> Instruction:
    return Opcode.JUMP, Position(position)


def _target(block: Block) -> int | None:
    opcode, *operands = block.body[-1]
    return operands[0].step if opcode == Opcode.JUMP else None


def _moved(block: Block, by: int) -> Block:
    last = block.body[-1] if (target := _target(block)) is None else _jump(target + by)
    return block._replace(position=block.position + by, body=(*block.body[:-1], last))


def _convertible(stepwise: Explorer, position: int) -> dict[str, list[Placement]]:
    """Return the placements in which the stepwise program takes each value that steps have made.

    Values are converted one at a time, so there are none unless it takes all their combinations.
    """
    states, births = stepwise.states[position].values(), stepwise.compiler.schedule.births
    forms: dict[str, list[Placement]] = defaultdict(list)
    for state in states:
        for name, placement in state.placements.items():
            forms[name] += [placement] * (placement not in forms[name])
    is_free = sum(len(each) > 1 for each in forms.values()) <= 1
    is_free &= all(state.placements.keys() == forms.keys() for state in states)
    return {name: each for name, each in forms.items() if is_free and births[name] >= 0}


def _conversions(
    fast: Explorer, name: str, wanted: list[Placement], position: int, following: int
) -> Iterator[Block]:
    """Yield a block for each placement that the fast program gives a value, to a `wanted` one."""
    writers = {
        (type(placement), placement): each
        for each in fast.in_order()
        if not each.refusal and (placement := each.summary.writes.get(name)) is not None
    }
    for (_, placement), writer in writers.items():
        values = TermValues(writer.sample)
        sample = writer.sample | {
            x: int(values[term]) for x, term in writer.summary.assigns.items()
        }
        state = RunState(position, {name: placement}, {}, [sample])
        example = MadeUpExample(fast.inputs, state, sample, Generality.STEPWISE)
        block = _Conversion(fast, example, name, following).block()
        if summary_of(block, fast.inputs.aliases).writes[name] in wanted:
            yield block


class _Conversion(Walk):
    """Builds a block that runs no step, and leaves one value as a stepwise block would."""

    def __init__(self, fast: Explorer, example: MadeUpExample, name: str, following: int) -> None:
        super().__init__(fast.compiler, example.state.position, example)
        self._name, self._following = name, following

    def _walk(self) -> int:
        self._made[self._name], self._taken[self._name] = self._value(self._name), None
        self._leave()
        return self._following
