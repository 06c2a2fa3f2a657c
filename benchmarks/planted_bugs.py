"""Plant one bug at a time in each model of a zoo, and count what `graphrun.validate` makes of it.

    python benchmarks/planted_bugs.py ZOO [NAME...] [--bugs N] [--seed N]

ZOO is a folder that zoo.py has filled. A bug counts only if it moves an output in onnxruntime by
0.1% (RMS), or by 5% in a model that is quantized or in float16. The script fails if a bug gets the
verdict `agree`, or a sound model gets another.
"""

import argparse
import copy
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper

import graphrun
from graphrun.validation.compare.metrics import output_error

Arrays = dict[str, np.ndarray]

COLUMNS = ("bugs", "found", "left open", "passed", "explained", "false alarms")
ATTEMPTS_PER_BUG = 12
MISTAKEN_OPS = {
    "Add": "Sub",
    "AveragePool": "MaxPool",
    "Cos": "Sin",
    "Div": "Mul",
    "Erf": "Softsign",
    "Relu": "Elu",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Erf",
}
WEIGHT_MISTAKES: list[Callable[[np.ndarray], np.ndarray]] = [
    np.zeros_like,
    np.flip,
    lambda weight: weight * 1.05,
    lambda weight: np.minimum(weight, np.quantile(weight, 0.9)),
]


class Bug(NamedTuple):
    """`word` is what an explanation must name: the weight, the op or the attribute."""

    model: onnx.ModelProto
    node: str
    word: str


def in_onnxruntime(model: onnx.ModelProto, feeds: Arrays) -> Arrays:
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in model.graph.output]
    return dict(zip(names, session.run(names, feeds), strict=True))


def places(model: onnx.ModelProto) -> list[tuple[int, str, str]]:
    """Each possible bug: the position of its node, its kind, and the word for it."""
    graph, found = model.graph, []
    uses = Counter(name for node in graph.node for name in node.input)
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16)
    weights = {x.name for x in graph.initializer if x.data_type in floats and uses[x.name] == 1}
    for at, node in enumerate(graph.node):
        found += [(at, "weight", name) for name in node.input if name in weights]
        found += [(at, "attribute", x.name) for x in node.attribute if x.type == x.FLOAT]
        if node.op_type in MISTAKEN_OPS:
            found.append((at, "op", MISTAKEN_OPS[node.op_type]))
    return found


def planted(sound: onnx.ModelProto, place: tuple[int, str, str], rng: random.Random) -> Bug:
    at, kind, word = place
    model = copy.deepcopy(sound)
    node = model.graph.node[at]
    if kind == "op":
        node.op_type = word
    elif kind == "attribute":
        next(x for x in node.attribute if x.name == word).f += 0.05
    else:
        weight = next(x for x in model.graph.initializer if x.name == word)
        old = numpy_helper.to_array(weight)
        new = np.asarray(rng.choice(WEIGHT_MISTAKES)(old), old.dtype)
        weight.CopyFrom(numpy_helper.from_array(new, word))
    return Bug(model, node.name or node.output[0], word)


def silent_bugs(
    sound: onnx.ModelProto, feeds: Arrays, right: Arrays, least: float, attempts: int, seed: int
) -> Iterator[Bug]:
    """Bugs with which the model still runs, and is off by at least `least` but is not ruined."""
    rng, candidates = random.Random(seed), places(sound)
    for place in rng.sample(candidates, min(attempts, len(candidates))):
        bug = planted(sound, place, rng)
        try:
            outputs = in_onnxruntime(bug.model, feeds)
        except Exception:  # onnxruntime's errors have no common class.
            continue
        if least <= output_error([*right.values()], [*outputs.values()]) < 0.5:
            yield bug


def trial(
    sound: onnx.ModelProto, feeds: Arrays, count: int, least: float, seed: int
) -> Counter[str]:
    """Validate the sound model and up to `count` broken ones. Gives a count for each column."""
    right, counts = in_onnxruntime(sound, feeds), Counter[str]()
    counts["false alarms"] += graphrun.validate(sound, feeds, expect=right).verdict != "agree"
    for bug in islice(
        silent_bugs(sound, feeds, right, least, ATTEMPTS_PER_BUG * count, seed), count
    ):
        verdict = graphrun.validate(bug.model, feeds, expect=right).verdict
        compared = graphrun.validate(sound, feeds, against=bug.model)
        changes = [(x.node, x.name) for finding in compared.findings[:1] for x in finding.changes]
        counts["bugs"] += 1
        counts["found"] += verdict == "differ"
        counts["left open"] += verdict == "incomplete"
        counts["passed"] += "agree" in (verdict, compared.verdict)
        counts["explained"] += (bug.node, bug.word) in changes
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*", help="default: all models in the folder")
    parser.add_argument("--bugs", type=int, default=4, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    folders = sorted(path.parent for path in options.zoo.glob("*/inputs.npz"))
    total = Counter[str]()
    print(f"{'':26}", *COLUMNS, sep="  ")
    for folder in [options.zoo / name for name in options.names] or folders:
        model, feeds = onnx.load(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))
        least = 0.05 if folder.name.endswith(("int8", "int4", "fp16")) else 1e-3
        total += (counts := trial(model, feeds, options.bugs, least, options.seed))
        print(row(folder.name, counts), flush=True)
    print(row("Total", total))
    return int(bool(total["passed"] or total["false alarms"]))


def row(name: str, counts: Counter[str]) -> str:
    return "  ".join([f"{name:26}", *(f"{counts[title]:{len(title)}}" for title in COLUMNS)])


if __name__ == "__main__":
    sys.exit(main())
