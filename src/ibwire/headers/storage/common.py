"""What the storage headers share: shorthand for their fields, and the bindings from a SEND."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache, partial
from typing import Any

from construct import Bytes, BytesInteger, this

from ibwire.codec.spec import Heuristic
from ibwire.declare import Header, Key, Memory, bind, field, header, view
from ibwire.headers.extensions import IETH, ImmDt
from ibwire.headers.opcodes import Opcode
from ibwire.headers.shorthand import make_field_factory
from ibwire.headers.transport import BTH

# The packets that begin a message, and the last of their transport headers.
FIRST_SENDS: dict[Opcode, type[Header]] = {
    Opcode.RC_SEND_FIRST: BTH,
    Opcode.RC_SEND_ONLY: BTH,
    Opcode.RC_SEND_ONLY_WITH_IMMEDIATE: ImmDt,
    Opcode.RC_SEND_ONLY_WITH_INVALIDATE: IETH,
}

# As in a RETH, so that the anonymiser maps both alike.
ADDRESS: dict[str, Any] = {"identifies": Memory(), "hex": True}
R_KEY: dict[str, Any] = {"identifies": Key(), "hex": True}
# What ties a reply to its command.
TAG: dict[str, Any] = {"per_run": True, "hex": True}

# tshark prints these in whole bytes of hex, and in decimal.
hexadecimal, decimal = make_field_factory(""), make_field_factory("", "d")


def make_declarer(protocol: str) -> Callable[..., Callable[[Any], Any]]:
    """Return `header` for the headers of one protocol."""
    return partial(header, safe=True, _protocol=protocol)


@cache
def little(bits: int) -> Any:
    return BytesInteger(bits // 8, swapped=True)


def xdr_length(wireshark: str = "") -> Any:
    """Declare the `length` of XDR's opaque data or string."""
    return decimal(32, "Bytes in what follows", wireshark, default=None)


def xdr_padding() -> Any:
    return field(Bytes(-this.length % 4), "Fills the last word", default=None, quiet=True)


def bit_view(word: Any, shift: int, bits: int, doc: str, wireshark: str = "", **options: Any) -> Any:
    """Declare some bits of a field."""
    return view(word >> shift & (1 << bits) - 1, bits, doc, wireshark=wireshark, **options)


def name_code(names: type[IntEnum], code: int, noun: str) -> str:
    """Return the name of a code, or the noun and its number if it has none."""
    return names(code).name if code in names._value2member_map_ else f"{noun} {code:#x}"


def if_fields(test: Callable[..., int], *fields: str) -> Heuristic:
    """Return a heuristic that gives `test` the values of these fields."""
    return Heuristic(lambda _data, _start, _end, *values: test(*values), fields)


def bind_sends(protocol: str, *chain: type[Header], **options: Any) -> None:
    """Declare that the messages of a protocol start with these headers."""
    for opcode, parent in FIRST_SENDS.items():
        bind(parent, *chain, after={"bth.opcode": opcode}, _protocol=protocol, **options)


def join_summaries(headers: Iterable[Header]) -> str:
    return " ".join(filter(None, (each.summary() for each in headers)))


class StorageHeader(Header):
    """A header that adds nothing to the summary line unless it says so."""

    def summary(self) -> str:
        return ""


def format_buffer(address: int, key: int, length: int) -> str:
    return f"va={address:#x} r_key={key:#x} length={length}"
