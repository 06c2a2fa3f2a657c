"""The CPU that code is generated for."""

import os
import platform
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from graphrun.errors import listing, require
from graphrun.kernels import cache as disk

# The x86-64 levels that the variable GRAPHRUN_CPU can narrow the code to, and a feature of each.
_LEVELS = {
    "sse": ("x86-64-v2", "sse4.2"),
    "avx2": ("x86-64-v3", "avx2"),
    "avx512": ("x86-64-v4", "avx512vl"),
}
# The lines of /proc/cpuinfo that say which CPU it is.
_IDENTIFYING = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU ")


class Cpu(NamedTuple):
    """`lanes` counts the float32 in a vector. With `byte_products`, one instruction multiplies
    bytes and sums them in fours."""

    architecture: str
    name: str
    features: str
    lanes: int
    registers: int
    byte_products: bool = False

    @classmethod
    def with_features(cls, architecture: str, name: str, features: str) -> "Cpu":
        present = features.split(",")
        if "+avx512vl" in present:
            return cls(architecture, name, features, 16, 32, "+avx512vnni" in present)
        if "+avx2" in present:
            return cls(architecture, name, features, 8, 16, "+avxvnni" in present)
        registers = 16 if architecture == "x86_64" else 32
        return cls(architecture, name, features, 4, registers, "+dotprod" in present)

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def is_intel(self) -> bool:
        """Any x86-64 that is not known to be AMD's Zen."""
        return self.is_x86 and not self.name.startswith("znver")

    @property
    def triple(self) -> str:
        """Kernels use nothing of the system, so they are ELF objects on every one."""
        return f"{self.architecture}-unknown-linux-gnu"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def target_cpu() -> Cpu:
    """Raises OSError for one that graphrun has no code for."""
    return _narrowed(os.environ.get("GRAPHRUN_CPU", ""))


@cache
def _narrowed(level: str) -> Cpu:
    host = Cpu.with_features(*_host().split("\n"))
    if not (host.architecture == "aarch64" or (host.is_x86 and host.has("sse4.2"))):
        raise OSError("the CPU is neither AArch64, nor x86-64 with SSE4.2")
    if not level:
        return host
    usable = [name for name, (_, feature) in _LEVELS.items() if host.has(feature)]
    require(level in usable, f"GRAPHRUN_CPU is {level!r}, but this CPU offers {listing(usable)}.")
    name, feature = _LEVELS[level]
    return Cpu.with_features(host.architecture, name, f"+{feature}" + ",+f16c" * (level != "sse"))


def _host() -> str:
    """LLVM's answer is kept, where the system can tell that the CPU is still the same."""
    key = None
    with suppress(OSError), open("/proc/cpuinfo") as file:  # noqa: PTH123
        lines = file.read(8192).partition("\n\n")[0].splitlines()
        # An emulator shows its host's /proc/cpuinfo, but NumPy asks the CPU.
        seen = platform.machine(), np.show_config("dicts").get("SIMD Extensions")
        key = disk.kernel_key([line for line in lines if line.startswith(_IDENTIFYING)], seen)
    if key and (known := disk.read(key)):
        return known.decode()
    from llvmlite import binding as llvm

    architecture = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    features = ""
    with suppress(RuntimeError):  # On some systems, the name has to imply them.
        features = llvm.get_host_cpu_features().flatten()
    answer = "\n".join([architecture, llvm.get_host_cpu_name(), features])
    if key:
        disk.write(key, answer.encode())
    return answer
