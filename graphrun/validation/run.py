"""`graphrun.validate`: each check in turn, for each sample."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from graphrun.errors import GraphrunError, LimitError, listing, located, require
from graphrun.formats import Source
from graphrun.ir import describe
from graphrun.model import Model, loaded
from graphrun.validation.case import Case, with_weights_in_memory
from graphrun.validation.checks import Check, Context
from graphrun.validation.checks.against import SecondModelCheck
from graphrun.validation.checks.expected import ExpectedCheck
from graphrun.validation.checks.module import ModuleCheck
from graphrun.validation.checks.runtime import RuntimeCheck
from graphrun.validation.compare.distance import Tolerance
from graphrun.validation.diagnose.lowerings import mistyped_op
from graphrun.validation.diagnose.reproducer import check_folder
from graphrun.validation.diagnose.survey import Survey
from graphrun.validation.given import Inputs, model_for
from graphrun.validation.progress import Progress, ProgressCallback
from graphrun.validation.references.deploy import deployed
from graphrun.validation.references.expected import Expectation, Expected, expected_from
from graphrun.validation.references.litert import litert
from graphrun.validation.references.runtimes import LITERT, Provider, find_runtime
from graphrun.validation.references.second_model import SecondModel
from graphrun.validation.report import Note, Report
from graphrun.validation.report.table import Table
from graphrun.validation.report.words import joined
from graphrun.validation.samples import Sampler


def validate(
    model: Model | Source,
    inputs: Inputs = None,
    *,
    expect: Expectation | None = None,
    runtime: str | None = None,
    providers: Sequence[Provider] | None = None,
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
    """Compare `model` with a runtime, with what it should compute, or with another model.

    `inputs` is a dict, a file, a folder of files, or a list of those. Inputs that are left out are
    generated from `seed`, `samples` times, with the sizes in `dims`.

    `expect` is a dict of arrays, a file or folder of them, a function of the inputs that gives such
    a dict, or a torch.nn.Module. `runtime` is "onnxruntime", whose execution `providers` can be
    chosen, "openvino" or "litert". `against` is a second model, such as a quantized copy.

    `rtol` and `atol` replace the measured tolerances. `repro` is a folder for reproducers. The
    runtime counts as hanging after `patience` seconds. `progress` is called with a few words on the
    stage, and with the fraction of all the work that is done.
    """
    tolerance, chosen = Tolerance(rtol, atol), find_runtime(runtime, providers)
    is_chosen = bool(runtime or providers)
    uses_runtime = chosen is not LITERT and (is_chosen or against is None)
    require(patience is None or patience > 0, f"patience must be above 0, not {patience}.")
    require(
        uses_runtime or repro is None,
        "two models that differ need no reproducer: that is for faults in a runtime. "
        "Leave out --repro.",
    )
    folder = None if repro is None else Path(repro)
    if folder:
        check_folder(folder)
    model = model_for(model, inputs)
    source = loaded(model)
    second = None if against is None else loaded(model_for(against, inputs))
    with source.in_use(), np.errstate(all="ignore"), ExitStack() as stack:
        sampler = Sampler(with_weights_in_memory(source.graph), inputs, samples, seed, dims or {})
        table = Table(source.graph)
        report = Report(source.origin or "the model", table=table.rows)
        report.seed = seed if sampler.generated else None
        meter = Progress(progress, sampler.total(), len(table.rows))
        context = Context(source.program, report, table, tolerance, meter)
        checks = list(_expectations(expect, sampler, context))
        if second:
            checks.append(SecondModelCheck(SecondModel(second, source.graph), context))
        if chosen is LITERT:
            checks.append(ExpectedCheck(stack.enter_context(litert(source, patience)), context))
        if uses_runtime:
            deployment = stack.enter_context(deployed(model, chosen, patience))
            checks.append(RuntimeCheck(deployment, context, folder, is_chosen or expect is None))
        _run(checks, sampler, context)
    return report


def _expectations(
    expect: Expectation | None, sampler: Sampler, context: Context
) -> Iterator[Check]:
    if hasattr(expect, "named_modules"):
        from graphrun.validation.references.pytorch.module import TorchModule  # Imports torch.

        yield ModuleCheck(TorchModule(expect), context)
    elif expect is not None:
        require(
            callable(expect) or not sampler.generated,
            "expected values need the inputs that they were computed from, but "
            f"{listing(sampler.generated)} would be generated. Give them, with -i.",
        )
        names = [sample.name for sample in sampler.samples]
        yield ExpectedCheck(expected_from(expect, names), context)
    elif stored := [sample for sample in sampler.samples if sample.has_outputs]:
        if sampler.generated or any(sample.values for sample in stored):
            message = f"The outputs in {stored[0].name} were not checked, as the inputs are others."
            context.report.notes.append(Note("unmatched", message))
            return
        paths = [sample.path if sample.has_outputs else None for sample in sampler.samples]
        name = f"the outputs in {stored[0].name}" if len(paths) == 1 else "the stored outputs"
        yield ExpectedCheck(Expected(name, lambda case: paths[case.sample]), context)


def _run(checks: Sequence[Check], sampler: Sampler, context: Context) -> None:
    report, survey = context.report, Survey(context.program, context.table)
    is_complete = True
    for case in sampler.cases():
        report.samples.append({name: describe(value) for name, value in case.feeds.items()})
        report.sample_names.append(case.name)
        context.progress.begin(case.sample)
        with located(case.name if sampler.total() > 1 else ""):
            if _runs(case, survey, checks, context):
                for check in checks:
                    check.add(case)
            else:
                is_complete = False
    for check in checks:
        check.finish()
    report.notes += survey.notes(is_complete)
    report.against = joined([check.reference.name for check in checks if check.is_asked_for])


def _runs(case: Case, survey: Survey, checks: Sequence[Check], context: Context) -> bool:
    """A failure of the model is an error, unless its cause can be made a finding."""
    try:
        survey.run(case)
    except LimitError:
        raise
    except GraphrunError as error:
        if mistyped := mistyped_op(case):
            node, finding = mistyped
            finding.details.append(f"So the model fails: {error}")
            if context.table[node].status != "differ":
                context.table.mark(node, "differ", "its lowering gives another dtype")
                context.table.attach(finding, [node])
                context.report.findings.append(finding)
        elif not any(check.explain(case, error) for check in checks):
            raise
        return False
    return True
