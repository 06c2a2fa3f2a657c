"""The functions of onnxruntime's module."""

from graphrun.arguments import as_integer
from graphrun.seeds import SeedStream

CPU = "CPUExecutionProvider"

_stream: SeedStream | None = None


def get_available_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def disable_telemetry_events() -> None:
    """Do nothing, as graphrun sends no telemetry."""


def set_default_logger_severity(severity: int) -> None:
    """Do nothing, as graphrun keeps no log."""


def set_seed(seed: int) -> None:
    """Seed the random ops that have no `seed`: in sessions made from now on, and Dropout in all."""
    global _stream
    _stream = SeedStream(as_integer("seed", seed, -(1 << 63), (1 << 63) - 1) % (1 << 64))


def process_stream() -> SeedStream | None:
    """Return the stream that `set_seed` last started, if any."""
    return _stream
