"""Run one node by itself in a runtime."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, LimitError
from graphrun.inference import inferred
from graphrun.ir import Graph, Node, OptionalType, Program, Type, Value
from graphrun.ir.dtypes import STRING
from graphrun.ops import find_op
from graphrun.ops.signature import find_schema
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import is_continuous
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import Deployer, not_exported, type_of
from graphrun.validation.references.process import Meanwhile, Outcome
from graphrun.validation.references.runtimes import UNOPTIMIZED

_MOST_KEPT = 1024
_KEPT_UP_TO = 1 << 16
_FEW_ITEMS = 64
_OLDEST_OPSET = 7  # onnxruntime supports none before.


@dataclass(frozen=True, slots=True)
class Attempt:
    """The form in which a node ran, and the opset if that is not its own."""

    case: Case
    opset: int | None
    outcomes: list[Outcome]


class NodeRunner:
    """Runs single nodes. Those that are equal but for names and sizes share a session."""

    def __init__(self, graph: Graph, deployer: Deployer) -> None:
        self._graph = graph
        self._deployer, self.runtime = deployer, deployer.runtime
        self._models: dict[Hashable, bytes | str] = {}
        self._results: dict[Hashable, Attempt] = {}

    def case(self, node: Node, scope: Mapping[str, Value]) -> Case:
        """The node under its own names, with the inputs that it has in `scope`."""
        feeds = {name: scope[name] for name in node.reads}
        types = {name: kind for name in feeds if (kind := self._type(node, name, feeds[name]))}
        return Case(Graph((node,), node.reads, tuple(filter(None, node.outputs)), {}, types), feeds)

    def run(
        self, case: Case, others: Sequence[Mapping[str, Value]], meanwhile: Meanwhile
    ) -> Attempt:
        """Run the node on the case's inputs and on `others`, in the first form that works.

        Exports repeat the same arithmetic on shapes many times, so small results are cached.
        `meanwhile` is called each time that the runtime works, which may be never.
        """
        key = None if others else _call_key(case)
        if known := self._results.get(key):
            return replace(known, case=case)
        attempt = self._first_attempt(case, others, meanwhile)
        outcome = attempt.outcomes[0]
        is_small = not isinstance(outcome, Failure) and all(map(_is_small, outcome))
        if key and is_small and attempt.case is case and len(self._results) < _MOST_KEPT:
            self._results[key] = attempt
        return attempt

    def _first_attempt(
        self, case: Case, others: Sequence[Mapping[str, Value]], meanwhile: Meanwhile
    ) -> Attempt:
        refusals = []
        for opset in self._opsets(case.graph.nodes[0]):
            for form in _forms(case, self.runtime.compiles_shapes):
                attempt = Attempt(form, opset, self._run(form, others, opset, meanwhile))
                outcome = attempt.outcomes[0]
                if not isinstance(outcome, Failure) or outcome.fatal:
                    return attempt
                refusals.append(attempt)
        return refusals[0]

    def _run(
        self,
        case: Case,
        others: Sequence[Mapping[str, Value]],
        opset: int | None,
        meanwhile: Meanwhile,
    ) -> list[Outcome]:
        graph = case.graph
        node, names = graph.nodes[0], _generic_names(graph)
        runs = [{names.get(k, k): feeds[k] for k in case.feeds} for feeds in (case.feeds, *others)]
        key = None if graph.constants else (_model_key(graph), opset)
        model = self._models.get(key)
        if model is None:
            plain = replace(graph, nodes=(replace(node, name=""),)).renamed(names)
            try:
                model = self._deployer.serialized(Program(plain, {}), opset)
            except LimitError:
                raise
            except GraphrunError as error:
                # The names in the message are the shared model's, not the user's.
                cause = re.sub(r"node '.*?' \((.*?)\)", r"\1", str(error))
                return [not_exported(cause.partition(" Its inputs: ")[0])]
            self._keep(key, model)
        return self._deployer.process.run_each(model, runs, UNOPTIMIZED, 1, meanwhile=meanwhile)

    def _opsets(self, node: Node) -> Iterator[int | None]:
        """None for the node's own, then one for each earlier version with the same meaning."""
        if node.domain:
            yield None
            return
        opset = min(node.opset, self._deployer.newest_opset)
        yield None if opset == node.opset else opset
        while (schema := find_schema(node.op, opset)) and schema.since_version > _OLDEST_OPSET:
            opset = schema.since_version - 1
            if find_op(replace(node, opset=opset)) is not find_op(node):
                return
            yield opset

    def _keep(self, key: Hashable, model: bytes | str) -> None:
        if key and isinstance(model, bytes) and len(model) <= _KEPT_UP_TO:
            if len(self._models) >= _MOST_KEPT:
                del self._models[next(iter(self._models))]
            self._models[key] = model

    def _type(self, node: Node, name: str, value: Value) -> Type | None:
        """The type of an input. Inference tells if it is optional, or what an empty one holds."""
        kind = type_of(value, bool(node.domain or node.subgraphs) or self.runtime.compiles_shapes)
        if isinstance(value, np.ndarray) and not (node.subgraphs or _takes_optional(node)):
            return kind
        known = self._inferred_types.get(name)
        if isinstance(known, OptionalType) and kind:
            return OptionalType(kind)
        return kind or known

    @cached_property
    def _inferred_types(self) -> dict[str, Type]:
        return {k: v for graph in inferred(self._graph).walk() for k, v in graph.types.items()}


