"""Writes a library's source code: the header, the example, the Python module and the C tables.

Names come from a model's file, so each passes through a function that keeps it text.
"""

import ast
import inspect
import py_compile
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from graphrun.errors import printable
from graphrun.formats.inputs.dimensions import free_dims
from graphrun.formats.tables.thresholds import has_thresholds
from graphrun.inference import inferred
from graphrun.ir import Dim, Tensor, TensorType
from graphrun.ir.dtypes import DTYPES, DType, code_of_dtype, dtype_name, dtype_of_code
from graphrun.kernels import opcodes, python_api
from graphrun.library import binding
from graphrun.library.embedding import Patch
from graphrun.library.folder import BINDING, BYTECODE, EXAMPLE, HEADER, WEIGHTS, write_stamped
from graphrun.library.interface import LibraryInterface
from graphrun.library.toolchain import IMPORT_LIBRARY, LIBRARY_FILES, Platform
from graphrun.library.weights_file import CHUNK_BYTES
from graphrun.limits import MOST_THREADS

C_SOURCES = ("library.c", "embedded.S")
_INCLUDED = ("system.h", "cpu.h")
_C_TYPES = {"float32": "float", "float64": "double"}
_LEAST_MAX_RANK = 8
_HUGE_PAGE_ADVICE = 14
# The example spells out an input of up to so many integers, since they may be sizes.
_FEW_ELEMENTS = 8


class CType(NamedTuple):
    """A dtype: ONNX's number, the bytes of an element, and the C type that holds one."""

    name: str
    code: int
    size: int
    c_type: str

    @classmethod
    def of(cls, dtype: DType) -> "CType":
        integer = f"{'u' * (not dtype.name.startswith('int'))}int{8 * dtype.itemsize}_t"
        c_type = _C_TYPES.get(dtype.name, integer)
        return cls(dtype_name(dtype), code_of_dtype(dtype), dtype.itemsize, c_type)


class Edge(NamedTuple):
    """An input or an output. The fields after `description` are for inputs, as in `input_rule`."""

    name: str
    dtype: CType
    dims: tuple[Dim, ...] | None
    description: str
    registers: int = 0
    low: Sequence[int] = ()
    high: Sequence[int] = ()
    grows: int = -1
    first: int = -1
    first_shape: tuple[int, ...] = ()

    @property
    def is_state(self) -> bool:
        return self.first >= 0

    @property
    def rank(self) -> int:
        return -1 if self.dims is None else len(self.dims)

    @property
    def shape(self) -> list[int]:
        return [dim if isinstance(dim, int) else -1 for dim in self.dims or ()]


