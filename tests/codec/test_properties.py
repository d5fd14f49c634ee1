"""What holds for every header and every opcode."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire import schemas
from ibwire.cli.render.packet_details import format_packet_tree, packet_to_json
from ibwire.codec.registry import SPECS
from ibwire.fuzzing.generators import ENCAPSULATIONS
from ibwire.fuzzing.strategies import any_headers, rdma_packets
from ibwire.headers import BTH, GRH, LRH, UDP, VLAN, IPv4, IPv6, Opcode
from ibwire.headers.rules import validate
from ibwire.style import Style

from support.damage import damaged_frames
from support.packets import flipped, rebuilt

every_header = pytest.mark.parametrize("cls", [spec.cls for spec in SPECS.values()], ids=list(SPECS))
every_opcode = pytest.mark.parametrize("opcode", Opcode, ids=lambda opcode: opcode.name)
every_encapsulation = pytest.mark.parametrize("encapsulation", ENCAPSULATIONS)
a_few = settings(max_examples=max(8, settings.default.max_examples // 6))

SCHEMAS = {
    "infiniband": schemas.native_schema(),
    "roce-v1": schemas.roce_v1_schema(),
    "roce-v2": schemas.roce_v2_schema(),
}


def public(container):
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in container.items() if key[0] != "_"
    }


@every_header
@a_few
@given(data=st.data())
def test_a_header_round_trips_and_construct_agrees(cls, data):
    header = data.draw(any_headers(cls))
    schema, wire = schemas.header_schema(cls), bytes(header)
    decoded = ibwire.decode(wire, cls._spec.name).headers[0].as_dict()
    assert decoded == header.as_dict() == public(schema.parse(wire))
    assert schema.build(header.as_dict()) == wire


@every_header
@a_few
@given(data=st.binary(max_size=80))
def test_any_bytes_round_trip_as_a_header(cls, data):
    assert bytes(rebuilt(ibwire.decode(data, cls._spec.name))) == data


@every_opcode
@a_few
@given(data=st.data())
def test_a_packet_round_trips_and_construct_agrees(opcode, data):
    built = data.draw(rdma_packets(opcode=opcode))
    wire = bytes(built)
    packet = ibwire.decode(wire, built.link)
    assert [type(header) for header in packet] == [type(header) for header in built]
    for ours, given_ in zip(packet, built, strict=True):
        assert {
            name: value for name, value in given_.as_dict().items() if value is not None
        }.items() <= ours.as_dict().items()
    assert (packet.payload, packet.stop, packet.trailer, packet.icrc.status) == (built.payload, None, b"", "good")
    assert all(problem.severity != "error" for problem in validate(packet))

    schema = SCHEMAS["infiniband" if packet.lrh else "roce-v1" if packet.grh else "roce-v2"]
    parsed = schema.parse(wire)
    found = {name: parsed[name][0] if name == "vlan" else parsed[name] for name in SPECS if parsed.get(name)}
    assert {name: public(fields) for name, fields in found.items()} == {h._spec.name: h.as_dict() for h in packet}
    assert (parsed.payload, parsed.pad, parsed.icrc, parsed.icrc_status) == (
        packet.payload,
        packet.pad,
        packet.icrc.value,
        "good",
    )
    assert schema.build(parsed) == wire
    asked = {h._spec.name: [h.as_dict()] if isinstance(h, VLAN) else h.as_dict() for h in built}
    assert schema.build({**asked, "payload": built.payload}) == wire


@every_opcode
@settings(max_examples=max(4, settings.default.max_examples // 12))
@given(data=st.data())
def test_truncation_at_any_byte_is_reported(opcode, data):
    built = data.draw(rdma_packets(opcode=opcode))
    wire = bytes(built)
    whole = ibwire.decode(wire, built.link)
    known = set(validate(whole))
    for size in range(len(wire)) if len(wire) < 200 else [*range(160), *range(len(wire) - 12, len(wire))]:
        cut = ibwire.decode(wire[:size], built.link, wire_length=len(wire))
        assert cut.stop.limit == "snaplen"
        assert cut.headers == whole.headers[: len(cut.headers)]
        assert cut["icrc.status"] in (None, "unchecked") or size >= len(wire) - 2
        assert cut["vcrc.status"] in (None, "unchecked")
        assert {problem.code for problem in set(validate(cut)) - known} == {"capture.cut"}


def masked_bits(packet):
    """From the fact sheet's table, by byte and mask, and not from the registry."""
    masks, at = {}, 0
    for header in packet:
        own = {
            LRH: {0: 0xF0} if not packet.grh else dict.fromkeys(range(8), 0xFF),
            GRH: {0: 0x0F, 1: 0xFF, 2: 0xFF, 3: 0xFF, 7: 0xFF},
            IPv6: {0: 0x0F, 1: 0xFF, 2: 0xFF, 3: 0xFF, 7: 0xFF},
            IPv4: dict.fromkeys((1, 8, 10, 11), 0xFF),
            UDP: {6: 0xFF, 7: 0xFF},
            BTH: {4: 0xFF},
        }.get(type(header), {})
        masks |= {at + offset: mask for offset, mask in own.items()}
        at += len(bytes(header))
    return {8 * offset + bit for offset, mask in masks.items() for bit in range(8) if mask << bit & 0x80}


