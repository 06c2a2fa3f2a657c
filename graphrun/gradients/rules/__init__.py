"""The gradient of each op, by family. Importing a family registers its rules."""

from graphrun.gradients.rules import (  # noqa: F401
    activation,
    convolution,
    elementwise,
    indexing,
    linalg,
    pooling,
    reduction,
    resize,
    shape,
)
