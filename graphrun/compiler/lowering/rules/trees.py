"""Tree ensembles: one kernel adds up the leaves' votes, and another finishes the scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.arrays import Array, constant
from graphrun.compiler.lowering.forests import ForestTables
from graphrun.compiler.lowering.launches import FLOAT, builder, launch, needs, target
from graphrun.compiler.lowering.products import even_parts, tasks_wanted
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.scores import feature_matrix, final_scores
from graphrun.ir import Tensor
from graphrun.ir.dtypes import DType, dtype_name
from graphrun.ir.sizes import minimum, surely_equal
from graphrun.kernels import forest as kernels
from graphrun.kernels.language import DOUBLE, INT, INT32
from graphrun.ops import BoundOp
from graphrun.ops.ml.forest import Aggregate
from graphrun.ops.ml.trees import TREE_MODELS, Classifier, Ensemble, TreeModel

# Measured costs in cycles: of a node for one vector of rows in a scan, and of a step in a walk.
_SCAN_CYCLES, _WALK_CYCLES = 1.5, 3
# A walk's keys for one block of rows stay in the second-level cache.
_KEY_BYTES = 128 << 10


class _Way(NamedTuple):
    """A kernel and its tables. A row takes it `cycles`, and a task's rows come in `unit`s."""

    kernel: Callable[..., None]
    nodes: Array
    starts: Tensor
    cycles: int
    unit: int
    most_rows: int


@rule(*TREE_MODELS, outputs=2)
def tree_ensemble(x: Array, *, bound: BoundOp, **_: Any) -> tuple[Array, ...]:
    needs(x.dtype in (FLOAT, DOUBLE, INT32, INT), f"it has no kernel for {dtype_name(x.dtype)}")
    rows = feature_matrix(x)
    model, tables = _prepared(bound, x.dtype)
    forest, classifier = model.forest, model if isinstance(model, Classifier) else None
    needs(rows.shape[1] >= max(1, forest.features_needed))
    needs(tables.votes.size < 1 << 31, "its trees are too large")
    return final_scores(
        _totals(tables, rows),
        len(classifier.labels) if classifier else forest.targets,
        model.post_transform,
        getattr(model, "base_values", 0.0),
        labels=classifier.labels if classifier else None,
        divisor=max(1, len(forest.roots)) if forest.aggregate is Aggregate.AVERAGE else 1,
        pair_total=classifier.pair_total if classifier else None,
        nan_is_zero=not forest.aggregate.adds,
        dtype=x.dtype if isinstance(model, Ensemble) else FLOAT,
    )


def _prepared(bound: BoundOp, dtype: DType) -> tuple[TreeModel, ForestTables]:
    prepared = builder().prepared
    if (bound, dtype) not in prepared:
        model = TREE_MODELS[bound.node.full_op](**bound.attributes)
        prepared[bound, dtype] = model, ForestTables(model.forest, dtype)
    return prepared[bound, dtype]


def _totals(tables: ForestTables, x: Array) -> Array:
    """Each row's combined votes, in float64."""
    rows, (order, targets), lanes = x.shape[0], tables.groups, target().cpu.lanes
    nothing = 0.0 if tables.forest.aggregate.adds else np.nan
    totals = constant(nothing, DOUBLE).broadcast_to((rows, tables.totals)).copy()
    if not len(order):
        return totals
    bits = x.with_dense_rows().bits_as(tables.word)
    height, row_bytes = lanes * kernels.VECTORS_AT_ONCE, tables.keys * tables.word.itemsize
    counts = len(tables.features), len(tables.members), tables.keys, len(order), tables.totals

    def add_votes(way: _Way, start: int, count: int) -> None:
        cycles = count * (way.cycles + 2 * tables.keys)
        most = minimum(way.most_rows, count // tasks_wanted(cycles))
        launch(
            way.kernel,
            [m.view((count, m.shape[1]), m.strides, start * m.strides[0]) for m in (totals, bits)],
            constant(tables.features, INT32),
            constant(np.append(tables.members, 0), tables.word),
            way.nodes,
            constant(way.starts, INT32),
            constant(targets, INT32),
            constant(tables.votes),
            counts,
            block=(even_parts(count, most, way.unit), tables.totals),
            cycles=cycles,
            scratch=way.most_rows * row_bytes,
            form=tables.form,
        )

    scan_steps, walk_steps = tables.steps
    scan_cycles = int(_SCAN_CYCLES * scan_steps * tables.word.itemsize / 4 / lanes) + len(order)
    walk_cycles = _WALK_CYCLES * (walk_steps + len(order))
    scanned = 0
    if scan_cycles < walk_cycles and tables.can_scan:
        # A scan takes as long for one row as for `height` of them, so a few last rows are walked.
        few = max(1, height * scan_cycles // walk_cycles)
        scanned = minimum(rows, (rows + height - 1 - few) // height * height)
    if not surely_equal(scanned, 0):
        nodes, starts = tables.scan
        way = _Way(kernels.forest_scan, constant(nodes), starts, scan_cycles, height, 2 * height)
        add_votes(way, 0, scanned)
    if not surely_equal(scanned, rows):
        (nodes, first, starts), most = tables.walk, max(1, min(256, _KEY_BYTES // row_bytes))
        branches = constant(nodes).view((), (), first)
        way = _Way(kernels.forest_walk, branches, starts, walk_cycles, 1, most)
        add_votes(way, scanned, rows - scanned)
    return totals
