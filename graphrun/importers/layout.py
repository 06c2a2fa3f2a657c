"""Channels first, as ONNX has them, and last. `passes.transposes` cancels these in pairs."""

from graphrun.importers.converter import rank_of
from graphrun.ir.builder import Builder, Var


def channels_first(b: Builder, x: Var, rank: int | None = None) -> Var:
    rank = rank or rank_of(x)
    return b.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)])


def channels_last(b: Builder, x: Var, rank: int | None = None) -> Var:
    return b.Transpose(x, perm=[0, *range(2, rank or rank_of(x)), 1])
