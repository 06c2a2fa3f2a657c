"""Another model as the reference, such as a quantized copy. It runs on the numpy engine."""

from __future__ import annotations

from collections.abc import Mapping

from graphrun.errors import located
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.ir import Graph, Value
from graphrun.model.contents import Loaded
from graphrun.passes.interface import specialized
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import converted
from graphrun.validation.compare.pairing import matched


class SecondModel:
    """`inputs` and `outputs` map its own names to the first model's."""

    def __init__(self, source: Loaded, first: Graph) -> None:
        self.name, self.graph = source.origin or "the second model", source.graph
        self.inputs = matched("inputs", first.required_inputs, self.graph.required_inputs)
        self.outputs = matched("outputs", first.outputs, self.graph.outputs)

    def values(self, case: Case) -> Mapping[str, Value]:
        own = self.case(case)
        with located(self.name):
            outputs = dict(zip(own.graph.outputs, own.outputs, strict=True))
        return {partner: outputs[name] for name, partner in self.outputs.items()}

    def case(self, first: Case) -> Case:
        """The second model on the same inputs."""
        graph = self.graph
        names = self.inputs | {name: name for name in graph.inputs if name in first.feeds}
        given = {
            name: converted(first.feeds[partner], getattr(graph.types.get(name), "dtype", None))
            for name, partner in names.items()
        }
        with located(self.name):
            feeds = checked_feeds(graph, given)
            return Case(specialized(graph, graph.outputs, feeds), feeds)
