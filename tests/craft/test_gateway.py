import zlib
from bisect import bisect_left
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers import inet, inet6, l2
from scapy.utils import rdpcap

import ibwire
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.craft import reassemble
from ibwire.gateway import DroppedError, Translator, to_ethernet, to_ipoib
from ibwire.headers import BTH, LRH, IPoIB, IPoIBCapture, LinuxSLL, LinuxSLL2, Service
from ibwire.transport.psn_and_opcodes import segment_message
from ibwire.values import LinkAddress

from support import PCAPS, SHARED, needs_program, needs_shared, run
from support.damage import damaged_frames
from support.in_process import ibwire_in_process

SAMPLE = SHARED / "public/ib-wireshark-wiki-sample.pcap"
LINK_TYPE_242 = SHARED / "public/ipoib-dlt242.pcap"
RPING = PCAPS / "rxe-rping-ipv6.pcap"

A, B = "00:11:22:33:44:55", "00:66:77:88:99:aa"
HERE, THERE = LinkAddress(qpn=0x404, gid="fe80::2:c903:0:1"), LinkAddress(qpn=0x405, gid="fe80::2:c903:0:2")
EVERYONE = LinkAddress(qpn=0xFFFFFF, gid="ff12:401b:ffff::ffff:ffff")
UNICAST = {"src": HERE, "dst": THERE, "slid": 3, "dlid": 4}
MULTICAST = {"src": HERE, "dst": None, "slid": 3, "dlid": 0xC001}
IPV4_OVER_IB = bytes.fromhex("08000000")


def udp(size=40, **fields):
    return inet.IP(**{"src": "10.0.0.1", "dst": "10.0.0.2", **fields}) / inet.UDP(dport=9) / bytes(size - 28)


def frame(inside, dst=B, trailer=b""):
    return ibwire.decode(bytes(l2.Ether(src=A, dst=dst) / inside) + trailer)


def cut(packet, size):
    return ibwire.decode(bytes(packet)[:size], packet.link, wire_length=packet.wire_length)


def sends(ip, psn=0, service=Service.RC):
    parts = enumerate(segment_message(service, "SEND", IPV4_OVER_IB + bytes(ip), 1024), psn)
    built = [LRH(slid=3, dlid=4) / BTH(opcode=opcode, dest_qp=9, psn=at % 2**24) / data for at, (opcode, data) in parts]
    return [ibwire.decode(bytes(packet), "infiniband") for packet in built]


def translated(packets, to, **options):
    translator = Translator(to, **options)
    return [new for packet in packets if (new := translator(packet))], translator.finish()


def reason(forward, packet, **addresses):
    with pytest.raises(DroppedError) as caught:
        forward(packet, **addresses)
    return caught.value.reason


def rewrite(source, target, *words):
    done = ibwire_in_process("rewrite", source, target, *words)
    assert done.returncode == 0, done.stderr
    return done.stderr


def packets_in(path):
    return [each.packet for each in ibwire.read(path)]


def as_tshark_sees(merged, *paths):
    """For each file, its IP or ARP frames' times and fields; tshark must find no fault with any."""
    names = "ip.src ip.dst ip.id ip.ttl ip.len ip.checksum ipv6.src ipv6.dst ipv6.hlim udp.checksum tcp.checksum"
    names += " icmp.checksum icmpv6.type icmpv6.checksum.status arp.opcode arp.src.proto_ipv4 arp.dst.proto_ipv4"
    fields = (f"-e{name}" for name in f"frame.number _ws.malformed frame.time_epoch {names}".split())
    # Starting tshark is most of the time.
    run("mergecap", "-a", "-w", merged, *paths)
    text = run("tshark", "-n", "-r", merged, "-Y", "ip || ipv6 || arp || _ws.malformed", "-Tfields", *fields)
    files, ends = [[] for _ in paths], list(accumulate(len(packets_in(path)) for path in paths))
    for number, fault, time, *rest in (line.split("\t") for line in text.splitlines()):
        assert not fault
        files[bisect_left(ends, int(number))].append((round(float(time), 4), rest))
    assert all(files)
    return files


