"""The conformance suite passes a correct device in any legal style, and skips what a device lacks."""

import sys
from dataclasses import replace
from functools import partial

import pytest

from ibwire import EncodeError
from ibwire.conformance import RULES
from ibwire.craft import Access, ConformanceError, MemoryRegion
from ibwire.headers import AckKind, Opcode

from support import ROOT, run
from support.devices import connect_endpoint

BY_NAME = {rule.name: rule for rule in RULES}


def list_unpassed(connect, rules=RULES):
    return {result.rule: result for rule in rules if (result := rule.run(connect)).status != "passed"}


def change(**changes):
    return lambda psn: replace(connect_endpoint(psn), **changes)


@pytest.mark.parametrize(
    "options",
    [
        {"mtu": 4096, "vlan": 5, "p_key": 0x8010},
        {"addresses": ("2001:db8::2", "2001:db8::1")},
        {"addresses": (2, 1), "mtu": 512},
        {"link": "roce-v1"},
    ],
    ids=["mtu-4096", "ipv6", "infiniband", "roce-v1"],
)
def test_the_endpoint_passes_on_each_link(options):
    # These are slow, and the same on every link.
    rules = [rule for rule in RULES if not (rule.name.startswith("bits.") and rule.name.endswith(("address", "msn")))]
    assert list_unpassed(partial(connect_endpoint, **options), rules) == {}


def test_a_device_may_coalesce_acks_announce_credits_and_return_padded_bytes():
    def connect(psn):
        device = connect_endpoint(psn)

        def exchange(packets):
            responses = device.exchange(packets)
            for number, each in enumerate(responses, 1):
                if each.bth.opcode != Opcode.RC_ACKNOWLEDGE or each.aeth.kind != AckKind.ACK:
                    yield bytes(each)
                elif number == len(responses):
                    yield bytes(each.replace({"aeth.syndrome": 4})).ljust(64, b"\0")

        return replace(device, exchange=exchange)

    assert list_unpassed(connect) == {}


def test_a_forbidden_duplicate_read_may_be_dropped_as_linux_does():
    def connect(psn):
        device, seen = connect_endpoint(psn), {}

        def exchange(packets):
            return device.exchange([each for each in packets if seen.setdefault(each.bth.psn, each.reth) == each.reth])

        return replace(device, exchange=exchange)

    assert {rule.run(connect).status for rule in RULES if rule.name.startswith("bits.duplicate")} == {"passed"}


def test_a_failure_names_the_bit():
    def connect(psn):
        device = connect_endpoint(psn)

        def exchange(packets):
            return device.exchange([each.replace({"reth.r_key": each.reth.r_key & 0xFFFFFF}) for each in packets])

        return replace(device, exchange=exchange)

    assert BY_NAME["bits.write_key"].run(connect).reason.startswith("at bit 24: ")


def test_what_a_device_lacks_is_skipped_with_the_reason():
    def connect(psn):
        device = connect_endpoint(0)
        lacking = dict.fromkeys(("post_recv", "poll", "read_memory", "min_rnr_timer"))
        return replace(device, operations=["WRITE"], regions=device.regions[:1], max_rd_atomic=1, **lacking)

    unpassed = list_unpassed(connect)
    assert {result.status for result in unpassed.values()} == {"skipped"}
    assert {"write.lengths", "gap.nak", "duplicate.write", "error.stops"}.isdisjoint(unpassed)
    assert unpassed["read.lengths"].reason == "the device has no READ"
    assert unpassed["write.immediate"].reason == "the device has no post_recv"
    assert unpassed["psn.wrap"].reason == "the device's first PSN cannot be chosen"


def test_a_silent_device_passes_no_rule():
    assert [result.status for result in list_unpassed(change(exchange=lambda packets: [])).values()] == [
        "failed"
    ] * len(RULES)


def test_check_raises_with_the_rule_and_the_packets():
    with pytest.raises(ConformanceError, match=r"(?s)needs no valid key.*no ACK of PSN.*RC WRITE Only qp=0x11"):
        BY_NAME["write.empty"].check(change(exchange=lambda packets: []))


@pytest.mark.parametrize(
    ("connect", "words"),
    [
        (lambda psn: None, "must return a Device"),
        (change(exchange=lambda packets: None), "must return a list of packets"),
        (change(exchange=lambda packets: packets[0]), "must return a list of packets"),
        (change(exchange=lambda packets: ["00"]), "must be a Packet or bytes"),
        (change(msn_bits=25), "msn_bits must be"),
        (change(operations=["write"]), "operations must be"),
        (change(regions=[MemoryRegion(0, 1, bytearray(100))]), "needs 1024 bytes"),
        (change(regions=[MemoryRegion(0, 1, bytearray(1024), access=Access.REMOTE_WRITE)]), "must allow REMOTE_READ"),
        (change(read_memory=lambda va, length: b""), "returned 0 bytes"),
    ],
)
def test_a_wrong_description_is_no_verdict(connect, words):
    with pytest.raises(EncodeError, match=words):
        BY_NAME["write.lengths"].run(connect)


def test_the_suite_does_not_import_pytest():
    assert run(sys.executable, "-c", "import sys, ibwire.conformance; print('pytest' in sys.modules)") == "False\n"


def test_the_manual_counts_the_rules_and_names_each_group():
    page = (ROOT / "docs/reference/endpoint.md").read_text()
    assert len(BY_NAME) == len(RULES)
    assert f"{len(RULES)} rules" in page
    assert [name for name in BY_NAME if f"`{name.partition('.')[0]}.*`" not in page] == []
