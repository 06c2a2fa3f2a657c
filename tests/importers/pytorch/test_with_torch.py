"""What needs PyTorch itself."""

import io

import ml_dtypes
import numpy as np
import pytest

import graphrun
from graphrun.formats.storage.mapping import mapped_file
from graphrun.importers.pytorch.ops.table import FUNCTIONS, parameter_for, parameters
from graphrun.model import loaded

torch = pytest.importorskip("torch")


def test_each_default_is_pytorchs():
    """A node leaves out the arguments that have their defaults."""

    def plain(value):
        items = value if isinstance(value, list | tuple) else [value]
        return [0 if x == "valid" else x for x in dict.fromkeys(items) if x is not None]

    compared = 0
    for op, function in FUNCTIONS.items():
        packet, formals = (
            getattr(torch.ops.aten, op.removeprefix("aten."), None),
            parameters(function),
        )
        for overload in packet.overloads() if packet else ():
            for at, given in enumerate(getattr(packet, overload)._schema.arguments):
                formal = formals.get(parameter_for(given.name, at, formals))
                if formal and given.has_default_value() and formal.name != "dtype":
                    assert plain(formal.default) == plain(given.default_value), (
                        op,
                        overload,
                        formal,
                    )
                    compared += 1
    assert compared > 500


def test_an_exported_program_loads_and_keeps_bfloat16():
    torch.manual_seed(0)
    layers = torch.nn.Conv1d(2, 3, 2), torch.nn.GELU(), torch.nn.Linear(4, 5), torch.nn.LayerNorm(5)
    module, x = torch.nn.Sequential(*layers).bfloat16(), torch.randn(1, 2, 5).bfloat16()
    model = graphrun.load(torch.export.export(module, (x,)), engine="numpy")
    feeds = {"input": x.float().numpy().astype(ml_dtypes.bfloat16)}
    proto = model.to_onnx()
    assert "Cast" not in {node.op_type for node in proto.graph.node}
    for y in (one.run(feeds)["output_0"] for one in (model, graphrun.load(proto, engine="numpy"))):
        assert y.dtype == ml_dtypes.bfloat16
        np.testing.assert_allclose(y.astype(np.float32), module(x).float().detach(), atol=0.04)


def test_weights_stay_in_the_file_even_when_transposed(tmp_path):
    module, x = torch.nn.Linear(2048, 2100, bias=False), torch.randn(1, 2, 2048)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "model.pt2")
    model = graphrun.load(tmp_path / "model.pt2", engine="numpy")
    (weight,) = loaded(model).graph.constants.values()
    assert weight.shape == (2048, 2100)
    assert mapped_file(weight) is not None
    model.save(tmp_path / "model.onnx")
    for one in (model, graphrun.load(tmp_path / "model.onnx", engine="numpy")):
        y = one.run({"input": x.numpy()})["output_0"]
        np.testing.assert_allclose(y, module(x).detach(), atol=1e-4)


def test_an_input_that_is_written_to_has_a_next_value():
    class Doubles(torch.nn.Module):
        def forward(self, x, flag):
            x[0] *= 2
            return x.sum(), None, {"x": -x if flag else x}

    model = graphrun.load(torch.export.export(Doubles(), (torch.ones(2), True)), engine="numpy")
    results = {name: y.tolist() for name, y in model.run({"x": [1, 5]}).items()}
    assert results == {"output_0": 7, "output_2.x": [-2, -5], "x.next": [2, 5]}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_and_a_state_dict_are_named():
    module = torch.nn.Linear(2, 2)
    torch.jit.save(torch.jit.trace(module, torch.ones(2)), script := io.BytesIO())
    torch.save(module.state_dict(), weights := io.BytesIO())
    for stream, message in ((script, "it is TorchScript"), (weights, "such as a state_dict")):
        with pytest.raises(graphrun.GraphrunError, match=message):
            graphrun.load(stream.getvalue())


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = torch.nn.Linear(3, 4), torch.nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.layer(x).relu_()
        return {"add": torch.tanh(y) + self.calls, "count": x.shape[0]}


@pytest.mark.parametrize("is_core", [False, True])
def test_validation_against_pytorch_blames_a_wrong_op(tmp_path, monkeypatch, is_core):
    program = torch.export.export(Counting(), (torch.randn(5, 3),))
    program = program.run_decompositions() if is_core else program
    torch.export.save(program, path := tmp_path / "model.pt2")
    for model in (path, program):
        report = graphrun.validate(model, runtime="torch", samples=2)
        assert (report.verdict, report.against) == ("agree", "PyTorch")
    monkeypatch.setitem(FUNCTIONS, "aten.tanh", FUNCTIONS["aten.sin"])
    (finding,) = graphrun.validate(path, runtime="torch").findings
    assert "diverges from PyTorch in node 'tanh'" in finding.message


def test_an_exported_program_is_a_reference_for_its_own_import():
    program = torch.export.export(torch.nn.Linear(3, 4), (torch.randn(5, 3),))
    other = torch.export.export(torch.nn.Linear(3, 4), (torch.randn(5, 3),))
    assert graphrun.validate(program, expect=program).verdict == "agree"
    assert graphrun.validate(program, expect=other).verdict == "differ"


def test_pytorch_runs_no_other_format():
    model = graphrun.load(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
    with pytest.raises(graphrun.GraphrunError, match=r"PyTorch runs only a \.pt2"):
        graphrun.validate(model.to_onnx(), runtime="torch")
