"""Every field that has a Wireshark name, against tshark, as text. docs/reference/wireshark.md lists the differences."""

from fnmatch import fnmatchcase
from functools import cache
from random import Random

import pytest
from scapy.layers.inet import IP, TCP
from scapy.layers.inet6 import ICMPv6EchoRequest

import ibwire
from ibwire.capture.files import open_frame_reader
from ibwire.cli.render.field_lines import FieldLayout
from ibwire.cli.render.field_table import format_field_lines
from ibwire.codec import registry
from ibwire.filters import Filter
from ibwire.headers import (
    ARP,
    BTH,
    FETH,
    GRH,
    LACP,
    LLDP,
    LRH,
    PFC,
    RETH,
    RWH,
    UDP,
    ApplicationPriority,
    Ethernet,
    ETSConfiguration,
    FlowControl,
    IPoIB,
    IPoIBCapture,
    IPv4,
    LLDPChassis,
    LLDPEnd,
    LLDPPort,
    LLDPSystemName,
    LLDPTimeToLive,
    ManagementClass,
    Opcode,
    PFCConfiguration,
    RMPPType,
    Service,
)
from ibwire.headers.management.codes import SMP_CLASSES
from ibwire.headers.operations import OPERATIONS, Payload, list_extension_headers
from ibwire.table.pipeline import read_tables
from ibwire.table.selection import apply_filter
from ibwire.table.table import has_field

from support import NO_GUESSING, PCAPS, SHARED, needs_program, needs_shared, run
from support.packets import distinct, management_of_every_kind, roce, write_only
from support.wrappers import ETHER, OVER_IPV4, OVER_IPV6, WRAPPERS

pytestmark = needs_program("tshark")

# test_storage_tshark.py has these.
STORAGE_HEADERS = [name for name, spec in registry.SPECS.items() if spec.protocol]
NAMES = sorted(
    {
        alias
        for entry in registry.iter_named_values()
        if entry.group not in ("_ws", "data", "finding", *STORAGE_HEADERS)
        for alias in entry.aliases
    }
    | {"frame.number", "frame.time_epoch", "frame.time_relative", "frame.time_delta"}
)
GROUPS = {name: {entry.group for entry in registry.lookup(name)} for name in NAMES}
OPTIONS = [*NO_GUESSING, "-o", "ip.defragment:FALSE"]
LISTED_TWICE = ("infiniband.immdt", "infiniband.ieth", "infiniband.variant.crc")
AFTER_THE_BTH = ("deth", "rdeth", "reth", "atomiceth", "aeth", "atomicacketh", "immdt", "ieth", "invariant", "variant")
INFINIBAND = ("infiniband.", "infiniband_link")
FETH_NAMES = {"infiniband.feth.reserved27", "infiniband.feth.sel", "infiniband.feth.plt"}


@cache
def all_names_in_tshark():
    return {line.split("\t")[2] for line in run("tshark", "-G", "fields").splitlines()}


def names_in_tshark():
    """Our Wireshark names that this tshark has. Only the FETH's may be missing, as they are in 4.0."""
    known = all_names_in_tshark()
    assert set(NAMES) - known in (set(), FETH_NAMES)
    return [name for name in NAMES if name in known]


