"""The files that hold a model's weights. A model may name none outside its own folder."""

import os
from collections import Counter
from pathlib import Path, PureWindowsPath

from graphrun.errors import GraphrunError, located, require
from graphrun.formats.storage.files import file_data, refuse_placeholder
from graphrun.limits import reserve

_SHARED_STORE_MARK = ".huggingface-shared-blobs"


class ExternalFiles:
    """Reads the files that hold a model's weights.

    `model` is the path of the file that names them, or None if it came from memory.
    """

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._paths: dict[str, Path] = {}
        self._data: dict[Path, memoryview] = {}
        self._taken: Counter[Path] = Counter()

    @property
    def locations(self) -> list[str]:
        """The names of the files that have been asked for."""
        return list(self._paths)

    def whole(self, location: str) -> memoryview:
        path = self._path(location)
        if path not in self._data:
            with located(repr(location)):
                self._data[path] = file_data(path)
        return self._data[path]

    def part(self, location: str, offset: int, length: int) -> memoryview:
        self.check(location, offset, length)
        path, data = self._path(location), self.whole(location)
        # Many tensors that share the same bytes would each be copied later.
        self._taken[path] += length
        if self._taken[path] > len(data):
            reserve([self._taken[path]])
        return data[offset : offset + length]

    def check(self, location: str, offset: int, length: int) -> None:
        """Check that the file has those bytes, without reading them."""
        size = self._path(location).stat().st_size
        if length and size < 1024:
            data = self.whole(location)
            with located(repr(location)):
                refuse_placeholder(data)
        require(
            offset + length <= size,
            f"its data ends at byte {offset + length:,} of {location!r}, which has only {size:,}. "
            "That file is cut short, or belongs to another model.",
        )

    def _path(self, location: str) -> Path:
        if location not in self._paths:
            self._paths[location] = self._safe_path(location)
        return self._paths[location]

    def _safe_path(self, location: str) -> Path:
        if self._model is None:
            raise GraphrunError(
                f"its data is in the file {location!r}. Load the model by its path, so that "
                "graphrun knows where to look."
            )
        require(location and "\0" not in location, f"{location!r} is not the name of a file.")
        relative = PureWindowsPath(location)  # Reads both kinds of slash.
        folder = Path(os.path.realpath(self._model.parent))
        path = Path(os.path.realpath(folder.joinpath(*relative.parts)))
        # Download caches link a model and its data to files that lie side by side elsewhere.
        beside = path.parent == Path(os.path.realpath(self._model)).parent
        is_near = path.is_relative_to(folder) or beside or _is_hub_blob(path, folder)
        if relative.anchor or ".." in relative.parts or not is_near:
            raise GraphrunError(
                f"its external data {location!r} leads outside the model's folder, which is not "
                "allowed. Put the file itself beside the model, and name it by a relative path."
            )
        if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for some bad names.
            raise GraphrunError(
                f"its external data file {location!r} is missing. The model keeps its weights "
                "there: copy or download that file into the model's folder."
            )
        return path


def _is_hub_blob(path: Path, folder: Path) -> bool:
    """Whether `path` is a download in the Hugging Face cache that `folder` is part of.

    A small file lies in its repository's `blobs`, and a large one in a store that all share.
    """
    for snapshots in folder.parents:
        if snapshots.name == "snapshots":
            repository = snapshots.parent
            store = repository.parent / "blobs"
            is_shared = path.parent.parent == store and (store / _SHARED_STORE_MARK).is_file()
            if is_shared or path.parent == repository / "blobs":
                return True
    return False
