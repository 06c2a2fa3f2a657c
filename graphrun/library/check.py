"""Checks a new library against the numpy engine."""

import io
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphrun.errors import GraphrunError, listing, require
from graphrun.interpreter import Visit
from graphrun.ir import Graph, Node, Value, describe
from graphrun.library import trial
from graphrun.library.folder import BINDING
from graphrun.library.interface import is_lowered_plugin
from graphrun.library.samples import SampleFinder
from graphrun.ops import Trait, has_trait, leaves_order_open
from graphrun.validation.case import Case, downstream
from graphrun.validation.compare.distance import INCOMPARABLE, Distance, Tolerance, distance, form
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.compare.sensitivity import MARGIN, Judge
from graphrun.validation.compare.verdict import in_fixed_order, is_minor, verdict_on

_NO_CODE = re.compile("has no (compiled )?code for")
_MOST_LISTED = 6
# An error that is larger could hide any bug, even if rounding explains it.
_TOO_LOOSE = 0.1


class CheckResult(NamedTuple):
    """The count of the `samples` that were compared, their free `sizes`, and a sentence on each of
    the `gaps` that they leave."""

    samples: int
    sizes: dict[str, list[int]]
    gaps: list[str]


def check_library(
    folder: Path, levels: Sequence[str], samples: SampleFinder, exact: bool
) -> CheckResult:
    """Run the library in `folder` at each CPU level, and raise if an output is wrong.

    To lack code for a sample that is not required is only a gap.
    """
    results = _library_results(folder, levels, [case.feeds for case in samples.cases])
    judges, gaps, skipped = [_judge(case, exact) for case in samples.cases], [], set()
    for level, (at, judge) in product(levels, enumerate(judges)):
        result, is_optional = next(results), at >= samples.required > 0
        if is_optional and isinstance(result, str) and _NO_CODE.search(result):
            skipped.add(at)
            gaps.append(f"It has no code for {_inputs_of(judge.case)}.")
        else:
            gaps += _compare(judge, result, level)
    cases = [case for at, case in enumerate(samples.cases) if at not in skipped]
    for at, name in enumerate(cases[0].graph.outputs):
        if not any(np.isfinite(case.outputs[at]).any() for case in cases):
            gaps.append(
                f"The values of {name!r} were not checked, as no sample gave it a finite one. "
                "Add a sample with -i."
            )
    gaps += samples.gaps(cases)
    return CheckResult(len(cases), samples.sizes(cases), list(dict.fromkeys(gaps)))


def _judge(case: Case, exact: bool) -> Judge:
    """Return a judge that also knows how far int8 activations move the outputs, if it has any."""
    judge = Judge(case, case.outputs, Tolerance())
    if not exact and any(map(_allows_int8, case.graph.all_nodes())):
        moved = map(distance, case.outputs, case.run(_with_int8_activations))
        # That is the very error to expect, so twice as much is margin enough for its mean.
        judge.sensitivity = [
            Distance(each.largest, each.rms * 2 / MARGIN) if each != INCOMPARABLE else Distance()
            for each in moved
        ]
    return judge


def _allows_int8(node: Node) -> bool:
    return node.op == "MatMulNBits" and node.attributes.get("accuracy_level") == 4


def _with_int8_activations(visit: Visit) -> Sequence[Value]:
    """Return a node's outputs. If it allows that, round each block of its first input to int8."""
    if _allows_int8(visit.node) and (x := visit.inputs[0]).size:
        size, width = visit.node.attributes["block_size"], x.shape[-1]
        peaks = np.maximum.reduceat(np.abs(x, dtype=np.float32), np.arange(0, width, size), -1)
        steps = np.where(peaks > 0, peaks / 127, 1).repeat(size, -1)[..., :width]
        visit.inputs = [(np.rint(x / steps) * steps).astype(x.dtype), *visit.inputs[1:]]
    return visit.outputs()


def _library_results(
    folder: Path, levels: Sequence[str], samples: Sequence[Mapping[str, Value]]
) -> Iterator[list[Value] | str]:
    """Run the library in a child process, and return the outputs or the error of each run."""
    done = subprocess.run(
        [sys.executable, "-B", "-P", trial.__file__],
        input=pickle.dumps((str(folder / BINDING), levels, samples)),
        capture_output=True,
    )
    cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    require(
        not done.returncode,
        f"the new library failed, so nothing was written: {cause or f'status {done.returncode}.'}",
    )
    stream = io.BytesIO(done.stdout)
    return (pickle.load(stream) for _ in range(len(levels) * len(samples)))


def _inputs_of(case: Case) -> str:
    inputs = [f"{name!r} {describe(value)}" for name, value in case.feeds.items()]
    if (more := len(inputs) - _MOST_LISTED) > 0:
        inputs[_MOST_LISTED:] = [f"and {more} more"]
    return ", ".join(inputs) or "no inputs"


def _blame(graph: Graph) -> str:
    if ops := {node.full_op: None for node in graph.all_nodes() if is_lowered_plugin(node)}:
        return (
            "Nothing was written. Run `graphrun validate` to see whether the lowering of "
            f"{listing(ops)} agrees with its function."
        )
    return "This is a bug in graphrun, and nothing was written."


def _is_undetermined(node: Node) -> bool:
    has_no_seed = has_trait(node, Trait.RANDOM) and node.attributes.get("seed") is None
    return has_no_seed or leaves_order_open(node)


def _compare(judge: Judge, result: list[Value] | str, level: str) -> Iterator[str]:
    """Raise unless rounding explains each difference. Yield a sentence where none can tell."""
    graph = judge.case.graph
    place = f"on {_inputs_of(judge.case)}, the new library's {level} code"
    if isinstance(result, str):
        raise GraphrunError(f"{place} fails: {result} {_blame(graph)}")
    for at, (name, wanted, got) in enumerate(zip(graph.outputs, judge.ours, result, strict=True)):
        ordered = [in_fixed_order(graph, at, value) for value in (wanted, got)]
        if form(wanted) == form(got) and is_minor(*ordered):
            continue
        status, reason = verdict_on(judge, at, got)
        if status == "unchecked" and name not in downstream(graph, _is_undetermined):
            # With their seeds, the judge's runs draw the numbers that the library did.
            status = "agree" if judge.accepts(at, got, [wanted]) else "differ"
        if status == "differ":
            how = f"is {describe(got)}, not {describe(wanted)}"
            if form(wanted) == form(got):
                how = f"is off by {distance(*ordered).largest:.2g} of its size"
            raise GraphrunError(
                f"{place} differs from the numpy engine: the output {name!r} {how}. "
                + _blame(graph)
            )
        if status == "unchecked":
            yield f"The output {name!r} was not checked: {reason}."
        elif relative_error(*ordered) > _TOO_LOOSE:
            yield (
                f"The output {name!r} could not be checked: it differs by over {_TOO_LOOSE:.0%}, "
                "but rounding alone moves it that far. Run `graphrun validate` to check each node."
            )
