"""Record each torch function that a module calls, and each call of a submodule."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from graphrun.validation.references.pytorch.recording import (
    Call,
    Decision,
    Operation,
    Recording,
    Snapshot,
)
from graphrun.validation.references.pytorch.tensors import (
    StoredCall,
    StoredTensor,
    array_of,
    mapped,
    tensors_in,
)

_BRANCHES = ("__bool__", "is_nonzero", "equal", "allclose")
_NUMBERS = ("item", "__int__", "__float__", "__index__", "tolist", "numpy", "__array__")


class Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Fills a Recording. The decision with the number `flipped` is made to go the other way."""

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
        # What a transform such as vmap has read in the current call. Its inside is not recorded.
        self._transformed: dict[Snapshot, None] = {}

    @contextmanager
    def watching(self, names: Sequence[str], inputs: Sequence[Any]) -> Iterator[None]:
        """Record what the module does inside this block, when it is called with these inputs."""
        for name, value in zip(names, inputs, strict=True):
            for tensor in tensors_in(value):
                self._keep(tensor, Snapshot(array_of(tensor), None, name, varies=True))
        self._enter("", self._module, inputs, {})
        with ExitStack() as stack:
            for name, module in self._module.named_modules():
                for hook in self._hooks(name, module) if name else ():
                    stack.enter_context(hook)
            with self:
                yield

    def finished(self, results: Mapping[str | int, Any]) -> Recording:
        """The recording, completed with the tensors that the module returned."""
        self._leave(self._module, (), list(results.values()))
        self.recording.outputs = dict(zip(results, self.recording.calls[0].outputs, strict=True))
        return self.recording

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

    def _snapshot(self, tensor: Any) -> Snapshot:
        """The snapshot of the tensor as it is now, which is made if there is none."""
        version, known = self._latest.get(tensor, (None, None))
        if known and version == _version(tensor):
            return known
        if known is None:
            name = self._names.get(id(tensor), "")
            if self._transformed and not name:
                return self._add_operation(
                    self._opaque("a torch.func transform", self._transformed), [tensor]
                )[0]
            is_shared = isinstance(tensor, torch.nn.Parameter)
            return self._keep(tensor, Snapshot(array_of(tensor, copy=not is_shared), None, name))
        # It was changed through a view.
        write = self._opaque("copy_", [known, *self._written])
        write.is_view = True
        return self._add_operation(write, [tensor])[0]

    def _opaque(self, name: str, inputs: Iterable[Snapshot]) -> Operation:
        """An operation that was not seen, so it has no arguments and cannot be run again."""
        return Operation(name, self._calls[-1], list(inputs), dict, lambda *_: [])

    def __torch_function__(
        self, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # As it is inside torch.cond.
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if self._is_paused or (name == "__get__" and not _is_view_property(function)):
            return function(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if any(x.is_meta for x in tensors):
            return function(*args, **kwargs)
        if _is_in_transform():
            known = (self._latest.get(torch.func.debug_unwrap(x)) for x in tensors)
            self._transformed |= {snapshot: None for _, snapshot in filter(None, known)}
            return function(*args, **kwargs)
        inputs, versions = list(map(self._snapshot, tensors)), list(map(_version, tensors))
        result = function(*args, **kwargs)
        if name in (*_BRANCHES, *_NUMBERS) and any(each.varies for each in inputs):
            return self._add_decision(result, name in _BRANCHES)
        written = [x for x, old in zip(tensors, versions, strict=True) if _version(x) != old]
        if outputs := [x for x in tensors_in(result) if not x.is_meta] or written:
            snapshots = dict(zip(map(id, tensors), inputs, strict=True))
            call = StoredCall(
                function, mapped((args, kwargs), lambda x: StoredTensor(snapshots[id(x)], x.dtype))
            )
            operation = Operation(
                name.strip("_"), self._calls[-1], inputs, call.arguments, call.run
            )
            made = self._add_operation(operation, outputs)
            operation.is_view = all(_is_rearranged(each, inputs) for each in made) or (
                not written and all(_shares_memory(x, tensors) for x in outputs)
            )
            self._written = made if written else self._written
        return result

    def _add_operation(self, operation: Operation, tensors: Sequence[Any]) -> list[Snapshot]:
        varies = any(each.varies for each in operation.inputs)
        operation.outputs = [
            self._keep(x, Snapshot(array_of(x), operation, "", varies)) for x in tensors
        ]
        self.recording.operations.append(operation)
        return operation.outputs

    def _keep(self, tensor: Any, snapshot: Snapshot) -> Snapshot:
        self._latest[tensor] = _version(tensor), snapshot
        self.recording.snapshots.append(snapshot)
        return snapshot

    def _add_decision(self, result: Any, is_branch: bool) -> Any:
        decisions, after = self.recording.decisions, len(self.recording.operations)
        decisions.append(Decision(self._calls[-1], after, _users_line(), is_branch))
        return not result if self._flipped == len(decisions) - 1 else result

    def _enter(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        if _is_in_transform():
            return
        parent = self._calls[-1] if self._calls else None
        self._calls.append(
            Call(name, type(module).__name__, parent, self._snapshots_in((args, kwargs)))
        )
        self.recording.calls.append(self._calls[-1])

    def _leave(self, _module: object, _args: object, result: Any) -> None:
        if _is_in_transform():
            return
        call = self._calls[-1]
        call.outputs = self._snapshots_in(result)
        self._transformed = {}
        # What compiled code makes comes from no operation that was seen.
        if unseen := [x for x in call.outputs if not (x.maker or x.name or x in call.inputs)]:
            operation = self._opaque("compiled code", call.inputs)
            operation.outputs = unseen
            self.recording.operations.append(operation)
            for each in unseen:
                each.maker, each.varies = operation, any(x.varies for x in call.inputs)
        self._calls.pop()

    def _snapshots_in(self, tree: Any) -> list[Snapshot]:
        """Snapshots of the tensors in `tree`. Hooks run with this mode on, so it is paused."""
        self._is_paused = True
        try:
            return list(map(self._snapshot, tensors_in(tree)))
        finally:
            self._is_paused = False


def _is_in_transform() -> bool:
    """Whether vmap, grad, cond or the like is running. Its tensors have no data to be read."""
    return bool(torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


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


def _users_line() -> str:
    """The innermost line of code that is neither torch's nor this module's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    path, number = frame.f_code.co_filename, frame.f_lineno
    code = linecache.getline(path, number).strip()
    return f"`{code}` ({Path(path).name}:{number})" if code else f"line {number} of {path}"
