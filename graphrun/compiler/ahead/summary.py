"""What a block asks of sizes and what it hands on, read from its instructions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphrun.compiler.ahead.terms import (
    FAR,
    OPERATIONS,
    Interval,
    Intervals,
    Term,
    TermValues,
    combined,
    difference,
    overlap,
    symbols_of,
)
from graphrun.compiler.program.blocks import Block, Instruction, Placement, Position
from graphrun.kernels.opcodes import Opcode
from graphrun.limits import MOST_THREADS

THREADS = "$threads"
_PLACEMENT = ".placement"


class Conditions(NamedTuple):
    """Ranges in which terms lie, and single values that they do not have."""

    ranges: dict[Term, Interval]
    excluded: list[tuple[Term, int]]

    @property
    def symbols(self) -> list[str]:
        terms = [*self.ranges, *(term for term, _ in self.excluded)]
        return sorted({symbol for term in terms for symbol in symbols_of(term)})

    def hold(self, values: TermValues) -> Any:
        """Return whether all hold, for each of the samples."""
        holds: Any = True
        for term, interval in self.ranges.items():
            holds = holds & values.within(term, interval)
        for term, value in self.excluded:
            holds = holds & ~values.within(term, (value, value))
        return holds

    def beyond(self, known: Mapping[Term, Interval]) -> Conditions:
        """Return those that do not follow from some known ranges."""
        bounds = Intervals(known)
        return Conditions(
            {x: ends for x, ends in self.ranges.items() if overlap(bounds[x], ends) != bounds[x]},
            [(x, value) for x, value in self.excluded if bounds[x][0] <= value <= bounds[x][1]],
        )

    def narrow(self, term: Term, interval: Interval) -> None:
        self.ranges[term] = overlap(self.ranges.get(term, interval), interval)


@dataclass(eq=False)
class BlockSummary:
    """A block `reads` values in these placements, if its `conditions` hold.

    It `writes` others, `assigns` symbols, and goes on at `target` unless it ends the run.
    """

    reads: dict[str, Placement] = field(default_factory=dict)
    conditions: Conditions = field(default_factory=lambda: Conditions({}, []))
    writes: dict[str, Placement] = field(default_factory=dict)
    assigns: dict[str, Term] = field(default_factory=dict)
    target: int | None = None


def summary_of(block: Block, aliases: Mapping[str, Term]) -> BlockSummary:
    """Read a block. `aliases` has what stands for each input's size: a symbol, or a number."""
    summary, registers = BlockSummary(), dict(aliases)
    conditions, divisors = summary.conditions, dict[Term, None]()

    def term(operand: Any) -> Term:
        return registers.get(operand, operand)

    for opcode, first, *rest in block.guards:
        if opcode in OPERATIONS:
            registers[first] = combined(opcode, *map(term, rest))
            divisors |= {term(rest[1]): None} if opcode == Opcode.DIVIDE else {}
        elif opcode == Opcode.UNLIKE:
            conditions.excluded.append((term(first), rest[0]))
        elif opcode == Opcode.WITHIN and str(first).endswith(_PLACEMENT):
            summary.reads[first.removesuffix(_PLACEMENT)] = rest[0]
        elif opcode == Opcode.WITHIN and isinstance(rest[0], int):
            conditions.narrow(term(first), (max(rest[0], -FAR), min(rest[1], FAR)))
        elif opcode == Opcode.WITHIN and term(first) != term(rest[0]):  # Two axes of one name.
            conditions.narrow(difference(term(first), term(rest[0])), (0, 0))
    intervals = Intervals({THREADS: (1, MOST_THREADS), **conditions.ranges})
    for divisor in divisors:
        if intervals[divisor][0] < 1:
            conditions.narrow(divisor, (1, FAR))
    for opcode, *operands in block.body:
        if opcode == Opcode.JUMP and isinstance(operands[0], Position):
            summary.target = operands[0].step
        elif opcode == Opcode.ADD and (name := operands[0]).endswith(_PLACEMENT):
            summary.writes[name.removesuffix(_PLACEMENT)] = operands[1]
        elif opcode == Opcode.ADD and name[0] not in "%$" and _is_symbol(name):
            summary.assigns[name] = term(operands[1])
    return summary


def _is_symbol(register: str) -> bool:
    return not register.endswith((".address", ".owner"))


def split_guards(guards: Sequence[Instruction]) -> tuple[list[Instruction], list[Instruction]]:
    """Return the checks with the sizes that they look at, and the other sizes, both in order."""
    checks, others, needed = list[Instruction](), list[Instruction](), set[str]()
    for instruction in reversed(guards):
        opcode, *operands = instruction
        if opcode in (Opcode.WITHIN, Opcode.UNLIKE) or operands[0] in needed:
            checks.append(instruction)
            needed.update(each for each in operands if isinstance(each, str))
        else:
            others.append(instruction)
    return checks[::-1], others[::-1]
