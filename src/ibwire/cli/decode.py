"""`ibwire decode`"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import click

from ibwire.capture import verilog
from ibwire.capture.hex_packets import read_verilog, split_packets
from ibwire.capture.hexdump import (
    SIZE_LIMIT,
    clean_text,
    decode_text,
    format_hex,
    read_hex,
    read_lines,
    require_packets,
)
from ibwire.capture.limits import MAX_FOUND_PORTS
from ibwire.capture.overwriting import Origin, is_named_like_inputs
from ibwire.capture.recognition import parse_overrides
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.cli import options
from ibwire.cli.console import get_binary_stdout, make_style, print_json, print_lines
from ibwire.cli.render import SCHEMA_VERSION
from ibwire.cli.render.packet_details import format_packet_tree, packet_to_json
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.graph import LINKS
from ibwire.codec.registry import SPECS
from ibwire.errors import CaptureError, HexError
from ibwire.headers.icrc_mistakes import IcrcInput
from ibwire.headers.link_guessing import LINKS_TO_TRY, Guess, guess_link
from ibwire.headers.udp_ports import detect_roce_port
from ibwire.rtl import AxiStream
from ibwire.units import counted

_FRAME_GAP_NS = 1000
_MAX_BUS_WIDTH = 4096
# Returns the packets in a text, and the byte order if it was assumed.
_Parser = Callable[[str], tuple[list[bytes], str | None]]


@click.command()
@click.argument("words", nargs=-1, type=options.PATH, metavar="[HEX]...")
@click.option(
    "--link",
    metavar="LINK",
    shell_complete=options.complete_words(lambda: [*(name for name, edges in LINKS.items() if edges), *SPECS]),
    help="ethernet, infiniband, flow-control, ipoib, ip, linux-sll, linux-sll2, or the header that comes first, "
    "such as grh or bth. By default, the one that decodes best.",
)
@click.option("--lines", is_flag=True, help="Each line is one packet, whatever its lengths say.")
@click.option(
    "--byte-order",
    type=click.Choice(["big", "little"]),
    help="The hex is Verilog values, whose first byte is on the left (big) or on the right, as in AXI-Stream (little). "
    "By default, the order that decodes best.",
)
@click.option(
    "--memh",
    type=options.make_int_type(8, _MAX_BUS_WIDTH),
    metavar="BITS",
    help="The text is a $readmemh file of {tlast, tkeep, tdata}, and tdata has this many bits.",
)
@click.option("--icrc-input", is_flag=True, help="Also show the bytes that the ICRC covers, with their fields masked.")
@options.output("Write the packets to a capture, in place of showing them")
@options.overwrite
@options.hex_dump
@options.json_lines("packet")
@options.decode_as
@options.udp_ports
@options.link_rate
@options.color
def decode(**args: Any) -> None:
    """Show every field of bytes pasted as hex.

    Plain hex, with spaces, colons, 0x or \\x; Verilog literals; or a dump from xxd, hexdump -C, tcpdump or
    Wireshark. Give it as arguments, as the name of a text file, or on standard input.

    \b
    Examples:
      ibwire decode 01 0d 52 1b f9 c9
      tcpdump -r trace.pcap -c 1 -xx | ibwire decode
      ibwire decode "48'hc9f9_1b52_0d01"
    """
    if args["output"] and (args["as_json"] or args["hex_dump"] or args["icrc_input"]):
        raise click.UsageError("-o writes a capture and shows nothing; leave out --json, -x and --icrc-input")
    if args["memh"] and args["lines"]:
        raise click.UsageError("with --memh, tlast ends each packet; leave out --lines")
    links, protocols = [args["link"]] if args["link"] else LINKS_TO_TRY, parse_overrides(args["decode_as"].storage)
    args["udp_ports"] += args["decode_as"].udp_ports
    packets, assumed_order = _read_packets(args["words"], partial(_parse_text, args=args, links=links))
    guesses = _guess_links(packets, args["udp_ports"], links)
    if args["output"]:
        _write_capture(args["output"], [guess.packet for guess in guesses], args["words"], args["overwrites"])
        return
    for number, guess in enumerate(guesses, 1):
        packet = guess.packet._with_storage(protocols.get(guess.packet["bth.dest_qp"], protocols.get(None)))
        (_print_json if args["as_json"] else _print_tree)(number, guess._replace(packet=packet), assumed_order, args)


def _parse_text(text: str, args: dict[str, Any], links: Sequence[str]) -> tuple[list[bytes], str | None]:
    order, ports = args["byte_order"], args["udp_ports"]
    if width := args["memh"] or verilog.parse_memory_header(clean_text(text)):
        # AXI's own order comes first, since it wins a tie.
        buses = [AxiStream(width, byteorder=each) for each in ([order] if order else ("little", "big"))]
        read = {bus.byteorder: require_packets(list(map(bytes, bus._parse_memh(clean_text(text))))) for bus in buses}
        best = max(read, key=lambda each: guess_link(read[each][0], ports, links).evidence)
        return read[best], None if order else best
    group = None if args["lines"] else partial(split_packets, links=links, udp_ports=ports)
    if order or verilog.starts_with_literal(clean_text(text)):
        packets, found = read_verilog(text, group, order, links, ports)
        return packets, None if order else found
    return read_hex(text, group) if group else read_lines(text), None


def _write_capture(output: str, packets: Sequence[DecodedPacket], inputs: Sequence[str], overwrites: bool) -> None:
    records = (
        Record(number, (number - 1) * _FRAME_GAP_NS, bytes(packet), packet.wire_length, packet.link)
        for number, packet in enumerate(packets, 1)
    )
    sources = [sys.stdin.buffer] if inputs in ((), ("-",)) else inputs[:1]
    files = tuple(filter(os.path.isfile, inputs[:1]))
    write_records(
        get_binary_stdout("a capture") if output == "-" else output,
        records,
        inputs=sources,
        origin=Origin(files),
        overwrites=overwrites or not is_named_like_inputs(output, files),
    )


def _get_icrc_input(packet: DecodedPacket) -> bytes | None:
    return bytes(IcrcInput(packet)) if packet.icrc and packet.icrc.expected is not None else None


def _print_json(number: int, guess: Guess, assumed_order: str | None, args: dict[str, Any]) -> None:
    packet = guess.packet
    frame = {"number": number, "captured_length": packet.captured_length, "link": packet.link}
    frame |= {"link_assumed": not args["link"], **({"byte_order_assumed": assumed_order} if assumed_order else {})}
    result = {"schema": SCHEMA_VERSION, "frame": frame} | packet_to_json(packet)
    if args["icrc_input"]:
        result["icrc_input"] = covered.hex() if (covered := _get_icrc_input(packet)) else None
    print_json(result)


def _print_tree(number: int, guess: Guess, assumed_order: str | None, args: dict[str, Any]) -> None:
    packet, style = guess.packet, make_style(args["color"], args["link_rate"])
    title = f"{style.paint('title', f'Packet {number}')}: {counted(packet.captured_length, 'byte')}, link {packet.link}"
    if not args["link"]:
        title += f" (assumed: {guess.reason}; --link gives another)"
    if assumed_order:
        title += f", {assumed_order}-endian (assumed; --byte-order gives the other)"
    lines = [*[""] * (number > 1), title, *format_packet_tree(packet, style)]
    if args["hex_dump"]:
        lines += ["", *format_hex(bytes(packet))]
    if args["icrc_input"]:
        covered = _get_icrc_input(packet)
        size = counted(len(covered), "byte") if covered else "none, since its ICRC cannot be checked"
        lines += ["", f"{style.paint('title', 'ICRC input')}: {size}", *format_hex(covered or b"")]
    print_lines(lines)


def _guess_links(packets: list[bytes], udp_ports: tuple[int, ...], links: Sequence[str]) -> list[Guess]:
    """Decode each packet with the link type that fits best.

    If any packet has a good ICRC on some UDP port, that port is read as RoCE v2 in all of them.
    """
    guesses = [guess_link(data, udp_ports, links) for data in packets]
    if found := sorted({port for guess in guesses if (port := detect_roce_port(guess.packet)) is not None}):
        return [guess_link(data, (*udp_ports, *found[:MAX_FOUND_PORTS]), links) for data in packets]
    return guesses


def _read_packets(words: tuple[str, ...], parse: _Parser) -> tuple[list[bytes], str | None]:
    """Return the packets in the hex given as arguments, in a named file, or on standard input."""
    if words in ((), ("-",)):
        if sys.stdin is None:
            raise click.UsageError("give the hex as arguments, or on standard input")
        if sys.stdin.isatty():
            click.echo("Paste the hex, then press Ctrl-D.", err=True)
        return _read_hex_stream(sys.stdin.buffer, "standard input", parse)
    try:
        # If every argument was quoted to keep its spaces, each is one line of a dump.
        return parse(("\n" if all(" " in word for word in words) else " ").join(words))
    except HexError:
        if len(words) > 1 or not os.path.exists(words[0]):  # noqa: PTH110  # pathlib raises for a long name
            raise
    try:
        with Path(words[0]).open("rb") as file:
            return _read_hex_stream(file, words[0], parse)
    except OSError as error:
        raise HexError(f"{words[0]}: cannot read: {error.strerror}") from None


def _read_hex_stream(stream: BinaryIO, name: str, parse: _Parser) -> tuple[list[bytes], str | None]:
    data = stream.read(SIZE_LIMIT + 1)
    if len(data) > SIZE_LIMIT:
        raise HexError(f"{name}: more than {SIZE_LIMIT:,} bytes of text; for a capture file, use `ibwire dissect`")
    try:
        return parse(decode_text(data))
    except (HexError, CaptureError) as error:
        raise HexError(f"{name}: {error}") from None
