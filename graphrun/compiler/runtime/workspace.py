"""A program linked for one run at a time. Threads that share a model each borrow their own."""

from __future__ import annotations

import threading
import time
from array import array
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from graphrun.compiler.memory import address_of
from graphrun.compiler.program.blocks import Block, Fallback
from graphrun.compiler.program.linking import BlockLinker
from graphrun.compiler.program.weights import Recipe, WeightStore
from graphrun.compiler.runtime import outputs
from graphrun.compiler.runtime.registers import Registers, ValueSlot
from graphrun.compiler.runtime.requests import Handler, RequestHandlers
from graphrun.formats.inputs.feeds import accepted_shapes
from graphrun.ir import Graph, Node, Value
from graphrun.ir.dtypes import NUMPY_DTYPES, dtype_of_code
from graphrun.ir.timing import Timing
from graphrun.kernels import loader
from graphrun.kernels.cpu import Cpu
from graphrun.kernels.host import Host, pool_for
from graphrun.kernels.opcodes import (
    ENDLESS,
    OUTPUT_WORDS,
    RANDOM_REGISTERS,
    Command,
    Opcode,
    Register,
    Status,
)
from graphrun.kernels.python_api import UNFINISHED, ExpectedInput, add_dtype, binding
from graphrun.limits import byte_size, check_deadline, may_be_stopped, memory_left, over_memory
from graphrun.seeds import run_words

# Given a position and how many of its blocks a workspace has linked, returns the next one.
BlockSource = Callable[[int, int, Registers], Block]

# Python sees Ctrl-C and deadlines at the first launch after about a hundredth of a second.
_CYCLES_BETWEEN_PAUSES = 30_000_000


@cache
def host_for(cpu: Cpu) -> Host:
    """Return this process's runtime for a CPU."""
    return Host(cpu, NUMPY_DTYPES)


class _LoadConstants(NamedTuple):
    """A request to put constants' addresses in their registers, and then clear `pending`."""

    registers: dict[Recipe, int]
    pending: str


