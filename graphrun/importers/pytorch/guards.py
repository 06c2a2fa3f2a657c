"""What the export assumed of its inputs' sizes: its guards, its bounds and its equal sizes."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from graphrun.errors import GraphrunError
from graphrun.formats.inputs.conditions import Condition, parsed_expression
from graphrun.formats.inputs.size_guards import InputSizes
from graphrun.importers.pytorch import schema
from graphrun.importers.pytorch.archive import Archive
from graphrun.importers.pytorch.containers import argument_paths
from graphrun.importers.pytorch.dataflow import input_names
from graphrun.ir import TensorType
from graphrun.ir.names import Names

# A guard on how a tensor lies in memory says nothing about the arrays that a run is given.
_ON_LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)|IsNonOverlappingAndDense")
# What is left of a guard that made two sizes one symbol.
_TRIVIAL = re.compile(r"(\w+) == \1($| or )")
_FUNCTION_NAMES = {"sym_float": "float", "_sym_sqrt": "sqrt"}


def required_sizes(archive: Archive) -> dict[str, InputSizes]:
    """The requirements of each input that has any."""
    module, graph = archive.module, archive.module.graph
    pairs = zip(input_names(graph), module.signature.input_specs, strict=False)
    arguments = [name for name, spec in pairs if {"user_input", "constant_input"} & set(spec)]
    sizes = {name: graph.sizes_of(name) for name in arguments if name}
    taken = Names(x.dim for each in sizes.values() for x in each if isinstance(x.dim, str))
    # A free size goes by its symbol. One that is a formula gets a name of its own.
    terms = {
        name: [taken.fresh("size").replace("/", "_") if x.dim is None else x.dim for x in each]
        for name, each in sizes.items()
    }
    free = {
        term: size
        for name in sizes
        for term, size in zip(terms[name], sizes[name], strict=True)
        if isinstance(term, str)
    }
    if not free:
        return {}
    sources: dict[tuple[str, ...], list[int | str]]
    sources = {("flat_args", str(at)): terms.get(name, []) for at, name in enumerate(arguments)}
    paths = zip(argument_paths(module), arguments, strict=False)
    sources |= {path: terms.get(name, []) for path, name in paths}
    guards = (_translated(x, sources) for x in archive.guards if not _ON_LAYOUT.search(x))
    found = [*map(Condition, _bounds(free, archive.ranges)), *guards]
    conditions = {x.text: x for x in found if x.names and not _TRIVIAL.match(x.text)}.values()

    uses = Counter(term for each in terms.values() for term in each if term in free)
    guarded = {name for x in conditions for name in x.names} | {x for x in uses if uses[x] > 1}
    return {
        name: InputSizes(
            [term if isinstance(term, str) and term in guarded else None for term in each],
            [x.text for x in conditions if set(x.names) & set(each)],
            [size.example for size in sizes[name]],
        )
        for name, each in terms.items()
        if guarded.intersection(each)
    }


def with_pinned_sizes(kind: TensorType, required: InputSizes) -> TensorType:
    """Fix each size that may have only one value, since every runtime checks a fixed size."""
    matches = (re.fullmatch(r"(\w+) == (\d{1,18})", text) for text in required.conditions)
    pinned = {found[1]: int(found[2]) for found in matches if found}
    pairs = zip(required.names, kind.shape or (), strict=False)
    return replace(kind, shape=tuple(pinned.get(name or "", dim) for name, dim in pairs))


def _bounds(
    free: Mapping[str, schema.SymInt], ranges: Mapping[str, schema.RangeConstraint]
) -> Iterator[str]:
    """The conditions that the sizes' ranges and formulas stand for.

    A `Dim` may be derived from another as `a * dim + b`. Any other formula has a guard.
    """
    roots = {term: term for term, size in free.items() if size.dim}
    for term, size in free.items():
        if not (linear := size.linear):
            continue
        factor, symbol, offset = linear
        scale = f"{factor} * " * (factor != 1)
        shift, back = (f" {'+-'[x < 0]} {abs(x)}" * bool(x) for x in (offset, -offset))
        if symbol not in roots:
            roots[symbol] = f"(({term}{back}) // {factor})"
            yield from [f"{term} % {factor} == {offset % factor}"] * (factor != 1)
        elif term != symbol:
            yield f"{term} == {scale}{roots[symbol]}{shift}"
        ends = ranges.get(f"{scale.replace(' ', '')}{symbol}{shift}", schema.RangeConstraint())
        # The export assumes that every size is at least 2, yet PyTorch lets 0 and 1 run.
        yield from [f"{term} >= {ends.min_val}"] * ((ends.min_val or 0) > 2)
        yield from [f"{term} <= {ends.max_val}"] * (ends.max_val is not None)


def _translated(guard: str, sources: Mapping[tuple[str, ...], list[int | str]]) -> Condition:
    """A guard such as `L['x'].size()[0] > 4`, with each size as its name or its fixed value."""
    with suppress(GraphrunError, LookupError, RecursionError):
        return Condition(ast.unparse(_SizeNamer(sources).visit(parsed_expression(guard))))
    raise GraphrunError(
        f"it has a guard on its inputs' sizes that graphrun cannot check: {guard[:200]!r}. "
        "Export it with those sizes fixed."
    )


class _SizeNamer(ast.NodeTransformer):
    """Replaces the parts of a guard that refer to Python's objects."""

    def __init__(self, sources: Mapping[tuple[str, ...], list[int | str]]) -> None:
        self._sources = sources

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(axis))):
                return self._term(source, axis)
            case ast.Attribute(ast.Name("math"), "inf") | ast.Name("inf"):
                return ast.Constant(float("inf"))
            case ast.Attribute(ast.Name("math" | "torch"), name):
                return ast.Name(_FUNCTION_NAMES.get(name, name))
            case ast.Subscript() | ast.Attribute():  # An input that is an int.
                return self._term(node, 0)
        return self.generic_visit(node)

    def _term(self, source: ast.expr, axis: int) -> ast.expr:
        first, *rest = path = _path(source)
        # The items of `*args` are saved as `args_0` and so on, and those of `**kwargs` by key.
        choices = path, ("_".join([first, *rest[:1]]), *rest[1:]), tuple(rest)
        term = self._sources[next((x for x in choices if x in self._sources), path)][axis]
        return ast.Name(term) if isinstance(term, str) else ast.Constant(term)


def _path(source: ast.expr) -> tuple[str, ...]:
    """The steps of `L['batch'].images[0]`."""
    match source:
        case ast.Subscript(ast.Name("L"), ast.Constant(name)):
            return (str(name),)
        case ast.Subscript(owner, ast.Constant(step)) | ast.Attribute(owner, step):
            return (*_path(owner), str(step))
    raise LookupError
