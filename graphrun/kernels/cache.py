"""The disk cache of kernels, programs and checked models. If it fails, they are made anew."""

import os
import stat
from _blake2 import blake2b  # hashlib has the same, but first loads OpenSSL.
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import xxhash

MAX_BYTES = 256 << 20
_BLOCK_BYTES = 4096
_DIGEST_BYTES = 16
# Keys are random, so about one write in 256 looks at the folder's size. So do large ones.
_TRIMMING_KEYS, _TRIMMING_BYTES = "00", 1 << 20


def kernel_key(*parts: object) -> str:
    """Return a cache key that changes with `parts`, and with the code that writes kernels."""
    identity = source_digest("kernels"), package_stamp("llvmlite"), os.name, parts
    return secure_digest(repr(identity).encode())[:32]


def secure_digest(data: bytes) -> str:
    """Hash data that a model's author may have chosen, with no collision that can be forged."""
    return blake2b(data, digest_size=32).hexdigest()


@cache
def package_stamp(name: str) -> object:
    """Return a value that changes when a package is reinstalled, without importing it."""
    origin = getattr(find_spec(name), "origin", "")
    with suppress(OSError, TypeError):
        status = Path(origin).stat()
        return origin, status.st_size, status.st_mtime_ns
    return origin


def source_digest(*packages: str) -> list[str]:
    """Hash the code of some of graphrun's packages, be it source, bytecode or a zip file."""
    return [_digest_of_package(package) for package in packages]


@cache
def _digest_of_package(package: str) -> str:
    paths = [archive] if (archive := getattr(__spec__.loader, "archive", None)) else []
    for folder, _, names in os.walk(Path(__file__).parents[1] / package):
        if not folder.endswith("__pycache__"):
            paths += [f"{folder}/{name}" for name in names if name.endswith((".py", ".pyc"))]
    digest = xxhash.xxh3_128()
    for path in sorted(paths):  # Each start reads some hundred files, so no file object is made.
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            while data := os.read(descriptor, 1 << 16):
                digest.update(data)
        finally:
            os.close(descriptor)
    return digest.hexdigest()


def read(key: str) -> bytes | None:
    """Return an entry, or None if it is missing or damaged."""
    try:
        entry = (_checked(_folder()) / f"{key}.kernel").read_bytes()
    except (OSError, RuntimeError):
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    """Store an entry atomically, readable by this user alone. Errors are ignored."""
    with suppress(OSError, RuntimeError):
        (folder := _folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_private(_checked(folder))
        temporary = folder / f"{key}.{os.urandom(8).hex()}.kernel"
        try:
            with open(temporary, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(_digest(key, code) + code)
            temporary.replace(folder / f"{key}.kernel")
        finally:
            temporary.unlink(missing_ok=True)
        if key.startswith(_TRIMMING_KEYS) or len(code) > _TRIMMING_BYTES:
            _trim(folder)


def _digest(key: str, code: bytes) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())
    checksum.update(code)
    return checksum.digest()


def _folder() -> Path:
    if chosen := os.environ.get("GRAPHRUN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graphrun")


def _checked(folder: Path) -> Path:
    """Return the cache's folder. Raise OSError if it is missing, or others could write to it."""
    status = folder.stat()
    # Whoever can write here can run code as this user.
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if hasattr(os, "geteuid") and (shared or status.st_uid != os.geteuid()):
        raise PermissionError(f"{folder} is not private")
    return folder


def _make_private(folder: Path) -> None:
    """Set a folder that already existed to mode 700, unless it holds other files too."""
    with suppress(OSError):
        is_open = os.name == "posix" and folder.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        if is_open and all(path.suffix == ".kernel" for path in folder.iterdir()):
            folder.chmod(0o700)


def _trim(folder: Path) -> None:
    """Delete the oldest entries, until the rest fit in MAX_BYTES."""
    entries = [(path.stat(), path) for path in folder.glob("*.kernel")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += max(status.st_size, _BLOCK_BYTES)
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
