"""`ibwire diff`: what was dropped, added or edited is reported, and nothing else."""

import io
import json
import subprocess
import zlib
from contextlib import chdir

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibwire
from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.codec import registry
from ibwire.codec.fields import View
from ibwire.headers import AETH, BTH, LRH, RETH, UDP, Ethernet, IPv4, Opcode

from support import IBWIRE, PCAPS, SHARED, ibwire_command, needs_shared
from support.diff import capture, differences
from support.in_process import ibwire_in_process
from support.packets import received

LAB = SHARED / "lab"


def roce(psn=0, payload=b"data", qp=17, src="192.0.2.1", **ip):
    return Ethernet() / IPv4(src=src, **ip) / UDP() / BTH(dest_qp=qp, psn=psn % 2**24) / payload


def changed(a, b, *ignore):
    found = differences([a], [b], *ignore)
    assert [each[:3] for each in found] in ([], [("changed", 1, 1)])
    return [name for *_, names in found for name in names]


@pytest.fixture
def diff(tmp_path):
    def run(a, b, *words):
        (tmp_path / "a").write_bytes(capture(a))
        (tmp_path / "b").write_bytes(capture(b))
        with chdir(tmp_path):
            return ibwire_in_process("diff", "a", "b", *words)

    return run


# Pairing

EDITS = {"ipv4.ttl": 3, "bth.psn": 999_999, "bth.dest_qp": 99, "bth.opcode": Opcode.UC_SEND_ONLY, "payload": b"edit"}
ACK = Ethernet() / IPv4() / UDP() / BTH(opcode=Opcode.RC_ACKNOWLEDGE, dest_qp=5, psn=500_000) / AETH(msn=7)


@given(st.lists(st.sampled_from(["keep", "keep", "drop", "insert", *EDITS]), max_size=60))
def test_drops_inserts_and_edits_are_reported_exactly(script):
    a, b, expected = [], [], []
    for psn, step in enumerate(script):
        packet = received(roce(psn, psn.to_bytes(4), id=psn))
        if step == "insert":
            b.append(ACK)
            expected.append(("only_b", None, len(b), []))
            continue
        a.append(packet)
        if step == "drop":
            expected.append(("only_a", len(a), None, []))
        elif step == "keep":
            b.append(packet)
        else:
            b.append(packet.replace({step: EDITS[step]}))
            expected.append(("changed", len(a), len(b), [step.replace("payload", "payload.data")]))
    assert sorted(differences(a, b), key=str) == sorted(expected, key=str)


@given(st.sets(st.integers(1, 39), max_size=10), st.integers(2**24 - 40, 2**24))
def test_another_run_of_like_packets_is_aligned_by_its_psns(dropped, first):
    a = [roce(100 + n) for n in range(40)]
    b = [roce(first + n, qp=18, src="192.0.2.9", id=n) for n in range(40) if n not in dropped]
    assert differences(a, b, "run") == [("only_a", n + 1, None, []) for n in sorted(dropped)]


def test_another_run_may_lack_its_first_packet():
    a, b = ([roce(first + n, bytes([n])) for n in range(20)] for first in (100, 5000))
    assert differences(a, b[1:], "run") == [("only_a", 1, None, [])]


def test_an_edit_among_identical_packets_is_one_change():
    same = [roce()] * 50
    edited = [*same[:20], roce(ttl=1), *same[21:]]
    assert differences(same, edited) == differences(edited, same) == [("changed", 21, 21, ["ipv4.ttl"])]


def test_resent_packets_are_extra():
    sent = [roce(psn) for psn in range(200)]
    found = differences(sent, sent[:150] + sent[50:])
    assert [kind for kind, *_ in found] == ["only_b"] * 100


@pytest.mark.parametrize("ignore", [[], ["run"]])
def test_a_capture_may_be_empty(ignore):
    assert differences([], [], *ignore) == []
    assert differences([roce()], [], *ignore) == [("only_a", 1, None, [])]
    assert differences([], [roce()], *ignore) == [("only_b", None, 1, [])]


@pytest.mark.parametrize("name", ["ipv4.ttl", "bth.psn", "bth.dest_qp"])
def test_a_drop_is_found_when_every_packet_has_changed(name):
    a = [received(roce(psn, bytes([psn]))) for psn in range(100)]
    b = [packet.replace({name: EDITS[name]}) for packet in a]
    del b[40]
    found = differences(a, b)
    assert found.pop(40) == ("only_a", 41, None, [])
    assert [names for *_, names in found] == [[name]] * 99


