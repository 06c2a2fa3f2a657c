"""Loading a model as session options ask, be they graphrun's or onnxruntime's own."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphrun.arguments import as_integer, as_path
from graphrun.compat import errors
from graphrun.compat.options import Overrides, SessionOptions
from graphrun.errors import GraphrunError, located, require
from graphrun.formats import Source
from graphrun.formats.storage.files import file_data
from graphrun.formats.tensors.arrays import as_array
from graphrun.importers.request import Request
from graphrun.ir import Dim, Graph, Program, Tensor, TensorType, describe
from graphrun.limits import Limits, collector_paused
from graphrun.model import Model, cache, loaded

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# Config entries that ask for the standard's own rounding, which `exact` gives.
_EXACT_ENTRIES = ("session.disable_quant_qdq", "mlas.qnbit.force_fp32")
# Config entries with which onnxruntime computes something other than the graph spells out.
_RESULT_CHANGING_ENTRIES = (
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "session.enable_quant_qdq_cleanup",
    "session.gqa_value_layout",
    "session.moe.offload.min_expert_weight",
    "session.qdq_matmulnbits_accuracy_level",
    "session.set_denormal_as_zero",
)
# From this module's functions to the program that made the session.
_CALLER = 4


def configured_model(source: Source, options: Any) -> Model:
    """Load `source` as `options` ask, raising the errors that onnxruntime would."""
    if not hasattr(options, "get_session_config_entry"):
        raise errors.wrong_type("sess_options", options, "a SessionOptions")
    with errors.raised_as(errors.BAD_ARGUMENT):
        origin = as_path("the model", source) if isinstance(source, str | os.PathLike) else ""
        threads = as_integer("intra_op_num_threads", options.intra_op_num_threads, -(1 << 31))
        saved = as_path("optimized_model_filepath", options.optimized_model_filepath)
    is_ours = isinstance(options, SessionOptions)
    is_missing = origin and not os.path.exists(origin)  # noqa: PTH110 - Path raises for bad names.
    _warn_of_ignored_entries(options)
    limits = Limits()
    with errors.raised_as(errors.NO_FILE if is_missing else errors.BAD_FILE):
        with located(origin), limits.enforced(), collector_paused():
            overrides = options._overrides if is_ours else Overrides()
            program = _read(source, _entry(options, _DATA_FOLDER), overrides)
    with errors.raised_as(errors.BAD_MODEL):
        with located(origin), limits.enforced():
            if type(options).__module__.startswith("onnxruntime."):
                from graphrun.compat.foreign_options import overrides_in

                overrides = overrides_in(options, program.graph)
            program = _overridden(program, overrides)
        exact = any(_entry(options, key) == "1" for key in _EXACT_ENTRIES)
        model = Model(
            program, threads=max(threads, 0) or None, exact=exact, limits=limits, origin=origin
        )
        if saved:
            _save_optimized(model, Path(saved))
    return model


def _entry(options: Any, key: str) -> str:
    """Return a config entry, or "" if it was never added."""
    try:
        return options.get_session_config_entry(key)
    except (KeyError, RuntimeError):
        return ""


def _warn_of_ignored_entries(options: Any) -> None:
    for key in _RESULT_CHANGING_ENTRIES:
        if _entry(options, key) not in ("", "0"):
            message = f"{key!r} has no effect: graphrun computes the graph as it is written."
            warnings.warn(message, stacklevel=_CALLER)


def _read(source: Source, data_folder: str, overrides: Overrides) -> Program:
    """Read the model, with any external data that the options hold or point to."""
    has_data = overrides.external_tensors or overrides.external_files
    if not (data_folder or has_data):
        return cache.read(source, Request())
    import onnx
    from google.protobuf.message import DecodeError

    from graphrun.formats.onnx.reader import from_proto, read_binary

    if isinstance(source, str | os.PathLike):
        data, path = file_data(Path(source)), Path(source)
    elif isinstance(source, bytes):
        data, path = memoryview(source), None
    else:
        raise GraphrunError("options for external data need an ONNX model as a path or as bytes.")
    path = Path(data_folder, path.name if path else "model.onnx") if data_folder else path
    if not has_data:
        return read_binary(data, path)
    try:
        proto = onnx.ModelProto.FromString(bytes(data))
    except DecodeError:
        raise GraphrunError("it is cut short or damaged, or is not an ONNX model.") from None
    return from_proto(proto, path, raw_data=_given_data(proto.graph, overrides))


def _given_data(graph: Any, overrides: Overrides) -> list[memoryview | None]:
    """Return each initializer's bytes if the options hold them, and unmark it as external."""
    import onnx

    for name in overrides.external_tensors.keys() - {tensor.name for tensor in graph.initializer}:
        raise GraphrunError(f"the options add data for {name!r}, which is no initializer.")
    given: list[memoryview | None] = [None] * len(graph.initializer)
    for at, tensor in enumerate(graph.initializer):
        place = onnx.external_data_helper.ExternalDataInfo(tensor)
        if (array := overrides.external_tensors.get(tensor.name)) is not None:
            added = onnx.numpy_helper.from_array(array)
            require(
                (added.data_type, added.dims) == (tensor.data_type, tensor.dims),
                f"the {describe(array)} that the options add does not fit {tensor.name!r}.",
            )
            given[at] = memoryview(added.raw_data)
        elif (file := overrides.external_files.get(place.location)) is not None:
            given[at] = memoryview(bytes(file[place.offset or 0 :][: place.length or None]))
        else:
            continue
        tensor.ClearField("data_location")
    return given


