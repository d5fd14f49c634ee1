"""`ibwire topology`"""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import PurePath

import click

from ibwire.capture import atomic_output
from ibwire.capture.files import File, Reading, reading_of
from ibwire.cli import kinds, options
from ibwire.cli.console import complain, json_line, standard_output, style_for
from ibwire.cli.reading import captured, source_of
from ibwire.cli.render.fabric.as_json import fabric_json, route_json
from ibwire.cli.render.fabric.diags import ibnetdiscover_text, ibroute_text
from ibwire.cli.render.fabric.text import fabric_text, route_text
from ibwire.cli.render.style import Style
from ibwire.errors import CaptureError, Error
from ibwire.fabric import Fabric
from ibwire.fabric.routes import unicast_lid
from ibwire.fabric.survey import Survey
from ibwire.units import counted
from ibwire.values import LID

_FORMATS = ["text", "json", "dot", "svg", "png", "pdf", "ibnetdiscover", "ibroute"]
_SUFFIXES = {f".{form}": form for form in _FORMATS} | {".txt": "text", ".gv": "dot", ".topo": "ibnetdiscover"}


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.CAPTURE, metavar="FILE...")
@click.option(
    "--route",
    "lids",
    nargs=2,
    type=kinds.Parsed(unicast_lid),
    metavar="LID LID",
    help="Show only this route, hop by hop.",
)
@options.output("Write to this file, such as fabric.svg", default="-")
@options.output_format(_FORMATS, for_a_dash="text")
@options.as_json
@options.everything
@options.colour
def topology(
    files: tuple[str, ...],
    as_json: bool,
    form: str | None,
    output: str,
    lids: tuple[LID, LID] | None,
    everything: bool,
    colour: str,
) -> None:
    """Rebuild an InfiniBand fabric from its management traffic, and say what is the matter with it.

    Each FILE is a capture or what ibnetdiscover printed. Those texts are the starting point, and the captures
    follow in order of time. The format ibroute is the forwarding tables; PNG and PDF need Graphviz.

    \b
    Examples:
      ibwire topology sweep.pcap later.pcap
      ibwire topology sweep.pcap -o fabric.svg
      ibwire topology sweep.pcap --route 7 12
    """
    form = _format(form, as_json, output)
    if lids and form not in ("text", "json"):
        raise click.UsageError(f"--route is shown as text or JSON, not as {form}")
    if files.count("-") > 1:
        raise click.UsageError("standard input can be read only once")
    sources, survey = [source_of(file) for file in files], Survey()

    def with_progress(source: File) -> AbstractContextManager[Reading]:
        return captured(source, ()) if len(files) == 1 and isinstance(source, str) else reading_of(source)

    def show() -> None:
        fabric = survey.finish()
        style = style_for(colour) if output == "-" or colour == "always" else Style()
        content: Iterable[str] | bytes
        if lids:
            route = fabric.route(*lids)
            content = [json_line(route_json(route)).strip()] if form == "json" else route_text(route, style)
        elif form == "text":
            content = fabric_text(fabric, style, names_files=len(files) > 1, everything=everything)
        else:
            content = _rendered(fabric, form, everything)
        _write(content, output, sources)
        faults = sum(finding.severity != "info" for finding in fabric.findings)
        if faults and form not in ("text", "json"):
            complain(
                f"warning: the fabric has {counted(faults, 'finding')} above info, which the text and the JSON list"
            )

    try:
        survey.read(sources, with_progress, lambda cut: complain(f"warning: {cut}"))
    except (CaptureError, KeyboardInterrupt) as error:
        # The frames before the damage still count, and Ctrl-C is how a live capture ends.
        if survey.mads and output == "-":
            survey.skip(
                f"the rest of the input, after {'damage' if isinstance(error, CaptureError) else 'an interrupt'}"
            )
            show()
        raise
    show()


def _format(form: str | None, as_json: bool, output: str) -> str:
    if as_json and form not in (None, "json"):
        raise click.UsageError(f"choose one of --json and --format {form}")
    form = "json" if as_json else form or ("text" if output == "-" else _SUFFIXES.get(PurePath(output).suffix.lower()))
    if not form:
        raise click.BadParameter(f"the name must end in {', '.join(_SUFFIXES)}, or give --format", param_hint="-o")
    if form in ("png", "pdf") and output == "-":
        standard_output(form.upper())
    return form


def _rendered(fabric: Fabric, form: str, everything: bool) -> Iterable[str] | bytes:
    if form == "json":
        return [json_line(fabric_json(fabric)).strip()]
    if not fabric.vertices:
        raise Error(" ".join(["no fabric was found.", *(finding.message for finding in fabric.findings[:3])]))
    if form == "ibnetdiscover":
        return ibnetdiscover_text(fabric)
    if form == "ibroute":
        if not any(node.forwarding_table for node in fabric.subvertices):
            raise Error("no forwarding table was captured; a subnet manager's first sweep has them, and so has ibroute")
        return ibroute_text(fabric)

    from ibwire.cli.render.fabric import dot, svg

    if form == "svg":
        return svg.svg_text(fabric, everything=everything)
    return dot.dot_text(fabric) if form == "dot" else dot.drawn_by_graphviz(fabric, form, everything=everything)


def _write(content: Iterable[str] | bytes, output: str, sources: Iterable[File]) -> None:
    with nullcontext(sys.stdout.buffer) if output == "-" else atomic_output(output, inputs=sources) as stream:
        if isinstance(content, bytes):
            stream.write(content)
        else:
            stream.writelines(f"{line}\n".encode(errors="replace") for line in content)
