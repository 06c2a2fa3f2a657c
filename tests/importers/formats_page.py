"""Writes the op tables of docs/formats.md: `python -m tests.importers.formats_page`."""

from importlib import import_module
from itertools import groupby
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "formats.md"
MARKER = "writes the rest of this page. -->\n"
TABLES = (
    "pytorch.ops",
    "tflite.ops",
    "tensorflow.ops",
    "keras.layers",
    "bigdl.layers",
    "samediff.ops",
)


def section(table):
    names = [*table.functions, *getattr(table, "aliases", ())]
    ops = sorted((name for name in names if not name.startswith("graphrun.")), key=str.lower)
    rows = (
        f"| {letter} | {' '.join(f'`{op}`' for op in members)} |\n"
        for letter, members in groupby(ops, lambda op: op[0].upper())
    )
    return f"\n### {table.system} ops\n\n| | {len(ops)} ops |\n|---|---|\n{''.join(rows)}"


def page():
    head = PAGE.read_text("utf-8").partition(MARKER)[0]
    tables = (import_module(f"graphrun.importers.{name}").TABLE for name in TABLES)
    return head + MARKER + "".join(map(section, tables))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
