"""Hand a model, or a part of one, to a runtime or to our compiled engine."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from onnx import IR_VERSION, defs

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, LimitError, tolerating_failure
from graphrun.export import at_opset
from graphrun.formats import read_program, write_program
from graphrun.formats.onnx.writer import least_ir_version, to_proto
from graphrun.ir import Graph, MapType, Node, Program, SequenceType, TensorType, Type, Value
from graphrun.ir.dtypes import STRING
from graphrun.model import Model, loaded
from graphrun.ops import find_op
from graphrun.ops.lowering import has_lowering
from graphrun.ops.plugins import is_built_in
from graphrun.passes.inline import inlined
from graphrun.passes.lower import lowered
from graphrun.validation.case import MOST_BYTES_HELD, Case, weight_bytes
from graphrun.validation.compare.distance import flat
from graphrun.validation.references import Failure
from graphrun.validation.references.process import PATIENCE, Outcome, RuntimeProcess
from graphrun.validation.references.runtimes import ONNXRUNTIME, OPTIMIZED, Runtime, Setting

_NATIVE_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_SENT_UP_TO = 256 << 20  # Bytes of weights. A larger model goes by file.
_SAFE_OPSET, _SAFE_IR_VERSION = 21, 10
_PATIENCE_PER_NODE = 0.02
_WORTH_A_PROCESS = 8 << 20  # Bytes of weights.


def is_custom(node: Node) -> bool:
    """Whether a runtime must be given the node's lowering in its place."""
    return node.domain not in _NATIVE_DOMAINS and has_lowering(node)


def _lacks_lowering(node: Node) -> bool:
    """Whether it is a user's op that a runtime could only refuse."""
    definition = None if node.domain in _NATIVE_DOMAINS else find_op(node)
    return definition is not None and not has_lowering(node) and not is_built_in(definition)


def _declares_an_older_opset(program: Program) -> bool:
    """Whether the program asks for an opset below its nodes', as an imported one may."""
    own = program.opsets.get("", 0)
    return any(0 < own < node.opset for node in program.graph.all_nodes() if not node.domain)


def type_of(value: Value, sized: bool = True) -> Type | None:
    """The type of a value, if it shows one. Without `sized`, a tensor has only its rank."""
    if isinstance(value, np.ndarray):
        return TensorType(value.dtype, value.shape if sized else (None,) * value.ndim)
    if isinstance(value, list) and value:
        first = value[0]
        is_tensor = isinstance(first, np.ndarray)
        return SequenceType(TensorType(first.dtype) if is_tensor else type_of(first))
    if isinstance(value, dict) and value:
        keys = STRING if isinstance(next(iter(value)), str) else np.dtype(np.int64)
        items = flat(value).dtype
        return MapType(keys, TensorType(STRING if items.kind == "U" else items, ()))
    return None