@needs_shared
@needs_program("tshark")
@needs_program("mergecap")
def test_tshark_finds_the_same_ip_on_both_sides(tmp_path):
    trips = dict.fromkeys([SAMPLE, LINK_TYPE_242], ("ethernet", "ipoib"))
    trips |= dict.fromkeys([SHARED / "public/lldp-dcbx-ets.pcap", RPING], ("ipoib", "ethernet"))
    paths = []
    for source, links in trips.items():
        there, back = (tmp_path / f"{source.stem}.{link}.pcap" for link in links)
        rewrite(source, there, "--to", links[0])
        assert rewrite(there, back, "--to", links[1]) == ""
        paths += [source, there, back]
    seen = as_tshark_sees(tmp_path / "all.pcapng", *paths)
    assert seen[0::3] == seen[1::3] == seen[2::3]
    for packet in (packet for source in trips for packet in packets_in(tmp_path / f"{source.stem}.ipoib.pcap")):
        assert (packet.icrc.status, packet.vcrc.status, packet.deth.q_key) == ("good", "good", 0xB1B)
        assert bool(packet.grh) == (packet.lrh.dlid >= 0xC000) == (packet.bth.dest_qp == 0xFFFFFF)


@needs_shared
class TestRealCaptures:
    def test_scapy_finds_the_bytes_that_infiniband_carried(self, tmp_path):
        warning = rewrite(SAMPLE, tmp_path / "out.pcap", "--to", "ethernet")
        assert warning == "ibwire: warning: left out 26 frames with no IP or ARP to forward\n"
        before = [packet for packet in packets_in(SAMPLE) if packet.ipoib]
        for old, new in zip(before, rdpcap(str(tmp_path / "out.pcap")), strict=True):
            if old.arp:
                assert (new.hwtype, new.hwsrc, len(new)) == (1, new.src, 60)
                assert new.hwdst == (new.dst if new.op == 2 else "00:00:00:00:00:00")
            elif old.neighbor:
                assert new.lladdr == new.src
            else:
                assert bytes(new.payload) == old._transport_payload()[4:]

    def test_groups_come_back_as_linux_addressed_them(self):
        def groups(packets):
            return [
                (each.grh.dgid, each.grh.hop_limit, each.bth.dest_qp, each.lrh.slid) for each in packets if each.grh
            ]

        before = packets_in(SAMPLE)
        after, _ = translated(translated(before, "ethernet")[0], "ipoib")
        assert len(groups(before)) == 6
        assert groups(after) == groups(before)

    def test_a_host_has_one_mac_though_link_type_242_names_no_sender(self):
        packets, dropped = translated(packets_in(LINK_TYPE_242), "ethernet")
        pairs = {(each["ipv4.src"] or each.arp.sender_ip, each.ethernet.src) for each in packets}
        pairs |= {(each.ipv4.dst, each.ethernet.dst) for each in packets if each.ipv4}
        pairs |= {(each.arp.sender_ip, each.arp.sender_hardware.hex(":")) for each in packets if each.arp}
        assert (len(packets), dropped, len(pairs), len({mac for _, mac in pairs})) == (30, {}, 2, 2)

    def test_an_arp_reply_goes_to_who_asked(self):
        packets, _ = translated(packets_in(LINK_TYPE_242), "ethernet")
        for asked, reply in (packets[5:7], packets[24:26]):
            assert reply.ethernet.dst == reply.arp.target_hardware.hex(":") == asked.ethernet.src

    def test_with_the_other_options(self, tmp_path):
        words = ["-Y", "icmp || arp", "--to", "ethernet", "--set", "ipv4.dscp=8", "--decrement-ttl", "--anonymize"]
        assert rewrite(SAMPLE, tmp_path / "out.pcap", *words) == ""
        request, reply, *pings = packets_in(tmp_path / "out.pcap")
        assert reply.arp.sender_hardware.hex(":") == reply.ethernet.src != "02:00:00:00:00:01"
        assert reply.arp.sender_ip == request.arp.target_ip != "10.0.0.58"
        found = [(each.ethernet.dst, each.ipv4.dscp, each.ipv4.ttl, each.checksum("ipv4").status) for each in pings]
        assert found == [(reply.ethernet.src, 8, 63, "good")] * 6


