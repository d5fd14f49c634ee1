"""A parser for the output of `ibnetdiscover`, with or without its --grouping and --full."""

import io
import json
import re
import string
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO

from ibwire.errors import CaptureError
from ibwire.fabric.model import Node, NodeType, Port
from ibwire.fabric.state import FabricState, Observation
from ibwire.values import GUID, LinkRate

MAX_LINE = 4096
# In a file that ibwire wrote, this line says that a port which is not listed may have a link.
PARTIAL_MARKER = "# Partial: not every link is known."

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
_SIGNATURE = re.compile(r'(^|\r)(# Topology file|vendid=0x|(Switch|Ca|Hca|Rt)[ \t]+\d+[ \t]+")', re.MULTILINE)
_DATE = re.compile(r"# Topology file: generated on ([\w :]+)", re.ASCII)
# A file is recognised by this many of its first bytes.
SAMPLE_SIZE = 4096


def is_ibnetdiscover(start: bytes) -> bool:
    """Return whether a file that starts with these bytes is the output of `ibnetdiscover`."""
    text = _decode(start)
    return "\0" not in text and bool(_SIGNATURE.search(text))


def parse_date(start: bytes) -> float | None:
    """Return the time in a file's heading, if it has one, in seconds since 1970. It is read as local time."""
    try:
        return time.mktime(time.strptime(match[1].strip())) if (match := _DATE.search(_decode(start))) else None
    except (ValueError, OverflowError):
        return None


def _decode(start: bytes) -> str:
    return start.decode(json.detect_encoding(start), "replace")


@dataclass
class _NodeSection:
    """A node, and the port lines that are listed under it."""

    node: Node
    lines: list[re.Match[str]] = field(default_factory=list)


