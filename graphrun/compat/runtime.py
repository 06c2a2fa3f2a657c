"""The functions of onnxruntime's module."""

import warnings

CPU = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def disable_telemetry_events() -> None:
    """graphrun sends none."""


def set_default_logger_severity(severity: int) -> None:
    """graphrun keeps no log."""


def set_seed(seed: int) -> None:
    warnings.warn("set_seed has no effect: give each random op a `seed` attribute.", stacklevel=2)
