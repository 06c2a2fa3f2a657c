import numpy as np
import pytest

from tests.ops.case import assert_same
from tests.ops.differences_page import PAGE, page_text
from tests.ops.onnxruntime_differences import DIFFERENCES
from tests.ops.oracle import run_onnxruntime


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.example.op)


@each(DIFFERENCES)
def test_graphrun_gives_the_right_value(entry, engine):
    assert entry.applies(entry.example)
    result = entry.example.run(engine, exact=True)[0]
    is_tensor = isinstance(result, np.ndarray)
    assert_same(result, np.array(entry.expected, result.dtype) if is_tensor else entry.expected)


@each([entry for entry in DIFFERENCES if not entry.crashes])
def test_onnxruntime_still_differs(entry):
    ours = entry.example.run()
    theirs = run_onnxruntime(entry.example, like=ours)
    assert theirs is not None, "it refuses the example, which needs no entry"
    with pytest.raises(AssertionError):
        assert_same(ours, theirs)


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page_text(), "python -m tests.ops.differences_page"
