"""The error for bounds that no smaller model meets, which says how near one can come."""

from graphrun.errors import GraphrunError
from graphrun.quantizer.bounds import Bounds, percent
from graphrun.quantizer.formats import FLOAT16
from graphrun.quantizer.runtimes import RUNTIME_NAMES
from graphrun.quantizer.trials import Trial, Trials
from graphrun.quantizer.tuning import Tuner


def refusal(bounds: Bounds, tuner: Tuner, trials: Trials, ran_out_of_time: bool) -> GraphrunError:
    """Measure the plainest choices, and offer their figures."""
    target, offers = bounds.target, []
    for precision in dict.fromkeys((target, FLOAT16.name)):
        tuned = tuner.uniform(precision)
        if tuned.size < tuner.source_size:
            figures = _figures(trials.check(tuned.graph()), trials.source_score)
            share = f"{tuned.size / tuner.source_size:.2f} of their size"
            offers.append(f"With its weights in {precision}, at {share}, {figures}.")
    if not (offers or tuned.arithmetic.costs):
        return GraphrunError(
            f"it has no float32 weights or arithmetic that {target} can hold. If it is "
            "quantized or in float16 already, start from the float32 model."
        )
    failures = trials.runtimes.failures.items()
    notes = [f"On a smaller one, {RUNTIME_NAMES[name]} {x}." for name, x in failures]
    wanted, remedies = _bounds_in_words(bounds, trials)
    remedy = ", or ".join(remedies + ["raise --time-budget"] * ran_out_of_time)
    verdict = f"no model in {target} was found within {wanted}."
    return GraphrunError(" ".join([verdict, *notes, *offers, f"{remedy.capitalize()}."]))


def _figures(check: Trial, source_score: float | None) -> str:
    comparisons = check.comparisons.values()
    figures = [f"the error is {percent(max(x.worst_error() for x in comparisons))}"]
    if outputs := [output for output in check.loads if output.max_changed is not None]:
        changed = max(x.changed_share(output) for x in comparisons for output in outputs)
        figures.append(f"the agreement on these samples {percent(1 - changed)}")
    if source_score is not None and check.score is not None:
        figures.append(f"the metric's drop {source_score - check.score:.3g}")
    return " and ".join(figures)


def _bounds_in_words(bounds: Bounds, trials: Trials) -> tuple[str, list[str]]:
    """The bounds that apply, and how to loosen each."""
    errors = [x.max_error for x in trials.outputs if x.max_error is not None]
    shares = [x.max_changed for x in trials.outputs if x.max_changed is not None]
    words = {}
    if bounds.max_error is not None or errors:
        words["raise --max-error"] = f"an error of {percent(min(errors or shares))}"
    if shares and (bounds.are_defaults or bounds.min_agreement is not None):
        words["lower --min-agreement"] = f"an agreement of {percent(1 - min(shares))}"
    if bounds.max_drop is not None:
        words["raise max_drop"] = f"a drop of {bounds.max_drop:g} in the metric"
    return " and ".join(words.values()), list(words)
