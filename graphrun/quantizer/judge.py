"""The error of a changed model, in each runtime that it is meant for.

The numpy engine rounds after every node, as hardware for float16 does, and the others often do not.
But they have integer kernels that round otherwise than the graph says.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from graphrun.errors import GraphrunError, LimitError
from graphrun.ir import Graph, Program
from graphrun.model import Model, loaded
from graphrun.validation.case import Case
from graphrun.validation.compare.metrics import output_error
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import run_compiled, run_in_onnxruntime
from graphrun.validation.references.process import MissingRuntimeError, Outcome

# By runtime, the worst of any output.
Errors: TypeAlias = Mapping[str, float]

NOT_INSTALLED = Failure("is not installed")
RUNTIMES = {
    "numpy": "the numpy engine",
    "onnxruntime": "onnxruntime",
    "compiled": "the compiled engine",
}


def worst(errors: Errors) -> float:
    return max(errors.values())


def merged(each: Iterable[Errors]) -> Errors:
    total: dict[str, float] = {}
    for errors in each:
        total |= {runtime: max(error, total.get(runtime, 0)) for runtime, error in errors.items()}
    return total


class Judge:
    """`program` is `source`, prepared. Each case is of the source, so its outputs are right."""

    def __init__(self, source: Model, program: Program) -> None:
        self._source, self._program = source, program
        self.runtimes = list(dict.fromkeys(("numpy", "onnxruntime", source.engine)))
        # The latest of each runtime.
        self.failures: dict[str, Failure] = {}

    def model(self, graph: Graph) -> Model:
        """With the source's settings."""
        opsets = {node.domain: node.opset for node in graph.all_nodes()}
        program = replace(self._program, graph=graph, opsets={**opsets, **self._program.opsets})
        source = self._source
        model = Model(
            program,
            engine=source.engine,
            threads=source.threads,
            exact=source.exact,
            limits=source.limits,
        )
        loaded(model).portable = False  # Lowered to standard ops, int4 weights would be slow.
        return model

    def errors(self, graph: Graph, cases: Sequence[Case], bound: float = math.inf) -> list[Errors]:
        """One for each case. It stops at the first error above `bound`."""
        each: list[dict[str, float]] = [{} for _ in cases]
        for runtime in self.runtimes if cases else ():
            outcomes = self._outcomes(runtime, graph, cases)
            for errors, case, outcome in zip(each, cases, outcomes, strict=True):
                if isinstance(outcome, Failure):
                    self.failures[runtime], errors[runtime] = outcome, math.inf
                else:
                    errors[runtime] = output_error(case.outputs, outcome)
                if errors[runtime] > bound:
                    return list(each)
        return list(each)

    def _outcomes(self, runtime: str, graph: Graph, cases: Sequence[Case]) -> Iterator[Outcome]:
        if runtime == "numpy":
            yield from (_run_on_numpy(Case(graph, case.feeds)) for case in cases)
        elif runtime == "compiled":
            model = self.model(graph)
            yield from (run_compiled(model, case) for case in cases)
        else:
            try:
                yield from run_in_onnxruntime(self.model(graph), [case.feeds for case in cases])
            except MissingRuntimeError:
                yield from [NOT_INSTALLED] * len(cases)


def _run_on_numpy(case: Case) -> Outcome:
    """Rounding may change a size or an index, so that a node fails."""
    try:
        return case.run()
    except LimitError:
        raise
    except GraphrunError as error:
        return Failure("fails", str(error).rstrip("."))
