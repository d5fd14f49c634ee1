"""`ibwire dissect`"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from ibwire.capture.analysis_fields import list_analysis_fields, select_analysis_fields
from ibwire.capture.file_sets import FileSet
from ibwire.capture.files import FrameReader, list_filter_names, parse_filter
from ibwire.capture.frames import Frame
from ibwire.capture.links import UNKNOWN
from ibwire.capture.overwriting import Origin
from ibwire.capture.record import Record
from ibwire.cli import capturing, multi_file, options, tshark
from ibwire.cli.console import make_style, print_lines, print_utf8, warn
from ibwire.cli.options import ParsedType
from ibwire.cli.reading import describe_no_match, map_first_frames, read_matching_frames
from ibwire.cli.render import listing
from ibwire.cli.render.field_lines import FieldLayout
from ibwire.cli.render.times import TimeColumn
from ibwire.cli.writing import Output, copy_table, write_matching
from ibwire.table.cluster import Cluster
from ibwire.units import counted

if TYPE_CHECKING:
    from ibwire.analysis.annotations.passes import FirstPass
    from ibwire.capture.sniffer import CaptureOptions
    from ibwire.filters import Filter


@click.command(cls=tshark.TsharkCommand)
@click.argument("names", nargs=-1, type=options.PATH, metavar="FILE...")
@click.option("-r", "read", type=options.PATH, metavar="FILE", help="The capture, as tshark takes it.")
@capturing.interface_options(default_snap_length=0)
@click.option("-V", "tree", is_flag=True, help="Show every field, with its meaning.")
@click.option(
    "-O",
    "only",
    type=ParsedType(tshark.parse_protocols),
    metavar="PROTOCOLS",
    help="Show the fields of these headers only, such as infiniband or bth,aeth.",
)
@options.hex_dump
@options.count
@options.display_filter
@click.option("-2", "two_passes", is_flag=True, help="Analyse the capture first, to mark resends and findings.")
@click.option(
    "-t",
    "time_format",
    type=click.Choice(["r", "d", "dd", "e", "a", "ad", "adoy", "u", "ud", "udoy"]),
    default="r",
    help="Times: since the first frame (r), the last (d), the last shown (dd) or 1970 (e); local (a) or UTC (u).",
)
@click.option(
    "-T",
    "output_format",
    type=tshark.OutputFormat(),
    help="With `fields`, print those named by -e. `json` and `ek` are tshark's layouts.",
)
@options.field_names
@click.option(
    "-E",
    "layout_options",
    multiple=True,
    metavar="OPTION=VALUE",
    help="How to print fields: header=y, separator=, quote=d, aggregator=/s, occurrence=f|l|a. Repeat it for more.",
)
@options.json_lines("frame")
@click.option(
    "-w", "output", type=options.PATH, metavar="OUT", help="Write the frames to this capture; do not list them."
)
@click.option(
    "-F", "file_format", type=click.Choice(["pcap", "pcapng"]), help="The format of OUT; by default, by its name."
)
@options.overwrite
@click.option("-P", "prints", is_flag=True, help="With -w, list the frames too.")
@click.option("-q", "is_quiet", is_flag=True, help="List no frames.")
@click.option(
    "-z",
    "statistics",
    type=ParsedType(tshark.parse_statistic),
    multiple=True,
    metavar="TABLE",
    help="End with a table: conv,ip or io,stat,0.001 or expert. Repeat it for more.",
)
@click.option("-l", "flushes", is_flag=True, help="Flush the output after each frame, and not only before waiting.")
@click.option("-n", is_flag=True, hidden=True, expose_value=False, help="tshark's; ibwire never looks names up.")
@options.decode_as
@options.udp_ports
@options.link_rate
@multi_file.scratch
@options.color
def dissect(
    names: tuple[str, ...],
    read: str | None,
    capture: CaptureOptions | None,
    tree: bool,
    only: frozenset[str] | None,
    hex_dump: bool,
    count: int | None,
    filter_text: str,
    two_passes: bool,
    time_format: str,
    output_format: str | None,
    fields: tuple[str, ...],
    layout_options: tuple[str, ...],
    as_json: bool,
    output: str | None,
    file_format: str | None,
    overwrites: bool,
    prints: bool,
    is_quiet: bool,
    statistics: tuple[tshark.Statistic, ...],
    flushes: bool,
    decode_as: tshark.DecodeAs,
    udp_ports: tuple[int, ...],
    link_rate: int | None,
    scratch: str | None,
    color: str,
) -> int:
    """Print a line for each packet of a capture. The short options are tshark's.

    FILE is pcap, pcapng or ERF, compressed or not; - is standard input. It may be a directory or a glob, and several
    are one capture. With -i in its place, Ctrl-C or -c ends the capture.

    \b
    Examples:
      ibwire dissect trace.pcap
      ibwire dissect -V -c 1 trace.pcap
      ibwire dissect -Y 'bth.dest_qp == 17 && aeth.kind == NAK' trace.pcap
      ibwire dissect -Y rdma.retransmission -w resends.pcapng trace.pcap
      ibwire dissect -T fields -e frame.number -e bth.psn trace.pcap
      ibwire dissect -q -z conv,ip -z expert trace.pcap
      ibwire dissect -i mlx5_0 -c 100 -w sample.pcapng
      ssh node7 tcpdump -i mlx5_0 -U -w - | ibwire dissect -
    """
    if names and read:
        raise click.UsageError(f"give the capture once, and a filter after -Y: {names[0]!r} is too much")
    if capture and (names or read):
        raise click.UsageError(
            f"-i takes the place of a file, and a filter goes after -f: {read or names[0]!r} is too much"
        )
    if not (names or read or capture):
        raise click.UsageError("give one capture file, - for standard input, or -i and an interface")
    tree, is_tshark_json = tree or only is not None, output_format in ("json", "ek")
    if (output_format == "fields" or layout_options) and not fields:
        raise click.UsageError("name the fields to print with -e, as in: -T fields -e bth.psn")
    if sum(map(bool, (fields or is_tshark_json, as_json, hex_dump or (tree and not is_tshark_json)))) > 1:
        raise click.UsageError("choose one of -T, --json, and -V or -x")
    prints = not is_quiet and (not output or prints or tree or hex_dump or as_json or bool(fields or output_format))
    if output == "-" and (prints or statistics):
        raise click.UsageError("-w - takes standard output, so nothing can be printed there")
    # With -r or -i there is one input, so OUT is not the first name of a glob that was meant for the inputs.
    origin, overwrites = Origin((read,) if read else names), overwrites or not names
    written = Output(output, file_format, origin, overwrites) if output else None
    try:
        layout = FieldLayout.parse(layout_options)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="-E") from None

    display_filter = parse_filter(filter_text)
    filters = [display_filter, *(parse_filter(text) for each in statistics for text in each.filters)]
    wanted = select_analysis_fields([*fields, *(name for each in filters for name in list_filter_names(each))])
    if capture and not count and (two_passes or wanted or statistics):
        raise click.UsageError(
            "this stores the capture to read it twice, so with -i it needs -c; `ibwire watch` analyses without end"
        )
    if capture:
        running = capturing.capture_input(capture._replace(max_frames=count))
        inputs = [click.get_current_context().with_resource(running)]
    else:
        inputs = multi_file.resolve_inputs([read] if read else names)
    files = multi_file.make_file_set(inputs, udp_ports, decode_as)
    # -V asks for every field, but should not make a look at the first frames wait, nor a pipe.
    shows_all = two_passes or bool(wanted) or (tree and not count and files.inputs[0].is_on_disk)
    if (shows_all and prints and not fields) or any(each.kind == "expert" for each in statistics):
        wanted = set(list_analysis_fields())
    first_pass = multi_file.run_first_pass(files, wanted, Cluster(scratch=scratch), link_rate)
    if statistics:
        multi_file.allow_second_pass(files, scratch)

    style, times, with_analysis = make_style(color, link_rate), TimeColumn(time_format), bool(wanted)
    if as_json or is_tshark_json:
        formatter = listing.make_json_formatter(
            output_format if is_tshark_json else None, fields, with_analysis=with_analysis
        )
    elif fields:
        formatter = listing.make_fields_formatter(fields, layout)
    elif tree or hex_dump:
        formatter = listing.make_detail_formatter(
            style, times, only, tree=tree, hex_dump=hex_dump, with_analysis=with_analysis
        )
    else:
        formatter = listing.make_summary_formatter(style, times, with_analysis=with_analysis)
    if prints or output or not statistics:
        printer = _Printer(formatter if prints else None, flushes=flushes)
        with multi_file.show_progress(files, prints=True):
            _list_frames(files, display_filter, count, printer, written)
    for statistic in statistics:
        print_lines(_make_table(statistic, files, count, first_pass))
    return multi_file.finish_reading(files)


class _Printer:
    """Prints the text of frames, between a formatter's heading and its ending. With no formatter it prints nothing."""

    def __init__(self, formatter: listing.Formatter | None, *, flushes: bool) -> None:
        self.formatter, self._flushes = formatter or listing.Formatter(lambda frame: ""), flushes
        self.is_silent = formatter is None
        self._has_started = self._has_frames = False

    def start(self) -> None:
        sys.stdout.write("" if self._has_started else self.formatter.heading)
        self._has_started = True

    def print(self, text: listing.Text) -> None:
        if isinstance(text, str):
            sys.stdout.write(self.formatter.separator * self._has_frames + text)
        else:
            print_utf8(text)
        self._has_frames = True
        if self._flushes:
            sys.stdout.flush()

    def finish(self) -> bool:
        """Print the ending, and return whether any frame matched."""
        sys.stdout.write(self.formatter.ending * self._has_started)
        return self._has_frames