def test_a_late_packet_has_moved():
    a = [roce(psn) for psn in range(10)]
    assert differences(a, a[1:] + a[:1]) == [("moved", 1, 10, [])]
    assert differences(a, a[1:] + a[:1], "order") == []
    assert differences(a, [*a[1:], roce(0, ttl=1)]) == [("moved", 1, 10, ["ipv4.ttl"])]


@needs_shared
@pytest.mark.parametrize("name", ["rxe-loss-1", "rxe-loss-read", "rxe-timeout"])
def test_the_two_ends_of_a_lossy_wire_differ_by_what_it_dropped(name):
    paths = {end: LAB / f"{name}-at-{end}.pcap" for end in "ab"}
    expected = set()
    for drop in json.loads((LAB / f"{name}.truth.json").read_text())["dropped"]:
        sender = drop["sender"]
        sent = list(ibwire.read(paths[sender], filter=f"bth && ip.src == 192.0.2.{' ab'.index(sender)}"))
        expected.add((f"only_{sender}", sent[drop["nth_roce_frame_of_sender"] - 1].number))
    assert {(kind, a or b) for kind, a, b, _ in differences(*paths.values(), "order")} == expected
    # Without IP ids, a resent packet cannot be told from the first.
    assert sorted(kind for kind, *_ in differences(*paths.values(), "order", "run")) == sorted(k for k, _ in expected)


# Fields


def test_good_crcs_and_checksums_are_not_listed():
    native = received(LRH() / BTH() / b"data")
    assert changed(native, native.replace({"bth.psn": 9})) == ["bth.psn"]
    summed = received(roce()).replace({"udp.checksum": 1}).replace({"udp.checksum": None})
    assert changed(summed, summed.replace({"ipv4.src": "192.0.2.7"})) == ["ipv4.src"]


def test_verdicts_are_compared():
    good = received(roce())
    bad, worse = good.replace(icrc=0), good.replace(icrc=1)
    assert changed(good, bad) == changed(bad, worse) == ["icrc"]
    assert changed(good, good.replace({"ipv4.checksum": 1})) == ["ipv4.checksum"]
    assert changed(bad, bad.replace({"bth.psn": 9}), "bth.psn") == changed(good, bad, "icrc.status") == []


@pytest.mark.parametrize(
    ("words", "left"),
    [
        ([], ["ipv4.dscp", "ipv4.src", "bth.psn", "payload.data"]),
        (["bth.psn", "payload"], ["ipv4.dscp", "ipv4.src"]),
        (["infiniband.bth.psn", "ip.addr", "ip.dsfield"], ["payload.data"]),
        (["ip"], ["bth.psn", "payload.data"]),
        (["run"], ["ipv4.dscp", "payload.data"]),
    ],
)
def test_ignored_names_are_left_out(words, left):
    assert changed(roce(), roce(5, b"else", src="192.0.2.9", dscp=26), *words) == left


def test_only_a_wrong_fcs_is_a_difference():
    a, b = (data + zlib.crc32(data).to_bytes(4, "little") for data in (bytes(roce(1)), bytes(roce(2))))
    assert changed(ibwire.decode(a), ibwire.decode(b)) == ["bth.psn"]
    assert changed(ibwire.decode(a), ibwire.decode(b[:-4] + a[-4:]), "run") == ["trailer.data"]


def test_a_cut_packet_differs_in_what_was_captured():
    packet = roce(payload=bytes(100))
    cut = ibwire.decode(bytes(packet)[:80], wire_length=packet.wire_length)
    assert changed(packet, cut) == ["frame.captured_length", "udp.checksum", "icrc"]


@pytest.mark.parametrize("ignore", [[], ["run"]])
def test_what_the_snap_length_cut_is_no_other_difference(ignore):
    packet = received(Ethernet() / IPv4() / UDP() / BTH(opcode=Opcode.RC_RDMA_WRITE_ONLY) / RETH(va=8) / b"odd")
    for size in range(1, packet.wire_length):
        cut = ibwire.decode(bytes(packet)[:size], wire_length=packet.wire_length)
        for pair in ((packet, cut), (cut, packet)):
            assert set(changed(*pair, *ignore)) - {"udp.checksum", "icrc"} == {"frame.captured_length"}, size


def test_ignored_fields_are_ignored_in_a_cut_header_and_a_cut_crc():
    a, b = (bytes(roce(psn, qp=qp)) for psn, qp in ((0x111111, 17), (0x222222, 18)))
    for size in range(43, len(a)):
        assert changed(*(ibwire.decode(data[:size], wire_length=len(a)) for data in (a, b)), "run") == []
    assert changed(*(ibwire.decode(data[:52], wire_length=len(a)) for data in (a, b))) == ["trailer.data"]