def _overridden(program: Program, overrides: Overrides) -> Program:
    """Apply the overrides. As in onnxruntime, names that the model lacks are ignored."""
    graph = program.graph
    added = {
        name: _as_initializer(name, array, graph.constants[name].shape)
        for name, array in overrides.initializers.items()
        if name in graph.constants
    }
    if added:
        program = replace(program, graph=replace(graph, constants={**graph.constants, **added}))
    return Request(shapes=_fixed_shapes(graph, overrides)).applied(program)


def _as_initializer(name: str, array: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a read-only view of `array`, so that sessions share its memory."""
    require(
        np.shape(array) == shape,
        f"the options add {describe(array)} for {name!r}, whose shape is {list(shape)}.",
    )
    view = as_array(array, None).view()
    view.flags.writeable = False
    return view


def _fixed_shapes(graph: Graph, overrides: Overrides) -> Mapping[str, tuple[Dim, ...]]:
    """Return the shapes of the inputs that have a size which the options fix."""
    shapes = {}
    for name, kind in graph.input_types.items():
        if isinstance(kind, TensorType) and kind.shape:
            denotations = kind.dim_denotations or ("",) * len(kind.shape)
            with located(f"input {name!r}"):
                pairs = zip(kind.shape, denotations, strict=True)
                shape = tuple(_size(dim, denotation, overrides) for dim, denotation in pairs)
            if shape != kind.shape:
                shapes[name] = shape
    return shapes


def _size(dim: Dim, denotation: str, overrides: Overrides) -> Dim:
    by_name = overrides.sizes_by_name.get(dim) if isinstance(dim, str) else dim
    sizes = {by_name, overrides.sizes_by_denotation.get(denotation.lower())} - {None}
    require(len(sizes) < 2, f"the options give its dimension {dim!r} another size than it has.")
    return sizes.pop() if sizes else dim


def _save_optimized(model: Model, path: Path) -> None:
    """Write the file that `optimized_model_filepath` asks for."""
    from graphrun.formats.onnx.saving import write_onnx

    if path.suffix.lower() == ".ort":
        message = f"{str(path)!r} is not written: graphrun has no .ort format. Name it .onnx."
        warnings.warn(message, stacklevel=_CALLER)
        return
    with suppress(GraphrunError):
        return model.save(path, optimize=True)
    # Ops that have no standard form stay as they are, as they do in onnxruntime's own file.
    with loaded(model).in_use():
        write_onnx(loaded(model).program, path)
