"""What is known of values before the graph runs: dtypes, shapes, and which are constant."""

from graphrun.inference.scope import Scope, builder_for, inferred

__all__ = ["Scope", "builder_for", "inferred"]
