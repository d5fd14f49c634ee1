"""The values of tshark's options, and advice for the options that `dissect` lacks."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import click

from ibwire.codec import registry
from ibwire.codec.graph import PROTOCOL_EDGES
from ibwire.units import parse_seconds, parse_whole

_INSTEAD = {
    "-p -I -y -L -a -b --time-stamp-type --list-time-stamp-types": (
        "give it to dumpcap, and pipe that in: dumpcap -i mlx5_0 -w - | ibwire dissect -"
    ),
    "-D": "`tcpdump -D` lists the interfaces",
    "-R --read-filter": "use -Y",
    "-G": "`ibwire fields` lists the fields",
    "-N -H -W": "dissect looks up no names; `ibwire analyze --hosts FILE` names hosts",
    "-o -C -X": "there are no preferences or profiles: -d chooses a protocol, and --plugin adds one",
    "--enable-protocol --disable-protocol --enable-heuristic --disable-heuristic": "-d chooses a protocol",
    "-j -J --elastic-mapping-filter": "choose the fields with -e",
    "--no-duplicate-keys": "leave it out, since repeated keys are always merged into a list",
    "--hexdump": "use -x",
    "-S": "-T fields with -E sets separators",
    "-u": "-t chooses how times are shown",
    "-M": "leave it out, since memory is bounded",
    "-Q": "use -q",
    "-v": "use `ibwire --version`",
    "--capture-comment": "`ibwire rewrite --annotate` writes findings as comments",
    "--export-objects -U": "`ibwire messages` lists the messages, and Python's `reassemble` gives their payloads",
    "--temp-dir": "set TMPDIR",
    "-g": "use chmod on the output",
    "-K --export-tls-session-keys": "ibwire decrypts nothing, so use tshark",
    "--log-level --log-fatal --log-domains --log-debug --log-noisy --log-file": "leave it out, since there is no log",
}
_FORMATS_INSTEAD = {"pdml": "json", "jsonraw": "json", "psml": "fields", "tabs": "fields", "ps": "text"}
# By tshark's name: the header, and the table's title.
CONVERSATIONS = {
    "eth": ("ethernet", "Ethernet"),
    "ip": ("ipv4", "IPv4"),
    "ipv6": ("ipv6", "IPv6"),
    "udp": ("udp", "UDP"),
    "tcp": ("tcp", "TCP"),
    "lrh": ("lrh", "InfiniBand LID"),
    "grh": ("grh", "InfiniBand GID"),
}
# The least severity that each level of `-z expert` shows.
_EXPERT_LEVELS = {"error": "error", "warn": "warning", "note": "info", "chat": "info", "comment": "info"}
_MAX_RANGE = 1024
_QP_NAMES = ("qp", "bth.dest_qp", "infiniband.bth.destqp")
# With tshark's names for the same.
_STORAGE_NAMES = {
    **{name: name for name in (*PROTOCOL_EDGES, "none")},
    "nvme-rdma": "nvme",
    "rpcordma": "nfs",
    "data": "none",
}


class TsharkCommand(click.Command):
    """A command that says what to use in place of an option of tshark's that it lacks."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if advice := next((text for names, text in _INSTEAD.items() if error.option_name in names.split()), None):
                raise click.UsageError(f"ibwire lacks tshark's {error.option_name}; {advice}", ctx) from None
            raise


class OutputFormat(click.Choice):  # type: ignore[type-arg]  # not generic in click 8.2
    """The type of -T."""

    def __init__(self) -> None:
        super().__init__(["text", "fields", "json", "ek"])

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value in _FORMATS_INSTEAD:
            self.fail(f"ibwire lacks tshark's {value}; use -T {_FORMATS_INSTEAD[value]}", param, ctx)
        return super().convert(value, param, ctx)


class DecodeAs(NamedTuple):
    """What some -d options say."""

    udp_ports: tuple[int, ...] = ()
    # The storage protocol, or "none", by destination QP. None stands for the other QPs.
    storage: Mapping[int | None, str] = MappingProxyType({})

    @classmethod
    def merge(cls, rules: Sequence["DecodeAs"]) -> "DecodeAs":
        ports = tuple(port for each in rules for port in each.udp_ports)
        return cls(ports, {qp: name for each in rules for qp, name in each.storage.items()})


