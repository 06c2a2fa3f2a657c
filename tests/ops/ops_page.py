"""Writes docs/ops.md: `python -m tests.ops.ops_page`."""

from pathlib import Path

from graphrun.cli import catalog
from graphrun.ops.plugins import is_built_in

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
HEAD = """# Ops

`graphrun ops` prints this table, and `graphrun ops NAME` explains one op.
<!-- A script writes this page: see CONTRIBUTING.md. -->

| Column | Meaning |
|---|---|
| Versions | The opsets at which the op was added or changed. graphrun runs each of them. |
| Lowering | Whether the op can be exported as standard ONNX ops. A `standard` op already is one. |
| Kernel | Whether the op has its own machine code. If not, it is split up, or runs in NumPy. |

"""


def page():
    rows = [entry.row for entry in catalog.entries() if is_built_in(entry.definition)]
    lines = (f"| {' | '.join(row)} |\n" for row in (catalog.COLUMNS, ["---"] * 4, *rows))
    return HEAD + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
