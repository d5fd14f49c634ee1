import json
import pickle
from dataclasses import asdict

import pytest

from ibwire.analysis.gateways import GatewayAnalyzer
from ibwire.analysis.gateways.events import extract_gateway_events
from ibwire.analysis.links import LinkAnalyzer
from ibwire.analysis.queries import QueryAnalyzer, extract_mads
from ibwire.capture.batch import Batch
from ibwire.capture.record import Record
from ibwire.cli.render.analysis import format_link_tables
from ibwire.craft.management import request, response, table_response
from ibwire.findings.catalogue import Formatter
from ibwire.headers import (
    ARP,
    BTH,
    DETH,
    LRH,
    UDP,
    GUIDInfo,
    GUIDInfoRecord,
    ICMPv6,
    IPoIB,
    IPv4,
    IPv6,
    LinkAddressOption,
    Method,
    NeighborDiscovery,
    NodeDescription,
    NodeInfo,
    Notice,
    Opcode,
    PathRecord,
    TrapGID,
)
from ibwire.style import Style
from ibwire.table.table import Table
from ibwire.values import LinkAddress

from support.conversations import add_findings, verdicts

GATEWAY, SM, BROADCAST, MS = "10.0.0.254", 1, 0xC000, 10**6


def gid(lid):
    """Hosts have the LIDs below 100, and the gateway's GIDs those from 100."""
    return f"fe80::2:0:0:{lid:x}"


def guid(lid):
    return 2 << 48 | lid


def address(lid):
    return LinkAddress(qpn=0x48, gid=gid(lid)).packed


def ipoib(slid, dlid, psn=0):
    return LRH(slid=slid, dlid=dlid) / BTH(Opcode.UD_SEND_ONLY, dest_qp=0x48, psn=psn) / DETH() / IPoIB()


def asks(host, target=GATEWAY):
    ends = {"sender_ip": f"10.0.0.{host}", "target_ip": target}
    return ipoib(host, BROADCAST) / ARP(32, sender_hardware=address(host), target_hardware=bytes(20), **ends)


def answers(lid, host, own=GATEWAY):
    ends = {"sender_ip": own, "target_ip": f"10.0.0.{host}"}
    return ipoib(lid, host) / ARP(32, operation=2, sender_hardware=address(lid), target_hardware=address(host), **ends)


def resolves(host, lid):
    return [asks(host), answers(lid, host)]


def forwarded(lid, host, psn=1, source="198.51.100.7"):
    return ipoib(lid, host, psn) / IPv4(src=source, dst=f"10.0.0.{host}") / UDP(dst_port=9) / bytes(100)


def path_query(host, lid, number=1, method=None):
    record = PathRecord(sgid=gid(host), dgid=gid(lid))
    return request(record, method, over=LRH(slid=host, dlid=SM), transaction_id=number)


def path(host, lid, dlid=None):
    query = path_query(host, lid)
    return [query, response(query, PathRecord(sgid=gid(host), dgid=gid(lid), slid=host, dlid=dlid or lid))]


def aliases(port, *lids):
    guids = (guid(port), *map(guid, lids), *[0] * (7 - len(lids)))
    return request(GUIDInfo(guids=guids), Method.SET, over=LRH(slid=SM, dlid=port))


def trap(number, lid):
    return request(Notice(trap_number=number) / TrapGID(gid=gid(lid)), Method.TRAP, over=LRH(slid=SM, dlid=2))


def tables_of(items, size, gap=MS):
    """An item is a packet, or an interface and a packet."""
    records = []
    for number, item in enumerate(items, 1):
        interface, packet = item if isinstance(item, tuple) else (0, item)
        records.append(Record(number, number * gap, bytes(packet), packet.wire_length, packet.link, interface))
    return [Table(Batch.of(records[at : at + size])) for at in range(0, len(records), size)]


def analyze_gateways(*items, gap=MS):
    reports = []
    for size in (len(items), 3):
        analyzer = GatewayAnalyzer()
        for table in tables_of(items, size, gap):
            analyzer.feed(pickle.loads(pickle.dumps(extract_gateway_events(table))))
        reports.append(add_findings(*analyzer.finish(gap)))
    assert reports[0] == reports[1]
    json.dumps(asdict(reports[0]))
    return reports[0]


