"""Graph rewriting: patterns, the one driver that applies rules, and the rules that all users share.

A rule is a pattern and a short function, which builds what takes the place of the pattern's root:

    @rule(Op("Transpose", Op("Transpose", "x", name="first")))
    def merge_transposes(b: Builder, m: Match) -> Node: ...

    graph = rewrite(graph, [merge_transposes, *fold_rules(policy)])
"""

from graphrun.rewrite.driver import rewrite
from graphrun.rewrite.patterns import Op, Pattern
from graphrun.rewrite.rules import (
    Match,
    Replacement,
    Rule,
    changed,
    declined_rules,
    node_rule,
    only_if,
    rule,
)

__all__ = [
    "Match",
    "Op",
    "Pattern",
    "Replacement",
    "Rule",
    "changed",
    "declined_rules",
    "node_rule",
    "only_if",
    "rewrite",
    "rule",
]
