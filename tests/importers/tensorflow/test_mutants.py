"""Damaged files of each kind are run, or refused with a GraphrunError."""

import pytest

from tests.importers.mutation import check_mutants, damaged, outcome
from tests.importers.tensorflow.files import save_tfjs
from tests.importers.tensorflow.test_containers import dense, saved_dense
from tests.importers.tensorflow.test_control_flow import collatz, running_sum


@pytest.mark.parametrize(
    "graph",
    [dense(), collatz(), running_sum(lambda f, turn: turn, None)],
    ids=["dense", "switches", "functions"],
)
def test_frozen_graphs(graph):
    check_mutants(graph.data(), 100, strict=True)


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.index", "model.json"])
def test_models_of_several_files(tmp_path, name):
    folder = save_tfjs(tmp_path, dense()).parent if name == "model.json" else saved_dense(tmp_path)
    data = (folder / name).read_bytes()
    outcomes = {outcome(folder)}
    for seed in range(100):
        (folder / name).write_bytes(damaged(data, seed))
        outcomes.add(outcome(folder, strict=True))
    assert outcomes == {"ran", "refused"}