class Deployer:
    """Runs any graph in a runtime or on the compiled engine. Large ones go through `folder`."""

    def __init__(self, process: RuntimeProcess, folder: Path, threads: int | None) -> None:
        self.process, self.runtime, self.threads = process, process.runtime, threads
        self.exact = False  # For our compiled engine.
        self._folder = folder
        # Set if the model loads only at an older opset than its own.
        self.older_opset: int | None = None

    @cached_property
    def newest_opset(self) -> int:
        """The newest opset that the runtime loads."""
        versions = range(defs.onnx_opset_version(), _SAFE_OPSET, -1)
        return next((v for v in versions if self.process.loads(self.probe(opset=v))), _SAFE_OPSET)

    @cached_property
    def newest_ir_version(self) -> int:
        """The newest IR version that the runtime loads."""
        versions = range(IR_VERSION, _SAFE_IR_VERSION, -1)
        loadable = (v for v in versions if self.process.loads(self.probe(ir_version=v)))
        return next(loadable, _SAFE_IR_VERSION)

    @staticmethod
    def probe(opset: int = _SAFE_OPSET, ir_version: int = _SAFE_IR_VERSION) -> bytes:
        """A model of one node, to ask the runtime what it loads."""
        types = {"x": TensorType(np.dtype(np.float32), (1,))}
        graph = Graph((Node("Neg", ("x",), ("y",), opset=opset),), ("x",), ("y",), {}, types)
        return to_proto(Program(graph, {}, ir_version=ir_version)).SerializeToString()

    def is_too_new(self, program: Program) -> bool:
        """Whether the program's opset or IR version is beyond the runtime."""
        return (
            program.opsets.get("", 0) > self.newest_opset
            or (program.ir_version or 0) > self.newest_ir_version
        )

    def deployable(self, program: Program, opset: int | None = None) -> Program:
        """Lower the custom ops, and convert to versions that the runtime knows."""
        graph = inlined(program)
        if node := next(filter(_lacks_lowering, graph.all_nodes()), None):
            raise GraphrunError(f"{node} has no lowering to standard ops.")
        if any(map(is_custom, graph.all_nodes())):
            program = replace(program, graph=lowered(graph, is_custom), functions=())
        if opset is None and _declares_an_older_opset(program):
            program = at_opset(program, None)
        declared = {} if not program.functions else program.opsets
        opsets = {node.opset for node in program.graph.all_nodes() if not node.domain}
        opsets = opsets or {declared.get("", _SAFE_OPSET)}
        target = opset or min(max(opsets), self.newest_opset)
        program = replace(program, opsets={**declared, "": max(opsets)})
        if opsets != {target}:
            program = at_opset(program, target)
        ir_version = max(program.ir_version or 0, least_ir_version(program))
        return replace(program, ir_version=min(ir_version, self.newest_ir_version))

    def serialized(self, program: Program, opset: int | None = None) -> bytes | str:
        """The deployable model's bytes or, if it is large, a path that is good until the next."""
        return self.packed(self.deployable(program, opset), "part.onnx")

    def packed(self, program: Program, name: str) -> bytes | str:
        """The program's bytes or, if it is large, the path of a scratch file called `name`."""
        if weight_bytes(program.graph) <= _SENT_UP_TO:
            return to_proto(program).SerializeToString()
        write_program(program, self._folder / name)
        return str(self._folder / name)

    def run(self, case: Case, setting: Setting | None) -> Outcome:
        """In the runtime with that setting or, given None, in our compiled engine."""
        program = Program(case.graph, {})
        if setting is None:
            model = Model(program, engine="compiled", threads=self.threads, exact=self.exact)
            return run_compiled(model, case)
        try:
            source = self.serialized(program, self.older_opset)
        except LimitError:
            raise
        except GraphrunError as error:
            return not_exported(error)
        return self.process.run(source, case.feeds, setting, self.threads or 0)


