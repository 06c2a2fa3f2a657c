"""Writing files so that a full disk or a kill leaves the old ones whole."""

import itertools
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from graphrun.errors import GraphrunError
from graphrun.formats.storage.protection import AnyPath as AnyPath
from graphrun.formats.storage.protection import check_writable, is_protected
from graphrun.formats.storage.termination import unwinding_on_termination

Writer: TypeAlias = Callable[[BinaryIO], object]


@contextmanager
def replacing(path: AnyPath, like: Path | None = None) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete and on the disk.

    It gets the permissions of the file that it replaces, or else those of `like`.
    """
    check_writable(path)
    with write_errors(path), unwinding_on_termination():
        if Path(path).exists() and not Path(path).is_file():  # A pipe or a device.
            with Path(path).open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        temporary = temporary_path(target)
        try:
            with _create(temporary, target if target.exists() else like) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)


def _create(path: Path, like: Path | None) -> BinaryIO:
    """Create a file that is at no moment more readable than `like`, if that exists."""
    if like is None or not like.exists():
        return path.open("xb")
    old = like.stat()
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    mode = stat.S_IMODE(old.st_mode)
    if sys.platform != "win32":
        try:
            os.fchown(file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
        except OSError:  # Our own group then gets no more than everyone had.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):
        path.chmod(mode)
    return file


def write_bytes(path: AnyPath, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_text(path: AnyPath, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def make_folder(path: AnyPath) -> None:
    with write_errors(path):
        Path(path).mkdir(parents=True, exist_ok=True)


def write_with_weights(
    path: Path, suffix: str, write_weights: Writer, model_naming: Callable[[str], bytes]
) -> list[Path]:
    """Write a model and its weights' file, so that `path` is a whole model at every moment.

    Two files cannot be replaced in one step. So the weights first get a name that is free, and
    take over the old weights' name only once the model no longer needs those. A file that the old
    model did not use is never written over, nor is one that the command has read as another's.
    Returns the paths of both.
    """
    check_writable(path)
    with write_errors(path):
        path = Path(os.path.realpath(path))
        names = (
            path.with_name(f"{path.stem}{f'-{count}' if count > 1 else ''}{suffix}")
            for count in itertools.count(1)
        )
        old = None
        while os.path.lexists(free := next(names)):
            old = old or (free if _references(path, free.name) else None)
    previous, is_saved = _inode(path), False
    with unwinding_on_termination():
        try:
            with replacing(free, like=old or path) as file:
                write_weights(file)
            write_bytes(path, model_naming(free.name))
            is_saved = True
        finally:
            # A signal may also come just after the model has been replaced.
            if not is_saved and _inode(path) == previous:
                with suppress(OSError):
                    free.unlink()
    if old and not is_protected(old):
        with suppress(OSError, GraphrunError):  # The model is saved. What follows only tidies up.
            _remove(old)
            old.hardlink_to(free)
            write_bytes(path, model_naming(old.name))
            free.unlink()
            return [path, old]
    return [path, free]


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _replace(temporary: Path, target: Path) -> None:
    try:
        temporary.replace(target)
    except PermissionError:
        if sys.platform != "win32" or not os.access(target, os.W_OK):
            raise
        # Windows cannot replace a file that is mapped, but can move it out of the way.
        aside = target.rename(temporary_path(target))
        try:
            temporary.replace(target)
        except BaseException:
            aside.replace(target)
            raise
        with suppress(OSError):
            _remove(aside)


def _remove(path: Path) -> None:
    if sys.platform == "win32":
        # A mapped file cannot be deleted, but can be marked to go once it is closed.
        os.close(os.open(path.rename(temporary_path(path)), os.O_RDONLY | os.O_TEMPORARY))
    else:
        path.unlink()


def _references(path: Path, name: str) -> bool:
    """Whether a model names that file, as a JSON string or as the location of external data."""
    encoded = os.fsencode(name)
    forms = (b'"%s"' % encoded, b"location\x12%c%s" % (len(encoded) % 128, encoded))
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return any(data.find(form) >= 0 for form in forms)
    except (OSError, ValueError):
        return False


def temporary_path(target: Path) -> Path:
    """Return a new, hidden path beside `target`."""
    return target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.partial")


@contextmanager
def write_errors(path: AnyPath) -> Iterator[None]:
    """Turn the system's errors into one that says why `path` cannot be written."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        cause = "its folder does not exist" if missing else error.strerror or error
        raise GraphrunError(f"cannot write {os.fspath(path)!r}: {cause}.") from None
