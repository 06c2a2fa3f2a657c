"""The CPU that code is generated for."""

import os
import platform
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import NamedTuple

from graphrun.errors import listing, require
from graphrun.kernels import cache as disk

_AVX2 = "sse4.2 avx2 f16c"
_AVX512 = f"{_AVX2} avx512vl avx512bw"
# The levels that GRAPHRUN_CPU narrows the code to, and that libraries are compiled for, slowest
# first: the architecture, LLVM's name for the CPU, and the features that kernels ask about.
LEVELS = {
    "sse": ("x86_64", "x86-64-v2", "sse4.2"),
    "avx2": ("x86_64", "x86-64-v3", _AVX2),
    "avx2-vnni": ("x86_64", "x86-64-v3", f"{_AVX2} avxvnni"),
    "avx512": ("x86_64", "x86-64-v4", _AVX512),
    "avx512-vnni": ("x86_64", "x86-64-v4", f"{_AVX512} avx512vnni"),
    "neon": ("aarch64", "generic", "neon"),
    "dotprod": ("aarch64", "generic", "neon dotprod"),
    "i8mm": ("aarch64", "generic", "neon dotprod i8mm"),
}
HOST_SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
# The lines of /proc/cpuinfo that say which CPU it is.
_IDENTIFYING = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU ")
# Linux's names for some features of AArch64, and LLVM's.
_ARM_FLAGS = {"asimddp": "dotprod", "i8mm": "i8mm", "sve": "sve", "sve2": "sve2"}


class Cpu(NamedTuple):
    """A target for code generation, in LLVM's terms.

    `lanes` counts the float32 in a vector. With `byte_products`, one instruction multiplies bytes
    and sums them in fours. `system` is "linux", "macos" or "windows".
    """

    architecture: str
    name: str
    features: str
    lanes: int
    registers: int
    byte_products: bool = False
    system: str = HOST_SYSTEM

    @classmethod
    def at_level(cls, level: str, system: str = HOST_SYSTEM) -> "Cpu":
        """Return the least CPU of one of the LEVELS."""
        architecture, name, features = LEVELS[level]
        enabled = ",".join(f"+{feature}" for feature in features.split())
        return cls.with_features(architecture, name, enabled)._replace(system=system)

    @classmethod
    def with_features(cls, architecture: str, name: str, features: str) -> "Cpu":
        """Work out the vector width and the number of registers from the features."""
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
        """Whether it is a named x86-64 other than AMD's Zen. A generic level may be either."""
        return self.is_x86 and not self.name.startswith(("znver", "x86-64"))

    @property
    def triple(self) -> str:
        """LLVM's target triple. Kernels use nothing of the system, so it is always Linux's."""
        return f"{self.architecture}-unknown-linux-gnu"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def target_cpu() -> Cpu:
    """Return the host's CPU, as GRAPHRUN_CPU narrows it. Raise OSError if it is unsupported."""
    return _cpu_at_level(os.environ.get("GRAPHRUN_CPU", ""))


@cache
def _cpu_at_level(level: str) -> Cpu:
    host = Cpu.with_features(*_host().split("\n"))
    if not (host.architecture == "aarch64" or (host.is_x86 and host.has("sse4.2"))):
        raise OSError("the CPU is neither AArch64, nor x86-64 with SSE4.2")
    if not level:
        return host
    usable = host_levels()
    require(level in usable, f"GRAPHRUN_CPU is {level!r}, but this CPU offers {listing(usable)}.")
    return Cpu.at_level(level)


def host_levels() -> list[str]:
    """Return the LEVELS whose code the host's CPU can run."""
    host = _cpu_at_level("")
    return [
        level
        for level, (architecture, _, features) in LEVELS.items()
        if architecture == host.architecture
        # Every AArch64 CPU has NEON, whether or not LLVM says so.
        and all(host.has(feature) or feature == "neon" for feature in features.split())
    ]


def _host() -> str:
    """Return the host's architecture, CPU name and features as LLVM spells them, a line each.

    The answer is cached on disk under all that the system says of the CPU, so that a warm start
    need not import LLVM.
    """
    described, seen = _cpuinfo(), _features_by_numpy()
    # An emulator shows its host's /proc/cpuinfo, and other systems have none.
    system = described or (platform.node(), platform.version(), os.getenv("PROCESSOR_IDENTIFIER"))
    key = disk.kernel_key(platform.machine(), seen, system)
    if known := disk.read(key):
        return known.decode()
    from llvmlite import binding as llvm

    architecture = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    features = ""
    with suppress(RuntimeError):  # On some systems, the name has to imply them.
        features = llvm.get_host_cpu_features().flatten()
    if architecture == "aarch64":
        features = _arm_features(features, {*" ".join(described).split(), *seen})
    answer = "\n".join([architecture, llvm.get_host_cpu_name(), features])
    disk.write(key, answer.encode())
    return answer


def _cpuinfo() -> list[str]:
    """Return the lines of /proc/cpuinfo that identify the first CPU, if there is such a file."""
    with suppress(OSError), open("/proc/cpuinfo") as file:  # noqa: PTH123
        lines = file.read(8192).partition("\n\n")[0].splitlines()
        return [line for line in lines if line.startswith(_IDENTIFYING)]
    return []


def _features_by_numpy() -> list[str]:
    """Return the features that NumPy has detected, on any system, in Linux's lower case."""
    found = import_module("numpy._core._multiarray_umath").__cpu_features__
    return [name.lower() for name, is_present in found.items() if is_present]


def _arm_features(reported: str, flags: set[str]) -> str:
    """Complete LLVM's features with the system's `flags`.

    LLVM does not look for dot products. And a CPU's name implies features such as SVE, which the
    system may have turned off, so each one that is absent is named too.
    """
    features = {each[1:]: each[0] == "+" for each in reported.split(",") if each}
    for flag, name in _ARM_FLAGS.items():
        features[name] = features.get(name, False) or flag in flags
    features["sve2"] &= features["sve"]
    # Turning a feature on turns on those that it needs, so the absent ones come last.
    ordered = sorted(features.items(), key=lambda feature: not feature[1])
    return ",".join("-+"[is_present] + name for name, is_present in ordered)
