"""`ibwire rewrite`"""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import click

from ibwire.capture.analysis_fields import list_analysis_fields
from ibwire.capture.files import list_filter_names, parse_filter
from ibwire.capture.frames import Frame
from ibwire.capture.links import UNKNOWN
from ibwire.capture.overwriting import Origin
from ibwire.capture.record import Record
from ibwire.capture.writer import split_suffixes
from ibwire.cli import multi_file, options
from ibwire.cli.console import warn
from ibwire.cli.reading import describe_no_match
from ibwire.cli.render.annotations import Commenter
from ibwire.cli.tshark import DecodeAs
from ibwire.cli.writing import Output, write_matching
from ibwire.codec.decoder import DecodedPacket
from ibwire.craft import conversion, editing
from ibwire.craft.anonymizer import Anonymizer
from ibwire.craft.editing import RecordBuilder, strip_record
from ibwire.craft.gateway import translator as gateway
from ibwire.craft.gateway.datagrams import DROP_REASON_TEXT
from ibwire.errors import EncodeError
from ibwire.table.cluster import Cluster
from ibwire.units import counted, parse_size

if TYPE_CHECKING:
    from ibwire.craft.table_editing import TableEditor

Step = Callable[[DecodedPacket], DecodedPacket | None]


@click.command()
@click.argument("file", metavar="IN", type=options.PATH)
@click.argument("output", metavar="OUT", type=options.PATH)
@options.display_filter
@options.count
@click.option("--unwrap", is_flag=True, help="Take each frame out of its mirror or overlay.")
@click.option(
    "--to",
    "target",
    type=click.Choice([*conversion.TARGET_LINKS, *gateway.TARGET_LINKS]),
    help="Move the transport onto this kind of link; for ethernet and ipoib, forward IP as a gateway does.",
)
@click.option(
    "--mtu",
    type=options.make_range_type(parse_size, "68"),
    metavar="SIZE",
    help="The largest IP packet that the gateway forwards. By default 2044 to ipoib, and any to ethernet.",
)
@click.option("--decrement-ttl", is_flag=True, help="The gateway takes one off the TTL or hop limit, as a router does.")
@click.option(
    "--set",
    "assignment_texts",
    multiple=True,
    metavar="FIELD=VALUE",
    shell_complete=options.complete_fields(suffix="="),
    help="Set a field; `auto` computes one afresh. Repeat it for more.",
)
@click.option("--repair", is_flag=True, help="Make bad CRCs and checksums good.")
@click.option("--anonymize", is_flag=True, help="Map addresses and keys, and zero all that is not known to be safe.")
@click.option(
    "--key", envvar="IBWIRE_KEY", metavar="SECRET", help="With --anonymize: repeat the mapping of another run."
)
@click.option("--annotate", is_flag=True, help="Add findings and resends as pcapng comments, for Wireshark to show.")
@options.output_format(["pcap", "pcapng"], stdout_format="pcap")
@options.overwrite
@options.decode_as
@options.udp_ports
@multi_file.scratch
def rewrite(
    file: str,
    output: str,
    filter_text: str,
    count: int | None,
    unwrap: bool,
    target: str | None,
    mtu: int | None,
    decrement_ttl: bool,
    assignment_texts: tuple[str, ...],
    repair: bool,
    anonymize: bool,
    key: str | None,
    annotate: bool,
    output_format: str | None,
    overwrites: bool,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
    scratch: str | None,
) -> int:
    """Copy a capture: filtered, edited, converted or anonymised, in the order of the options below.

    A good CRC stays good, and a bad one bad. OUT is pcap, or pcapng by its name; .gz, .xz, .bz2 or .zst compresses it.
    IN may be a directory or a quoted glob. For IN, - is standard input, and for OUT, standard output.

    \b
    Examples:
      ibwire rewrite mirror.pcap inner.pcapng --unwrap -Y 'bth.dest_qp == 17' --set bth.p_key=0x8001
      ibwire rewrite ipoib.pcap ethernet.pcap --to ethernet
      ibwire rewrite trace.pcap for-the-bug-report.pcap --anonymize
      ibwire rewrite trace.pcap evidence.pcapng -Y 'finding.code == "nak.rnr"' --annotate
    """
    is_key_on_command_line = (
        click.get_current_context().get_parameter_source("key") is click.core.ParameterSource.COMMANDLINE
    )
    if is_key_on_command_line and not (anonymize and key):
        raise click.UsageError("--key takes a secret, and goes with --anonymize")
    translator = None
    if target in gateway.TARGET_LINKS:
        translator = gateway.Translator(target, mtu=mtu, decrement_ttl=decrement_ttl)
    elif mtu or decrement_ttl:
        raise click.UsageError("--mtu and --decrement-ttl go with --to ethernet or --to ipoib")
    display_filter, assign = parse_filter(filter_text), editing.FieldSetter(assignment_texts)
    warnings, dropped = list[str](), Counter[str]()
    anonymizer = Anonymizer(os.fsencode(key) if key else os.urandom(32), map_vlans=target == "ethernet")
    all_steps: list[tuple[object, Step]] = [
        (unwrap, conversion.decapsulate),
        (target, translator or _count_dropped(conversion.LinkConverter(target or ""), dropped)),
        (assignment_texts, assign),
        (repair, editing.repair_checksums),
        (anonymize, anonymizer),
    ]
    if annotate and (output_format or split_suffixes(output)[0].lstrip(".")) in ("pcap", "cap"):
        raise click.UsageError("--annotate writes comments, which only pcapng can hold: name the output .pcapng")
    files = multi_file.make_file_set(multi_file.resolve_inputs([file]), udp_ports, decode_as)
    first_pass = multi_file.run_first_pass(
        files, [*list_filter_names(display_filter), *list_analysis_fields() * annotate], Cluster(scratch=scratch)
    )
    steps, builder = [step for is_enabled, step in all_steps if is_enabled], RecordBuilder(repairs=repair)
    # A finding's message names hosts, and a file's name may.
    commenter = None
    if first_pass and annotate:
        commenter = Commenter(
            () if anonymize else first_pass.list_findings(), names_files=bool(files.inputs[1:]) and not anonymize
        )

    def make_record(frame: Frame) -> Record | None:
        if not (built := _rewrite_frame(frame, steps, dropped, builder)):
            return None
        record = strip_record(built) if anonymize else built
        return record._replace(comment=commenter.make_comment(frame, record.comment)) if commenter else record

    @cache
    def get_table_editor() -> "TableEditor":
        from ibwire.craft.table_editing import TableEditor

        return TableEditor(assign if assignment_texts else None, anonymizer if anonymize else None, repairs=repair)

    # Only edits that move no byte and add no comment are made to whole tables.
    edit_table = None if unwrap or target or annotate else lambda table: get_table_editor()(table)
    capture = Output(output, "pcapng" if annotate else output_format, Origin((file,), anonymize), overwrites)
    with multi_file.show_progress(files, prints=output == "-"):
        written = write_matching(files, display_filter, count, capture, make_record, edit_table)
    if display_filter and not written and not dropped:
        warnings.append(describe_no_match(files, display_filter))
    if translator:
        dropped.update({DROP_REASON_TEXT[reason]: number for reason, number in translator.finish().items()})
    warnings += [f"left out {counted(number, 'frame')} {reason}" for reason, number in dropped.items()]
    warnings += [f"no frame has {name}, so it was not set" for name in sorted(assign.unused)]
    for warning in warnings:
        warn(warning)
    return multi_file.finish_reading(files)


def _count_dropped(convert: Step, dropped: Counter[str]) -> Step:
    """Wrap a link conversion so that it counts the packets that it drops."""

    def step(packet: DecodedPacket) -> DecodedPacket | None:
        if (converted := convert(packet)) is None:
            dropped["that have no BTH and no place on the other kind of link"] += 1
        return converted

    return step


def _rewrite_frame(frame: Frame, steps: Sequence[Step], dropped: Counter[str], builder: RecordBuilder) -> Record | None:
    """Return a frame's record after all the steps, or None if a step drops its packet by returning None."""
    if frame.link == UNKNOWN:
        dropped["of a link that ibwire cannot write"] += 1
        return None
    if not steps:
        return frame._record
    packet: DecodedPacket | None = frame.packet
    try:
        for step in steps:
            packet = packet and step(packet)
    except EncodeError as error:
        raise EncodeError(f"{frame._file}: frame {frame.number}: {error}") from None
    return None if packet is None else builder.build(frame, packet)