class Deployment:
    """The user's whole model in a runtime. An ONNX file that it can take reaches it untouched."""

    def __init__(self, model: Model, deployer: Deployer) -> None:
        self._model, self.deployer = model, deployer
        self.graph, self._compiled = loaded(model).graph, model
        self._latest: tuple[Case, dict[Setting | bool, Outcome]] | None = None

    @property
    def name(self) -> str:
        runtime = self.deployer.runtime
        providers = [each if isinstance(each, str) else each[0] for each in runtime.providers]
        on = f" ({', '.join(providers)})" * bool(providers)
        return f"{runtime.name} {self.deployer.process.version}{on}"

    def values(self, case: Case) -> Mapping[str, Value] | Failure:
        """Its outputs at the setting that one deploys."""
        outcome = self.run(case, self.deployer.runtime.deployed_setting)
        if isinstance(outcome, Failure):
            return outcome
        return dict(zip(case.graph.outputs, outcome, strict=True))

    def run(self, case: Case, setting: Setting | None) -> Outcome:
        """In the runtime with that setting or, given None, in our compiled engine."""
        outcomes, key = self._outcomes(case), setting or self.deployer.exact
        if key not in outcomes:
            keep = case.sample > 0 and weight_bytes(self.graph) <= MOST_BYTES_HELD
            outcomes[key] = (
                self.run_each([case.feeds], setting, keep)[0]
                if setting
                else run_compiled(self._compiled_model(), case)
            )
        return outcomes[key]

    @contextmanager
    def running_aside(self, case: Case) -> Iterator[None]:
        """Run the case at each setting in a second process, while the enclosed work goes on.

        A small model is not worth that process, and a large one leaves no room for it.
        """
        outcomes, runtime = self._outcomes(case), self.deployer.runtime
        settings = [setting for setting in runtime.settings if setting not in outcomes]
        is_worthwhile = _WORTH_A_PROCESS <= weight_bytes(self.graph) <= MOST_BYTES_HELD
        if not is_worthwhile or isinstance(model := self.onnx, Failure):
            yield
            return
        process = RuntimeProcess(runtime, self.deployer.process.patience)
        run = partial(process.run, model, case.feeds, threads=self._model.threads or 0)
        # After an error, the process is closed first, which ends the thread.
        with ThreadPoolExecutor(1) as pool, process:
            results = pool.submit(copy_context().run, lambda: [*map(run, settings)])
            yield
            outcomes.update(zip(settings, results.result(), strict=True))

    def _outcomes(self, case: Case) -> dict[Setting | bool, Outcome]:
        """The results so far, by setting. Those of the compiled engine are by its `exact`."""
        if not self._latest or self._latest[0] is not case:
            self._latest = case, {}
        return self._latest[1]

    def run_each(
        self, runs: Sequence[Mapping[str, Value]], setting: Setting, keep: bool = False
    ) -> list[Outcome]:
        """The outputs for each set of inputs. With `keep`, later samples reuse the session."""
        if isinstance(self.onnx, Failure):
            return [self.onnx] * len(runs)
        threads = self._model.threads or 0
        return self.deployer.process.run_each(self.onnx, runs, setting, threads, keep)

    def fall_back_to(self, opset: int) -> None:
        """Convert the model to an opset that some nodes needed, if it does not load as it is."""
        deployer = self.deployer
        if deployer.older_opset or isinstance(self.onnx, Failure):
            return
        if not deployer.process.loads(self.onnx):
            deployer.older_opset = opset
            self._latest = None
            del self.onnx

    def _compiled_model(self) -> Model:
        model, exact = self._compiled, self.deployer.exact
        if (model.engine, model.exact) != ("compiled", exact):
            self._compiled = Model(
                loaded(model).program,
                engine="compiled",
                threads=model.threads,
                exact=exact,
                limits=model.limits,
            )
        return self._compiled

    @cached_property
    def onnx(self) -> bytes | str | Failure:
        """What the runtime is given: the model's bytes, or a path."""
        source = loaded(self._model)
        program, path = source.program, Path(source.origin)
        is_ready = not (
            self.deployer.is_too_new(program)
            or self.deployer.older_opset
            or any(is_custom(n) or _lacks_lowering(n) for n in source.graph.all_nodes())
        )
        if is_ready and _is_file_of(path, program):
            return str(path.absolute())
        try:
            program = self.deployer.deployable(program, self.deployer.older_opset)
        except LimitError:
            raise
        except GraphrunError as error:
            return not_exported(error)
        return self.deployer.packed(program, "model.onnx")


@contextmanager
def deployed(model: Model, runtime: Runtime, patience: float | None = None) -> Iterator[Deployment]:
    """Start a runtime for the model. On exit, its process ends and its scratch files are gone."""
    size = sum(1 for _ in loaded(model).graph.all_nodes())
    process = RuntimeProcess(runtime, patience or PATIENCE + _PATIENCE_PER_NODE * size)
    with tempfile.TemporaryDirectory(prefix="graphrun-") as folder, process:
        deployer = Deployer(process, Path(folder), model.threads)
        deployer.exact = model.exact
        if runtime.providers and (refusal := process.refusal(deployer.probe())):
            raise GraphrunError(f"{runtime.name} cannot use these providers: {refusal.cause}.")
        yield Deployment(model, deployer)


def run_in_onnxruntime(model: Model, runs: Sequence[Mapping[str, Value]]) -> list[Outcome]:
    """The outputs for each set of inputs, from one session with all optimizations."""
    with deployed(model, ONNXRUNTIME) as deployment:
        return deployment.run_each(runs, OPTIMIZED)


def run_compiled(model: Model, case: Case) -> Outcome:
    """Run the model on the case. An error becomes a Failure."""
    try:
        outputs = model.run(case.feeds)
    except LimitError:
        raise
    except Exception as error:  # The numpy engine ran the same case, so this is a fault of ours.
        return Failure("fails", (str(error) or type(error).__name__).rstrip("."))
    return [outputs[name] for name in case.graph.outputs]


def _is_file_of(path: Path, program: Program) -> bool:
    """Whether it is an ONNX file, and `load` was not asked for other outputs or shapes."""
    if path.suffix.lower() == ".onnx" and path.is_file():
        with tolerating_failure():
            stored, graph = read_program(path, weights=False).graph, program.graph
            return (stored.outputs, stored.input_types) == (graph.outputs, graph.input_types)
    return False


def not_exported(error: GraphrunError | str) -> Failure:
    """The Failure for a graph that cannot be written as ONNX."""
    return Failure("cannot take it", str(error).rstrip("."))
