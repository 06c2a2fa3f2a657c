"""The flags, keys and defaults that the manual lists by hand are those of the code."""

import dataclasses
import inspect
import json
import re
from pathlib import Path
from typing import get_args

import click
import msgspec
import pytest
from click.testing import CliRunner

import graphrun
from graphrun.cli import main
from graphrun.formats.json import spec
from graphrun.quantizer import bounds
from graphrun.quantizer.report import HeldOut, QuantizationReport
from graphrun.validation.report import results

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
CONTEXT = click.Context(main)
COMMANDS = {name: main.get_command(CONTEXT, name) for name in main.list_commands(CONTEXT)}


def section(page, heading):
    """The text under a heading, up to the next one."""
    [_, text] = re.split(rf"(?m)^#+ {re.escape(heading)}$", (DOCS / page).read_text("utf-8"))
    return re.split(r"(?m)^#+ ", text)[0]


def names(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def rows(text):
    """The cells of each table row that starts with a name."""
    lines = (line for line in text.splitlines() if line.startswith("| `"))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def fields(kind):
    return {field.name for field in dataclasses.fields(kind)}


def flags(command):
    return {"--help", *(x for each in command.params for x in (*each.opts, *each.secondary_opts))}


@pytest.mark.parametrize("page", [ROOT / "README.md", *DOCS.glob("*.md")], ids=lambda x: x.name)
def test_each_flag_exists_in_the_command_that_it_is_shown_with(page):
    text, every = page.read_text("utf-8"), set().union(*map(flags, COMMANDS.values()))
    assert set(re.findall(r"`(--[a-z][a-z-]*)", text)) - every == set()
    for name, rest in re.findall(rf"graphrun ({'|'.join(COMMANDS)}) ([^`|#\n]*)", text):
        assert set(re.findall(r"(?<!\S)--?[a-z][a-z-]*", rest)) - flags(COMMANDS[name]) == set()


def test_the_commands():
    assert set(COMMANDS) <= names(section("commands.md", "Commands"))


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"ops"}))
def test_the_shared_options(name):
    shared = {"--shape", "--input", "--plugin", "--max-memory", "--timeout", "--max-depth"}
    assert {*shared, "--of" if name == "grad" else "--output"} <= flags(COMMANDS[name])


@pytest.mark.parametrize(
    ("function", "page", "heading"),
    [
        (graphrun.load, "python.md", "Loading"),
        (graphrun.validate, "validate-reference.md", "Options"),
        (graphrun.Limits, "limits.md", "The limits"),
    ],
)
def test_the_keywords(function, page, heading):
    keywords = inspect.signature(function).parameters.keys() - {"model"}
    assert keywords - names(section(page, heading)) == set()


def test_the_default_limits():
    shown = {row[1].strip("`"): row[-1] for row in rows(section("limits.md", "The limits"))}
    for name in ("max_depth", "max_nodes"):
        assert shown[name] == f"{getattr(graphrun.Limits(), name):,}"


def test_the_default_bounds_of_quantize():
    shown = [row for row in rows(section("quantize.md", "Bounds")) if row[-1].endswith("%")]
    assert shown == [
        [f"`{to}`", f"{bounds.DEFAULT_AGREEMENTS[to]:.0%}", f"{error:.0%}"]
        for to, error in bounds.DEFAULT_ERRORS.items()
    ]


def test_the_report_of_quantize():
    shown = names(section("quantize.md", "The report"))
    assert (fields(QuantizationReport) | fields(HeldOut)) - shown == set()


def test_the_report_of_validate():
    text = section("validate-reference.md", "The report")
    shown = {key.strip("`"): names(content) for keys, content in rows(text) for key in names(keys)}
    top = {*graphrun.Report("model").to_dict(), "findings[].changes", *get_args(results.Kind)}
    assert shown.keys() == top
    for key, part in {
        "findings[].changes": results.Change,
        "outputs": results.OutputResult,
        "worst_samples": results.SampleResult,
        "notes": results.Note,
        "runs": results.RunResult,
        "table": results.NodeResult,
    }.items():
        assert fields(part) - shown[key] == set(), key
    assert shown["findings"] == fields(results.Finding) - {"changes"}
    assert names(text.partition("A note's kind")[2]) == set(get_args(results.NoteKind))


def test_the_report_of_bench():
    arguments = ["bench", str(DOCS / "examples" / "dense.json"), "--json", "--seconds", "0"]
    printed = json.loads(CliRunner().invoke(main, arguments).stdout)
    assert names(section("commands.md", "Outputs").partition("prints these keys")[2]) == {
        *printed,
        *printed["model"],
    }


@pytest.mark.parametrize(
    ("heading", "kind", "elsewhere"),
    [("The top level", spec.ModelSpec, {"$schema", "onnx"}), ("Nodes", spec.NodeSpec, {"onnx"})],
)
def test_the_keys_of_a_json_graph(heading, kind, elsewhere):
    shown = {key for row in rows(section("json-format.md", heading)) for key in names(row[0])}
    assert shown | elsewhere == {field.encode_name for field in msgspec.structs.fields(kind)}


def test_what_stands_in_for_onnxruntime():
    for owner, content in rows(section("in-place-of-onnxruntime.md", "What is provided")):
        kind = getattr(graphrun, owner.strip("`"))
        thing = kind() if kind is graphrun.RunOptions else kind
        assert [name for name in names(content) if not hasattr(thing, name)] == []