@pytest.mark.parametrize(
    ("name", "a", "b", "left"),
    [
        ("aeth.credit_code", 0x1F, 0x05, []),
        ("aeth.credit_code", 0x1F, 0x60, ["aeth.syndrome"]),
        ("aeth.credit_code", 0x00, 0x60, ["aeth.syndrome"]),
        ("aeth.credit_code", 0x60, 0x62, ["aeth.syndrome"]),
        ("aeth.rnr_code", 0x21, 0x2E, []),
        ("aeth.kind", 0x01, 0x61, []),
        ("aeth.kind", 0x01, 0x62, ["aeth.syndrome"]),
    ],
)
def test_a_derived_field_leaves_out_only_its_own_bits(name, a, b, left):
    assert changed(*(ACK.replace({"aeth.syndrome": syndrome}) for syndrome in (a, b)), name) == left


def test_every_derived_field_can_be_ignored():
    views = [entry.name for entry in registry.iter_named_values() if isinstance(entry, View)]
    for name in ("pauses.pcap", "ibsim-irregular-link-down.pcap.gz", "rxe-rping-ipv6.pcap"):
        frames = list(ibwire.read(PCAPS / name))[:300]
        assert [kind for kind, *_ in differences(frames, frames[1:], *views)] == ["only_a"]


def test_two_runs_of_rping_differ_only_in_their_payloads():
    runs = [list(ibwire.read(PCAPS / f"rxe-rping-{name}.pcap", filter="bth")) for name in ("ipv4", "vlan")]
    assert {(kind, *names) for kind, _, _, names in differences(*runs, "run", "vlan", "cm_req.sl")} == {
        ("changed", "payload.data")
    }
    assert differences(*runs, "run", "vlan", "cm_req.sl", "payload") == []


@pytest.mark.parametrize("ignore", [[], ["run"]])
def test_rping_over_ipv4_and_ipv6_pairs_each_rdma_packet(ignore):
    paths = [PCAPS / f"rxe-rping-{name}.pcap" for name in ("ipv4", "ipv6")]
    in_a, in_b = ([frame.number for frame in ibwire.read(path, filter="bth")] for path in paths)
    pairs = [(a, b) for _, a, b, _ in differences(*paths, *ignore) if a in in_a]
    assert pairs == list(zip(in_a, in_b, strict=True))


# The command


def test_text_lists_each_difference(diff):
    write = Ethernet() / IPv4() / UDP() / BTH(opcode=Opcode.RC_RDMA_WRITE_ONLY, psn=2) / RETH() / bytes(32)
    edited = received(write).replace({"ipv4.ecn": 3}, payload=bytes(4) + b"ab" + bytes(25) + b"c")
    done = diff([roce(0), roce(1), write], [roce(0), edited])
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "The captures differ: 1 changed, 1 only in A, 1 the same",
        "  A  a, 3 frames",
        "  B  b, 2 frames",
        "",
        "only in A  A 2       RC SEND Only qp=0x11 psn=1 payload=4 icrc=good",
        "changed    A 3  B 2  RC WRITE Only qp=0x2 psn=2 va=0x0 r_key=0x0 dma_length=32 payload=32 icrc=good",
        "    ipv4.ecn                 0 (not ECN-capable) → 3 (congestion experienced)",
        "    payload.data             [4:6] 0000 → 6162",
        "                             [31:32] 00 → 63",
    ]


def test_json_of_a_tunnel(diff):
    a, b = (
        Ethernet() / IPv4(ttl=ttl) / IPv4(ecn=ecn) / UDP() / BTH() / data
        for ttl, ecn, data in ((9, 0, b"ab"), (8, 3, b"aB"))
    )
    report = json.loads(diff([a, ACK], [b], "--json").stdout)
    first, second = report.pop("differences")
    assert report == {
        "schema": 1,
        "frames": {"a": 2, "b": 1},
        "complete": True,
        "unexamined": [],
        "same": 0,
        "changed": 1,
        "moved": 0,
        "only_a": 1,
        "only_b": 0,
        "fields": {"ipv4.ttl": 1, "ipv4.ecn": 1, "payload.data": 1},
    }
    meanings = {"a_meaning": "not ECN-capable", "b_meaning": "congestion experienced"}
    assert first["changes"] == [
        {"field": "ipv4.ttl", "depth": 1, "a": 9, "b": 8},
        {"field": "ipv4.ecn", "depth": 0, "a": 0, "b": 3, **meanings},
        {"field": "payload.data", "depth": 0, "stretches": [{"offset": 1, "a": "62", "b": "42"}]},
    ]
    assert (second["kind"], second["a"], second["b"]) == ("only_a", 2, None)


