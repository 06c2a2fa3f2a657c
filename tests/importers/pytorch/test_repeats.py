"""`index_add` takes ScatterND, which races in onnxruntime, only where no index can repeat."""

import numpy as np
import pytest

import graphrun

torch = pytest.importorskip("torch")


def chosen(x):
    return x.topk(2).indices


def one_hot(x, *order):
    return torch.nn.functional.one_hot(chosen(x), 4).permute(*order)


DISTINCT = [
    lambda x: torch.where(x[:, 0] > 0)[0],
    lambda x: torch.where(chosen(x) == 1)[0],
    lambda x: torch.nonzero(chosen(x) == 2)[:, 0],
    lambda x: torch.where(one_hot(x, 2, 1, 0)[3])[1],
    lambda x: torch.where(one_hot(x, 0, 1, 2)[..., 0])[0],
]
REPEATING = [
    lambda x: x.argmax(1),
    lambda x: torch.where(x > 0)[0],
    lambda x: torch.where(chosen(x) == 1)[1],
    lambda x: torch.where(chosen(x) == chosen(x)[0])[0],
    lambda x: torch.where(chosen(x) > 0)[0],
    lambda x: torch.where(chosen(x) // 2 == 1)[0],
    lambda x: torch.where(x.round().topk(2).values == 1)[0],
    lambda x: torch.where(x.topk(3, 0).indices == 1)[0],
    lambda x: torch.where(one_hot(x, 2, 1, 0)[3])[0],
    lambda x: torch.where(one_hot(x, 1, 2, 0)[0])[0],
    lambda x: torch.where(x[:, 0] > 0)[0] // 2,
]


@pytest.mark.parametrize(
    ("pickers", "op"), [(DISTINCT, "ScatterND"), (REPEATING, "ScatterElements")]
)
def test_the_op_depends_on_whether_an_index_can_repeat(pickers, op):
    from tests.importers.pytorch.exporting import Function

    def function(x):
        return [x.index_add(0, rows, x[rows]) for rows in (pick(x) for pick in pickers)]

    x = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    model = graphrun.load(torch.export.export(Function(function), (x,)), engine="numpy")
    ops = [node.op_type for node in model.to_onnx().graph.node if "Scatter" in node.op_type]
    assert ops == [op] * len(pickers)
    for got, wanted in zip(model.run({"inputs_0": x.numpy()}).values(), function(x), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-5)
