"""The checks that every importer's cases go through can fail."""

from dataclasses import replace

import numpy as np
import pytest

from graphrun.importers.samediff.ops import TABLE
from tests.importers.checks import check_case, unchecked_ops
from tests.importers.samediff.files import node, saved
from tests.importers.stored import Case, read_cases, write_cases

X = np.float32([1, -2, 3])


def case_of(expected, *nodes):
    return Case("case", saved(nodes, {"x": ("f", [3])}), [({"x": X}, expected)])


@pytest.mark.parametrize(
    "expected",
    [{"y": X}, {"y": -X * 1.0001}, {"y": -X[None]}, {"y": -X.astype(float)}, {}],
    ids=["values", "slightly", "shape", "dtype", "nothing"],
)
def test_a_case_fails_on_any_difference(expected):
    check_case(case_of({"y": -X}, node("neg", "x")))
    with pytest.raises(AssertionError):
        check_case(case_of(expected, node("neg", "x")))


def test_an_op_counts_only_if_its_result_reaches_an_output():
    case = case_of({"y": X * 0}, node("neg", "x", "lost"), node("zeroslike", "lost"))
    assert TABLE.functions.keys() - set(unchecked_ops(TABLE, [case])) == {"zeroslike"}
    assert "zeroslike" in unchecked_ops(TABLE, [replace(case, atol=1)])


def test_an_archive_gives_back_what_was_stored(tmp_path):
    words = np.array([[b"caf\xc3\xa9", b""]], object)
    samples = [({"a/b:0": X, "file": words}, {"y": np.int8(3)}), ({}, {"y": X[:0]})]
    folder = Case("a/b", {"x/y": b"1", "z": b""}, samples, {"outputs": ["y"]}, "z", steps=1)
    write_cases(tmp_path / "cases.tar.xz", [folder, Case("file", b"model", [])])
    first, second = read_cases(tmp_path / "cases.tar.xz")
    assert vars(first) | {"samples": samples} == vars(folder)
    samples[0][0]["file"] = np.array([["café", ""]], object)
    np.testing.assert_equal(first.samples, samples)
    assert (second.name, second.model) == ("file", b"model")
