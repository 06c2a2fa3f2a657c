"""Choose the order of axes in which each region of order-free ops needs the fewest transposes."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

from graphrun.ir import Node
from graphrun.limits import check_deadline
from graphrun.passes.transposes.axes import QUANTIZING, Axes, AxisUse, axis_use, ports, restricted
from graphrun.passes.transposes.layouts import Layouts, identity, inverse

Region: TypeAlias = Mapping[Node, AxisUse]
# The nodes that are to work on transposed tensors, by their first outputs.
Plan: TypeAlias = dict[str, tuple[AxisUse, Axes]]


def planned(layouts: Layouts, regions: Iterable[Region]) -> Plan:
    """Pick each region's axis order. Of two neighbours one moves, as each counts on the other."""
    plan: Plan = {}
    taken: set[str] = set()
    for region in regions:
        check_deadline()
        values = {name: axes for node, use in region.items() for name, axes in ports(node, use)}
        values = {name: axes for name, axes in values.items() if not layouts.is_weight(name)}
        border = {*values, *(x for name in values for x, _ in _neighbours(layouts, name))}
        rank = next(iter(region.values())).rank
        perms = [p for name in values for _, p in _neighbours(layouts, name) if len(p) == rank]
        choices = dict.fromkeys([identity(rank), *perms])
        best = min(choices, key=partial(_score, layouts, region, values))
        if best != identity(rank) and taken.isdisjoint(border):
            taken |= border
            plan |= {node.outputs[0]: (use, best) for node, use in region.items()}
    return plan


def lone_quantizers(layouts: Layouts) -> Iterator[Region]:
    """Each quantizing node as its own region, so that a transpose can move onto the integers."""
    for node in layouts.graph.nodes:
        if node.full_op in QUANTIZING and (
            use := axis_use(node, layouts.shapes, layouts.constants)
        ):
            yield {node: use}


def connected_regions(layouts: Layouts) -> Iterator[Region]:
    """Order-free nodes, grouped by the tensors of full rank that they share."""
    uses, links = {}, {}
    users: dict[str, list[Node]] = {}
    for node in layouts.graph.nodes:
        use = axis_use(node, layouts.shapes, layouts.constants)
        if use and not layouts.is_weight(node.outputs[0]):
            whole = (name for name, axes in ports(node, use) if len(axes) == use.rank)
            uses[node], links[node] = use, [name for name in whole if not layouts.is_weight(name)]
            for name in links[node]:
                users.setdefault(name, []).append(node)
    for first in list(uses):
        region, reached = {}, [first]
        while reached:
            if (node := reached.pop()) in uses:
                region[node] = uses.pop(node)
                reached += [user for name in links[node] for user in users.pop(name, ())]
        if region:
            yield region


def _neighbours(layouts: Layouts, name: str) -> Iterator[tuple[str, Axes]]:
    """The values that are `name` transposed, and how."""
    producer = layouts.graph.producers.get(name)
    if producer and (perm := layouts.perm(producer)):
        yield producer.inputs[0], inverse(perm)
    for reader in layouts.graph.consumers.get(name, ()):
        if perm := layouts.perm(reader):
            yield reader.outputs[0], perm


def _score(
    layouts: Layouts, region: Region, values: Mapping[str, Axes], perm: Axes
) -> tuple[int, int]:
    """Rank an axis order by cost. On a tie transposes go last, so activations stay by Convs."""
    costs = {n: _cost(layouts, region, n, restricted(perm, axes)) for n, axes in values.items()}
    entries = (name for name in values if layouts.graph.producers.get(name) not in region)
    return sum(costs.values()), sum(costs[name] for name in entries)


def _cost(layouts: Layouts, region: Region, name: str, inside: Axes) -> int:
    """The cost of giving each reader of `name` its order, if the region has the order `inside`."""
    graph, as_is = layouts.graph, identity(len(inside))
    producer = graph.producers.get(name)
    have = inside if producer in region else inverse(layouts.perm(producer) or as_is)
    wanted = {as_is} if name in graph.outputs else set()
    for reader in graph.consumers.get(name, ()):
        if reader.full_op != "Shape":
            wanted.add(inside if reader in region else layouts.perm(reader) or as_is)
    return sum(layouts.cost(name, have, want) for want in wanted)
