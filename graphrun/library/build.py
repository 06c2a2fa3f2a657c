"""Builds a library's files: compiles a program for each CPU level, embeds them, and links."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash

from graphrun.compiler.ahead import AheadProgram, all_blocks
from graphrun.compiler.ahead.free_sizes import NewCaches
from graphrun.compiler.program.linking import Image, link
from graphrun.compiler.program.weights import Recipe, WeightStore
from graphrun.compiler.target import Target
from graphrun.ir import Tensor
from graphrun.kernels import jit, machine, python_call
from graphrun.kernels.compile_pool import CompilePool
from graphrun.kernels.cpu import Cpu
from graphrun.library.embedding import Embedder, is_stored, source_of
from graphrun.library.folder import WEIGHTS
from graphrun.library.interface import LibraryInterface, is_lowered_plugin
from graphrun.library.sources import C_SOURCES, SourceWriter
from graphrun.library.toolchain import Platform, Toolchain
from graphrun.library.weights_file import CHUNK_BYTES, WeightsWriter
from graphrun.limits import check_deadline, usable_cpus
from graphrun.passes.decompose import decomposed

# The runtime uses no vectors, so one copy serves all levels.
_BASE_LEVELS = {"x86_64": "sse", "aarch64": "neon"}
_ROUTINES = dict(
    zip(
        ("MACHINE_OFFSET", "WORKER_OFFSET", "ENTER_OFFSET", "FREE_CAPSULE_OFFSET"),
        (*machine.ROUTINES, *python_call.ROUTINES),
        strict=True,
    )
)


class LibraryBuilder:
    """Builds the library `name`, for one platform or several.

    `caches` has the inputs that outputs continue, as a decoder's do, with the axes that grow.
    """

    def __init__(
        self,
        name: str,
        interface: LibraryInterface,
        exact: bool,
        progress: Callable[[str, float], None],
    ) -> None:
        self._name, self._interface, self._exact, self._progress = name, interface, exact, progress
        self._graph = interface.graph
        if any(map(is_lowered_plugin, self._graph.all_nodes())):
            self._graph = decomposed(self._graph, is_lowered_plugin, strict=True)
        self._weights = WeightStore(self._graph)
        self.caches: dict[str, int] = {}

    def programs(self, platform: Platform, levels: Sequence[str]) -> dict[str, AheadProgram]:
        """Compile for each level, fastest first. All use the weights as the first packs them."""
        while True:
            try:
                return self._programs(platform, levels)
            except NewCaches as found:  # The first block that ends a run shows them.
                self.caches = found.axes

    def _programs(self, platform: Platform, levels: Sequence[str]) -> dict[str, AheadProgram]:
        graph, ranges = self._graph, self._interface.ranges
        cpus = [Cpu.at_level(level, platform.system) for level in levels]
        programs: dict[str, AheadProgram] = {}
        for at, (level, cpu) in enumerate(zip(levels, cpus, strict=True)):
            self._progress(f"Compiling for {level}", 0.6 * at / len(levels))
            target, pool = Target(cpu, self._exact, packed_for=cpus[0]), CompilePool(usable_cpus())
            try:
                like = programs.get(levels[0])
                programs[level] = all_blocks(
                    graph, target, self._weights, ranges, pool, like, self.caches
                )
            finally:
                pool.stop()
        return programs

    def write(
        self,
        folder: Path,
        toolchain: Toolchain,
        programs: Mapping[str, AheadProgram],
        sample: Mapping[str, Tensor],
    ) -> None:
        """Write all files into `folder`. The C example runs on inputs like `sample`."""
        platform, interface, levels = toolchain.platform, self._interface, list(programs)
        types: Any = interface.graph.input_types
        ranks = {name: (kind.dtype, len(kind.shape)) for name, kind in types.items()}
        images = [link(program.blocks, ranks, self.caches) for program in programs.values()]

        self._progress("Packing the weights", 0.6)
        with (folder / WEIGHTS.format(self._name)).open("wb") as file:
            stored = WeightsWriter(file)
            state = {name: stored.add(value) for name, value in interface.state.items()}
            offsets = self._store_constants(images, stored)
            stored.finish()

        self._progress("Linking", 0.7)
        embedder, base = Embedder(platform.architecture), _BASE_LEVELS[platform.architecture]
        cpu = Cpu.at_level(base, platform.system)
        numbers = {x: embedder.machine_code.add(jit.code_of(y, cpu)) for x, y in _ROUTINES.items()}
        embedded = [embedder.program(*pair, offsets) for pair in zip(levels, images, strict=True)]
        checking = embedder.checking_program(-(-stored.size // CHUNK_BYTES))
        numbers |= {
            "WEIGHTS_BYTES": stored.size,
            "COLD_OFFSET": stored.cold_offset,
            "CHECKSUMS_OFFSET": embedder.tables.add(stored.checksums),
            "ZERO_BYTES": embedder.zero_bytes,
        }
        code, tables = embedder.machine_code.data, embedder.tables.data
        edges = repr((types, interface.graph.outputs, interface.ranges, levels)).encode()
        numbers["FINGERPRINT"] = xxhash.xxh3_64_intdigest(code + tables + edges) >> 1
        results = [set().union(*each) for each in zip(*(x.outputs for x in images), strict=True)]
        sources = SourceWriter(self._name, platform, interface, state, self.caches, results)
        sources.write_public(folder, numbers["FINGERPRINT"], sample)
        with TemporaryDirectory() as work:
            Path(work, "machine_code.bin").write_bytes(code)
            Path(work, "tables.bin").write_bytes(tables)
            sources.write_private(Path(work), numbers, programs=embedded, checking_program=checking)
            toolchain.link(C_SOURCES, Path(work), self._name, folder)

    def _store_constants(self, images: Sequence[Image], stored: WeightsWriter) -> dict[Recipe, int]:
        """Write the constants, and return their offsets. Those that are not packed come last."""
        recipes = dict.fromkeys(x for image in images for x in image.constants if is_stored(x))

        def offset(recipe: Recipe) -> int:
            check_deadline()
            return stored.add(self._weights.value(recipe))

        # What Winograd's weights are made from lies together, so its huge pages can be unmapped.
        sources = {source_of(x) for image in images for x in image.constants if not is_stored(x)}
        packed = sorted((x for x in recipes if x.function), key=sources.__contains__)
        offsets = {recipe: offset(recipe) for recipe in packed}
        stored.start_cold_part()
        offsets |= {recipe: offset(recipe) for recipe in recipes if not recipe.function}
        self._weights.forget_recent()
        return offsets
