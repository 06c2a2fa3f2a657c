"""Run the source and its quantized copies, and compare them in each runtime.

Runtimes have integer kernels that round in their own ways, and draw their own random numbers. So
each copy is compared with the source in the same runtime.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import TypeAlias

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, LimitError, located, require
from graphrun.ir import Graph, Program, Value
from graphrun.model import Model, loaded
from graphrun.passes.seeding import seeded
from graphrun.quantizer.bounds import Metric
from graphrun.quantizer.comparison import OutputComparison
from graphrun.quantizer.outputs import ComparedOutput, scores_behind_labels
from graphrun.quantizer.samples import SampleBatch
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import run_in_onnxruntime
from graphrun.validation.references.process import MissingRuntimeError

ONNXRUNTIME, EXACT = "onnxruntime", "exact"
RUNTIME_NAMES = {
    "compiled": "the compiled engine",
    "numpy": "the numpy engine",
    EXACT: "the compiled engine with --exact",
    ONNXRUNTIME: "onnxruntime",
}
NOT_INSTALLED = Failure("is not installed")

NamedValues: TypeAlias = dict[str, Value]


class Runtimes:
    """`program` is the prepared copy of `source`. `failures` holds each runtime's latest one."""

    def __init__(self, source: Model, program: Program) -> None:
        self.engine, self._settings, self._program = source.engine, source, program
        graph = loaded(source).graph
        is_same = (with_seeds := seeded(graph)) is graph
        program_with_seeds = replace(loaded(source).program, graph=with_seeds, functions=())
        self.source = source if is_same else self._like_source(program_with_seeds)
        self.internal = tuple(
            x for x in scores_behind_labels(program.graph) if x not in graph.outputs
        )
        self.failures: dict[str, Failure] = {}
        self._references: dict[tuple[bool, int], tuple[object, NamedValues]] = {}

    def model(self, graph: Graph, runtime: str = "") -> Model:
        """A model of `graph`, with the source's settings."""
        opsets = {node.domain: node.opset for node in graph.all_nodes()} | {**self._program.opsets}
        return self._like_source(
            replace(self._program, graph=graph, opsets=opsets), runtime == EXACT
        )

    def references(self, runtime: str, batches: Sequence[SampleBatch]) -> list[NamedValues]:
        """What the source gives. Where onnxruntime fails on it, that is nothing."""
        is_ours = runtime != ONNXRUNTIME
        new = [batch for batch in batches if (is_ours, id(batch.feeds)) not in self._references]
        if not is_ours and self.source is not self._settings:
            new = list(batches)  # Its random numbers depend on the runs before.
        results = map(self._reference, new) if is_ours else self._in_onnxruntime(self.source, new)
        for batch, values in zip(new, results, strict=True):
            self._references[is_ours, id(batch.feeds)] = batch.feeds, values
        return [self._references[is_ours, id(batch.feeds)][1] for batch in batches]

    def compare(
        self,
        model: Model,
        runtime: str,
        batches: Sequence[SampleBatch],
        outputs: Sequence[ComparedOutput],
    ) -> OutputComparison:
        """Run `model` on the batches, and compare those outputs that the runtime can give."""
        if runtime == ONNXRUNTIME:
            outputs = [output for output in outputs if not output.is_internal]
            results = self._in_onnxruntime(model, batches)
        else:
            names = [output.name for output in outputs]
            results = [self._in_graphrun(model, runtime, batch, names) for batch in batches]
        expected = self.references(runtime, batches)
        return OutputComparison.of(outputs, expected, results, [batch.size for batch in batches])

    def runs_in_onnxruntime(self, model: Model, feeds: Mapping[str, Value]) -> bool:
        """Whether onnxruntime runs the model. A crash there would only end a child process."""
        return all(self._in_onnxruntime(model, [SampleBatch(feeds, "")]))

    def _like_source(self, program: Program, exact: bool = False) -> Model:
        source = self._settings
        model = Model(
            program,
            engine=source.engine,
            threads=source.threads,
            exact=source.exact or exact,
            limits=source.limits,
        )
        loaded(model).portable = False  # Lowered to standard ops, int4 weights would be slow.
        return model

    @cached_property
    def _prepared(self) -> Model:
        return self.model(self._program.graph)

    def _reference(self, batch: SampleBatch) -> NamedValues:
        with located(batch.name):
            internal = self._prepared.run(batch.feeds, self.internal) if self.internal else {}
            return self.source.run(batch.feeds) | internal

    def _in_graphrun(
        self, model: Model, runtime: str, batch: SampleBatch, names: list[str]
    ) -> NamedValues:
        try:
            return model.run(batch.feeds, names)
        except LimitError:
            raise
        except GraphrunError as error:  # Rounding may change a size or an index.
            self.failures[runtime] = Failure("fails", str(error).rstrip("."))
            return {}

    def _in_onnxruntime(self, model: Model, batches: Sequence[SampleBatch]) -> list[NamedValues]:
        runs: list[Mapping[str, Value]] = [batch.feeds for batch in batches]
        try:
            outcomes = run_in_onnxruntime(model, runs) if runs else []
        except MissingRuntimeError:
            outcomes = [NOT_INSTALLED] * len(runs)
        names, results = loaded(model).graph.outputs, list[NamedValues]()
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                self.failures[ONNXRUNTIME] = outcome
            results.append(
                {} if isinstance(outcome, Failure) else dict(zip(names, outcome, strict=True))
            )
        return results


def score(metric: Metric, model: Model) -> float:
    """The metric's score for a model. NaN counts as the worst score."""
    value: object = metric(model.run)
    value = value.item() if getattr(value, "shape", None) == () else value  # type: ignore[attr-defined]
    require(
        isinstance(value, Real), f"the metric must return one number, not {type(value).__name__}."
    )
    number = float(value)  # type: ignore[arg-type]
    return -math.inf if math.isnan(number) else number