@pytest.mark.parametrize(
    ("inside", "mac", "gid"),
    [
        (udp(dst="10.0.0.255"), "ff:ff:ff:ff:ff:ff", "ff12:401b:8005::ffff:ffff"),
        (udp(dst="239.255.255.250"), "01:00:5e:7f:ff:fa", "ff12:401b:8005::fff:fffa"),
        (inet6.IPv6(src="fe80::1", dst="ff02::1:3") / inet.UDP(), "33:33:00:01:00:03", "ff12:601b:8005::1:3"),
        (l2.ARP(hwsrc=A, psrc="10.0.0.1", pdst="10.0.0.2"), "ff:ff:ff:ff:ff:ff", "ff12:401b:8005::ffff:ffff"),
    ],
)
def test_groups_and_partitions_map_both_ways(inside, mac, gid):
    tagged = frame(l2.Dot1Q(vlan=5) / inside, mac)
    (native,), _ = translated([tagged], "ipoib")
    assert (native.grh.sgid, native.grh.dgid, native.bth.p_key) == ("fe80::211:22ff:fe33:4455", gid, 0x8005)
    assert to_ipoib(tagged, p_key=5, **MULTICAST).grh.dgid == gid
    (back,), _ = translated([native], "ethernet")
    assert (back.ethernet.dst, back.vlan.id) == (mac, 5)
    assert bytes(to_ethernet(native, src=A, dst=None, vlan=5)) == bytes(tagged).ljust(60, b"\0")


def test_a_partition_too_large_for_a_vlan_shares_none():
    keys = [0xFFFF, 0x7FFF, 0xA000, 0x8FFE, 0x2000, 0x0007]
    packets, _ = translated([to_ipoib(frame(udp()), p_key=key, **UNICAST) for key in keys], "ethernet")
    assert [each["vlan.id"] for each in packets] == [None, None, 4094, 4093, 4094, 7]


class TestLinkAddresses:
    def test_arp_reply(self):
        reply = frame(l2.ARP(op=2, hwsrc=A, hwdst=B, psrc="10.0.0.1", pdst="10.0.0.2"))
        arp = to_ipoib(reply, **UNICAST).arp
        assert (arp.hardware_type, arp.sender_hardware, arp.target_hardware) == (32, HERE.packed, THERE.packed)

    @pytest.mark.parametrize(
        "body",
        [
            inet6.ICMPv6ND_RS() / inet6.ICMPv6NDOptSrcLLAddr(lladdr=A),
            inet6.ICMPv6ND_RA() / inet6.ICMPv6NDOptPrefixInfo() / inet6.ICMPv6NDOptSrcLLAddr(lladdr=A),
            inet6.ICMPv6ND_NS() / inet6.ICMPv6NDOptSrcLLAddr(lladdr=A) / inet6.ICMPv6NDOptMTU(),
            inet6.IPv6ExtHdrHopByHop() / inet6.ICMPv6ND_NA() / inet6.ICMPv6NDOptDstLLAddr(lladdr=A),
        ],
    )
    def test_neighbour_discovery(self, body):
        old = frame(inet6.IPv6(src="fe80::1", dst="fe80::2", hlim=255) / body)
        native = to_ipoib(old, decrement_ttl=True, **UNICAST)
        assert b"\x03\0\0" + HERE.packed in bytes(native)
        assert native.checksum("icmpv6").status == "good"
        assert to_ethernet(native, src=A, dst=B) == old
        damaged = old.replace({"icmpv6.checksum": 1})
        assert to_ipoib(damaged, **UNICAST).checksum("icmpv6").status == "bad"
        assert reason(to_ipoib, cut(old, old.wire_length - 1), **UNICAST) == "cut"

    def test_a_redirect_names_a_third_host(self):
        redirect = inet6.IPv6(src="fe80::1", dst="fe80::2") / inet6.ICMPv6ND_Redirect()
        old = frame(redirect / inet6.ICMPv6NDOptDstLLAddr(lladdr="00:00:00:00:00:07"))
        assert to_ipoib(old, **UNICAST)._transport_payload()[4:] == bytes(redirect)
        (native,), _ = translated([old], "ipoib")
        assert native.payload.endswith(LinkAddress(qpn=0x48, gid="fe80::200:ff:fe00:7").packed)

    @pytest.mark.parametrize("option", [b"\x01\x00" + bytes(6), b"\x01\x02" + bytes(6), b"\x01"])
    def test_an_option_of_a_wrong_length(self, option):
        old = frame(inet6.IPv6(src="fe80::1", dst="fe80::2") / inet6.ICMPv6ND_NS() / option)
        assert reason(to_ipoib, old, **UNICAST) == "malformed"

    def test_a_tunnel_is_only_ip(self):
        inner = bytes(l2.Ether(src=A, dst=B) / l2.ARP(hwsrc=A, psrc="10.0.0.1", pdst="10.0.0.2"))
        ip = inet.IP(src="10.0.0.1", dst="239.1.1.1") / inet.UDP(dport=4789) / (b"\x08" + bytes(7) + inner)
        native = to_ipoib(frame(ip), **MULTICAST)
        assert (native._transport_payload()[4:], native.grh.dgid) == (bytes(ip), "ff12:401b:ffff::f01:101")


