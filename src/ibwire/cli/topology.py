"""`ibwire topology`"""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import PurePath

import click

from ibwire.capture.files import File, FrameReader, open_frame_reader
from ibwire.capture.overwriting import Origin, is_named_like_inputs
from ibwire.capture.writer import write_file
from ibwire.cli import options
from ibwire.cli.console import format_json_line, get_binary_stdout, make_style, warn
from ibwire.cli.reading import check_stdin_named_once, open_with_progress, resolve_source
from ibwire.cli.render.topology import (
    format_fabric,
    format_fabric_json,
    format_ibnetdiscover,
    format_ibroute,
    format_route,
    route_to_json,
)
from ibwire.errors import CaptureError, Error
from ibwire.fabric import Fabric
from ibwire.fabric.discovery import Discovery
from ibwire.fabric.inputs import find_inputs
from ibwire.fabric.routes import parse_unicast_lid
from ibwire.style import Style
from ibwire.units import counted
from ibwire.values import LID

_FORMATS = ["text", "json", "dot", "svg", "png", "pdf", "ibnetdiscover", "ibroute"]
_FORMAT_BY_SUFFIX = {f".{output_format}": output_format for output_format in _FORMATS} | {
    ".txt": "text",
    ".gv": "dot",
    ".topo": "ibnetdiscover",
}


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Keep the collector off a fabric's millions of objects, which all live until the process ends."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.PATH, metavar="FILE...")
@click.option(
    "--route",
    "lids",
    nargs=2,
    type=options.ParsedType(parse_unicast_lid),
    metavar="LID LID",
    help="Show only this route, hop by hop.",
)
@options.output("Write to this file, such as fabric.svg", default="-")
@options.output_format(_FORMATS, stdout_format="text")
@options.overwrite
@options.as_json
@options.everything
@options.color
@_without_garbage_collection()
def topology(
    files: tuple[str, ...],
    as_json: bool,
    output_format: str | None,
    output: str,
    overwrites: bool,
    lids: tuple[LID, LID] | None,
    everything: bool,
    color: str,
) -> None:
    """Rebuild an InfiniBand fabric from its management traffic, and say what is the matter with it.

    Each FILE is a capture, what ibnetdiscover printed, or a directory or quoted glob of those from one tap. The
    texts are the starting point, and the captures follow in order of time. The format ibroute is the forwarding
    tables; PNG and PDF need Graphviz.

    \b
    Examples:
      ibwire topology sweep.pcap later.pcap
      ibwire topology sweep.pcap -o fabric.svg
      ibwire topology sweep.pcap --route 7 12
    """
    output_format = _choose_format(output_format, as_json, output)
    if lids and output_format not in ("text", "json"):
        raise click.UsageError(f"--route is shown as text or JSON, not as {output_format}")
    check_stdin_named_once(files)
    inputs, survey = find_inputs([resolve_source(file) for file in files], warn), Discovery()
    sources = [source for each in inputs for source in each.files]

    def open_source(source: File) -> AbstractContextManager[FrameReader]:
        return (
            open_with_progress(source, ())
            if len(sources) == 1 and isinstance(source, str)
            else open_frame_reader(source)
        )

    def write_report() -> None:
        fabric = survey.finish()
        style = make_style(color) if output == "-" else Style(color == "always")
        content: Iterable[str] | bytes
        if lids:
            route = fabric.route(*lids)
            content = (
                [format_json_line(route_to_json(route)).strip()]
                if output_format == "json"
                else format_route(route, style)
            )
        elif output_format == "text":
            content = format_fabric(fabric, style, names_files=len(sources) > 1, everything=everything)
        else:
            content = _render_fabric(fabric, output_format, everything)
        _write_output(content, output, sources, Origin(files), overwrites or not is_named_like_inputs(output, files))
        faults = sum(finding.severity != "info" for finding in fabric.findings)
        if faults and output_format not in ("text", "json"):
            warn(f"the fabric has {counted(faults, 'finding')} above info, which the text and the JSON list")

    try:
        survey.read(inputs, open_source, warn)
    except (CaptureError, KeyboardInterrupt) as error:
        # Report the frames read before the damage, or before Ctrl-C ended a live capture.
        if survey.mads and output == "-":
            survey.log_early_end(is_interrupt=isinstance(error, KeyboardInterrupt))
            write_report()
        raise
    write_report()


def _choose_format(output_format: str | None, as_json: bool, output: str) -> str:
    """Return the output format that --format, --json or the output's suffix asks for."""
    if as_json and output_format not in (None, "json"):
        raise click.UsageError(f"choose one of --json and --format {output_format}")
    output_format = (
        "json"
        if as_json
        else output_format or ("text" if output == "-" else _FORMAT_BY_SUFFIX.get(PurePath(output).suffix.lower()))
    )
    if not output_format:
        raise click.BadParameter(
            f"the name must end in {', '.join(_FORMAT_BY_SUFFIX)}, or give --format", param_hint="-o"
        )
    if output_format in ("png", "pdf") and output == "-":
        get_binary_stdout(output_format.upper())
    return output_format


def _render_fabric(fabric: Fabric, output_format: str, everything: bool) -> Iterable[str] | bytes:
    """Return the fabric in any format but text: as lines, or as bytes for PNG and PDF."""
    if output_format == "json":
        return [format_fabric_json(fabric)]
    if not fabric.vertices:
        raise Error(" ".join(["no fabric was found.", *(finding.message for finding in fabric.findings[:3])]))
    if output_format == "ibnetdiscover":
        return format_ibnetdiscover(fabric)
    if output_format == "ibroute":
        if not any(node.forwarding_table for node in fabric.subvertices):
            raise Error("no forwarding table was captured; a subnet manager's first sweep has them, and so has ibroute")
        return format_ibroute(fabric)

    from ibwire.cli.render import topology_diagram

    if output_format == "svg":
        return topology_diagram.format_svg(fabric, everything=everything)
    return (
        topology_diagram.format_dot(fabric)
        if output_format == "dot"
        else topology_diagram.draw_with_graphviz(fabric, output_format, everything=everything)
    )


def _write_output(
    content: Iterable[str] | bytes, output: str, sources: Iterable[File], origin: Origin, overwrites: bool
) -> None:
    chunks = [content] if isinstance(content, bytes) else (f"{line}\n".encode(errors="replace") for line in content)
    if output == "-":
        sys.stdout.buffer.writelines(chunks)
    else:
        write_file(output, chunks, inputs=sources, writes_capture=False, origin=origin, overwrites=overwrites)
