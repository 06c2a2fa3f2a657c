"""Turns a packed sequence into the list that a model's caller gets."""

from graphrun.ir import Tensor


def unpacked_items(data: Tensor, table: Tensor) -> list[list[Tensor]]:
    """Copy each item that the table lists. See `kernels/sequences.py`."""
    rows = table.tolist()
    return [[data[at : at + n].reshape(shape[:rank]).copy() for at, n, rank, *shape in rows]]


def no_items() -> list[None]:
    """Give the value of an optional that holds no sequence."""
    return [None]
