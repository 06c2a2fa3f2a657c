"""Tables of embeddings, looked up and summed."""

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.indexed import check_range
from graphrun.compiler.lowering.launches import FLOAT, needs, needs_floats
from graphrun.compiler.lowering.rules.indexing import counting, gather
from graphrun.compiler.lowering.rules.normalization import normalize_rows
from graphrun.compiler.lowering.rules.reductions import SUM, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.kernels import formulas
from graphrun.kernels.formulas import with_options

_INT32 = np.dtype(np.int32)


def rows_of(table: Array, ids: Array, name: str = "position_ids") -> Array:
    """Look up rows of a table. Unlike Gather, it refuses negative ids."""
    needs(table.ndim == 2)
    count = table.shape[0]
    check_range(ids, 0, count, count, f"its {name} holds {{}}, outside the range [0, {{}})")
    return gather(table, ids, axis=0)


@rule("com.microsoft.EmbedLayerNormalization", outputs=3)
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float,
    mask_index_type: int,
) -> tuple[Array, Array, Array]:
    needs_floats(words, positions, segments, gamma, beta)
    needs(ids.ndim == 2 and bool(segment_ids) == bool(segments))
    needs(all(each is None or each.shape == ids.shape for each in (segment_ids, mask)))
    places = (
        counting(ids.shape[1]) if position_ids is None else position_ids.broadcast_to(ids.shape)
    )
    lookups = (
        ("input_ids", words, ids),
        ("position_ids", positions, places),
        ("segment_ids", segments, segment_ids),
    )
    rows = [rows_of(table, chosen, name) for name, table, chosen in lookups if table and chosen]
    needs(all(each.shape[-1] == words.shape[1] for each in rows))
    total = apply(formulas.total, *rows)
    y = normalize_rows(
        total, [2], epsilon, Epilogue(FLOAT, formulas.affine, (gamma, beta)), centered=True
    )
    if mask is None:
        return y, constant(0, _INT32).broadcast_to(ids.shape[:1]), total
    flags = apply(formulas.equal, mask, constant(1, mask.dtype), dtype=np.dtype(bool))
    ones = apply(with_options(formulas.cast, 1, dtype=_INT32), flags, dtype=_INT32)
    return y, reduced(SUM, [1], ones)[:, 0], total
