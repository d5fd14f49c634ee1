"""Building, reading and describing MADs."""

import io
import json
from random import Random

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire import headers
from ibwire.capture.summary import summarize_packet
from ibwire.craft import management, reassemble
from ibwire.craft.anonymizer import Anonymizer
from ibwire.filters import Filter
from ibwire.fuzzing import management_packets, mutated_packets
from ibwire.headers import (
    BTH,
    DETH,
    LRH,
    MAD,
    RMPP,
    SA,
    SMP,
    UDP,
    CMIPv4,
    CMReject,
    CMRequest,
    DirectedPath,
    DirectedSMP,
    Ethernet,
    IPv4,
    LinearForwarding,
    LinkRecord,
    Method,
    NodeDescription,
    NodeInfo,
    NodeRecord,
    Notice,
    Opcode,
    PathRecord,
    PortInfo,
    PortState,
    TrapPort,
    VendorMAD,
)
from ibwire.headers.rules import validate
from ibwire.scapy import to_scapy
from ibwire.values import GID

from support import PCAPS, SHARED, needs_shared
from support.in_process import ibwire_in_process
from support.packets import distinct, management_of_every_kind, rebuilt, received

GENERAL = LRH() / BTH(Opcode.UD_SEND_ONLY, dest_qp=1) / DETH(src_qp=1)
EDR = {"width_active": 2, "speed_active": 4, "speed_ext_active": 2}


def frames_of(packets):
    file = io.BytesIO()
    ibwire.write(file, packets)
    return list(ibwire.read(io.BytesIO(file.getvalue())))


def codes(packet):
    return [problem.code for problem in validate(received(packet))]


def test_the_summary_of_a_directed_answer():
    asked = management.request(PortInfo(), path=[1, 4], attribute_modifier=3)
    answer = management.response(asked, PortInfo(state=PortState.ACTIVE, lid=7, **EDR), return_path=[2, 5])
    assert summarize_packet(received(asked)).startswith("SubnGet PortInfo port 3 path 0,1,4 icrc=good")
    assert summarize_packet(received(answer)).startswith("SubnGetResp PortInfo port 3 path 0,1,4: Active 4xEDR LID 7 ")
    assert (received(answer).mad.status_word, answer.directed_path.return_path[:4]) == (0x8000, (0, 2, 5, 0))


def test_stacking_fills_in_the_class_the_attribute_and_the_size():
    cases = {
        MAD() / SMP() / NodeInfo(): "0101 0101 0011",
        MAD() / DirectedSMP() / PortInfo() / DirectedPath(): "0181 0101 0015",
        MAD() / RMPP() / SA() / PathRecord(): "0103 0201 0035",
        MAD() / RMPP() / VendorMAD(): "0130 0101 0000",
        MAD() / CMRequest() / CMIPv4() / b"hello": "0107 0203 0010",
    }
    for packet, opening in cases.items():
        data = bytes(packet)
        assert (len(data), (data[:4] + data[16:18]).hex(" ", 2)) == (256, opening)
        assert bytes(to_scapy(packet)) == data


def test_scapy_fills_in_the_same():
    from ibwire import scapy as layers

    theirs = layers.MAD() / layers.RMPP() / layers.SA() / layers.PathRecord(dlid=4)
    assert bytes(theirs) == bytes(MAD() / RMPP() / SA() / PathRecord(dlid=4))
    theirs = layers.MAD() / layers.SMP() / layers.NodeDescription(description="leaf1")
    assert bytes(theirs) == bytes(MAD() / SMP() / NodeDescription(description="leaf1"))


def test_stacking_another_attribute_on_a_decoded_header_renames_it():
    old = received(management.request(NodeInfo(), Method.SET))
    new = received(ibwire.Packet(old.headers[:-1]) / PortInfo())
    assert (new.mad.attribute_id, new.mad.method, new.icrc.status) == (0x15, Method.SET, "good")


