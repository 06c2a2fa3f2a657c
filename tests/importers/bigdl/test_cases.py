"""Each layer gives what BigDL itself gave. save_cases.py stores those results."""

from dataclasses import replace
from pathlib import Path

import pytest

from graphrun.importers.bigdl.layers import TABLE
from tests.importers.checks import check_case, unchecked_ops
from tests.importers.stored import read_cases

HERE = Path(__file__).parent
CURRENT = read_cases(HERE / "cases.tar.xz")
OLD = [replace(x, name=f"0.11: {x}") for x in read_cases(HERE / "cases_0.11.tar.xz")]


def with_free_batch(case):
    """A first size of 2 is a batch."""
    shapes = case.load["shapes"]
    free = {name: ["batch", *s[1:]] if s[0] == 2 and s[1:] else s for name, s in shapes.items()}
    return [replace(case, name=f"free: {case}", load={"shapes": free})] if free != shapes else []


CASES = [*CURRENT, *OLD, *(free for case in CURRENT for free in with_free_batch(case))]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_import_gives_what_bigdl_gives(case):
    check_case(case)


def test_every_op_is_checked():
    assert unchecked_ops(TABLE, CURRENT) == []


def test_every_listed_case_is_stored():
    lines = (HERE / "cases.txt").read_text().splitlines()
    assert [case.name for case in CURRENT] == [line for line in lines if "|" in line]
