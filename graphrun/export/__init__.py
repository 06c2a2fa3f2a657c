"""Standard ONNX at a chosen opset."""

from dataclasses import replace

from graphrun.errors import GraphrunError, require
from graphrun.export.checking import check_nodes, checked, is_onnxruntimes
from graphrun.export.opsets import converted, in_first_opsets, newest_opset
from graphrun.export.repairs import repaired
from graphrun.export.tidying import tidied
from graphrun.formats.onnx.writer import least_ir_version
from graphrun.ir import Graph, Node, Program
from graphrun.ir.builder import OPSET
from graphrun.ir.schemas import is_standard_op
from graphrun.ops.lowering import has_lowering
from graphrun.passes.inline import inlined
from graphrun.passes.interface import without_listed_constants
from graphrun.passes.lower import lowered

# What onnxruntime 1.32 loads.
PORTABLE_OPSETS = range(7, 29)
NEWEST_PORTABLE_IR = 14
_FIRST_IR_WITH_NOTES = 10


def exported(
    program: Program,
    opset: int | None = None,
    optimize: bool = False,
    *,
    keep_form: bool = False,
    portable: bool = True,
) -> Program:
    """`program` in standard ops, with one opset for each domain and typed inputs and outputs.

    It passes ONNX's full check. With `keep_form`, functions and sparse constants stay as they are,
    unless some node has to be rewritten. Unless `portable`, onnxruntime's own ops stay too.
    """
    flat = inlined(program)
    check_nodes(flat)

    def must_go(node: Node) -> bool:
        is_kept = not portable and is_onnxruntimes(node)
        return not (is_kept or is_standard_op(node.domain, node.op))

    graph = repaired(in_first_opsets(lowered(flat, lambda n: must_go(n) and has_lowering(n))))
    if node := next(filter(must_go, graph.all_nodes()), None):
        raise GraphrunError(
            f"{node} is not a standard op, and has no lowering to standard ops. "
            "Give the op a lowering, or save the graph as .json."
        )
    if optimize:
        graph, opsets = _optimized(without_listed_constants(graph, program), program, opset)
    else:
        graph, opsets = _at_best_opset(graph, program, opset)
    if keep_form and graph is flat and opsets[""] == program.opsets.get("", opsets[""]):
        ir_version = program.ir_version and min(program.ir_version, NEWEST_PORTABLE_IR)
        result = replace(program, graph=tidied(program.graph, flat), ir_version=ir_version)
    else:
        graph = without_listed_constants(graph, program)
        result = _rebuilt(program, tidied(graph, graph, dense=True), opsets)
    return checked(result)


def at_opset(program: Program, opset: int | None) -> Program:
    """`program` with ONNX's own ops at `opset`, by default their own. Custom ops stay."""
    flat = inlined(program)
    check_nodes(flat)
    declared = program.opsets
    is_uniform = all(n.opset == declared.get(n.domain, n.opset) for n in program.graph.all_nodes())
    if is_uniform and opset in (None, declared.get("")):
        return program
    graph, opsets = _at_best_opset(flat, program, opset)
    return _rebuilt(program, without_listed_constants(graph, program), opsets)


def _optimized(graph: Graph, program: Program, opset: int | None) -> tuple[Graph, dict[str, int]]:
    """Optimize after converting the opset, and before, as an older one may need constants."""
    from graphrun.passes.optimize import optimized
    from graphrun.passes.transposes import without_transposes

    graph = optimized(graph)
    choices = []
    for each in dict.fromkeys((graph, without_transposes(graph))):
        result, opsets = _at_best_opset(each, program, opset)
        choices.append((result if result is graph else optimized(result), opsets))
    return min(choices, key=lambda choice: sum(1 for _ in choice[0].all_nodes()))


def _at_best_opset(
    graph: Graph, program: Program, opset: int | None
) -> tuple[Graph, dict[str, int]]:
    """Convert to `opset`: by default the program's own, or else the nearest that works."""
    newest = {"": program.opsets.get("", 0)}
    for node in graph.all_nodes():
        newest[node.domain] = max(node.opset, newest.get(node.domain, 0))
    if opset is None:
        own = program.opsets.get("", newest[""] or OPSET)
        near = min(max(newest[""], 13), PORTABLE_OPSETS[-1])
        choices = [own] * (own in PORTABLE_OPSETS) + [near, max(near, OPSET), newest[""] or near]
    else:
        last = newest_opset()
        is_known = opset in range(1, last + 1)
        require(is_known, f"there is no opset {opset!r}. The installed onnx has 1 to {last}.")
        choices = [int(opset)]
    failures = []
    for choice in dict.fromkeys(choices):
        opsets = newest | {"": choice}
        try:
            return converted(graph, opsets), opsets
        except GraphrunError as error:
            failures.append(error)
    raise failures[0]


def _rebuilt(program: Program, graph: Graph, opsets: dict[str, int]) -> Program:
    result = replace(program, graph=graph, opsets=opsets, functions=())
    notes = (graph.notes, *graph.value_notes.values(), *(node.notes for node in graph.all_nodes()))
    has_notes = any(one.metadata for one in notes)
    version = max(least_ir_version(result), _FIRST_IR_WITH_NOTES if has_notes else 0)
    if opsets[""] == program.opsets.get(""):
        version = max(version, min(program.ir_version or 0, NEWEST_PORTABLE_IR))
    return replace(result, ir_version=version)
