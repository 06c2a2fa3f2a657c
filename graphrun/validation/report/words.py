"""The wording of numbers and lists that all reports share."""

import math
from collections.abc import Sequence

from graphrun.ir import Node

SIDES_OF_MODELS = ("the first model", "the second model")
SIDES_OF_EXPECTED = ("the reference", "the model")


def amount(error: float | None) -> str:
    """An error: as a percentage once it is large enough to be read as one."""
    if error is None:
        return "-"
    if not math.isfinite(error):
        return "shape"
    if error >= 0.995:
        return f"{error:.0%}"
    return f"{100 * error:.2g}%" if error >= 1e-4 else f"{error:.1e}" if error else "0"


def joined(items: Sequence[str], most: int = 6) -> str:
    """Join items as in "a, b and c", and count those beyond the first `most`."""
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most:,} more"
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def named(nodes: Sequence[Node], most: int = 6) -> str:
    """List nodes by name and op."""
    return joined([str(node).removeprefix("node ") for node in nodes], most)