def check_flips(built, choose):
    wire = bytes(built)
    packet = ibwire.decode(wire, built.link)
    start = 8 * sum(len(bytes(header)) for header in packet if header._spec.name in ("ethernet", "vlan"))
    end, masked = 8 * (len(wire) - 2 * bool(packet.lrh)), masked_bits(packet)
    # With a GRH the ICRC ignores the LRH, but LNH and PktLen still say where the ICRC is.
    framing = {14, 15, *range(37, 48)} if packet.lrh and packet.grh else set()
    for bit in choose(range(start, end)):
        damaged = ibwire.decode(flipped(wire, bit), built.link)
        if bit not in framing:
            assert (damaged["icrc.status"] == "good") == (bit in masked), bit
        assert damaged["vcrc.status"] != "good"


@every_encapsulation
@settings(max_examples=5)
@given(data=st.data())
def test_the_crcs_judge_every_flipped_bit(encapsulation, data):
    check_flips(data.draw(rdma_packets(encapsulation)), lambda bits: [*bits[:1000], *bits[-100:]])


@every_opcode
@a_few
@given(data=st.data())
def test_the_crcs_judge_a_flipped_bit_in_any_opcode(opcode, data):
    check_flips(
        data.draw(rdma_packets(opcode=opcode)),
        lambda bits: data.draw(st.lists(st.sampled_from(bits), min_size=8, max_size=8)),
    )


@settings(max_examples=30 * settings.default.max_examples)
@given(damaged_frames(), st.sampled_from([0, 9000]))
def test_any_bytes_round_trip_and_render(frame, wire_length):
    link, data = frame
    packet = ibwire.decode(data, link, wire_length=wire_length)
    assert bytes(rebuilt(packet)) == bytes(packet.replace()) == data
    assert pickle.loads(pickle.dumps(packet)).headers == packet.headers
    assert all(line.isprintable() for line in format_packet_tree(packet, Style()))
    assert packet_to_json(packet)["headers"] == [header._spec.name for header in packet]


@settings(max_examples=10 * settings.default.max_examples)
@given(damaged_frames(), st.integers(0, 2**24 - 1), st.none() | st.binary(max_size=9))
def test_an_edit_keeps_every_verdict(frame, psn, payload):
    old = ibwire.decode(frame[1], frame[0])
    if not old.bth or old.rdeth or old.dceth or old.bth.opcode == Opcode.NATIVE_CNP:
        return  # for these, the payload's size bears on which headers there are
    may_resize = (
        payload is not None
        and not (old.stop or old._stack.upper_headers)
        and all(p.severity != "error" for p in validate(old))
    )
    new = old.replace({"bth.psn": psn}, **{"payload": payload} if may_resize else {})
    assert (new.bth.psn, new.payload, new.trailer) == (psn, payload if may_resize else old.payload, old.trailer)
    for before, after in ((old.icrc, new.icrc), (old.vcrc, new.vcrc)):
        if before:
            assert before.status == after.status
            assert before.status == "unchecked" or before.value ^ before.expected == after.value ^ after.expected
    for name in ("ipv4.checksum_status", "udp.checksum_status"):
        assert new[name] == old[name]


# Collecting the tests of `simulate` declares its three opcodes for the whole process.
@pytest.mark.parametrize("opcode", sorted(set(range(256)) - set(Opcode) - {0xF0, 0xF1, 0xF2}))
def test_an_unknown_opcode_is_opaque_with_a_checkable_icrc(opcode):
    packet = ibwire.decode(bytes(LRH() / BTH(opcode) / bytes(range(44))), "infiniband")
    assert (packet.bth.opcode, packet.payload, packet.icrc.status) == (opcode, bytes(range(44)), "good")
