"""Rows of text, lined up."""

from collections.abc import Container, Iterator, Sequence

from ibwire.cli.render.style import Style


def aligned(rows: Sequence[Sequence[str]], style: Style, left: Container[int]) -> Iterator[str]:
    """The first row is the heading, and the columns other than `left` are numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        cells = (
            cell.ljust(width) if at in left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        line = "  ".join(cells).rstrip()
        yield line if number else style.paint("dim", line)
