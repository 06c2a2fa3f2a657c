"""Rows and columns, as inputs and as outputs."""