def test_long_output_is_capped_unless_all_is_asked_for(diff):
    a, b = ([roce(psn, ttl=ttl) for psn in range(100)] for ttl in (64, 63))
    capped = diff(a, b).stdout
    assert capped.count("64 → 63") == 30
    assert capped.endswith(
        "… and 70 more, which -V shows\n\nBy field, in all\n    ipv4.ttl                 100 packets\n"
    )
    assert diff(a, b, "-V").stdout.count("64 → 63") == 100


def test_the_filter_and_the_port_apply_to_both(diff):
    a, b = ([received(roce(psn)).replace({"udp.dst_port": 5000}) for psn in psns] for psns in ((1, 7), (8, 1)))
    done = diff(a, b, "--udp-port", 5000, "-Y", "bth.psn < 5", "--color", "always")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "\x1b[32mNo differences\x1b[0m: 1 the same")


def test_a_cut_last_record_on_standard_input_is_a_warning():
    path = PCAPS / "rxe-rnr-nak.pcap"
    done = ibwire_command("diff", "--json", "-", path, input=path.read_bytes()[:-5])
    assert done.returncode == 1
    assert done.stderr.startswith(b"ibwire: warning: ")
    assert [(each["kind"], each["b"]) for each in json.loads(done.stdout)["differences"]] == [("only_b", 12)]


def capture_of_unknown_link():
    """A pcapng file, as a pcap file of an unknown link type is refused."""
    ibwire.write(file := io.BytesIO(), [roce()], format="pcapng")
    data = file.getvalue()
    link_type = int.from_bytes(data[4:8], "little") + 8
    return data[:link_type] + (147).to_bytes(2, "little") + data[link_type + 2 :]


CUT = ibwire.decode(bytes(roce())[:50], wire_length=len(bytes(roce())))


@pytest.mark.parametrize(
    ("data", "words", "cause", "line"),
    [
        (capture([]), [], "empty", "Nothing was compared: A is empty; B is empty"),
        (capture([roce()]), ["-Y", "arp"], "filter", "Nothing was compared: the filter matched nothing in A's 1 frame"),
        (capture([CUT]), [], "snaplen", "Compared only in part: the snap length cut 1 frame of A"),
        (capture([roce()] * 2)[:-5], [], "truncated_file", "Compared only in part: A ends in the middle of a record"),
        (capture_of_unknown_link(), [], "unknown_link", "Compared only in part: an unknown link type"),
    ],
)
def test_input_that_was_not_examined_is_not_called_the_same(tmp_path, data, words, cause, line):
    (path := tmp_path / "a").write_bytes(data)
    first = ibwire_in_process("diff", path, path, *words).stdout.splitlines()[0]
    assert first.startswith(line)
    assert "the same" not in first
    report = json.loads(ibwire_in_process("diff", "--json", path, path, *words).stdout)
    assert report["complete"] is False
    assert [(each["cause"], each["capture"]) for each in report["unexamined"]] == [(cause, "a"), (cause, "b")]


def test_ctrl_c_says_that_nothing_was_compared(diff, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(IndexedCapture, "read", interrupt)
    done = diff([roce()], [roce()])
    assert (done.returncode, done.stdout) == (130, "Nothing was compared: the command was interrupted\n")
    assert json.loads(diff([roce()], [roce()], "--json").stdout)["unexamined"][0]["cause"] == "interrupted"


def test_a_per_run_value_comes_with_the_one_expected(diff):
    a, b = [roce(psn, bytes([psn])) for psn in (0, 1)], [roce(50, b"\0"), roce(58, b"\1")]
    assert "1 → 58, expected 51" in diff(a, b, "--ignore", "run").stdout
    (found,) = json.loads(diff(a, b, "--ignore", "run", "--json").stdout)["differences"]
    assert found["changes"] == [{"field": "bth.psn", "depth": 0, "a": 1, "b": 58, "expected": 51}]


def test_a_closed_pipe_does_not_hide_a_difference(tmp_path):
    ibwire.write(tmp_path / "many.pcap", [roce()] * 3000)
    words = [*IBWIRE, "diff", "-V", tmp_path / "many.pcap", PCAPS / "pauses.pcap"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-", "-"], "only once"),
        (["native.pcap", "absent.pcap"], "absent.pcap"),
        (["--ignore", "run,bth.pns", "native.pcap", "native.pcap"], "did you mean bth.psn?"),
        (["--ignore", "paylod", "native.pcap", "native.pcap"], "did you mean payload?"),
    ],
)
def test_a_usage_mistake_gives_a_message(words, message):
    done = ibwire_command("diff", *words, cwd=PCAPS)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
