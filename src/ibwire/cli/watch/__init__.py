"""`ibwire watch`"""

from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING

import click

from ibwire._startup import INTERRUPTED
from ibwire.analysis.bench import Bench
from ibwire.analysis.connections.selection import parse_terms
from ibwire.analysis.watch.recorder import Recorder
from ibwire.analysis.watch.saving import SAVED_NAME, Folder
from ibwire.analysis.watch.watcher import Watcher
from ibwire.capture.sniffer import CaptureOptions
from ibwire.cli import capturing, multi_file, options
from ibwire.cli.console import make_style
from ibwire.cli.tshark import DecodeAs
from ibwire.cli.watch.inputs import Input, open_input
from ibwire.cli.watch.output import Output, make_output
from ibwire.cli.watch.recording import Recording, recording_options
from ibwire.errors import CaptureError, UnknownNameError, require_unix
from ibwire.units import parse_seconds

if TYPE_CHECKING:
    from ibwire.cli.watch.metrics import Metrics

# Enough for a CM message in a mirror's tunnel.
_SNAP_LENGTH = 512
_LOOPBACK = "127.0.0.1"


def _parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 1 << 16):
        raise ValueError(f"{text!r} is not a port or an address; write it like 9464 or 0.0.0.0:9464")
    return host.strip("[]") or _LOOPBACK, int(port)


@click.command()
@click.argument("names", nargs=-1, type=options.PATH, metavar="FILE")
@capturing.interface_options(_SNAP_LENGTH)
@click.option(
    "--every",
    "every_ns",
    type=options.make_range_type(parse_seconds, "50ms", "3600s"),
    default="1s",
    metavar="TIME",
    help="Sum up the traffic this often. By default, 1s.",
)
@click.option("-q", "is_quiet", is_flag=True, help="Print no table or line for each interval.")
@options.json_lines("finding, interval and saved file, and for the final report")
@recording_options
@click.option(
    "--metrics",
    "metrics_address",
    type=options.ParsedType(_parse_address),
    metavar="[HOST:]PORT",
    help=f"Serve metrics for Prometheus here. By default, HOST is {_LOOPBACK}.",
)
@options.report_file("--metrics-file", "metrics_path", doc="Keep the metrics in this file, as node_exporter reads it.")
@options.connection("Watch only the connections")
@options.display_filter
@options.everything
@options.link_rate
@options.hosts
@options.lossless
@options.dut
@options.decode_as
@options.udp_ports
@options.color
def watch(
    names: tuple[str, ...],
    capture: CaptureOptions | None,
    every_ns: int,
    is_quiet: bool,
    as_json: bool,
    recording: Recording | None,
    metrics_address: tuple[str, int] | None,
    metrics_path: str | None,
    endpoints: tuple[str, ...],
    filter_text: str,
    everything: bool,
    link_rate: int | None,
    hosts: str | None,
    lossless: bool,
    dut: str | None,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
    color: str,
) -> int:
    """Analyse a capture while it is being taken, and print each finding once, as soon as it is certain.

    FILE is - for standard input, a file that is growing, or a directory or a quoted glob with a ring of files. With
    -i in its place, tcpdump or dumpcap does the capturing. Ctrl-C, SIGTERM or the end of a pipe prints the report of
    `analyze`. The exit status is 1 if anything is an error.

    \b
    Examples:
      ibwire watch -i eth1
      ibwire watch -i eth1 --save faults/ --on loss --metrics 9464 -q
      ibwire watch ring/
      ssh node7 tcpdump -i mlx5_0 -U -w - | ibwire watch -
    """
    require_unix("watch", "save a capture, and give it to `ibwire analyze`")
    options.check_dut(dut, lossless=lossless)
    source = _choose_source(names, capture)
    terms, window = parse_terms(endpoints), multi_file.parse_window(filter_text, None, None)
    decode_as = decode_as._replace(udp_ports=(*udp_ports, *decode_as.udp_ports))
    output = make_output(make_style(color), as_json=as_json, is_quiet=is_quiet)
    with ExitStack() as stack:
        stack.callback(output.flush)
        recorder, metrics = None, None
        if recording:
            recorder = Recorder(Folder(recording.folder, recording.disk_limit), recording.options, output.tell)
            stack.callback(recorder.finish)
        files = stack.enter_context(open_input(source, decode_as, output.tell, SAVED_NAME.search if recorder else None))
        bench, on_table = Bench(lossless, dut), recorder.add_table if recorder else None
        watcher = Watcher(
            files,
            link_rate,
            terms,
            window=window,
            hosts=hosts,
            bench=bench,
            is_live=files.is_live,
            has_writer=files.has_writer,
            on_table=on_table,
        )
        stack.enter_context(watcher)
        if metrics_address or metrics_path:
            from ibwire.cli.watch.metrics import Metrics

            metrics = Metrics(files, recorder, metrics_path, [*names, *filter(None, [hosts])])
            stack.enter_context(metrics.serve(*metrics_address) if metrics_address else nullcontext())
        stack.enter_context(capturing.stop_at_signal(lambda: files.stop(watcher)))
        damage = _show_updates(watcher, every_ns, files, recorder, metrics, output)
        report = watcher.report()
        if watcher.frames or not damage:
            output.show_report(report, files, everything=everything, is_selection=bool(endpoints))
    if damage:
        raise damage
    if endpoints and not report.connections:
        raise UnknownNameError(f"{files.name}: no connection has {' and '.join(endpoints)}")
    if (recorder and recorder.failures) or (metrics and metrics.has_failed):
        return 2
    return INTERRUPTED if files.is_cut_off else multi_file.get_exit_status(files, ok=report.ok)


def _show_updates(
    watcher: Watcher, every_ns: int, files: Input, recorder: Recorder | None, metrics: "Metrics | None", output: Output
) -> CaptureError | None:
    """Pass on each update until the input ends, and return the damage that ended it, if any."""
    files.start(watcher)
    output.flush()
    try:
        for update in watcher.updates(every_ns, lambda: bool(recorder and recorder.poll())):
            saved = recorder.add_update(update) if recorder else []
            if metrics:
                metrics.add_update(update)
            # Advice on a capture without RDMA would hide that there was no capture at all.
            if update.frames or not (update.is_last and watcher.error):
                output.show(update, saved, files)
    except CaptureError as error:
        return error
    return None


def _choose_source(names: tuple[str, ...], capture: CaptureOptions | None) -> str | CaptureOptions:
    if capture and names:
        raise click.UsageError(f"-i takes the place of a file, and a filter goes after -f: {names[0]!r} is too much")
    if names[1:]:
        raise click.UsageError("to follow a ring of files, name its directory, or put its glob in quotes")
    if not (capture or names):
        raise click.UsageError("give -i and an interface, - for standard input, or a file or directory to follow")
    return capture or names[0]
