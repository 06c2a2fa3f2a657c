"""Run, convert and validate saved op graphs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphrun.errors import GraphrunError
from graphrun.version import __version__

if TYPE_CHECKING:
    from graphrun import backend, testing
    from graphrun.compat.binding import IOBinding
    from graphrun.compat.options import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from graphrun.compat.patching import patch_onnxruntime
    from graphrun.compat.runtime import (
        disable_telemetry_events,
        get_available_providers,
        get_device,
        set_default_logger_severity,
        set_seed,
    )
    from graphrun.compat.session import InferenceSession
    from graphrun.compat.values import OrtValue
    from graphrun.ir.builder import Builder, Var
    from graphrun.library import compile
    from graphrun.limits import Limits
    from graphrun.model import Model, load
    from graphrun.model.differentiate import check_gradients, grad
    from graphrun.ops.plugins import load_plugin, op
    from graphrun.quantizer import quantize
    from graphrun.validation import Report, validate

__all__ = [
    "Builder",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "GraphrunError",
    "IOBinding",
    "InferenceSession",
    "Limits",
    "Model",
    "OrtValue",
    "Report",
    "RunOptions",
    "SessionOptions",
    "Var",
    "__version__",
    "backend",
    "check_gradients",
    "compile",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "grad",
    "load",
    "load_plugin",
    "op",
    "patch_onnxruntime",
    "quantize",
    "set_default_logger_severity",
    "set_seed",
    "testing",
    "validate",
]

# Each name is imported on first use, so that `graphrun --help` need not wait for NumPy and onnx.
_MODULES = {
    "Builder": "ir.builder",
    "Var": "ir.builder",
    "Limits": "limits",
    "Model": "model",
    "backend": "backend",
    "check_gradients": "model.differentiate",
    "compile": "library",
    "grad": "model.differentiate",
    "load": "model",
    "load_plugin": "ops.plugins",
    "op": "ops.plugins",
    "quantize": "quantizer",
    "Report": "validation",
    "testing": "testing",
    "validate": "validation",
    "ExecutionMode": "compat.options",
    "GraphOptimizationLevel": "compat.options",
    "InferenceSession": "compat.session",
    "IOBinding": "compat.binding",
    "OrtValue": "compat.values",
    "RunOptions": "compat.options",
    "patch_onnxruntime": "compat.patching",
    "SessionOptions": "compat.options",
    "disable_telemetry_events": "compat.runtime",
    "get_available_providers": "compat.runtime",
    "get_device": "compat.runtime",
    "set_default_logger_severity": "compat.runtime",
    "set_seed": "compat.runtime",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'graphrun' has no attribute {name!r}")
    module = import_module(f"graphrun.{_MODULES[name]}")
    return module if _MODULES[name] == name else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
