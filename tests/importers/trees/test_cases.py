"""Each objective and option against what its library gave. make_cases.py stored those numbers."""

from pathlib import Path

import pytest

import graphrun
from graphrun.importers.trees.objectives import LIGHTGBM, XGBOOST
from graphrun.model import profile
from tests.importers.checks import check_case, compare, unchecked_ops
from tests.importers.stored import read_cases

ARCHIVES = sorted(Path(__file__).parent.glob("cases*.tar.xz"))
CASES = [case for archive in ARCHIVES for case in read_cases(archive)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_import_gives_what_the_library_gives(case):
    check_case(case)


@pytest.mark.parametrize(
    "name", ["xgboost categories", "lightgbm zero is missing", "lightgbm ova", "lightgbm linear"]
)
def test_the_compiled_engine_runs_it_all_in_machine_code(name):
    (case,) = (case for case in CASES if case.name == name)
    model = graphrun.load(case.model, engine="compiled")
    compare(case, model.run)
    assert "numpy" not in [step.runner for step in profile(model, case.samples[0][0])]


@pytest.mark.parametrize("table", [XGBOOST, LIGHTGBM], ids=lambda table: table.system)
def test_every_objective_is_checked(table):
    assert unchecked_ops(table, CASES) == []
