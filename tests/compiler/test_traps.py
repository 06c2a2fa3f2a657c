"""A kernel's trap is an error that names the node, the cause and the values."""

import numpy as np
import pytest

from graphrun import GraphrunError
from graphrun.compiler.lowering import walk
from graphrun.compiler.lowering.arrays import empty
from graphrun.compiler.lowering.launches import launch
from graphrun.compiler.program import store
from graphrun.kernels.language import loop, when
from tests.compiler.support import models, node


def refuse_negatives(task):
    out, x = task.matrices
    with loop(*task.rows) as row:
        out.row(row)[0] = value = x.row(row)[0]
        with when(value < 0):
            task.trap("row {} holds {}, which is négative", row, value)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_trap_is_worded_as_the_numpy_engine_words_errors(monkeypatch, threads):
    def rule(_, values):
        out, x = empty(values["{x}"].shape), values["{x}"]
        launch(refuse_negatives, [out, x], block=(1, 1), cycles=10**5, may_trap=True)
        return [out]

    monkeypatch.setattr(walk, "lowered", rule)
    monkeypatch.setattr(store, "load", lambda _: [])
    monkeypatch.setattr(store, "save", lambda *_: None)
    model, _ = models([node("Softmax", "{x}")], ["{x}"], threads=threads)
    for rows in (20, 31):
        x = np.ones((rows, 1), np.float32)
        np.testing.assert_array_equal(model.run({"{x}": x})["y"], x)
        x[rows - 3] = -2.5
        with pytest.raises(GraphrunError) as caught:
            model.run({"{x}": x})
        assert str(caught.value) == (
            f"node 'y' (Softmax) failed: row {rows - 3} holds -2.5, which is négative. "
            f"Its inputs: '{{x}}' float32[{rows}, 1]."
        )