class IbnetdiscoverParser:
    """Reads one file into a `FabricState`. `origin` is the node where `ibnetdiscover` ran."""

    def __init__(self, state: FabricState, name: str, now: Observation) -> None:
        self._state, self._name, self._now = state, name, now
        self._sections: dict[str, _NodeSection] = {}
        self._is_partial = self._is_truncated = False
        self.origin: Node | None = None

    def read(self, file: IO[bytes], start: bytes) -> None:
        """Read the whole file. `start` is a copy of its first bytes."""
        settings: dict[str, re.Match[str]] = {}
        section, origin, unread = None, None, []
        for number, line in enumerate(self._read_lines(file, start), 1):
            if match := _SETTING.fullmatch(line):
                settings[match[1]], section = match, None
            elif match := _NODE_LINE.fullmatch(line):
                section, settings = self._add_section(match, settings), {}
            elif section and (match := _PORT_LINE.fullmatch(line)):
                section.lines.append(match)
            elif match := _ORIGIN.match(line):
                origin = int(match[1], 16)
            elif _HEADING.match(line):
                self._is_partial |= line == PARTIAL_MARKER
            else:
                unread.append(number)
                # If that was a node's line, the ports below it are not those of the node above.
                section = section if line.startswith(("[", "ibwarn:")) else None
        if unread:
            self._state.log.add("file.unread", [], "lines", file=self._name, items=tuple(unread))
        self.origin = None if origin is None else self._state.by_guid.get(origin)
        # The program lists the node where it ran, and finds every other by a link.
        nodes = [section.node for section in self._sections.values()]
        self._is_truncated = bool(origin and self.origin not in nodes)
        if section and not section.lines and section.node is not self.origin and not self._is_partial:
            self._is_truncated = True
        for section in list(self._sections.values()):
            for port_line in section.lines:
                self._add_link(section.node, port_line)
        if self._is_truncated:
            self._state.log.add("file.unread", [], "truncated", file=self._name)
        if not (self._is_partial or self._is_truncated or unread):
            self._mark_unlisted_ports_down()

    def _read_lines(self, file: IO[bytes], start: bytes) -> Iterator[str]:
        text = io.TextIOWrapper(file, json.detect_encoding(start), "backslashreplace")
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    limit = f"{MAX_LINE:,} characters"
                    raise CaptureError(f"{self._name}: line {number} is longer than the limit of {limit}")
                # In a comment that the file ends in, "lid 1" may be what is left of "lid 12".
                whole = line.rstrip(string.ascii_letters + string.digits) if "#" in line else line
                yield whole.strip()
        finally:
            text.detach()

    def _add_section(self, line: re.Match[str], settings: dict[str, re.Match[str]]) -> _NodeSection:
        state, now, node_type = self._state, self._now, _TYPES[line[1]]
        values = {name: int(match[2], 16) for name, match in settings.items()}
        guid_match = _IDENTIFIER.fullmatch(line[3])
        stated_guid = values.get("switchguid") or values.get("caguid") or values.get("rtguid")
        if guid := int(guid_match[2], 16) if guid_match else stated_guid:
            node = state.ensure_node(guid, node_type, int(line[2]), now)
        else:
            node = state.add_node(Node(None, node_type, port_count=int(line[2])))
        state.last_seen[node] = now.order
        node.vendor_id, node.device_id = values.get("vendid"), values.get("devid")
        if values.get("sysimgguid"):
            node.system_guid = GUID(values["sysimgguid"])
        _, name, after = _split_comment(line[4])
        if name := name or (None if guid_match else line[3]):
            state.set_name(node, name, now)
        if node.type == "switch":
            node._has_enhanced_port0 = "enhanced port 0" in after
            self._set_guid_and_lid(
                node._ensure_port(0), settings["switchguid"][3] if "switchguid" in settings else None, after
            )
        return self._sections.setdefault(line[3], _NodeSection(node))

    def _mark_unlisted_ports_down(self) -> None:
        state, now = self._state, self._now
        for section in self._sections.values():
            node, listed = section.node, {int(line[1]) for line in section.lines}
            # The program lists every link of a switch, but of an adapter only those that it came in by.
            if node.type == "switch":
                for number in range(1, min(node.port_count or 0, 254) + 1):
                    if number not in listed and not self._is_listed_by_peer(node._ensure_port(number)):
                        state.set_down(node._ensure_port(number), now)

    def _is_listed_by_peer(self, port: Port) -> bool:
        return bool(port.link and self._state.links_seen[port.link].sweep == self._now.sweep)

    def _add_link(self, node: Node, line: re.Match[str]) -> None:
        state, now = self._state, self._now
        before, name, after = _split_comment(line[6])
        other = self._sections[line[3]].node if line[3] in self._sections else self._add_unlisted_node(line[3], name)
        near, far = state.ensure_port(node, int(line[1]), now), state.ensure_port(other, int(line[4]), now)
        if not (near and far):
            return
        state.connect(near, far, now)
        if node.type != "switch":
            self._set_guid_and_lid(near, line[2], before)
        if not (address := other._ensure_port(0) if other.type == "switch" else far).lid:
            self._set_guid_and_lid(address, line[5], after)
        if rate := _RATE.search(after):
            with suppress(ValueError):  # such as 4x???
                state.set_rate(near, LinkRate.parse(rate[0]), now)

    def _add_unlisted_node(self, identifier: str, name: str | None) -> Node:
        """Add and return a node that appears only as the far end of a link, as in a file that was cut short."""
        guid_match = _IDENTIFIER.fullmatch(identifier)
        if guid_match and int(guid_match[2], 16):
            node = self._state.ensure_node(int(guid_match[2], 16), _TYPE_LETTERS[guid_match[1]], None, self._now)
        else:
            node = self._state.add_node(Node(name=identifier))
            self._sections[identifier] = _NodeSection(node)
        node.name = node.name or name
        self._is_truncated = True
        return node

    def _set_guid_and_lid(self, port: Port, guid: str | None, comment: str) -> None:
        if guid:
            self._state.set_port_guid(port, int(guid, 16))
        if (match := _LID.search(comment)) and int(match[1]) <= 0xFFFF:
            self._state.set_lid(port, int(match[1]), int(match[2]) if match[2] else None, self._now)


def _split_comment(comment: str | None) -> tuple[str, str | None, str]:
    """Return the text before a quoted name, the name, and the text after. Quotes in a name are not escaped."""
    before, quote, rest = (comment or "").partition('"')
    name, _, after = rest.rpartition('"')
    return (before, name or None, after) if quote else ("", None, before)
