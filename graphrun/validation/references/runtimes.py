"""The runtimes that a model can be compared with, and the settings that they run at."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from graphrun.errors import listing, require, suggestion

# An execution provider of onnxruntime: its name, alone or with its options.
Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Setting:
    """How a runtime optimizes. `disabled` names optimizers, and `switch` an option to set to 1."""

    level: Literal["none", "basic", "extended", "all"]
    disabled: tuple[str, ...] = ()
    switch: str = ""


UNOPTIMIZED = Setting("none")
OPTIMIZED = Setting("all")


@dataclass(frozen=True, slots=True)
class Runtime:
    """`worker` is its module in `workers`, and `package` is what pip installs.

    `settings` holds those that are judged, each with its words, and the one to deploy last. A
    runtime that `compiles_shapes` needs each shape, and what decides it, to be constant.
    """

    name: str
    package: str
    worker: str
    settings: Mapping[Setting, str]
    compiles_shapes: bool = False
    providers: tuple[Provider, ...] = ()

    @property
    def deployed_setting(self) -> Setting:
        return [*self.settings][-1]


ONNXRUNTIME = Runtime(
    "onnxruntime", "onnxruntime", "ort", {UNOPTIMIZED: "unoptimized", OPTIMIZED: "optimized"}
)
OPENVINO = Runtime("OpenVINO", "openvino", "ov", {UNOPTIMIZED: "full precision"}, True)
LITERT = Runtime("LiteRT", "ai-edge-litert", "litert", {OPTIMIZED: "XNNPACK"})
# It runs in this process, and so has no worker.
TORCH = Runtime("torch", "torch", "", {UNOPTIMIZED: "eager"})
# These run the file that a model was imported from, and not its export.
OF_ORIGINALS = (LITERT, TORCH)

_BY_NAME = {runtime.name.lower(): runtime for runtime in (ONNXRUNTIME, OPENVINO, *OF_ORIGINALS)}


def find_runtime(name: str | None, providers: Sequence[Provider] | None) -> Runtime:
    """The runtime of that name, by default onnxruntime, with these providers."""
    key = str(name or ONNXRUNTIME.name).lower()
    require(
        key in _BY_NAME,
        f"there is no runtime {name!r}; the runtimes are {listing(_BY_NAME)}."
        + suggestion(key, _BY_NAME),
    )
    runtime = _BY_NAME[key]
    if not providers:
        return runtime
    require(runtime is ONNXRUNTIME, f"providers are onnxruntime's, and {runtime.name} has none.")
    listed = (providers,) if isinstance(providers, str) else tuple(providers)
    for each in listed:
        require(
            isinstance(each, str | tuple), f"a provider is a name or (name, options), not {each!r}."
        )
    return replace(runtime, providers=listed)
