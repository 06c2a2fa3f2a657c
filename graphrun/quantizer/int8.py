"""Products and convolutions that compute in int8, in the forms that runtimes fuse.

A product finds its input's range as it runs. A convolution has fixed ranges from the calibration,
so that the integers can flow from one convolution to the next.
"""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from graphrun.ir import Graph, Node, Tensor
from graphrun.ops import Trait, has_trait
from graphrun.quantizer.arithmetic import Arithmetic, nodes_in_order
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.formats import INT8
from graphrun.quantizer.nodes import NodeWriter, replace_nodes
from graphrun.quantizer.storage import Stored
from graphrun.quantizer.weights import Weight
from graphrun.rewrite import Match

# What commonly lies between convolutions, and has integer kernels too.
_BETWEEN = frozenset(("Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool"))
_LARGEST_BIAS = 2**30  # The rest of int32 is for the sum.


class Int8Arithmetic(Arithmetic):
    """Runs products and convolutions in int8. `weights` holds the int8 weight of each."""

    precision = "int8"

    def __init__(self, stored: Stored, calibration: Calibration) -> None:
        super().__init__(stored, calibration)
        self.weights = {
            use.node: weight
            for weight, form in stored.formats.items()
            for use in weight.uses
            if form == INT8 and use.axis == weight.axis and use.kind != "lookup"
        }
        parts = list(stored.graph.walk())
        self.outputs = {name for part in parts for name in part.outputs}
        # A Relu needs no node, as the range of its result starts at zero.
        self.relus = {
            name: node
            for part in parts
            for node in part.nodes
            for name in node.inputs
            if node.full_op == "Relu" and name not in self.outputs and name in part.producers
            if part.consumers[name] == [node]
        }
        self.nodes = [node for node in nodes_in_order(stored.graph) if node in calibration.dtypes]
        for node in self.nodes:
            if node in self.weights and (node.op != "Conv" or self._can_be_integer(node)):
                self.costs[node] = calibration.flops[node]

    def applied(self, nodes: Set[Node]) -> Graph:
        convolutions = {node for node in nodes if node.op == "Conv"}
        static = convolutions | self._between(convolutions)
        quantizer = _Quantizer(self, static)
        replaced = {*nodes, *static, *quantizer.relus}
        return replace_nodes(self.stored.graph, self.stored.opset, replaced, quantizer.write)

    def result_of(self, node: Node) -> str:
        """The node's output or, if only a Relu reads that, the Relu's."""
        name = node.outputs[0]
        return self.relus[name].outputs[0] if name in self.relus else name

    def scale_and_zero_point(self, name: str) -> tuple[Tensor, Tensor]:
        """The scale and the zero point that map a value's range to uint8."""
        low, high = self.calibration.ranges[name]
        scale = max(high - low, 1e-20) / 255 if high > low else 1
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)

    def bias_scales(self, conv: Node, input_range: str) -> Tensor:
        """The scales of a convolution's int32 bias, if its input has the range of that value."""
        input_scale = self.scale_and_zero_point(input_range)[0]
        return input_scale * self.weights[conv].quantized(INT8).scales.ravel()

    def _can_be_integer(self, conv: Node) -> bool:
        if self.result_of(conv) in self.outputs:
            return False
        if not (name := "".join(conv.inputs[2:])):
            return True
        bias, graph = self.stored.graph.constants.get(name), self.stored.graph
        if not isinstance(bias, np.ndarray) or name in graph.inputs:
            return False
        scales = self.bias_scales(conv, conv.inputs[0])
        return bool(np.all(np.abs(bias) < _LARGEST_BIAS * scales))

    def _between(self, convolutions: Set[Node]) -> set[Node]:
        """The nodes that get integers from one of these convolutions, and hand them to another."""
        wanted, feeding = {conv.inputs[0] for conv in convolutions}, set()
        for node in reversed(self.nodes):
            if node.full_op in _BETWEEN and self.result_of(node) in wanted - self.outputs:
                are_floats = (self.calibration.is_float32(node, x) for x in node.inputs)
                is_fixed = (name in self.stored.graph.constants for name in node.inputs)
                if all(are_floats) and not any(is_fixed) and len(node.outputs) == 1:
                    feeding.add(node)
                    wanted.update(node.inputs)
        made: set[str] = set()
        between = set()
        for node in self.nodes:
            if node in feeding and not made.isdisjoint(node.inputs):
                between.add(node)
            if node in between or node in convolutions:
                made.add(self.result_of(node))
        return between


