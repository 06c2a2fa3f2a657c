"""Nothing in the standard lacks an implementation, or cases to test it with."""

import pkgutil
from importlib import import_module

import pytest

import graphrun.ops
from graphrun.ir import Node
from graphrun.ops import find_op, registered_ops
from graphrun.ops.plugins import is_built_in
from graphrun.ops.registry import FAMILIES
from graphrun.ops.signature import python_parameters
from tests.ops.table import drawers, standard_schemas

# It is no function of its inputs: a pass expands it, and the conformance cases show that.
GRADIENT = "ai.onnx.preview.training.Gradient"
OPS = sorted(standard_schemas().keys() - {GRADIENT})


@pytest.mark.parametrize("op", OPS)
def test_every_version_is_implemented_with_all_its_attributes(op):
    for schema in standard_schemas()[op]:
        node = Node(schema.name, (), (), opset=schema.since_version, domain=schema.domain)
        definition = find_op(node)
        assert definition, f"opset {schema.since_version} has no implementation"
        formals = python_parameters(definition.function)
        if not any(formal.kind == formal.VAR_KEYWORD for formal in formals.values()):
            assert set(schema.attributes) - {"consumed_inputs"} <= set(formals), node.opset


def test_each_definition_starts_at_a_version_of_the_standard():
    for op in OPS:
        versions = {schema.since_version for schema in standard_schemas()[op]}
        # Files hold these at opsets that do not have them.
        is_early = op in ("LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu")
        earlier = {1} if is_early else set()
        assert set(registered_ops()[op]) <= versions | earlier, op


def test_every_op_has_cases():
    assert [op for op in OPS if op not in drawers()] == []


def test_all_definitions_of_an_op_are_in_one_family():
    for name, definitions in registered_ops().items():
        modules = {each.function.__module__ for each in definitions.values() if is_built_in(each)}
        assert len(modules) <= 1, name


def test_every_module_that_defines_an_op_is_listed_as_a_family():
    for module in pkgutil.walk_packages(graphrun.ops.__path__, "graphrun.ops."):
        import_module(module.name)
    modules = {
        each.function.__module__.removeprefix("graphrun.ops.")
        for name in registered_ops()
        for each in registered_ops()[name].values()
        if is_built_in(each)
    }
    assert modules == set(FAMILIES)
