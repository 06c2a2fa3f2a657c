"""`graphrun.validate`: each check in turn, for each sample."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphrun.errors import counted, require
from graphrun.formats import Source
from graphrun.ir import Node, Program, describe
from graphrun.model import Model, as_model, loaded
from graphrun.validation.case import Case
from graphrun.validation.checks.against import Rivalry
from graphrun.validation.checks.nodes import NodeChecker
from graphrun.validation.checks.whole import WholeChecker
from graphrun.validation.compare.distance import Tolerance
from graphrun.validation.diagnose.reproducer import check_folder, write_reproducers
from graphrun.validation.progress import Progress, ProgressCallback
from graphrun.validation.references.deploy import Deployer, Deployment, deployed
from graphrun.validation.references.runtimes import ONNXRUNTIME
from graphrun.validation.references.single_node import NodeRunner
from graphrun.validation.report import Note, Report
from graphrun.validation.report.table import Table
from graphrun.validation.report.words import named
from graphrun.validation.samples import Sampler


def validate(
    model: Model | Source,
    inputs: Mapping[str, Any] | None = None,
    *,
    against: Model | Source | None = None,
    samples: int | None = None,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    repro: str | os.PathLike[str] | None = None,
    patience: float | None = None,
    progress: ProgressCallback | None = None,
) -> Report:
    """Compare `model` with onnxruntime or, given `against`, with another model.

    Inputs that are left out are generated from `seed`, `samples` times, with the sizes in `dims`.
    `rtol` and `atol` replace the measured tolerances. `repro` is a folder for reproducers.
    onnxruntime counts as hanging after `patience` seconds. `progress` is called with a few words
    on the stage, and with the fraction of all the work that is done.
    """
    tolerance = Tolerance(rtol, atol)
    require(patience is None or patience > 0, f"patience must be above 0, not {patience}.")
    require(
        against is None or repro is None,
        "two models that differ need no reproducer: that is for faults in onnxruntime. "
        "Leave out --repro or --against.",
    )
    if repro is not None:
        check_folder(Path(repro))
    model = as_model(model)
    source, rival = loaded(model), None if against is None else loaded(as_model(against))
    sampler = Sampler(source.graph, inputs, samples, seed, dims or {})
    report = Report(source.origin or "the model", seed=seed if sampler.generated else None)
    with source.in_use(), np.errstate(all="ignore"):
        size = sum(1 for _ in source.graph.all_nodes())
        meter = Progress(progress, sampler.total(), size)
        cases = _recorded(sampler.cases(), report, meter)
        if rival:
            Rivalry(rival, tolerance, meter).fill(report, cases)
        else:
            with deployed(model, ONNXRUNTIME, patience) as deployment:
                _against_onnxruntime(model, cases, deployment, tolerance, meter, report, repro)
    return report


def _recorded(cases: Iterable[Case], report: Report, meter: Progress) -> Iterator[Case]:
    for sample, case in enumerate(cases):
        report.samples.append({name: describe(value) for name, value in case.feeds.items()})
        meter.begin(sample)
        case.run()
        yield case


def _against_onnxruntime(
    model: Model,
    cases: Iterable[Case],
    deployment: Deployment,
    tolerance: Tolerance,
    meter: Progress,
    report: Report,
    repro: str | os.PathLike[str] | None,
) -> None:
    source = loaded(model)
    table = Table(source.graph)
    deployer = deployment.deployer
    nodes = NodeChecker(table, NodeRunner(source.graph, deployer), tolerance, meter.advance)
    whole = WholeChecker(table, deployer, tolerance, meter.announce)
    for sample, case in enumerate(cases):
        trace = nodes.check(case, sample)
        if nodes.older_opsets:
            deployment.fall_back_to(min(nodes.older_opsets.values()))
        whole.check(case, trace, deployment, sample)
    faults = nodes.faults() + whole.faults
    for fault in faults:
        table.attach(fault.finding, fault.nodes)
    if repro is not None:
        meter.announce("Writing reproducers")
        write_reproducers(faults, deployer, Path(repro))
    report.findings = [fault.finding for fault in faults]
    report.runs, report.table = list(whole.runs.values()), table.rows
    report.sensitivity = whole.amplification.sensitivity
    report.notes = [
        *whole.amplification.notes(table.rows),
        *nodes.health.notes(),
        *_version_notes(source.program, deployer, nodes.older_opsets),
        *_coverage_notes(table),
    ]
    report.against = f"onnxruntime {deployer.process.version}"


def _version_notes(
    program: Program, deployer: Deployer, older: Mapping[Node, int]
) -> Iterator[Note]:
    newest = deployer.newest_opset
    if deployer.is_too_new(program):
        yield Note(
            "opset",
            f"The file is too new for onnxruntime, which ends at opset {newest} and IR version "
            f"{deployer.newest_ir_version}, so it was checked after conversion. To deploy it, use "
            f"`graphrun convert --opset {deployer.older_opset or newest}`.",
        )
    if nodes := [node for node, opset in older.items() if opset < min(node.opset, newest)]:
        opset = min(older.values())
        message = (
            f"onnxruntime runs {named(nodes)} only at an older opset, where the meaning is the "
            f"same. To deploy what was checked, use `graphrun convert --opset {opset}`."
        )
        yield Note("opset", message, [node.label for node in nodes])


def _coverage_notes(table: Table) -> Iterator[Note]:
    if idle := [row.name for row in table.rows if row.status == "not run"]:
        message = (
            f"{counted(len(idle), 'node')} did not run: no output needed them on these inputs."
        )
        yield Note("not run", message, idle)
