"""What `rewrite --anonymize` must remove, and what it must keep."""

import gzip
from contextlib import suppress
from random import Random
from struct import pack

import pytest
from capture.handmade import ACK, LITTLE, erf, padded, pcap

import ibwire
import ibwire.sim.headers
from ibwire import headers as h
from ibwire.codec.fields import Padding
from ibwire.codec.forms import LittleEndian, Unsigned
from ibwire.codec.registry import SPECS
from ibwire.craft import management
from ibwire.craft.anonymizer import Anonymizer
from ibwire.headers import Method
from ibwire.values import GID

from support import PCAPS
from support.in_process import ibwire_in_process, output_of
from support.packets import received, write_only

KEY = "a stored key"
GUID = 0xB8599F0300D4C3A2
SECRET = b"db7.corp.example"
anonymise = Anonymizer(KEY.encode())


def anonymised(tmp_path, packets, *words):
    ibwire.write(tmp_path / "in.pcapng", packets)
    output_of("rewrite", tmp_path / "in.pcapng", tmp_path / "out.pcapng", "--anonymize", "--key", KEY, *words)
    return [frame.packet for frame in ibwire.read(tmp_path / "out.pcapng")]


def survives(value, data):
    """Return whether any three bytes in a row of `value` are in `data`."""
    return any(value[at : at + 3] in data for at in range(len(value) - 2))


COUNTERS = """
    transmit_data receive_data transmit_packets receive_packets unicast_transmit_packets unicast_receive_packets
    multicast_transmit_packets multicast_receive_packets symbol_errors link_recoveries link_downs receive_errors
    remote_physical_errors switch_relay_errors transmit_discards transmit_constraint_errors receive_constraint_errors
    link_integrity_errors buffer_overruns vl15_drops transmit_wait qp1_drops
"""
# Fields of 6 bytes or more that are kept, whole or in part. Review a field before you add it.
KEPT = {
    "Pause times": "pfc.quanta",
    "Shares and algorithms of traffic classes": (
        "dcbx_ets.bandwidth dcbx_ets.algorithms dcbx_ets_recommendation.bandwidth dcbx_ets_recommendation.algorithms"
    ),
    "Priorities by port, EtherType or DSCP": "dcbx_app.table",
    "The flags and QPN of an IPoIB link address; its GID is mapped": (
        "arp.sender_hardware arp.target_hardware link_address_option.address"
    ),
    "Samples of counters": "port_samples_result.counters",
    "Counts of traffic and errors": " ".join(f"port_counters_extended.{name}" for name in COUNTERS.split()),
    "Which counters a device has, and which are sampled": (
        "port_samples_control.option_mask port_samples_control.vendor_mask port_samples_control.counter_selects "
        "port_samples_control.samples_only_option_mask"
    ),
    "Which fields a query fills in": "sa.component_mask",
    "VLs and their weights": "sl_to_vl.vls sl_to_vl_record.vls vl_arbitration.entries vl_arbitration_record.entries",
    "Port numbers and LIDs: the shape of the fabric": (
        "linear_forwarding.ports linear_forwarding_record.ports random_forwarding.entries "
        "multicast_forwarding.port_masks multicast_forwarding_record.port_masks "
        "directed_path.initial_path directed_path.return_path trap_m_key.return_path"
    ),
    "Places in a file or on a disk, and logical units": (
        "nfs3_range.offset nfs4_range.offset nfs4_write.offset nvme_rw.slba iscsi.lun srp_cmd.lun srp_task.lun"
    ),
    "An NVMe controller's registers and counts": "nvme_property.value nvme_cqe.result",
    "Which attributes NFS asks for": "nfs4_bitmap.mask",
    "Only the simulator sends them: adapter numbers and time slots": "keepalive.owners crp_request.vector",
}


