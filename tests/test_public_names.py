"""A public name is there for good, so none may slip in without its docs."""

import dataclasses
import re
from pathlib import Path

import pytest

import graphrun
from graphrun.validation.report import Finding, NodeResult, Note, RunResult

DOCS = Path(__file__).parents[1] / "docs"
TEXT = "".join(page.read_text() for page in DOCS.glob("*.md"))
NAMES_IN_CODE = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", TEXT))))


def public(thing):
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    names = {*dir(thing), *(field.name for field in fields)}
    return {name for name in names if not name.startswith("_")}


def test_each_name_of_the_package_exists_and_is_documented():
    assert [name for name in graphrun.__all__ if getattr(graphrun, name) is None] == []
    assert set(graphrun.__all__) - NAMES_IN_CODE == set()


@pytest.mark.parametrize(
    "name",
    [
        "Builder",
        "IOBinding",
        "InferenceSession",
        "Model",
        "OrtValue",
        "RunOptions",
        "Report",
        "Var",
    ],
)
def test_each_attribute_of_a_public_class_is_documented(name):
    assert public(getattr(graphrun, name)) - NAMES_IN_CODE == set()


@pytest.mark.parametrize("part", [Finding, NodeResult, Note, RunResult])
def test_each_field_of_a_report_is_documented(part):
    assert public(part) - NAMES_IN_CODE == set()


def test_each_attribute_of_a_loaded_model_and_its_stepper_is_documented():
    model = graphrun.load(DOCS / "examples" / "dense.json")
    stepper = model.steps({"x": [[1, 2, 3]]})
    assert (public(model) | public(stepper) | public(next(stepper))) - NAMES_IN_CODE == set()
