"""`dissect -T fields` for a whole table at once, with Polars. The text is the same as `FieldLayout.line` gives."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ibwire.cli.render.field_lines import FieldLayout
from ibwire.codec import registry
from ibwire.codec.fields import NamedValue
from ibwire.style import escape_unprintable
from ibwire.table.columns import Column, Ints
from ibwire.table.dataframes import get_polars_dtype, lookup_field, to_series
from ibwire.table.table import Table

_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)


def format_field_lines(table: Table, names: Sequence[str], layout: FieldLayout) -> str:
    """Return the named fields of all the table's frames, a line for each."""
    if not len(table):
        return ""
    lines = pl.concat_str([_format_cells(table, name, layout) for name in names], separator=layout.separator)
    text: str = pl.select(lines.str.join("\n")).item()
    return text + "\n"


def _format_cells(table: Table, name: str, layout: FieldLayout) -> pl.Expr:
    """Return an expression for one field's cells, with its occurrences chosen, joined and quoted."""
    texts = [_format_column(column, name) for column in table.occurrences(name)] or [
        to_series(None, len(table), pl.String())
    ]
    first = pl.coalesce(texts)
    if layout.occurrence == "a" and len(texts) > 1:
        cell = pl.when(first.is_not_null()).then(pl.concat_str(texts, separator=layout.aggregator, ignore_nulls=True))
    else:
        cell = pl.coalesce(texts[::-1]) if layout.occurrence == "l" else first  # type: ignore[assignment]
    if quote := layout.quote:
        return (pl.lit(quote) + cell.str.replace_all(quote, 2 * quote, literal=True) + pl.lit(quote)).fill_null("")
    return cell.fill_null("")


def _format_column(column: Column, name: str) -> pl.Series:
    entry, size = registry.lookup(name)[0], len(column.values)
    if not isinstance(entry, NamedValue):
        return to_series(Column(np.zeros(size, np.uint8), column.valid, [name]), size, pl.String())
    if column.dictionary is not None:
        return to_series(column, size, pl.String(), lambda value: escape_unprintable(entry.text(value, name)))
    if entry.aliases.get(name, entry.number_format).endswith("x"):
        digits = _format_hex_column(column.values, entry.text(0, name))
        return digits if column.valid is None else digits.set(pl.Series(~column.valid), None)
    return to_series(column, size, get_polars_dtype(lookup_field(name).form)).cast(pl.String)


def _format_hex_column(values: Ints, zero: str) -> pl.Series:
    """Return the numbers as hex, with the width and prefix of `zero`, which is how 0 is written."""
    width = len(zero.removeprefix("0x"))
    digits = _HEX_PAIRS[values.astype(">u8").view(np.uint8)].view(np.uint8).reshape(-1, 16)
    text = np.tile(np.frombuffer(zero.encode(), np.uint8), (len(values), 1))
    text[:, -width:] = digits[:, -width:]
    return pl.Series(text.view(f"S{len(zero)}")[:, 0]).cast(pl.String)