def text(gateways):
    return " ".join(" ".join(format_link_tables(add_findings(*LinkAnalyzer().finish(0, 0)), gateways, Style())).split())


TWO_HOSTS = [*resolves(2, 100), *path(2, 100), *resolves(3, 101), *path(3, 101)]
# Long enough for any answer to have come.
LATER = [forwarded(100, 2)] * 12


def test_which_gid_and_lid_served_each_host():
    report = analyze_gateways(
        *TWO_HOSTS, *resolves(4, 101), forwarded(100, 2), asks(2, "10.0.0.3"), answers(3, 2, "10.0.0.3")
    )
    (gateway,) = report.gateways
    served = [(each.host, each.gid, each.lid, each.frame) for each in gateway.hosts]
    assert served == [("10.0.0.2", gid(100), 100, 2), ("10.0.0.3", gid(101), 101, 6), ("10.0.0.4", gid(101), 101, 10)]
    assert [(each.name, each.hosts, each.packets) for each in gateway.gids] == [(gid(101), 2, 2), (gid(100), 1, 2)]
    assert report.findings == ()
    assert f"{GATEWAY} LID 101 1 2 2" in text(report)


def test_one_gid_is_a_gateway_if_it_forwards():
    assert [each.address for each in analyze_gateways(*resolves(2, 100), forwarded(100, 2)).gateways] == [GATEWAY]
    assert analyze_gateways(*resolves(2, 100), forwarded(100, 2, source=GATEWAY)).gateways == ()


def test_neighbour_discovery_names_a_router():
    host, router = "2001:db8::2", "2001:db8::1"
    asked = ipoib(2, BROADCAST) / IPv6(src=host, dst="ff02::1:ff00:1") / ICMPv6(135) / NeighborDiscovery(target=router)
    told = ipoib(100, 2) / IPv6(src=router, dst=host) / ICMPv6(136) / NeighborDiscovery(flags=6, target=router)
    report = analyze_gateways(asked, told / LinkAddressOption(type=2, address=bytes(2) + address(100)), *LATER)
    assert [(each.address, each.hosts[0].gid) for each in report.gateways] == [(router, gid(100))]
    assert analyze_gateways(asked, *LATER, gap=100 * MS).unanswered[0].protocol == "neighbour"


def test_load_is_by_port_where_guid_info_tells_the_ports():
    hosts = [packet for host in range(2, 18) for packet in resolves(host, 100 + host % 8)]
    assert analyze_gateways(aliases(90, *range(100, 104)), aliases(91, *range(104, 108)), *hosts).findings == ()
    report = analyze_gateways(aliases(90, *range(100, 107)), aliases(91, 107), *hosts)
    assert [(each.name, each.gids, each.hosts) for each in report.gateways[0].ports] == [
        ("LID 90", 7, 14),
        ("LID 91", 1, 2),
    ]
    assert (verdicts(report), report.findings[0].count) == ({"gateway.uneven": "warning"}, 14)


def test_a_host_whose_arp_is_never_answered():
    report = analyze_gateways(*TWO_HOSTS, asks(9), asks(9), asks(9))
    assert [(each.severity, each.frames) for each in report.findings] == [("warning", (9, 10, 11))]
    assert report.findings[0].message == f"10.0.0.9 got no answer to 3 ARP requests for gateway {GATEWAY}."
    assert f"10.0.0.9 {GATEWAY} arp 3 9" in text(report)


def test_an_answer_to_a_later_try_is_only_noted():
    report = analyze_gateways(*TWO_HOSTS, asks(9), *resolves(9, 100))
    assert [(each.frames, each.answered_after_ns) for each in report.unanswered] == [((9,), 2 * MS)]
    assert verdicts(report) == {"gateway.unanswered": "info"}


def test_a_path_query_left_unanswered_is_said_once():
    packets = [*TWO_HOSTS, path_query(2, 101, number=7), *LATER]
    report = analyze_gateways(*packets)
    assert [(each.protocol, each.target, each.frames) for each in report.unanswered] == [("path", gid(101), (9,))]
    assert (verdicts(report), unanswered_mads(packets)) == ({"gateway.unanswered": "warning"}, ())


QUERY = path_query(2, 101, 7, Method.GET_TABLE)


