"""Reading a matrix across its layout, a few whole vectors at a time."""

from collections.abc import Callable

from graphrun.kernels.language import Span, Value, cpu, loop, spans
from graphrun.kernels.task import Access, Matrix, Range


def copy_block(
    source: Matrix, rows: Range, columns: Range, write: Callable[[Value, Span, Value], None]
) -> None:
    """Give `write` each row, span and vector of a block, in the order that is best to read."""
    if source.access != Access.TRANSPOSED:
        with loop(*rows) as row:
            for span in spans(*columns):
                write(row, span, source[row, span])
        return
    fours = rows.stop - rows.size % 4
    for span in spans(*columns):
        with loop(rows.start, fours, 4) as row:
            for at, vector in enumerate(_four_rows(source, row, span)):
                write(row + at, span, vector)
        with loop(fours, rows.stop) as row:
            write(row, span, source[row, span])


def _four_rows(source: Matrix, row: Value, span: Span) -> list[Value]:
    """Load four rows of a transposed matrix, by 4 x 4 transposes, which CPUs shuffle fastest."""
    lanes = cpu().lanes
    pieces = [(source.row(row) + at * source.column_stride).read(4) for at in span.indices()]
    a, b, c, d = (_joined(pieces[first::4]) for first in range(4))

    def mix(left: Value, right: Value, *pattern: int) -> Value:
        places = [at if at < 4 else at - 4 + lanes for at in pattern]
        return left.pick([group + at for group in range(0, lanes, 4) for at in places], right)

    low = mix(a, b, 0, 4, 1, 5), mix(c, d, 0, 4, 1, 5)
    high = mix(a, b, 2, 6, 3, 7), mix(c, d, 2, 6, 3, 7)
    return [mix(*pair, *half) for pair in (low, high) for half in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _joined(pieces: list[Value]) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    half = len(pieces) // 2
    return _joined(pieces[:half]).pick(range(4 * len(pieces)), _joined(pieces[half:]))
