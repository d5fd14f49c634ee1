"""IPoIB, LLDP with DCBX, and LACP. Their fields are held against tshark in tests/codec."""

import pickle

import pytest
from scapy.contrib import lacp, lldp
from scapy.layers.l2 import Ether

import ibwire
from ibwire.capture.summary import summarize_packet
from ibwire.craft import Connection, End, reassemble
from ibwire.craft.anonymizer import Anonymizer
from ibwire.headers import (
    ARP,
    BTH,
    DETH,
    LACP,
    LLDP,
    LRH,
    TCP,
    UDP,
    ApplicationPriority,
    Ethernet,
    IPoIB,
    IPoIBCapture,
    IPv4,
    IPv6,
    LLDPChassis,
    LLDPEnd,
    LLDPOther,
    LLDPPort,
    LLDPSystemName,
    LLDPTimeToLive,
    Opcode,
    PFCConfiguration,
)
from ibwire.headers.rules import validate
from ibwire.values import GID, LinkAddress

from support import SHARED, needs_program, needs_shared, run
from support.packets import rebuilt, received, roce

DATAGRAM = LRH() / BTH(Opcode.UD_SEND_ONLY) / DETH()
CARRIED = IPoIB() / IPv4() / UDP(dst_port=9) / b"data"


def names(packet):
    return " ".join(header._spec.name for header in packet.headers)


def test_a_send_is_ipoib_only_if_all_adds_up():
    cargo = bytes(CARRIED)
    assert names(received(DATAGRAM / cargo)) == "lrh bth deth ipoib ipv4 udp"
    assert names(received(LRH() / BTH() / cargo)) == "lrh bth ipoib ipv4 udp"
    for other in (cargo + bytes(4), cargo[:3] + b"\1" + cargo[4:], cargo[:4] + b"\x65" + cargo[5:], cargo[:6], b""):
        packet = received(DATAGRAM / other)
        assert (packet.payload, packet.stop, validate(packet)) == (other, None, ())
    assert received(roce() / cargo).payload == cargo


def test_connected_mode_has_its_headers_in_the_first_packet():
    whole = bytes(IPoIB() / IPv6() / TCP() / bytes(3000))
    connection = Connection(End(1, qpn=7), End(2, qpn=8), mtu=1024)
    packets = [received(each) for each in connection.send(whole)]
    assert [names(each) for each in packets] == ["lrh bth ipoib ipv6 tcp", "lrh bth", "lrh bth"]
    assert [validate(each) for each in packets] == [()] * 3
    assert (packets[0]["tcp.checksum_status"], packets[0]["payload.transport_length"]) == ("unchecked", 1024)
    (message,) = reassemble(packets)
    assert message.data == whole


def test_roce_inside_ipoib_stays_payload():
    inner = bytes(IPoIB() / IPv4() / UDP() / BTH() / b"four")
    packet = received(DATAGRAM / inner)
    assert (names(packet), packet.icrc.status) == ("lrh bth deth ipoib ipv4 udp", "good")
    assert bytes(packet.replace()) == bytes(packet)


def test_an_edit_inside_ipoib_keeps_every_length_and_check():
    packet = received(DATAGRAM / CARRIED).replace({"ipv4.src": "10.9.9.9"}, payload=b"longer than before")
    assert (packet.udp.length, validate(packet)) == (26, ())
    assert {packet[name] for name in ("icrc.status", "vcrc.status", "ipv4.checksum_status", "udp.checksum_status")} == {
        "good"
    }


def test_link_type_242_with_and_without_the_capture_header():
    prefixed = IPoIBCapture(unused=bytes(IPoIB(0x0800)) * 5, dest_qp=9, dgid="fe80::5") / CARRIED
    assert names(received(prefixed)) == "ipoib_capture ipoib ipv4 udp"
    assert received(prefixed).ipoib_capture.destination == LinkAddress(qpn=9, gid="fe80::5")
    assert names(received(IPoIB() / IPv4() / UDP(dst_port=9) / bytes(100))) == "ipoib ipv4 udp"
    assert names(ibwire.decode(bytes(prefixed), IPoIBCapture)) == "ipoib_capture ipoib ipv4 udp"


def test_the_name_ipoib_is_the_link_and_the_class_is_the_header():
    data = bytes(IPoIB(0x1234)) + bytes(60)
    assert names(ibwire.decode(data, "ipoib")) == "ipoib_capture ipoib"
    packet = pickle.loads(pickle.dumps(ibwire.decode(data, IPoIB)))
    assert (names(packet), packet.link, packet.payload) == ("ipoib", "ipoib", bytes(60))
    assert names(packet.replace({"ipoib.reserved": 1})) == "ipoib"