@settings(max_examples=5 * settings.default.max_examples)
@given(management_packets())
def test_any_mad_is_well_formed_and_round_trips(built):
    packet, wire = received(built), bytes(built)
    assert [type(header) for header in built] == [type(header) for header in packet][: len(built.headers)]
    assert (packet["payload.transport_length"], validate(packet), packet.icrc.status) == (256, (), "good")
    assert bytes(rebuilt(packet)) == bytes(packet / b"") == bytes(to_scapy(packet)) == wire
    assert summarize_packet(packet).isprintable()


@given(management_packets(), st.integers(0, 290))
def test_a_cut_mad_keeps_its_headers_and_blames_the_capture(built, size):
    wire = bytes(built)
    cut = ibwire.decode(wire[: min(size, len(wire) - 1)], built.link, wire_length=len(wire))
    assert cut.headers == received(built).headers[: len(cut.headers)]
    assert {problem.code for problem in validate(cut)} == {"capture.cut"}
    assert bytes(rebuilt(cut)) == bytes(cut.replace()) == bytes(to_scapy(cut)) == bytes(cut)


@settings(max_examples=3 * settings.default.max_examples)
@given(mutated_packets(management_packets()))
def test_a_mutated_mad_raises_what_its_mutator_promises(case):
    assert case.finding in (None, *(each.code for each in ibwire.check(io.BytesIO(capture_of(case.packets))).findings))


def capture_of(packets):
    ibwire.write(file := io.BytesIO(), packets)
    return file.getvalue()


def test_only_256_bytes_to_or_from_a_management_queue_are_a_mad():
    def datagram(dest_qp, src_qp, size):
        return LRH() / BTH(Opcode.UD_SEND_ONLY, dest_qp=dest_qp) / DETH(src_qp=src_qp) / b"\1\4".ljust(size, b"\0")

    assert [bool(received(datagram(*each)).mad) for each in [(1, 9, 256), (9, 1, 256), (9, 9, 256)]] == [
        True,
        True,
        False,
    ]
    assert (received(datagram(1, 1, 252)).mad, codes(datagram(1, 1, 252))) == (None, ["mad.size"])
    assert codes(datagram(9, 9, 252)) == []


def test_a_malformed_mad_is_reported():
    assert codes(GENERAL / MAD(base_version=2) / CMReject()) == ["mad.version"]
    assert codes(GENERAL / MAD() / SMP() / NodeInfo()) == ["mad.qp"]
    assert codes(management.request(NodeInfo(), path=[1], hop_pointer=3)) == ["mad.path"]
    assert codes(ibwire.decode(ibwire.encode(GENERAL / MAD() / CMReject(), pad=b""), "infiniband")) == ["mad.size"]


def test_a_mad_that_cannot_be_built_raises():
    for make, message in [
        (lambda: management.request(BTH()), "BTH is no attribute of any MAD"),
        (lambda: management.request(PathRecord(), path=[1]), "no attribute of that class"),
        (lambda: management.request(NodeInfo(), path=[1] * 64), "at most 63 hops"),
        (lambda: management.response(LRH() / BTH()), "is no management datagram"),
        (lambda: management.table_response(management.request(NodeInfo()), []), "only a query of the SA"),
        (lambda: NodeDescription(description="x" * 65), r"must be text\[64\]"),
    ]:
        with pytest.raises(ibwire.EncodeError, match=message):
            make()


def test_a_trap_has_its_details_wherever_it_goes():
    trap = Notice(issuer_lid=5, trap_number=130) / TrapPort(lid=5, port=3)
    for options, last in [
        ({}, "trap_port"),
        ({"path": [1]}, "directed_path"),
        ({"management_class": 3}, "notice_issuer"),
    ]:
        packet = received(management.request(trap, Method.TRAP, **options))
        assert packet.headers[-1]._spec.name == last
        assert "trap 130 from LID 5, too many buffer overruns (LID 5 port 3)" in summarize_packet(packet)