class TestConnectedMode:
    @pytest.mark.parametrize("service", [Service.RC, Service.UC])
    def test_a_message_comes_once_however_it_was_sent(self, service):
        first, middle, last = sends(udp(3000), 2**24 - 1, service)
        (only,) = sends(udp(), 2, service)
        packets, dropped = translated([first, last, first, middle, last, only, only], "ethernet")
        assert [bytes(each)[14:] for each in packets] == [bytes(udp(3000)), bytes(udp()).ljust(46, b"\0")]
        assert dropped == {"resent": 3}

    def test_damage_waits_for_a_resend(self):
        first, middle, last = sends(udp(3000))
        damaged = middle.replace(icrc=0)
        assert translated([first, damaged, last], "ethernet") == ([], {"bad-crc": 1, "incomplete": 2})
        (packet,), _ = translated([first, damaged, last, middle], "ethernet")
        assert packet.checksum("udp").status == "good"

    def test_cut_packets(self):
        (packet,), _ = translated([cut(each, 100) for each in sends(udp(3000))], "ethernet")
        assert (bytes(packet)[14:], packet.wire_length) == (bytes(udp(3000))[:76], 3014)

    def test_without_state_it_takes_a_message(self):
        first, _, last = packets = sends(udp(3000))
        assert to_ethernet(*reassemble(packets), src=A, dst=B, mtu=9000) == frame(udp(3000))
        assert reason(to_ethernet, *reassemble(packets), src=A, dst=B) == "too-big"
        assert reason(to_ethernet, *reassemble([first, last]), src=A, dst=B) == "incomplete"
        assert reason(to_ethernet, first, src=A, dst=B) == "incomplete"


@pytest.mark.parametrize("cooked", [LinuxSLL, LinuxSLL2])
def test_a_cooked_capture_of_an_ipoib_interface(cooked):
    def captured(packet_type, inside):
        native = to_ipoib(frame(inside), **UNICAST)
        header = cooked(packet_type=packet_type, device_type=32, address_length=0, ethertype=native.ipoib.ethertype)
        return header / native._transport_payload()[4:]

    request = l2.ARP(hwsrc=A, psrc="10.0.0.1", pdst="10.0.0.2")
    packets = [
        (4, request),
        (4, udp()),
        (0, udp(src="10.0.0.2", dst="10.0.0.1")),
        (1, udp(src="10.0.0.2", dst="10.0.0.255")),
    ]
    frames, _ = translated([captured(*each) for each in packets], "ethernet")
    us, them, everyone = "02:00:01:00:00:01", "02:00:01:00:00:02", "ff:ff:ff:ff:ff:ff"
    ends = [(each.ethernet.src, each.ethernet.dst) for each in frames]
    assert ends == [(us, everyone), (us, them), (them, us), (them, everyone)]
    assert frames[0].arp.sender_hardware.hex(":") == us


@pytest.mark.parametrize(
    ("said", "dst", "mac"),
    [
        (EVERYONE, "10.0.0.2", "02:00:01:00:00:03"),
        (EVERYONE, "10.0.0.3", "02:00:01:00:00:01"),
        (EVERYONE, "10.0.0.255", "ff:ff:ff:ff:ff:ff"),
        (THERE, "239.1.1.1", "01:00:5e:01:01:01"),
    ],
)
def test_the_datagram_outweighs_what_link_type_242_puts_before_it(said, dst, mac):
    def captured(address, ip):
        return IPoIBCapture(dest_qp=address.qpn, dgid=str(address.gid)) / IPoIB(ethertype=0x800) / bytes(ip)

    packets = [captured(HERE, udp(src="10.0.0.3", dst="10.0.0.1")), captured(said, udp(dst=dst))]
    assert translated(packets, "ethernet")[0][1].ethernet.dst == mac


