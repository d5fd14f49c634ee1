"""The recorded fabrics, and readers of what infiniband-diags printed about them that are independent of ibwire's."""

import io
import re
from functools import cache
from typing import NamedTuple

import pytest

import ibwire

from support import PCAPS, SHARED, needs_shared


class Recording(NamedTuple):
    captures: str
    sweep_name: str
    texts: str

    @property
    def sweep(self):
        return self.capture(self.sweep_name)

    def capture(self, name):
        return self.captures.replace("NAME", name)

    def text(self, name):
        return f"{self.texts}{name}.txt"


SMALL = Recording(f"{SHARED}/lab/ibsim-small-NAME.pcap", "opensm-sweep", f"{SHARED}/lab/ibsim-small.")
IRREGULAR = Recording(f"{PCAPS}/ibsim-irregular-NAME.pcap.gz", "sweep", f"{PCAPS}/ibsim-irregular/")
both_fabrics = pytest.mark.parametrize(
    "recording", [pytest.param(SMALL, id="small", marks=needs_shared), pytest.param(IRREGULAR, id="irregular")]
)


def parse_ibnetdiscover(text):
    """Return the nodes as {GUID: (type, name, LIDs)}, and the links as {{(GUID, port), (GUID, port)}: rate}."""
    nodes, links = {}, {}
    for paragraph in text.split("\n\n")[1:]:
        head, *ports = [line for line in paragraph.splitlines() if "=" not in line]
        _, identifier, _, name, _ = head.split('"')
        guid, kind = int(identifier[2:], 16), {"S": "switch", "H": "adapter", "R": "router"}[identifier[0]]
        spans = re.findall(r"lid (\d+) lmc (\d)", paragraph)
        nodes[guid] = kind, name, sorted(int(lid) + step for lid, lmc in spans for step in range(2 ** int(lmc)))
        for line in ports:
            near, far = map(int, re.findall(r"\[(\d+)\]", line))
            links[frozenset([(guid, near), (int(line.split('"')[1][2:], 16), far)])] = line.split()[-1]
    return nodes, links


def describe_graph(fabric):
    """Return the nodes and links of a `Fabric`, in the form that `parse_ibnetdiscover` gives."""
    nodes = {node.guid: (node.type, node.name, list(node.lids)) for node in fabric.subvertices}
    return nodes, {frozenset((p.node.guid, p.number) for p in link.ports): str(link.rate) for link in fabric.links}


def parse_ibroute(text):
    """Return ibroute's output as {switch's GUID: {LID: port}}."""
    describe_tables = {}
    for words in map(str.split, text.splitlines()):
        if words[0] == "Unicast":
            table = describe_tables[int(words[words.index("guid") + 1], 16)] = {}
        elif words[0].startswith("0x"):
            table[int(words[0], 16)] = int(words[1])
    return describe_tables


def describe_tables(fabric):
    found = {node.guid: node.forwarding_table for node in fabric.subvertices}
    return {guid: {lid: out for lid, out in table.items() if out is not None} for guid, table in found.items() if table}


@cache
def load_fabric(*paths):
    """Read once for all tests, which must not change it."""
    return ibwire.topology(*paths)


@cache
def packets_in(path):
    return [frame.packet for frame in ibwire.read(path)]


def capture_of(packets):
    file = io.BytesIO()
    ibwire.write(file, packets, format="pcap")
    file.seek(0)
    return file


def fabric_of(*captures):
    return ibwire.topology(*map(capture_of, captures))


def list_messages(fabric, code):
    return [finding.message for finding in fabric.findings if finding.code == code]


def list_fault_codes(fabric):
    return {finding.code for finding in fabric.findings if finding.severity != "info"}


def rename_node(packet, names):
    name = packet["node_description.description"]
    return packet.replace({"node_description.description": names[name]}) if name in names else packet


def as_on_a_link(packets):
    """A link carries nothing that a node asks itself, counts itself in the hop pointer, and has no return port 0."""
    for packet in packets:
        if not packet.directed_path:
            yield from [packet] * (packet.lrh.slid != packet.lrh.dlid)
        elif packet.mad.hop_count:
            back = (0, *packet.directed_path.return_path[1:]) if packet.mad.returning else (0,) * 64
            # ibsim numbers its clients in the top of the transaction ID. Another's SMInfo poll is on its last hop.
            hop = packet.mad.hop_count if packet.sm_info and packet.mad.transaction_id >> 48 else 1
            yield packet.replace({"mad.hop_pointer": hop, "directed_path.return_path": back})
