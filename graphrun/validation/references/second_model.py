"""Another model as the reference, such as a quantized copy or the next version."""

from __future__ import annotations

from collections.abc import Mapping

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, LimitError, listing, located
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.ir import Graph, Value
from graphrun.model import Model, loaded
from graphrun.passes.interface import specialized
from graphrun.validation.case import Case, with_weights_in_memory
from graphrun.validation.compare.distance import converted
from graphrun.validation.compare.pairing import Ports
from graphrun.validation.references import Failure


class SecondModel:
    """`inputs` and `outputs` pair its own with those of the `first` model."""

    def __init__(self, model: Model, first: Model) -> None:
        self.model, self.name = model, loaded(model).origin or "the second model"
        self._graph = loaded(model).graph
        # An input that has gained a default is not lost.
        wanted = {*first.inputs, *model.inputs}
        inputs = {name: kind for name, kind in self._graph.input_types.items() if name in wanted}
        self.inputs = Ports("input", first.inputs, inputs)
        self.outputs = Ports("output", first.outputs, model.outputs)
        self._templates: dict[frozenset[str], Case] = {}

    def values(self, case: Case) -> Mapping[str, Value] | Failure:
        """Its outputs from its own engine, by the first model's names."""
        if isinstance(feeds := self.feeds(case), Failure):
            return feeds
        return self.renamed(self.model.run(feeds))

    def renamed(self, outputs: Mapping[str, Value]) -> dict[str, Value]:
        """Give its outputs the first model's names, and drop those that have none."""
        return {partner: outputs[name] for name, partner in self.outputs.partners.items()}

    def input_names(self, first: Case) -> dict[str, str]:
        """For each of its inputs that the sample gives, the first model's name."""
        optional = {name: name for name in self._graph.inputs if name in first.feeds}
        return optional | self.inputs.partners

    def feeds(self, first: Case) -> dict[str, Value] | Failure:
        """The first model's inputs as this one takes them, or why it cannot."""
        graph, names = self._graph, self.input_names(first)
        if added := [name for name in self.model.inputs if name not in names]:
            return Failure(f"needs the input {listing(added)}, which the first model lacks")
        given = {
            name: converted(first.feeds[partner], getattr(graph.types.get(name), "dtype", None))
            for name, partner in names.items()
        }
        try:
            return checked_feeds(graph, given)
        except LimitError:
            raise
        except GraphrunError as error:
            return Failure("does not take the first model's inputs", str(error).rstrip("."))

    def case(self, first: Case) -> Case | Failure:
        """The second model on the same inputs, for the numpy engine."""
        if isinstance(feeds := self.feeds(first), Failure):
            return feeds
        if (key := frozenset(feeds)) not in self._templates:
            with located(self.name):
                graph = specialized(self._graph_in_memory, self._graph.outputs, feeds)
            self._templates[key] = Case(graph, {})
        template = self._templates[key]
        return Case(template.graph, feeds, template=template)

    @cached_property
    def _graph_in_memory(self) -> Graph:
        return with_weights_in_memory(self._graph)
