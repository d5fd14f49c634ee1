"""Every template of findings/fabric.toml, rendered from an input that has the fault."""

import io
from itertools import count

import pytest

import ibwire
from ibwire.craft.management import request, response, table_response
from ibwire.fabric.discovery import Discovery
from ibwire.findings.catalogue import list_entries
from ibwire.headers import (
    BTH,
    LRH,
    LinearForwarding,
    Method,
    NodeInfo,
    NodeRecord,
    Notice,
    Opcode,
    PortCounters,
    PortInfo,
    SMInfo,
    SMState,
    TrapChange,
    TrapLink,
)

from support.fabrics import capture_of, list_messages

# Switches a (LID 1) and b (LID 2), joined at port 1, and host h (LID 3) on port 2 of a.
FABRIC = """\
Switch 4 "S-a" # "a" base port 0 lid 1 lmc 0
[1] "S-b"[1] # "b" lid 2 4xQDR
[2] "H-c"[1] # "h" lid 3 4xQDR
Switch 4 "S-b" # "b" base port 0 lid 2 lmc 0
[1] "S-a"[1] # "a" lid 1 4xQDR
Ca 1 "H-c" # "h"
[1] "S-a"[2] # lid 3 lmc 0 "a" lid 1 4xQDR
"""
WITHOUT_HOST = "".join(line for line in FABRIC.splitlines(keepends=True)[:5] if "H-c" not in line)
WITH_SLOW_LINK = FABRIC.replace("[2] ", '[3] "S-b"[3] # "b" lid 2 4xSDR\n[2] ', 1)
TRANSACTIONS = count(1)


def ask(lid, attribute, method=None, **mad):
    """Return a query from h to a LID, or along a list of ports."""
    way = {"path": lid} if isinstance(lid, list) else {"over": LRH(slid=3, dlid=lid)}
    return request(attribute, method, transaction_id=next(TRANSACTIONS), **way, **mad)


def exchange(lid, attribute, method=None, *, status=0, **mad):
    query = ask(lid, attribute, method, **mad)
    return [query, response(query, attribute, status=status)]


def port_info(lid, port, /, **fields):
    fields = {"state": 4, "width_active": 2, "width_supported": 2, "speed_active": 4, **fields}
    return exchange(lid, PortInfo(**fields), attribute_modifier=port)


def forwarding(lid, *ports):
    """Return the exchange that gives a switch's output ports for LIDs 1, 2 and 3."""
    return exchange(lid, LinearForwarding((255, *ports, *[255] * (63 - len(ports)))))


def trap(notice, lid=1):
    return [request(notice, Method.TRAP, over=LRH(slid=lid, dlid=3))]


def sm_info(lid, state):
    return exchange(lid, SMInfo(guid=lid, state=state))


def node_info(path, guid, port=1):
    query = ask(path, NodeInfo())
    info = NodeInfo(node_type=2, port_count=4, node_guid=guid, local_port=port)
    return [query, response(query, info, return_path=[port] * len(path))]


def decode(packet, size=None, **options):
    return ibwire.decode(bytes(packet)[:size], "infiniband", **options)


def with_icrc(packets, icrc):
    return [decode(packet).replace(icrc=icrc) for packet in packets]


def make_unknown_link_capture():
    ibwire.write(file := io.BytesIO(), [QUERY], format="pcapng")
    data = file.getvalue()
    link_type = int.from_bytes(data[4:8], "little") + 8
    return data[:link_type] + (147).to_bytes(2, "little") + data[link_type + 2 :]


QUERY, REPLY = exchange(1, NodeInfo(node_type=2, port_count=4, node_guid=0xA))
TABLE_QUERY = ask(1, NodeRecord(), Method.GET_TABLE)
TABLE = table_response(TABLE_QUERY, [NodeRecord(lid=1, node_type=2, port_count=4, node_guid=0xA)] * 6)
GOOD_ROUTES = forwarding(1, 0, 1, 2) + forwarding(2, 1, 0, 1)
A_TO_B_SUPPORTS_QDR = port_info(1, 1, speed_active=1, speed_supported=7) + port_info(
    2, 1, speed_active=1, speed_supported=7
)
A_TO_H_SUPPORTS_QDR = port_info(1, 2, speed_active=1, speed_supported=7) + port_info(
    3, 1, speed_active=1, speed_supported=7, lid=3
)

