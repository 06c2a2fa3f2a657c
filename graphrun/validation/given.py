"""The sets of inputs that a user gives: one or many, in memory, in files or in folders."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from graphrun.errors import located, require, tolerating_failure
from graphrun.formats import Source
from graphrun.formats.inputs.feeds import checked_feeds
from graphrun.formats.inputs.sources import read_sources
from graphrun.formats.inputs.tensor_files import (
    INPUT_FILES,
    SUFFIXES,
    by_number,
    images_in,
    note_unread,
    read_input,
    read_values,
)
from graphrun.formats.storage.notes import suppress_notes
from graphrun.importers.request import Request
from graphrun.ir import Graph, Value
from graphrun.model import Model, load_requested

_UNREADABLE = f"as inputs come from {INPUT_FILES}"


@dataclass(frozen=True)
class Sample:
    """The inputs in the file or folder at `path`, and `values`, which override them.

    With `input_name`, the file holds just that input.
    """

    values: Mapping[str, Any] = field(default_factory=dict)
    path: Path | None = None
    input_name: str = ""

    @property
    def name(self) -> str:
        return str(self.path or "")

    @property
    def has_outputs(self) -> bool:
        """Whether it is a test_data_set folder that also holds what the model should give."""
        return self.path is not None and any(self.path.glob("output_*.pb"))

    def read(self, graph: Graph) -> dict[str, Value]:
        """Read the inputs, and check them against the graph's types."""
        if self.path is None:
            stored = {}
        elif name := self.input_name:
            with located(f"input {name!r}"):
                stored = {name: read_input(self.path, graph, name)}
        elif files := _file_for_each_input(self.path, graph):
            note_unread(self.path, files, _UNREADABLE)
            stored = {x.stem: read_input(x, graph, x.stem) for x in files}
        else:
            stored = read_values(self.path, graph)
        return stored | checked_feeds(graph, self.values)


_One: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | Sample
Inputs: TypeAlias = _One | Sequence[_One] | None


def listed(inputs: Inputs, graph: Graph) -> list[Sample]:
    """List the samples in `inputs`. There is at least one, and no file is read yet."""
    if isinstance(inputs, list | tuple):
        require(inputs, "the list of inputs is empty.")
        return [sample for each in inputs for sample in listed(each, graph)]
    if isinstance(inputs, str | os.PathLike):
        return [Sample(path=path) for path in _samples_in(Path(inputs), graph)]
    one: Any = {} if inputs is None else inputs
    return [one if isinstance(one, Sample) else Sample(one)]


def read_samples(sources: Sequence[str], graph: Graph) -> list[Sample]:
    """The samples that the arguments of `-i` give.

    A folder gives its own, and files with the same inputs give one each. So does each
    image of a `NAME=FOLDER`. All share the rest.
    """
    named = {source: images for source in sources if (images := _named_images(source, graph))}
    if named:
        require(
            len(named) == 1,
            "only one input can be a folder of images. Use a folder for each sample.",
        )
        shared = read_sources([source for source in sources if source not in named], graph)
        return [replace(sample, values=shared) for sample in named.popitem()[1]]
    paths = [source for source in sources if os.path.isdir(source)]  # noqa: PTH112
    files = [source for source in sources if os.path.isfile(source)]  # noqa: PTH113
    if not paths and len(files) > 1:
        first, second = (read_values(file, graph).keys() for file in files[:2])
        paths = files if first == second else []
    elif len(sources) == 1:
        paths += files
    shared = read_sources([source for source in sources if source not in paths], graph)
    return [replace(sample, values=shared) for sample in listed(paths or None, graph)]


def first_sources(sources: Sequence[str]) -> list[str]:
    """The arguments of `-i` with a folder's first sample in its place, to load a model by."""
    unknown = Graph((), (), ())
    folders = [source for source in sources if os.path.isdir(source)]  # noqa: PTH112
    first: list[str] = []
    # The model's input names may yet make sense of the folder.
    with tolerating_failure(), suppress_notes():
        first += (sample.name for folder in folders[:1] for sample in listed(folder, unknown)[:1])
    return first + [source for source in sources if source not in folders]


def model_for(model: Model | Source, inputs: Inputs) -> Model:
    """Load a model. The first sample gives its shapes to a format that stores none."""
    if isinstance(model, Model):
        return model
    return load_requested(model, Request(sample=lambda graph: listed(inputs, graph)[0].read(graph)))


def _named_images(source: str, graph: Graph) -> list[Sample]:
    """A sample for each image, if `source` has the form NAME=FOLDER."""
    name, _, folder = source.partition("=")
    if name not in graph.inputs or not folder:
        return []
    images = images_in(Path(os.path.expanduser(folder)))  # noqa: PTH111
    return [Sample(path=image, input_name=name) for image in images]


def _samples_in(path: Path, graph: Graph) -> list[Path]:
    if not path.is_dir() or _is_test_data_set(path) or _file_for_each_input(path, graph):
        return [path]
    entries = sorted(path.glob("[!.]*"), key=by_number)
    data_sets = [each for each in entries if _is_test_data_set(each)]
    if not data_sets and (images := images_in(path)):
        note_unread(path, images, "as the inputs are its images")
        return images
    found = data_sets or [
        each
        for each in entries
        if each.suffix.lower() in SUFFIXES or _file_for_each_input(each, graph)
    ]
    require(
        found,
        f"{path}: this folder holds no input_0.pb, no test_data_set folder and no {INPUT_FILES}.",
    )
    note_unread(path, found, "as the inputs are in its folders" if data_sets else _UNREADABLE)
    return found


def _is_test_data_set(path: Path) -> bool:
    return any(path.glob("input_*.pb")) or any(path.glob("output_*.pb"))


def _file_for_each_input(folder: Path, graph: Graph) -> list[Path]:
    """The folder's files, if each is named after another input."""
    files = [each for each in folder.glob("[!.]*") if each.suffix.lower() in SUFFIXES]
    files += [image for image in images_in(folder) if image.parent == folder]
    stems = {file.stem for file in files}
    is_one_sample = len(stems) == len(files) and stems <= set(graph.inputs)
    return files if is_one_sample and not _is_test_data_set(folder) else []
