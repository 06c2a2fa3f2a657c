"""Carry out a plan. A Transpose is only noted, until a node needs its result as it is."""

from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.ir import Graph, Node, Tensor, pruned
from graphrun.ir.names import Names
from graphrun.limits import check_deadline
from graphrun.passes.transposes.layouts import Layouts, identity, inverse
from graphrun.passes.transposes.regions import Plan
from graphrun.passes.transposes.rules import Axes, Rule, restricted


class Rewriter:
    def __init__(self, layouts: Layouts, names: Names) -> None:
        self._layouts, self._shapes, self._names = layouts, layouts.shapes, names
        self._nodes: list[Node] = []
        self._constants = dict(layouts.graph.constants)
        # Values that are another one transposed, and the transpositions that have been made.
        self._views: dict[str, tuple[str, Axes]] = {}
        self._made: dict[tuple[str, Axes], str] = {}
        self._spelt_out: set[str] = set()

    def rewritten(self, plan: Plan) -> Graph:
        graph = self._layouts.graph
        for node in graph.nodes:
            check_deadline()
            if perm := self._layouts.perm(node):
                self._views[node.outputs[0]] = self._view(node.inputs[0], perm)
            elif node in plan:
                self._add_moved(node, *plan[node])
            elif node.full_op == "Shape" and node.reads and node.inputs[0] in self._views:
                self._add_shape(node)
            else:
                for body in node.subgraphs.values():
                    self._spell_out(body.captures)
                self._nodes.append(replace(node, inputs=tuple(map(self._as_is, node.inputs))))
        self._spell_out(graph.outputs)
        return pruned(replace(graph, nodes=tuple(self._nodes), constants=self._constants))

    def _view(self, name: str, perm: Axes) -> tuple[str, Axes]:
        base, first = self._views.get(name, (name, identity(len(perm))))
        return base, tuple(first[axis] for axis in perm)

    def _as_is(self, name: str) -> str:
        if name not in self._views:
            return name
        return self._transposed(name, identity(len(self._shapes[name])))

    def _spell_out(self, names: tuple[str, ...]) -> None:
        """Make values under their own names, for readers that cannot be pointed elsewhere."""
        for name in names:
            if (made := self._as_is(name)) != name and name not in self._spelt_out:
                self._spelt_out.add(name)
                self._nodes.append(Node("Identity", (made,), (name,)))

    def _transposed(self, name: str, perm: Axes) -> str:
        base, total = view = self._view(name, perm)
        if total == identity(len(perm)):
            return base
        if view not in self._made:
            made = self._made[view] = (
                name if perm == identity(len(perm)) else self._twin(name, perm)
            )
            if self._layouts.is_weight(base):
                self._add_weight(made, base, total, len(perm))
            else:
                self._nodes.append(Node("Transpose", (base,), (made,), {"perm": total}))
        return self._made[view]

    def _twin(self, name: str, perm: Axes) -> str:
        twin = self._names.fresh(f"{name}/transposed")
        self._shapes[twin] = tuple(self._shapes[name][axis] for axis in perm)
        self._layouts.itemsizes[twin] = self._layouts.itemsizes.get(name, 4)
        return twin

    def _add_weight(self, made: str, name: str, perm: Axes, rank: int) -> None:
        """`made` is the weight `name`, with axes of size 1 in front up to `rank`, transposed."""
        decoder = self._layouts.decoder(name)
        stored = self._layouts.constants[decoder.inputs[0] if decoder else name]
        value = stored.reshape((1,) * (rank - stored.ndim) + stored.shape).transpose(perm)
        self._shapes[made] = value.shape
        if decoder is None:
            self._constants[made] = value
            return
        attributes = dict(decoder.attributes)
        if decoder.op != "Cast" and self._layouts.constants[decoder.inputs[1]].size > 1:
            axis = attributes.get("axis", 1) % stored.ndim + rank - stored.ndim
            attributes["axis"] = perm.index(axis)
        inputs = (self._constant(f"{decoder.inputs[0]}/transposed", value), *decoder.inputs[1:])
        self._nodes.append(
            replace(decoder, inputs=inputs, outputs=(made,), attributes=attributes, name="")
        )

    def _constant(self, stem: str, value: Tensor) -> str:
        name = self._names.fresh(stem)
        value.flags.writeable = False
        self._constants[name], self._shapes[name] = value, value.shape
        return name

    def _add_moved(self, node: Node, rule: Rule, perm: Axes) -> None:
        inputs: dict[int, str] = {}
        for at, name in enumerate(node.inputs):
            if at not in rule.inputs:
                inputs[at] = self._as_is(name)
            elif rule.broadcasts and len(rule.inputs[at]) < rule.rank:
                inputs[at] = self._broadcast(name, perm, rule.inputs[at])
            else:
                inputs[at] = self._transposed(name, restricted(perm, rule.inputs[at]))
        attributes: dict[str, Any] = dict(node.attributes)
        for key, value in rule.settings(perm).items():
            if isinstance(key, str):
                attributes[key] = tuple(value.tolist()) if value.ndim else int(value)
            else:
                # Slice wants its axes in the type of its starts.
                old = self._layouts.constants.get((*node.inputs, "", "")[key] or node.inputs[1])
                value = value.astype(old.dtype if old is not None else np.int64)
                inputs[key] = self._constant(f"{node.label}/axes", value)
        outputs, kept = node.outputs, restricted(perm, rule.output)
        if kept != identity(len(kept)):
            outputs = tuple(self._twin(name, kept) for name in node.outputs)
            pairs = zip(node.outputs, outputs, strict=True)
            self._views |= {name: (twin, inverse(kept)) for name, twin in pairs}
        listed = tuple(inputs.get(at, "") for at in range(max(inputs) + 1))
        self._nodes.append(replace(node, inputs=listed, outputs=outputs, attributes=attributes))

    def _broadcast(self, name: str, perm: Axes, axes: Axes) -> str:
        """An operand that has only the last `axes`, lined up with the others again."""
        made = self._names.fresh(f"{name}/transposed")
        if self._layouts.is_weight(name):
            self._add_weight(made, name, perm, len(perm))
            return made
        shape = (1,) * (len(perm) - len(axes)) + self._shapes[name]
        self._shapes[made] = tuple(shape[axis] for axis in perm)
        added = np.array([at for at, axis in enumerate(perm) if axis not in axes], np.int64)
        inputs = self._transposed(name, restricted(perm, axes)), self._constant("axes", added)
        self._nodes.append(Node("Unsqueeze", inputs, (made,)))
        return made

    def _add_shape(self, node: Node) -> None:
        base, perm = self._views[node.inputs[0]]
        chosen = np.array(perm[node.attributes.get("start") : node.attributes.get("end")], np.int64)
        whole = self._names.fresh(f"{base}/shape")
        self._nodes.append(Node("Shape", (base,), (whole,), name=node.name))
        self._nodes.append(Node("Gather", (whole, self._constant("axes", chosen)), node.outputs))
