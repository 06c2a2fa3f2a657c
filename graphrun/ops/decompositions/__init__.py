"""Ops built from simpler ones, for export, the gradients and the compiler alike.

Each is attached to its op by `@op.lowering`. A custom op has its own beside it.
"""
