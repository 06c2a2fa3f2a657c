"""Runs a graph by its program, which gains a block whenever no block's guards hold."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from graphrun.compiler.program import store
from graphrun.compiler.program.blocks import Block
from graphrun.compiler.program.weights import WeightStore
from graphrun.compiler.runtime.registers import Registers
from graphrun.compiler.runtime.workspace import Workspace
from graphrun.compiler.target import Target
from graphrun.concurrency import cached_property
from graphrun.errors import LimitError
from graphrun.ir import Graph, Value
from graphrun.ir.timing import Timing
from graphrun.kernels.workers import is_cache_new, workers_for
from graphrun.limits import collector_paused

if TYPE_CHECKING:
    from graphrun.compiler.lowering import Compiler
    from graphrun.kernels.compile_pool import CompilePool

# With more blocks than this for one position, the program starts afresh after the run.
_MOST_VERSIONS = 256
_MANY_NODES = 20

# Compiling is Python, so threads lose nothing by taking turns. A fork must not copy it half done.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


class CompiledEngine:
    """Several threads can run it at once. `key` is its program's on disk.

    It raises OSError where the system forbids generated code.
    """

    def __init__(self, graph: Graph, target: Target, weights: WeightStore, key: str) -> None:
        self._graph, self._target, self._weights, self._key = graph, target, weights, key
        self._program = _Program(self, store.load(key))
        if (
            not self.blocks
            and is_cache_new(target.cpu)
            and len(list(graph.all_nodes())) > _MANY_NODES
        ):
            self.compile_pool.start()  # There will be much to compile.
        workers_for(*target[:2])

    @cached_property
    def compile_pool(self) -> CompilePool:
        from graphrun.kernels.compile_pool import CompilePool

        return CompilePool(self._target.threads)

    @cached_property
    def compiler(self) -> Compiler:
        from graphrun.compiler.lowering import Compiler  # Loads LLVM.

        return Compiler(self._graph, self._target, self._weights, self.compile_pool)

    @property
    def blocks(self) -> list[Block]:
        return [block for blocks in self._program.versions.values() for block in blocks]

    def run(self, feeds: Mapping[str, Value], timings: list[Timing] | None = None) -> list[Value]:
        program = self._program
        try:
            workspace = program.idle.pop()
        except IndexError:
            workspace = Workspace(self._graph.inputs, self._weights, program.supply)
        try:
            return workspace.run(feeds, workers_for(*self._target[:2]), timings)
        finally:
            program.idle.append(workspace)
            if program.has_grown:
                self._settle(program)

    def profile(self, feeds: Mapping[str, Value]) -> list[Timing]:
        timings: list[Timing] = []
        self.run(feeds, timings)
        return timings

    def listing(self) -> Iterator[str]:
        """The fused graph, and the program as far as runs have needed it."""
        from graphrun.compiler.program.listing import program_lines

        with _compiling:
            yield from self.compiler.listing()
        yield ""
        yield from program_lines(self.blocks)

    def _settle(self, program: _Program) -> None:
        with _compiling:
            program.has_grown = False
            self.compile_pool.dismiss()
            if max(map(len, program.versions.values())) > _MOST_VERSIONS:
                self._program = _Program(self, [])
            store.save(self._key, self.blocks)


class _Program:
    def __init__(self, engine: CompiledEngine, blocks: list[Block]) -> None:
        self._engine = engine
        self.versions: dict[int, list[Block]] = {}
        for block in blocks:
            self.versions.setdefault(block.position, []).append(block)
        self.idle: list[Workspace] = []
        self.has_grown = False

    def supply(self, position: int, count: int, registers: Registers) -> Block:
        with _compiling:
            versions = self.versions.setdefault(position, [])
            if count == len(versions):
                self.has_grown = True
                with collector_paused():
                    block = self._engine.compiler.block(position, registers)
                if versions and block.guards == versions[-1].guards:
                    raise LimitError("its sizes are too large to count in 64 bits.")
                versions.append(block)
            return versions[count]
