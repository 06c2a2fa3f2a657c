"""The module that a node came from, where the exporter has noted it."""

import re

from graphrun.ir import Node
from graphrun.validation.references.pytorch.recording import Call, Recording

_DYNAMO_KEY = "pkg.torch.onnx.name_scopes"


class Scopes:
    """Looks up the call of a module that a node was exported from."""

    def __init__(self, recording: Recording) -> None:
        calls = recording.calls[::-1]
        self._by_name = {call.name: call for call in calls}
        self._by_path = {_path(call): call for call in calls}

    def call_of(self, node: Node) -> Call | None:
        """The first call of the innermost module that the node's name or notes give."""
        if listed := node.notes.metadata.get(_DYNAMO_KEY):
            # A list in Python's syntax, from the root inwards, which ends with the op's own name.
            names = re.findall(r"'([^']*)'", listed)[-2::-1]
            return next(filter(None, map(self._by_name.get, names)), None)
        path = node.name
        while "/" in path:
            path = path.rpartition("/")[0]
            # A module's second call is numbered, as in /layer1/relu_1/Relu.
            for each in (path, re.sub(r"_\d+$", "", path), re.sub(r"_\d+(?=/|$)", "", path)):
                if each in self._by_path:
                    return self._by_path[each]
        return None


def _path(call: Call) -> str:
    """The TorchScript exporter's scope: /encoder/layer.0/output for encoder.layer.0.output."""
    names = [each.name for each in call.with_parents() if each.parent][::-1]
    return "".join(f"/{re.sub(r'^.*[.](?=[^.]*[^.0-9])', '', name)}" for name in names)
