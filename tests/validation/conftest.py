import functools
import textwrap

import pytest

from graphrun.ir import Node
from graphrun.ops import find_op
from graphrun.validation.references import process


@pytest.fixture
def plant(monkeypatch):
    """`plant(op, fault)` makes our NumPy op return `fault(right_result, *inputs)`."""

    def plant(name, fault, opset=19):
        definition = find_op(Node(name, (), (), opset=opset))
        right = definition.function

        @functools.wraps(right)
        def faulty(*inputs, **attributes):
            return fault(right(*inputs, **attributes), *inputs)

        monkeypatch.setattr(definition, "function", faulty)

    return plant


@pytest.fixture
def sabotage(monkeypatch):
    """`sabotage(code)` runs `code` in the child whenever a session is made.

    It sees the serialized `model` and the `options`.
    """

    def sabotage(code):
        prologue = f"""
import os, signal, time
import onnxruntime as ort

real = ort.InferenceSession

def session(model, options, **keywords):
{textwrap.indent(code, "    ")}
    return real(model, options, **keywords)

ort.InferenceSession = session
"""
        monkeypatch.setattr(process, "_BOOTSTRAP", prologue + process._BOOTSTRAP)

    return sabotage
