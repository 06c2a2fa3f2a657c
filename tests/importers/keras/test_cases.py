"""Each layer and op gives what Keras gives. `make_cases.py` stored the cases."""

import sys
from pathlib import Path

import pytest

from graphrun.importers.keras.files import read_model
from graphrun.importers.keras.layers import TABLE
from graphrun.importers.request import ModelFile
from tests.importers.checks import check_case, unchecked_ops
from tests.importers.stored import read_cases

CASES = [x for path in sorted(Path(__file__).parent.glob("*.tar.xz")) for x in read_cases(path)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_import_gives_what_keras_gives(case):
    check_case(case)


def test_every_layer_is_checked():
    assert unchecked_ops(TABLE, CASES) == []


def test_every_other_name_of_an_op_is_in_a_case():
    models = (read_model(ModelFile(memoryview(x.model))) for x in CASES)
    used = {layer.op for model in models for layer, _ in model.members}
    assert sorted(TABLE.aliases.keys() - used) == []


if __name__ == "__main__":
    for large in read_cases(sys.argv[1]):
        check_case(large)
        print(large, "agrees")
