"""The checks that `validate` runs: each node, the whole model, and a second model."""
