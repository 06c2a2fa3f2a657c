"""Checks a new library against the numpy engine."""

import io
import pickle
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.formats.inputs.dimensions import free_dims
from graphrun.formats.inputs.random_feeds import random_feeds
from graphrun.interpreter import Visit
from graphrun.ir import Node, Value, describe
from graphrun.library import trial
from graphrun.library.folder import BINDING
from graphrun.library.interface import LibraryInterface
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import INCOMPARABLE, Distance, Tolerance, distance, form
from graphrun.validation.compare.sensitivity import MARGIN, Judge
from graphrun.validation.compare.verdict import in_fixed_order, is_minor, verdict_on

Shapes = Mapping[str, Sequence[int]]
# Tried in turn, since an integer input may be an index into a table that is not known.
_LARGEST_INTEGERS = (None, 1, 0)
_BUG = "This is a bug in graphrun, and nothing was written."


def sample_cases(
    interface: LibraryInterface, examples: Sequence[Shapes], given: Sequence[Mapping[str, Value]]
) -> list[Case]:
    """Return samples that the numpy engine has run: generated ones in the shapes of `examples`,
    unless the model refuses them, and then those `given`."""
    graph, failure = interface.graph, None
    template, cases = Case(graph, {}), []

    def add(feeds: Mapping[str, Value]) -> None:
        case = Case(graph, feeds, template=template)
        case.set_outputs(case.run())
        cases.append(case)

    for seed, shapes in enumerate(examples):
        for most in _LARGEST_INTEGERS:
            try:
                add(_with_integers_up_to(most, _generated_feeds(interface, shapes, seed)))
                break
            except GraphrunError as error:
                failure = failure or error
    for sample in given:
        feeds = random_feeds(graph, {**interface.state, **sample})
        for name, value in feeds.items():
            require(
                interface.takes(name, value.shape),
                f"the sample's {name!r} is {describe(value)}, which the chosen sizes rule out.",
            )
        add(feeds)
    require(
        cases,
        f"{failure}\nThat was on generated inputs, so the library could not be checked, and "
        "nothing was written. Give a sample of the inputs with -i.",
    )
    return cases


def check_library(
    folder: Path, levels: Sequence[str], cases: Sequence[Case], exact: bool
) -> list[str]:
    """Run the library in `folder` at each CPU level, and raise if an output is wrong.

    Return a sentence on each output that cannot be checked.
    """
    results = _library_results(folder, levels, [case.feeds for case in cases])
    judges = [_judge(case, exact) for case in cases]
    gaps = (gap for level in levels for x in judges for gap in _compare(x, next(results), level))
    return list(dict.fromkeys(gaps))


def _generated_feeds(interface: LibraryInterface, shapes: Shapes, seed: int) -> dict[str, Value]:
    """Make up inputs of these shapes. State has its first value, if that has the shape."""
    types, dims = dict[str, Any](interface.graph.types), dict[str, int]()
    # Each free axis gets a name of its own, since those of one input may differ under one name.
    for name, shape in shapes.items():
        declared = list(types[name].shape)
        for axis in free_dims(name, types[name]):
            declared[axis] = dim = f"{declared[axis] or ''}:{len(dims)}"
            dims[dim] = shape[axis]
        types[name] = replace(types[name], shape=tuple(declared))
    graph = replace(interface.graph, types=types)
    state = {name: x for name, x in interface.state.items() if x.shape == tuple(shapes[name])}
    return random_feeds(graph, state, seed=seed, dims=dims)


def _with_integers_up_to(most: int | None, feeds: Mapping[str, Value]) -> dict[str, Value]:
    return {
        name: x if most is None or x.dtype.kind not in "iu" else np.asarray(np.minimum(x, most))
        for name, x in feeds.items()
    }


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


def _compare(judge: Judge, result: list[Value] | str, level: str) -> Iterator[str]:
    """Raise unless rounding explains each difference. Yield a sentence where none can tell."""
    graph = judge.case.graph
    inputs = ", ".join(f"{name!r} {describe(value)}" for name, value in judge.case.feeds.items())
    place = f"on {inputs or 'no inputs'}, the new library's {level} code"
    require(isinstance(result, list), f"{place} fails: {result} {_BUG}")
    for at, (name, wanted, got) in enumerate(zip(graph.outputs, judge.ours, result, strict=True)):
        ordered = [in_fixed_order(graph, at, value) for value in (wanted, got)]
        if form(wanted) == form(got) and is_minor(*ordered):
            continue
        status, reason = verdict_on(judge, at, got)
        if status == "differ":
            how = f"is {describe(got)}, not {describe(wanted)}"
            if form(wanted) == form(got):
                how = f"is off by {distance(*ordered).largest:.2g} of its size"
            raise GraphrunError(
                f"{place} differs from the numpy engine: the output {name!r} {how}. {_BUG}"
            )
        if status == "unchecked":
            yield f"The output {name!r} was not checked: {reason}."
