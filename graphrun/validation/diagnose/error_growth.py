"""Measure the error along the graph in a run of the whole model that differs.

Such a run's nodes all agree when run alone, so their errors say nothing about it.
"""

from __future__ import annotations

from graphrun.errors import tolerating_failure
from graphrun.ir import Node, Value, pruned
from graphrun.ops import is_random
from graphrun.validation.case import Case, constant_values, downstream
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.diagnose.evidence import Fault
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import Deployer
from graphrun.validation.report.table import Table

_MOST_VALUES = 64


def measure_error_growth(case: Case, fault: Fault, deployer: Deployer, table: Table) -> None:
    """Replace the table's accumulated errors with those of the run that shows the fault."""
    for row in table.rows:
        row.accumulated_error = None
    if isinstance(fault.theirs, Failure):
        return
    errors = _errors(fault.case, fault.ours, fault.theirs)
    with tolerating_failure():
        exposed = _with_inner_outputs(case, fault)
        theirs = deployer.run(exposed, fault.setting)
        if not isinstance(theirs, Failure):
            along = _errors(exposed, exposed.outputs, theirs)
            # The added outputs may have kept an optimizer from making its mistake.
            if max(along.values(), default=0) >= max(errors.values(), default=0) / 10:
                errors |= along
    for node, error in errors.items():
        table[node].accumulated_error = error


def _with_inner_outputs(case: Case, fault: Fault) -> Case:
    """The case with values along the graph as outputs, but none from inside the fault."""
    graph = case.graph
    hidden = {name for node in fault.nodes for name in node.outputs} | constant_values(graph)
    hidden.update(downstream(graph, lambda node: is_random(node, graph.constants)))
    names = [name for name in graph.producers if name not in hidden]
    chosen = names[:: len(names) // _MOST_VALUES + 1]
    ends = [name for name in fault.case.graph.outputs if name in graph.producers]
    return Case(pruned(graph, tuple(dict.fromkeys((*graph.outputs, *ends, *chosen)))), case.feeds)


def _errors(case: Case, ours: list[Value], theirs: list[Value]) -> dict[Node, float]:
    """For each node that makes an output, the relative error of its worst one."""
    errors: dict[Node, float] = {}
    for name, right, other in zip(case.graph.outputs, ours, theirs, strict=True):
        if node := case.graph.producers.get(name):
            errors[node] = max(errors.get(node, 0), relative_error(right, other))
    return errors
