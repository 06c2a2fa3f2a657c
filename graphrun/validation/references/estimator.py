"""What a fitted estimator predicts, as the values that a model's outputs should have.

Any object with `predict` will do: scikit-learn's, XGBoost's and LightGBM's, or their boosters.
"""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, cause_of, listing, require
from graphrun.formats.tables.columns import NameMatcher
from graphrun.formats.tables.named import Columns, columns_of
from graphrun.ir import Tensor, Value
from graphrun.validation.case import Case
from graphrun.validation.given import Sample
from graphrun.validation.references.expected import Expected

# The producers of models whose label is an index into the classes, which their files do not hold.
_WITH_INDICES = ("XGBoost", "LightGBM")


def estimator_reference(estimator: Any, samples: Sequence[Sample], producer: str) -> Expected:
    name = f"the {type(estimator).__name__}"

    def expected(case: Case) -> dict[str, Any]:
        given = samples[case.sample].values if case.sample < len(samples) else {}
        rows = _rows(estimator, case, given)
        try:
            return _outputs(estimator, rows, case, producer in _WITH_INDICES)
        except Exception as error:
            raise GraphrunError(f"{name} fails on these inputs: {cause_of(error)}") from error

    return Expected(name, expected)


def _rows(estimator: Any, case: Case, given: Any) -> Any:
    """The inputs as the estimator was fitted on them: a DataFrame by its names, or else an array.

    Where the user gave an array or a DataFrame, the estimator gets its numbers, and not ours. So a
    rounding to float32 that changes a result shows, and so do columns that were taken out of order.
    """
    feeds = {name: np.asarray(case.feeds[name]) for name in case.graph.required_inputs}
    first = next(iter(feeds))
    if len(feeds) == 1 and isinstance(given, Mapping):
        given = given.get(first)
        is_same = isinstance(given, np.ndarray) and given.shape == feeds[first].shape
        feeds = {first: given} if is_same else feeds
    names = _feature_names(estimator)
    named = columns_of(case.graph).get(first) if len(feeds) == 1 else None
    if not names:
        rows = np.column_stack([*feeds.values()]) if len(feeds) > 1 else feeds[first]
        is_text = rows.dtype == object and rows.shape[1:] == (1,)
        return rows.ravel() if is_text else rows

    if len(feeds) > 1 or (len(names) > 1 and feeds[first].shape[1:] in ((), (1,))):
        columns = {name: x.ravel() for name, x in feeds.items()}
    else:
        labels = named.names if named else names
        matrix = feeds[first].reshape(len(feeds[first]), -1)
        require(
            matrix.shape[1] == len(labels),
            f"the estimator takes {len(labels)} columns, but {first!r} has {matrix.shape[1]}.",
        )
        columns = dict(zip(labels, matrix.T, strict=True))
    ours = _matched(names, list(columns))
    categorical = named.categories if named else {}
    frame = {name: columns[ours[name]] for name in ours}
    if hasattr(given, "iloc") and hasattr(given, "columns"):
        theirs = {str(label): label for label in given.columns}
        for name, label in _matched(names, list(theirs)).items():
            frame[name] = (
                frame[name] if ours.get(name) in categorical else given[theirs[label]].array
            )
    missing = [name for name in names if name not in frame]
    require(not missing, f"the estimator reads {listing(missing)}, which the inputs do not have.")
    if not find_spec("pandas") or (named and not _has_names_for_codes(named, columns)):
        return np.column_stack([frame[name] for name in names])
    import pandas

    for name in (name for name in names if ours.get(name) in categorical):
        codes = np.nan_to_num(frame[name], nan=-1).astype(int)
        frame[name] = pandas.Categorical.from_codes(codes, categorical[ours[name]])
    return pandas.DataFrame({name: frame[name] for name in names})


def _feature_names(estimator: Any) -> list[str]:
    """The columns that it was fitted on, if they had names."""
    names = getattr(estimator, "feature_names_in_", getattr(estimator, "feature_names", None))
    names = estimator.feature_name() if hasattr(estimator, "feature_name") else names
    names = [] if names is None else list(map(str, names))
    return [] if all(name == f"Column_{at}" for at, name in enumerate(names)) else names


def _matched(names: list[str], labels: list[str]) -> dict[str, str]:
    """The label that stands for each name, where there is one."""
    matcher = NameMatcher(labels, names)
    return {name: labels[at] for name in names if (at := matcher.find(name)) is not None}


def _has_names_for_codes(named: Columns, columns: Mapping[str, Tensor]) -> bool:
    """Whether each code stands for a known category. If not, the estimator gets the codes."""
    return all(
        values
        and None not in values
        and (np.isin(columns[name], range(len(values))) | np.isnan(columns[name])).all()
        for name, values in named.categories.items()
    )


def _outputs(estimator: Any, rows: Any, case: Case, has_indices: bool) -> dict[str, Any]:
    """A value for each output that the estimator has one for, told by its type."""
    ours = dict(zip(case.graph.outputs, case.outputs, strict=True))
    # XGBoost's Booster.predict takes only a DMatrix.
    predicted = np.asarray(getattr(estimator, "inplace_predict", estimator.predict)(rows))
    label = next((name for name, x in ours.items() if _kind(x) in "iubO"), None)
    others = [name for name in ours if name not in (label, "margin")]
    classes = getattr(estimator, "classes_", None)
    scores = predicted
    if hasattr(estimator, "predict_proba") and others[:1] != ["prediction"]:
        scores = np.asarray(estimator.predict_proba(rows))
    elif label and hasattr(estimator, "decision_function"):
        scores = np.asarray(estimator.decision_function(rows))
        if others and np.size(ours[others[0]]) == 2 * scores.size:
            scores = np.stack([-scores, scores], 1)
    elif label and has_indices and predicted.dtype.kind == "f":  # A booster gives probabilities.
        scores = np.stack([1 - predicted, predicted], 1) if predicted.ndim == 1 else predicted
        predicted = scores > 0.5 if np.ndim(ours[label]) == 2 else scores.argmax(1)
    elif label:
        others = []
    if has_indices and classes is not None and predicted.ndim == 1:
        predicted = (predicted[:, None] == np.asarray(classes)).argmax(1)
    values = {label: predicted} if label else {}
    values |= dict.fromkeys(others[:1], scores)
    return {name: _like(ours[name], value, classes) for name, value in values.items()}


def _kind(value: Value) -> str:
    return value.dtype.kind if isinstance(value, np.ndarray) else "?"


def _like(ours: Value, theirs: Tensor, classes: Any) -> Any:
    """The estimator's values in the form of the model's output, if they are as many."""
    if not isinstance(ours, np.ndarray):  # ZipMap's probabilities.
        return [dict(zip(classes.tolist(), row, strict=True)) for row in theirs.astype(np.float32)]
    kinds = theirs.dtype.kind, ours.dtype.kind
    is_whole = kinds[0] in "iub" or (kinds[0] == "f" and not (theirs % 1).any())
    if kinds == ("f", "f") or (is_whole and kinds[1] in "iu"):
        theirs = theirs.astype(ours.dtype)
    return theirs.reshape(ours.shape) if theirs.size == ours.size else theirs
