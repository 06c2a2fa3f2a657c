"""A node joined to its op: checked once, then called many times."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, LimitError, listing, located, require, suggestion
from graphrun.ir import Graph, Node, SparseTensor, Tensor, Type, Value, describe
from graphrun.ir.dtypes import NARROW_FLOATS, STRING, DType, dtype_name, schema_name
from graphrun.limits import COUNTED_BYTES, hold
from graphrun.ops.registry import find_op, registered_ops
from graphrun.ops.signature import (
    OUTPUT_COUNT,
    Signature,
    check_opset,
    python_parameters,
    signature,
)

_HARDWARE_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
_PYTHON_TYPES: dict[str, Any] = {
    "INT": int,
    "FLOAT": float,
    "STRING": str,
    "TENSOR": np.ndarray,
    "SPARSE_TENSOR": SparseTensor,
    "GRAPH": Graph,
    "TYPE_PROTO": Type,
}


@dataclass(frozen=True, slots=True)
class Body:
    """A subgraph as a control-flow op gets it. Call it with its inputs, for its outputs."""

    graph: Graph
    run: Callable[[dict[str, Value]], list[Value]]
    captured: Mapping[str, Value]
    # Whether a visitor sees the values inside it.
    is_watched: bool = False

    def __call__(self, *inputs: Value) -> list[Value]:
        names = self.graph.inputs
        if len(inputs) != len(names):
            names = self.graph.required_inputs
        require(len(inputs) == len(names), f"its body has {len(names)} inputs, not {len(inputs)}")
        return self.run({**self.captured, **dict(zip(names, inputs, strict=True))})


# In a node's metadata: the condition that it checks. ONNX has no op for that.
ASSERTS_KEY = "graphrun.asserts"


class BoundOp:
    """A node's op, checked and ready to call. `attributes` includes the defaults."""

    __slots__ = ("_accepted", "_function", "attributes", "node", "op", "signature")

    def __init__(self, node: Node) -> None:
        check_opset(node.domain, node.opset)
        definition = find_op(node)
        if definition is None:
            raise GraphrunError(_unknown_ops_message([node]))
        self.node, self.op = node, definition
        self.signature = signature(definition, node.opset)
        try:
            _check_counts(node, self.signature)
            self.attributes = _attributes(node, self.signature)
            self._function = self.bind(definition.function, cache={})
        except GraphrunError as error:
            raise GraphrunError(f"{node}: {error}") from None
        self._accepted: set[tuple[DType | None, ...]] = set()

    def bind(
        self,
        function: Callable[..., Any],
        /,
        leading: int = 0,
        owner: str = "graphrun",
        **offered: Any,
    ) -> Callable[..., Any]:
        """`function`, ready for `leading` arguments of the caller's own and then the node's inputs.

        Ops, decompositions, gradient rules and the compiler's rules all get their arguments here.
        It is given the attributes, and those of `offered` that it names. An attribute that it
        cannot take is refused, never ignored.
        """
        keywords = self.keywords(function, owner, **offered)
        needed = sum(
            formal.kind <= formal.POSITIONAL_OR_KEYWORD
            and formal.default is formal.empty
            and name not in keywords
            for name, formal in python_parameters(function).items()
        )
        bound = partial(function, **keywords)
        if padding := (None,) * (needed - leading - len(self.node.inputs)):
            return lambda *arguments, **more: bound(*arguments, *padding, **more)
        return bound

    def keywords(
        self, function: Callable[..., Any], /, owner: str = "graphrun", **offered: Any
    ) -> dict[str, Any]:
        """The keywords that `bind` gives to `function`."""
        formals = python_parameters(function)
        takes_any = any(formal.kind == formal.VAR_KEYWORD for formal in formals.values())
        offered[OUTPUT_COUNT] = len(self.node.outputs)
        keywords = {name: value for name, value in offered.items() if name in formals}
        for name, value in self.attributes.items():
            formal = formals.get(name)
            if formal is not None and formal.kind != formal.POSITIONAL_ONLY:
                if value is not None or formal.default is formal.empty:
                    keywords[name] = value
            elif takes_any:
                keywords[name] = value
            else:
                default = self.signature.attributes[name].default
                is_default = value is default or np.array_equal(value, default)
                require(is_default, f"{owner} does not support its attribute {name!r}.")
        return keywords

    def __call__(self, inputs: Sequence[Value], bodies: Mapping[str, Body] | None = None) -> Any:
        """Run the op, and give the node's outputs as a tuple."""
        try:
            self.check_dtypes(tuple([getattr(value, "dtype", None) for value in inputs]))
            outputs = self.compute(inputs, bodies)
            for value in outputs:
                if type(value) is np.ndarray and value.nbytes >= COUNTED_BYTES:
                    _count_if_new(value, inputs)
        except Exception as error:
            raise self.failure(error, inputs) from error
        return outputs

    def compute(self, inputs: Sequence[Value], bodies: Mapping[str, Body] | None = None) -> Any:
        """Like a call, but for any dtype that the function can handle, and with its raw errors."""
        narrow = self.op.widen and any(map(_is_narrow, inputs))
        given = [x.astype(np.float32) if _is_narrow(x) else x for x in inputs] if narrow else inputs
        result = self._function(*given, **bodies) if bodies else self._function(*given)
        if type(result) is np.ndarray and len(self.node.outputs) == 1 and not narrow:
            return (result,)
        outputs = self._as_outputs(result)
        return self._rounded(outputs, inputs) if narrow else outputs

    def _as_outputs(self, result: Any) -> tuple[Value, ...]:
        results = result if isinstance(result, tuple) else (result,)
        count = len(self.node.outputs)
        surplus = any(self.node.outputs[len(results) :])
        require(not surplus, f"it has {count} outputs, but the op gives {len(results)}")
        return tuple(map(_as_value, results[:count])) + (None,) * (count - len(results))

    def _rounded(self, outputs: tuple[Value, ...], inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Round each output back to the narrow dtype of the input whose type it shares."""
        narrow = {
            self.signature.input(at).group: value.dtype
            for at, value in reversed(list(enumerate(inputs)))
            if _is_narrow(value)
        }
        return tuple(
            value.astype(narrow[group])
            if (group := self.signature.output(at).group) in narrow
            and isinstance(value, np.ndarray)
            and value.dtype.kind == "f"
            else value
            for at, value in enumerate(outputs)
        )

    def check_dtypes(self, dtypes: tuple[DType | None, ...]) -> None:
        """Refuse what the schema forbids. None stands for anything but a tensor."""
        if dtypes in self._accepted:
            return
        groups: dict[str, DType] = {}
        for at, dtype in enumerate(dtypes):
            formal = self.signature.input(at)
            if formal.types is None or not self.node.inputs[at]:
                continue
            require(formal.types, f"graphrun does not support its input {formal.name!r}")
            if dtype is None:
                only_tensors = all(kind.startswith("tensor") for kind in formal.types)
                require(not only_tensors, f"its input {formal.name} must be a tensor")
                continue
            kind = f"tensor({schema_name(dtype)})"
            if kind not in formal.types and f"optional({kind})" not in formal.types:
                takes_tensors = any(t.startswith(("tensor", "optional(t")) for t in formal.types)
                require(takes_tensors, f"its input {formal.name} cannot be a tensor")
                raise GraphrunError(
                    f"at opset {self.node.opset}, its input {formal.name} cannot be "
                    f"{dtype_name(dtype)}. Cast it first"
                )
            first = groups.setdefault(formal.group, dtype) if formal.group else dtype
            if first != dtype:
                raise GraphrunError(
                    f"it mixes {dtype_name(first)} with {dtype_name(dtype)}. Cast one to the other"
                )
        self._accepted.add(dtypes)

    def failure(self, error: Exception, inputs: Sequence[Value]) -> GraphrunError:
        """`error`, with the node and its inputs named."""
        kind = LimitError if isinstance(error, LimitError | MemoryError) else GraphrunError
        if kind is GraphrunError and (message := failed_assertion(self.node)):
            return kind(message)
        cause = (str(error) or type(error).__name__).strip().rstrip(".")
        given = ", ".join(
            f"{name!r} {describe(value)}"
            for name, value in zip(self.node.inputs[:12], inputs, strict=False)
            if name
        )
        return kind(f"{self.node} failed: {cause}." + (f" Its inputs: {given}." if given else ""))


def failed_assertion(node: Node) -> str | None:
    """The error of a node that is only there to fail when a condition is false, or else None."""
    condition = node.source.notes.metadata.get(ASSERTS_KEY)
    return condition and (
        f"the model asserts {condition!r}, which is false for these inputs. "
        "Change them, or export the model again without that check."
    )


def _count_if_new(result: Tensor, inputs: Sequence[Value]) -> None:
    """Count a result against the memory limit, unless it is a view of an input, or read-only like a
    weight or a broadcast."""
    owner = result if result.base is None else result.base
    is_given = any(owner is x or owner is getattr(x, "base", None) for x in inputs)
    if type(owner) is np.ndarray and result.flags.writeable and not is_given:
        hold(owner, owner.nbytes)


def unknown_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.all_nodes() if find_op(node) is None]


def check_ops(graph: Graph) -> None:
    """Refuse a graph with ops that we cannot run, and name them all at once."""
    for domain, opset in {(node.domain, node.opset) for node in graph.all_nodes()}:
        check_opset(domain, opset)
    if nodes := unknown_nodes(graph):
        raise GraphrunError(_unknown_ops_message(nodes))


def _unknown_ops_message(nodes: Sequence[Node]) -> str:
    if blocked := [node for node in nodes if node.domain in _HARDWARE_DOMAINS]:
        return (
            f"{blocked[0]} is laid out for the processor that the file was saved on. onnxruntime "
            "writes such ops to optimized_model_filepath at its default level, ORT_ENABLE_ALL. Use "
            "the original model, or save it again with graph_optimization_level set to "
            "ORT_ENABLE_EXTENDED or ORT_ENABLE_BASIC."
        )
    first_use = {node.full_op: node for node in reversed(nodes)}
    lines = []
    for name, node in sorted(first_use.items()):
        if name in registered_ops():
            hint = f" It exists from opset {min(registered_ops()[name])}, not in {node.opset}."
        else:
            hint = suggestion(name, registered_ops())
        lines.append(f"\n  {name!r}, first in node {node.label!r}.{hint}")
    return (
        f"it uses {'an op' if len(lines) == 1 else f'{len(lines)} ops'} that graphrun does not "
        f"know:{''.join(lines)}\n`graphrun ops` lists the known ops; --plugin adds your own."
    )


def _check_counts(node: Node, accepted: Signature) -> None:
    for what, names, counts in (
        ("inputs", node.inputs, accepted.input_counts),
        ("outputs", node.outputs, accepted.output_counts),
    ):
        if len(names) < counts.start:
            raise GraphrunError(f"it has {len(names)} {what}, but needs at least {counts.start}.")
        if len(names) >= counts.stop:
            raise GraphrunError(f"it has {len(names)} {what}, but takes at most {counts[-1]}.")
    for at, name in enumerate(node.inputs):
        if not name and not accepted.input(at).optional:
            raise GraphrunError(f"its input {accepted.input(at).name} cannot be left out.")


def _attributes(node: Node, accepted: Signature) -> dict[str, Any]:
    for name in node.attributes:
        # ONNX keeps names that start with two underscores for tools' own notes.
        if name not in accepted.attributes and not name.startswith("__"):
            hint = suggestion(name, accepted.attributes)
            raise GraphrunError(
                f"at opset {node.opset}, the op has no attribute {name!r}."
                + (hint or f" Its attributes: {listing(accepted.attributes)}.")
            )
    values = {}
    for name, formal in accepted.attributes.items():
        if name == "consumed_inputs":  # In opset 1, a hint about memory with no effect.
            continue
        if name in node.attributes:
            with located(f"attribute {name!r}"):
                values[name] = typed_attribute(node.attributes[name], formal.kind)
        elif formal.required:
            raise GraphrunError(f"the attribute {name!r} is required.")
        else:
            values[name] = formal.default
    return values


def typed_attribute(value: Any, kind: str | None) -> Any:
    """`value` as an attribute of that kind. An int serves for a float."""
    if kind is None:
        return value
    is_list = kind.endswith("S")
    items = value if isinstance(value, tuple) else (value,)
    found = set(map(type, items))
    if kind.startswith("FLOAT") and int in found and found <= {int, float}:
        items, found = tuple(map(float, items)), {float}
    wanted = _PYTHON_TYPES[kind.removesuffix("S")]
    if is_list != isinstance(value, tuple) or not all(issubclass(t, wanted) for t in found):
        raise GraphrunError(f"it must be of type {kind.lower()}, but is {repr(value)[:60]}.")
    return items if is_list else items[0]


def _is_narrow(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in NARROW_FLOATS


def _as_value(result: Any) -> Value:
    """Turn the scalars that NumPy gives into arrays of rank 0."""
    if isinstance(result, str):
        return np.array(result, STRING)
    return np.asarray(result) if isinstance(result, np.generic | bool) else result
