"""Tree ensembles: one kernel adds up the leaves' votes, and another finishes the scores."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, constant, empty
from graphrun.compiler.lowering.forests import ForestTables
from graphrun.compiler.lowering.launches import FLOAT, builder, launch, needs, target
from graphrun.compiler.lowering.products import even_parts, tasks_wanted
from graphrun.compiler.lowering.rules.registry import InNumpy, rule
from graphrun.compiler.program import recipes
from graphrun.ir.dtypes import STRING, DType, dtype_name
from graphrun.ir.sizes import minimum
from graphrun.kernels import forest as kernels
from graphrun.kernels.language import DOUBLE, INT, INT32
from graphrun.kernels.scores import finish_scores
from graphrun.ops import BoundOp
from graphrun.ops.ml.forest import Aggregate
from graphrun.ops.ml.scores import TRANSFORMS
from graphrun.ops.ml.trees import TREE_MODELS, Classifier, Ensemble, TreeModel

# Measured costs in cycles: of a node for one vector of rows in a scan, and of a step in a walk.
_SCAN_CYCLES, _WALK_CYCLES = 1.5, 3
# A walk's keys for one block of rows stay in the second-level cache.
_KEY_BYTES = 128 << 10


@rule(*TREE_MODELS, outputs=2)
def tree_ensemble(x: Array, *, bound: BoundOp, **_: Any) -> Array | tuple[Array, ...] | InNumpy:
    needs(x.dtype in (FLOAT, DOUBLE, INT32, INT), f"it has no kernel for {dtype_name(x.dtype)}")
    needs(x.ndim in (1, 2) and x.size)
    x = x if x.ndim == 2 else x[None]
    model, tables = _prepared(bound, x.dtype)
    needs(x.shape[1] >= model.forest.features_needed and model.post_transform in TRANSFORMS)
    needs(tables.votes.size < 1 << 31, "its trees are too large")
    return _finished(model, _totals(tables, x), x.dtype)


def _prepared(bound: BoundOp, dtype: DType) -> tuple[TreeModel, ForestTables]:
    prepared = builder().prepared
    if (bound, dtype) not in prepared:
        model = TREE_MODELS[bound.node.full_op](**bound.attributes)
        prepared[bound, dtype] = model, ForestTables(model.forest, dtype, target().cpu.lanes)
    return prepared[bound, dtype]


def _totals(tables: ForestTables, x: Array) -> Array:
    """Each row's combined votes, as the bits of float64."""
    rows, (order, targets), lanes = x.shape[0], tables.groups, target().cpu.lanes
    nothing = 0.0 if tables.forest.aggregate.adds else np.nan
    totals = constant(nothing, DOUBLE).bits.broadcast_to((rows, tables.totals)).copy()
    if not len(order):
        return totals
    height, row_bytes = lanes * kernels.VECTORS_AT_ONCE, tables.keys * tables.word.itemsize
    scanned, walked = tables.steps
    scan_cycles = int(_SCAN_CYCLES * scanned * tables.word.itemsize / 4 / lanes) + len(order)
    walk_cycles = _WALK_CYCLES * (walked + len(order))
    kernel: Callable[..., None]
    # A scan takes as long for one row as for `height` of them.
    is_worth_it = scan_cycles < walk_cycles and tables.can_scan
    if is_worth_it and rows * walk_cycles > height * scan_cycles:
        kernel, cycles, (nodes, starts), first = kernels.forest_scan, scan_cycles, tables.scan, 0
        unit, most, scratch = height, 2 * height, height * row_bytes
    else:
        kernel, cycles, (nodes, first, starts) = kernels.forest_walk, walk_cycles, tables.walk
        unit, most = 1, max(1, min(256, _KEY_BYTES // row_bytes))
        scratch = most * row_bytes
    cycles = rows * (cycles + 2 * tables.keys)
    counts = len(tables.features), len(tables.members), tables.keys, len(order), tables.totals
    launch(
        kernel,
        [totals, x.with_dense_rows().bits_as(tables.word)],
        constant(tables.features, INT32),
        constant(np.append(tables.members, 0), tables.word),
        constant(nodes).view((), (), first),
        constant(starts, INT32),
        constant(targets, INT32),
        constant(tables.votes).bits,
        counts,
        block=(even_parts(rows, minimum(most, rows // tasks_wanted(cycles)), unit), tables.totals),
        cycles=cycles,
        scratch=scratch,
        form=tables.form,
    )
    return totals


def _finished(model: TreeModel, totals: Array, dtype: DType) -> Array | tuple[Array, ...] | InNumpy:
    forest, rows, transform = model.forest, totals.shape[0], model.post_transform
    is_double = isinstance(model, Ensemble) and dtype == DOUBLE
    classifier = model if isinstance(model, Classifier) else None
    columns = len(classifier.labels) if classifier else forest.targets
    scores, labels = empty((rows, columns), DOUBLE if is_double else FLOAT), empty((rows, 1), INT)
    has_names = classifier is not None and classifier.labels.dtype == STRING
    bases = np.broadcast_to(getattr(model, "base_values", 0.0), forest.targets)
    launch(
        finish_scores,
        [scores.bits if is_double else scores, totals, *([labels] if classifier else [])],
        constant(bases.copy(), DOUBLE).bits,
        constant(classifier.labels if classifier and not has_names else range(columns), INT),
        max(1, len(forest.roots)) if forest.aggregate is Aggregate.AVERAGE else 1,
        block=(256, columns),
        cycles=rows * columns * (8 if transform == "NONE" else 30),
        transform="NONE" if is_double else transform,
        pair_total=classifier.pair_total if classifier else None,
        nan_is_zero=not forest.aggregate.adds,
    )
    if is_double and transform != "NONE":
        finish = partial(recipes.post_transformed, transform)
        return InNumpy(finish, [scores], "its post_transform has no kernel for float64")
    if classifier and has_names:
        finish = partial(recipes.with_named_labels, classifier.labels)
        return InNumpy(finish, [labels[:, 0], scores], "it looks up its labels, which are strings")
    return (labels[:, 0], scores) if classifier else scores
