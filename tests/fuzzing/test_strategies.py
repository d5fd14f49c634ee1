import io

import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

import ibwire
from ibwire import fuzzing
from ibwire.codec.registry import SPECS
from ibwire.craft import reassemble
from ibwire.fuzzing.conversation import CONVERSATION_MUTATORS
from ibwire.fuzzing.mutators import MUTATORS
from ibwire.headers import AETH, BTH, UDP, Ethernet, IPv4, Opcode, Service

from support.wrappers import WRAPPERS

rdma_packets = fuzzing.rdma_packets()
any_packets = st.one_of(rdma_packets, rdma_packets, rdma_packets, fuzzing.flow_control_packets())
# These are about the capture or about RD's numbers, and say nothing against a packet.
NO_FAULT = {"capture.no_rdma", "opcode.rd_or_dc"}
STILL_LEGAL = ("pad-bytes", "trailer", "vlan-tags")
# Only a receiver could tell these from another well-formed packet, at least at times.
SOMETIMES_CERTAIN = ("extra-header", "ip-header-length", "pad-count", "reserved-value")
UNCERTAIN = ("bit-flip", "boundary", "reserved-bits", *SOMETIMES_CERTAIN)


def findings(*packets):
    file = io.BytesIO()
    ibwire.write(file, packets)
    return {finding.code for finding in ibwire.check(io.BytesIO(file.getvalue())).findings} - NO_FAULT


@settings(max_examples=8 * settings.default.max_examples)
@given(any_packets)
def test_an_unmutated_packet_has_no_finding(packet):
    assert findings(packet) == set()


@pytest.mark.parametrize("name", MUTATORS)
@given(data=st.data())
def test_check_finds_what_a_mutator_did(name, data):
    case = data.draw(fuzzing.mutated_packets(any_packets, name))
    found = findings(case.packet)
    assert case.mutator == name
    assert case.finding or name in STILL_LEGAL + UNCERTAIN
    if case.finding:
        assert case.finding in found, case.description
    if name in STILL_LEGAL:
        assert found == set()
    if name != "bad-crc":
        assert not {code for code in found if "crc" in code}


@pytest.mark.parametrize("name", SOMETIMES_CERTAIN)
def test_an_uncertain_mutator_is_certain_at_times(name):
    case = find(
        fuzzing.mutated_packets(any_packets, name),
        lambda case: case.finding,
        settings=settings(phases=["generate"]),
    )
    assert case.finding in findings(case.packet)


@settings(max_examples=4 * settings.default.max_examples)
@given(st.sampled_from(list(WRAPPERS)), fuzzing.rdma_packets("roce-v2"), st.data())
def test_mutators_reach_inside_any_wrapper(wrapper, packet, data):
    link, wrapped = WRAPPERS[wrapper](bytes(packet))
    case = data.draw(fuzzing.mutated_packets(st.just(ibwire.decode(wrapped, link))))
    assert not case.finding or case.finding in findings(case.packet), case.description


def test_packets_shrink_to_the_defaults():
    smallest = find(fuzzing.rdma_packets("roce-v2", "RC_SEND_ONLY"), lambda packet: packet.bth.psn > 5)
    assert smallest == Ethernet() / IPv4() / UDP() / BTH(psn=6)


@given(
    fuzzing.rdma_packets(
        "infiniband", service="xrc", fields={"aeth.syndrome": 0x60, "infiniband.bth.psn": st.integers(0, 3)}
    )
)
def test_packets_can_be_limited_by_link_service_and_fields(packet):
    assert (packet.link, packet.bth.service, packet.aeth.syndrome, packet.bth.psn < 4) == (
        "infiniband",
        Service.XRC,
        0x60,
        True,
    )


def test_narrowing_to_nothing_is_an_error():
    with pytest.raises(ibwire.EncodeError, match="no packet"):
        fuzzing.rdma_packets(opcode=Opcode.RC_SEND_ONLY, fields={"aeth.msn": 1})


@pytest.mark.parametrize("cls", [spec.cls for spec in SPECS.values()])
@settings(max_examples=5)
@given(data=st.data())
def test_a_valid_header_of_any_kind_round_trips(cls, data):
    header = data.draw(fuzzing.valid_headers(cls))
    given_fields = {name: value for name, value in header.as_dict().items() if value is not None}
    assert given_fields.items() <= ibwire.decode(bytes(header), cls._spec.name).headers[0].as_dict().items()


@given(fuzzing.valid_headers(AETH, msn=st.just(7)))
def test_a_valid_header_has_no_reserved_value(aeth):
    assert (aeth.msn, "reserved" in aeth.summary()) == (7, False)


@given(fuzzing.conversations())
def test_a_conversation_has_no_finding_and_no_missing_bytes(packets):
    assert findings(*packets) == set()
    assert all(message.missing is not None and not message.missing for message in reassemble(packets))


@pytest.mark.parametrize("name", CONVERSATION_MUTATORS)
@settings(max_examples=20)
@given(data=st.data())
def test_each_conversation_mutator_makes_its_change(name, data):
    packets = data.draw(fuzzing.conversations().filter(CONVERSATION_MUTATORS[name].find_positions))
    after = list(data.draw(fuzzing.mutated_conversations(st.just(packets), name)).packets)
    psns, new_psns = ([packet.bth.psn for packet in each] for each in (packets, after))
    assert findings(*after) == set()
    match name:
        case "drop":
            assert any(after == packets[:at] + packets[at + 1 :] for at in range(len(packets)))
        case "duplicate":
            assert (len(after), set(after)) == (len(packets) + 1, set(packets))
        case "reorder":
            assert (after != packets, sorted(map(bytes, after))) == (True, sorted(map(bytes, packets)))
        case "psn-jump":
            assert (new_psns[0], len({(new - old) % 2**24 for old, new in zip(psns, new_psns, strict=True)})) == (
                psns[0],
                2,
            )
        case "nak":
            (nak,) = set(after) - set(packets)
            assert (nak.aeth.kind != 0, after[after.index(nak) + 1].bth.psn) == (True, nak.bth.psn)
        case "psn-wrap":
            assert 0 in new_psns
            assert any(psn > 2**24 - 64 for psn in new_psns)
            assert all(message.missing is not None and not message.missing for message in reassemble(after))
        case _:
            ((old, new),) = [(old, new) for old, new in zip(packets, after, strict=True) if old != new]
            assert (new.bth.opcode.name, new.payload, new_psns) == (
                old.bth.opcode.name.replace("FIRST", "MIDDLE"),
                old.payload,
                psns,
            )
