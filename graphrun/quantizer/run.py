"""One quantization, from the user's model and inputs to the checked result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Real

import numpy as np

from graphrun.errors import GraphrunError, counted, listing, require, suggestion
from graphrun.ir import Graph, Value
from graphrun.model import Model, loaded
from graphrun.quantizer.codes import FLOAT16, FLOAT32, Format
from graphrun.quantizer.judge import NOT_INSTALLED, RUNTIMES, Errors, Judge, merged, worst
from graphrun.quantizer.preparing import prepared
from graphrun.quantizer.report import HeldOut, Report, kept_in, node_counts, percent, weight_counts
from graphrun.quantizer.tuning import Progress, Tuned, Tuner
from graphrun.quantizer.weights import Weight
from graphrun.validation.case import Case
from graphrun.validation.given import Inputs
from graphrun.validation.samples import Sampler

DEFAULT_BOUNDS = {"float16": 0.01, "int8": 0.05, "int4": 0.25}
# Each trial runs all the inputs that it tunes on. The others run once.
_MOST_TUNED_ON, _MOST_ADDED = 8, 4
_GENERATED = 4
# A result that saves less than this share of what could be saved is the source in all but name.
_LEAST_SAVING = 0.1
# More than this is not the rounding of float32.
_ROUNDING_ERROR = 1e-3


@dataclass(frozen=True)
class Quantized:
    """`feeds` is one of the inputs, to time the models on."""

    model: Model
    report: Report
    feeds: Mapping[str, Value]


def quantized(
    model: Model,
    inputs: Inputs,
    target: str,
    bound: float | None,
    seed: int,
    dims: Mapping[str, int],
    progress: Progress | None,
) -> Quantized:
    bound = _checked_bound(target, bound)
    progress = progress or (lambda stage, done: None)
    source = loaded(model)
    with source.in_use():
        progress("Running the model", 0)
        sampler = Sampler(source.graph, inputs, None, seed, dims)
        if sampler.generated and not sampler.given and len(sampler.samples) == 1:
            sampler = replace(sampler, inputs=[{}] * _GENERATED)
        cases = list(islice(sampler.cases(), len(sampler.samples)))
        program = prepared(source.exportable, target, cases[0].feeds)
        judge = Judge(model, program)
        tuner = Tuner(program.graph, program.opsets[""], target, judge, progress)
        require(
            tuner.weights or target == "float16",
            f"it has no float32 weights that are large enough to gain from {target}. If it is "
            "quantized or in float16 already, start from the float32 model.",
        )
        tuned, held_out, warnings = _tuned(tuner, judge, program.graph, cases, bound)
        _check_worth(tuned, tuner, judge, cases, target, bound)
    if sampler.generated:
        warnings.append(
            f"{listing(sampler.generated)} had to be generated. The error on real inputs can be "
            "far larger, so give some."
        )
    if idle := tuner.idle_weights:
        warnings.append(
            f"these inputs never reach {counted(len(idle), 'weight')}, such as {idle[0].name!r}, "
            "so their rounding is not checked. Add inputs that take the other branches."
        )
    counts = weight_counts(tuned), node_counts(tuned)
    kept = kept_in(tuned, target)
    report = Report(target, bound, tuned.errors, len(cases), held_out, *counts, kept, warnings)
    return Quantized(judge.model(tuned.graph), report, cases[0].feeds)


def _checked_bound(target: str, bound: float | None) -> float:
    if not isinstance(target, str) or target not in DEFAULT_BOUNDS:
        raise GraphrunError(
            f"a model can be quantized to {listing(DEFAULT_BOUNDS)}, not to {target!r}."
            + suggestion(str(target), DEFAULT_BOUNDS)
        )
    if bound is None:
        return DEFAULT_BOUNDS[target]
    is_share = isinstance(bound, Real) and 0 <= bound < np.inf
    require(is_share, f"max_error must be a share such as 0.03 for 3%, not {bound!r}.")
    return float(bound)


def _tuned(
    tuner: Tuner, judge: Judge, graph: Graph, cases: Sequence[Case], bound: float
) -> tuple[Tuned, HeldOut | None, list[str]]:
    """Tune on some of the cases. Any of the rest that then miss the bound join them."""
    count = max(1, min(len(cases) * 3 // 4, _MOST_TUNED_ON))
    chosen = [cases[at * len(cases) // count] for at in range(count)]
    rest = [case for case in cases if case not in chosen]
    held_out = None
    warnings: list[str] = []
    tuned_on: list[Case] = []
    while True:
        tuned_on += chosen
        unchanged = _unchanged_errors(judge, graph, tuned_on, bound, warnings)
        tuner.add(chosen)
        tuned = tuner.tuned(bound, unchanged)
        others = dict(zip(rest, judge.errors(tuned.graph, rest), strict=True))
        rest.sort(key=lambda case: worst(others[case]), reverse=True)
        chosen = [case for case in rest[:_MOST_ADDED] if worst(others[case]) > bound]
        if rest and not held_out:
            held_out = HeldOut(len(rest), worst(others[rest[0]]), not chosen)
        if not chosen:
            errors = merged([tuned.errors, *others.values()])
            return replace(tuned, errors=errors), held_out, warnings
        rest = rest[len(chosen) :]


def _unchanged_errors(
    judge: Judge, graph: Graph, cases: Sequence[Case], bound: float, warnings: list[str]
) -> Errors:
    """A runtime that gets the source wrong can be no judge of its copies."""
    judge.failures.clear()
    errors, most = dict(merged(judge.errors(graph, cases))), max(bound, _ROUNDING_ERROR)
    require(
        errors["numpy"] <= most,
        f"even in float32, its outputs differ by {percent(errors['numpy'])} between two runs. If "
        "it draws random numbers, give inputs that switch them off.",
    )
    for runtime in [runtime for runtime, error in errors.items() if error > most]:
        judge.runtimes.remove(runtime)
        error = errors.pop(runtime)
        fault = judge.failures.pop(runtime, None) or f"is off by {percent(error)}"
        if fault is not NOT_INSTALLED:
            fault = f"even for the source {fault}. `graphrun validate` tells more"
        warnings.append(f"the result is not checked in {RUNTIMES[runtime]}, which {fault}.")
    return errors


def _check_worth(
    tuned: Tuned, tuner: Tuner, judge: Judge, cases: Sequence[Case], target: str, bound: float
) -> None:
    """Keeping everything meets any bound. Refuse that, and say what can be had."""

    def size(formats: Mapping[Weight, Format]) -> int:
        return sum(weight.byte_count(form) for weight, form in formats.items())

    def offer(formats: Mapping[Weight, Format], name: str) -> str:
        error = worst(merged(judge.errors(tuner.stored(formats).graph, cases)))
        return (
            f"With its weights in {name}, at {size(formats) / whole:.2f} of their size, "
            f"the error is {percent(error)}."
        )

    smallest = tuner.smallest_formats()
    whole = size(dict.fromkeys(smallest, FLOAT32))
    saving, possible = whole - size(tuned.formats), whole - size(smallest)
    is_changed = saving >= _LEAST_SAVING * possible if possible else bool(tuned.lowered)
    if is_changed and worst(tuned.errors) <= bound:
        return
    require(
        possible or tuned.arithmetic.costs,
        f"it has no float32 weights or arithmetic that {target} can hold. If it is quantized or in "
        "float16 already, start from the float32 model.",
    )
    offers = [offer(smallest, target)] if possible else []
    if possible and target != "float16":
        offers.append(offer({w: w.formats(FLOAT16.name)[0] for w in smallest}, FLOAT16.name))
    failures = [f"On a smaller one, {RUNTIMES[name]} {x}." for name, x in judge.failures.items()]
    verdict = f"no model in {target} was found within an error of {percent(bound)}."
    raise GraphrunError(" ".join([verdict, *failures, *offers, "Raise --max-error."]))