@pytest.mark.parametrize(
    "packets",
    [
        pytest.param([*TWO_HOSTS, asks(2), path_query(2, 101)], id="at the end"),
        pytest.param([asks(2), asks(2), asks(2), path_query(2, 100), path_query(2, 100)], id="one direction"),
        pytest.param([*TWO_HOSTS, asks(9), *LATER], id="another host's broadcast"),
        pytest.param([*TWO_HOSTS, asks(2, "10.0.0.2"), asks(2, "10.0.0.2"), *LATER], id="gratuitous"),
        pytest.param([*TWO_HOSTS, asks(9), (2, asks(9)), answers(100, 9), *LATER], id="seen at two taps"),
        pytest.param([*TWO_HOSTS, QUERY, *table_response(QUERY, []), *LATER], id="no such path"),
    ],
)
def test_what_is_not_unanswered(packets):
    assert analyze_gateways(*packets).unanswered == ()


def in_record(port, lid):
    record = GUIDInfoRecord(lid=port, guids=(guid(port), guid(lid), *[0] * 6))
    return response(request(record, over=LRH(slid=2, dlid=SM)))


@pytest.mark.parametrize(
    ("packets", "move"),
    [
        ([aliases(90, 100), aliases(91, 101, 100)], ("guid_info", "LID 90", "LID 91", (9, 10))),
        ([in_record(90, 100), in_record(91, 100)], ("guid_info", "LID 90", "LID 91", (9, 10))),
        ([trap(65, 100), trap(64, 100)], ("trap", "out of service", "in service", (9, 10))),
        (path(2, 100, dlid=120), ("lid", "LID 100", "LID 120", (4, 10))),
        ([forwarded(100, 2, 1), (2, forwarded(100, 2, 2))], ("interface", "interface 0", "interface 2", (9, 10))),
    ],
)
def test_each_sign_of_a_failover(packets, move):
    report = analyze_gateways(*TWO_HOSTS, *packets)
    assert [(each.gid, each.sign, each.before, each.after, each.frames) for each in report.moves] == [(gid(100), *move)]
    assert (verdicts(report), report.findings[0].frames) == ({"gateway.failover": "warning"}, move[-1])
    assert f"{gid(100)} {move[1]} {move[2]} 9 ms" in text(report)


@pytest.mark.parametrize(
    "packets",
    [
        pytest.param([trap(65, 2), trap(64, 2)], id="a host restarts"),
        pytest.param([trap(64, 100)], id="a gateway starts"),
        pytest.param([aliases(90, 100), response(aliases(90, 100))], id="the same port"),
        pytest.param([request(aliases(90, 100).guid_info, Method.SET, path=[1]), aliases(90, 100)], id="two names"),
        pytest.param([(tap, forwarded(100, 2, psn)) for psn in (1, 2) for tap in (2, 0)], id="two taps"),
        pytest.param([*path(2, 50, dlid=50), *path(3, 50, dlid=51), *path(2, 50, dlid=50)], id="several LIDs"),
    ],
)
def test_what_is_no_failover(packets):
    assert analyze_gateways(*TWO_HOSTS, *packets).moves == ()


def unanswered_mads(packets):
    analyzer = QueryAnalyzer()
    for table in tables_of(packets, 3, 200 * MS):
        analyzer.feed(pickle.loads(pickle.dumps(extract_mads(table))))
    return tuple(map(Formatter().make_diagnosis, analyzer.detect()))


def test_a_directed_query_that_times_out_has_its_path_and_last_known_node():
    packets = []
    leaf = NodeInfo(node_type=2, port_count=8, node_guid=0x20, port_guid=0x20, local_port=1)
    for number, attribute in enumerate((leaf, NodeDescription("leaf-1"))):
        query = request(type(attribute)(), path=[1], transaction_id=number)
        packets += [query, response(query, attribute, return_path=[1])]
    assert unanswered_mads(packets) == ()
    (finding,) = unanswered_mads(packets + [request(NodeInfo(), path=[1, 5], transaction_id=9)] * 2)
    assert (finding.code, finding.severity, finding.frames) == ("mad.unanswered", "warning", (5, 6))
    assert all(words in finding.message for words in ("path 0,1,5", "leaf-1", "port 5"))
