"""Run a `.pt2` in PyTorch itself, and keep each value that its import also has."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch

from graphrun.errors import GraphrunError, cause_of, require
from graphrun.formats.storage.files import file_data
from graphrun.formats.storage.notes import suppress_notes
from graphrun.importers import format_of, pytorch
from graphrun.importers.pytorch.archive import Archive
from graphrun.importers.pytorch.program import source_graph
from graphrun.importers.request import ModelFile
from graphrun.ir import Tensor
from graphrun.validation.case import Case
from graphrun.validation.references.expected import Expected
from graphrun.validation.references.pytorch.tensors import array_of, tensor_of


def in_pytorch(source: object, origin: str) -> Expected:
    """`source` is what the user gave as the model, and `origin` its file, if it has one."""
    if pytorch.is_exported_program(source):
        program, file = source, pytorch.as_file(source)
    else:
        file = ModelFile(file_data(Path(origin)) if Path(origin).is_file() else memoryview(b""))
        require(
            format_of(file) == "pytorch",
            "PyTorch runs only a .pt2 file or an ExportedProgram. To compare an ONNX export with "
            "its module, give the module as `expect`, in Python.",
        )
        program = _loaded(origin)
    with suppress_notes():
        outputs = source_graph(Archive(file.data)).outputs
    return Expected("PyTorch", lambda case: _values(program, list(outputs), case))


def _loaded(path: str) -> Any:
    try:
        with Path(path).open("rb") as stream, warnings.catch_warnings(action="ignore"):
            return torch.export.load(stream)
    except Exception as error:
        raise GraphrunError(f"PyTorch cannot load it: {cause_of(error)}") from error


def _values(program: Any, outputs: list[str], case: Case) -> dict[str, Tensor]:
    """The import keeps the graph's names for inner values. `outputs` has its names for results."""
    signature, values = program.graph_signature, {}
    stored = {**program.state_dict, **program.constants}
    inputs = {}
    for spec in signature.input_specs:
        name = spec.target or spec.arg.name
        if name in case.feeds:
            tensor = tensor_of(case.feeds[name])
            inputs[name] = tensor.item() if "Sym" in type(spec.arg).__name__ else tensor
        elif spec.target:
            inputs[name] = stored[name].clone() if f"{name}.next" in outputs else stored[name]
        else:
            require(hasattr(spec.arg, "value"), f"PyTorch needs the input {name!r}, which was cut.")
            inputs[name] = spec.arg.value

    class RecordingInterpreter(torch.fx.Interpreter):  # type: ignore[misc]
        def run_node(self, node: Any) -> Any:
            result = super().run_node(node)
            if torch.is_tensor(result) and node.name in case.graph.producers:
                values[node.name] = array_of(result)
            return result

    try:
        with torch.no_grad():
            results = RecordingInterpreter(program.graph_module).run(*inputs.values())
    except Exception as error:
        raise GraphrunError(f"PyTorch fails on it: {cause_of(error).splitlines()[0]}") from error
    # An input that was written to in place now holds its next value.
    finals, names = {f"{name}.next": x for name, x in inputs.items()}, iter(outputs)
    for spec, result in zip(signature.output_specs, results, strict=True):
        if not isinstance(result, str | None):
            finals[f"{spec.target}.next" if spec.target else next(names)] = result
    wanted = finals.keys() & set(case.graph.outputs)
    return values | {name: array_of(torch.as_tensor(finals[name])) for name in wanted}