def planted(spec, member):
    """Yield a known value and a header with it in this field, for each size from 6 to 64 bytes that the field takes."""
    order = "little" if isinstance(member.form, LittleEndian) else "big"
    for size in range(6, 65) if member.form.bits is None else [member.form.bits // 8]:
        value = bytes(Random(member.name).choices(range(1, 255), k=size))
        given = member.value(int.from_bytes(value, order) if isinstance(member.form, Unsigned) else value)
        # ARP's two link addresses have one size.
        same_size = [
            each for each in spec.tail if member.extent and each.extent and each.form.bits is None and not each.role
        ]
        fields = {each.attribute: bytes(size) for each in same_size} | {member.attribute: given}
        with suppress(ibwire.EncodeError):
            yield value, bytes(ibwire.Packet([spec.cls(**fields)]))


def test_no_wide_field_survives_but_those_reviewed():
    survivors = set()
    for spec in SPECS.values():
        for member in spec.fields.values():
            if (
                not spec.cls.__module__.startswith("ibwire.")
                or (member.form.bits or 48) < 48
                or isinstance(member.role, Padding)
            ):
                continue
            cases = list(planted(spec, member))
            assert cases, member.name
            for value, data in cases:
                packet = ibwire.decode(data, spec.cls)
                assert (type(packet.headers[0]), value in data) == (spec.cls, True), member.name
                if survives(value, bytes(anonymise(packet))):
                    survivors.add(member.name)
    assert survivors == {name for names in KEPT.values() for name in names.split()}


def with_service_id(service_id):
    high, low = divmod(service_id, 1 << 56)
    return [
        management.request(h.CMRequest(service_id=service_id), Method.SEND),
        management.request(h.CMServiceRequest(service_id=service_id), Method.SEND),
        management.request(h.CMServiceReply(service_id=service_id), Method.SEND),
        management.request(h.PathRecord(service_id=service_id), Method.GET),
        management.request(h.ServiceRecord(service_id=service_id), Method.SET),
        management.request(h.MultiPathRecord(service_id_high=high, service_id_low=low), Method.GET_MULTI),
    ]


def service_ids(packets):
    *whole, split = packets
    names = ("cm_req", "cm_sidr_req", "cm_sidr_rep", "path_record", "service_record")
    found = {packet[f"{name}.service_id"] for name, packet in zip(names, whole, strict=True)}
    return found | {split.multi_path_record.service_id_high << 56 | split.multi_path_record.service_id_low}


# Two adapters, a locally administered GUID, and two that start as a well-known service ID does.
@pytest.mark.parametrize(
    "guid", [GUID, 0x0002C90300001234, 0x0200_00FF_FE12_3456, 0x1000_E0FF_FE12_3456, 0x0000_0001_0106_1234]
)
def test_a_guid_used_as_service_id_gets_that_guids_pseudonym(tmp_path, guid):
    path = management.request(h.PathRecord(dgid=GID.from_guid(guid)), Method.GET)
    path, *packets = anonymised(tmp_path, [path, *with_service_id(guid)])
    (new,) = service_ids(packets)
    assert GID(path.path_record.dgid) == GID.from_guid(new)
    assert guid.to_bytes(8)[1:] not in (tmp_path / "out.pcapng").read_bytes()
    assert {packet.icrc.status for packet in packets} == {"good"}


# None; RDMA-CM's TCP, UDP, IB and IPoIB port spaces; SDP; IPoIB's connected mode.
@pytest.mark.parametrize(
    "service_id", [0, 0x0106_1144, 0x0111_1C06, 0x013F_0001, 0x0002_1C06, 0x0001_0016, 0x1000_0000_0000_0048]
)
def test_a_well_known_service_id_stays(tmp_path, service_id):
    assert service_ids(anonymised(tmp_path, with_service_id(service_id))) == {service_id}


def test_transaction_ids_still_match_in_their_low_half(tmp_path):
    numbers = (GUID, GUID, GUID & 0xFFFFFFFF, GUID + 1)
    packets = anonymised(tmp_path, [management.request(h.NodeInfo(), transaction_id=each) for each in numbers])
    first, same, low_half, other = (packet.mad.transaction_id for packet in packets)
    assert GUID != first == same != other
    assert low_half == first & 0xFFFFFFFF


LINK_ADDRESS = bytes.fromhex("80000048 fe80000000000000") + GUID.to_bytes(8)
# From the code of the first release.
PINNED = [
    (h.Ethernet(src="b8:59:9f:d4:c3:a2"), "ethernet.src", "6e:59:5c:0a:4b:59"),
    (h.Ethernet(dst="01:00:5e:01:02:03"), "ethernet.dst", "df:20:80:d0:d1:14"),
    (h.IPv4(src="10.1.2.3"), "ipv4.src", "85.176.0.229"),
    (h.IPv4(dst="239.1.2.3"), "ipv4.dst", "226.136.189.60"),
    (h.IPv6(src="2001:db8:1::7"), "ipv6.src", "fd10:d882:cbcf:cbe0:95b3:699e:bded:e1e9"),
    (h.IPv6(dst="ff02::1:ff00:7"), "ipv6.dst", "ff02:adfe:6320:96f8:9e4c:7b2b:f173:ff63"),
    (h.GRH(sgid="::ffff:10.1.2.3"), "grh.sgid", "::ffff:85.176.0.229"),
    (h.GRH(dgid="ff12:401b:8001::a01:203"), "grh.dgid", "ff12:401b:d98b:c1d1:1b2b:9ca4:6ca0:db69"),
    (
        h.ARP(sender_hardware=LINK_ADDRESS, target_hardware=bytes(20)),
        "arp.sender_hardware",
        "80000048fe800000000000003d2cce52bd33005a",
    ),
    (
        h.LinkAddressOption(address=bytes(2) + LINK_ADDRESS),
        "link_address_option.address",
        "000080000048fe800000000000003d2cce52bd33005a",
    ),
    (h.LLDPPort(id=b"swp1"), "lldp_port.id", "347d8e47"),
    (h.NodeInfo(node_guid=GUID), "node_info.node_guid", 0x3D2CCE52BD33005A),
    (h.NodeDescription(description="db7 mlx5_0"), "node_description.description", "node-f7def6ad8a8c"),
    (h.PortInfo(gid_prefix=0xFEC0 << 48), "port_info.gid_prefix", 0xFD5C2B31C5663654),
    (h.SMP(m_key=0x1234), "smp.m_key", 0xB90B0D011086E8B7),
    (h.BTH(p_key=0x8001), "bth.p_key", 0x8A38),
    (h.DETH(q_key=0xB1B), "deth.q_key", 0x14EF6164),
    (h.RETH(va=0x7F12_3456_7008), "reth.va", 0x5E69AFE27A9A2008),
    (h.RETH(r_key=0x1E3D), "reth.r_key", 0xE5EF6585),
]


@pytest.mark.parametrize(("header", "name", "pseudonym"), PINNED, ids=[name for _, name, _ in PINNED])
def test_a_stored_key_gives_the_same_pseudonyms(header, name, pseudonym):
    new = anonymise(ibwire.decode(bytes(header), type(header)))[name]
    assert (new.hex() if isinstance(new, bytes) else new) == pseudonym


def test_stale_bytes_in_a_mad_are_zeroed(tmp_path):
    trap = h.Notice(trap_number=256) / h.TrapMKey(hop_count=1, return_path=[0, 3, *SECRET.ljust(28)])
    number = int.from_bytes(SECRET[:3])
    packets = anonymised(
        tmp_path,
        [
            management.request(trap, Method.TRAP),
            management.request(h.Notice(producer=number, trap_number=144) / h.TrapChange(capability_mask=number)),
            management.request(h.ClassPortInfo(trap_qp=number), Method.GET, management_class=h.ManagementClass.CM),
            management.request(h.PathRecord()).replace({"rmpp.segment": number, "rmpp.length": number}),
        ],
    )
    assert [survives(SECRET, frame.data) for frame in ibwire.read(tmp_path / "in.pcapng")] == [True] * 4
    assert [survives(SECRET, bytes(packet)) for packet in packets] == [False] * 4
    assert (packets[0].trap_m_key.return_path[1], packets[1].notice.trap_number) == (3, 144)


@pytest.mark.parametrize("port", [4791, 4789, 6081])
@pytest.mark.parametrize(
    "text", [b"@password=hunter2 for alice on db7", b"A password: hunter2, for alice", b"@pw=hunter2"]
)
def test_other_data_on_the_port_of_roce_or_a_tunnel_is_not_kept(port, text):
    packet = received(h.Ethernet() / h.IPv4() / h.UDP(dst_port=port) / text)
    assert not survives(text, bytes(anonymise(packet)))


def test_a_cut_packet_with_a_reserved_bit_keeps_its_vni_qpn_and_psn():
    inner = write_only().replace({"bth.reserved2": 0x40, "bth.psn": 77, "bth.dest_qp": 9})
    data = bytes(h.Ethernet() / h.IPv4() / h.UDP() / h.VXLAN(vni=5) / bytes(inner))
    new = anonymise(ibwire.decode(data[:-8], wire_length=len(data)))
    assert (new.vxlan.vni, new.bth.dest_qp, new.bth.psn) == (5, 9, 77)


def test_vlans_are_kept_unless_they_are_to_be_mapped():
    packets = [received(h.Ethernet() / h.VLAN(id=vlan) / h.IPv4()) for vlan in (0, 100, 100, 101)]
    assert [anonymise(packet).vlan.id for packet in packets] == [0, 100, 100, 101]
    none, one, same, other = (Anonymizer(b"key", map_vlans=True)(packet).vlan.id for packet in packets)
    assert (none, one, len({100, 101, one, other})) == (0, same, 4)


def annotated_pcapng():
    """Return a pcapng file with `SECRET` in each place that can hold text or an address."""

    def options(*codes):
        return [(code, SECRET) for code in codes] + [(2988, bytes(4) + SECRET)]

    def block(kind, fixed, *codes):
        return LITTLE.block(kind, padded(fixed) + LITTLE.options(options(*codes)))

    addresses = [(4, SECRET[:8]), (5, SECRET + b"\x40"), (6, SECRET[:6]), (7, SECRET[:8]), (11, b"\0" + SECRET)]
    names = LITTLE.options([(1, SECRET[:4] + SECRET + b"\0"), (0, b"")])
    return b"".join(
        [
            block(0x0A0D0D0A, pack("<IHHq", 0x1A2B3C4D, 1, 0, -1), 1, 2, 3, 4),  # section header
            LITTLE.interface(1, *options(1, 2, 3, 12, 15), *addresses),
            block(4, names, 1, 2),  # name resolution
            block(10, pack("<II", 0x544C534B, len(SECRET)) + SECRET, 1),  # decryption secrets
            LITTLE.enhanced(bytes(write_only()), *options(1), (3, b"\3" + SECRET)),
            block(0xBAD, bytes(4) + SECRET),  # custom
            LITTLE.block(9, b"MESSAGE=" + SECRET + b"\n"),  # systemd journal
            block(5, bytes(12), 1),  # interface statistics
        ]
    )


ERF_RECORDS = [
    erf(pack(">HH", 18, len(SECRET)) + SECRET, 27),  # metadata: the host name
    erf(b"\x11\0" + SECRET[:6] + ACK, 0x80 | 21, wlen=len(ACK)),  # a Host ID extension header
    erf(SECRET[:2] + bytes(write_only()) + SECRET, 2, wlen=len(bytes(write_only()))),  # padding
]


@pytest.mark.parametrize("output", ["out.pcap", "out.pcapng", "out.pcapng.gz"])
@pytest.mark.parametrize(
    ("content", "frames"),
    [
        pytest.param(annotated_pcapng(), 1, id="pcapng"),
        pytest.param(b"".join(ERF_RECORDS), 2, id="erf"),
        pytest.param(pcap(*ERF_RECORDS, link_type=197), 2, id="erf-in-pcap"),
    ],
)
def test_nothing_about_the_file_survives(tmp_path, content, frames, output):
    source, target = tmp_path / f"{SECRET.decode()}.gz", tmp_path / f"{SECRET.decode()}.{output}"
    with gzip.open(source, "wb") as file:  # which stores the name
        file.write(content)
    # pcap holds one link type.
    only = ["-Y", "lrh"] if output == "out.pcap" and frames > 1 else []
    output_of("rewrite", source, target, "--anonymize", "--key", KEY, *only)
    written = target.read_bytes()
    assert sum(bool(frame.packet.bth) for frame in ibwire.read(target)) == (1 if only else frames)
    assert not survives(SECRET, written + (gzip.decompress(written) if target.suffix == ".gz" else b""))


def test_a_p_key_does_not_come_back_as_a_vlan(tmp_path):
    ipoib, out = tmp_path / "ipoib.pcap", tmp_path / "out.pcap"
    ibwire_in_process("rewrite", PCAPS / "rxe-rping-vlan.pcap", ipoib, "--to", "ipoib")
    assert 0x8000 + 100 in {frame["bth.p_key"] for frame in ibwire.read(ipoib)}
    ibwire_in_process("rewrite", ipoib, out, "--to", "ethernet", "--anonymize", "--key", "secret")
    (vlan,) = {frame["vlan.id"] for frame in ibwire.read(out)} - {None}
    assert vlan != 100
