"""`graphrun.validate`: each check in turn, for each sample."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphrun.arguments import as_flag, as_number, as_path, bad_argument
from graphrun.errors import GraphrunError, LimitError, cause_of, listing, located, require
from graphrun.formats import Source
from graphrun.formats.storage.options import PerChannel, scaling_images
from graphrun.ir import Graph, Program, describe
from graphrun.model import Model, loaded
from graphrun.validation.case import Case, with_weights_in_memory
from graphrun.validation.checks import Check, Context
from graphrun.validation.checks.against import SecondModelCheck
from graphrun.validation.checks.expected import ExpectedCheck
from graphrun.validation.checks.module import ModuleCheck
from graphrun.validation.checks.outputs import (
    OutputsCheck,
    RuntimeOutputsCheck,
    SecondModelOutputsCheck,
)
from graphrun.validation.checks.runtime import RuntimeCheck
from graphrun.validation.compare.distance import Tolerance
from graphrun.validation.diagnose.first_run import FirstRun
from graphrun.validation.diagnose.lowerings import mistyped_op
from graphrun.validation.diagnose.reproducer import check_folder
from graphrun.validation.diagnose.saturation import saturation_notes
from graphrun.validation.given import Inputs, model_for
from graphrun.validation.progress import Progress, ProgressCallback
from graphrun.validation.references.deploy import Deployment, deployed
from graphrun.validation.references.estimator import estimator_reference
from graphrun.validation.references.expected import Expectation, Expected, expected_from
from graphrun.validation.references.litert import litert
from graphrun.validation.references.runtimes import (
    LITERT,
    OF_ORIGINALS,
    ONNXRUNTIME,
    TORCH,
    Provider,
    find_runtime,
)
from graphrun.validation.references.second_model import SecondModel
from graphrun.validation.report import Note, Report
from graphrun.validation.report.table import Table
from graphrun.validation.report.words import joined
from graphrun.validation.samples import Sampler

if TYPE_CHECKING:
    from graphrun.validation.references.pytorch.module import TorchModule


def validate(
    model: Model | Source,
    inputs: Inputs = None,
    *,
    expect: Expectation | None = None,
    runtime: str | None = None,
    providers: Sequence[Provider] | None = None,
    against: Model | Source | None = None,
    outputs_only: bool = False,
    samples: int | None = None,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    repro: str | os.PathLike[str] | None = None,
    patience: float | None = None,
    progress: ProgressCallback | None = None,
    normalize: str | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> Report:
    """Compare `model` with a runtime, with what it should compute, or with another model.

    `inputs` is a dict, a file, a folder of files, or a list of those. Inputs that are left out are
    generated from `seed`, `samples` times, with the sizes in `dims`. `normalize`, `mean` and `std`
    scale the pixels of image files.

    `expect` is a dict of arrays, a file or folder of them, a function of the inputs that gives such
    a dict, a fitted estimator, or a torch.nn.Module. `runtime` is "onnxruntime", whose execution
    `providers` can be chosen, "openvino", "litert" or "torch". `against` is a second model, such as
    a quantized copy.
    With `outputs_only`, no node is checked, and the models run on their own, faster engine.

    `rtol` and `atol` replace the measured tolerances. `repro` is a folder for reproducers. The
    runtime counts as hanging after `patience` seconds. `progress` is called with a few words on the
    stage, and with the fraction of all the work that is done.
    """
    tolerance = Tolerance.of(rtol, atol)
    chosen, outputs_only = find_runtime(runtime, providers), as_flag("outputs_only", outputs_only)
    is_chosen = bool(runtime or providers)
    is_only_reference = expect is None and against is None
    needs_runtime = is_only_reference if outputs_only else against is None
    uses_runtime = chosen not in OF_ORIGINALS and (is_chosen or needs_runtime)
    if patience is not None:
        require(as_number("patience", patience), "patience must be above 0, not 0.")
    if progress is not None and not callable(progress):
        raise bad_argument("progress", progress, "a function")
    folder = None if repro is None else _reproducer_folder(repro, uses_runtime, outputs_only)
    with scaling_images(normalize, mean, std), np.errstate(all="ignore"), ExitStack() as stack:
        given, model = model, model_for(model, inputs)
        second = None if against is None else SecondModel(model_for(against, inputs), model)
        source = loaded(model)
        stack.enter_context(source.in_use())
        graph = source.graph if outputs_only else with_weights_in_memory(source.graph)
        sampler = Sampler(graph, inputs, samples, seed, {} if dims is None else dims)
        table = Table(Graph((), (), ()) if outputs_only else source.graph)
        report = Report(source.origin or "the model", table=table.rows)
        report.seed = seed if sampler.generated else None

        @cache
        def deployment() -> Deployment:
            witness = ONNXRUNTIME if chosen in OF_ORIGINALS else chosen
            return stack.enter_context(deployed(model, witness, patience))

        meter = Progress(progress, sampler.total(), len(table.rows))
        context = Context(source.program, report, table, tolerance, meter, deployment, uses_runtime)
        references = list(_expectations(expect, source.program, sampler, report))
        if chosen is LITERT:
            references.append(stack.enter_context(litert(source, patience)))
        if chosen is TORCH:
            references.append(_in_pytorch(given, source.origin))
        if outputs_only:
            checks: list[Check] = [OutputsCheck(each, context) for each in references]
            checks += [SecondModelOutputsCheck(second, context)] if second else []
            checks += [RuntimeOutputsCheck(deployment(), context)] if uses_runtime else []
        else:
            checks = [_check_of(each, context) for each in references]
            checks += [SecondModelCheck(second, context, sampler.cases)] if second else []
            if uses_runtime:
                is_asked_for = is_chosen or is_only_reference
                checks.append(RuntimeCheck(deployment(), context, folder, is_asked_for))
        _run(checks, sampler, context, model if outputs_only else None)
        if uses_runtime and chosen is ONNXRUNTIME and not report.findings:
            report.notes += saturation_notes(source.graph)
    return report


def _reproducer_folder(repro: object, uses_runtime: bool, outputs_only: bool) -> Path:
    require(
        not outputs_only, "a reproducer needs the check of each node. Leave out --outputs-only."
    )
    require(
        uses_runtime,
        "two models that differ need no reproducer: that is for faults in a runtime. "
        "Leave out --repro.",
    )
    check_folder(folder := Path(as_path("repro", repro)))
    return folder


def _in_pytorch(given: object, origin: str) -> Expected:
    try:
        import_module("torch")
    except (ImportError, OSError) as error:  # OSError is for a library that does not load.
        advice = "Install it with `pip install torch`."
        raise GraphrunError(f"this needs PyTorch ({cause_of(error)}). {advice}") from error
    from graphrun.validation.references.pytorch.program import in_pytorch

    return in_pytorch(given, origin)


def _check_of(reference: Expected | TorchModule, context: Context) -> Check:
    if isinstance(reference, Expected):
        return ExpectedCheck(reference, context)
    return ModuleCheck(reference, context)


def _expectations(
    expect: Expectation | None, program: Program, sampler: Sampler, report: Report
) -> Iterator[Expected | TorchModule]:
    """What the model should compute: `expect`, or else the outputs stored beside the inputs."""
    if hasattr(expect, "named_parameters"):
        from graphrun.validation.references.pytorch.module import TorchModule  # Imports torch.

        yield TorchModule(expect)
    elif hasattr(expect, "predict") and not callable(expect):
        yield estimator_reference(expect, sampler.samples, program.producer_name)
    elif expect is not None:
        require(
            callable(expect) or not sampler.generated,
            "expected values need the inputs that they were computed from, but "
            f"{listing(sampler.generated)} would be generated. Give them, with -i.",
        )
        names = [sample.name for sample in sampler.samples]
        yield expected_from(expect, names)
    elif stored := [sample for sample in sampler.samples if sample.has_outputs]:
        if sampler.generated or any(sample.values for sample in stored):
            message = f"The outputs in {stored[0].name} were not checked, as the inputs are others."
            report.notes.append(Note("unmatched", message))
            return
        paths = [sample.path if sample.has_outputs else None for sample in sampler.samples]
        name = f"the outputs in {stored[0].name}" if len(paths) == 1 else "the stored outputs"
        yield Expected(name, lambda case: paths[case.sample])


def _run(checks: Sequence[Check], sampler: Sampler, context: Context, fast: Model | None) -> None:
    """Take each sample through the checks. If there is a `fast` model, it computes the outputs."""
    report, first_run = context.report, FirstRun(context.program, context.table)
    is_complete = True
    for case in sampler.cases():
        report.samples.append({name: describe(value) for name, value in case.feeds.items()})
        report.sample_names.append(case.name)
        context.progress.begin(case.sample)
        with located(case.name if sampler.total() > 1 else ""):
            if fast:
                results = fast.run(case.feeds)
                case.set_outputs([results[name] for name in case.graph.outputs])
            if fast or _run_first(case, first_run, checks, context):
                for check in checks:
                    check.add(case)
            else:
                is_complete = False
    for check in checks:
        check.finish()
    report.notes += () if fast else first_run.notes(is_complete)
    report.against = joined([check.reference.name for check in checks if check.is_asked_for])


def _run_first(case: Case, first_run: FirstRun, checks: Sequence[Check], context: Context) -> bool:
    """Run the model once, and give whether it works. A failure is an error or a finding."""
    try:
        first_run.run(case)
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
