"""Run a PyTorch module, which is left as it was found, buffers and all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from graphrun.errors import GraphrunError, cause_of, listing, require
from graphrun.ir import Tensor, Value
from graphrun.validation.case import Case
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.references.pytorch.recorder import Recorder
from graphrun.validation.references.pytorch.recording import (
    Recording,
)
from graphrun.validation.references.pytorch.tensors import (
    array_of,
    mapped,
    tensors_in,
)


class TorchModule:
    """`places` says which of the module's results each output of the graph is."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.name = f"the PyTorch module {type(module).__name__}"
        self.places: dict[str, str | int] = {}
        self.is_random = False

    def values(self, case: Case) -> Mapping[str, Value]:
        results = {key: array_of(tensor) for key, tensor in self._run(case).items()}
        require(results, f"{self.name} returns no tensor.")
        self.places = self.places or _places(case, results)
        return {name: results[key] for name, key in self.places.items() if key in results}

    def recording(self, case: Case, flipped: int | None = None) -> Recording:
        """A run with all that it did. The decision with the number `flipped` goes the other way."""
        recorder = Recorder(self._module, flipped)
        results = self._run(case, recorder)
        recording = recorder.recording
        recording.outputs = {key: recorder.snapshot(x) for key, x in results.items()}
        recording.calls[0].outputs = list(recording.outputs.values())
        return recording

    def _run(self, case: Case, recorder: Recorder | None = None) -> dict[str | int, Any]:
        names = case.graph.inputs
        device = next((weight.device for weight in self._module.parameters()), "cpu")
        with _undisturbed(self._module):
            state = torch.get_rng_state()
            try:
                inputs = [_tensors_from(case.feeds[name], device) for name in names]
                with recorder.watching(names, inputs) if recorder else ExitStack():
                    result = self._module(*inputs)
            except Exception as error:
                raise GraphrunError(
                    f"{self.name} fails on the inputs {listing(names)}, given by position: "
                    f"{cause_of(error)}\nIf it takes them in another way, wrap it in a module."
                ) from error
            self.is_random = not torch.equal(state, torch.get_rng_state())
        leaves = tensors_in(result)
        keys = {id(x): key for key, x in result.items()} if isinstance(result, Mapping) else {}
        return {keys.pop(id(tensor), at): tensor for at, tensor in enumerate(leaves)}


def _places(case: Case, results: Mapping[str | int, Tensor]) -> dict[str, str | int]:
    """By key, else by position. If the export has other results than the module, by content."""
    names = case.graph.outputs
    if results.keys() >= set(names):
        return {name: name for name in names}
    if len(results) == len(names):
        return dict(zip(names, results, strict=True))
    errors = [
        (relative_error(value, ours), at, place, name, key)
        for at, (name, ours) in enumerate(zip(names, case.outputs, strict=True))
        for place, (key, value) in enumerate(results.items())
    ]
    places: dict[str, str | int] = {}
    for *_, name, key in sorted(errors):
        if name not in places and key not in places.values():
            places[name] = key
    return places


@contextmanager
def _undisturbed(module: Any) -> Iterator[None]:
    """In training mode, a run would move the running statistics and use up random numbers."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    # In inference mode, a tensor would not show that it was changed in place.
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            for buffer, saved in buffers:
                if not torch.equal(buffer, saved):
                    buffer.copy_(saved)


def _tensors_from(value: Value, device: Any) -> Any:
    return mapped(value, lambda array: torch.from_numpy(np.array(array)).to(device), np.ndarray)
