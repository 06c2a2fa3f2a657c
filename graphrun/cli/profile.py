"""Where a run's time went: as tables, and as a trace."""

import json
from collections.abc import Callable, Hashable, Sequence

from graphrun.cli.terminal import say, table
from graphrun.errors import printable
from graphrun.formats.storage.atomic import write_text
from graphrun.ir.timing import Timing

_NODES_SHOWN = 25


def show_profile(timings: Sequence[Timing], apart: bool) -> None:
    """Print the time by op and by node. With `apart`, an empty line comes first."""
    if apart:
        say()
    total = sum(timing.seconds for timing in timings)
    by_op = _groups(timings, lambda timing: (_ops(timing), timing.runner))
    table(
        ("op type", "ran by", "calls", "ms", "share"),
        [(_ops(group[0]), group[0].runner, *_figures(group, total)) for group in by_op],
        right=(2, 3, 4),
    )
    say()
    by_node = _groups(timings, lambda timing: (timing.nodes, timing.runner))
    table(
        ("node", "op type", "ran by", "calls", "ms", "share"),
        [
            (_label(group[0]), _ops(group[0]), group[0].runner, *_figures(group, total))
            for group in by_node[:_NODES_SHOWN]
        ],
        right=(3, 4, 5),
    )
    if len(by_node) > _NODES_SHOWN:
        say(f"and {len(by_node) - _NODES_SHOWN:,} quicker ones; --trace FILE keeps them all")
    _show_reasons(timings)
    say(f"\nTotal: {total * 1e3:.3f} ms")


def _show_reasons(timings: Sequence[Timing]) -> None:
    in_numpy = [timing for timing in timings if timing.reason]
    if groups := _groups(in_numpy, lambda timing: (_ops(timing), timing.reason)):
        say("\nWhy steps ran in NumPy:")
    for first, *others in groups:
        count = len({tuple(n.label for n in timing.nodes) for timing in (first, *others)})
        more = f" and {count - 1:,} more" if count > 1 else ""
        say(printable(f"  {_ops(first)} {_label(first)!r}{more}: {first.reason}"))


def write_trace(path: str, timings: Sequence[Timing]) -> None:
    """Write the timings in the Trace Event Format, whose times are microseconds."""
    origin = min((timing.start for timing in timings), default=0.0)
    events = [
        {
            "name": _ops(timing),
            "cat": timing.runner,
            "ph": "X",
            "ts": round((timing.start - origin) * 1e6, 3),
            "dur": round(timing.seconds * 1e6, 3),
            "pid": 1,
            "tid": 1,
            "args": {
                "nodes": [node.label for node in timing.nodes],
                "ran by": timing.runner,
                **({"reason": timing.reason} if timing.reason else {}),
            },
        }
        for timing in timings
    ]
    write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _groups(timings: Sequence[Timing], key: Callable[[Timing], Hashable]) -> list[list[Timing]]:
    """Group the timings, the slowest first."""
    groups: dict[Hashable, list[Timing]] = {}
    for timing in timings:
        groups.setdefault(key(timing), []).append(timing)
    return sorted(groups.values(), key=lambda group: -sum(timing.seconds for timing in group))


def _figures(group: Sequence[Timing], total: float) -> tuple[str, str, str]:
    seconds = sum(timing.seconds for timing in group)
    return f"{len(group):,}", f"{seconds * 1e3:.3f}", f"{seconds / (total or 1):.1%}"


def _ops(timing: Timing) -> str:
    """Name a step's ops. Nodes that were fused ran as one, so their time cannot be told apart."""
    ops = list(dict.fromkeys(node.full_op for node in timing.nodes))
    return "+".join(ops[:4]) + "+..." * (len(ops) > 4) or timing.runner


def _label(timing: Timing) -> str:
    others = len(timing.nodes) - 1
    first = timing.nodes[0].label if timing.nodes else ""
    return f"{first} (+{others})" if others > 0 else first
