"""Run a PyTorch module on a graph's inputs, and leave it as it was found."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch

from graphrun.errors import GraphrunError, cause_of, located, require, tolerating_failure
from graphrun.ir import Tensor, Value
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import distance, is_surprising
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.references.pytorch.arguments import Binding, ForwardSignature
from graphrun.validation.references.pytorch.recorder import Recorder
from graphrun.validation.references.pytorch.recording import Recording, RecordingError
from graphrun.validation.references.pytorch.state import SavedState
from graphrun.validation.references.pytorch.tensors import array_of, mapped, tensor_of, tensors_in

# A module's tensors, each under its key in the dict that was returned, or else its position.
_ResultsByKey: TypeAlias = dict[str | int, Any]
# A call whose results are this close to the graph's is the call that was exported.
_SAME_CALL = 1e-4
# A less likely call is taken only if its results are this many times closer.
_CLEARLY_CLOSER = 4


class TorchModule:
    """A `torch.nn.Module` or an `ExportedProgram` as the reference.

    `result_keys` says which of its results each output of the graph is. `binding` is how it is
    called, and `is_guessed` whether that was told from its results, as the names did not tell.
    """

    def __init__(self, module: Any) -> None:
        if isinstance(module, torch.export.ExportedProgram):
            self.name, module = "the ExportedProgram", torch.export.unflatten(module)
        else:
            require(
                isinstance(module, torch.nn.Module),
                "`expect` needs an instance of a torch.nn.Module, and not its class.",
            )
            module = getattr(module, "_orig_mod", module)  # Without torch.compile's wrapper.
            self.name = f"the PyTorch module {type(module).__name__}"
        self._module, self._state = module, SavedState(module)
        self.result_keys: dict[str, str | int] = {}
        self.binding: Binding | None = None
        self.is_guessed = self.is_random = False

    def values(self, case: Case) -> Mapping[str, Value]:
        """The module's results, by the names of the graph's outputs."""
        results = self._results(case, self._bound(case))
        self.result_keys = self.result_keys or _result_keys(case, results)
        return self._as_outputs(results)

    def values_by_position(self, case: Case) -> Mapping[str, Value]:
        """As `values`, had it been given the inputs in order. Empty if it has been, or fails."""
        with tolerating_failure():
            if self._bound(case).keywords:
                return self._as_outputs(self._results(case, Binding(case.graph.inputs)))
        return {}

    def values_on_fast_path(self, case: Case) -> Mapping[str, Value]:
        """As `values`, with nn.TransformerEncoder's path for inference. Empty if it has none."""
        with tolerating_failure():
            if any(getattr(each, "use_nested_tensor", False) for each in self._module.modules()):
                return self._as_outputs(self._results(case, self._bound(case), fast_path=True))
        return {}

    def recording(self, case: Case) -> Recording:
        """A run with all that it did. Raises RecordingError if only a plain run works."""
        plain = self._results(case, self._bound(case))
        recording = self.recording_with_flipped(case, None)
        recorded = [each.value for each in recording.outputs.values()]
        if len(recorded) != len(plain) or any(map(_are_far_apart, plain.values(), recorded)):
            raise RecordingError("it gives other results while it is recorded")
        return recording

    def recording_with_flipped(self, case: Case, decision: int | None) -> Recording:
        """A recording in which the decision with this number goes the other way."""
        try:
            recorder = Recorder(self._module, decision)
            with self._isolated():
                results = self._call(self._bound(case), self._inputs(case), recorder)
                return recorder.finished(results)
        except Exception as error:
            raise RecordingError(cause_of(error).partition("\n")[0]) from error

    def _bound(self, case: Case) -> Binding:
        if self.binding is None or self.binding.inputs != case.graph.inputs:
            bindings = ForwardSignature(self._module).bindings(case.graph.inputs)
            self.binding = self._closest(case, bindings) if bindings[1:] else bindings[0]
            self.is_guessed = self.binding != bindings[0]
        return self.binding

    def _closest(self, case: Case, bindings: list[Binding]) -> Binding:
        """The call whose results are nearest to the graph's."""
        # If the export ignores an input, a call that the module ignores it in would hide that.
        trusts_results = all(name in case.graph.consumers for name in case.graph.inputs)
        best, least = None, math.inf
        for binding in bindings:
            with tolerating_failure():
                error = _mismatch(case, self._results(case, binding))
                if best is None or error * _CLEARLY_CLOSER < least:
                    best, least = binding, error
                if least <= _SAME_CALL or not trusts_results:
                    break
        return best or bindings[0]

    def _results(self, case: Case, binding: Binding, fast_path: bool = False) -> _ResultsByKey:
        with self._isolated(fast_path):
            inputs, random_state = self._inputs(case), torch.get_rng_state()
            try:
                results = self._call(binding, inputs)
            except Exception as error:
                raise GraphrunError(
                    f"{self.name} fails when it is called as {binding}: {cause_of(error)}\n"
                    "If it takes its inputs in another way, name the export's inputs after its "
                    "arguments, or wrap it in a module."
                ) from error
            self.is_random = not torch.equal(random_state, torch.get_rng_state())
            require(results, f"{self.name} returns no tensor.")
            with located(f"a result of {self.name}"):
                return {key: array_of(tensor) for key, tensor in results.items()}

    def _inputs(self, case: Case) -> list[Any]:
        weights = (*self._module.parameters(), *self._module.buffers())
        device = weights[0].device if weights else "cpu"
        inputs = []
        for name in case.graph.inputs:
            with located(f"input {name!r}"):
                value = case.feeds[name]
                inputs.append(mapped(value, lambda x: tensor_of(x).to(device), np.ndarray))
        return inputs

    def _call(
        self, binding: Binding, inputs: list[Any], recorder: Recorder | None = None
    ) -> _ResultsByKey:
        args, kwargs = binding.split(inputs)
        with recorder.watching(binding.inputs, inputs) if recorder else ExitStack():
            result = self._module(*args, **kwargs)
        keys = {id(x): key for key, x in result.items()} if isinstance(result, Mapping) else {}
        return {keys.pop(id(tensor), at): tensor for at, tensor in enumerate(tensors_in(result))}

    def _as_outputs(self, results: _ResultsByKey) -> dict[str, Value]:
        return {name: results[key] for name, key in self.result_keys.items() if key in results}

    @contextmanager
    def _isolated(self, fast_path: bool = False) -> Iterator[None]:
        """Run as exporters do, and then restore the module and the random number generator."""
        # That path, which no exporter takes, writes zeros where a sequence is padded.
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(had_fast_path and fast_path)
        # In inference mode, a tensor would not show that it was changed in place.
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
            try:
                yield
            finally:
                torch.backends.mha.set_fastpath_enabled(had_fast_path)
                self._state.restore()


def _are_far_apart(one: Tensor, other: Tensor) -> bool:
    return is_surprising(distance(one, other).rms, one)


def _mismatch(case: Case, results: _ResultsByKey) -> float:
    """The largest relative error between an output of the graph and the result nearest to it."""
    with tolerating_failure():
        return max(min(relative_error(x, ours) for x in results.values()) for ours in case.outputs)
    return 0  # The graph fails, so any call that runs will do.


def _result_keys(case: Case, results: _ResultsByKey) -> dict[str, str | int]:
    """Pair outputs with results by key, else by position, or by content if their counts differ."""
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
    keys: dict[str, str | int] = {}
    for *_, name, key in sorted(errors):
        if name not in keys and key not in keys.values():
            keys[name] = key
    return keys
