"""`ibwire decode`"""

import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import click

from ibwire.capture.hex_packets import split_packets
from ibwire.capture.hexdump import SIZE_LIMIT, LineGrouper, format_hex, read_hex
from ibwire.capture.limits import MAX_FOUND_PORTS
from ibwire.capture.recognition import parse_overrides
from ibwire.cli import options
from ibwire.cli.console import make_style, print_json, print_lines
from ibwire.cli.render import SCHEMA_VERSION
from ibwire.cli.render.packet_details import format_packet_tree, packet_to_json
from ibwire.cli.tshark import DecodeAs
from ibwire.codec.graph import LINKS
from ibwire.codec.registry import SPECS
from ibwire.errors import HexError
from ibwire.headers.link_guessing import LINKS_TO_TRY, Guess, guess_link
from ibwire.headers.udp_ports import detect_roce_port
from ibwire.units import counted


@click.command()
@click.argument("words", nargs=-1, type=options.PATH, metavar="[HEX]...")
@click.option(
    "--link",
    metavar="LINK",
    shell_complete=options.complete_words(lambda: [*(name for name, edges in LINKS.items() if edges), *SPECS]),
    help="ethernet, infiniband, flow-control, ipoib, ip, linux-sll, linux-sll2, or the header that comes first, "
    "such as grh or bth. By default, the one that decodes best.",
)
@options.hex_dump
@options.json_lines("packet")
@options.decode_as
@options.udp_ports
@options.link_rate
@options.color
def decode(
    words: tuple[str, ...],
    link: str | None,
    hex_dump: bool,
    as_json: bool,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
    link_rate: int | None,
    color: str,
) -> None:
    """Show every field of bytes pasted as hex.

    Plain hex, with spaces, colons, 0x or \\x, or a dump from xxd, hexdump -C, tcpdump or Wireshark. Give it
    as arguments, as the name of a text file, or on standard input.

    \b
    Examples:
      ibwire decode 01 0d 52 1b f9 c9
      tcpdump -r trace.pcap -c 1 -xx | ibwire decode
    """
    style = make_style(color, link_rate)
    links, udp_ports = [link] if link else LINKS_TO_TRY, (*udp_ports, *decode_as.udp_ports)
    protocols = parse_overrides(decode_as.storage)
    packets = _read_packets(words, partial(split_packets, links=links, udp_ports=udp_ports))
    for number, (opaque, _, reason) in enumerate(_guess_links(packets, udp_ports, links), 1):
        packet = opaque._with_storage(protocols.get(opaque["bth.dest_qp"], protocols.get(None)))
        data = bytes(packet)
        if as_json:
            frame = {"number": number, "captured_length": len(data), "link": packet.link, "link_assumed": not link}
            print_json({"schema": SCHEMA_VERSION, "frame": frame} | packet_to_json(packet))
            continue
        assumed = f" (assumed: {reason}; --link gives another)" if not link else ""
        title = f"{style.paint('title', f'Packet {number}')}: {counted(len(data), 'byte')}, link {packet.link}{assumed}"
        print_lines(
            [
                *[""] * (number > 1),
                title,
                *format_packet_tree(packet, style),
                *(["", *format_hex(data)] if hex_dump else []),
            ]
        )


def _guess_links(packets: list[bytes], udp_ports: tuple[int, ...], links: Sequence[str]) -> list[Guess]:
    """Decode each packet with the link type that fits best.

    If any packet has a good ICRC on some UDP port, that port is read as RoCE v2 in all of them.
    """
    guesses = [guess_link(data, udp_ports, links) for data in packets]
    if found := sorted({port for guess in guesses if (port := detect_roce_port(guess.packet)) is not None}):
        return [guess_link(data, (*udp_ports, *found[:MAX_FOUND_PORTS]), links) for data in packets]
    return guesses


def _read_packets(words: tuple[str, ...], split: LineGrouper) -> list[bytes]:
    """Return the packets in the hex given as arguments, in a named file, or on standard input."""
    if words in ((), ("-",)):
        if sys.stdin is None:
            raise click.UsageError("give the hex as arguments, or on standard input")
        if sys.stdin.isatty():
            click.echo("Paste the hex, then press Ctrl-D.", err=True)
        return _read_hex_stream(sys.stdin.buffer, "standard input", split)
    try:
        # If every argument was quoted to keep its spaces, each is one line of a dump.
        return read_hex(("\n" if all(" " in word for word in words) else " ").join(words), split)
    except HexError:
        if len(words) > 1 or not os.path.exists(words[0]):  # noqa: PTH110  # pathlib raises for a long name
            raise
    try:
        with Path(words[0]).open("rb") as file:
            return _read_hex_stream(file, words[0], split)
    except OSError as error:
        raise HexError(f"{words[0]}: cannot read: {error.strerror}") from None


def _read_hex_stream(stream: BinaryIO, name: str, split: LineGrouper) -> list[bytes]:
    data = stream.read(SIZE_LIMIT + 1)
    if len(data) > SIZE_LIMIT:
        raise HexError(f"{name}: more than {SIZE_LIMIT:,} bytes of text; for a capture file, use `ibwire dissect`")
    text = data.decode(json.detect_encoding(data), "replace")
    if "\0" in text:
        raise HexError(f"{name}: this is not text; for a capture file, use `ibwire dissect`")
    try:
        return read_hex(text, split)
    except HexError as error:
        raise HexError(f"{name}: {error}") from None