def parse_decode_as(text: str) -> DecodeAs:
    """Parse the value of -d."""
    match = re.fullmatch(r"([\w.]+)(?:==?(\w+)(?:([-:])(\w+))?|==?)?,([\w-]+)", text.replace(" ", "").lower())
    if match and match[1] == "udp.port" and match[2] and match[5] in ("infiniband", "roce"):
        return DecodeAs(tuple(_parse_range(match, "ports", 0xFFFF)))
    if match and (match[1] in _QP_NAMES if match[2] else match[1] == "infiniband"):
        if not (name := _STORAGE_NAMES.get(match[5])):
            raise ValueError(f"{match[5]!r} is not one of {', '.join(_STORAGE_NAMES)}")
        return DecodeAs(storage=dict.fromkeys(_parse_range(match, "QPs", 0xFFFFFF) if match[2] else [None], name))
    raise ValueError(f"{text!r} is not like udp.port==4792,infiniband or infiniband,nvme or qp==0x11,nvme")


def _parse_range(match: re.Match[str], noun: str, largest: int) -> range:
    first, other = parse_whole(match[2]), parse_whole(match[4] or match[2])
    values = range(first, first + other if match[3] == ":" else other + 1)
    if not 0 < values.stop - first <= _MAX_RANGE or values[-1] > largest:
        raise ValueError(f"{match.string!r} does not name 1 to {_MAX_RANGE:,} {noun} of 0 to {largest}")
    return values


def parse_protocols(text: str) -> frozenset[str]:
    """Parse the value of -O, and return the headers that have a field of one of those protocols."""
    by_protocol: dict[str, set[str]] = {"frame": set(), "data": set()}
    for entry in registry.iter_named_values():
        for alias in (entry.name, *entry.aliases):
            for protocol in (alias.partition(".")[0], alias.rpartition(".")[0]):
                by_protocol.setdefault(protocol, set()).add(entry.group)
    names = text.replace(" ", "").split(",")
    if unknown := [name for name in names if name not in by_protocol]:
        raise ValueError(registry.format_unknown_name("protocol", unknown[0], by_protocol))
    return frozenset(header for name in names for header in by_protocol[name])


class Statistic(NamedTuple):
    """One -z option."""

    # "conv", "io" or "expert".
    kind: str
    # A key of `CONVERSATIONS`, an interval in nanoseconds, or the least severity.
    argument: str | int
    filters: tuple[str, ...]


def parse_statistic(text: str) -> Statistic:
    """Parse the value of -z."""
    match text.split(","):
        case ["conv", kind, *rest] if kind in CONVERSATIONS:
            return Statistic("conv", kind, (",".join(rest),))
        case ["conv", *_]:
            raise ValueError(f"conv takes one of {', '.join(CONVERSATIONS)}, as in conv,ip")
        case ["io", "stat", interval, *rest]:
            # A comma within a set or a call does not end a filter.
            filters = re.findall(r'(?:^|,)((?:\{[^{}]*\}|\([^()]*\)|"[^"]*"|[^,])*)', ",".join(rest))
            if any(re.match(r"\s*(COUNT|SUM|MIN|MAX|AVG|LOAD|FRAMES|BYTES)\b", each) for each in filters):
                raise ValueError("io,stat counts frames and bytes only; use `ibwire stats`, or `export` the field")
            return Statistic("io", parse_seconds(interval), tuple(filters))
        case ["expert", level, *rest] if level.lower() in _EXPERT_LEVELS:
            return Statistic("expert", _EXPERT_LEVELS[level.lower()], (",".join(rest),))
        case ["expert", *rest]:
            return Statistic("expert", "info", (",".join(rest),))
    raise ValueError(f"{text!r} is not like conv,ip or io,stat,0.001 or expert; `ibwire stats` has other tables")
