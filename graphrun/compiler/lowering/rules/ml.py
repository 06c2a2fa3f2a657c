"""The ops of ai.onnx.ml where the time goes: tree ensembles, and the scaling before them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant
from graphrun.compiler.lowering.launches import FLOAT, builder, launch, needs, target
from graphrun.compiler.lowering.products import even_parts, tasks_wanted
from graphrun.compiler.lowering.rules.registry import InNumpy, rule
from graphrun.compiler.program import recipes
from graphrun.ir import Tensor
from graphrun.ir.sizes import minimum
from graphrun.kernels import forest as kernels
from graphrun.kernels import formulas
from graphrun.limits import reserve
from graphrun.ops import BoundOp
from graphrun.ops.ml.forest import Aggregate, Forest, Mode
from graphrun.ops.ml.trees import TREE_MODELS, TreeModel


@rule("ai.onnx.ml.Scaler")
def scaler(x: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    needs(x.dtype == FLOAT and x.ndim in (1, 2) and len(offset) == len(scale) in (1, x.shape[-1]))
    return apply(formulas.rescale, x, constant(offset, FLOAT), constant(scale, FLOAT))


class _Trees(NamedTuple):
    """The arguments of `kernels.forest`. `nodes` starts at the first branch, after the leaves."""

    nodes: Array
    roots: Array
    trees: int
    votes: Array


@rule(*TREE_MODELS, outputs=2)
def tree_ensemble(x: Array, *, bound: BoundOp, **_: Any) -> InNumpy:
    needs(x.dtype == FLOAT and x.ndim == 2 and x.size)
    model, trees = _prepared(bound)
    forest, rows = model.forest, x.shape[0]
    needs(trees, "its kernel only adds votes, and compares by order")
    needs(x.shape[1] >= forest.features_needed)
    assert trees
    width = trees.votes.shape[1]
    scores = constant(0, FLOAT).broadcast_to((rows, width)).copy()
    cycles = rows * trees.trees * 40
    block = even_parts(rows, minimum(256, rows // tasks_wanted(cycles // 8)), 1), width
    launch(kernels.forest, [scores, x.with_dense_rows()], *trees, block=block, cycles=cycles)
    divisor = len(forest.roots) if forest.aggregate is Aggregate.AVERAGE else 1
    # The program keeps what finishes the scores, and has no use for the trees a second time.
    finish = partial(recipes.tree_outputs, replace(model, forest=None), divisor)  # type: ignore[arg-type]
    return InNumpy(finish, [scores[:, : forest.targets]], "it finishes the scores from its kernel")


def _prepared(bound: BoundOp) -> tuple[TreeModel, _Trees | None]:
    prepared = builder().prepared
    if bound not in prepared:
        model = TREE_MODELS[bound.node.full_op](**bound.attributes)
        prepared[bound] = model, _laid_out(model.forest) if _is_served(model.forest) else None
    return prepared[bound]


def _is_served(forest: Forest) -> bool:
    """Whether votes are added, and each test can be put as "at most some float"."""
    is_ordered = (forest.mode < Mode.EQ) & (forest.threshold > -np.inf)
    return forest.aggregate.adds and len(forest.roots) > 0 and bool(is_ordered.all())


def _laid_out(forest: Forest) -> _Trees:
    # One more leaf, with no votes, stands for the trees that fill up the last group.
    leaves, words = len(forest.leaf_values) + 1, kernels.NODE_WORDS
    is_upward = (forest.mode == Mode.GT) | (forest.mode == Mode.GTE)
    is_strict = (forest.mode == Mode.LT) | (forest.mode == Mode.GTE)
    yes, no = forest.true_child * words, forest.false_child * words
    table = np.zeros((leaves + len(yes), words), np.int32)
    table[:leaves, kernels.AT_MOST :] = np.arange(-leaves, 0)[:, None] * words
    branches = table[leaves:].T
    branches[kernels.THRESHOLD] = _last_float_up_to(forest.threshold, is_strict).view(np.int32)
    branches[kernels.FEATURE] = forest.feature
    branches[kernels.AT_MOST] = np.where(is_upward, no, yes)
    branches[kernels.ABOVE] = np.where(is_upward, yes, no)
    branches[kernels.MISSING] = np.where(forest.missing_goes_true, yes, no)
    fillers = [-leaves] * (-len(forest.roots) % kernels.TREES_AT_ONCE)
    roots = np.append(forest.roots, fillers) * words
    shape = leaves, forest.targets + -forest.targets % target().cpu.lanes
    reserve(shape, 4)
    votes = np.zeros(shape, FLOAT)
    votes[:-1, : forest.targets] = forest.leaf_values
    nodes = constant(table.ravel())
    return _Trees(
        nodes.view((), (), leaves * words),
        constant(roots, np.int32),
        len(roots),
        constant(votes),
    )


def _last_float_up_to(limits: Tensor, is_strict: Tensor) -> Tensor:
    """The largest float32 that is at most each limit or, if strictly, below it."""
    nearest = limits.astype(FLOAT)
    is_over = np.where(is_strict, nearest >= limits, nearest > limits)
    return np.where(is_over, np.nextafter(nearest, np.float32(-np.inf)), nearest)