class TestWhatIsNotForwarded:
    @pytest.mark.parametrize("crc", ["icrc", "vcrc"])
    def test_a_bad_crc(self, crc):
        assert reason(to_ethernet, to_ipoib(frame(udp()), **UNICAST).replace(**{crc: 0}), src=A, dst=B) == "bad-crc"

    def test_a_packet_shorter_than_it_says(self):
        short = ibwire.decode(bytes(to_ipoib(frame(udp(200)), **UNICAST))[:100], "infiniband")
        assert reason(to_ethernet, short, src=A, dst=B) == "malformed"
        assert reason(to_ipoib, frame(udp(len=900)), **UNICAST) == "malformed"
        assert reason(to_ipoib, frame(udp(ihl=4)), **UNICAST) == "malformed"

    def test_the_last_hop(self):
        assert reason(to_ipoib, frame(udp(ttl=1)), decrement_ttl=True, **UNICAST) == "expired"

    def test_a_unicast_lid_for_a_group(self):
        with pytest.raises(ibwire.EncodeError, match="LID 4 cannot lead to ff12:401b:ffff::ffff:ffff"):
            to_ipoib(frame(udp()), **{**UNICAST, "dst": None})

    def test_the_mtu(self, tmp_path):
        source, out = tmp_path / "in.pcap", tmp_path / "out.pcap"
        frames = [bytes(frame(udp(size))) for size in (2044, 2045, 4092)]
        write_records(source, [Record(1, 0, data, len(data), "ethernet") for data in frames])
        assert "left out 2 frames with more IP than the MTU allows" in rewrite(source, out, "--to", "ipoib")
        assert rewrite(source, out, "--to", "ipoib", "--mtu", 4092) == ""
        assert [each["payload.transport_length"] for each in packets_in(out)] == [2048, 2049, 4096]
        assert "at most 4092" in ibwire_in_process("rewrite", source, out, "--to", "ipoib", "--mtu", 9000).stderr
        assert "go with --to ethernet" in ibwire_in_process("rewrite", source, out, "--mtu", 1500).stderr


@st.composite
def ip_packets(draw):
    hops, data = draw(st.integers(2, 255)), draw(st.binary(max_size=200))
    if draw(st.booleans()):
        return lambda less: inet6.IPv6(src="fe80::1", dst="fe80::2", hlim=hops - less) / inet.UDP(dport=9) / data
    options = [inet.IPOption_Router_Alert()] * draw(st.integers(0, 2))
    return lambda less: inet.IP(src="10.0.0.1", dst="10.0.0.2", ttl=hops - less, options=options) / inet.TCP() / data


@given(ip_packets(), st.booleans(), st.booleans(), st.integers(54, 300))
def test_ip_crosses_unchanged_but_for_its_hop(ip, has_fcs, is_router, snap):
    old = bytes(frame(ip(0))).ljust(60, b"\xaa")
    old = ibwire.decode(old + zlib.crc32(old).to_bytes(4, "little") * has_fcs)
    native = to_ipoib(old, decrement_ttl=is_router, **UNICAST)
    assert native._transport_payload()[4:] == bytes(ip(is_router))
    assert (native.icrc.status, native.vcrc.status) == ("good", "good")
    assert bytes(to_ethernet(native, src=A, dst=B)) == bytes(frame(ip(is_router))).ljust(60, b"\0")
    part = to_ipoib(cut(old, snap), decrement_ttl=is_router, **UNICAST)
    assert part.wire_length == native.wire_length
    assert part == (native if snap >= 14 + len(ip(0)) else cut(native, snap - 14 + 32))  # 32 bytes before IP


def test_a_router_keeps_a_bad_checksum_bad():
    packet = to_ipoib(frame(udp(chksum=1)), decrement_ttl=True, **UNICAST)
    assert (packet.ipv4.ttl, packet.checksum("ipv4").status) == (63, "bad")


@st.composite
def damaged_traffic(draw, packets):
    packet = draw(st.sampled_from(packets))
    data = bytearray(bytes(packet))
    for at, value in draw(
        st.dictionaries(st.integers(0, min(len(data), 90) - 1), st.integers(0, 255), max_size=3)
    ).items():
        data[at] = value
    return "ethernet", bytes(data[: draw(st.integers(0, 2 * len(data)))])


@settings(max_examples=8 * settings.default.max_examples)
@given(damaged_frames() | damaged_traffic(packets_in(RPING)[:8]), st.sampled_from([0, 50]), st.booleans())
def test_any_frame_is_forwarded_or_counted(damaged, more, is_router):
    link, data = damaged
    packets = [ibwire.decode(data, link, wire_length=len(data) + more)]
    for to in ("ipoib", "ethernet", "ipoib"):
        new, dropped = translated(packets, to, decrement_ttl=is_router)
        assert len(new) + sum(dropped.values()) == len(packets)
        packets = new
