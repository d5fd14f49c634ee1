import json
import shlex
from collections import Counter
from pathlib import Path

import pytest

import ibwire

from support import PCAPS, ibwire_command
from support.in_process import ibwire_in_process, output_of

HERE = Path(__file__).parent
PINS = ["--set=ipv4.dst=10.0.0.7", "--set=bth.dest_qp=17"]
DEVICE = [
    *PINS,
    "--region=0x1000,64KB,7",
    "--mtu=512",
    "--psn=0xfffff0",
    "--link=roce-v2",
    *(f"--opcode={each}" for each in (4, 5, 10, 12)),
]


def fuzz(folder, name, *words, module="receiver"):
    target = [f"--target={HERE}/{module}.py:{name}", "--allow=ValueError", "--strict"]
    return json.loads(ibwire_command("fuzz", *target, *words, "--json", cwd=folder).stdout)


@pytest.fixture
def corpus(tmp_path):
    def write(*words):
        output_of("fuzz", "-o", tmp_path / "c.pcapng", "--seed=1", *words)
        return [frame.packet for frame in ibwire.read(tmp_path / "c.pcapng")]

    return write


def test_a_correct_receiver_passes_a_run_and_its_corpus(tmp_path, corpus):
    report = fuzz(tmp_path, "receive", *DEVICE, "--seed=1", "--cases=1000")
    assert (report["failures"], 200 < report["rejected"] < 800) == ([], True)
    corpus(*DEVICE, "--cases=300")
    report = fuzz(tmp_path, "receive", "--mtu=512", "--region=0x1000,64KB,7", "--replay=c.pcapng")
    assert (report["failures"], 60 < report["rejected"] < 240) == ([], True)


