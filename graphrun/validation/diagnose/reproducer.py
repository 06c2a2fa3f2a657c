"""Write a finding's smallest graph in ONNX's test layout, with a script that shows the fault."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphrun.errors import GraphrunError, listing, require
from graphrun.formats import write_program
from graphrun.formats.onnx.values import value_proto
from graphrun.formats.storage.atomic import make_folder, write_bytes, write_text
from graphrun.ir import Graph, Program, Tensor, TensorType, Value
from graphrun.ir.dtypes import code_of_dtype
from graphrun.validation.compare.distance import (
    Tolerance,
    flat,
    form,
    gaps,
    is_continuous,
    magnitudes,
)
from graphrun.validation.diagnose.evidence import Fault
from graphrun.validation.diagnose.optimizers import level
from graphrun.validation.diagnose.synthetic import Synthetic, with_generated_values
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import Deployer, type_of
from graphrun.validation.references.process import is_foreign, packed
from graphrun.validation.references.runtimes import OPENVINO, Runtime, Setting
from graphrun.validation.report.templating import rendered

SCRIPT = "repro.py"
_MODEL, _DATA_SET, _ARRAYS = "model.onnx", "test_data_set_0", "arrays.npz"


def check_folder(folder: Path) -> None:
    """Refuse a folder where a reproducer would replace a model of the user's."""
    require(folder.is_dir() or not folder.exists(), f"{str(folder)!r} is not a folder.")
    if (folder / _MODEL).exists() and not (folder / SCRIPT).exists():
        raise GraphrunError(
            f"{str(folder)!r} holds a {_MODEL} that is no reproducer. Pick another folder."
        )


def write_reproducers(
    faults: Sequence[Fault], deployer: Deployer, tolerance: Tolerance, folder: Path
) -> None:
    """Write the first into `folder` itself, and each further one into a folder inside it."""
    for number, fault in enumerate(faults, 1):
        place = folder if number == 1 else folder / f"finding_{number}"
        check_folder(place)
        synthetic = with_generated_values(fault, deployer, tolerance)
        contents = _contents(synthetic)
        _write(synthetic.fault, f"{fault.finding.message} {contents}", deployer, place)
        fault.finding.reproducer = str(place / SCRIPT)
        fault.finding.details.append(contents)


def _contents(synthetic: Synthetic) -> str:
    """A sentence on whose values a reproducer holds, for a user who is about to publish it."""
    sizes = f"your sizes and axes in {listing(synthetic.sizes)}"
    if synthetic.data:
        return (
            f"The reproducer holds your own values of {listing(synthetic.data)}, as generated ones "
            f"did not show the fault{f', and {sizes}' * bool(synthetic.sizes)}. Check that you may "
            "share them."
        )
    return f"The reproducer holds only generated values{f', and {sizes}' * bool(synthetic.sizes)}."


def _write(fault: Fault, summary: str, deployer: Deployer, folder: Path) -> None:
    graph, feeds = _typed(fault), fault.case.feeds
    program = Program(graph, {}, producer_name="graphrun")
    make_folder(folder / _DATA_SET)
    arrays: dict[str, Tensor] = {}
    write_text(folder / SCRIPT, _script(fault, summary, deployer.runtime, arrays))
    write_program(
        deployer.deployable(program, fault.opset) if fault.setting else program, folder / _MODEL
    )
    for stem, names, values in (
        ("input", graph.inputs, [feeds[name] for name in graph.inputs]),
        ("output", graph.outputs, fault.ours),
    ):
        for stale in (folder / _DATA_SET).glob(f"{stem}_*.pb"):
            stale.unlink()
        for at, (name, value) in enumerate(zip(names, values, strict=True)):
            proto = value_proto(value, name, graph.types.get(name))
            write_bytes(folder / _DATA_SET / f"{stem}_{at}.pb", proto.SerializeToString())
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **arrays)
    write_bytes(folder / _ARRAYS, archive.getvalue())


