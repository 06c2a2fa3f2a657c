"""LiteRT on the .tflite file that a model was imported from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from graphrun.errors import GraphrunError, require
from graphrun.ir import Value
from graphrun.model.contents import ModelContents
from graphrun.validation.case import Case
from graphrun.validation.references import Failure
from graphrun.validation.references.expected import Expected
from graphrun.validation.references.layouts import in_our_layout
from graphrun.validation.references.process import PATIENCE, RuntimeProcess
from graphrun.validation.references.runtimes import LITERT, OPTIMIZED, UNOPTIMIZED

# What the importer appends to the name of a tensor whose channels it has moved.
_MOVED = "/transposed"


class LiteRT(Expected):
    """LiteRT's tensors as expected values. Its kernels differ, so each op may be a step off."""

    steps = 1

    def __init__(self, process: RuntimeProcess, path: str) -> None:
        super().__init__("LiteRT", lambda _: None)
        self._process, self._path = process, path

    def values(self, case: Case) -> Mapping[str, Value]:
        """Every tensor or, where only XNNPACK runs an op and so none is kept, the outputs."""
        for setting in (UNOPTIMIZED, OPTIMIZED):
            outcome = self._process.run(self._path, case.feeds, setting)
            self.name = f"LiteRT {self._process.version}"
            if not isinstance(outcome, Failure):
                break
        if isinstance(outcome, Failure):
            raise GraphrunError(f"LiteRT {outcome}. There is nothing to compare with.")
        [tensors], made = outcome, case.graph.producers
        same = {name: value for name, value in tensors.items() if name in made}
        moved = {f"{name}{_MOVED}": x for name, x in tensors.items() if name not in made}
        moved = {name: value for name, value in moved.items() if name in made}
        if not moved:
            return same
        # One whose axes were reordered in another way does not fit, and is left out.
        fitted, rearranged = in_our_layout(case, same | moved)
        return same | {name: fitted[name] for name in rearranged if name in moved}


@contextmanager
def litert(source: ModelContents, patience: float | None) -> Iterator[LiteRT]:
    """Start LiteRT on the .tflite file that the model came from."""
    require(
        source.program.producer_name == "TFLite" and source.origin,
        "LiteRT runs only .tflite files. Name the file itself as the model.",
    )
    with RuntimeProcess(LITERT, patience or PATIENCE) as process:
        yield LiteRT(process, source.origin)
