"""Each objective and option against what its library gave. make_cases.py stored those numbers."""

from pathlib import Path

import pytest

from graphrun.importers.trees.objectives import LIGHTGBM, XGBOOST
from tests.importers.checks import check_case, unchecked_ops
from tests.importers.stored import read_cases

ARCHIVES = sorted(Path(__file__).parent.glob("cases*.tar.xz"))
CASES = [case for archive in ARCHIVES for case in read_cases(archive)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_import_gives_what_the_library_gives(case):
    check_case(case)


@pytest.mark.parametrize("table", [XGBOOST, LIGHTGBM], ids=lambda table: table.system)
def test_every_objective_is_checked(table):
    assert unchecked_ops(table, CASES) == []