def difference(name, frame, ours, theirs):
    """Why the two may differ here, or None."""
    packet, part = frame.packet, [*name.split("."), ""][1]
    opcode = packet["bth.opcode"]
    if name == "frame.interface_id":
        return "tshark has it only in pcapng and ERF, and numbers ERF's ports as they appear"
    if name in FETH_NAMES and ours:
        return "tshark divides the FETH's bits otherwise than Linux"
    if name.startswith("infiniband.") and part in AFTER_THE_BTH and opcode is not None:
        if packet.bth.service == Service.RD:
            return "tshark takes this BTH for 20 bytes"
        if not theirs and (packet.bth.service in (Service.XRC, Service.CNP) or opcode & 31 > 0x17):
            return "tshark does not know the opcode"
        if part in ("invariant", "variant") and packet.stop:
            return "tshark shows the last bytes of a cut frame as CRC"
        if part in ("invariant", "variant") and packet.trailer and not packet.udp:
            return "tshark takes the CRC from the end of the frame"
        if part in ("invariant", "variant") and not theirs and packet.mad:
            return "tshark loses the CRCs after some MADs"
    if packet.mad and (why := difference_in_a_mad(name, packet, ours, theirs)):
        return why
    if name in ("ipoib.type", "ipoib.reserved") and packet.lrh:
        return "tshark has these only in link type 242"
    if name == "infiniband.rwh.etype" and packet.ipoib:
        return "tshark files a native packet's IPoIB header under the RWH"
    if name in ("infiniband.rwh.etype", "ip.version") and packet._transport_payload().startswith(b"\x08\0\0\0"):
        return "tshark takes any payload that starts with an EtherType for IPoIB"
    if name in ("ipoib.daddr.qpn", "ipoib.dgid") and any(packet.ipoib_capture.unused[:2]):
        return "tshark takes uninitialised memory for a GRH"
    if name == "udp.checksum" and ours == "0x0000" and theirs == "0":
        return "tshark prints a zero checksum over IPv6 in decimal"
    if name in ("frame.len", "frame.cap_len") and packet.flow_control:
        return "tshark counts the filler bytes"
    if packet.nvidia_mirror:
        return "tshark does not know NVIDIA's mirror header"
    return None


def difference_in_a_mad(name, packet, ours, theirs):
    attribute, management_class = name.split(".")[1], packet.mad.management_class
    if packet.trap_switch_key and attribute in ("trap", "smpdirected") and not theirs:
        return "tshark fails on trap 259"
    if packet.sa and packet.headers[-1] == packet.sa and not ours:
        return "tshark reads a record from a table that has none"
    if packet.sa and ours.startswith(f"{theirs},"):
        return "tshark decodes only the first record of a table"
    if attribute == "multicastforwardingtable" and ours.startswith(f"{theirs},"):
        return "tshark shows half of the block"
    if name.endswith(("prim_localgid", "prim_remotegid")) and ours.startswith("::ffff:") and not theirs:
        return "tshark has another name for a GID that holds an IPv4 address"
    if attribute in ("notice", "trap", "informinfo") and management_class not in SMP_CLASSES and not theirs:
        return "tshark decodes these only in an SMP or a record"
    if attribute == "classportinfo" and management_class != ManagementClass.PERFORMANCE and not theirs:
        return "tshark decodes it only in the performance class"
    return None


def compare(path):
    """The names that had equal values somewhere."""
    names = names_in_tshark()
    table = run("tshark", "-n", "-r", path, *OPTIONS, "-T", "fields", *(f"-e{name}" for name in names))
    agreed, unexplained, layout = set(), {}, FieldLayout()
    for frame, line in zip(ibwire.read(path), table.split("\n")[:-1], strict=True):
        present = {"frame", *registry.CRCS, *(header._spec.name for header in frame.packet.headers)}
        for name, theirs in zip(names, line.split("\t"), strict=True):
            ours = layout.line(frame, [name]) if GROUPS[name] & present else ""
            if ours and (theirs == ours or (name in LISTED_TWICE and theirs == f"{ours},{ours}")):
                agreed.add(name)
            elif ours != theirs and not difference(name, frame, ours, theirs):
                unexplained.setdefault(name, (frame.number, ours, theirs, frame["frame.headers"]))
    assert not unexplained, "\n".join(map(str, unexplained.items()))
    return agreed


@needs_shared
def test_fields_match_tshark_on_the_reference_captures(tmp_path):
    paths = [*sorted(SHARED.glob("*/*.pcap")), PCAPS / "ibsim-irregular-diags.pcap.gz"]
    run("mergecap", "-a", "-F", "pcapng", "-w", tmp_path / "all", *paths)
    assert {"infiniband.bth.psn", "infiniband.lrh.dlid", "infiniband.variant.crc"} <= compare(tmp_path / "all")