def _list_frames(
    files: FileSet, display_filter: Filter | None, count: int | None, printer: _Printer, output: Output | None
) -> None:
    """Print the frames that match the filter among the first `count`, and write them to `output` if there is one."""
    formatter, written, unwritable = printer.formatter, 0, 0

    def select(reading: FrameReader) -> Iterator[Frame]:
        # Fail before the heading is printed if the file is not a capture.
        reading.reader.has_more()
        printer.start()
        yield from read_matching_frames(reading, display_filter)

    def format_file(reading: FrameReader) -> Iterator[listing.Text]:
        if not formatter.format_table:
            return map(formatter.format_frame, select(reading))
        reading.reader.has_more()
        printer.start()
        return filter(None, listing.format_in_batches(reading, formatter, display_filter))

    def make_record(frame: Frame) -> Record | None:
        nonlocal unwritable
        printer.start()
        printer.print(formatter.format_frame(frame))
        unwritable += frame.link == UNKNOWN
        return None if frame.link == UNKNOWN else frame._record

    try:
        if output:
            edit_table = copy_table if printer.is_silent else None
            written = write_matching(files, display_filter, count, output, make_record, edit_table)
            printer.start()
        else:
            for text in map_first_frames(files, count, format_file):
                printer.print(text)
    finally:
        has_matched = printer.finish() or written > 0
    if unwritable:
        warn(f"left out {counted(unwritable, 'frame')} of a link that ibwire cannot write")
    if display_filter and not has_matched and any(each.frames for each in files.files):
        warn(describe_no_match(files, display_filter))


def _make_table(
    statistic: tshark.Statistic, files: FileSet, count: int | None, first: FirstPass | None
) -> Iterator[str]:
    """Read the files again, and return the lines of one -z table. As in tshark, -Y does not apply to it."""
    from ibwire.analysis.stats.tshark import count_by_interval, count_conversations
    from ibwire.cli.render.tshark_tables import format_conversations, format_expert, format_io_counts
    from ibwire.table.pipeline import read_tables

    files.restart(files.inputs)
    tables, filters = map_first_frames(files, count, read_tables), list(map(parse_filter, statistic.filters))
    if isinstance(argument := statistic.argument, int):
        return format_io_counts(count_by_interval(tables, argument, filters), argument, statistic.filters)
    if statistic.kind == "conv":
        header, title = tshark.CONVERSATIONS[argument]
        return format_conversations(title, statistic.filters[0], count_conversations(tables, header, filters[0]))
    assert first
    return format_expert(first.list_findings(), argument, tables, filters[0], is_whole=not (filters[0] or count))
