"""Reading a file's bytes and text, and telling what it is when it is not what we were promised."""

import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphrun.errors import GraphrunError, require, suggestion
from graphrun.formats.storage.mapping import MappedFile
from graphrun.formats.storage.protection import record_read
from graphrun.limits import check_deadline, reserve

# Smaller files are read whole, so that nothing depends on them afterwards.
MAP_FILES_FROM = 16 << 20

_NOT_UNICODE = "Save it as UTF-8 or, for inputs, name its encoding, as in --encoding cp1252."
_UNDECODED = re.compile("[\udc80-\udcff]")

_EXPORT = "Export the model to ONNX first"
_FROM_TORCH = (
    "Export the model: torch.export.save(torch.export.export(model, (example_input,)), 'model.pt2')"
)
_NEVER_OPENED = "which is never opened, since that could run code. Load it yourself, and save it:"
_FROM_XGBOOST = "model.save_model('model.json')"
_FROM_LIGHTGBM = "model.booster_.save_model('model.txt'), or model.save_model for a Booster"
_FROM_OTHERS = (
    f"For XGBoost, {_FROM_XGBOOST}. For LightGBM, {_FROM_LIGHTGBM}. For scikit-learn, use skl2onnx"
)
_INPUTS = "which holds tensors but no graph. Pass it with -i, after the model"
# What downloads hold in place of any file.
_PLACEHOLDERS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml(?!.*<net\s)|!--)": "a web page, not the "
    'file itself. Download it again by its "raw" or "download" link',
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": "an archive. Unpack it first",
}
_OTHER_FORMATS = {
    rb"PK\x03\x04.*(data|constants)\.pkl|\x80\x02\x8a\x0a": "a PyTorch checkpoint, which graphrun "
    f"never unpickles. {_FROM_TORCH}",
    rb"\x80[\x02-\x05].*xgboost\.": f"a pickled XGBoost model, {_NEVER_OPENED} {_FROM_XGBOOST}",
    rb"\x80[\x02-\x05].*lightgbm\.": f"a pickled LightGBM model, {_NEVER_OPENED} {_FROM_LIGHTGBM}",
    rb"\x80[\x02-\x05]": "a Python pickle or PyTorch checkpoint, which is never opened. "
    f"{_FROM_TORCH}. {_FROM_OTHERS}",
    rb"\x78[\x01\x5e\x9c\xda]": f"a compressed joblib file, {_NEVER_OPENED} {_FROM_OTHERS}",
    rb"binf|.{136}.\0{7}(reg|binary|multi|rank|count|survival):": "in XGBoost's old binary format. "
    f"Load it in XGBoost 2, and save it with {_FROM_XGBOOST}",
    rb"PK\x03\x04.*\.npy": f"a NumPy archive, {_INPUTS}",
    rb"PK\x03\x04": "a zip archive. Unpack it first",
    rb"\x93NUMPY": f"a NumPy array, {_INPUTS}",
    rb'.{4}\x00{4}\{"': f"a safetensors file, {_INPUTS}",
    rb"(\xef\xbb\xbf)?\s*(<\?xml.*)?<net\s": "an OpenVINO model, which cannot be converted back. "
    "Use the model that it was made from: torch.onnx.export(model, (example_input,), FILE)",
    rb".{4}ORTM": "in onnxruntime's own .ort format. Use the ONNX file that it was made from",
    rb"GGUF": f"a GGUF file, which holds weights but no graph. {_EXPORT}",
}


def file_data(path: Path) -> memoryview:
    """A file's contents: read if it is small, and mapped if it is large."""
    with _read_errors(path):
        status = path.stat()
        if stat.S_ISFIFO(status.st_mode):
            return _read_pipe(path)
        if stat.S_ISDIR(status.st_mode):
            inside = next(path.glob("*.onnx"), None)
            hint = f" Did you mean {str(inside)!r}?" if inside else ""
            raise GraphrunError(f"it is a folder, not a file.{hint}")
        require(stat.S_ISREG(status.st_mode), "it is a device or a socket, not a file.")
        record_read(path)
        small = status.st_size < MAP_FILES_FROM
        return memoryview(path.read_bytes() if small else MappedFile.open(path))


def _read_pipe(pipe: Path) -> memoryview:
    data = bytearray()
    with pipe.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            check_deadline()
            reserve([len(data) + len(chunk)])
            data += chunk
    return memoryview(data).toreadonly()


@contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise GraphrunError(f"there is no such file.{nearest_file(path)}") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise GraphrunError(f"it cannot be read: {cause}.") from None


def nearest_file(path: Path) -> str:
    try:
        return suggestion(path.name, os.listdir(path.parent)[:2000])  # noqa: PTH208
    except (OSError, ValueError):
        return ""


def refuse_placeholder(data: memoryview) -> None:
    """Explain a file that stands in for the real one: an LFS pointer, a web page, an archive."""
    require(len(data), "it is empty. If it was downloaded, download it again.")
    _refuse(data, _PLACEHOLDERS)


def refuse_foreign(data: memoryview) -> None:
    """Explain a file that has failed to read as a model, if we can tell what it is."""
    refuse_placeholder(data)
    _refuse(data, _OTHER_FORMATS)


def _refuse(data: memoryview, kinds: dict[bytes, str]) -> None:
    for pattern, kind in kinds.items():
        if re.match(pattern, bytes(data[:1024]), re.DOTALL):
            raise GraphrunError(f"it is {kind}.")


def decoded(data: bytes | memoryview, encoding: str | None = None, errors: str = "strict") -> str:
    """Decode text, by default as UTF-8, -16 or -32, and give it Unix line ends.

    With `errors="surrogateescape"`, check the parts that matter with `require_decoded`.
    """
    reserve([len(data)])
    encoding = encoding or json.detect_encoding(bytes(data[:4]))
    try:
        text = str(data, encoding, errors)
    except UnicodeError as error:
        raise GraphrunError(f"it is not {encoding} text: {error}. {_NOT_UNICODE}") from None
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").rstrip("\x1a\0")


def is_decoded(text: str) -> bool:
    """Whether text holds no byte that failed to decode."""
    return text.isascii() or not _UNDECODED.search(text)


def require_decoded(text: str, subject: str) -> None:
    if not is_decoded(text):
        raise GraphrunError(f"{subject} holds bytes of an unknown encoding. {_NOT_UNICODE}")


def opening_text(data: memoryview) -> str:
    """How a file starts, if that is ASCII in whichever encoding."""
    return str(bytes(data[:1024]).replace(b"\0", b""), "latin-1").lstrip(
        "\xff\xfe\xef\xbb\xbf \t\r\n"
    )
