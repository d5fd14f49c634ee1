"""`ibwire rewrite`"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import click

from ibwire.capture import Record, write_records
from ibwire.capture.files import parsed
from ibwire.capture.frames import Frame
from ibwire.capture.links import UNKNOWN
from ibwire.capture.messages import name_of
from ibwire.cli import kinds, options
from ibwire.cli.console import complain, standard_output
from ibwire.cli.reading import captured, describe_no_match, matching, source_of, up_to_a_cut_end
from ibwire.codec.decoder import DecodedPacket
from ibwire.craft import assignments, conversion
from ibwire.craft.anonymizer import Anonymiser
from ibwire.craft.gateway import translator as gateway
from ibwire.craft.gateway.dropped import WORDS
from ibwire.craft.records import RecordBuilder, strip_record
from ibwire.errors import EncodeError
from ibwire.units import counted, parse_size

Step = Callable[[DecodedPacket], DecodedPacket | None]


@click.command()
@click.argument("file", metavar="IN", type=options.CAPTURE)
@click.argument("output", metavar="OUT", type=options.CAPTURE)
@options.display_filter
@options.count
@click.option("--unwrap", is_flag=True, help="Take each frame out of its mirror or overlay.")
@click.option(
    "--to",
    "target",
    type=click.Choice([*conversion.TARGETS, *gateway.TARGETS]),
    help="Move the transport onto this kind of link; for ethernet and ipoib, forward IP as a gateway does.",
)
@click.option(
    "--mtu",
    type=kinds.between(parse_size, "68"),
    metavar="SIZE",
    help="The largest IP packet that the gateway forwards. By default 2044 to ipoib, and any to ethernet.",
)
@click.option("--decrement-ttl", is_flag=True, help="The gateway takes one off the TTL or hop limit, as a router does.")
@click.option(
    "--set",
    "texts",
    multiple=True,
    metavar="FIELD=VALUE",
    shell_complete=kinds.offer_fields(then="="),
    help="Set a field; `auto` computes one afresh. Repeat it for more.",
)
@click.option("--repair", is_flag=True, help="Make bad CRCs and checksums good.")
@click.option("--anonymize", is_flag=True, help="Map addresses and keys, and zero all that is not known to be safe.")
@click.option(
    "--key", envvar="IBWIRE_KEY", metavar="SECRET", help="With --anonymize: repeat the mapping of another run."
)
@options.output_format(["pcap", "pcapng"], for_a_dash="pcap")
@options.udp_ports
def rewrite(
    file: str,
    output: str,
    filter_text: str,
    count: int | None,
    unwrap: bool,
    target: str | None,
    mtu: int | None,
    decrement_ttl: bool,
    texts: tuple[str, ...],
    repair: bool,
    anonymize: bool,
    key: str | None,
    form: str | None,
    udp_ports: tuple[int, ...],
) -> None:
    """Copy a capture: filtered, edited, converted or anonymised, in the order of the options below.

    A good CRC stays good, and a bad one bad. OUT is pcap, or pcapng by its name; .gz, .xz, .bz2 or .zst compresses it.
    For IN, - is standard input, and for OUT, standard output.

    \b
    Examples:
      ibwire rewrite mirror.pcap inner.pcapng --unwrap -Y 'bth.dest_qp == 17' --set bth.p_key=0x8001
      ibwire rewrite ipoib.pcap ethernet.pcap --to ethernet
      ibwire rewrite trace.pcap for-the-bug-report.pcap --anonymize
    """
    is_typed = click.get_current_context().get_parameter_source("key") is click.core.ParameterSource.COMMANDLINE
    if is_typed and not (anonymize and key):
        raise click.UsageError("--key takes a secret, and goes with --anonymize")
    translator = None
    if target in gateway.TARGETS:
        translator = gateway.Translator(target, mtu=mtu, decrement_ttl=decrement_ttl)
    elif mtu or decrement_ttl:
        raise click.UsageError("--mtu and --decrement-ttl go with --to ethernet or --to ipoib")
    wanted, setting = parsed(filter_text), assignments.Assignments(texts)
    warnings, dropped = list[str](), Counter[str]()
    asked: list[tuple[object, Step]] = [
        (unwrap, conversion.unwrap),
        (target, translator or _counting(conversion.Conversion(target or ""), dropped)),
        (texts, setting),
        (repair, assignments.repair),
        (anonymize, Anonymiser(os.fsencode(key) if key else os.urandom(32), map_vlans=target == "ethernet")),
    ]
    source, destination = source_of(file), standard_output("a capture") if output == "-" else output
    with captured(file, udp_ports, prints=output == "-") as reading:
        frames = up_to_a_cut_end(matching(reading, wanted, count), warnings)
        steps = [step for is_on, step in asked if is_on]
        records = _rewritten(name_of(source), frames, steps, dropped, RecordBuilder(repairs=repair))
        records, metadata = (map(strip_record, records), None) if anonymize else (records, reading.reader.metadata)
        written = write_records(
            destination, records, format=form, inputs=[source], metadata=metadata, warn=warnings.append
        )
        if wanted and not written and not dropped:
            warnings.append(describe_no_match(reading.count))
    if translator:
        dropped.update({WORDS[reason]: number for reason, number in translator.finish().items()})
    warnings += [f"left out {counted(number, 'frame')} {reason}" for reason, number in dropped.items()]
    warnings += [f"no frame has {name}, so it was not set" for name in sorted(setting.unused)]
    for warning in warnings:
        complain(f"warning: {warning}")


def _counting(convert: Step, dropped: Counter[str]) -> Step:
    def step(packet: DecodedPacket) -> DecodedPacket | None:
        if (moved := convert(packet)) is None:
            dropped["that have no BTH and no place on the other kind of link"] += 1
        return moved

    return step


def _rewritten(
    name: str, frames: Iterable[Frame], steps: Sequence[Step], dropped: Counter[str], builder: RecordBuilder
) -> Iterator[Record]:
    for frame in frames:
        if frame.link == UNKNOWN:
            dropped["of a link that ibwire cannot write"] += 1
            continue
        if not steps:
            yield frame._record
            continue
        packet: DecodedPacket | None = frame.packet
        try:
            for step in steps:
                packet = packet and step(packet)
        except EncodeError as error:
            raise EncodeError(f"{name}: frame {frame.number}: {error}") from None
        if packet is not None:
            yield builder.build(frame, packet)