@pytest.mark.parametrize(
    ("name", "kind", "sizes"), [("too_strict", "refused", [512]), ("too_lax", "accepted", [513, 516])]
)
def test_a_bug_at_the_mtu_is_found_and_replays(tmp_path, name, kind, sizes):
    (failure,) = fuzz(tmp_path, name, *DEVICE, "--mutator=none", "--mutator=payload-size", "--seed=1", "--cases=200")[
        "failures"
    ]
    packet = ibwire.decode(bytes.fromhex(failure["packets"][0]))
    assert (failure["kind"], packet.bth.psn, len(packet.payload) in sizes) == (kind, 0xFFFFF0, True)
    replay = shlex.split(failure["replay"])[1:]
    assert ibwire_command(*replay, cwd=tmp_path).returncode == 1
    assert ibwire_command(*(word.replace(f":{name}", ":receive") for word in replay), cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("source", [[], ["--from", PCAPS / "rxe-rping-ipv4.pcap"], ["--conversations"]])
def test_no_case_goes_to_another_address_or_qp(corpus, source):
    packets = corpus(*PINS, *source, "--cases=300")
    assert {packet["ipv4.dst"] for packet in packets} - {None} == {"10.0.0.7"}
    assert {packet["bth.dest_qp"] for packet in packets} - {None} == {17}
    assert not any(packet.grh or packet.ipv6 or packet.pfc for packet in packets)


def test_a_conversation_for_a_device_is_its_requests_in_order(corpus):
    packets = corpus("--conversations", "--psn=7", "--mtu=256", "--service=UC", "--mutator=none", "--cases=1")
    assert [packet.bth.psn for packet in packets] == list(range(7, 7 + len(packets)))
    assert max(len(packet.payload) for packet in packets) <= 256


ENDPOINT = ["--set=bth.dest_qp=17", "--region=0x1003,0x2000,7", "--mtu=256", "--psn=100", "--seed=1"]


@pytest.mark.parametrize("words", [[], [f"--opcode={each}" for each in ("RC_FLUSH", "RC_ATOMIC_WRITE", 6, 23)]])
def test_the_reference_endpoint_passes(tmp_path, words):
    report = fuzz(tmp_path, "receive", *ENDPOINT, *words, "--cases=400", module="reference")
    assert (report["failures"], 100 < report["rejected"] < 380) == ([], True)


@pytest.mark.parametrize(
    ("name", "kind"), [("any_key", "accepted"), ("too_long", "accepted"), ("too_short", "refused")]
)
def test_a_wrong_check_of_memory_is_found_and_replays(tmp_path, name, kind):
    words = ["--opcode=RC_RDMA_READ_REQUEST", "--mutator=none", "--mutator=boundary", "--mutator=bit-flip"]
    failure, *_ = fuzz(tmp_path, name, *ENDPOINT, *words, "--cases=100", module="reference")["failures"]
    replay = shlex.split(failure["replay"])[1:]
    assert (failure["kind"], ibwire_command(*replay, cwd=tmp_path).returncode) == (kind, 1)
    assert ibwire_command(*(word.replace(f":{name}", ":receive") for word in replay), cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("source", [[], ["--from", PCAPS / "rxe-rping-ipv4.pcap"], ["--conversations"]])
def test_good_requests_stay_inside_the_region(corpus, source):
    packets = corpus(*ENDPOINT, *source, "--mutator=none", "--cases=100")
    spans = [(each.reth or each.atomiceth, each["reth.dma_length"]) for each in packets if each.reth or each.atomiceth]
    assert {header.r_key for header, _ in spans} == {7}
    assert all(0x1003 <= header.va <= 0x3003 - (8 if length is None else length) for header, length in spans)


def test_fields_that_are_not_given_let_a_packet_reach_the_device(corpus):
    names = ("ethernet.dst", "vlan.id", "ipv4.ttl", "ipv4.src", "bth.p_key")
    packets = corpus(*ENDPOINT, "--mutator=none", "--cases=50")
    assert {tuple(each[name] for name in names) for each in packets} == {
        ("02:00:00:00:00:02", None, 64, "192.0.2.1", 0xFFFF)
    }


def test_without_a_region_no_good_request_touches_memory(tmp_path):
    done = ibwire_in_process("fuzz", "-o", tmp_path / "c.pcapng", *PINS, "--psn=0", "--mutator=none", "--cases=50")
    assert "without --region" in done.stderr
    assert not any(
        each.packet["reth.dma_length"] or each.packet.atomiceth for each in ibwire.read(tmp_path / "c.pcapng")
    )


def test_the_edges_of_every_mtu_are_covered(corpus):
    mtus = (256, 512, 1024, 2048, 4096)
    good = Counter(len(each.payload) for each in corpus("--opcode=RC_SEND_ONLY", "--mutator=none", "--cases=1500"))
    assert min(good[mtu - less] for mtu in mtus for less in (0, 1)) >= 8
    bad = {len(each.payload) for each in corpus("--opcode=RC_SEND_FIRST", "--mutator=payload-size", "--cases=300")}
    assert bad >= {mtu + more for mtu in mtus for more in (-4, -1, 1, 4)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set=ipv4.dst=10.0.0.7", "--link=native"], "no packet of these links has ipv4.dst"),
        (["--set=udp.length=8"], "cannot be fixed"),
        (["--set=bth.psn=8"], "--psn"),
        (["--region=0x1000,7"], "is not VA,SIZE,R_KEY"),
        (["--region=0x1000,0,7"], "at least one byte"),
        (["--region=0xffffffffffffffff,2,7"], "addresses of 64 bits"),
        (["--region=0,8,7", "--set=reth.r_key=7"], "--region gives reth.r_key"),
        (["--strict"], "need a target"),
    ],
)
def test_impossible_options_are_refused(tmp_path, words, message):
    done = ibwire_in_process("fuzz", "-o", tmp_path / "c.pcapng", *words)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_a_failure_that_the_first_release_saved_replays():
    saved = HERE.parent / "released/fuzz-failure.pcapng"
    for name, status in (("parse", 1), ("parse_fixed", 0)):
        done = ibwire_command("fuzz", f"--target={HERE}/planted.py:{name}", "--allow=RejectedError", "--replay", saved)
        assert (done.returncode, "struct.error" in done.stdout) == (status, bool(status))
