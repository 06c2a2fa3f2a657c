"""What is to be loaded: the file, and the shapes, inputs and outputs that the caller asks for."""

import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, listing, located, require, suggestion
from graphrun.formats.storage.notes import suppress_notes
from graphrun.ir import Dim, Graph, Program, TensorType, Type, Value, pruned
from graphrun.ir.dtypes import DType, dtype_name, dtype_named
from graphrun.ir.types import MAX_RANK
from graphrun.passes.interface import check_names

# Gives the user's inputs. It is handed a graph with no nodes, for the inputs' names and dtypes.
Sample = Callable[[Graph], Mapping[str, Value]]


@dataclass(frozen=True)
class ModelFile:
    """A model's file or folder. `path` is None for bytes, and `data` is empty for a folder."""

    data: memoryview
    path: Path | None = None
    is_folder: bool = False


@dataclass(frozen=True)
class Request:
    """The keywords of `load`. A caller that has inputs at hand also gives a `sample`."""

    shapes: Mapping[str, Sequence[Dim]] = field(default_factory=dict)
    outputs: tuple[str, ...] | None = None
    weights: Path | None = None
    sample: Sample | None = None
    # Values that become inputs, so that the nodes that computed them are dropped.
    inputs: tuple[str, ...] = ()
    dtypes: Mapping[str, DType] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        shapes: Any,
        outputs: Any,
        weights: Any,
        sample: Sample | None = None,
        inputs: Any = None,
        dtypes: Any = None,
    ) -> "Request":
        """Check the keywords as a user gave them, and make a request of them."""
        require(
            shapes is None or isinstance(shapes, Mapping),
            "shapes must be a dict by input name, such as {'image': (1, 3, 224, 224)}.",
        )
        if outputs is not None:
            outputs = _checked_names("outputs", outputs)
            require(outputs, "outputs is empty. Name a value, or leave it out.")
        checked = {name: _checked_shape(name, shape) for name, shape in (shapes or {}).items()}
        cuts = () if inputs is None else _checked_names("inputs", inputs)
        path = None if weights is None else Path(weights)
        return cls(checked, outputs, path, sample, cuts, _checked_dtypes(dtypes))

    @property
    def keeps_inputs(self) -> bool:
        """Whether inputs that the outputs do not need stay, since the user may be giving them."""
        return self.sample is not None

    def signature(self, outputs: Mapping[str, Collection[str]]) -> str | None:
        """Choose the first signature that has an output that was asked for, if any has."""
        wanted = set(self.outputs or ())
        return next((key for key, names in outputs.items() if wanted.intersection(names)), None)

    def input_types(self, declared: Mapping[str, Type | None]) -> dict[str, Type | None]:
        """The `declared` types with the shapes asked for. One with no rank takes the sample's."""
        types = self._with_shapes(declared)
        unranked = {n: t for n, t in types.items() if isinstance(t, TensorType) and t.shape is None}
        if unranked and self.sample:
            known = {name: kind for name, kind in types.items() if kind}
            with suppress_notes():
                given = self.sample(Graph((), tuple(types), (), types=known))
            for name, value in given.items():
                if name in unranked:
                    types[name] = replace(unranked[name], shape=np.shape(value))
        return types

    def applied(self, program: Program) -> Program:
        """Apply the shapes, inputs and outputs to a program that was read from ONNX or JSON."""
        if self.inputs:
            shapes = {name: x for name, x in self.shapes.items() if name not in self.inputs}
            return self.cut(replace(self, shapes=shapes, inputs=()).applied(program))
        if not self.shapes and self.outputs is None:
            return program
        graph = program.graph
        types = self._with_shapes(graph.input_types)
        if self.outputs is not None:
            check_names(graph, self.outputs)
            graph = pruned(graph, self.outputs)
            if not self.keeps_inputs:
                needed = {*graph.consumers, *graph.outputs}
                graph = pruned(replace(graph, inputs=tuple(n for n in graph.inputs if n in needed)))
            graph = replace(
                graph, types={n: t for n, t in graph.types.items() if n in graph.defined}
            )
        program = replace(program, graph=graph)
        if not self.shapes:
            return program
        from graphrun.passes.resizing import with_input_types

        shaped = {name: kind for name in graph.inputs if (kind := types[name])}
        return _with_output_shapes(with_input_types(program, shaped))

    def cut(self, program: Program) -> Program:
        """Make the values in `inputs` the program's inputs, with the shapes asked for."""
        if not self.inputs:
            return program
        from graphrun.passes.editing import cut_at

        program = cut_at(program, self.inputs)
        types = {name: self.cut_type(name, program.graph.types[name]) for name in self.inputs}
        graph = replace(program.graph, types={**program.graph.types, **types})
        shapes = {name: shape for name, shape in self.shapes.items() if name in self.inputs}
        return Request(shapes).applied(replace(program, graph=graph))

    def cut_type(self, name: str, known: Type) -> Type:
        """The type of a value that becomes an input. What an unknown op made needs `dtypes`."""
        if not isinstance(known, TensorType) or known.dtype is not None:
            return known
        require(
            name in self.dtypes,
            f"the dtype of {name!r} cannot be inferred. Give it, as in "
            f"--dtype {shlex.quote(f'{name}=float32')} or, in Python, "
            f"dtypes={{{name!r}: 'float32'}}.",
        )
        return replace(known, dtype=self.dtypes[name])

    def with_dtypes(self, program: Program) -> Program:
        """Give `dtypes` to the inputs that have none. Any others must have them already."""
        if not self.dtypes:
            return program
        inputs, types = program.graph.inputs, dict(program.graph.types)
        for name, dtype in self.dtypes.items():
            require(
                name in inputs,
                f"a dtype is given for {name!r}, but the inputs are {listing(inputs)}."
                + suggestion(str(name), inputs),
            )
            kind = types[name] = self.cut_type(name, types.get(name) or TensorType(None))
            require(
                isinstance(kind, TensorType) and kind.dtype == dtype,
                f"the input {name!r} is {kind}, and cannot be made {dtype_name(dtype)}. "
                "Leave out --dtype.",
            )
        return replace(program, graph=replace(program.graph, types=types))

    def _with_shapes(self, declared: Mapping[str, Type | None]) -> dict[str, Type | None]:
        types = dict(declared)
        for name, shape in self.shapes.items():
            if name not in types:
                if name in self.inputs:  # It takes its shape once the graph is cut.
                    continue
                raise GraphrunError(
                    f"a shape is given for {name!r}, but the inputs are {listing(types)}."
                    + suggestion(str(name), types)
                )
            kind = types[name] or TensorType(None)
            if not isinstance(kind, TensorType):
                raise GraphrunError(f"the input {name!r} is a {kind}, which has no shape.")
            require(
                kind.shape is None or len(kind.shape) == len(shape),
                f"the input {name!r} is {kind}, so its shape cannot be {list(shape)}. "
                "Give one size for each axis.",
            )
            types[name] = replace(kind, shape=tuple(shape))
        return types


