"""Time a model beside onnxruntime or a second model, on the same inputs and as many threads."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from graphrun.errors import GraphrunError
from graphrun.ir import Value
from graphrun.limits import usable_cpus
from graphrun.model import Model, loaded
from graphrun.ops import is_random
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import distance, is_surprising
from graphrun.validation.references import Failure
from graphrun.validation.references.deploy import Deployment, deployed
from graphrun.validation.references.process import MissingRuntimeError, is_foreign, packed
from graphrun.validation.references.runtimes import ONNXRUNTIME, OPTIMIZED
from graphrun.validation.references.second_model import SecondModel

ROUNDS = 5
_SLEEP, _MOST_SLEEPS = 0.02, 50
_FATAL_ONLY = 4

TimedCall = Callable[[], object]


@dataclass(frozen=True, slots=True)
class Times:
    """The seconds that each run took, by round."""

    rounds: Sequence[Sequence[float]]

    @property
    def count(self) -> int:
        return sum(map(len, self.rounds))

    def percentile(self, percent: float) -> float:
        return float(np.percentile(np.concatenate(self.rounds), percent))

    def ratio_to(self, other: "Times") -> tuple[float, float, float]:
        """The ratio of the medians, then the least and the greatest that one round gave."""
        pairs = zip(self.rounds, other.rounds, strict=True)
        each = [float(np.median(ours) / np.median(theirs)) for ours, theirs in pairs]
        return self.percentile(50) / other.percentile(50), min(each), max(each)


@dataclass(frozen=True, slots=True)
class Baseline:
    """How onnxruntime, or a second model, did.

    `error` is the largest in any output. `differing` names the outputs where it is more than
    rounding usually makes, and those that the baseline lacks.
    """

    runtime: str
    times: Times
    error: float
    differing: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Benchmark:
    """A model's times beside its baseline's, or beside the reason why there is no baseline."""

    threads: int
    runtime: str
    times: Times
    baseline: Baseline | Failure
    is_random: bool


def benchmark(
    model: Model, feeds: Mapping[str, Value], seconds: float, against: Model | None = None
) -> Benchmark:
    """Time the model beside onnxruntime or the model `against`, for about `seconds` each."""
    graph, threads = loaded(model).graph, model.threads or usable_cpus()
    ours = partial(model.run, feeds)
    outputs = ours()
    random = any(is_random(node, graph.constants) for node in graph.all_nodes())

    def beside(rival: _Rival | Failure) -> Benchmark:
        with threadpool_limits(threads):
            if isinstance(rival, Failure):
                [times] = take_turns([ours], seconds)
                return Benchmark(threads, _runtime(model), times, rival, random)
            times, their_times = take_turns([ours, rival.run], seconds)
        baseline = Baseline(rival.runtime, their_times, *_agreement(outputs, rival.outputs))
        return Benchmark(threads, _runtime(model), times, baseline, random)

    if against is not None:
        return beside(_second_model(SecondModel(against, model), Case(graph, feeds)))
    with deployed(model, ONNXRUNTIME) as deployment:
        return beside(_onnxruntime(deployment, feeds, threads))


@dataclass(frozen=True, slots=True)
class _Rival:
    """What is timed beside the model. Its `outputs` have the names of the model's."""

    runtime: str
    run: TimedCall
    outputs: Mapping[str, Value]


def _runtime(model: Model) -> str:
    return f"graphrun, {model.engine}"


def _second_model(second: SecondModel, first: Case) -> _Rival:
    if isinstance(feeds := second.feeds(first), Failure):
        raise GraphrunError(f"{second.name} {feeds}.")
    run = partial(second.model.run, feeds)
    return _Rival(_runtime(second.model), run, second.renamed(run()))


def _onnxruntime(
    deployment: Deployment, feeds: Mapping[str, Value], threads: int
) -> _Rival | Failure:
    # A first run in a child process shows that onnxruntime neither crashes nor hangs.
    try:
        [theirs] = deployment.run_each([feeds], OPTIMIZED)
    except MissingRuntimeError:
        return Failure("is not installed")
    if isinstance(theirs, Failure):
        return theirs
    assert not isinstance(deployment.onnx, Failure)
    outputs = dict(zip(deployment.graph.outputs, theirs, strict=True))
    return _Rival(deployment.name, _session(deployment.onnx, feeds, threads), outputs)


def session_run(model: Model, feeds: Mapping[str, Value]) -> TimedCall:
    """One run in onnxruntime in this process, for timing, of a model that it is known to run."""
    with deployed(model, ONNXRUNTIME) as deployment:
        assert not isinstance(deployment.onnx, Failure)
        return _session(deployment.onnx, feeds, model.threads or usable_cpus())


def _agreement(
    ours: Mapping[str, Value], theirs: Mapping[str, Value]
) -> tuple[float, tuple[str, ...]]:
    """The largest error, and the outputs that differ by more than rounding."""
    with np.errstate(all="ignore"):
        errors = {name: distance(value, theirs.get(name)).largest for name, value in ours.items()}
    differing = tuple(name for name, x in errors.items() if x and is_surprising(x, ours[name]))
    return max(errors.values(), default=0), differing


def take_turns(runs: Sequence[TimedCall], seconds: float) -> list[Times]:
    """Time each run in alternating rounds, so that a busy spell of the machine slows all alike."""
    for run in runs:
        run()
    rounds = [[_one_round(run, seconds / ROUNDS) for run in runs] for _ in range(ROUNDS)]
    return [Times(own) for own in zip(*rounds, strict=True)]


def _one_round(run: TimedCall, seconds: float) -> list[float]:
    _wait_until_idle()
    moments = [time.perf_counter()]
    while len(moments) < 2 or moments[-1] - moments[0] < seconds:
        run()
        moments.append(time.perf_counter())
    return np.diff(moments).tolist()


def _wait_until_idle() -> None:
    """Wait for the last runtime's workers to stop spinning on CPUs that the next one needs."""
    for _ in range(_MOST_SLEEPS):
        used = time.process_time()
        time.sleep(_SLEEP)
        if time.process_time() - used < _SLEEP / 10:
            return


def _session(source: bytes | str, feeds: Mapping[str, Value], threads: int) -> TimedCall:
    """One run in onnxruntime, with its defaults: all optimizations, and its memory arena."""
    # These stay onnxruntime's own after `patch_onnxruntime`.
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions

    from graphrun.validation.references.workers import ort

    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    session = InferenceSession(source, options, ["CPUExecutionProvider"])
    given = {name: packed(value) for name, value in feeds.items()}
    gives_foreign = any(ort.lacks_numpy_type(output.type) for output in session.get_outputs())
    if gives_foreign or any(map(is_foreign, feeds.values())):
        return partial(ort.run, session, given)
    return partial(session.run, None, given)