# By code and variant: the inputs that follow FABRIC, and the message. Text is ibnetdiscover's, and a list is a capture.
CASES = {
    "route.loop": (forwarding(1, 0, 1, 1) + forwarding(2, 1, 0, 1), "Packets go round a[1] > b[1] for 1 LID: 3 (h)."),
    "route.dead_end": (forwarding(1, 0, 255, 255), "Packets are lost for 2 LIDs, as a has no route: 2 (b), 3 (h)."),
    "lid.duplicate": (FABRIC.replace("lid 3", "lid 2"), "b and h[1] have LID 2."),
    "sm.several_masters": (
        sm_info(1, SMState.MASTER) + sm_info(3, SMState.MASTER),
        "Several subnet managers last said that they are the master: a, h[1].",
    ),
    "link.down link": (WITHOUT_HOST, "The link a[2] - h[1] went down."),
    "link.down port": (
        port_info(1, 4) + port_info(1, 4, state=1),
        "The link on a[4] went down. Its other end is not known.",
    ),
    "link.moved": (FABRIC.replace("[2]", "[3]"), "h[1] led to a[2], and now leads to a[3]."),
    "link.rate_changed": (FABRIC.replace("QDR", "DDR"), "a[1] - b[1] went from 4xQDR to 4xDDR."),
    "node.lost disconnected": (WITHOUT_HOST, "Cut off, and left out of the graph: h."),
    "node.lost unrouted": (
        trap(Notice() / TrapLink(9), lid=9) + forwarding(1, 0, 1, 2),
        "No forwarding table has a route to (LID 9) after its last trap. It is left out of the graph.",
    ),
    "lid.changed": (FABRIC.replace("lid 3", "lid 9"), "The LID of h[1] changed from 3 to 9."),
    "sm.changed state": (
        sm_info(1, SMState.MASTER) + sm_info(1, SMState.STANDBY),
        "The subnet manager on a went from master to standby.",
    ),
    "sm.changed master": (
        port_info(3, 1, master_sm_lid=1) + port_info(3, 1, master_sm_lid=2),
        "The subnet manager at LID 2 took over from the one at LID 1.",
    ),
    "trap.sent": (trap(Notice() / TrapLink(1)), "a sent trap 128, a link changed state (switch LID 1)."),
    "port.errors": (
        exchange(1, PortCounters(port=2, symbol_errors=1234)) + exchange(1, PortCounters(port=2)),
        "a[2], the port to h[1], has counted errors: symbol_errors 1,234. A later reading shows a reset.",
    ),
    "link.slow": (WITH_SLOW_LINK, "a[3] - b[3] runs at 4xSDR, below the 4xQDR of 1 of the 2 switch-to-switch links."),
    "link.below_supported": (A_TO_B_SUPPORTS_QDR, "Running at 4xSDR though both ends support 4xQDR: a[1] - b[1]."),
    "query.unanswered known_node": (
        [ask(2, NodeInfo())],
        "No reply from LID 2 to Get NodeInfo. That is b. The capture's last MAD is only 0 ns later.",
    ),
    "query.unanswered unknown_node": (
        [ask([], NodeInfo()), QUERY, REPLY],
        "No reply from path 0 to Get NodeInfo. No node is known to be there.",
    ),
    "query.unanswered unknown_lid": (
        [ask(9, NodeInfo()), *forwarding(1, 0, 1, 2)],
        "No reply from LID 9 to Get NodeInfo. No port is known to have that LID. "
        "The last node known on the way is a: a has no route.",
    ),
    "query.unanswered partly_known_path": (
        [ask([4], NodeInfo()), *node_info([], 0xA)],
        "No reply from path 0,4 to Get NodeInfo. "
        "The last node known on the way is a, and the path leaves by its port 4, which is down.",
    ),
    "query.unanswered unknown_path": (
        [ask([4], NodeInfo()), QUERY, REPLY],
        "No reply from path 0,4 to Get NodeInfo. No node on the way is known.",
    ),
    "set.refused": (exchange(1, PortInfo(), Method.SET, status=0x1C), "PortInfo was refused (invalid field) by a."),
    "reply.incomplete": (
        [TABLE_QUERY, *TABLE[:-1]],
        "Segments of the SA's table of NodeRecord are missing. The records before them were used.",
    ),
    "reply.repeated": ([QUERY, REPLY, REPLY], "Replies came twice. Only the first of each was used."),
    "reply.contradictory two_replies": (
        [QUERY, REPLY, response(QUERY, NodeInfo())],
        "One query for NodeInfo at LID 1 has two different replies. The first is kept.",
    ),
    "reply.contradictory bad_node_info": (
        exchange(1, NodeInfo()),
        "The NodeInfo from LID 1 has no GUID, or no known type of node.",
    ),
    "reply.contradictory shared_guid": (
        exchange(3, NodeInfo(node_type=1, port_count=2, node_guid=0xA)),
        "GUID 0x000000000000000a is both a 4-port switch and a 2-port adapter. Two nodes may share it.",
    ),
    "reply.contradictory no_such_port": (port_info(1, 9), "a has no port 9, and yet one is described."),
    "reply.contradictory impossible_link": (
        FABRIC.replace('"S-b"[1]', '"S-a"[1]'),
        "a port 1 cannot be linked to a[1].",
    ),
    "reply.contradictory two_peers": (
        FABRIC.replace('"S-a"[2]', '"S-a"[3]'),
        "In one sweep h[1] leads both to a[2] and to a[3]. The first is kept. Two nodes may share a GUID.",
    ),
    "reply.contradictory two_rates": (
        WITH_SLOW_LINK.replace("Ca 1", '[3] "S-a"[3] # "a" lid 1 4xDDR\nCa 1'),
        "a[3] says that its link runs at 4xSDR, and b[3] at the other end says 4xDDR.",
    ),
    "mad.damaged short": ([decode(REPLY, 100)], "MADs that are too short were left out."),
    "mad.damaged bad_path": (
        [ask([1], NodeInfo(), hop_count=99)],
        "Directed SMPs without a possible path were left out.",
    ),
    "mad.damaged bad_icrc": ([QUERY, *with_icrc([REPLY], 1)], "MADs with a bad ICRC were left out."),
    "mad.damaged unchecked": (
        with_icrc([QUERY, REPLY], 0),
        "No reply or trap has a good ICRC, as if the capture spoilt them. All were used unchecked.",
    ),
    "capture.one_way": (
        [ask(1, NodeInfo()), ask(2, NodeInfo())],
        "input has 2 queries and no reply, as if only one direction was captured. What they set is unconfirmed.",
    ),
    "file.unread lines": (
        FABRIC + "?\n" * 10,
        "input: lines that are not in ibnetdiscover's format were left out: 8, 9, 10, 11, 12, 13, 14, 15 and 2 more.",
    ),
    "file.unread truncated": (FABRIC[:-50], "input: nodes or links are missing from it, as if it was cut short."),
    "graph.partial ports": (port_info(1, 4), "These ports have a link whose far end is not known: a[4]."),
    "graph.partial nodes": (node_info([], 0xD), "These nodes may have links that are not shown: 0x000000000000000d."),
    "graph.ambiguous": (
        port_info(9, 1),
        "These nodes have no known GUID, so they and their links may be listed twice: (LID 9).",
    ),
    "link.up": (WITH_SLOW_LINK, "The link a[3] - b[3] came up."),
    "node.renamed": (FABRIC.replace('"h"', '"i"'), "0x000000000000000c was called h, then i."),
    "route.changed": (forwarding(1, 0, 1, 2) + forwarding(1, 0, 1, 1), "The forwarding table of a changed."),
    "trap.routine": (trap(Notice() / TrapChange(lid=1)), "a sent trap 144, a port changed (LID 1)."),
    "port.wait": (
        exchange(1, PortCounters(port=255, transmit_wait=7)),
        "a, over all its ports, had to wait to send: transmit_wait 7.",
    ),
    "link.slow_end": (
        WITH_SLOW_LINK,
        port_info(1, 3, speed_active=1, speed_supported=1) + port_info(2, 3, speed_active=1, speed_supported=7),
        "a[3] - b[3] runs at 4xSDR, below the 4xQDR of 1 of the 2 switch-to-switch links. "
        "One of its ends can do no better.",
    ),
    "link.all_below_supported": (
        WITH_SLOW_LINK,
        A_TO_B_SUPPORTS_QDR + A_TO_H_SUPPORTS_QDR,
        "All 2 links whose ends were both asked run below what both ends support, which is 4xQDR.",
    ),
    "query.retried": ([QUERY, QUERY, REPLY], "Queries were sent again before they were answered."),
    "query.refused": (exchange(1, PortInfo(), status=0x0C), "PortInfo was refused (unsupported attribute) by a."),
    "node.unidentified": (port_info(9, 1), "No NodeInfo was captured for the node (LID 9), so its GUID is not known."),
    "capture.cut mad_missing": (
        [decode(REPLY, 20, wire_length=290)],
        "Skipped frames that the snap length cut before any MAD.",
    ),
    "capture.cut mad_partial": ([decode(REPLY, 100, wire_length=290)], "Skipped MADs that the snap length cut short."),
    "capture.unexamined mad_unknown_link": (make_unknown_link_capture(), "Skipped frames of an unknown link type."),
    "capture.unexamined mad_truncated_file": (
        capture_of([QUERY, REPLY]).read()[:-9],
        "Skipped the rest of input, which is cut short.",
    ),
    "capture.no_management": (
        [LRH(slid=1, dlid=2) / BTH(Opcode.RC_SEND_ONLY, dest_qp=7)],
        "input has no subnet management, administration or performance MADs. Run ibdump on any host while "
        "ibnetdiscover runs there, or give ibnetdiscover's output as a file. RoCE has no subnet manager.",
    ),
}
EARLY_ENDS = {
    "capture.unexamined mad_damaged_file": (False, "Skipped the rest of the input, after damage."),
    "capture.unexamined mad_interrupted": (True, "Skipped the rest of the input, after an interrupt."),
}


