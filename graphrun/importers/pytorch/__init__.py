"""PyTorch's `.pt2`: a zip with `torch.export`'s graph as JSON, and its weights as raw bytes."""

import io
import re
import sys
from typing import Any

from graphrun.errors import GraphrunError, cause_of
from graphrun.importers.request import ModelFile, Request
from graphrun.ir import Program

# A zip whose first member lies in the layout of a .pt2, or in that of torch 2.7 and before.
_START = re.compile(
    rb"PK\x03\x04.{26}([^/]*/(data/(weights|constants|sample_inputs|aotinductor)/|models/"
    rb"|archive_format)|serialized_exported_program\.json)",
    re.DOTALL,
)
_EXPORT = "torch.export.save(torch.export.export(model.eval(), (example_input,)), 'model.pt2')"
_TORCHSCRIPT = (
    f"it is TorchScript, which graphrun cannot read. Export the original module: {_EXPORT}. "
    "If you lack that: from torch._export.converter import TS2EPConverter; torch.export.save("
    "TS2EPConverter(torch.jit.load(FILE), (example_input,)).convert(), 'model.pt2')."
)
_CHECKPOINT = (
    "it is a PyTorch checkpoint, such as a state_dict. That holds no graph, and graphrun never "
    f"unpickles it. Build the model, then: model.load_state_dict(torch.load(FILE)); {_EXPORT}."
)
_HUGGING_FACE = (
    "it is a Hugging Face folder, which holds weights but no graph. Export the model: "
    "model = transformers.AutoModel.from_pretrained(FOLDER); model.config.use_cache = False; "
    f"{_EXPORT}."
)


def recognizes(file: ModelFile) -> bool:
    return _is_pt2(file) or _refusal(file) is not None


def read(file: ModelFile, request: Request) -> Program:
    from graphrun.importers.pytorch.archive import Archive
    from graphrun.importers.pytorch.program import imported

    if not _is_pt2(file):
        raise GraphrunError(_refusal(file))
    return imported(Archive(file.data), request)


def is_exported_program(value: object) -> bool:
    """Whoever has an ExportedProgram has imported torch, so this need not."""
    return isinstance(value, getattr(sys.modules.get("torch.export"), "ExportedProgram", ()))


def as_file(program: Any) -> ModelFile:
    """Save an ExportedProgram in memory, so that it is read just as its file would be."""
    stream = io.BytesIO()
    try:
        sys.modules["torch.export"].save(program, stream)
    except Exception as error:
        raise GraphrunError(f"torch.export.save fails on it: {cause_of(error)}") from error
    return ModelFile(stream.getbuffer().toreadonly())


def _zip_ends(file: ModelFile) -> tuple[bytes, bytes]:
    """A zip's start, with its first member's name, and its end, with the last members' names."""
    is_zip = bytes(file.data[:4]) == b"PK\x03\x04"
    return (bytes(file.data[:1024]), bytes(file.data[-4096:])) if is_zip else (b"", b"")


def _is_pt2(file: ModelFile) -> bool:
    start, end = _zip_ends(file)
    return bool(_START.match(start)) or b"/archive_format" in end


def _refusal(file: ModelFile) -> str | None:
    """What to tell the owner of one of PyTorch's other kinds of file."""
    if file.is_folder and file.path:
        patterns = "config.json", "*.safetensors", "pytorch_model*.bin", "*.onnx", "saved_model.pb"
        config, tensors, pickles, *graphs = (any(file.path.glob(x)) for x in patterns)
        return _HUGGING_FACE if config and (tensors or pickles) and not any(graphs) else None
    start, end = _zip_ends(file)
    if b"/constants.pkl" in end:
        return _TORCHSCRIPT
    return _CHECKPOINT if b"/data.pkl" in start else None
