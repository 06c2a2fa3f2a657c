"""No rule changes a result, at any size. Each must have applied somewhere for that to be shown."""

import pkgutil
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module

from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun.compiler.fusion import fused
from graphrun.compiler.fusion.nodes import BoundOps, FusionContext, leaves
from graphrun.compiler.fusion.scans import with_scans_vectorized
from graphrun.compiler.lowering.rules import takes_epilogue
from graphrun.export.repairs import repaired
from graphrun.importers.pytorch import layers
from graphrun.inference import Scope
from graphrun.ir import sorted_graph
from graphrun.ir.names import Names
from graphrun.ir.sizes import bounds, evaluated, expression
from graphrun.passes.optimize import optimized
from graphrun.passes.sequences import STATIC_SEQUENCES
from graphrun.passes.simplify import simplified
from graphrun.passes.transposes import without_transposes
from graphrun.passes.widen import widened
from graphrun.rewrite import Rule, rewrite
from graphrun.rewrite.basic import fold_rules
from tests.export.support import assert_all_close
from tests.rewrite.random_graphs import DECLARED, LINES, feeds_for, graph_with, run

# The packages whose rules keep a graph's results. Those that change them on purpose, to resize or
# quantize a model, are held to the results that they should give in their own tests.
PACKAGES = ["rewrite", "passes", "export", "compiler.fusion", "importers"]
CHANGING = "graphrun.passes.resizing"


def fused_and_opened(graph):
    """What the compiler runs if every fused node declines. `test_fusion.py` runs the kernels."""
    graph, bound = simplified(graph), BoundOps()
    context = FusionContext(
        dict(graph.constants), Names(graph.all_names()), partial(takes_epilogue, bound), bound
    )
    nodes = fused(graph.nodes, graph.outputs, context)
    opened = tuple(leaf for node in nodes for leaf in leaves(node))
    return replace(graph, nodes=opened, constants=context.constants)


def cancelled(graph):
    return without_transposes(simplified(graph))


def with_pytorch_layers(graph):
    return rewrite(graph, [*layers.BEFORE_OPTIMIZING, *layers.AFTER_OPTIMIZING])


PASSES = [optimized, cancelled, repaired, partial(widened, exact=True), fused_and_opened]
PASSES += [with_scans_vectorized, with_pytorch_layers]
PASSES += [partial(rewrite, rules=[*fold_rules(), *STATIC_SEQUENCES])]


def check_inference(graph, all_feeds):
    """Rules rest on it: each size, and each element of a shape, must be what its formula says."""
    scope = Scope(trusts_declared=False).learn(graph)
    names = (*graph.inputs, *graph.producers)
    for feeds in all_feeds:
        symbols = {}
        for name, value in zip(names, run(replace(graph, outputs=names), feeds), strict=True):
            shape, sizes = scope.shape(name), scope.sizes(name)
            pairs = [] if shape is None else list(zip(shape, value.shape, strict=True))
            pairs += zip(sizes.elements.flat, value.flat, strict=True) if sizes else ()
            for size, actual in (pair for pair in pairs if pair[0] is not None):
                if isinstance(formula := expression(size), str):
                    symbols.setdefault(formula, int(actual))
                with suppress(KeyError):  # It holds a symbol that is no axis's size.
                    assert evaluated(formula, symbols.__getitem__) == actual, (name, size)
                assert bounds(size)[0] <= actual


def check(graph):
    cases = [(feeds, wanted) for feeds in feeds_for(graph) if (wanted := run(graph, feeds))]
    check_inference(graph, [feeds for feeds, _ in cases])
    for rewritten in PASSES:
        result = rewritten(graph)
        assert (result.inputs, result.outputs) == (graph.inputs, graph.outputs)
        sorted_graph(result)  # Each value is defined, and only once.
        if rewritten is optimized:
            assert len(list(result.all_nodes())) <= len(list(graph.all_nodes()))
        for feeds, wanted in cases if result is not graph else ():
            got = run(result, feeds)
            assert got, (rewritten, {name: x.shape for name, x in feeds.items()})
            assert_all_close(got, wanted, 1e-3, 1e-3)


def declared_rules():
    found = set()
    for package in (import_module(f"graphrun.{name}") for name in PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.startswith(CHANGING):
                members = vars(import_module(module.name)).values()
                found |= {each.name for each in members if isinstance(each, Rule)}
    return found


def test_every_rule_applies_somewhere_and_changes_no_result(monkeypatch):
    applied = Counter()
    monkeypatch.setattr(
        Rule, "report", lambda rule, _, why: applied.update([rule.name] * (not why))
    )
    rng = random.Random(0)
    for step in LINES:
        check(graph_with([step], "n, m, 4"))
        check(graph_with([step, rng.choice(LINES)], "n, 4, 4"))
    assert len(declared_rules()) > 40
    assert declared_rules() - applied.keys() == set()


@settings(max_examples=settings().max_examples * 2)
@given(
    st.lists(st.sampled_from(LINES), min_size=3, max_size=9),
    st.sampled_from([*DECLARED, "2, 4, 4"]),
    st.integers(0, 9),
)
def test_rules_change_no_result_together(steps, declared, shown):
    check(graph_with(steps, declared, shown))
