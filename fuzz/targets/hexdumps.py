"""Text is packets or a `HexError` of one printable line, and ibwire reads back whatever it dumps."""

from collections.abc import Iterator
from random import Random

from ibwire.capture.hexdump import format_hex, read_hex
from ibwire.errors import HexError
from targets import samples


def promise(data: bytes) -> None:
    if data:
        assert read_hex("\n".join(format_hex(data[:80]))) == [data[:80]]
    try:
        packets = read_hex(data.decode(errors="surrogateescape"))  # as Python reads a command line
    except HexError as error:
        assert str(error).isprintable(), error
        return
    assert packets
    for packet in packets:
        assert packet
        assert read_hex(packet[:4096].hex()) == [packet[:4096]]


def seeds(draw: Random) -> Iterator[bytes]:
    for frame in draw.sample(samples.frames(draw), 3):
        yield from (text.encode() for text in _forms(frame[2:42]))


def _forms(data: bytes) -> list[str]:
    rows = [(at, data[at : at + 16]) for at in range(0, len(data), 16)]
    dump, array = "\n".join(format_hex(data)), ", ".join(f"{byte:#04x}" for byte in data)
    return [
        data.hex(),
        data.hex(":"),
        f"“{data.hex(' ', -2)}”",
        "".join(f"\\x{byte:02x}" for byte in data),
        f"packet = bytes({data!r})",
        f"static const unsigned char pkt1[{len(data)}] = {{ /* ........ */\n{array}\n}};",
        f"unsigned char a[] = {{{array}}}; // xxd -i\nunsigned int a_len = {len(data)};",
        f"```text\n$ tshark -x\nFrame ({len(data)} bytes):\n{dump}\nData ({len(data)} bytes):\n{dump}\n```",
        "12:00:00.1 IP a > b\n" + "".join(f"\t{at:#06x}:  {row.hex(' ', -2)}\n" for at, row in rows) * 2,
        "".join(f"> {at:06x} {row.hex(' ')}\n" for at, row in rows),
        f"00000000  {data[:16].hex(' ')}\n*\n00000040  41 42  |AB|\n00000042",
    ]