class SourceWriter:
    """Writes the source files of the library `name`.

    `state` has the offsets of the states' first values, `caches` the axes along which inputs grow,
    and `results` the dtypes and the ranks that each output has in some block.
    """

    def __init__(
        self,
        name: str,
        platform: Platform,
        interface: LibraryInterface,
        state: Mapping[str, int],
        caches: Mapping[str, int],
        results: Sequence[set[tuple[int, int]]],
    ) -> None:
        self._name, self._platform, self._interface = name, platform, interface
        self._inputs = _inputs(interface, state, caches)
        self._outputs = _outputs(interface, results)
        codes, ranks = zip(*set().union(*results), strict=True)
        output_dtypes = [CType.of(dtype_of_code(code)) for code in sorted(set(codes))]
        self._dtypes = {*output_dtypes, *(each.dtype for each in self._inputs)}
        self._values = {
            "name": name,
            "NAME": name.upper(),
            "header_file": HEADER.format(name),
            "weights_file": WEIGHTS.format(name),
            "inputs": self._inputs,
            "outputs": self._outputs,
            "output_dtypes": output_dtypes,
            "max_rank": max(_LEAST_MAX_RANK, *ranks, *(each.rank for each in self._inputs)),
            "dtypes": [x for x in map(CType.of, DTYPES) if x in self._dtypes or _is_usual(x)],
        }

    def write_private(self, work: Path, numbers: Mapping[str, int], **programs: Any) -> None:
        """Write what `C_SOURCES` need. `numbers` become macros."""
        functions = []
        for file in (*C_SOURCES, *_INCLUDED):
            text, *_ = _templates().loader.get_source(_templates(), file)  # type: ignore[union-attr]
            (work / file).write_text(text, "utf-8")
            functions += re.findall(r"^PUBLIC .*\blibrary_(\w+)\(", text, re.MULTILINE)
        counts = {"INPUT_COUNT": len(self._inputs), "OUTPUT_COUNT": len(self._outputs)}
        constants = {**_runtime_constants(), **counts, **numbers}
        names = list(map(dtype_name, DTYPES))
        values = {"functions": functions, "constants": constants, "dtype_names": names, **programs}
        (work / "program.h").write_text(self._rendered("program.h", **values), "utf-8")
        header = self._rendered("header.h", name="library", NAME="LIBRARY")
        (work / "public.h").write_text(header, "utf-8")

    def write_public(self, folder: Path, fingerprint: int, sample: Mapping[str, Tensor]) -> None:
        """Write the header, the Python module, and an example that runs on inputs like `sample`."""
        samples = {name: _example_input(value) for name, value in sample.items()}
        example = self._rendered("example.c", samples=samples, build_lines=self._build_lines())
        write_stamped(folder / HEADER.format(self._name), self._rendered("header.h"))
        write_stamped(folder / EXAMPLE, example)
        write_stamped(module := folder / BINDING, self._binding(fingerprint))
        # In a read-only folder, Python would compile it at each start. That takes 3 ms.
        bytecode = folder / BYTECODE / f"{module.stem}.{sys.implementation.cache_tag}.pyc"
        by_hash = py_compile.PycInvalidationMode.CHECKED_HASH
        py_compile.compile(str(module), str(bytecode), BINDING, True, 0, by_hash)

    def _rendered(self, template: str, **values: Any) -> str:
        return _templates().get_template(f"{template}.jinja").render(self._values | values)

    def _build_lines(self) -> list[str]:
        if self._platform.system == "windows":
            return [f"cl example.c {IMPORT_LIBRARY.format(self._name)}", "example.exe"]
        origin = "@loader_path" if self._platform.system == "macos" else "'$ORIGIN'"
        return [f"cc example.c -L. -l{self._name} -Wl,-rpath,{origin} -o example", "./example"]

    def _binding(self, fingerprint: int) -> str:
        """Return `binding.py`, with `python_api.py` for its import, and the model's facts."""
        name, (graph, _, state) = self._name, self._interface
        facts = {
            "name": name,
            "platform": str(self._platform),
            "library": LIBRARY_FILES[self._platform.system].format(name),
            "weights": WEIGHTS.format(name),
            "fingerprint": fingerprint,
            "dtypes": {each.code: each.name for each in sorted(self._dtypes)},
            "inputs": [(x.name, x.dtype.code, x.dims) for x in self._inputs],
            "outputs": [(x.name, x.dtype.code, x.dims) for x in self._outputs],
            "caches": {x.name: x.grows for x in self._inputs if x.grows >= 0},
            "unrounded": [x.name for x in self._inputs if has_thresholds(graph, x.name)],
            "state": {
                x.name: (x.first, state[x.name].nbytes, x.first_shape)
                for x in self._inputs
                if x.is_state
            },
        }
        lines = "".join(f"    {key!a}: {value!a},\n" for key, value in facts.items())
        api = inspect.getsource(python_api)
        api = "".join(api.splitlines(True)[ast.parse(api).body[0].end_lineno :]).strip()
        source = re.sub("from graphrun.*", lambda _: f"{api}\n", inspect.getsource(binding))
        return source.replace("_MODEL: dict[str, Any] = {}", f"_MODEL = {{\n{lines}}}")


