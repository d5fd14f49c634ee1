"""Reading what `ibnetdiscover` prints, with or without its --grouping and --full."""

import io
import json
import re
import string
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO

from ibwire.errors import CaptureError
from ibwire.fabric.chart import Chart, Moment
from ibwire.fabric.evidence import some_of
from ibwire.fabric.model import Node, NodeType, Port
from ibwire.values import GUID, LinkRate

MAX_LINE = 4096
# In a file that ibwire wrote, this line says that a port which is not listed may have a link.
PARTIAL = "# Partial: not every link is known."

_TYPES: dict[str, NodeType] = {"Switch": "switch", "Ca": "adapter", "Hca": "adapter", "Rt": "router"}
_TYPE_LETTERS: dict[str, NodeType] = {"S": "switch", "H": "adapter", "R": "router"}

_HEX = "[0-9a-fA-F]{1,16}"
_PORT = rf"\[(\d{{1,3}})\](?:\[ext \d+\])? ?(?:\(({_HEX})\))?"
_NODE_LINE = re.compile(r'(Switch|Ca|Hca|Rt)\s+(\d{1,3})\s+"([^"]+)"\s*(?:#(.*))?', re.ASCII)
_PORT_LINE = re.compile(rf'{_PORT}\s*"([^"]+)"{_PORT}\s*(?:#(.*))?', re.ASCII)
_SETTING = re.compile(rf"(vendid|devid|sysimgguid|switchguid|caguid|rtguid)=0x({_HEX})(?:\(({_HEX})\))?\s*(?:#.*)?")
_IDENTIFIER = re.compile(rf"([SHR])-({_HEX})")
_HEADING = re.compile(r"#|$|Chassis \d|Non-Chassis Nodes|Hostname:")
_ORIGIN = re.compile(rf"# Initiated from node ({_HEX})")
_LID = re.compile(r"\blid (\d{1,5})\b(?: lmc ([0-7])\b)?", re.ASCII)
_RATE = re.compile(r"\b\d{1,2}x\w+", re.ASCII)
_SIGN = re.compile(r'(^|\r)(# Topology file|vendid=0x|(Switch|Ca|Hca|Rt)[ \t]+\d+[ \t]+")', re.MULTILINE)


def is_ibnetdiscover(start: bytes) -> bool:
    text = start.decode(json.detect_encoding(start), "replace")
    return "\0" not in text and bool(_SIGN.search(text))


@dataclass
class _Listing:
    node: Node
    lines: list[re.Match[str]] = field(default_factory=list)


