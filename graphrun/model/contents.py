"""What a model holds, whichever engine runs it. `model.loaded` gives it to the layers above."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from graphrun.concurrency import cached_property, fork_guard
from graphrun.errors import GraphrunError, located
from graphrun.formats.storage.mapping import MappedFile, mapped_files
from graphrun.ir import Graph, Program, Type
from graphrun.ir.pickling import dumped
from graphrun.kernels import cache as disk
from graphrun.limits import Limits
from graphrun.model import cache


class ModelContents:
    """A program whose ops are all known.

    `program` is as it was read from `origin`, which is a path or empty. `graph` is what runs: its
    functions are inlined, and its Gradient nodes expanded. `exportable` has no such nodes either.
    """

    def __init__(self, program: Program, origin: str, limits: Limits) -> None:
        self.origin, self.limits = origin, limits
        self.program = self.exportable = program
        self.portable = True  # Whether saving puts standard ops in place of onnxruntime's own.
        with located(origin), limits.enforced():
            entry = cache.entry_of(program)
            self.graph = (
                program.graph if entry and entry.is_on_disk else self._inlined_and_checked()
            )
            self.check_weights()

    def _inlined_and_checked(self) -> Graph:
        from graphrun.ops.gradient import GRADIENT
        from graphrun.passes.inline import inlined

        _check_ops(graph := inlined(self.program))
        if any(node.full_op == GRADIENT for node in graph.all_nodes()):
            from graphrun.gradients import without_gradient_ops

            graph = without_gradient_ops(graph)
            self.exportable = replace(self.program, graph=graph, functions=())
        return graph

    def cache_key(self) -> str | None:
        """Store the model in the cache if it qualifies, and return its key there, or None."""
        entry = cache.entry_of(self.program)
        if entry and not entry.is_on_disk and not self.program.functions:
            from graphrun.ops import find_op
            from graphrun.ops.plugins import is_built_in

            definitions = {find_op(node) for node in self.graph.all_nodes()}
            if self.exportable is self.program and all(
                op and is_built_in(op) for op in definitions
            ):
                cache.store(self.program)
        return entry.key if entry and entry.is_on_disk else None

    def inferred_output_types(self) -> dict[str, Type]:
        """Return what inference knows of the outputs. That is slow, so it is cached on disk."""
        with fork_guard(), self.in_use():
            if key := self.cache_key():
                key = disk.kernel_key(key, disk.source_digest("inference", "passes", "rewrite"))
                if stored := disk.read(key):
                    return dict(pickle.loads(stored))
            from graphrun.inference import inferred

            found = inferred(self.graph).types
            types = {name: found[name] for name in self.graph.outputs if name in found}
            if key:
                disk.write(key, dumped(types))
            return types

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Enforce the limits, check the weights' files, and name the model in any error."""
        with located(self.origin), self.limits.enforced():
            self.check_weights()
            yield

    def check_weights(self) -> None:
        """Raise if a file that still holds weights has been written over."""
        for file in self.files:
            file.check_unchanged()

    @cached_property
    def files(self) -> list[MappedFile]:
        """The mapped files that the weights lie in."""
        return mapped_files(self.graph)


def _check_ops(graph: Graph) -> None:
    """Raise for an unknown op. Installed plugins are imported only if one is missing."""
    from graphrun.ops import check_ops, unknown_nodes
    from graphrun.ops.plugins import load_installed

    try:
        check_ops(graph)
    except GraphrunError:
        if unknown_nodes(graph):
            load_installed()
        check_ops(graph)