def choice_of_signature(outputs: Mapping[str, Collection[str]]) -> str:
    """A sentence that tells how to choose among signatures with those `outputs`."""
    offers = "; ".join(f"{key!r} has {listing(names)}" for key, names in outputs.items())
    return f"To choose a signature, name its outputs with --output: {offers}."


def require_shapes(types: Mapping[str, Type | None], reason: str) -> None:
    """Refuse inputs of unknown rank, for a format that needs it. `reason` says why."""
    missing = [name for name, kind in types.items() if getattr(kind, "shape", ()) is None]
    if missing:
        raise GraphrunError(
            f"{reason}. Give the shape of {listing(missing)}, with --shape NAME=batch,3,224,224 "
            "or, in Python, shapes={NAME: ('batch', 3, 224, 224)}."
        )


def _checked_names(keyword: str, names: Any) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else names
    listed = list(listed) if isinstance(listed, Iterable) else [None]
    require(
        all(isinstance(name, str) for name in listed),
        f"{keyword} must be a list of the names of values.",
    )
    return tuple(dict.fromkeys(listed))


def _checked_dtypes(dtypes: Any) -> dict[str, DType]:
    require(
        isinstance(dtypes, Mapping | None),
        "dtypes must be a dict by input name, such as {'ids': 'int64'}.",
    )
    checked = {}
    for name, dtype in (dtypes or {}).items():
        with located(f"the dtype of {name!r}"):
            text = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else str(dtype)
            checked[name] = dtype_named(text)
    return checked


def _checked_shape(name: str, shape: Any) -> tuple[Dim, ...]:
    def is_size(dim: Any) -> bool:
        if isinstance(dim, Integral):
            return 0 <= int(dim) < 1 << 63
        return dim is None or (isinstance(dim, str) and dim != "")

    is_list = isinstance(shape, list | tuple | np.ndarray) and len(shape) <= MAX_RANK
    require(
        is_list and all(map(is_size, shape)),
        f"the shape of {name!r} cannot be {shape!r}. "
        "List its sizes, with a name for one that is free: ('batch', 3, 224, 224).",
    )
    return tuple(int(dim) if isinstance(dim, Integral) else dim for dim in shape)


def _with_output_shapes(program: Program) -> Program:
    """Give the outputs the sizes that follow from the inputs' new shapes."""
    from graphrun.inference import inferred
    from graphrun.passes.inline import inlined

    found, types = inferred(inlined(program)).types, dict(program.graph.types)
    for name in program.graph.outputs:
        kind, dims = types.get(name), _dims(found.get(name))
        if isinstance(kind, TensorType) and kind.shape and len(kind.shape) == len(dims):
            pairs = zip(kind.shape, dims, strict=True)
            shape = tuple(new if isinstance(new, int) or old is None else old for old, new in pairs)
            types[name] = replace(kind, shape=shape)
    return replace(program, graph=replace(program.graph, types=types))


def _dims(kind: Type | None) -> tuple[Dim, ...]:
    return kind.shape or () if isinstance(kind, TensorType) else ()
