"""`ibwire view`

The process that draws the screen imports neither NumPy nor the analysis. Its `worker` does all that takes long.
"""

import os
import sys
from importlib.util import find_spec

import click

from ibwire.capture.file_sets import make_input
from ibwire.capture.files import parse_filter
from ibwire.capture.reader import open_capture
from ibwire.cli import options
from ibwire.cli.console import print_error, warn
from ibwire.cli.tshark import DecodeAs
from ibwire.cli.view.session import open_session
from ibwire.errors import CaptureError, Error, missing_extra, require_unix


@click.command()
@click.argument("name", type=options.PATH, metavar="FILE")
@options.display_filter
@options.link_rate
@options.hosts
@options.decode_as
@options.udp_ports
def view(
    name: str,
    filter_text: str,
    link_rate: int | None,
    hosts: str | None,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
) -> int:
    """Browse a capture in the terminal: its packets, their fields and bytes, and what `analyze` finds in it.

    Press ? for the keys, and q to quit. It needs the view extra.

    \b
    Examples:
      ibwire view trace.pcap
      ibwire view trace.pcap -Y rdma.retransmission
    """
    require_unix("view", "list the packets with `ibwire dissect`")
    source = make_input(name)
    if name == "-" or not (source.is_on_disk or os.path.isdir(name)):  # noqa: PTH112
        what = "standard input" if name == "-" else name
        raise CaptureError(f"{what}: view cannot go back in a pipe. Save the capture as a file, and view that")
    with open_capture(name):
        parse_filter(filter_text)
    if not find_spec("textual"):
        raise missing_extra("view", "view")
    is_terminal = all(each and each.isatty() for each in (sys.stdin, sys.stdout, sys.stderr))
    if not is_terminal or os.environ.get("TERM") == "dumb":
        raise Error(
            "view needs a terminal, which ssh gives a command only with -t. `ibwire dissect` prints the packets"
        )
    if hosts:
        from ibwire.analysis.hosts import load_host_names

        load_host_names(hosts)  # which refuses a wrong file before the screen is taken over

    with open_session(source, (*udp_ports, *decode_as.udp_ports), decode_as.storage, hosts, link_rate) as session:
        # Only now, so that the worker reads the first frames in the meantime.
        from ibwire.cli.view.app import Viewer

        # Textual draws on it. Where the locale lacks a character, an escape in its place would shift the columns.
        sys.stderr.reconfigure(errors="replace")  # type: ignore[union-attr]
        viewer = Viewer(session, filter_text)
        viewer.run()
    if session.damage:
        (print_error if session.is_damaged else warn)(session.damage)
    return 2 if session.is_damaged or viewer.return_code else 0
