"""A PyTorch module as the reference. It is left as it was found, buffers and all."""

from __future__ import annotations

import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode, get_testing_overrides
from torch.utils.weak import WeakIdKeyDictionary

from graphrun.errors import GraphrunError, cause_of, listing, require
from graphrun.ir import Tensor, Value
from graphrun.validation.case import Case
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.references.recording import Call, Decision, Operation, Recording, Snapshot

_BRANCHES = ("__bool__", "is_nonzero", "equal", "allclose")
_NUMBERS = ("item", "__int__", "__float__", "__index__", "tolist", "numpy", "__array__")


class TorchModule:
    """`places` says which of the module's results each output of the graph is."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.name = f"the PyTorch module {type(module).__name__}"
        self.places: dict[str, str | int] = {}
        self.is_random = False

    def values(self, case: Case) -> Mapping[str, Value]:
        results = {key: _array(tensor) for key, tensor in self._run(case).items()}
        require(results, f"{self.name} returns no tensor.")
        self.places = self.places or _places(case, results)
        return {name: results[key] for name, key in self.places.items() if key in results}

    def recording(self, case: Case, flipped: int | None = None) -> Recording:
        """A run with all that it did. The decision with the number `flipped` goes the other way."""
        recorder = _Recorder(self._module, flipped)
        results = self._run(case, recorder)
        recording = recorder.recording
        recording.outputs = {key: recorder.snapshot(x) for key, x in results.items()}
        recording.calls[0].outputs = list(recording.outputs.values())
        return recording

    def _run(self, case: Case, recorder: _Recorder | None = None) -> dict[str | int, Any]:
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
        leaves = _tensors(result)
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
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            for buffer, saved in buffers:
                if not torch.equal(buffer, saved):
                    buffer.copy_(saved)


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, module: Any, flipped: int | None) -> None:
        super().__init__()
        self.recording = Recording()
        self._module, self._flipped = module, flipped
        self._calls: list[Call] = []
        self._latest = WeakIdKeyDictionary()  # For each tensor, its version and its snapshot.
        self._written: list[Snapshot] = []
        self._names = {
            id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())
        }
        self._is_paused = False

    @contextmanager
    def watching(self, names: Sequence[str], inputs: Sequence[Any]) -> Iterator[None]:
        for name, value in zip(names, inputs, strict=True):
            for tensor in _tensors(value):
                self._keep(tensor, Snapshot(_array(tensor), None, name, varies=True))
        self._enter("", self._module, inputs, {})
        with ExitStack() as stack:
            for name, module in self._module.named_modules():
                for hook in self._hooks(name, module) if name else ():
                    stack.enter_context(hook)
            with self:
                yield

    def _hooks(self, name: str, module: Any) -> Iterator[Any]:
        if not isinstance(module, torch.jit.ScriptModule):
            yield module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            yield module.register_forward_hook(self._leave, always_call=True)
            return
        # It takes no hooks of its own, but those for all modules see it called.
        yield register_module_forward_pre_hook(
            lambda each, args: self._enter(name, each, args, {}) if each is module else None
        )
        yield register_module_forward_hook(
            lambda each, *rest: self._leave(each, *rest) if each is module else None
        )

    def snapshot(self, tensor: Any) -> Snapshot:
        version, known = self._latest.get(tensor, (None, None))
        if known and version == _version(tensor):
            return known
        if known is None:
            is_shared = isinstance(tensor, torch.nn.Parameter)
            name = self._names.get(id(tensor), "")
            return self._keep(tensor, Snapshot(_array(tensor, copy=not is_shared), None, name))
        # It was changed through a view.
        write = Operation("copy_", self._calls[-1], [known, *self._written], dict, _refuse, True)
        return self._made(write, [tensor])[0]

    def __torch_function__(
        self, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if self._is_paused or (name == "__get__" and not _is_view_property(function)):
            return function(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        inputs, versions = list(map(self.snapshot, tensors)), list(map(_version, tensors))
        result = function(*args, **kwargs)
        if name in (*_BRANCHES, *_NUMBERS) and any(each.varies for each in inputs):
            return self._decided(result, name in _BRANCHES)
        written = [x for x, old in zip(tensors, versions, strict=True) if _version(x) != old]
        if outputs := _tensors(result) or written:
            snapshots = dict(zip(map(id, tensors), inputs, strict=True))
            call = _Function(
                function, _mapped((args, kwargs), lambda x: _Stored(snapshots[id(x)], x.dtype))
            )
            operation = Operation(
                name.strip("_"), self._calls[-1], inputs, call.arguments, call.run
            )
            made = self._made(operation, outputs)
            operation.is_view = all(_is_rearranged(each, inputs) for each in made) or (
                not written and all(_shares_memory(x, tensors) for x in outputs)
            )
            self._written = made if written else self._written
        return result

    def _made(self, operation: Operation, tensors: Sequence[Any]) -> list[Snapshot]:
        varies = any(each.varies for each in operation.inputs)
        operation.outputs = [
            self._keep(x, Snapshot(_array(x), operation, "", varies)) for x in tensors
        ]
        self.recording.operations.append(operation)
        return operation.outputs

    def _keep(self, tensor: Any, snapshot: Snapshot) -> Snapshot:
        self._latest[tensor] = _version(tensor), snapshot
        self.recording.snapshots.append(snapshot)
        return snapshot

    def _decided(self, result: Any, is_branch: bool) -> Any:
        decisions, after = self.recording.decisions, len(self.recording.operations)
        decisions.append(Decision(self._calls[-1], after, _users_line(), is_branch))
        return not result if self._flipped == len(decisions) - 1 else result

    def _enter(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        parent = self._calls[-1] if self._calls else None
        self._calls.append(Call(name, type(module).__name__, parent, self._all((args, kwargs))))
        self.recording.calls.append(self._calls[-1])

    def _leave(self, _module: object, _args: object, result: Any) -> None:
        call = self._calls[-1]
        call.outputs = self._all(result)
        # What compiled code makes comes from no operation that was seen.
        if unseen := [x for x in call.outputs if not (x.maker or x.name or x in call.inputs)]:
            operation = Operation("compiled code", call, call.inputs, dict, _refuse, False, unseen)
            self.recording.operations.append(operation)
            for each in unseen:
                each.maker, each.varies = operation, any(x.varies for x in call.inputs)
        self._calls.pop()

    def _all(self, tree: Any) -> list[Snapshot]:
        """For hooks, which run while this mode is on."""
        self._is_paused = True
        try:
            return list(map(self.snapshot, _tensors(tree)))
        finally:
            self._is_paused = False


class _Function:
    """A torch function with its arguments, where each tensor is a `_Stored`."""

    def __init__(self, function: Any, arguments: Any) -> None:
        self._function, (self._args, self._kwargs) = function, arguments

    def arguments(self) -> dict[str, Any]:
        """By name, defaults included. A tensor is its snapshot."""
        given = dict(zip(self._formals(), self._args, strict=False)) | self._kwargs
        defaults = {n: x.default for n, x in self._formals().items() if x.default is not x.empty}
        return _mapped(defaults | given, lambda stored: stored.snapshot, _Stored)

    def run(self, values: Mapping[Snapshot, Tensor], changes: Mapping[str, Any]) -> list[Tensor]:
        def tensor(stored: _Stored) -> Any:
            array = values.get(stored.snapshot, stored.snapshot.value)
            return torch.from_numpy(np.array(array)).to(stored.dtype)

        args, kwargs = _mapped((self._args, self._kwargs), tensor, _Stored)
        names = [*self._formals(), *[""] * len(args)][: len(args)]
        args = [changes.get(name, x) for name, x in zip(names, args, strict=True)]
        kwargs |= {name: x for name, x in changes.items() if name not in names}
        # A changed argument may be refused in any way, or warned of.
        with suppress(Exception), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return list(map(_array, _tensors(self._function(*args, **kwargs))))
        return []

    def _formals(self) -> Mapping[str, inspect.Parameter]:
        """torch's built-in functions have no signature, but their stand-ins for testing do."""
        is_python = inspect.isfunction(self._function)
        described = self._function if is_python else get_testing_overrides().get(self._function)
        return inspect.signature(described).parameters if described else {}