def _takes_optional(node: Node) -> bool:
    schema = None if node.domain else find_schema(node.op, node.opset)
    kinds = (kind for formal in (schema.inputs[:1] if schema else ()) for kind in formal.types)
    return any(kind.startswith("optional") for kind in kinds)


def _forms(case: Case, compiles_shapes: bool) -> Iterator[Case]:
    """The case with all values as inputs, then with constants, which some ops demand."""
    rest = [name for name in list(case.feeds)[1:] if isinstance(case.feeds[name], np.ndarray)]
    # Integers after the first input are sizes and axes, which such a runtime wants to know.
    known = [name for name in rest if compiles_shapes and not is_continuous(case.feeds[name])]
    yield _with_constants(case, known) if known else case
    if rest != known:
        yield _with_constants(case, rest)


def _with_constants(case: Case, names: Sequence[str]) -> Case:
    constants = {name: case.feeds[name] for name in names}
    feeds = {name: value for name, value in case.feeds.items() if name not in constants}
    types = {name: kind for name, kind in case.graph.types.items() if name in feeds}
    return Case(replace(case.graph, inputs=tuple(feeds), constants=constants, types=types), feeds)


def _generic_names(graph: Graph) -> dict[str, str]:
    """Number the values of a graph of one node, so that equal nodes become equal models."""
    node = graph.nodes[0]
    numbered = enumerate(() if node.subgraphs else (*node.reads, *graph.outputs))
    return {name: f"value_{at}" for at, name in numbered}


def _model_key(graph: Graph) -> Hashable:
    """A key that two graphs of one node share only if they are equal but for names."""
    node, names = graph.nodes[0], _generic_names(graph)
    types = tuple(graph.types.get(name) for name in graph.inputs)
    if not all(map(_is_small, node.attributes.values())):
        return node, types
    attributes = tuple((name, _content(value)) for name, value in node.attributes.items())
    wiring = tuple(names.get(name) for name in (*node.inputs, "", *node.outputs))
    return node.full_op, node.opset, attributes, wiring, types


def _call_key(case: Case) -> Hashable:
    """A key for the node together with its inputs, or None unless those are small."""
    if not all(map(_is_small, case.feeds.values())):
        return None
    return _model_key(case.graph), *map(_content, case.feeds.values())


def _is_small(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size <= _FEW_ITEMS and value.dtype != STRING
    if isinstance(value, tuple):
        return len(value) <= _FEW_ITEMS and all(isinstance(x, int | float | str) for x in value)
    return isinstance(value, int | float | str)


def _content(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return repr(value)