@pytest.mark.parametrize(
    ("fields", "port0", "rate"),
    [
        (EDR, None, "4xEDR"),
        (EDR, {"capability_mask": 0x4000}, "4xEDR"),
        (EDR, {"capability_mask": 0x2}, "4xQDR"),
        (EDR | {"capability_mask": 0x2}, None, "4xQDR"),
        (EDR | {"speed_ext2_active": 1}, {"capability_mask": 0xC000, "capability_mask2": 0x800}, "4xXDR"),
        (EDR | {"speed_ext2_active": 1}, {"capability_mask": 0xC000}, "4xEDR"),
        (EDR | {"width_active": 3}, None, "None"),
    ],
)
def test_extended_speeds_count_only_where_the_port_has_them(fields, port0, rate):
    assert str(PortInfo(**fields).rate(port0 and PortInfo(**port0))) == rate


# From Linux's include/rdma/ibta_vol1_c12.h, for the messages that tshark and libibmad lack: byte, bit and width.
LINUX = {
    "cm_req": "vendor_id 5.0.24 flow_label 88.0.20 packet_rate 91.2.6 alternate_flow_label 132.0.20 "
    "alternate_packet_rate 135.2.6 alternate_local_gid 100.0.128 alternate_remote_gid 116.0.128",
    "cm_mra": "local_comm_id 0.0.32 remote_comm_id 4.0.32 message 8.0.2 service_timeout 9.0.5",
    "cm_lap": "remote_qpn 12.0.24 remote_response_timeout 15.0.5 local_lid 20.0.16 remote_lid 22.0.16 "
    "local_gid 24.0.128 remote_gid 40.0.128 flow_label 56.0.20 traffic_class 59.0.8 hop_limit 60.0.8 "
    "packet_rate 61.2.6 sl 62.0.4 subnet_local 62.4.1 ack_timeout 63.0.5",
    "cm_apr": "info_length 8.0.8 status 9.0.8 info 12.0.576",
    "cm_sidr_req": "request_id 0.0.32 p_key 4.0.16 service_id 8.0.64",
    "cm_sidr_rep": "status 4.0.8 info_length 5.0.8 qpn 8.0.24 service_id 12.0.64 q_key 20.0.32 info 24.0.576",
}


@pytest.mark.parametrize("name", LINUX)
def test_the_cms_fields_lie_where_linux_has_them(name):
    data, words = Random(name).randbytes(232), LINUX[name].split()
    header = ibwire.decode(data, name).headers[0]
    for field, place in zip(words[::2], words[1::2], strict=True):
        byte, bit, width = map(int, place.split("."))
        raw = header._values[header._spec.fields[field].index]
        wanted = int.from_bytes(data) >> 8 * (232 - byte) - bit - width & (1 << width) - 1
        assert (int.from_bytes(raw) if isinstance(raw, bytes) else raw) == wanted, field


@needs_shared
def test_a_reject_is_in_words():
    lines = ibwire_in_process(
        "dissect", SHARED / "lab/rxe-cm-reject.pcap", "-Y", "cm_rej || cm_req"
    ).stdout.splitlines()
    assert "to TCP port 7999 of 192.0.2.2" in lines[0]
    assert "refuses REQ, invalid service ID: nothing listens on that port or service" in lines[1]


