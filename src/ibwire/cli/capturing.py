"""What `dissect` and `watch` share to capture from an interface: the options, and stopping at a signal."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce, wraps
from typing import TYPE_CHECKING, Any

import click

from ibwire.capture.file_sets import InputFile, make_input
from ibwire.capture.limits import DEFAULT_BUFFER_MIB, MAX_WRITTEN_PACKET_SIZE, SNIFFERS
from ibwire.cli import options
from ibwire.cli.console import print_error, warn
from ibwire.errors import require_unix
from ibwire.units import counted

if TYPE_CHECKING:
    from ibwire.capture.sniffer import CaptureOptions

# libpcap takes the size as a signed 32-bit number of bytes.
_MAX_BUFFER_MIB = 2047
# `timeout` signals a command and then its process group, so one request to stop may come twice.
_SAME_SIGNAL_SECONDS = 1


def _list_interfaces() -> list[str]:
    from ibwire.capture.sniffer import list_interfaces

    return list_interfaces()


def interface_options(default_snap_length: int) -> options.Decorator:
    """Return -i and the options that go with it. The command gets them as `capture`, which is None without -i."""
    declared = [
        click.option(
            "-i",
            "--interface",
            metavar="INTERFACE",
            shell_complete=options.complete_words(_list_interfaces),
            help="Capture on this interface, or on an RDMA device such as mlx5_0.",
        ),
        click.option("-f", "capture_filter", metavar="FILTER", help="Capture only what passes this libpcap filter."),
        click.option(
            "-s",
            "snap_length",
            type=options.make_int_type(0, MAX_WRITTEN_PACKET_SIZE),
            metavar="BYTES",
            help=f"Capture this much of each frame; 0 is all. By default, {default_snap_length}.",
        ),
        click.option(
            "-B",
            "buffer_mib",
            type=options.make_int_type(1, _MAX_BUFFER_MIB),
            metavar="MIB",
            help=f"The size of the kernel's capture buffer. By default, {DEFAULT_BUFFER_MIB}.",
        ),
        click.option(
            "--sniffer", type=click.Choice(SNIFFERS), help="Capture with this program. By default, the first that may."
        ),
    ]

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def gather(
            interface: str | None,
            capture_filter: str | None,
            snap_length: int | None,
            buffer_mib: int | None,
            sniffer: str | None,
            **others: Any,
        ) -> Any:
            if interface is None:
                given = {"-f": capture_filter, "-s": snap_length, "-B": buffer_mib, "--sniffer": sniffer}
                if flag := next((flag for flag, value in given.items() if value is not None), None):
                    raise click.UsageError(f"{flag} needs -i" + "; -Y takes a display filter" * (flag == "-f"))
                return command(capture=None, **others)
            from ibwire.capture.sniffer import CaptureOptions

            require_unix("-i", "give the command a file, or - for a pipe")
            if interface.strip() in ("", "-"):
                raise click.BadParameter("name an interface; to read a pipe, give - without -i", param_hint="-i")
            snap_length = default_snap_length if snap_length is None else snap_length
            settings = (capture_filter or "").strip(), snap_length, buffer_mib or DEFAULT_BUFFER_MIB, sniffer
            return command(capture=CaptureOptions(interface.strip(), *settings), **others)

        return reduce(lambda function, option: option(function), reversed(declared), gather)

    return decorate


@contextmanager
def stop_at_signal(stop: Callable[[], object]) -> Iterator[None]:
    """Make the first Ctrl-C, SIGTERM or SIGHUP call `stop`, so that the work can end in order. A later one raises."""
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    first: float | None = None
    with ExitStack() as handlers:

        def handle(number: int, _: object) -> None:
            nonlocal first
            if first is None:
                first = time.monotonic()
                stop()
            elif time.monotonic() - first > _SAME_SIGNAL_SECONDS:
                handlers.close()
                signal.raise_signal(number)

        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                handlers.callback(signal.signal, number, signal.signal(number, handle))
        yield


@contextmanager
def capture_input(capture: CaptureOptions) -> Iterator[InputFile]:
    """Yield a running capture, which a signal ends. Then warn of the packets that the kernel dropped."""
    from ibwire.capture.sniffer import sniff

    with sniff(capture) as sniffer, stop_at_signal(sniffer.stop):
        print_error(f"capturing on {capture.interface} with {sniffer.program}")
        yield make_input(sniffer.output)
        sniffer.finish()
    if sniffer.dropped:
        warn(describe_drops(sniffer.dropped))


def describe_drops(count: int) -> str:
    return (
        f"the kernel dropped {counted(count, 'packet')} from the capture. That is not loss in the network. "
        "Capture less with -s 128 or -f, or raise -B"
    )
