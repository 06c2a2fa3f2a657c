"""OpenVINO on the CPU."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# Importing OpenVINO's converter, which is not needed here, sends telemetry.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402

VERSION = ov.__version__.partition("-")[0]

_FULL_PRECISION = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
_core = ov.Core()


def load(model: bytes | str, options: tuple[Any, ...], _: object) -> Callable[..., list[Any]]:
    """It always fuses nodes. The level `none` only keeps it from lowering their precision."""
    level, _disabled, _switch, threads, _verbose = options
    config = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    config |= _FULL_PRECISION if level == "none" else {}
    compiled = _core.compile_model(_core.read_model(model), "CPU", config)

    def run(feeds: dict[str, Any]) -> list[Any]:
        if any(not isinstance(value, np.ndarray) for value in feeds.values()):
            raise TypeError("it is given only tensors of NumPy's types")
        # It drops unused inputs, and may rename one that is passed on unchanged.
        given = {
            port: _writable(feeds[next(name for name in port.get_names() if name in feeds)])
            for port in compiled.inputs
        }
        return [_as_ours(value) for value in compiled(given).to_tuple()]

    return run


def _writable(value: Any) -> Any:
    return value.astype(str if value.dtype == object else value.dtype, order="C")


def _as_ours(value: Any) -> Any:
    return value.astype(object) if value.dtype.kind == "U" else value
