"""Write nodes as expressions: `b.Where(mask, x * 2, 0)`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike
from onnx import defs

from graphrun.errors import GraphrunError, suggestion
from graphrun.ir.dtypes import DType, code_of_dtype
from graphrun.ir.graph import Graph, Node, SparseTensor
from graphrun.ir.literals import literal, literal_dtype
from graphrun.ir.names import Names
from graphrun.ir.schemas import formal_at, schema_of
from graphrun.ir.types import Dim, Tensor, TensorType, Type

OPSET = 21
_SHARE_CONSTANTS_UP_TO = 64


class Knowledge(Protocol):
    """What is known about one graph's values. Inference's `Scope` works it out."""

    def type(self, name: str) -> Type | None: ...

    def constant(self, name: str) -> Tensor | None: ...

    def add(self, node: Node) -> object: ...

    def nested(self, inputs: Mapping[str, Type | None]) -> Knowledge: ...


def _operator(op: str, reflected: bool = False) -> Callable[[Var, Any], Var]:
    def apply(self: Var, other: Any) -> Var:
        return self._builder.emit(op, *((other, self) if reflected else (self, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Var:
    """A value in the graph being built. Whatever is not known about it is None."""

    name: str
    _scope: Knowledge = field(repr=False)
    _builder: Builder = field(repr=False)

    @property
    def type(self) -> Type | None:
        return self._scope.type(self.name)

    @property
    def constant(self) -> Tensor | None:
        return self._scope.constant(self.name)

    @property
    def dtype(self) -> DType | None:
        return self.type.dtype if isinstance(self.type, TensorType) else None

    @property
    def shape(self) -> tuple[Dim, ...] | None:
        """Each size is an int, a symbolic name, or None."""
        return self.type.shape if isinstance(self.type, TensorType) else None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def astype(self, dtype: DTypeLike) -> Var:
        wanted = np.dtype(dtype)
        same = self.dtype is not None and self.dtype == wanted
        return self if same else self._builder.Cast(self, to=wanted)

    def __bool__(self) -> bool:
        raise GraphrunError(
            f"{self.name!r} has no value until the graph runs, so Python cannot branch on it. "
            "Use b.Where, or write `is None`."
        )

    def __neg__(self) -> Var:
        return self._builder.Neg(self)

    def __abs__(self) -> Var:
        return self._builder.Abs(self)

    def __invert__(self) -> Var:
        return self._builder.Not(self)

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __mod__, __rmod__ = _operator("Mod"), _operator("Mod", reflected=True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)
    __and__, __rand__ = _operator("And"), _operator("And", reflected=True)
    __or__, __ror__ = _operator("Or"), _operator("Or", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __array_ufunc__ = None  # So that NumPy leaves `array * var` to us.


class Builder:
    """`b.Name(*inputs, **attributes)` adds that op of ONNX's opset 21, and gives its output.

    An input is a Var, None for one that is left out, an array, or a Python number or list, which
    takes the dtype that the op needs. A list may hold Vars of one element, as in
    `b.Reshape(x, [rows, -1])`.
    """

    def __init__(self, scope: Knowledge, names: Names, prefix: str = "") -> None:
        self.nodes: list[Node] = []
        self.prefix = prefix
        self._scope = scope
        self._names = names
        self._constants: dict[object, str] = {}

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if not op[:1].isupper():
            raise AttributeError(f"the builder has no {op!r}. ONNX's ops start with a capital.")
        return partial(self.emit, op)

    def var(self, name: str) -> Var:
        """A value that the graph already has."""
        return Var(name, self._scope, self)

    def fresh_name(self, stem: str) -> str:
        """A name for a new value: `stem`, with a number if that is taken."""
        return self._names.fresh(stem)

    def add(self, node: Node) -> Var:
        """Add a node as it is, and give its first output."""
        self.nodes.append(node)
        self._scope.add(node)
        return self.var(node.outputs[0] if node.outputs else "")

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> Var:
        array = literal(value, None if dtype is None else np.dtype(dtype))
        if array.size > _SHARE_CONSTANTS_UP_TO:
            return self.Constant(value=array)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.Constant(value=array).name
        return self.var(self._constants[key])

    def emit(
        self,
        op: str,
        /,
        *inputs: Any,
        opset: int | None = None,
        outputs: int | None = None,
        name: str = "",
        **attributes: Any,
    ) -> Any:
        """Add any op, such as `libnd4j.mergemax`, at any `opset` of its domain.

        Gives a tuple if a number of `outputs` is asked for, or if the op always has several.
        A `name` labels the node and its outputs.
        """
        domain, _, short = op.rpartition(".")
        opset = opset or (1 if domain else OPSET)
        schema = schema_of(domain, short, opset)
        if schema is None and not domain:
            known = (s.name for s in defs.get_all_schemas() if s.name != short)
            raise GraphrunError(f"opset {opset} has no op {op!r}.{suggestion(op, known)}")
        reads = tuple(self._input(schema, inputs, at) for at in range(len(inputs)))
        while reads and not reads[-1]:
            reads = reads[:-1]
        count = outputs or max(1, schema.min_output if schema else 1)
        writes = tuple(self._names.fresh(self.prefix + (name or short)) for _ in range(count))
        given = {key: _attribute(value) for key, value in attributes.items() if value is not None}
        self.add(Node(short, reads, writes, given, opset, domain, name and writes[0]))
        results = tuple(map(self.var, writes))
        return results if outputs or count > 1 else results[0]

    def subgraph(self, body: Callable[..., Var | Iterable[Var]], *inputs: Type | None) -> Graph:
        """A branch or a loop's body. `body` gets a Var for each type, and returns the outputs."""
        declared = {self._names.fresh(f"{self.prefix}input"): kind for kind in inputs}
        outer = self.nodes, self._scope, self._constants
        self.nodes, self._scope, self._constants = [], self._scope.nested(declared), {}
        try:
            result = body(*map(self.var, declared))
            # A subgraph must itself make each of its outputs.
            results = [self.Identity(x) for x in ([result] if isinstance(result, Var) else result)]
            known = declared | {var.name: var.type for var in results}
            types = {name: kind for name, kind in known.items() if kind}
            names = tuple(var.name for var in results)
            return Graph(tuple(self.nodes), tuple(declared), names, types=types)
        finally:
            self.nodes, self._scope, self._constants = outer

    def include(self, graph: Graph, given: Mapping[str, Var] | None = None) -> list[Var]:
        """Add a copy of `graph`, and give its outputs. It reads `given` in place of those names."""
        values = {
            name: self.constant(value.dense() if isinstance(value, SparseTensor) else value)
            for name, value in graph.constants.items()
        } | dict(given or {})
        made = {name for part in graph.walk() for name in part.defined}
        made -= {*graph.captures, *values}
        names = {name: self._names.fresh(name) for name in sorted(made)}
        copy = graph.renamed(names | {name: value.name for name, value in values.items()})
        for node in copy.nodes:
            self.add(node)
        return list(map(self.var, copy.outputs))

    def _input(self, schema: Any, inputs: Sequence[Any], at: int) -> str:
        given = inputs[at]
        if given is None or isinstance(given, Var):
            return "" if given is None else given.name
        if isinstance(given, np.ndarray):
            return self.constant(given).name
        if isinstance(given, list | tuple) and any(isinstance(item, Var) for item in given):
            if all(map(_is_known_size, given)):
                return self.constant(
                    [np.asarray(getattr(x, "constant", x)).item() for x in given]
                ).name
            return self.Concat(*map(self._as_vector, given), axis=0).name
        return self._literal(schema, inputs, at).name

    def _as_vector(self, item: Any) -> Any:
        if not isinstance(item, Var):
            return [item]
        return item if item.rank == 1 else self.Reshape(item, [-1])

    def _literal(self, schema: Any, inputs: Sequence[Any], at: int) -> Var:
        """A Python value, in the dtype of the inputs whose type it must share."""
        others = {place: x for place, x in enumerate(inputs) if isinstance(x, Var | np.ndarray)}
        dtypes = (x.dtype for x in others.values() if x.dtype is not None)
        if schema is None or not schema.inputs:
            return self.constant(inputs[at], literal_dtype(inputs[at], list(dtypes), None))
        formals = schema.inputs
        own = formal_at(formals, at)
        if len(own.types) == 1:  # No type need be inferred.
            return self.constant(inputs[at], literal_dtype(inputs[at], (), own.types))
        peers = [
            x
            for place, x in others.items()
            if own.is_homogeneous and formal_at(formals, place).type_str == own.type_str
        ]
        for peer in peers:
            if peer.dtype is not None:
                return self.constant(inputs[at], peer.dtype)
        if peers:
            return self.CastLike(np.asarray(inputs[at]), peers[0])
        return self.constant(inputs[at], literal_dtype(inputs[at], list(dtypes), own.types))


def _is_known_size(item: Any) -> bool:
    if not isinstance(item, Var):
        return type(item) is int
    return item.constant is not None and item.constant.size == 1 and item.constant.dtype == np.int64


def _attribute(value: Any) -> Any:
    """Convert a value to an attribute. A dtype, as for Cast's `to`, becomes its ONNX number."""
    if isinstance(value, list | tuple | range):
        return tuple(map(_attribute, value))
    if isinstance(value, np.dtype | type):
        return code_of_dtype(np.dtype(value))
    if isinstance(value, np.generic):
        value = value.item()
    return int(value) if isinstance(value, bool) else value
