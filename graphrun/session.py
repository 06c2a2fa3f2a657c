"""The names under which graphrun 0.1 pickled a session and its options."""

import sys

from graphrun.compat.options import ExecutionMode, GraphOptimizationLevel, SessionOptions
from graphrun.compat.session import InferenceSession

__all__ = ["ExecutionMode", "GraphOptimizationLevel", "InferenceSession", "SessionOptions"]


class Loaded:
    """Such a pickle also holds a `graphrun.loaded.Loaded`, which the session then discards."""


sys.modules.setdefault("graphrun.loaded", sys.modules[__name__])
