"""scapy's layers and the codec build the same bytes, read the same fields, and lose no bits."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import CookedLinux, CookedLinuxV2, Dot1Q, Ether
from scapy.packet import Padding, Raw, fuzz
from scapy.utils import rdpcap

import ibwire
import ibwire.scapy
from ibwire import headers
from ibwire.codec.forms import WireText
from ibwire.codec.registry import SPECS
from ibwire.fuzzing.strategies import ENCAPSULATIONS, any_headers, rdma_packets
from ibwire.headers.operations import OPERATIONS
from ibwire.scapy import BTH, from_scapy, to_scapy
from ibwire.scapy.builtin_layers import BUILTIN_LAYERS

from support import PCAPS, shared_captures
from support.damage import _OTHERS, SEEDS, damaged_frames
from support.packets import write_only
from support.wrappers import IP_WRAPPERS, WRAPPERS

every_header = pytest.mark.parametrize("cls", [spec.cls for spec in SPECS.values()], ids=lambda cls: cls.__name__)


def share(part):
    examples = max(3, int(settings().max_examples * part))
    return settings(max_examples=examples, suppress_health_check=list(HealthCheck))


def layer_class(cls):
    return getattr(ibwire.scapy, cls.__name__)


def generated(header):
    return layer_class(type(header))(**header.as_dict())


def scapys_own(header):
    match header:
        case headers.Ethernet():
            return Ether(dst=header.dst, src=header.src)
        case headers.VLAN():
            return Dot1Q(prio=header.pcp, dei=header.dei, vlan=header.id)
        case headers.IPv4():
            flags = 2 * header.dont_fragment
            return IP(
                tos=header.traffic_class, id=header.id, flags=flags, ttl=header.ttl, src=header.src, dst=header.dst
            )
        case headers.IPv6():
            return IPv6(
                tc=header.traffic_class, fl=header.flow_label, hlim=header.hop_limit, src=header.src, dst=header.dst
            )
        case headers.UDP():
            return UDP(sport=header.src_port, chksum=header.checksum)
    return generated(header)


def stacked(packet, make=generated):
    first, *rest = map(make, packet.headers)
    for layer in rest:
        first.add_payload(layer)
    first.add_payload(packet.payload or None)
    return first


def from_fields(layers):
    layers.clear_cache()
    return bytes(layers)


def assert_same_fields(layer, header):
    assert type(layer) is layer_class(type(header))
    for name, value in header.as_dict().items():
        if isinstance(form := header._spec.fields[name].form, WireText):
            value = form.raw(value).rstrip(b"\0" if form.bits else b"")
        assert layer.getfieldval(name) == (list(value) if isinstance(value, tuple) else value), name


def assert_reads_as(layers, packet, first=0):
    found = list(layers.iterpayloads())
    # Only a walk that starts from a generated carrier keeps to generated carriers.
    twins = {} if packet.headers[0]._spec in BUILTIN_LAYERS else BUILTIN_LAYERS
    for layer, header in zip(found[first:], packet.headers[first:], strict=False):
        if isinstance(layer, twins.get(header._spec, ())):
            layer.clear_cache()
            assert layer.self_build() == bytes(header)
        else:
            assert_same_fields(layer, header)
    rest = {type(layer): layer.load for layer in found[len(packet.headers) :]}
    assert len(found) >= len(packet.headers)
    assert (rest.get(Raw, b""), rest.get(Padding, b"")) == (packet.payload, packet.trailer)
    if packet.bth:
        wire = packet["icrc.wire"]
        assert (layers.pad, layers.icrc) == (packet.pad, b"" if wire is None else wire)
        assert layers.icrc_status == packet.icrc.status
    if packet.lrh:
        assert layers.vcrc_status == packet.vcrc.status


@pytest.mark.parametrize("encapsulation", ENCAPSULATIONS)
@pytest.mark.usefixtures("installed")
def test_every_opcode_agrees_with_the_codec(encapsulation):
    for opcode in OPERATIONS:

        @share(1 / 25)
        @given(rdma_packets(encapsulation, opcode))
        def agree(packet):
            data = bytes(packet)
            decoded = ibwire.decode(data, packet.link)
            assert bytes(stacked(packet)) == data
            assert bytes(stacked(packet, scapys_own)) == data
            assert_reads_as(layer_class(type(packet.headers[0]))(data), decoded)
            if packet.ethernet:
                assert_reads_as(Ether(data), decoded, first=decoded.headers.index(decoded.grh or decoded.bth))

        agree()


@every_header
@share(1 / 10)
@given(st.data())
def test_every_header_packs_and_parses_any_values(cls, data):
    header = data.draw(any_headers(cls))
    layer = layer_class(cls)()
    assert layer.do_dissect(bytes(header)) == b""
    assert_same_fields(layer, header)
    assert generated(header).self_build() == bytes(header)


@every_header
def test_every_layer_has_the_codecs_defaults_and_can_be_fuzzed(cls):
    layer = layer_class(cls)()
    assert bytes(layer).startswith(bytes(cls()))
    fuzzed = fuzz(layer)
    assert len({bytes(fuzzed) for _ in range(8)}) > 1 or not cls._spec.size
    assert cls.__name__ in fuzzed.summary()
    assert cls.__name__ in fuzzed.show(dump=True)


_GRE = headers.Ethernet() / headers.IPv4() / headers.GRE(checksum_present=1, key=7)
_TUNNELS = [_GRE / headers.ERSPAN2() / write_only(), _GRE / headers.ERSPAN1() / write_only()]


@pytest.mark.parametrize("packet", _OTHERS + _TUNNELS, ids=lambda packet: type(packet.headers[-1]).__name__)
def test_other_computed_fields_agree_with_the_codec(packet):
    assert bytes(stacked(packet)) == bytes(packet)
    assert from_fields(to_scapy(packet)) == bytes(packet)
    assert from_scapy(to_scapy(packet)).headers == to_decoded(packet).headers


def to_decoded(packet):
    return ibwire.decode(bytes(packet), packet.link, udp_ports=[4792])


@pytest.mark.parametrize("name", WRAPPERS | IP_WRAPPERS)
@pytest.mark.usefixtures("installed")
def test_every_tunnel_and_tag_agrees_with_the_codec(name):
    link, data = (WRAPPERS | IP_WRAPPERS)[name](bytes(write_only()))
    first = {"ethernet": Ether, "ip": IP, "linux-sll": CookedLinux, "linux-sll2": CookedLinuxV2}[link]
    # scapy.contrib.erspan is loaded here, and takes whatever type III carries for Ethernet.
    dissected = [] if name == "erspan3-ip" else [first(data)]
    for layers in (*dissected, to_scapy(ibwire.decode(data, link))):
        assert (layers[BTH].psn, layers.r_key, layers[BTH].load, layers.icrc_status) == (5, 7, b"hello", "good")
        assert bytes(layers) == data
        del layers.icrc
        assert from_fields(layers) == data


def assert_loses_no_bytes(link, data):
    packet = ibwire.decode(data, link)
    converted = to_scapy(packet)
    assert bytes(converted) == from_fields(converted) == data
    if packet.headers:
        layers = layer_class(type(packet.headers[0]))(data)
        assert bytes(layers) == from_fields(layers) == data
        assert layers.summary()
        assert_reads_as(layers, packet)


@share(8)
@given(damaged_frames())
def test_damage_loses_no_bytes(frame):
    assert_loses_no_bytes(*frame)


def test_the_frames_that_damage_starts_from_lose_no_bytes():
    """The draws above reach only some of them."""
    for link, data in SEEDS:
        assert_loses_no_bytes(link, data)


def test_ipoib_of_an_unknown_type_loses_no_bytes():
    data = bytes(headers.IPoIB(0x1234)) + bytes(range(60))
    layers = ibwire.scapy.IPoIB(data)
    assert (layers.ethertype, layers[Raw].load, from_fields(layers)) == (0x1234, bytes(range(60)), data)


def test_ip_over_infiniband_is_scapys_own():
    datagram = headers.LRH() / headers.BTH(headers.Opcode.UD_SEND_ONLY) / headers.DETH() / headers.IPoIB()
    layers = ibwire.scapy.LRH(bytes(datagram / headers.IPv4(src="192.0.2.7") / headers.TCP(dst_port=22)))
    assert (layers[IP].src, layers[TCP].dport) == ("192.0.2.7", 22)


@pytest.mark.parametrize("encapsulation", ["native-grh", "roce-v1", "roce-v2"])
@pytest.mark.usefixtures("installed")
def test_a_frame_cut_at_any_byte_loses_no_bytes(encapsulation):
    carriers = [cls() for cls in ENCAPSULATIONS[encapsulation]]
    packet = ibwire.Packet([*carriers, *write_only().headers[-2:]], b"hello")
    data, first = bytes(packet), Ether if packet.ethernet else ibwire.scapy.LRH
    for size in range(14, len(data)):
        layers, cut = first(data[:size]), ibwire.decode(data[:size], packet.link)
        assert from_fields(layers) == data[:size]
        assert (BTH in layers) == (cut.bth is not None)
        assert not cut.bth or layers.icrc_status == cut.icrc.status


# IPoIB's link type holds no RDMA headers.
CAPTURES = shared_captures()
CAPTURES += [pytest.param(path, id=f"bundled-{path.stem}") for path in sorted(PCAPS.glob("*.pcap"))]


@pytest.mark.parametrize("path", CAPTURES)
@pytest.mark.usefixtures("installed")
def test_real_frames_go_through_unchanged(path):
    read = rdpcap(str(path))
    for layers, frame in zip(read, ibwire.read(path), strict=True):
        if frame.packet.bth:
            assert layers[BTH].psn == frame.packet.bth.psn
            assert bytes(layers) == layers.original
            layers.clear_cache()
            assert bytes(from_scapy(layers)) == frame.data
            assert layers.icrc_status == frame.packet.icrc.status
            if frame.number <= 50:
                assert from_fields(to_scapy(frame)) == frame.data