def build_fabric(*inputs):
    files = []
    for each in (FABRIC, *inputs):
        file = (
            capture_of(each) if isinstance(each, list) else io.BytesIO(each.encode() if isinstance(each, str) else each)
        )
        file.name = "input"
        files.append(file)
    return ibwire.topology(*files)


def test_every_template_has_a_case():
    templates = {
        f"{entry.code} {variant}".strip()
        for entry in list_entries().values()
        for variant in entry.messages or [""]
        if entry.subject == "fabric" or variant.startswith("mad_")
    }
    assert templates == CASES.keys() | EARLY_ENDS.keys()


def test_a_healthy_fabric_has_no_findings():
    assert build_fabric(GOOD_ROUTES).findings == ()


@pytest.mark.filterwarnings("ignore::ibwire.CaptureWarning")
@pytest.mark.parametrize("template", CASES)
def test_a_fault_is_reported_in_words(template):
    *inputs, message = CASES[template]
    assert message in list_messages(build_fabric(*inputs), template.split()[0])


@pytest.mark.parametrize(("is_interrupt", "message"), EARLY_ENDS.values())
def test_input_that_ended_early_is_reported(is_interrupt, message):
    discovery = Discovery()
    discovery.log_early_end(is_interrupt=is_interrupt)
    assert list_messages(discovery.finish(), "capture.unexamined") == [message]


@pytest.mark.parametrize(
    ("notice", "message"),
    [
        (Notice(is_generic=0, producer=0x2C9, trap_number=7), "a sent a trap of vendor 0x0002c9."),
        (Notice(trap_number=7), "a sent trap 7, of unknown meaning."),
    ],
)
def test_a_trap_of_unknown_meaning_is_reported(notice, message):
    assert list_messages(build_fabric(trap(notice / bytes(54))), "trap.sent") == [message]


def test_findings_come_worst_first():
    severities = [entry.severities[0] for entry in list_entries().values() if entry.subject == "fabric"]
    assert severities == sorted(severities, key=["error", "warning", "info"].index)
    fabric = build_fabric([QUERY, QUERY, REPLY, REPLY, *forwarding(1, 0, 255, 2)])
    assert [finding.code for finding in fabric.findings] == ["route.dead_end", "reply.repeated", "query.retried"]
