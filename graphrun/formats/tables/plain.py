"""The quick way through a CSV file in which each line is one whole row: NumPy's parser."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from graphrun.formats.tables.layout import Layout
from graphrun.formats.tables.numbers import is_exact
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, DType

# Put into empty cells, which NumPy refuses. It is NaN as a number, and is taken out of text again.
_FILLER = "+nAn"


def read_plain(layout: Layout, dtypes: Mapping[str, DType | None]) -> dict[str, Tensor] | None:
    """A matrix for each input, or None if the file needs a closer look."""
    sheet = layout.sheet
    kinds = np.full(layout.width, "U1")  # The least that a spare column can be read as.
    for name, columns in layout.choice.items():
        kinds[columns] = "O" if dtypes[name] == STRING else "f8"
    if "f8" not in kinds or sheet.is_padded or len(layout.first.cells) != layout.width:
        return None
    has_commas = sheet.delimiter == ";" and "O" not in kinds and "." not in sheet.text
    edit = partial(_edited, delimiter=sheet.delimiter, has_decimal_commas=has_commas)
    table = _parsed(layout, kinds, str)
    is_edited = table is None and sheet.delimiter != " " and _FILLER not in sheet.text
    table = _parsed(layout, kinds, edit) if is_edited else table
    if table is None:
        return None
    tables = {name: _picked(table, columns) for name, columns in layout.choice.items()}
    for name, values in tables.items():
        if dtypes[name] != STRING and not is_exact(values, dtypes[name]):
            return None
        if dtypes[name] == STRING and is_edited:
            values.flat[:] = [text.replace(_FILLER, "") for text in values.flat]
    return tables


def _parsed(layout: Layout, kinds: Tensor, edit: Callable[[str], str]) -> Tensor | None:
    """A matrix if all columns are numbers, and else a record for each row."""
    sheet, start = layout.sheet, layout.first.start
    end = len(sheet.text)
    while sheet.text[end - 1] in ("\n", sheet.delimiter):  # Empty rows after the data.
        end -= 1
    end = sheet.text.find("\n", end) + 1 or len(sheet.text)
    is_uniform = (kinds == "f8").all()
    try:
        table = np.loadtxt(
            sheet.lines(start, end, edit),
            "f8" if is_uniform else [(str(at), kind) for at, kind in enumerate(kinds.tolist())],
            comments=None,
            delimiter=None if sheet.delimiter == " " else sheet.delimiter,
            quotechar='"',
            ndmin=2 if is_uniform else 1,
        )
    except (ValueError, TypeError):
        return None
    # NumPy passes over blank lines, and lets a stray quote swallow the lines after it.
    count = sheet.text.count("\n", start, end - 1) + 1
    return table if table.shape in ((count,), (count, layout.width)) else None


def _edited(lines: str, delimiter: str, has_decimal_commas: bool) -> str:
    lines = "\n" + lines.removesuffix("\n") + "\n"
    if f"\n{delimiter}" in lines:
        if re.search(f"\n[{re.escape(delimiter)}]+\n", lines):
            raise ValueError("an empty row needs a note")
        lines = lines.replace(f"\n{delimiter}", f"\n{_FILLER}{delimiter}")
    lines = lines.replace(f"{delimiter}\n", f"{delimiter}{_FILLER}\n")
    while delimiter * 2 in lines:
        lines = lines.replace(delimiter * 2, f"{delimiter}{_FILLER}{delimiter}")
    return lines[1:].replace(",", ".") if has_decimal_commas else lines[1:]


def _picked(table: Tensor, columns: list[int]) -> Tensor:
    if table.dtype.names:
        return np.stack([table[str(at)] for at in columns], axis=1)
    return table if columns == list(range(table.shape[1])) else table[:, columns]
