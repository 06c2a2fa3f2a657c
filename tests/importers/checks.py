"""Run cases on their import, and find the ops that none checks. See stored.py for a case."""

import dataclasses
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import graphrun
from graphrun.importers.table import OpTable
from graphrun.ir import SequenceType
from graphrun.ir.builder import Var


def check_case(case):
    """The import gives the framework's outputs, and so does onnxruntime on its export."""
    model, _ = _checked_import(case)
    compare(case, _exported(model))


def check_import(case):
    """The import gives the framework's outputs. Nothing is cached, and nothing is exported."""
    model = load(case)
    compare(case, model.run)
    return model


def unchecked_ops(table, cases, among=None):
    """The ops of `table` whose function could give a wrong result with every case still passing."""
    unchecked = set(table.functions if among is None else among)
    for case in cases:
        called = {op for owner, op in _checked_import(case)[1] if owner is table}
        unchecked -= {op for op in unchecked & called if _notices_a_fault(case, table, op)}
    return sorted(unchecked)


def load(case):
    if isinstance(case.model, bytes):
        return graphrun.load(case.model, engine="numpy", **case.load)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, data in case.model.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        return graphrun.load(Path(folder, case.entry), engine="numpy", **case.load)


def compare(case, run):
    """`run` gives exactly the expected outputs, and the next state. Dtypes and shapes count."""
    assert case.samples, f"{case} has no sample"
    state = {}
    for inputs, expected in case.samples:
        results = run({**inputs, **state})
        extra = [name for name in results if name not in expected and not name.endswith(".next")]
        assert not extra, f"{case} expects nothing of {extra}"
        for name, wanted in expected.items():
            _compare_arrays(case, name, np.asarray(results[name]), np.asarray(wanted))
        if case.stateful:
            state = {k.removesuffix(".next"): v for k, v in results.items() if k.endswith(".next")}


def _compare_arrays(case, name, got, wanted):
    place = f"{case}: {name}"
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), place
    if wanted.dtype.kind in "iu" and case.steps:
        np.testing.assert_allclose(got.astype(float), wanted, 0, case.steps, err_msg=place)
    elif wanted.dtype.kind in "iubO":
        np.testing.assert_array_equal(got, wanted, place)
    else:
        wide = complex if wanted.dtype.kind == "c" else float
        np.testing.assert_allclose(
            got.astype(wide), wanted.astype(wide), case.rtol, case.atol, err_msg=place
        )


def _exported(model):
    proto = model.to_onnx()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    except NoKernel:  # Such as a float64 Conv. graphrun then runs the export itself.
        assert all(node.domain in ("", "ai.onnx.ml") for node in proto.graph.node)
        return graphrun.load(proto, engine="numpy").run
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


@contextmanager
def _intercepted(hook):
    """Pass each result of an op's function through `hook(table, op, builder, result)`."""
    original = OpTable.call

    def call(table, b, node, inputs):
        return hook(table, node.op, b, original(table, b, node, inputs))

    with mock.patch.object(OpTable, "call", call):
        yield


@cache
def _checked_import(case):
    """The model, and the pairs of a table and an op whose functions made it."""
    called = set()

    def record(table, op, _, result):
        called.add((table, op))
        return result

    with _intercepted(record):
        return check_import(case), called


def _notices_a_fault(case, table, op):
    # An error in changing the result says nothing about the case, so it must not count.
    failures = []

    def change(owner, name, b, result):
        try:
            return _changed(b, result) if (owner, name) == (table, op) else result
        except Exception as error:
            failures.append(error)
            raise

    try:
        with _intercepted(change):
            check_import(case)
    except (AssertionError, graphrun.GraphrunError):
        if failures:
            raise failures[0] from None
        return True
    return False


def _changed(b, value):
    """`value` with other contents in each tensor, but the same dtypes and shapes."""
    if isinstance(value, list | tuple):
        items = [_changed(b, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict):  # In place, since later ops may hold the same object.
        value.update({key: _changed(b, item) for key, item in value.items()})
        return value or None  # An empty one has nothing to get wrong, but it must be used.
    if isinstance(value, Var):
        if value.dtype == np.bool_:
            return b.Not(value)
        if value.dtype == object:
            return b.StringConcat(value, b.constant("?", object))
        if isinstance(value.type, SequenceType):
            return b.SequenceInsert(value, b.SequenceAt(value, -1), 0)
        if value.dtype is None:
            return value
        wide = value.astype(np.float64)
        return (wide + 1 if value.dtype.kind in "iu" else wide * 1.1 + 0.1).astype(value.dtype)
    if dataclasses.is_dataclass(value):
        parts = {f.name: _changed(b, getattr(value, f.name)) for f in dataclasses.fields(value)}
        return dataclasses.replace(value, **parts)
    return value
