"""Write the quantizer's nodes, at the model's own opset and under readable names."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from graphrun.ir import Graph, Node, Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import code_of_dtype
from graphrun.rewrite import Match, Op, Rule, rewrite


class NodeWriter:
    """Adds nodes to a builder. Values are given by name, so no type is ever inferred."""

    def __init__(self, builder: Builder, opset: int) -> None:
        self.builder, self.opset = builder, opset

    def add(
        self, op: str, *inputs: str, to_value: str = "", name: str = "", **attributes: Any
    ) -> str:
        """Add a node and give its output, which is `to_value` or is named after its first input."""
        domain, _, op = op.rpartition(".")
        output = to_value or self.builder.fresh_name(f"{inputs[0]}/{op}")
        opset = 1 if domain else self.opset
        return self.builder.add(Node(op, inputs, (output,), attributes, opset, domain, name)).name

    def cast(self, value: str, dtype: DTypeLike, to_value: str = "") -> str:
        return self.add("Cast", value, to_value=to_value, to=code_of_dtype(np.dtype(dtype)))

    def constant(self, stem: str, array: Tensor) -> str:
        return self.add("Constant", to_value=self.builder.fresh_name(stem), value=array)

    def with_bias(self, product: Node, make: Callable[[str], str]) -> None:
        """Replace a MatMul or a Gemm. `make` adds the bare product, under the name that it gets."""
        (output,), bias = product.outputs, "".join(product.inputs[2:])
        bare = make(self.builder.fresh_name(f"{output}/product") if bias else output)
        if bias:
            self.add("Add", bare, bias, to_value=output)


def replace_nodes(
    graph: Graph, opset: int, nodes: Container[Node], write: Callable[[NodeWriter, Match], object]
) -> Graph:
    """Replace each of `nodes` by what `write` adds, which must make the same outputs.

    Other nodes stay the same objects, by which a probe knows where a variant begins to differ.
    """

    def quantize(b: Builder, m: Match) -> list[Var]:
        write(NodeWriter(b, opset), m)
        return list(map(b.var, m.root.outputs))

    return rewrite(graph, [Rule("quantize", (Op(where=nodes.__contains__),), quantize)])