def with_random_reserved_bits(packet, random):
    """Return a management packet in which the reserved integers differ too."""
    fields = (field for header in packet.headers for field in header._spec.fixed)
    reserved = (field for field in fields if field.attribute.startswith("reserved") and field.form.bits <= 64)
    return packet.replace({field.name: random.getrandbits(field.form.bits) for field in reserved})


def management_variants():
    """Yield MADs with the values that select a view, and with enough random bits to tell each flag from the rest."""
    random = Random(0)
    for packet in management_of_every_kind():
        yield packet
        if packet.directed_path:
            hops = {"mad.hop_pointer": 2, "mad.hop_count": 3, "mad.returning": 1, "mad.status": 0x1C}
            paths = {"directed_path.initial_path": range(64), "directed_path.return_path": range(64, 128)}
            yield packet.replace(hops | paths)
        if packet.path_record:
            for kind in RMPPType:
                yield packet.replace({"rmpp.type": kind, "rmpp.segment": 3, "rmpp.length": 99})
        if packet.mad.management_class == ManagementClass.CM:
            yield from (with_random_reserved_bits(packet, random) for _ in range(4))
        for name in (
            "port_info.capability_mask",
            "trap_change.change_flags",
            "trap_change.other_changes",
            "trap_m_key.is_directed",
        ):
            if packet.smp and packet[name] is not None:
                bits = registry.lookup(name)[0].form.bits
                yield from (packet.replace({name: value}) for value in [0, *(1 << bit for bit in range(bits))])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A capture that has every header and field with a Wireshark name."""
    packets = []
    for opcode in Opcode:
        rest = ibwire.Packet(
            map(distinct, list_extension_headers(opcode)), bytes(32) * (OPERATIONS[opcode].payload != Payload.NONE)
        )
        bth = distinct(BTH, opcode=opcode)
        packets += [distinct(LRH) / distinct(GRH) / bth / rest, roce(opcode) / rest]
    packets += [
        roce(Opcode.RC_ACKNOWLEDGE) / ibwire.headers.AETH(syndrome) for syndrome in (0x05, 0x2A, 0x4B, 0x62, 0x85)
    ]
    packets += [
        LRH() / RWH(ethertype=0x88B5) / bytes(16),
        distinct(FlowControl, op=1) / b"",
        Ethernet() / ARP(),
        Ethernet() / IPv4(more_fragments=1, fragment_offset=185, protocol=17) / bytes(64),
        Ethernet() / PFC(enable=0xA5, quanta=range(1, 9)),
        ibwire.flow_control.pause_frame(77),
    ]
    packets += management_variants()
    packets += [
        IPoIBCapture(dest_qp=0x550, dgid="fe80::7") / IPoIB() / IPv4() / UDP(dst_port=9) / b"data",
        Ethernet() / distinct(LACP, subtype=1, actor_tlv=0x0114, partner_tlv=0x0214, collector_tlv=0x0310),
        Ethernet()
        / LLDP()
        / LLDPChassis()
        / LLDPPort()
        / LLDPTimeToLive(seconds=7)
        / LLDPSystemName(system_name="leaf")
        / PFCConfiguration(willing=1, capacity=3)
        / ETSConfiguration(credit_shaper=1, max_classes=5)
        / ApplicationPriority(table=bytes.fromhex("6312b7 a5001a"))
        / LLDPEnd(),
    ]
    others = [OVER_IPV4 / TCP(options=[("MSS", 1460)]), OVER_IPV6 / ICMPv6EchoRequest(), ETHER / IP(proto=1) / bytes(8)]
    packets += [ibwire.decode(bytes(other)) for other in others]
    packets += [ibwire.decode(*wrap(bytes(write_only()))[::-1]) for name, wrap in WRAPPERS.items() if name != "qinq"]
    path = tmp_path_factory.mktemp("tshark") / "built.pcapng"
    ibwire.write(
        path,
        [*packets, *ibwire.read(PCAPS / "native.pcap"), *ibwire.read(PCAPS / "rxe-rping-ipv4.pcap", filter="cm_req")],
    )
    return path


def test_what_ibwire_builds_has_every_wireshark_field(built):
    # tshark reads an RDETH 8 bytes late, and only half of a multicast block.
    unmatched = {"infiniband.rdeth.eecnxt", "infiniband.multicastforwardingtable.portmask"}
    assert set(NAMES) - FETH_NAMES - compare(built) == unmatched


def tables_of(path):
    with open_frame_reader(path) as reading:
        return list(read_tables(reading))


def test_the_column_path_has_the_text_of_the_packet_path(built):
    frames, tables, layout = list(ibwire.read(built)), tables_of(built), FieldLayout()
    for name in (name for name in NAMES if name.startswith("infiniband")):
        lines = [layout.line(frame, [name]) for frame in frames]
        assert "".join(format_field_lines(table, [name], layout) for table in tables).splitlines() == lines, name
        assert [is_in for table in tables for is_in in has_field(table, name)] == list(map(bool, lines)), name
        assert list(map(Filter(name).matches, frames)) == list(map(bool, lines)), name


def test_names_of_headers_select_the_frames_that_tshark_selects(built):
    aliases = {alias for spec in registry.SPECS.values() for alias in spec.wireshark.split()}
    names = sorted(name for name in aliases & all_names_in_tshark() if name.startswith(INFINIBAND))
    # tshark prints something for each field that a filter would find.
    table = run("tshark", "-n", "-r", built, *OPTIONS, "-T", "fields", *(f"-e{name}" for name in names))
    columns = zip(*(line.split("\t") for line in table.splitlines()), strict=True)
    frames, tables = list(ibwire.read(built)), tables_of(built)
    for name, column in zip(names, columns, strict=True):
        ours = [frame.number for frame in filter(Filter(name).matches, frames)]
        assert ours == [frame.number for table in tables for frame in apply_filter(table, Filter(name)).frames()] != []
        for frame, theirs in zip(frames, column, strict=True):
            is_ours = frame.number in ours
            assert is_ours == bool(theirs) or difference(name, frame, name * is_ours, theirs), (name, frame.number)


def test_each_infiniband_name_works_or_has_a_reason():
    theirs = {name for name in all_names_in_tshark() if name.startswith(INFINIBAND)}
    ours = {*NAMES, *(alias for spec in registry.SPECS.values() for alias in spec.wireshark.split())}
    assert set(filter(registry.explain_unsupported_name, theirs)) == theirs - ours
    for pattern in " ".join(registry.UNSUPPORTED_NAMES).split():
        assert any(fnmatchcase(name, pattern) for name in [*all_names_in_tshark(), "_ws.col.Time"]), pattern


def test_the_feth_has_wiresharks_names_and_linuxs_bits():
    data = bytearray(bytes(LRH() / BTH(opcode=Opcode.RC_FLUSH) / FETH() / RETH()))
    data[20:24] = bytes.fromhex("0000005a")
    packet = ibwire.decode(bytes(data), "infiniband")
    assert [packet[f"infiniband.feth.{name}"] for name in ("reserved27", "sel", "plt")] == [1, 1, 0xA]


def test_link_packets_open_whatever_their_bits(tmp_path):
    ibwire.write(tmp_path / "link.pcap", [FlowControl(fctbs=fctbs) for fctbs in range(4)])
    shown = run("tshark", "-r", tmp_path / "link.pcap", "-Tfields", "-einfiniband_link.fctbs", "-e_ws.malformed")
    assert shown.split() == ["0", "1", "2", "3"]