@needs_shared
@needs_program("tshark")
@pytest.mark.parametrize("name", ["ipoib-dlt242", "ib-wireshark-wiki-sample"])
def test_link_addresses_in_arp_are_those_that_tshark_finds(name):
    path = SHARED / f"public/{name}.pcap"
    theirs = run("tshark", "-r", path, "-Y", "arp", "-Tfields", "-earp.src.hw", "-earp.dst.hw").split()
    arps = [frame.packet.arp for frame in ibwire.read(path, filter="arp")]
    assert [each.hex() for arp in arps for each in (arp.sender_hardware, arp.target_hardware)] == theirs != []


def test_udp_inside_ipoib_is_not_taken_for_roce_on_another_port(tmp_path):
    ibwire.write(tmp_path / "a.pcap", [DATAGRAM / CARRIED])
    assert ibwire.check(tmp_path / "a.pcap").findings == ()


def test_a_link_address_is_anonymised_as_its_gid_is():
    address = LinkAddress(flags=0x80, qpn=0x48, gid=GID.from_guid(0x0002C90300001234))
    arp = ARP(hardware_type=32, sender_hardware=address.packed, target_hardware=bytes(20))
    built = LRH() / ibwire.headers.GRH(sgid=address.gid) / BTH(Opcode.UD_SEND_ONLY) / DETH() / IPoIB() / arp
    new = Anonymizer(b"key")(received(built))
    assert LinkAddress.parse(new.arp.sender_hardware) == LinkAddress(qpn=0x48, gid=new.grh.sgid) != address


OPENING = Ethernet() / LLDP() / LLDPChassis() / LLDPPort(subtype=5, id=b"swp1") / LLDPTimeToLive()


def test_lldp_as_scapy_builds_it():
    theirs = (
        Ether(src="02:00:00:00:00:01", dst="01:80:c2:00:00:0e")
        / lldp.LLDPDUChassisID(subtype=4, id="02:00:00:00:00:09")
        / lldp.LLDPDUPortID(subtype=5, id=b"swp1")
        / lldp.LLDPDUTimeToLive(ttl=120)
        / lldp.LLDPDUSystemName(system_name=b"leaf1")
        / lldp.LLDPDUPortDescription(description=b"to host")
        / lldp.LLDPDUGenericOrganisationSpecific(org_code=0x80C2, subtype=0x0B, data=b"\x88\x08")
        / lldp.LLDPDUGenericOrganisationSpecific(org_code=0x80C2, subtype=0x0C, data=bytes.fromhex("00 6312b7 65001a"))
        / lldp.LLDPDUEndOfLLDPDU()
    )
    packet = ibwire.decode(bytes(theirs))
    assert summarize_packet(packet) == (
        'chassis 02:00:00:00:00:09, port swp1, "leaf1", PFC on 3 (willing), '
        "UDP port 4791 at priority 3, DSCP 26 at priority 3"
    )
    assert (packet["lldp_tlv.data"], packet["dcbx_app.protocol"], bytes(rebuilt(packet))) == (
        b"to host",
        (4791, 26),
        bytes(theirs),
    )


def test_lldp_may_end_without_its_last_tlv_but_not_inside_one():
    whole = bytes(OPENING / PFCConfiguration(enable=8))
    assert (ibwire.decode(whole).stop, ibwire.decode(whole).dcbx_pfc.enable) == (None, 8)
    assert ibwire.decode(whole[:-1]).stop.layer == "dcbx_pfc"
    assert len(bytes(OPENING / LLDPEnd())) == 60


def test_a_dcbx_tlv_of_another_length_is_left_opaque():
    packet = received(OPENING / LLDPOther(data=bytes.fromhex("0080c20b880800")) / LLDPOther(data=b"x") / LLDPEnd())
    assert (packet.dcbx_pfc, len(packet.all(LLDPOther)), packet.stop) == (None, 2, None)


def test_lldp_is_anonymised_but_for_its_settings():
    table = bytes.fromhex("6312b7")
    built = OPENING / LLDPSystemName(system_name="secret-leaf") / ApplicationPriority(table=table) / LLDPEnd()
    new = Anonymizer(b"key")(received(built))
    assert (names(new), new.dcbx_app.table) == (names(built), table)
    assert not any(secret in bytes(new) for secret in (b"secret", b"swp1"))


def test_lacp_as_scapy_builds_it():
    body = lacp.LACP(
        version=1,
        actor_system="02:00:00:00:00:07",
        actor_key=17,
        actor_port_number=3,
        actor_state=0x3D,
        partner_port_number=4,
    )
    theirs = bytes(Ether(src="02:00:00:00:00:01", dst="01:80:c2:00:00:02") / lacp.SlowProtocol() / body)
    ours = LACP(
        actor_system_priority=0,
        actor_system="02:00:00:00:00:07",
        actor_key=17,
        actor_port_priority=0,
        actor_port=3,
        actor_state=0x3D,
        partner_system_priority=0,
        partner_system=bytes(6),
        partner_port_priority=0,
        partner_port=4,
    )
    assert bytes(Ethernet(dst="01:80:c2:00:00:02") / ours) == theirs
    assert "(active, aggregates, in sync, collecting, distributing)" in summarize_packet(ibwire.decode(theirs))