def _inputs(
    interface: LibraryInterface, state: Mapping[str, int], caches: Mapping[str, int]
) -> list[Edge]:
    edges, registers = [], 0
    for name in interface.graph.inputs:
        kind: Any = interface.graph.types[name]
        bounds, free = interface.bounds(name), free_dims(name, kind)
        sizes = ["?" if dim is None else str(dim) for dim in kind.shape]
        for axis, dim in free.items():
            sizes[axis] += "={}..{}".format(*bounds[axis]) * (dim in interface.ranges)
        description = printable(f"{dtype_name(kind.dtype)}[{', '.join(sizes)}]")
        limits = [low for low, _ in bounds], [high for _, high in bounds]
        edge = Edge(name, CType.of(kind.dtype), kind.shape, description, registers, *limits)
        if name in state:
            edge = edge._replace(first=state[name], first_shape=interface.state[name].shape)
        edges.append(edge._replace(grows=caches.get(name, -1)))
        registers += 2 + len(bounds)
    return edges


def _outputs(interface: LibraryInterface, results: Sequence[set[tuple[int, int]]]) -> list[Edge]:
    """Describe the outputs. A declared shape counts only if the program gives that rank."""
    graph, edges = interface.graph, []
    types = graph.types
    if any(getattr(types.get(name), "shape", None) is None for name in graph.outputs):
        types = inferred(graph).types
    for name, forms in zip(graph.outputs, results, strict=True):
        dtype, ranks = dtype_of_code(min(forms)[0]), {rank for _, rank in forms}
        dims = getattr(types.get(name), "shape", None)
        if dims is None or ranks != {len(dims)}:
            dims = (None,) * min(ranks) if len(ranks) == 1 else None
        edges.append(Edge(name, CType.of(dtype), dims, printable(str(TensorType(dtype, dims)))))
    return edges


def _example_input(value: Tensor) -> dict[str, Any]:
    """Return how the example fills an input. Zeros will not do for sizes, masks and divisors."""
    is_integer = value.dtype.kind in "iub"
    is_spelled = is_integer and value.size <= _FEW_ELEMENTS
    is_number = (is_integer or value.dtype.name in _C_TYPES) and value.size
    return {
        "shape": value.shape,
        "count": value.size,
        "elements": [int(x) for x in value.flat] if is_spelled else [],
        "is_ones": not is_spelled and is_number and value.min() >= 0 and 0 < value.max() <= 2,
    }


def _is_usual(dtype: CType) -> bool:
    return bool(re.fullmatch(r"bool|float(16|32|64)|u?int(8|16|32|64)", dtype.name))


def _runtime_constants() -> dict[str, int]:
    """Return the numbers that the C code shares with the runtime and with this package."""
    enums = {
        "REGISTER": opcodes.Register,
        "COMMAND": opcodes.Command,
        "STATUS": opcodes.Status,
        "SYSTEM": opcodes.SystemFunction,
        "OUTPUT": opcodes.Output,
        "HEADER": opcodes.Header,
        "PATCH": Patch,
    }
    numbers = ("OUTPUT_WORDS", "POOL_BYTES", "WORKER_BYTES", "HUGE_PAGE")
    marks = ("INTEGER_MARK", "FLOAT_MARK", "CAUSE_MARK")
    return {
        **{f"{prefix}_{x.name}": x.value for prefix, enum in enums.items() for x in enum},
        **{name: getattr(opcodes, name) for name in numbers},
        **{name: ord(getattr(opcodes, name)) for name in marks},
        "BUFFER_HEADER_BYTES": opcodes.HEADER_BYTES,
        "MOST_THREADS": MOST_THREADS,
        "CHUNK_BYTES": CHUNK_BYTES,
        "HUGE_PAGE_ADVICE": _HUGE_PAGE_ADVICE,
    }


def _c_string(text: str) -> str:
    """Return a C string literal. It has no question mark, which could start a trigraph."""
    data = text.encode(errors="backslashreplace").replace(b"\0", b"\\x00")
    return '"' + re.sub(rb'[^ -~]|["\\?]', lambda x: b"\\%03o" % x[0][0], data).decode() + '"'


def _commented(text: str) -> str:
    """Return text that can stand inside a C comment, and neither end it nor start another."""
    return re.sub(r"(?<=\*)/|/(?=\*)|(?<=\?\?)[^?,\]]", lambda x: f"\\x{ord(x[0]):02x}", text)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("graphrun.library"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"c_string": _c_string, "commented": _commented, "quoted": repr}
    return environment