class _Quantizer:
    """Rewrites nodes in int8. A `static` node reads DequantizeLinear and writes QuantizeLinear."""

    def __init__(self, arithmetic: Int8Arithmetic, static: Set[Node]) -> None:
        self._arithmetic, self._static = arithmetic, static
        self._producers = {name: node for node in arithmetic.nodes for name in node.outputs}
        self.relus = {
            arithmetic.relus[x.outputs[0]] for x in static if x.outputs[0] in arithmetic.relus
        }
        # For each output of a DequantizeLinear, the value whose range set its scale and zero point.
        self._ranges_of: dict[str, str] = {}

    def write(self, writer: NodeWriter, m: Match) -> None:
        node = m.root
        if node in self.relus:
            self._round(writer, m, node.inputs[0], node.outputs[0], node.outputs[0])
        elif node in self._static:
            self._write_static(writer, m)
        else:
            writer.with_bias(node, lambda output: self._product(writer, m, output))

    def _product(self, writer: NodeWriter, m: Match, output: str) -> str:
        x, weight = m.root.inputs[0], self._arithmetic.weights[m.root]
        values = self._arithmetic.stored.constants[weight]
        if weight.axis == 0:
            values = m.once(("transposed", weight), lambda: writer.add("Transpose", values))
        x_values, x_scale, x_zero = m.once(("dynamic", x), lambda: _quantize_dynamically(writer, x))
        scales = writer.add("Mul", x_scale, _scales(writer, m, weight))
        sums = writer.add("MatMulInteger", x_values, values, x_zero, name=m.root.name)
        return writer.add("Mul", writer.cast(sums, np.float32), scales, to_value=output)

    def _write_static(self, writer: NodeWriter, m: Match) -> None:
        node, (result,) = m.root, m.root.outputs
        if node.op == "Conv":
            x = self._rounded(writer, m, node.inputs[0])
            inputs = (x, *self._parameters(writer, m, self._ranges_of[x]))
        else:
            inputs = tuple(self._rounded(writer, m, name) for name in node.inputs)
        if result in self._arithmetic.relus:  # The Relu's replacement does the rounding.
            writer.builder.add(replace(node, inputs=inputs))
            return
        raw = writer.builder.fresh_name(f"{result}/float32")
        writer.builder.add(replace(node, inputs=inputs, outputs=(raw,)))
        # With one scale on both sides, a MaxPool works on the integers themselves.
        range_of = self._ranges_of[inputs[0]] if node.op == "MaxPool" else result
        self._round(writer, m, raw, range_of, result)

    def _parameters(self, writer: NodeWriter, m: Match, input_range: str) -> list[str]:
        """A convolution's dequantized weight and bias."""
        arithmetic, conv = self._arithmetic, m.root
        weight = arithmetic.weights[conv]
        values, scales = arithmetic.stored.constants[weight], _scales(writer, m, weight)
        zeros = writer.constant(f"{weight.name}/zero_point", np.zeros(len(weight.array), np.int8))
        parameters = [writer.add("DequantizeLinear", values, scales, zeros, axis=0)]
        if name := "".join(conv.inputs[2:]):
            units = arithmetic.bias_scales(conv, input_range)
            steps = np.rint(arithmetic.stored.graph.constants[name] / units).astype(np.int32)
            bias = writer.constant(f"{name}/int32", steps), writer.constant(f"{name}/scale", units)
            parameters.append(writer.add("DequantizeLinear", *bias, axis=0))
        return parameters

    def _rounded(self, writer: NodeWriter, m: Match, name: str) -> str:
        """The value after a QuantizeLinear and a DequantizeLinear, unless it comes from those."""
        if name in self._ranges_of:
            return name
        return m.once(
            ("static", name), lambda: self._round(writer, m, self._fenced(writer, name), name)
        )

    def _fenced(self, writer: NodeWriter, name: str) -> str:
        """Put a Min that changes nothing after a product that is to stay in float32.

        onnxruntime quantizes any product that it finds between DequantizeLinear and QuantizeLinear.
        """
        node = self._producers.get(name)
        if node and node.op in ("Relu", "Clip"):
            node = self._producers.get(node.inputs[0])
        if not (node and has_trait(node, Trait.SUMS) and node.inputs[0] in self._ranges_of):
            return name
        high = np.array(self._arithmetic.calibration.ranges[name][1], np.float32)
        return writer.add("Min", name, writer.constant(f"{name}/high", high))

    def _round(
        self, writer: NodeWriter, m: Match, name: str, range_of: str, to_value: str = ""
    ) -> str:
        """Quantize a value to the range of the value `range_of`, and dequantize it again."""

        def constants() -> tuple[str, str]:
            scale, zero = self._arithmetic.scale_and_zero_point(range_of)
            return writer.constant(f"{range_of}/scale", scale), writer.constant(
                f"{range_of}/zero_point", zero
            )

        parameters = m.once(("range", range_of), constants)
        integers = writer.add("QuantizeLinear", name, *parameters)
        result = writer.add("DequantizeLinear", integers, *parameters, to_value=to_value)
        self._ranges_of[result] = range_of
        return result


def _quantize_dynamically(writer: NodeWriter, name: str) -> tuple[str, ...]:
    parts = tuple(
        writer.builder.fresh_name(f"{name}/{x}") for x in ("uint8", "scale", "zero_point")
    )
    writer.builder.add(Node("DynamicQuantizeLinear", (name,), parts, opset=writer.opset))
    return parts


def _scales(writer: NodeWriter, m: Match, weight: Weight) -> str:
    scales = weight.quantized(INT8).scales.ravel()
    return m.once(weight, lambda: writer.constant(f"{weight.name}/scale", scales))