class Workspace:
    """The registers, the arena and the linked code that one run works on.

    `host.enter(workspace.binding, feeds, results)` starts a run with no Python at all, if the feeds
    are like those that `run` has had last.

    A `GraphrunError` leaves it sound. Any other exception, such as Ctrl-C, can strike in the middle
    of an update, so its owner must then drop it. It holds no reference cycle, not even a bound
    method of its own, so that a dropped model's memory is freed at once.
    """

    def __init__(self, graph: Graph, weights: WeightStore, host: Host, threads: int) -> None:
        self._graph, self._weights, self._host = graph, weights, host
        self._registers = registers = Registers()
        self._linker, self._python = BlockLinker(registers), RequestHandlers(registers, weights)
        self._inputs = [
            (name, ValueSlot(registers, name), registers.new_owner()) for name in graph.inputs
        ]
        self._records = array("q", bytes(8 * OUTPUT_WORDS * len(graph.outputs)))
        # The number of blocks at each position, and by status the handlers that have been needed.
        self._counts: dict[int, int] = {}
        self._handlers: dict[int, Handler] = {}
        # What `binding` accepts. Random ops need Python at the start of each run.
        self._expected: list[ExpectedInput] | None = None
        self._is_random = self._has_first_cache = False
        self.binding = binding(0, None)
        words = registers.words
        words[Register.SYSTEM], words[Register.POOL] = host.system, pool_for(threads)
        words[Register.THREADS], words[Register.OUTPUTS] = threads, self._records.buffer_info()[0]
        self._free = host.command, words

    def __del__(self, command: int = Command.FREE_ARENA.value) -> None:
        if free := getattr(self, "_free", None):  # Ctrl-C may have cut `__init__` short.
            run, words = free
            run(words.buffer_info()[0], command)

    def run(
        self, feeds: Mapping[str, Value], blocks: BlockSource, timings: list[Timing] | None
    ) -> list[Value]:
        """Run on feeds that have been checked. Given `timings`, add each step's time to it."""
        words = self._registers.words
        words[Register.MEMORY_LIMIT] = min(memory_left(), ENDLESS)
        words[Register.FUEL_PER_TURN] = _CYCLES_BETWEEN_PAUSES if timings is None else 0
        try:
            for name, slot, owner in self._inputs:
                slot.put(feeds[name], owner, may_grow=True)
            if timings is not None:
                self._expect(None)
            self._draw_random_words()
            results: list[Value] = []
            self.finish(
                self._enter(Command.START, results, timings), results, feeds, blocks, timings
            )
            if timings is None and not (self._is_random or self._has_first_cache):
                self._expect(feeds)
            return results
        finally:
            self._registers.objects.clear()

    def finish(
        self,
        status: int,
        results: list[Value],
        feeds: Mapping[str, Value],
        blocks: BlockSource,
        timings: list[Timing] | None = None,
    ) -> list[Value]:
        """Serve the machine's requests and resume it, until the run is done."""
        objects = self._registers.objects
        try:
            while status > Status.DONE:
                began = time.perf_counter()
                handler = self._handlers.get(status)
                handler() if handler else self._serve(status, blocks)
                if timings is not None and type(step := self._linker.requests[status]) is Fallback:
                    seconds = time.perf_counter() - began
                    timings.append(Timing((step.node,), "numpy", began, seconds, step.reason))
                status = self._enter(Command.RESUME, results, timings)
            self._has_first_cache = status == UNFINISHED and outputs.finish(
                results, self._records, objects, feeds.values()
            )
            if self._has_first_cache:  # If it comes back, it must not pass for a plain input.
                self._expect(None)
            return results
        finally:
            objects.clear()

    def note_addresses(self) -> None:
        """Find the registers and the code again, as adding to them may have moved them."""
        words = self._registers.words
        self.binding[0] = words.buffer_info()[0]
        words[Register.CODE] = self._linker.code.buffer_info()[0]

    def _enter(self, command: Command, results: list[Value], timings: list[Timing] | None) -> int:
        """Run the machine until it returns, and time the kernel after which it has paused."""
        self.note_addresses()
        words, began = self._registers.words, time.perf_counter()
        status = self._host.enter(self.binding, command, results)
        if timings is not None and status == Status.PAUSED:
            seconds = time.perf_counter() - began
            if kernel := self._linker.launches.get(words[Register.DETAIL]):
                nodes = tuple(_named_node(label, op) for label, op in kernel.nodes)
                timings.append(Timing(nodes, kernel.name, began, seconds))
        return status

    def _expect(self, feeds: Mapping[str, Value] | None) -> None:
        """Let `binding` accept inputs like `feeds`, which have just run, or else none."""
        expected, presets = None, []
        is_known = all(slot.kind for _, slot, _ in self._inputs)
        shapes = accepted_shapes(self._graph, feeds) if is_known and feeds is not None else None
        if shapes is not None:
            expected = [slot.expected(shapes[name]) for name, slot, _ in self._inputs]
            presets = [pair for _, slot, _ in self._inputs for pair in slot.presets()]
        if expected != self._expected:
            self.binding = binding(self._registers.words.buffer_info()[0], expected, presets)
            self._expected = expected

    def _draw_random_words(self) -> None:
        if self._is_random:
            for name, word in zip(RANDOM_REGISTERS, run_words(), strict=True):
                self._registers.words[self._registers.number(name)] = word

    def _serve(self, status: int, blocks: BlockSource) -> None:
        """Serve a status that has no handler: the machine's own, or a request that is new."""
        words = self._registers.words
        detail, request = words[Register.DETAIL], self._linker.requests[status]
        match status:
            case Status.PAUSED:
                check_deadline()
                is_main = threading.current_thread() is threading.main_thread()
                if words[Register.FUEL] and not (is_main or may_be_stopped()):
                    words[Register.FUEL] = ENDLESS
            case Status.DROP:
                del self._registers.objects[detail]
            case Status.NO_BLOCK:
                count = self._counts.get(detail, 0)
                self._link(blocks(detail, count, self._registers))
                self._counts[detail] = count + 1
                words[Register.NEXT] = words[self._linker.entry(detail)]
            case Status.OVER_LIMIT:
                raise over_memory(f"the tensors in use need {byte_size(detail)}")
            case Status.OUT_OF_MEMORY:
                raise MemoryError
            case _ if isinstance(request, _LoadConstants):
                self._load_constants(request)
            case _:
                self._handlers[status] = self._python.handler(request)
                self._handlers[status]()

    def _link(self, block: Block) -> None:
        """Put a block first at its position. Its constants are made once its guards hold."""
        registers, linker = self._registers, self._linker
        constants = _LoadConstants({}, f"%pending{len(linker.code)}")
        registers.words[registers.number(constants.pending)] = 1
        body = (Opcode.REQUEST, constants.pending, constants), *block.body
        constants.registers.update(linker.add(block._replace(body=body)))
        for key, number in linker.kernels.items():
            registers.words[number] = loader.address(key) or 0
        for code in {code for types in linker.outputs.values() for code, _ in types} - {0}:
            add_dtype(self._host.enter, code, dtype_of_code(code))
        if not self._is_random and not registers.numbers.keys().isdisjoint(RANDOM_REGISTERS):
            self._is_random = True
            self._expect(None)
            self._draw_random_words()

    def _load_constants(self, request: _LoadConstants) -> None:
        words = self._registers.words
        try:
            for recipe, number in request.registers.items():
                check_deadline()
                words[number] = words[number] or address_of(self._weights.kept(recipe))
        finally:
            self._weights.forget_recent()
        words[self._registers.number(request.pending)] = 0


def _named_node(label: str, op: str) -> Node:
    """Return a node with only a label and an op, which is all that a stored program keeps."""
    domain, _, name = op.rpartition(".")
    return Node(name, (), (), domain=domain, name=label)
