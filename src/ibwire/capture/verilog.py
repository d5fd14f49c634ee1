"""Parsing of Verilog's values: literals such as 64'hdead_beef, and the words of a `$readmemh` file.

A value is held as a string of bits, the most significant first, in which x is a bit that is unknown or undriven.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ibwire.errors import HexError

ByteOrder = Literal["big", "little"]

MAX_BITS = 1 << 20  # of one value
UNKNOWN_DIGITS = "x or z digits, which are bits that the simulator does not know or that nothing drives"

_UNKNOWN = dict.fromkeys(map(ord, "xXzZ?"))
_BITS = {
    "h": {ord(digit): f"{int(digit, 16):04b}" for digit in "0123456789abcdefABCDEF"} | dict.fromkeys(_UNKNOWN, "xxxx"),
    "b": {ord("0"): "0", ord("1"): "1"} | dict.fromkeys(_UNKNOWN, "x"),
}
_COMMENT = re.compile(r"//.*|/\*[\s\S]*?(?:\*/|(?P<unclosed>\Z))")
_LITERAL = r"(?P<size>\d[\d_]{0,9})?[ \t]*+'[sS]?(?P<base>[hbdoHBDO])[ \t]*+(?P<digits>[\w?]++)"
_TOKEN = re.compile(
    rf"""[\s,;]*+(?:
        {_LITERAL}
      | (?P<name>[\w .$\[\]:#@-]{{1,200}}+)<?=
      | (?P<brace>'?\{{|\}})
      | (?P<bare>[\w?]++)(?=[ \t]*+(?:\n|\Z))
      | (?P<other>.+) | \Z)""",
    re.VERBOSE | re.ASCII,
)
_SIDEBAND = re.compile(r"(keep|strb|last|valid|ready|user)\w*\s*(\[[^]]*\])?\s*$", re.IGNORECASE)
_ELEMENT = re.compile(r"(\w+)\s*\[\s*(\d{1,9})\s*\]\s*$")
_MEMORY_HEADER = re.compile(r"\s*// \{tlast, tkeep\[\d+:0\], tdata\[(\d{1,6}):0\]\}")


class Value(NamedTuple):
    line: int
    bits: str


def starts_with_literal(text: str) -> bool:
    """Return whether a text's first value is a literal. A dump's ASCII column may hold what looks like one."""
    tokens = _TOKEN.finditer(_remove_comments(text)) if "'" in text else ()
    first = next((token for token in tokens if not (token["name"] or token["brace"])), None)
    # Without a size, 'b and 'd may be plain hex in quotes.
    return bool(first and (first["size"] or first["base"] in ("h", "H")))


def _remove_comments(text: str) -> str:
    """Return the text with its line numbers intact. A comment that is not closed remains, to be refused."""
    return _COMMENT.sub(lambda found: found[0] if found.lastgroup else " " + "\n" * found[0].count("\n"), text)


def _parse_digits(line: int, digits: str, base: str = "h", size: int | None = None) -> Value:
    """Return a number's bits. As in Verilog, it is extended to `size` with zeros, or with x if it starts with that."""

    def refuse(problem: str) -> HexError:
        return HexError(f"line {line}: {digits[:48]!r}{'...' * (len(digits) > 48)} {problem}")

    if base not in _BITS:
        raise refuse("is decimal or octal; print it in hex, with %h")
    if not (bare := digits.replace("_", "")) or not _BITS[base].keys() >= set(map(ord, bare)):
        raise refuse(f"is not {'hex' if base == 'h' else 'binary'}")
    bits = bare.translate(_BITS[base])
    size = len(bits) if size is None else size
    if not 0 < size <= MAX_BITS:
        raise refuse(f"has {size:,} bits; a value has 1 to {MAX_BITS:,}")
    if "1" in bits[:-size] or len(bits[:-size].lstrip("0")) > 3:
        raise refuse(f"does not fit in {size} bits")
    return Value(line, bits[-size:].rjust(size, "x" if bits[0] == "x" else "0"))


def read_values(text: str, limit: int) -> Iterator[Value]:
    """Yield each literal, concatenation of literals, or line of bare hex digits. They may total `limit` bits."""
    text, line, counted, total = _remove_comments(text), 1, 0, 0
    # For each brace that is open: the parts of a concatenation, or None for an array, whose items are separate.
    braces: list[list[str] | None] = []
    # For each array that is assigned to: its first index and its latest.
    indexes: dict[str, tuple[int, int]] = {}
    for token in _TOKEN.finditer(text):
        if not token.lastgroup:
            break
        line += text.count("\n", counted, counted := token.start(token.lastgroup))
        value = None
        if token["name"] and _SIDEBAND.search(token["name"]):
            raise HexError(f"line {line}: {token['name'].strip()!r} is not data; give the values of tdata alone")
        if element := _ELEMENT.search(token["name"] or ""):
            index = int(element[2])
            first, latest = indexes.get(element[1], (index, index))
            if index not in (first, latest + 1):
                raise HexError(f"line {line}: index {index} follows {latest}; give an array's words in rising order")
            indexes[element[1]] = first, index
        if token["other"] or (token["brace"] == "}" and not braces):
            raise HexError(f"line {line}: {token[token.lastgroup][:48]!r} is not a Verilog literal, such as 16'h12b7")
        if token["brace"] == "}":
            value = Value(line, "".join(parts)) if (parts := braces.pop()) else None
        elif token["brace"]:
            braces.append([] if token["brace"] == "{" else None)
        elif not token["name"]:
            size = int(token["size"].replace("_", "")) if token["size"] else None
            value = _parse_digits(line, token["digits"] or token["bare"], (token["base"] or "h").lower(), size)
        if value and (total := total + len(value.bits)) > limit:
            raise HexError(f"line {line}: the values are over the limit of {limit >> 23} MiB; check their widths")
        if value and braces and braces[-1] is not None:
            braces[-1].append(value.bits)
        elif value:
            yield value
    if braces:
        raise HexError(f"line {line}: a brace is not closed")


def format_memory_header(width: int) -> str:
    """Return the comment that starts a `$readmemh` file of AXI-Stream beats with `width` bits of data."""
    return f"// {{tlast, tkeep[{width // 8 - 1}:0], tdata[{width - 1}:0]}}\n"


def parse_memory_header(text: str) -> int | None:
    """Return the bits of data in each beat, if the text starts with such a comment."""
    return int(found[1]) + 1 if (found := _MEMORY_HEADER.match(text)) else None


def read_memory(text: str, width: int) -> Iterator[Value]:
    """Yield the words of a `$readmemh` file, for a memory of `width` bits."""
    address = None
    for line, row in enumerate(_remove_comments(text).split("\n"), 1):
        for word in row.split():
            if not word.startswith("@"):
                address = (address or 0) + 1
                yield _parse_digits(line, word, size=width)
            elif "x" in (bits := _parse_digits(line, word[1:]).bits) or address not in (None, int(bits, 2)):
                raise HexError(f"line {line}: {word[:48]!r} is not the next address; the words must be consecutive")
            else:
                address = int(bits, 2)


def split_bytes(bits: str, byteorder: ByteOrder) -> list[str]:
    """Return the bits of each byte, in the order in which the bytes are sent."""
    lanes = [bits[at : at + 8] for at in range(0, len(bits), 8)]
    return lanes if byteorder == "big" else lanes[::-1]


def to_bytes(value: Value, byteorder: ByteOrder) -> bytes:
    """Return a value's bytes, without any at its end that are wholly unknown, as the unused ones of a last beat are."""
    line, bits = value
    if len(bits) % 8:
        raise HexError(f"line {line}: a value has {len(bits)} bits, which is no whole number of bytes")
    lanes = split_bytes(bits, byteorder)
    while lanes and lanes[-1] == "x" * 8:
        lanes.pop()
    if "x" in (known := "".join(lanes)):
        place = f"line {line}: byte {known.index('x') // 8} of a value"
        raise HexError(f"{place} has {UNKNOWN_DIGITS}. Only whole bytes at its end may; check the byte order")
    return int(known or "0", 2).to_bytes(len(lanes))
