"""Makes all of a program's blocks ahead of time, from the types of its inputs alone.

Blocks are made as for a live run, but for examples that `explorer.py` makes up. Their number can
grow with the product of the steps' cases. If so, a second, stepwise program is the fallback: it
has blocks for each step alone, so it grows only with the sum.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphrun.compiler.ahead.explorer import AheadBlock, Explorer
from graphrun.compiler.ahead.fallback import with_fallback
from graphrun.compiler.ahead.free_sizes import FreeSizes
from graphrun.compiler.ahead.samples import Sample
from graphrun.compiler.ahead.summary import split_guards
from graphrun.compiler.ahead.terms import Interval
from graphrun.compiler.lowering import Compiler
from graphrun.compiler.lowering.emitter import Emitter
from graphrun.compiler.program.blocks import Block, RunFailure
from graphrun.compiler.program.weights import WeightStore
from graphrun.compiler.target import Target
from graphrun.errors import GraphrunError
from graphrun.ir import Graph
from graphrun.ir.sizes import Generality
from graphrun.kernels.compile_pool import CompilePool
from graphrun.limits import collector_paused

_MOST_EXAMPLES, _MOST_LISTED = 4, 20


class AheadProgram(NamedTuple):
    """A whole program. Its `blocks` are in the order in which a run tries them.

    `examples` are shapes of the inputs that reach different blocks, the most usual first. Those
    `left_out` go to the fallback, and may be invalid. `gaps` describes the sizes, if any, that are
    valid but that the program refuses. `invalid` are the blocks that refuse the inputs for their
    sizes alone.
    """

    blocks: list[Block]
    examples: list[dict[str, tuple[int, ...]]]
    left_out: list[dict[str, tuple[int, ...]]]
    gaps: list[str]
    invalid: list[AheadBlock]


def all_blocks(
    graph: Graph,
    target: Target,
    weights: WeightStore,
    dims: Mapping[str, Interval],
    compile_pool: CompilePool | None = None,
    like: AheadProgram | None = None,
    caches: Mapping[str, int] | None = None,
) -> AheadProgram:
    """Compile a graph for all sizes, or those within `dims`. Raise if a step would need Python.

    `like` is the same graph's program for another CPU. It saves finding the invalid sizes again.
    Given `caches`, which are as in `FreeSizes`, it raises `NewCaches` on finding others.
    """
    inputs = FreeSizes(graph, dims, caches)
    with collector_paused(), np.errstate(over="ignore"):
        compiler = Compiler(graph, target, weights, compile_pool)
        explorer = Explorer(compiler, inputs)
        explorer.blocks[0] += like.invalid if like else []
        _explore(explorer)
        examples, last = _examples(explorer), explorer
        if explorer.needs_fallback:
            last = Explorer(compiler, inputs, is_stepwise=True)
            last.lowered |= explorer.lowered
            _explore(last)
    invalid = [
        each
        for each in explorer.blocks[0]
        if each.refusal and each.refusal.is_invalid
        if inputs.ranges.keys() >= set(each.summary.conditions.symbols)
    ]
    blocks, gaps = list(map(_finished, last.in_order())), _gaps(last)
    if last is not explorer:
        fast = [_finished(each) for each in explorer.in_order() if not each.refusal]
        blocks = with_fallback(explorer, fast, last, blocks)
    left_out = list(map(inputs.shapes, explorer.missed[:_MOST_EXAMPLES]))
    return AheadProgram(blocks, examples, left_out, gaps, invalid)


def _explore(explorer: Explorer) -> None:
    """Run the explorer. If a step cannot be compiled, look behind it too, and then raise."""
    while True:
        explorer.run()
        refused = {
            refusal.position: refusal.reason and f"{refusal.node}: {refusal.reason}"
            for _, blocks in sorted(explorer.blocks.items())
            for each in reversed(blocks)
            if (refusal := each.refusal) and not refusal.is_invalid
            if refusal.position not in explorer.lowered
            or (each.is_ordinary and not refusal.has_empty_input)
        }
        behind = {x.position: state for x, state in explorer.blocked[::-1] if x.position in refused}
        explorer.blocked.clear()
        if not behind:
            break
        for state in behind.values():
            explorer.reach(state)
    if reasons := [*explorer.inputs.refusals, *filter(None, refused.values())]:
        if (more := len(reasons) - _MOST_LISTED) > 0:
            reasons[_MOST_LISTED:] = [f"and {more} more"]
        raise GraphrunError(
            "these parts cannot be compiled, since they need Python:"
            + "".join(f"\n  {reason}" for reason in reasons)
            + "\nCut them off with --input or --output, or fix a size with --dim."
        )


def _finished(made: AheadBlock) -> Block:
    """Return a block to ship: if one of its steps cannot run, as one that only fails.

    A run may try many blocks, so each does its checks before it computes other sizes, and the
    last one that ran comes first. That must not be a general one, which would hide faster ones.
    """
    checks, others = split_guards(made.block.guards)
    if (refusal := made.refusal) is None:
        is_sticky = made.generality != Generality.GENERAL
        return made.block._replace(guards=(*checks, *others), is_sticky=is_sticky)
    if refusal.is_invalid:
        message = f"{refusal.node} does not take inputs of these sizes." if refusal.node else ""
    else:
        message = f"{refusal.node} has no compiled code for these sizes: {refusal.reason}."
    (emitter := Emitter()).fail(RunFailure(message or refusal.reason))
    return Block(made.block.position, tuple(checks), tuple(emitter.body))


def _examples(explorer: Explorer) -> list[dict[str, tuple[int, ...]]]:
    """Return usual shapes at which a run ends well, each with its 0s and 1s in other places."""
    made, inputs = explorer.in_order(), explorer.inputs
    finishing = [each for each in made if each.summary.target is None and not each.refusal]
    if not finishing and not explorer.missed:
        last = max((each.refusal for each in made if each.refusal), default=None)
        cause = f"{last.node}: {last.reason}".removeprefix(": ") if last else explorer.over_limit
        raise GraphrunError(
            f"no sizes were found for which it can be compiled. {cause.rstrip('.')}. "
            "If it takes only certain sizes, give them with --dim NAME=N."
        )
    samples = ({name: each.sample[name] for name in inputs.usual()} for each in finishing)
    distinct = sorted({str(sample): sample for sample in samples}.values(), key=inputs.rarity_of)
    kinds = list(map(inputs.kind_of, distinct))
    order = sorted(range(len(kinds)), key=lambda at: kinds[at] in kinds[:at])
    chosen = [distinct[at] for at in order[:_MOST_EXAMPLES]] or [inputs.usual()]
    return list(map(inputs.shapes, chosen))


def _gaps(explorer: Explorer) -> list[str]:
    """Describe the steps that lack a kernel for valid sizes, or that took no sizes at all."""

    def some_sizes(sample: Sample) -> str:
        # A step alone does not know which inputs lead to its sizes.
        described = "" if explorer.is_stepwise else explorer.inputs.described(sample)
        return f"some sizes, such as {described}" if described else "some sizes"

    gaps = {}
    for each in reversed(explorer.in_order()):
        if (refusal := each.refusal) is None or not refusal.node:
            continue
        if not refusal.is_invalid:
            sizes = some_sizes(each.sample)
        elif refusal.position not in explorer.lowered:
            sizes = "any of the sizes that were tried"
        else:
            continue
        gaps[refusal.position] = f"{refusal.node} has no code for {sizes}: {refusal.reason}"
    crowded = "a node needs too many variants, so some sizes have no code. Bound them with --dim"
    return [*gaps.values(), *[crowded] * bool(explorer.missed)]
