"""Save a module's state, and put it back after a run has changed it."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

_CONTAINERS = (dict, list, set, deque)


class SavedState:
    """The attributes of a module and its submodules, with the lists, dicts and tensors in them.

    A run may update running statistics in place, assign a new buffer, or append to a cache.
    """

    def __init__(self, module: Any) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Any, Any, int]] = []
        self._scripted_buffers: list[tuple[Any, str, Any]] = []
        seen, pending = set(), [module]
        with torch.inference_mode(False):
            while pending:
                if id(item := pending.pop()) not in seen:
                    seen.add(id(item))
                    pending += self._save(item)

    def _save(self, item: Any) -> list[Any]:
        """Save one object, and return the objects that it holds."""
        if isinstance(item, torch.jit.ScriptModule):  # It keeps its attributes in C++.
            buffers = item.named_buffers(recurse=False)
            self._scripted_buffers += [(item, name, buffer) for name, buffer in buffers]
            return [*item.children(), *item.parameters(False), *item.buffers(False)]
        if isinstance(item, torch.nn.Module):
            return [vars(item)]
        if type(item) in (torch.Tensor, torch.nn.Parameter):
            if not (item.is_meta or item.is_inference()):
                self._tensors.append((item, item.detach().to("cpu", copy=True), item._version))
            return []
        if isinstance(item, _CONTAINERS):
            self._containers.append((item, dict(item) if isinstance(item, dict) else list(item)))
        if isinstance(item, dict):
            return list(item.values())
        return list(item) if isinstance(item, (*_CONTAINERS, tuple)) else []

    def restore(self) -> None:
        """Undo every change since the state was saved. What is unchanged is not written to."""
        for container, saved in self._containers:
            if _identities(container) != _identities(saved):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(saved)
        for module, name, buffer in self._scripted_buffers:
            setattr(module, name, buffer)
        for tensor, saved, version in self._tensors:
            if tensor.layout != torch.strided:
                if tensor._version != version:
                    tensor.data = saved.to(tensor.device, copy=True)
            elif (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
                tensor.data = saved.to(tensor.device, copy=True)
            elif not torch.equal(tensor.cpu(), saved):  # A write to `.data` leaves the version.
                tensor.data.copy_(saved)


def _identities(container: Any) -> list[int]:
    items = (*container, *container.values()) if isinstance(container, dict) else container
    return list(map(id, items))