class Listings:
    """One file, drawn on a chart. `origin` is the node where the program ran."""

    def __init__(self, chart: Chart, name: str, now: Moment) -> None:
        self._chart, self._name, self._now = chart, name, now
        self._listings: dict[str, _Listing] = {}
        self._is_partial = self._is_cut = False
        self.origin: Node | None = None

    def read(self, file: IO[bytes], start: bytes) -> None:
        """Read the whole file. `start` is a copy of its first bytes."""
        settings: dict[str, re.Match[str]] = {}
        listing, origin, unread = None, None, []
        for number, line in enumerate(self._lines(file, start), 1):
            if match := _SETTING.fullmatch(line):
                settings[match[1]], listing = match, None
            elif match := _NODE_LINE.fullmatch(line):
                listing, settings = self._listing(match, settings), {}
            elif listing and (match := _PORT_LINE.fullmatch(line)):
                listing.lines.append(match)
            elif match := _ORIGIN.match(line):
                origin = int(match[1], 16)
            elif _HEADING.match(line):
                self._is_partial |= line == PARTIAL
            else:
                unread.append(number)
                # If that was a node's line, the ports below it are not those of the node above.
                listing = listing if line.startswith(("[", "ibwarn:")) else None
        if unread:
            wording = "{}: lines that are not in ibnetdiscover's format were left out: {}."
            self._chart.notes.add("file.unread", [], wording, self._name, some_of(unread))
        self.origin = None if origin is None else self._chart.by_guid.get(origin)
        # The program lists the node where it ran, and finds every other by a link.
        nodes = [listing.node for listing in self._listings.values()]
        self._is_cut = bool(origin and self.origin not in nodes)
        if listing and not listing.lines and listing.node is not self.origin and not self._is_partial:
            self._is_cut = True
        for listing in list(self._listings.values()):
            for port_line in listing.lines:
                self._link(listing.node, port_line)
        if self._is_cut:
            wording = "{}: nodes or links are missing from it, as if it was cut short."
            self._chart.notes.add("file.unread", [], wording, self._name)
        if not (self._is_partial or self._is_cut or unread):
            self._mark_the_rest_down()

    def _lines(self, file: IO[bytes], start: bytes) -> Iterator[str]:
        text = io.TextIOWrapper(file, json.detect_encoding(start), "backslashreplace")
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    limit = f"{MAX_LINE:,} characters"
                    raise CaptureError(f"{self._name}: line {number} is longer than the limit of {limit}")
                # In a comment that the file ends in, "lid 1" may be what is left of "lid 12".
                sure = line.rstrip(string.ascii_letters + string.digits) if "#" in line else line
                yield sure.strip()
        finally:
            text.detach()

    def _listing(self, line: re.Match[str], settings: dict[str, re.Match[str]]) -> _Listing:
        chart, now, kind = self._chart, self._now, _TYPES[line[1]]
        values = {name: int(match[2], 16) for name, match in settings.items()}
        spelled = _IDENTIFIER.fullmatch(line[3])
        guid = (
            int(spelled[2], 16) if spelled else values.get("switchguid") or values.get("caguid") or values.get("rtguid")
        )
        node = (
            chart.node(guid, kind, int(line[2]), now) if guid else chart.add(Node(None, kind, port_count=int(line[2])))
        )
        chart.heard[node] = now.order
        node.vendor_id, node.device_id = values.get("vendid"), values.get("devid")
        if values.get("sysimgguid"):
            node.system_guid = GUID(values["sysimgguid"])
        _, name, after = _parts(line[4])
        if name := name or (None if spelled else line[3]):
            chart.set_name(node, name, now)
        if node.type == "switch":
            node._has_enhanced_port0 = "enhanced port 0" in after
            self._address(node._port(0), settings["switchguid"][3] if "switchguid" in settings else None, after)
        return self._listings.setdefault(line[3], _Listing(node))

    def _mark_the_rest_down(self) -> None:
        chart, now = self._chart, self._now
        for listing in self._listings.values():
            node, listed = listing.node, {int(line[1]) for line in listing.lines}
            # The program lists every link of a switch, but of an adapter only those that it came in by.
            if node.type == "switch":
                for number in range(1, min(node.port_count or 0, 254) + 1):
                    if number not in listed and not self._is_listed_by_peer(node._port(number)):
                        chart.set_down(node._port(number), now)

    def _is_listed_by_peer(self, port: Port) -> bool:
        return bool(port.link and self._chart.linked[port.link].sweep == self._now.sweep)

    def _link(self, node: Node, line: re.Match[str]) -> None:
        chart, now = self._chart, self._now
        before, name, after = _parts(line[6])
        other = self._listings[line[3]].node if line[3] in self._listings else self._unlisted(line[3], name)
        near, far = chart.port(node, int(line[1]), now), chart.port(other, int(line[4]), now)
        if not (near and far):
            return
        chart.connect(near, far, now)
        if node.type != "switch":
            self._address(near, line[2], before)
        if not (address := other._port(0) if other.type == "switch" else far).lid:
            self._address(address, line[5], after)
        if rate := _RATE.search(after):
            with suppress(ValueError):  # such as 4x???
                chart.set_rate(near, LinkRate.parse(rate[0]), now)

    def _unlisted(self, identifier: str, name: str | None) -> Node:
        """A node that is only the far end of a link, as in a file that was cut short."""
        spelled = _IDENTIFIER.fullmatch(identifier)
        if spelled and int(spelled[2], 16):
            node = self._chart.node(int(spelled[2], 16), _TYPE_LETTERS[spelled[1]], None, self._now)
        else:
            node = self._chart.add(Node(name=identifier))
            self._listings[identifier] = _Listing(node)
        node.name = node.name or name
        self._is_cut = True
        return node

    def _address(self, port: Port, guid: str | None, comment: str) -> None:
        if guid:
            self._chart.set_port_guid(port, int(guid, 16))
        if (match := _LID.search(comment)) and int(match[1]) <= 0xFFFF:
            self._chart.set_lid(port, int(match[1]), int(match[2]) if match[2] else None, self._now)


def _parts(comment: str | None) -> tuple[str, str | None, str]:
    """What comes before a name, the name, and what follows. The program does not escape a quote in a name."""
    before, quote, rest = (comment or "").partition('"')
    name, _, after = rest.rpartition('"')
    return (before, name or None, after) if quote else ("", None, before)
