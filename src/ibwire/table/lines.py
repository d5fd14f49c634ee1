"""A line of text for each frame of a table, put together from cells: literal text, numbers and lists of words."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ibwire import bulk
from ibwire.codec.spec import BitRange
from ibwire.table.columns import Ints
from ibwire.table.groups import Dissections

_NUMBER_FORMAT = re.compile(r"(?P<hex>#x)|(?P<fill>0?)(?P<width>\d*)")
_MAX_DIGITS = 20
_NO_BITS = BitRange(0, 0, 0, 0)


class Texts:
    """Some strings in UTF-8, from which a cell's value picks one."""

    def __init__(self, texts: Iterable[str]) -> None:
        encoded = list(map(str.encode, texts))
        self.data, self.sizes = b"".join(encoded), np.fromiter(map(len, encoded), np.int64, len(encoded))
        self.longest = int(self.sizes.max(initial=0))


_NOTHING = Texts([""])


@dataclass(eq=False, slots=True)
class Cell:
    """A part of a line: the text `before`, and then a value. With no `source` it is that text alone."""

    before: str
    # Bits of the frame; or a value for each line that has this cell, where a negative one leaves the cell out.
    source: BitRange | Ints = _NO_BITS
    # The texts that the value picks from; or its format, which is `#x` or a decimal one such as `5` or `09`.
    form: Texts | str = _NOTHING


NEWLINE = Cell("\n")


def format_lines(frames: Dissections, layouts: Sequence[Sequence[Cell]]) -> memoryview:
    """Return a line for each frame, in UTF-8, given the cells for each kind of frame."""
    numbers = {cell: number for number, cell in enumerate(dict.fromkeys(chain.from_iterable(layouts)))}
    cells, which = _EncodedCells(list(numbers)), frames.kinds.which
    size, order, offsets = cells.column_size, list[int](), []
    for count, layout in zip(np.bincount(which).tolist(), layouts, strict=True):
        own = list(map(numbers.__getitem__, layout))
        size += count * sum(map(cells.sizes.__getitem__, own))
        offsets.append(len(order))
        order += [*own, -1]
    # Bytes that were copied in one go are quicker to read than those scattered over the batch.
    heads = frames.frames.octets(0, max(cell.source.stop for cell in numbers if isinstance(cell.source, BitRange)) or 1)
    out, layout_offsets = np.empty(size, np.uint8).data, np.array(offsets, np.int64).take(which)
    return out[: bulk.write_lines(out, heads.data, layout_offsets.data, np.array(order, np.int64).data, *cells.buffers)]


class _EncodedCells:
    """Cells as the `buffers` that `write_lines` takes, with bounds on the size of what they write."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        befores = Texts(cell.before + "0x" * (cell.form == "#x") for cell in cells)
        # The most bytes that each cell adds to a line, and those that columns of texts add to all of them.
        self.sizes, self.column_size = befores.sizes.tolist(), 0
        firsts, text_count = {befores: 0}, len(cells)
        columns: list[Ints] = [np.zeros(0, np.int64)]
        rows, value_count = [], 0
        for number, cell in enumerate(cells):
            source, form = cell.source, cell.form
            if isinstance(source, BitRange):
                place = -1, source.start, source.stop, source.shift, source.mask.bit_length()
            else:
                place, value_count = (value_count, 0, 0, 0, 0), value_count + len(source)
                columns.append(source)
            if isinstance(form, str):
                base, fill, width = _parse_number_format(form)
                rows.append((number, *place, base, fill, width, 0))
                self.sizes[number] += max(width, _MAX_DIGITS)
                continue
            if form not in firsts:
                firsts[form], text_count = text_count, text_count + len(form.sizes)
            rows.append((number, *place, 0, 0, 0, firsts[form]))
            if isinstance(source, BitRange):
                self.sizes[number] += form.longest
            elif form.longest:
                self.column_size += int(form.sizes.take(source).sum())
        self.buffers = (
            np.array(rows, np.int64).data,
            np.concatenate(columns, dtype=np.int64, casting="unsafe").data,
            b"".join(texts.data for texts in firsts),
            np.concatenate([[0], *(texts.sizes for texts in firsts)]).cumsum().data,
        )


def _parse_number_format(number_format: str) -> tuple[int, int, int]:
    """Return the base, the code of the fill character and the width."""
    if not (found := _NUMBER_FORMAT.fullmatch(number_format)):
        raise ValueError(f"a cell cannot have the format {number_format!r}")
    return 16 if found["hex"] else 10, ord(found["fill"] or " "), int(found["width"] or 0)
