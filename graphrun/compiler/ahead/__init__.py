"""Makes all of a program's blocks ahead of time, from the types of its inputs alone.

Blocks are made as for a live run, but for examples that `explorer.py` makes up.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphrun.compiler.ahead.explorer import AheadBlock, Explorer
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
from graphrun.kernels.compile_pool import CompilePool
from graphrun.limits import collector_paused

# A step must have a kernel for sizes up to this rarity, unless an input is empty.
_ORDINARY = 1.0
_MOST_EXAMPLES, _MOST_LISTED = 4, 20


class AheadProgram(NamedTuple):
    """A whole program. Its `blocks` are in the order in which a run tries them.

    `examples` are shapes of the inputs that reach different blocks, the most usual first. `gaps`
    describes the sizes, if any, that are valid but that the program refuses. `invalid` are
    the blocks that refuse the inputs for their sizes alone.
    """

    blocks: list[Block]
    examples: list[dict[str, tuple[int, ...]]]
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
        explorer = Explorer(Compiler(graph, target, weights, compile_pool), inputs)
        explorer.blocks[0] += like.invalid if like else []
        _explore(explorer, inputs)
    made = [each for blocks in explorer.blocks.values() for each in blocks]
    made.sort(key=lambda each: (each.block.position, each.refusal is not None))
    invalid = [
        each
        for each in explorer.blocks[0]
        if each.refusal and each.refusal.is_invalid
        if inputs.ranges.keys() >= set(each.summary.conditions.symbols)
    ]
    finishing = [each for each in made if each.summary.target is None and not each.refusal]
    if not finishing:
        last = max((each.refusal for each in made if each.refusal), default=None)
        cause = f" {last.node or 'It'} fails: {last.reason.rstrip('.')}." if last else ""
        raise GraphrunError(f"no sizes were found for which it runs.{cause} Try --dim NAME=N.")
    examples, gaps = _examples(finishing, inputs), _gaps(made, explorer.missed, inputs)
    return AheadProgram(list(map(_finished, made)), examples, gaps, invalid)


def _explore(explorer: Explorer, inputs: FreeSizes) -> None:
    """Run the explorer. If a step cannot be compiled, look behind it too, and then raise."""
    while True:
        explorer.run()
        refused = {
            refusal.position: refusal.reason and f"{refusal.node}: {refusal.reason}"
            for _, blocks in sorted(explorer.blocks.items())
            for each in reversed(blocks)
            if (refusal := each.refusal) and not refusal.is_invalid
            if refusal.position not in explorer.lowered
            or (each.rarity <= _ORDINARY and not refusal.has_empty_input)
        }
        behind = {x.position: state for x, state in explorer.blocked[::-1] if x.position in refused}
        explorer.blocked.clear()
        if not behind:
            break
        for state in behind.values():
            explorer.reach(state)
    if reasons := [*inputs.refusals, *filter(None, refused.values())]:
        if (more := len(reasons) - _MOST_LISTED) > 0:
            reasons[_MOST_LISTED:] = [f"and {more} more"]
        raise GraphrunError(
            "these parts cannot be compiled, since they need Python:"
            + "".join(f"\n  {reason}" for reason in reasons)
            + "\nCut them off with --input or --output, or fix a size with --dim."
        )


def _finished(made: AheadBlock) -> Block:
    """Return a block to ship: if one of its steps cannot run, as one that only fails.

    A run may try many blocks, so each does its checks before it computes other sizes.
    """
    checks, others = split_guards(made.block.guards)
    if (refusal := made.refusal) is None:
        return made.block._replace(guards=(*checks, *others))
    if refusal.is_invalid:
        message = f"{refusal.node} does not take inputs of these sizes." if refusal.node else ""
    else:
        message = f"{refusal.node} has no compiled code for these sizes: {refusal.reason}."
    (emitter := Emitter()).fail(RunFailure(message or refusal.reason))
    return Block(made.block.position, tuple(checks), tuple(emitter.body))


def _examples(finishing: list[AheadBlock], inputs: FreeSizes) -> list[dict[str, tuple[int, ...]]]:
    """Return usual shapes at which a run ends well, each with its 0s and 1s in other places."""
    samples = ({name: each.sample[name] for name in inputs.usual()} for each in finishing)
    distinct = sorted({str(sample): sample for sample in samples}.values(), key=inputs.rarity_of)
    kinds = list(map(inputs.kind_of, distinct))
    order = sorted(range(len(kinds)), key=lambda at: kinds[at] in kinds[:at])
    return [inputs.shapes(distinct[at]) for at in order[:_MOST_EXAMPLES]]


def _gaps(made: list[AheadBlock], missed: list[Sample], inputs: FreeSizes) -> list[str]:
    gaps = {
        each.refusal.position: f"{each.refusal.node} has no code for some sizes, such as "
        f"{inputs.described(each.sample) or 'some that come from data'}: {each.refusal.reason}"
        for each in reversed(made)
        if each.refusal and not each.refusal.is_invalid
    }
    crowded = [
        f"it needs too many variants, so some sizes have no code, such as {inputs.described(x)}. "
        "Fix or bound the sizes with --dim"
        for x in missed[:1]
    ]
    return [*gaps.values(), *crowded]
