"""Each op gives what PyTorch gave. save_cases.py stores the cases."""

import re
from collections import Counter
from dataclasses import replace

import pytest

import graphrun
from graphrun.importers.pytorch.archive import Archive
from graphrun.importers.pytorch.ops import TABLE
from graphrun.importers.pytorch.program import source_graph
from graphrun.model import loaded
from tests.importers.checks import check_case, compare, load, unchecked_ops
from tests.importers.pytorch.files import BY_NAME, CASES


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_import_gives_what_pytorch_gives(case):
    check_case(case)


def single_outputs():
    """Each case, cut down to those single outputs that bring in a new op.

    A case is imported again for each op that is given a fault, so it pays to be small.
    """
    seen = set()
    for case in (x for x in CASES if not x.stateful):
        graph = source_graph(Archive(memoryview(case.model)))
        for name in case.samples[0][1]:
            nodes = graph.needed([name])
            if not seen.issuperset(ops := {node.op for node in nodes}):
                seen |= ops
                read = {x for node in nodes for x in node.inputs}
                samples = [
                    ({key: x for key, x in inputs.items() if key in read}, {name: wanted[name]})
                    for inputs, wanted in case.samples
                ]
                is_whole = len(graph.outputs) == 1
                yield case if is_whole else replace(case, samples=samples, load={"outputs": [name]})


def test_every_op_is_checked():
    assert unchecked_ops(TABLE, [*single_outputs(), *CASES]) == []


def test_the_compiled_engine_agrees():
    compare(BY_NAME["network"], graphrun.load(BY_NAME["network"].model).run)


def test_free_sizes_stay_free():
    model = load(BY_NAME["network"])
    batch, *fixed = model.inputs["x"].shape
    assert isinstance(batch, str)
    assert fixed == [5, 6]
    assert model.outputs["logits"].shape == (batch, 5, 4)


def test_layers_become_onnxs_own_ops_and_are_named_after_their_modules():
    graph = load(BY_NAME["network"]).to_onnx().graph
    ops = {node.name: node.op_type for node in graph.node}
    assert ops["stem.0"] == "Conv"
    assert ops["block.norm1"] == "LayerNormalization"
    assert ops["groups"] == "GroupNormalization"
    assert [ops[name] for name in ops if name.startswith("norm")] == ["RMSNormalization"]
    assert [name[:15] for name in ops if ops[name] == "Attention"] == ["block.self_attn"]
    assert "BatchNormalization" not in ops.values()
    assert "block.norm1.weight" in {tensor.name for tensor in graph.initializer}


def test_core_atens_attention_is_put_together_again():
    ops = Counter(node.op_type for node in load(BY_NAME["attend_core"]).to_onnx().graph.node)
    assert ops["Attention"] >= 4


def test_no_import_adds_with_scatter_nd():
    """Where an index repeats, onnxruntime's threads race in that op, and lose updates."""
    cases = [x for x in CASES if re.search("put|bag|spellings", x.name)]
    assert len(cases) > 5
    nodes = (node for case in cases for node in loaded(load(case)).graph.all_nodes())
    assert not [x.name for x in nodes if x.op == "ScatterND" and x.attributes.get("reduction")]


def test_a_recurrent_layer_is_one_node():
    ops = Counter(node.op_type for node in load(BY_NAME["recurrent"]).to_onnx().graph.node)
    assert (ops["LSTM"], ops["GRU"], ops["RNN"]) == (3, 5, 4)


@pytest.mark.parametrize("name", ["state", "state_core"])
def test_an_updated_buffer_is_an_optional_input_with_a_next_value(name):
    model, (inputs, _) = load(BY_NAME[name]), BY_NAME[name].samples[0]
    assert list(model.inputs) == ["x"]
    assert model.run(inputs)["count.next"] == 1
    assert model.run({**inputs, "count": 6})["count.next"] == 7


def test_a_free_size_can_be_fixed_and_the_graph_cut():
    data = BY_NAME["network"].model
    model = graphrun.load(data, shapes={"x": (7, 5, 6)}, outputs=["conv1d"])
    assert model.outputs["conv1d"].shape == (7, 5, 6)
    tail = graphrun.load(data, inputs=["group_norm"], outputs=["logits"])
    assert list(tail.inputs) == ["group_norm"]
