"""`-T fields` for a whole table. The text is that of `field_lines`."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ibwire.cli.render.field_lines import FieldLayout
from ibwire.cli.render.style import printable
from ibwire.codec import registry
from ibwire.codec.fields import Entry
from ibwire.table.columns import Array, Column
from ibwire.table.series import dtype_of, entry_of, series
from ibwire.table.table import Table

_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)


def field_lines(table: Table, names: Sequence[str], layout: FieldLayout) -> str:
    cells = [_cells(table, name, layout) for name in names]
    return (
        ""
        if not len(table)
        else pl.select(pl.concat_str(cells, separator=layout.separator).str.join("\n")).item() + "\n"
    )


def _cells(table: Table, name: str, layout: FieldLayout) -> pl.Expr:
    texts = [_text(column, name) for column in table.occurrences(name)] or [series(None, len(table), pl.String())]
    first = pl.coalesce(texts)
    if layout.occurrence == "a" and len(texts) > 1:
        cell = pl.when(first.is_not_null()).then(pl.concat_str(texts, separator=layout.aggregator, ignore_nulls=True))
    else:
        cell = pl.coalesce(texts[::-1]) if layout.occurrence == "l" else first  # type: ignore[assignment]
    if quote := layout.quote:
        return (pl.lit(quote) + cell.str.replace_all(quote, 2 * quote, literal=True) + pl.lit(quote)).fill_null("")
    return cell.fill_null("")


def _text(column: Column, name: str) -> pl.Series:
    entry, size = registry.lookup(name)[0], len(column.values)
    if not isinstance(entry, Entry):
        return series(Column(np.zeros(size, np.uint8), column.valid, [name]), size, pl.String())
    if column.dictionary is not None:
        return series(column, size, pl.String(), lambda value: printable(entry.text(value, name)))
    if entry.aliases.get(name, entry.number_format).endswith("x"):
        digits = _hex(column.values, entry.text(0, name))
        return digits if column.valid is None else digits.set(pl.Series(~column.valid), None)
    return series(column, size, dtype_of(entry_of(name).form)).cast(pl.String)


def _hex(values: Array, zero: str) -> pl.Series:
    """As wide as `zero`, the text of 0, and with its prefix."""
    width = len(zero.removeprefix("0x"))
    digits = _HEX_PAIRS[values.astype(">u8").view(np.uint8)].view(np.uint8).reshape(-1, 16)
    text = np.tile(np.frombuffer(zero.encode(), np.uint8), (len(values), 1))
    text[:, -width:] = digits[:, -width:]
    return pl.Series(text.view(f"S{len(zero)}")[:, 0]).cast(pl.String)