class TestTables:
    QUERY = management.request(NodeRecord(), Method.GET_TABLE, transaction_id=9)
    RECORDS = tuple(NodeRecord(lid=lid, node_guid=lid << 8, description=f"host{lid}") for lid in range(1, 8))

    def test_the_lengths_count_the_sa_header_of_each_segment(self):
        segments = [received(each) for each in management.table_response(self.QUERY, self.RECORDS)]
        # 7 x 112 bytes take four segments of 200.
        assert [(each.rmpp.flags, each.rmpp.length) for each in segments] == [(3, 864), (1, 0), (1, 0), (5, 204)]
        assert [len(each.all(NodeRecord)) for each in segments] == [1, 0, 0, 0]
        assert "GetTableResp NodeRecord segment 4 (last)" in summarize_packet(segments[-1])

    @given(st.permutations([0, 1, 2, 3, 1, 3, 0]))
    def test_in_any_order_and_however_often(self, order):
        segments = management.table_response(self.QUERY, self.RECORDS)
        query, answer = management.transfers(frames_of([self.QUERY, *(segments[at] for at in order)]))
        assert (query.mad.method, answer.records, answer.is_complete) == (Method.GET_TABLE, self.RECORDS, True)
        assert [frame["rmpp.segment"] for frame in answer.frames] == [1, 2, 3, 4]

    def test_a_lost_segment_leaves_the_records_before_it(self):
        first, second, _, last = management.table_response(self.QUERY, self.RECORDS)
        (answer,) = management.transfers(frames_of([first, second, last]))
        assert (answer.records, answer.is_complete, len(answer.frames)) == (self.RECORDS[:3], False, 3)

    def test_a_table_from_above_the_rmpp_layer_is_complete_only_if_it_is_empty(self):
        found = management.transfers(ibwire.read(PCAPS / "ibsim-irregular-diags.pcap.gz"))
        seen = {(each.mad.method == Method.GET_TABLE_RESP, bool(each.records), each.is_complete) for each in found}
        assert {each[1:] for each in seen if each[0]} == {(True, False), (False, True)}
        assert all(is_complete for is_table, _, is_complete in seen if not is_table)

    def test_an_acknowledgement_and_an_empty_table_hold_no_record(self):
        (empty,) = management.table_response(self.QUERY, [])
        ack = self.QUERY.replace(rmpp=RMPP(1, 2, 31, 1, segment=1, length=64))
        assert [(each.records, each.is_complete) for each in management.transfers(frames_of([empty, ack]))] == [
            ((), True)
        ]
        assert summarize_packet(received(empty)).startswith("SubnAdmGetTableResp NodeRecord: no records")
        assert "ACK of segment 1, window to 64" in summarize_packet(received(ack))

    def test_records_are_lists_in_columns_json_and_filters(self, tmp_path):
        links = [LinkRecord(from_lid=lid, to_lid=lid + 1) for lid in range(1, 26)]
        asked = management.request(LinkRecord(from_lid=9), Method.GET_TABLE, over=LRH() / headers.GRH())
        path = tmp_path / "links.pcap"
        ibwire.write(path, [asked, *management.table_response(asked, links), management.request(NodeInfo())])
        column = ibwire.scan(path).select(pl.col("link_record.from_lid")).collect().to_series()
        assert column.to_list() == [[9], list(range(1, 26)), None]
        cells = ibwire_in_process("export", path, "-o", "-", "-e", "link_record.from_lid").stdout.splitlines()
        assert cells[1:3] == ["9", ";".join(map(str, range(1, 26)))]
        shown = json.loads(ibwire_in_process("dissect", "--json", path, "-Y", "link_record.to_lid == 13").stdout)
        assert [each["from_lid"] for each in shown["link_record"]] == list(range(1, 26))


def test_an_array_is_filtered_by_its_items():
    (frame,) = frames_of([management.request(LinearForwarding(ports=[255, 1, 3] + [255] * 61), Method.SET)])
    holds = ["== 3", "!= 2", "in {2..4}", "& 0x80", f'== "255 1 3{" 255" * 61}"']
    fails = ["== 2", "!= 3", "in {4..9}", "=== 255"]
    name = "infiniband.linearforwardingtable.port"
    assert [Filter(f"{name} {test}").matches(frame) for test in holds + fails] == [True] * 5 + [False] * 4


HOSTILE = ["<script>", "=1+1", 'a"b', "\x1b[2J", b"caf\xe9\0junk", "\u202eevil\n"]


