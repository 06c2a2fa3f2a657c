"""Every op, and graphs of many kinds, against TensorFlow's numbers. See make_cases.py."""

import sys
from pathlib import Path

import pytest

from graphrun.importers.tensorflow.ops import COMPLEX_TABLE, TABLE
from tests.importers.checks import check_case, unchecked_ops
from tests.importers.stored import read_cases

# Small ones first, since the search for unchecked ops imports a case again for each new op.
CASES = sorted(
    read_cases(Path(__file__).with_name("cases.tar.xz")),
    key=lambda case: (isinstance(case.model, dict), len(case.model)),
)
# Their functions only explain why they are refused, which test_containers.py checks.
NEVER_IMPORTED = ["Placeholder", "VarHandleOp", "Variable", "VariableV2"]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_import_gives_what_tensorflow_gives(case):
    check_case(case)


def test_every_op_is_checked():
    assert unchecked_ops(TABLE, CASES) == NEVER_IMPORTED


def test_every_op_on_complex_values_is_checked():
    assert unchecked_ops(COMPLEX_TABLE, CASES) == []


if __name__ == "__main__":
    for large in read_cases(sys.argv[1]):
        check_case(large)
        print(large, "passes")
