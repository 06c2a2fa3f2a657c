"""The compiled engine. A graph is fused and lowered to a program once, for all its shapes.

`fusion` and `lowering` make the program, `program` is its data, and `runtime` runs it. A program
that is on disk needs only the last two.
"""

from __future__ import annotations

import warnings
from functools import cache, partial
from typing import TYPE_CHECKING

from graphrun.compiler.engine import CompiledEngine
from graphrun.compiler.program import store
from graphrun.compiler.program.weights import WeightStore
from graphrun.compiler.target import Target
from graphrun.ir import Graph, Node
from graphrun.kernels.cpu import target_cpu
from graphrun.limits import usable_cpus

if TYPE_CHECKING:
    from graphrun.compiler.strings import StringEngine


class CompiledModel:
    """Makes the engines for parts of one graph, which share its weights.

    The graph's functions must have been inlined.
    """

    def __init__(self, graph: Graph, digest: str | None, threads: int | None, exact: bool) -> None:
        """`digest` identifies the whole graph. Without one, the graph is hashed."""
        self._digest = digest or store.graph_digest(graph)
        self._threads, self._exact = threads, exact
        self._weights = WeightStore(graph, store.program_key(self._digest))

    def engine(self, part: Graph) -> CompiledEngine | StringEngine | None:
        """Return an engine for `part` or, with a warning, None where machine code cannot run."""
        try:
            target, threads = Target(target_cpu(), self._exact), self._threads or usable_cpus()
            key = store.program_key(self._digest, part.inputs, part.outputs, target)
            compiled = partial(
                CompiledEngine, target=target, threads=threads, weights=self._weights, key=key
            )
            if not any(map(_may_use_strings, part.nodes)):
                return compiled(part)
            from graphrun.compiler.strings import engine_for  # Most starts can do without it.

            return engine_for(part, key, compiled)
        except OSError as error:
            _warn_once(str(error))
            return None


def _may_use_strings(node: Node) -> bool:
    """Whether it may look up strings, or give labels or maps."""
    if not node.domain and node.op != "TfIdfVectorizer":
        return False
    lists_strings = any(name.endswith("_strings") for name in node.attributes)
    return lists_strings or node.op in ("LabelEncoder", "ZipMap")


def kernel_ops() -> frozenset[str]:
    """Return the ops that run as machine code, or as free views, at least in float32."""
    from graphrun.compiler.lowering import native_ops

    return native_ops()


@cache
def _warn_once(reason: str) -> None:
    message = f"machine code cannot run here ({reason}), so graphrun uses its slower numpy engine"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
