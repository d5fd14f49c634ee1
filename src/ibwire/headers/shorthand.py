"""Shorthand for long headers, so that each field takes one line, like a row of the specification's table."""

from __future__ import annotations

from functools import cache
from typing import Any, Protocol

from construct import BitsInteger, Bytes

from ibwire.codec.forms import AnyConstruct, Unsigned, UnsignedArray, infer_form
from ibwire.declare import field

# Hundreds of fields have the same few sizes.
_make_integer = cache(BitsInteger)


class Row(Protocol):
    def __call__(self, size: int | AnyConstruct, doc: str, wireshark: str = "", **options: Any) -> Any: ...


def make_field_factory(prefix: str, number_format: str = "") -> Row:
    """Return a function that declares fields whose Wireshark names start with `prefix`. Sizes are in bits.

    The default value is zero. Unless a format is given, here or with the name, tshark prints whole bytes of hex.
    """

    def row(size: int | AnyConstruct, doc: str, wireshark: str = "", **options: Any) -> Any:
        con = _make_integer(size) if isinstance(size, int) else size
        form, _ = infer_form(con)
        if wireshark and ":" not in wireshark and isinstance(form, Unsigned | UnsignedArray):
            bits = form.width if isinstance(form, UnsignedArray) else form.bits
            wireshark += ":" + (number_format or f"#0{2 + 2 * -(-bits // 8)}x")
        options.setdefault("default", 0 if isinstance(form, Unsigned) else form.value(bytes((form.bits or 0) // 8)))
        return field(con, doc, wireshark=wireshark and prefix + wireshark, **options)

    return row


# For fields that Wireshark lacks.
row = make_field_factory("")


def reserved_bits(bits: int) -> Any:
    return row(Bytes(bits // 8) if bits > 64 else bits, "Reserved")
