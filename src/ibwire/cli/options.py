"""What several commands take, declared once so that it reads the same in each."""

import click

from ibwire.units import parse_rate

udp_ports = click.option(
    "--udp-port",
    "udp_ports",
    type=click.IntRange(0, 65535),
    multiple=True,
    metavar="PORT",
    help="Also read this UDP destination port as RoCE v2. Repeat it for more.",
)
link_rate = click.option(
    "--link-rate", type=parse_rate, metavar="RATE", help="Show pause quanta as time at this rate, such as 400G."
)
colour = click.option(
    "--color",
    "colour",
    type=click.Choice(["auto", "always", "never"]),
    default="auto",
    help="By default, only on a terminal and unless NO_COLOR is set.",
)
hex_dump = click.option("-x", "hex_dump", is_flag=True, help="Add a hex dump of each packet.")
count = click.option("-c", "count", type=click.IntRange(1), metavar="N", help="Stop after reading N frames.")
display_filter = click.option(
    "-Y", "filter_text", default="", metavar="FILTER", help="Keep the frames that match this Wireshark display filter."
)
CAPTURE = click.Path(allow_dash=True, readable=False)