@pytest.mark.parametrize("name", HOSTILE)
def test_a_node_name_stays_text(tmp_path, name):
    packet = management.response(management.request(NodeDescription()), NodeDescription(description=name))
    ibwire.write(path := tmp_path / "name.pcap", [packet])
    text = received(packet).node_description.description
    assert (text, bytes(rebuilt(received(packet)))) == (name if isinstance(name, str) else r"caf\xe9", bytes(packet))
    field = "node_description.description"
    for words in (["dissect"], ["dissect", "-V"], ["dissect", "-Tfields", "-e", field]):
        assert all(line.isprintable() for line in ibwire_in_process(*words, path).stdout.splitlines())
    cell = ibwire_in_process("export", path, "-o", "-", "-e", field).stdout.splitlines()[1]
    assert cell.isprintable()
    assert not cell.lstrip('"').startswith("=")


def test_a_node_name_can_be_filtered_and_set(tmp_path):
    ibwire.write(
        path := tmp_path / "a.pcap",
        [management.request(NodeDescription(description=name)) for name in ("leaf1", "spine")],
    )
    assert (
        ibwire_in_process(
            "rewrite",
            path,
            tmp_path / "b.pcap",
            "-Y",
            'node_description.description contains "ea"',
            "--set",
            "node_description.description=x y",
        ).returncode
        == 0
    )
    (frame,) = ibwire.read(tmp_path / "b.pcap", filter='infiniband.nodedescription.nodestring == "x y"')
    assert frame.packet.icrc.status == "good"


def test_a_mad_is_a_whole_message_to_reassemble():
    packet = management.request(distinct(CMReject))
    (message,) = reassemble([packet])
    assert message.data == bytes(packet)[28:-6]


class TestAnonymising:
    def test_no_attribute_keeps_an_address_a_key_or_a_name(self):
        for built in management_of_every_kind():
            packet = received(built)
            new = Anonymizer(b"key")(packet)
            assert (new._stack, new.icrc.status) == (packet._stack, "good")
            for placed in packet._stack.upper_headers:
                for member in placed.spec.fields.values():
                    telling = member.attribute.removesuffix("s").endswith(
                        ("guid", "gid", "key", "name", "description", "src", "dst", "prefix")
                    )
                    bits = placed.bits(member)
                    if telling and bits.read(bytes(packet)):
                        assert bytes(packet)[bits.start : bits.stop] not in bytes(new), member.name

    def test_the_stale_bytes_of_a_get_are_not_kept(self):
        stale = bytes(range(1, 65))
        asked = management.request(ibwire.decode(stale, "port_info").port_info, path=[1])
        asked = asked.replace({"directed_path.initial_path": stale})
        new = Anonymizer(b"key")(received(asked))
        assert (bytes(new.port_info), new.directed_path.initial_path) == (bytes(64), (1, 2, *bytes(62)))
        counters = Anonymizer(b"key")(received(management.request(headers.PortCounters(port=3, receive_data=7))))
        assert counters.port_counters == headers.PortCounters(port=3)

    def test_one_address_has_one_stand_in_wherever_it_is(self):
        anonymise, guid, prefix = Anonymizer(b"key"), 0x0002C90300001234, 0xFEC0 << 48
        request = CMRequest(service_id=0x01060050, local_gid="::ffff:10.1.2.3") / CMIPv4(src="10.1.2.3")
        cm, node, port, path = (
            anonymise(received(management.request(attribute, None if over else Method.SET, over=over)))
            for attribute, over in [
                (request, Ethernet() / IPv4(src="10.1.2.3") / UDP()),
                (NodeInfo(port_guid=guid), None),
                (PortInfo(gid_prefix=prefix), None),
                (PathRecord(sgid=GID.from_guid(guid, prefix)), None),
            ]
        )
        assert cm.ipv4.src == cm.cm_ipv4.src == cm.cm_req.local_gid.removeprefix("::ffff:") != "10.1.2.3"
        assert GID(path.path_record.sgid) == GID.from_guid(node.node_info.port_guid, port.port_info.gid_prefix)
