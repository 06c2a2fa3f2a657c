"""Give a model's inputs other sizes than those that it was exported with.

An exporter builds a fixed size into the nodes as well. The `rules` make those nodes follow their
inputs. They have to guess where a size went, so the result is then run, to check it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from graphrun.formats.inputs.dimensions import is_batch
from graphrun.inference import Scope
from graphrun.ir import Graph, Program, TensorType, Type, pruned
from graphrun.ops import unknown_nodes
from graphrun.passes.inline import inlined
from graphrun.passes.resizing.changes import AxisChange, with_sizes
from graphrun.passes.resizing.checking import check_new_sizes
from graphrun.passes.resizing.rules import RULES, SizeTracker
from graphrun.rewrite import rewrite


def with_input_types(program: Program, types: Mapping[str, Type]) -> Program:
    """`program` with these types for its inputs. An error if it is wrong at their new sizes."""
    changes = list(_changes(program.graph, types))
    if not changes:
        return replace(
            program, graph=replace(program.graph, types={**program.graph.types, **types})
        )
    original = inlined(program)
    bare = original.map_graphs(_without_sizes)
    inputs = {name: kind for name, kind in original.input_types.items() if kind}
    bare = replace(bare, types={**bare.types, **inputs, **types})
    tracker = SizeTracker({each.symbol: each.old for each in changes})
    rules = [rule.given(tracker=tracker) for rule in RULES]
    symbolic = with_sizes(bare, {each: each.symbol for each in changes})
    resized = rewrite(symbolic, rules, keep_values=True, scope=Scope(nominal=True))
    resized = pruned(replace(resized, types=bare.types))
    if not unknown_nodes(original):  # Such a model can be looked at, but not run or exported.
        check_new_sizes(original, resized, changes)
    return replace(program, graph=resized, functions=())


def _changes(graph: Graph, types: Mapping[str, Type]) -> Iterator[AxisChange]:
    for name, kind in types.items():
        old_shape = getattr(graph.types.get(name), "shape", None) or ()
        new_shape = getattr(kind, "shape", None) or ()
        for axis, (old, new) in enumerate(zip(old_shape, new_shape, strict=False)):
            if isinstance(old, int) and old != new:
                is_samples = "batch" in str(new).lower() or (old == 1 and is_batch(kind, axis))
                yield AxisChange(name, axis, old, new, is_samples and old > 0)


def _without_sizes(graph: Graph) -> Graph:
    """The sizes that the file declares no longer hold."""
    types = {
        name: replace(kind, shape=(None,) * len(kind.shape))
        if isinstance(kind, TensorType) and kind.shape
        else kind
        for name, kind in graph.types.items()
        if name in graph.inputs or name in graph.outputs
    }
    return replace(graph, types=types)
