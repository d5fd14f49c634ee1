"""Shorthand for the long tables of the management plane, so that a field takes one line, as in the specification."""

from __future__ import annotations

from typing import Any, Protocol

from construct import BitsInteger, Bytes

from ibwire.codec.forms import AnyConstruct, Numbers, Unsigned, recognise
from ibwire.declare import field


class Row(Protocol):
    def __call__(self, size: int | AnyConstruct, doc: str, wireshark: str = "", **options: Any) -> Any: ...


def rows_under(prefix: str, number_format: str = "") -> Row:
    """Declares fields whose Wireshark names start with `prefix`. A size is in bits, and the default is zero.

    Unless a format is given, here or with the name, tshark prints such numbers in hex, in whole bytes.
    """

    def row(size: int | AnyConstruct, doc: str, wireshark: str = "", **options: Any) -> Any:
        con = BitsInteger(size) if isinstance(size, int) else size
        form, _ = recognise(con)
        if wireshark and ":" not in wireshark and isinstance(form, Unsigned | Numbers):
            bits = form.width if isinstance(form, Numbers) else form.bits
            wireshark += ":" + (number_format or f"#0{2 + 2 * -(-bits // 8)}x")
        options.setdefault("default", 0 if isinstance(form, Unsigned) else form.value(bytes((form.bits or 0) // 8)))
        return field(con, doc, wireshark=wireshark and prefix + wireshark, **options)

    return row


# For fields that Wireshark lacks.
row = rows_under("")


def unused(bits: int) -> Any:
    return row(Bytes(bits // 8) if bits > 64 else bits, "Reserved")
