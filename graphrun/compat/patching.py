"""Making `import onnxruntime` give graphrun, for libraries that cannot be edited."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from graphrun.compat import binding, errors, metadata, options, runtime, session, values

_STAND_INS: dict[str, Any] = {
    thing.__name__: thing
    for thing in (
        session.InferenceSession,
        binding.IOBinding,
        values.OrtValue,
        options.SessionOptions,
        options.RunOptions,
        options.GraphOptimizationLevel,
        options.ExecutionMode,
        runtime.get_available_providers,
        runtime.get_device,
        runtime.set_seed,
    )
}
# The release of onnxruntime that the stand-in module claims to be: the oldest that is tested.
_VERSION = "1.24.2"


def patch_onnxruntime() -> AbstractContextManager[object]:
    """Make libraries that import onnxruntime run on graphrun, until a `with` ends.

    onnxruntime need not be installed. Sessions that exist keep their runtime.
    """
    undo = ExitStack()
    try:
        module = import_module("onnxruntime")
    except ImportError:
        for stand_in in _stand_in_modules():
            sys.modules[stand_in.__name__] = stand_in
            undo.callback(sys.modules.pop, stand_in.__name__, None)
        return undo
    originals = {name: getattr(module, name) for name in _STAND_INS}
    already_ours = {(id(space), name) for space, name in _bindings(_STAND_INS)}

    def restore() -> None:
        for space, name in _bindings(_STAND_INS):
            if (id(space), name) not in already_ours:
                space[name] = originals[name]

    undo.callback(restore)
    for space, name in _bindings(originals):
        space[name] = _STAND_INS[name]
    return undo


def _bindings(things: Mapping[str, object]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each module's globals that hold one of `things` under its own name.

    `onnxruntime.capi` stays real, which is where graphrun itself finds onnxruntime.
    """
    for module_name, module in list(sys.modules.items()):
        is_ours = f"{module_name}.".startswith(("graphrun.", "onnxruntime.capi."))
        if issubclass(type(module), ModuleType) and not is_ours:
            space = object.__getattribute__(module, "__dict__")  # A lazy module stays asleep.
            yield from ((space, name) for name in things if space.get(name) is things[name])


def _stand_in_modules() -> list[ModuleType]:
    """Build the modules that take the place of an onnxruntime that is not installed."""
    names = ("onnxruntime", "onnxruntime.capi", errors.ERRORS_MODULE)
    top, capi, state = (module_from_spec(ModuleSpec(n, None, is_package=True)) for n in names)
    for name in {*errors.NO_FILE, *errors.BAD_FILE, *errors.BAD_MODEL, *errors.FAILED_RUN}:
        setattr(state, name, type(name, (Exception,), {"__module__": state.__name__}))
    vars(capi).update(onnxruntime_pybind11_state=state)
    vars(top).update(
        _STAND_INS,
        capi=capi,
        __version__=_VERSION,
        NodeArg=metadata.NodeArg,
        disable_telemetry_events=runtime.disable_telemetry_events,
        set_default_logger_severity=runtime.set_default_logger_severity,
    )
    return [top, capi, state]
