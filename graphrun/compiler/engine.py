"""Runs a graph by its program, which gains a block whenever no block's guards hold."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from graphrun.compiler.program import store
from graphrun.compiler.program.blocks import Block
from graphrun.compiler.program.weights import WeightStore
from graphrun.compiler.runtime.registers import Registers
from graphrun.compiler.runtime.workspace import BlockSource, Workspace, host_for
from graphrun.compiler.target import Target
from graphrun.concurrency import cached_property, compile_lock, fork_guard
from graphrun.errors import GraphrunError, LimitError
from graphrun.ir import Graph, Value
from graphrun.ir.timing import Timing
from graphrun.kernels.host import is_cache_new
from graphrun.kernels.python_api import OTHER_INPUTS
from graphrun.limits import collector_paused

if TYPE_CHECKING:
    from graphrun.compiler.lowering import Compiler
    from graphrun.kernels.compile_pool import CompilePool

# With more blocks than this for one position, the program starts afresh after the run.
_MOST_VERSIONS = 256
_MANY_NODES = 20


class CompiledEngine:
    """Runs one graph as machine code, from several threads at once if need be.

    `key` names its program in the cache. It raises OSError where the system forbids generated code.
    """

    def __init__(
        self, graph: Graph, target: Target, threads: int, weights: WeightStore, key: str
    ) -> None:
        self._graph, self._target, self._threads = graph, target, threads
        self._weights, self._key = weights, key
        self._program = _CompiledProgram(store.load(key))
        if (
            not self.blocks
            and is_cache_new(target.cpu)
            and len(list(graph.all_nodes())) > _MANY_NODES
        ):
            self.compile_pool.start()  # There will be much to compile.
        self._host = host_for(target.cpu)
        self._enter = self._host.enter

    @cached_property
    def compile_pool(self) -> CompilePool:
        from graphrun.kernels.compile_pool import CompilePool

        return CompilePool(self._threads)

    @cached_property
    def compiler(self) -> Compiler:
        from graphrun.compiler.lowering import Compiler  # Loads LLVM.

        return Compiler(self._graph, self._target, self._weights, self.compile_pool)

    @property
    def blocks(self) -> list[Block]:
        return [block for blocks in list(self._program.versions.values()) for block in blocks]

    def attempt(self, feeds: Any) -> list[Value] | Callable[[], list[Value]] | None:
        """Check the feeds and run, all in machine code, and return the outputs.

        Return None unless the feeds are arrays like those of the last run. If the machine needs
        Python on the way, return a function that finishes the run, to be called under the limits.
        """
        if type(feeds) is not dict:
            return None
        program = self._program
        try:
            workspace = program.idle.pop()
        except IndexError:
            return None
        results: list[Value] = []
        # The copy keeps the arrays alive, whatever other threads do to the dict.
        status = self._enter(workspace.binding, feeds := feeds.copy(), results)
        if not status:
            program.idle.append(workspace)
            return results
        if status == OTHER_INPUTS:
            program.idle.append(workspace)
            return None
        finish = partial(workspace.finish, status, results, feeds)
        return partial(self._use, program, workspace, finish)

    def run(self, feeds: Mapping[str, Value], timings: list[Timing] | None = None) -> list[Value]:
        """Return the outputs for checked feeds. Given `timings`, add each step's time to it."""
        if timings is None and (outcome := self.attempt(feeds)) is not None:
            return outcome if isinstance(outcome, list) else outcome()
        program = self._program
        try:
            workspace = program.idle.pop()
        except IndexError:
            workspace = Workspace(self._graph, self._weights, self._host, self._threads)
        return self._use(program, workspace, partial(workspace.run, feeds, timings=timings))

    def _use(
        self,
        program: _CompiledProgram,
        workspace: Workspace,
        work: Callable[[BlockSource], list[Value]],
    ) -> list[Value]:
        """Do `work` on a borrowed workspace, and give that back if it is sound."""
        try:
            outputs = work(partial(self._block, program))
        except GraphrunError:  # After any other exception, it may be half updated.
            workspace.note_addresses()
            program.idle.append(workspace)
            raise
        else:
            program.idle.append(workspace)
            return outputs
        finally:
            if program.is_unsaved:
                self._save(program)

    def profile(self, feeds: Mapping[str, Value]) -> list[Timing]:
        timings: list[Timing] = []
        self.run(feeds, timings)
        return timings

    def listing(self) -> list[str]:
        """Return the lines of the fused graph, and of the program as far as runs have needed it."""
        with fork_guard(), compile_lock:
            from graphrun.compiler.program.listing import program_lines

            return [*self.compiler.listing(), "", *program_lines(self.blocks)]

    def _block(
        self, program: _CompiledProgram, position: int, count: int, registers: Registers
    ) -> Block:
        """Return block number `count` of a position. If it is new, compile it for `registers`."""
        # Compiling is Python, so threads lose nothing by taking turns.
        with fork_guard(), compile_lock:
            versions = program.versions.setdefault(position, [])
            if count == len(versions):
                program.is_unsaved = True
                with collector_paused():
                    block = self.compiler.block(position, registers)
                if versions and block.guards == versions[-1].guards:
                    raise LimitError("its sizes are too large to count in 64 bits.")
                versions.append(block)
            return versions[count]

    def _save(self, program: _CompiledProgram) -> None:
        """After a run that compiled, stop the compile pool and write the program to the cache."""
        with fork_guard(), compile_lock:
            self.compile_pool.stop()
            if max(map(len, program.versions.values())) > _MOST_VERSIONS:
                self._program = _CompiledProgram([])
            program.is_unsaved = False
            store.save(self._key, self.blocks)


class _CompiledProgram:
    """The blocks compiled so far, by position, and the idle workspaces that have linked them."""

    def __init__(self, blocks: list[Block]) -> None:
        self.versions: dict[int, list[Block]] = {}
        for block in blocks:
            self.versions.setdefault(block.position, []).append(block)
        self.idle: list[Workspace] = []
        self.is_unsaved = False