@dataclass(frozen=True)
class _Stored:
    snapshot: Snapshot
    dtype: Any


def _mapped(tree: Any, change: Any, kind: Any = torch.Tensor) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(item, change, kind) for item in tree)
    if type(tree) is dict:
        return {key: _mapped(item, change, kind) for key, item in tree.items()}
    return tree


def _tensors(tree: Any) -> list[Any]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif is_dataclass(tree):
        tree = [getattr(tree, field.name, None) for field in fields(tree)]
    return [x for item in tree for x in _tensors(item)] if isinstance(tree, list | tuple) else []


def _tensors_from(value: Value, device: Any) -> Any:
    return _mapped(value, lambda array: torch.from_numpy(np.array(array)).to(device), np.ndarray)


def _array(tensor: Any, copy: bool = True) -> Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return np.array(array, order="C") if copy else array


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_view_property(getter: Any) -> bool:
    return getattr(getter.__self__, "__name__", "") in ("T", "mT", "data", "real", "imag")


def _shares_memory(tensor: Any, others: Sequence[Any]) -> bool:
    dense = [x.untyped_storage().data_ptr() for x in (tensor, *others) if x.layout == torch.strided]
    return tensor.layout == torch.strided and dense[0] in dense[1:]


def _is_rearranged(made: Snapshot, inputs: Sequence[Snapshot]) -> bool:
    """Whether it holds the first input's elements, as far as their sum and their range tell."""
    if not inputs or inputs[0].value.size != made.value.size or not made.value.size:
        return False
    old, new = inputs[0].value, made.value
    if old.dtype.kind == "c" or (old.min(), old.max()) != (new.min(), new.max()):
        return False
    return bool(np.isclose(old.sum(dtype=np.float64), new.sum(dtype=np.float64), 1e-10, 0))


def _refuse(*_: object) -> list[Tensor]:
    return []


def _users_line() -> str:
    """The innermost line of code that is neither torch's nor this module's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    path, number = frame.f_code.co_filename, frame.f_lineno
    code = linecache.getline(path, number).strip()
    return f"`{code}` ({Path(path).name}:{number})" if code else f"line {number} of {path}"
