"""The system and the CPU levels that a library is for, and the C compiler that links it."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from graphrun.errors import GraphrunError, listing, require, suggestion
from graphrun.kernels.cpu import HOST_SYSTEM, LEVELS

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# By each word that triples use for a system.
_SYSTEMS = {"linux": "linux", "windows": "windows", "mingw32": "windows"}
_SYSTEMS |= dict.fromkeys(("macos", "macosx", "darwin"), "macos")
_FILLERS = {"unknown", "pc", "apple", "w64", "none", "gnu", "msvc"}
_TRIPLES = "x86_64-linux, aarch64-linux, x86_64-linux-musl, x86_64-windows or aarch64-macos"
LIBRARY_FILES = {"linux": "lib{}.so", "macos": "lib{}.dylib", "windows": "{}.dll"}
# What a program links with on Windows.
IMPORT_LIBRARY = "{}.lib"
_DEFAULT_LEVELS = {"x86_64": ("avx2", "avx512"), "aarch64": ("neon",)}
# These add only instructions that multiply bytes.
_BYTE_LEVELS = {"x86_64": ("avx2-vnni", "avx512-vnni"), "aarch64": ("dotprod", "i8mm")}


class Platform(NamedTuple):
    """An architecture and a system. `is_chosen` tells that the user named them."""

    architecture: str
    system: str
    is_musl: bool = False
    is_chosen: bool = False

    @classmethod
    def host(cls) -> "Platform":
        machine = platform.machine().lower()
        require(machine in _ARCHITECTURES, f"libraries cannot be compiled on a {machine} CPU.")
        is_musl = HOST_SYSTEM == "linux" and platform.libc_ver()[0] != "glibc"
        return cls(_ARCHITECTURES[machine], HOST_SYSTEM, is_musl)

    @classmethod
    def parse(cls, triple: str) -> "Platform":
        """Read a target triple, as GCC, LLVM, Rust or Zig spell it."""
        first, *rest = triple.strip().lower().split("-")
        words = [word for word in rest if word not in _FILLERS]
        system = _SYSTEMS.get(words[0]) if words else None
        is_musl = system == "linux" and words[1:] == ["musl"]
        if first not in _ARCHITECTURES or not system or len(words) != 1 + is_musl:
            raise GraphrunError(f"the target {triple!r} is not known. Use one like {_TRIPLES}.")
        return cls(_ARCHITECTURES[first], system, is_musl, is_chosen=True)

    def __str__(self) -> str:
        return f"{self.architecture}-{self.system}{'-musl' * self.is_musl}"

    @property
    def is_host(self) -> bool:
        return self[:3] == Platform.host()[:3]

    def levels(self, chosen: Sequence[str], has_bytes: bool) -> list[str]:
        """Return the CPU levels to compile for, fastest first.

        With none `chosen`, those that multiply bytes are added for a model that `has_bytes`.
        """
        known = [level for level, (each, *_) in LEVELS.items() if each == self.architecture]
        for level in chosen:
            hint = suggestion(level, known) or f" It has {listing(known)}."
            require(level in known, f"{self.architecture} has no CPU level {level!r}.{hint}")
        default = _DEFAULT_LEVELS[self.architecture] + _BYTE_LEVELS[self.architecture] * has_bytes
        return [level for level in reversed(known) if level in (chosen or default)]


class Toolchain:
    """The C compiler for a platform: the system's own for the host, and Zig's for a chosen one.

    Zig links against an old C library, so its result runs on more systems than that of `cc`.
    """

    def __init__(self, target: Platform) -> None:
        self.platform = target
        own = shlex.split(os.environ.get("CC") or "cc")
        has_own = target.is_host and target.system != "windows" and own and shutil.which(own[0])
        if find_spec("ziglang") and (target.is_chosen or not has_own):
            self.command = [sys.executable, "-m", "ziglang", "cc", "-target", self._zig_triple()]
        elif has_own:
            self.command = own
        else:
            other = ", or install the system's `cc`" * (target.is_host and os.name == "posix")
            raise GraphrunError(
                f"linking a library for {target} needs a C compiler. "
                f"Run `pip install ziglang`{other}."
            )

    def _zig_triple(self) -> str:
        architecture, system, is_musl, _ = self.platform
        suffixes = {"linux": "musl" if is_musl else "gnu.2.17", "windows": "gnu", "macos": "none"}
        return f"{architecture}-{system}-{suffixes[system]}"

    def link(self, sources: Sequence[str], work: Path, name: str, folder: Path) -> None:
        """Compile `sources`, which lie in `work`, into the shared library `name` in `folder`."""
        system = self.platform.system
        file = LIBRARY_FILES[system].format(name)
        flags = {
            "linux": ["-fPIC", "-pthread", "-s", f"-Wl,-soname,{file}", "-ldl"],
            "macos": ["-fPIC", f"-Wl,-install_name,@rpath/{file}"],
            "windows": ["-s", f"-Wl,--out-implib,{IMPORT_LIBRARY.format(name)}"],
        }
        common = ["-shared", "-O2", "-std=gnu11", "-fvisibility=hidden", "-o", file]
        done = subprocess.run(
            [*self.command, *common, *sources, *flags[system]],
            cwd=work,
            # Or Zig would keep a copy of each library's code for good.
            env=os.environ | {"ZIG_LOCAL_CACHE_DIR": str(work / "zig")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        output = done.stderr.strip()[-2000:]
        require(not done.returncode, f"`{shlex.join(self.command)}` could not link it:\n{output}")
        for made in (file, *[IMPORT_LIBRARY.format(name)] * (system == "windows")):
            shutil.move(work / made, folder / made)
