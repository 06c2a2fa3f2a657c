"""One case's outputs from each runtime, and which of them are wrong."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from graphrun.concurrency import cached_property
from graphrun.ir import Node, Value
from graphrun.validation.case import downstream
from graphrun.validation.compare.distance import distance, is_surprising
from graphrun.validation.compare.sensitivity import Judge
from graphrun.validation.references import Failure
from graphrun.validation.references.process import Outcome
from graphrun.validation.references.runtimes import UNOPTIMIZED, Setting


@dataclass
class Comparison:
    """`run` takes a runtime's setting, or None for our compiled engine.

    `chained` holds the outputs of the runtime's node-by-node run, `differs` tells the nodes that
    are known to be faulty, and `unjudged` names the outputs that depend on a random node.
    """

    judge: Judge
    run: Callable[[Setting | None], Outcome]
    chained: Sequence[Value] = ()
    differs: Callable[[Node], bool] = lambda _: False
    unjudged: Mapping[str, Node] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._outcomes: dict[Setting | None, Outcome] = {}

    def outcome(self, setting: Setting | None) -> Outcome:
        """The outputs at that setting, from a run that is made once."""
        if setting not in self._outcomes:
            self._outcomes[setting] = self.run(setting)
        return self._outcomes[setting]

    @cached_property
    def faulty_sources(self) -> dict[int, Node]:
        """For each output that depends on a node that differs, that node."""
        graph = self.judge.case.graph
        sources = downstream(graph, self.differs)
        return {at: sources[name] for at, name in enumerate(graph.outputs) if name in sources}

    @cached_property
    def judged(self) -> list[int]:
        """The positions of the outputs that depend on no random node."""
        outputs = self.judge.case.graph.outputs
        return [at for at, name in enumerate(outputs) if name not in self.unjudged]

    def wrong(self, outputs: Sequence[Value], *also_right: Outcome) -> list[int]:
        """The positions of the outputs that rounding does not explain."""
        return [
            at
            for at in self.judged
            if not self.judge.accepts(at, outputs[at], self._references(at, also_right))
        ]

    def is_like_unoptimized(self, outcome: Outcome) -> bool:
        """Whether rounding explains the distance to our run or to the unoptimized one."""
        return not (isinstance(outcome, Failure) or self.wrong(outcome, self.outcome(UNOPTIMIZED)))

    def is_far(self, outputs: Sequence[Value]) -> bool:
        """Whether only amplified rounding could explain these outputs, if rounding does."""
        unoptimized = [self.outcome(UNOPTIMIZED)]
        return any(
            all(
                is_surprising(distance(reference, outputs[at]).largest, reference)
                for reference in self._references(at, unoptimized)
            )
            for at in self.judged
        )

    def _references(self, at: int, also_right: Sequence[Outcome]) -> list[Value]:
        """The values that count as right. Nodes that each agree may add up to another result."""
        trusts_chain = self.chained and not (at in self.faulty_sources or self.judge.tolerance)
        others = [self.chained] * bool(trusts_chain) + list(also_right)
        return [self.judge.ours[at], *(x[at] for x in others if not isinstance(x, Failure))]
