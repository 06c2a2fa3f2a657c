"""Writes docs/onnxruntime-differences.md: `python -m tests.ops.differences_page`."""

from pathlib import Path

from tests.ops.onnxruntime_differences import DIFFERENCES

PAGE = Path(__file__).parents[2] / "docs" / "onnxruntime-differences.md"
INTRODUCTION = """\
# Where onnxruntime differs

graphrun follows the text of the ONNX standard, and NumPy where that is silent. In the cases below,
onnxruntime 1.32 gives another result on the CPU, even with its optimizations off, so
`graphrun validate` reports a difference.

For onnxruntime's own ops, in the domain `com.microsoft`, graphrun follows their documentation.
Each row is tested on a small example: graphrun must give the right value, and onnxruntime must
still not.

| Op | Difference |
|---|---|
"""


def page_text():
    rows = (
        "| {} | {} |\n".format(", ".join(entry.ops.split()), entry.reason.replace("|", r"\|"))
        for entry in DIFFERENCES
    )
    return INTRODUCTION + "".join(sorted(rows))


if __name__ == "__main__":
    PAGE.write_text(page_text(), encoding="utf-8")