def _typed(fault: Fault) -> Graph:
    """The fault's graph with what ONNX's checker wants: a name, and a rank for each output."""
    graph = fault.case.graph
    found = (type_of(value, sized=False) for value in fault.ours)
    types = {name: kind for name, kind in zip(graph.outputs, found, strict=True) if kind}
    for name, kind in graph.types.items():
        if name not in types or not isinstance(kind, TensorType) or kind.shape is not None:
            types[name] = kind
    return replace(graph, name=graph.name or "reproducer", types=types)


def _script(fault: Fault, summary: str, runtime: Runtime, arrays: dict[str, Tensor]) -> str:
    """The script's text. What it reads goes into `arrays`, as it has no onnx for .pb files."""
    feeds, outputs = fault.case.feeds, fault.case.graph.outputs
    at = fault.wrong[0] if fault.wrong else 0
    expected = fault.ours[at]
    in_runtime = fault.setting is not None
    is_raw = in_runtime and is_foreign(expected)
    arrays["expected"] = _bytes(expected) if is_raw else _storable(flat(expected))
    return rendered(
        "repro.py.jinja",
        summary=textwrap.fill(summary, 98, initial_indent="# ", subsequent_indent="# "),
        feeds={
            repr(name): _expression(value, f"input_{number}", arrays)
            for number, (name, value) in enumerate(feeds.items())
            if in_runtime
        },
        output=repr(outputs[at]),
        tolerance=0 if is_raw else _tolerance(fault, at),
        has_raw_input=in_runtime and any(map(is_foreign, feeds.values())),
        is_raw=is_raw,
        is_nested=not isinstance(expected, np.ndarray),
        position=at,
        runtime=runtime.package if in_runtime else "graphrun",
        providers=repr(list(runtime.providers) or ["CPUExecutionProvider"]),
        faulty=_arguments(runtime, fault.setting),
        workaround=fault.workaround and _arguments(runtime, fault.workaround),
    )


def _arguments(runtime: Runtime, setting: Setting | None) -> str:
    if setting is None or runtime is OPENVINO:
        return repr("f32" if setting else "compiled")
    return ", ".join(map(repr, (level(setting), *setting.disabled)))


def _expression(value: Value, key: str, arrays: dict[str, Tensor]) -> str:
    """The script's code for one input, whose data goes into `arrays` under `key`."""
    if isinstance(value, list):
        items = (_expression(item, f"{key}_{at}", arrays) for at, item in enumerate(value))
        return f"[{', '.join(items)}]"
    if isinstance(value, dict):
        arrays[key] = _storable(flat(value))
        return f"dict(zip({sorted(value)!r}, arrays[{key!r}].tolist()))"
    if value is None:
        return "None"
    if is_foreign(value):
        arrays[key] = _bytes(value)
        return f"from_bytes(arrays[{key!r}], {list(value.shape)}, {code_of_dtype(value.dtype)})"
    arrays[key] = _storable(value)
    return f"arrays[{key!r}]"


def _bytes(tensor: Tensor) -> Tensor:
    return np.frombuffer(packed(tensor)[2], np.uint8)


def _storable(tensor: Tensor) -> Tensor:
    if is_foreign(tensor):
        return tensor.astype(np.float32)
    return tensor.astype(str) if tensor.dtype == object else tensor


def _tolerance(fault: Fault, at: int) -> float:
    """The script's tolerance: well below the difference found, and far above rounding."""
    ours = fault.ours[at]
    if not is_continuous(flat(ours)):
        return 0
    coarse = float(magnitudes(flat(ours)).max(initial=0)) / 100
    if isinstance(fault.theirs, Failure) or form(ours) != form(fault.theirs[at]):
        return float(f"{coarse:.1e}")
    return float(f"{min(coarse, gaps(flat(ours), flat(fault.theirs[at])).max() / 2):.1e}")
