"""Read the text that LightGBM's `save_model` writes: a header, then a block for each tree."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from graphrun.formats.failures import damaged
from graphrun.formats.storage.files import decoded
from graphrun.formats.tables.named import Category, Columns
from graphrun.importers.source import SourceNode
from graphrun.importers.trees.booster import Booster, LinearLeaves, Tree
from graphrun.importers.trees.objectives import LIGHTGBM
from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.limits import check_deadline, reserve

# The bits of a branch's `decision_type`.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8
# LightGBM reads any value up to this size as zero.
_ZERO = float(np.float32(1e-35))
_BELOW_ZERO = math.nextafter(-_ZERO, -math.inf)
_CATEGORY_VIEW, _ZERO_VIEW = 1, 2


class _TextSection:
    """Lines of the form `key=value`."""

    def __init__(self, text: str, place: str) -> None:
        self.fields = dict(line.partition("=")[::2] for line in text.split("\n"))
        self._place = place

    def numbers(self, key: str, dtype: DTypeLike, count: int | None = None) -> Tensor:
        try:
            values = np.array(self.fields.get(key, "").split(), dtype)
        except (ValueError, OverflowError):
            raise damaged("LightGBM", f"{key} of {self._place} is not all numbers") from None
        self.check(count in (None, len(values)), f"has {len(values)} values of {key}, not {count}")
        return values

    def number(self, key: str, least: int) -> int:
        value = int(self.numbers(key, np.int32, 1)[0])
        self.check(value >= least, f"has {key}={value}")
        return value

    def check(self, condition: object, flaw: str) -> None:
        if not condition:
            raise damaged("LightGBM", f"{self._place} {flaw}")


def read_booster(data: memoryview) -> Booster:
    body, end, tail = decoded(data).partition("\nend of trees")
    first, *blocks = body.split("\nTree=")
    header = _TextSection(first, "its header")
    if not end:
        raise damaged("LightGBM", "the line 'end of trees' is missing")
    targets = header.number("num_tree_per_iteration", 1)
    features = header.number("max_feature_idx", 0) + 1
    reserve([targets], 64)
    listed = len(header.fields.get("tree_sizes", "").split()) or len(blocks)
    header.check(listed == len(blocks) and not listed % targets, "does not fit its trees")
    scale = targets / len(blocks) if blocks and "average_output" in header.fields else 1.0
    trees = [
        _tree(_TextSection(text, f"tree {at}"), at % targets, scale)
        for at, text in enumerate(blocks)
    ]
    return Booster(
        LIGHTGBM,
        _objective(header),
        features,
        np.zeros(targets),
        trees,
        views=(_as_category, _zero_as_missing),
        columns=_columns(header, tail, features),
        thresholds=_thresholds(trees),
    )


def _as_category(b: Builder, x: Var) -> Var:
    """LightGBM rounds a category towards zero. What stays negative is in no set."""
    return b.Where(x < 0, b.Ceil(x), b.Floor(x))


def _zero_as_missing(b: Builder, x: Var) -> Var:
    return b.Where(abs(x) <= _ZERO, np.nan, x)


def _objective(header: _TextSection) -> SourceNode:
    """From a line such as `binary sigmoid:2` or `regression sqrt`."""
    name, *words = header.fields.get("objective", "").split() or ["custom"]
    options = _TextSection("\n".join(words).replace(":", "="), "its objective")
    attributes: dict[str, Any] = {"sqrt": "sqrt" in words}
    if "sigmoid" in options.fields:
        attributes["sigmoid"] = float(options.numbers("sigmoid", float, 1)[0])
    return SourceNode(name, "objective", attributes=attributes)


def _tree(block: _TextSection, target: int, scale: float) -> Tree:
    check_deadline()
    leaves = block.number("num_leaves", 1)
    feature, kind, left, right = (
        block.numbers(key, np.int64, leaves - 1)
        for key in ("split_feature", "decision_type", "left_child", "right_child")
    )
    limits = block.numbers("threshold", float, leaves - 1)
    is_set = kind & _CATEGORICAL != 0
    has_default = kind & (_ZERO_IS_MISSING | _NAN_IS_MISSING) != 0
    # With no default side, NaN counts as zero.
    missing_goes_left = np.where(has_default, kind & _DEFAULT_LEFT != 0, limits >= 0) & ~is_set
    # What counts as zero goes the way that zero does.
    around_zero = np.where(limits < 0, _BELOW_ZERO, _ZERO)
    is_linear = block.fields.get("is_linear", "0").strip() != "0"
    return Tree(
        feature=feature,
        view=np.select([is_set, kind & _ZERO_IS_MISSING != 0], [_CATEGORY_VIEW, _ZERO_VIEW]),
        threshold=np.where(abs(limits) <= _ZERO, around_zero, limits),
        left=left,
        right=right,
        missing_goes_left=missing_goes_left,
        categories=_category_sets(block, np.flatnonzero(is_set), limits[is_set]),
        values=block.numbers("leaf_value", float, leaves)[:, None] * scale,
        target=target,
        linear=_linear_leaves(block, leaves, scale) if is_linear else None,
    )


def _thresholds(trees: Iterable[Tree]) -> dict[int, list[float]]:
    """For each feature, the greatest values that go one way where the next go another."""
    found: dict[int, set[float]] = {}
    for tree in trees:
        branches = zip(
            *(x.tolist() for x in (tree.feature, tree.view, tree.threshold)), strict=True
        )
        for at, (feature, view, threshold) in enumerate(branches):
            values = found.setdefault(feature, set())
            if view == _CATEGORY_VIEW:
                ends = np.append(tree.categories[at], tree.categories[at] + 1)
                values.update(np.where(ends, np.nextafter(ends, -np.inf), -1).tolist())
            else:
                values.update([threshold, _BELOW_ZERO, _ZERO] if view else [threshold])
    return {at: sorted(filter(math.isfinite, found[at])) for at in sorted(found)}


def _category_sets(block: _TextSection, branches: Tensor, numbers: Tensor) -> dict[int, Tensor]:
    """Each set is a run of 32-bit masks. A branch's threshold holds its set's number."""
    if not len(branches):
        return {}
    bounds, masks = block.numbers("cat_boundaries", np.int32), block.numbers("cat_threshold", "<u4")
    block.check(np.isin(numbers, np.arange(len(bounds) - 1)).all(), "lacks a set of categories")
    bits = np.unpackbits(masks.view(np.uint8), bitorder="little").reshape(-1, 32)
    return {
        int(branch): np.flatnonzero(bits[bounds[number] : bounds[number + 1]])
        for branch, number in zip(branches, numbers.astype(int), strict=True)
    }


def _linear_leaves(block: _TextSection, leaves: int, scale: float) -> LinearLeaves:
    sizes = block.numbers("num_features", np.uint32, leaves).astype(np.int64)
    return LinearLeaves(
        block.numbers("leaf_const", float, leaves) * scale,
        sizes,
        block.numbers("leaf_features", np.int64, int(sizes.sum())),
        block.numbers("leaf_coeff", float, int(sizes.sum())) * scale,
    )


def _columns(header: _TextSection, tail: str, features: int) -> Columns | None:
    names = header.fields.get("feature_names", "").strip(" ").split(" ")
    ranges = header.fields.get("feature_infos", "").split()
    header.check(len(set(names)) == len(names) == len(ranges) == features, "lacks a feature")
    if all(name == f"Column_{at}" for at, name in enumerate(names)):
        return None
    # A range is `[low:high]` for numbers, `0:2:1` for categories, and `none` for a constant.
    declared = {at for at, text in enumerate(ranges) if text != "none" and text[0] != "["}
    if setting := re.search(r"^\[categorical_feature: ([\d,]+)\]$", tail, re.MULTILINE):
        declared |= {at for at in range(features) if str(at) in setting[1].split(",")}
    categories: dict[int, list[Category]] = {at: [] for at in sorted(declared)}
    categories |= _owners(_pandas_categories(tail), ranges, sorted(declared))
    by_name = {names[at]: values for at, values in categories.items()}
    return Columns(names, by_name, unknown_is_missing=True)


def _pandas_categories(tail: str) -> list[list[Category]]:
    line = re.search(r"^pandas_categorical:(.*)", tail, re.MULTILINE)
    try:
        lists = msgspec.json.decode(line[1] if line else "null", type=list[list[Category]] | None)
    except msgspec.DecodeError as error:
        raise damaged("LightGBM", f"pandas_categorical is not lists of values ({error})") from None
    return lists or []


def _owners(
    lists: Sequence[list[Category]], ranges: Sequence[str], declared: Sequence[int]
) -> dict[int, list[Category]]:
    """Find the column of each list of categories. The file has only their order.

    They are usually the categorical features. But pandas' ordered categories are numeric features,
    so a column is then known only if no other can hold that list's codes. One in doubt gets none.
    """

    def fits(column: int, values: list[Category]) -> bool:
        codes = {"none", "-1", *map(str, range(len(values)))}
        return codes.issuperset(ranges[column].strip("[]").split(":"))

    def first_fits(columns: Iterable[int], ordered: Iterable[list[Category]]) -> list[int]:
        rest = iter(columns)
        return [next((at for at in rest if fits(at, values)), -1) for values in ordered]

    if len(lists) == len(declared) and all(map(fits, declared, lists)):
        return dict(zip(declared, lists, strict=True))
    earliest = first_fits(range(len(ranges)), lists)
    latest = first_fits(reversed(range(len(ranges))), reversed(lists))[::-1]
    owners: dict[int, list[Category]] = {}
    for first, last, values in zip(earliest, latest, lists, strict=True):
        candidates = [at for at in range(max(first, 0), last + 1) if fits(at, values)]
        owners |= {at: values if first == last else [] for at in candidates}
    return owners
