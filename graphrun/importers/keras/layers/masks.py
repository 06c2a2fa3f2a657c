"""Masks, which Keras attaches to a tensor to mark the steps that are not padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrun.importers.converter import rank_of
from graphrun.importers.keras.config import Release
from graphrun.ir.builder import Builder, Var


@dataclass(frozen=True, eq=False)
class _Masked(Var):
    """A value with its mask. An op on it gives a plain Var, so a mask is passed on by choice."""

    mask: Var


def mask_of(x: Any) -> Var | None:
    return x.mask if isinstance(x, _Masked) else None


def with_mask(x: Var, mask: Var | None) -> Var:
    """Give `x` with this mask in place of its own."""
    parts = x.name, x._scope, x._builder
    return Var(*parts) if mask is None else _Masked(*parts, mask.astype(np.bool_))


def across_steps(y: Var, mask: Var | None, release: Release) -> Var:
    """Pass a mask through a recurrent or time-distributed layer. Keras 3.16 stopped doing so."""
    return with_mask(y, mask if release < (3, 16) else None)


def spread(b: Builder, mask: Var, x: Var) -> Var:
    """Add axes at the end of `mask`, so that it broadcasts over `x`."""
    axes = list(range(rank_of(mask), rank_of(x)))
    return b.Unsqueeze(mask, axes) if axes else mask
