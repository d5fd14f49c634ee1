"""`ibwire analyze` as a user meets it."""

import json
from dataclasses import fields, is_dataclass
from ipaddress import ip_address
from itertools import pairwise
from unittest.mock import patch

import pytest

import ibwire
from ibwire.craft import Connection, End
from ibwire.headers import NakCode

from support import PCAPS
from support.conversations import ALL_WELL, MEMORY, MS, US, A, B, Tape, alarms, codes, ends, only, pair, write
from support.in_process import ibwire_in_process

HEALTHY, LOSSY, FATAL = (
    PCAPS / name for name in ("rxe-rping-ipv4.pcap", "rxe-loss.pcap.gz", "rxe-remote-access-error.pcap")
)
LINKS = {
    "native": {"a": 1, "b": 2},
    "native-grh": {"a": "fe80::1", "b": "fe80::2", "link": "infiniband"},
    "roce-v1": {"a": "fe80::1", "b": "fe80::2", "link": "roce-v1"},
    "ipv4": {"a": A, "b": B},
    "ipv6": {"a": "2001:db8::1", "b": "2001:db8::2"},
}


def analyze(source, *words):
    if isinstance(source, Tape | bytes):
        return ibwire_in_process("analyze", "-", *words, input=bytes(source))
    return ibwire_in_process("analyze", source, *words)


def plain(value):
    """The library's objects as JSON would hold them."""
    if is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in fields(value)}
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if hasattr(value, "items"):
        return {str(key): plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, tuple | list) else value


@pytest.mark.parametrize(
    ("path", "status", "verdict"), [(HEALTHY, 0, ALL_WELL), (LOSSY, 0, "1 warning"), (FATAL, 1, "1 error")]
)
def test_the_verdict_comes_first_and_sets_the_status(path, status, verdict):
    done = analyze(path)
    assert (done.returncode, done.stderr, analyze(path, "--json").returncode) == (status, "", status)
    assert verdict in done.stdout.splitlines()[0]


def test_the_worst_finding_comes_first_with_its_frames_and_what_to_do():
    lossy, refused = write(pair(0), 2048), write(pair(1))
    tape = Tape(*lossy, lossy.nak(), *lossy, lossy.ack(), *refused, refused.nak(NakCode.REMOTE_ACCESS_ERROR))
    _, error, warning, *_ = analyze(tape).stdout.split("\n\n")
    assert error.startswith("error nak.remote_access, connection 2, frames 7, 8")
    assert warning.startswith("warning loss.nak, connection 1")
    assert "Next: Check the R_Key" in error


def crowd():
    """Ten thousand connections, in eight kinds of state. Each is a model with the hosts' addresses changed."""
    request, send, tape = write(pair(), 8), pair().send(bytes(8)), Tape()
    asked, ack = request[0], request.ack()
    stories = [
        [asked, ack],
        [asked, request.nak(), asked, ack],
        [asked, asked, ack],
        [asked] * 4,
        [send[0], send.rnr_nak(14), send[0], send.ack()],
        *([asked, request.nak(code)] for code in (1, 2, 3)),
    ]
    models = [
        # A request that follows a request has waited for its timer.
        [
            (bytes(each), 67 * MS if not (each.aeth or before.aeth) else 10 * US)
            for before, each in pairwise([ack, *story])
        ]
        for story in stories
    ]
    near = ip_address(A).packed
    for number in range(10_000):
        # Two halves with the same sum leave the IP checksum good. The ICRC is cut off.
        host = (0x0A00 + number).to_bytes(2) + (0xC000 + 0x0201 - 0x0A00 - number).to_bytes(2)
        for data, wait in models[number % len(models)]:
            tape.raw(data.replace(near, host)[:-4], after=wait, wire_length=len(data))
    return tape


def test_ten_thousand_troubled_connections_fit_a_screen():
    done = analyze(crowd())
    lines = done.stdout.splitlines()
    assert (done.returncode, "10,000 connections" in lines[0]) == (1, True)
    assert len(lines) <= 50, done.stdout
    assert max(map(len, lines)) <= 120, done.stdout
    for code in ("peer.silent", "nak.remote_access", "nak.invalid_request", "loss.nak", "loss.timeout", "nak.rnr"):
        assert code in done.stdout
    assert "-V" in done.stdout


@pytest.mark.parametrize("path", [HEALTHY, LOSSY, FATAL], ids=lambda path: path.name)
def test_json_has_the_promised_keys_and_equals_the_library(path):
    printed, report = json.loads(analyze(path, "--json").stdout), ibwire.analyze(path)
    assert (printed["schema"], printed["frames"]) == (1, len(list(ibwire.read(path))))
    assert printed["findings"] == plain(report.findings)
    assert printed["connections"] == plain(list(report.connections))
    (connection,) = (each for each in printed["connections"] if each["service"] == "RC")
    assert {"service", "messages", "payload_bytes", "resent_packets", "sequence_naks", "rnr_naks"} <= set(connection)
    assert [(end["address"], type(end["qpn"])) for end in connection["ends"]] == [(A, int), (B, int)]
    assert all({"code", "severity", "message", "count", "frames"} <= set(each) for each in printed["findings"])


@pytest.mark.parametrize(
    ("link", "far", "wanted"),
    [
        *(("ipv4", "192.0.2.3", wanted) for wanted in ("257", "0x101", "513", "0X201", "0x000201", "192.0.2.3")),
        ("ipv4", "192.0.2.3", "::ffff:192.0.2.3"),
        ("ipv6", "2001:db8::3", "2001:DB8:0::3"),
        ("roce-v1", "192.0.2.3", "192.0.2.3"),
        ("roce-v1", "fe80::3", "fe80:0000:0000:0000:0000:0000:0000:0003"),
        ("native-grh", "fe80::3", "fe80::3"),
        ("native", 27, "27"),
        ("native", 27, "0x1b"),
    ],
)
def test_a_selected_connection_is_shown_as_a_ladder(link, far, wanted):
    tape = Tape().writes(pair(0, **LINKS[link])).writes(pair(1, **LINKS[link] | {"b": far}), 2, 3000)
    done = analyze(tape, "--connection", wanted)
    assert (done.returncode, done.stderr, "QP 0x201" in done.stdout, "QP 0x200" in done.stdout) == (0, "", True, False)
    rungs = [line.split() for line in done.stdout.splitlines() if "WRITE" in line and "▶" in line]
    assert [(rung[0], psn in rung) for rung, psn in zip(rungs, ["11000", "11003"], strict=True)] == [
        ("3", True),
        ("7", True),
    ]


def test_selections_narrow_each_other():
    tape = Tape().writes(pair(0)).writes(pair(0, b="192.0.2.3")).writes(pair(1, b="192.0.2.3"))
    assert len(tape.analyze(connection="0x100").connections) == 2
    printed = json.loads(analyze(tape, "--json", "--connection", "0x100", "--connection", "192.0.2.3").stdout)
    assert [(each["number"], len(each["ladder"])) for each in printed["connections"]] == [(2, 1)]


def test_a_selection_that_matches_nothing_is_no_clean_bill_of_health():
    done = analyze(FATAL, "--connection", "0x999")
    assert "no connection has 0x999" in done.stderr
    assert ALL_WELL not in done.stdout.splitlines()[0]


@pytest.mark.parametrize("words", [("--connection", "gpu01"), ("--connection", "-1"), ("--link-rate", "fast")])
def test_wrong_usage_is_named(words):
    done = analyze(HEALTHY, *words)
    assert (done.returncode, done.stdout, words[1] in done.stderr) == (2, "", True)


def test_standard_input_gives_the_same_report():
    piped, named = analyze(LOSSY.read_bytes(), "--json").stdout, analyze(LOSSY, "--json").stdout
    assert piped == named.replace(str(LOSSY), "standard input")
    assert analyze(LOSSY.read_bytes()).stdout.startswith("standard input: ")


def test_a_cut_file_is_analysed_up_to_the_cut(tmp_path):
    path = tmp_path / "cut.pcap"
    path.write_bytes(bytes(Tape().writes(pair(), 3))[:-10])
    done = analyze(path, "--json")
    assert (json.loads(done.stdout)["frames"], "cut.pcap" in done.stderr, "frame 6" in done.stderr) == (5, True, True)
    with pytest.warns(ibwire.CaptureWarning):
        assert only(ibwire.analyze(path)).messages == 3


def test_a_damaged_file_is_analysed_up_to_the_damage(tmp_path):
    path, good = tmp_path / "damaged.pcap", bytes(Tape().writes(pair(), 3))
    path.write_bytes(good + b"\xff" * 200 + good[24:])
    done = analyze(path)
    assert (done.returncode, "6 frames" in done.stdout) == (2, True)
    assert ("damaged.pcap" in done.stderr, "frame 7" in done.stderr) == (True, True)


@pytest.mark.parametrize("data", [None, b"", b"This is no capture at all, only some words."])
def test_what_is_no_capture_is_refused(tmp_path, data):
    path = tmp_path / "notes.pcap"
    if data is not None:
        path.write_bytes(data)
    done = analyze(path, "--html", tmp_path / "page.html")
    assert (done.returncode, done.stdout, "notes.pcap" in done.stderr) == (2, "", True)
    assert set(tmp_path.iterdir()) <= {path}


def test_an_empty_capture_is_not_called_healthy(tmp_path):
    empty = bytes(Tape().writes(pair()))[:24]
    printed = json.loads(analyze(empty, "--json", "--html", tmp_path / "page.html").stdout)
    assert (printed["frames"], printed["connections"], (tmp_path / "page.html").exists()) == (0, [], True)
    done = analyze(empty)
    assert (done.returncode, "0 frames" in done.stdout) == (0, True)
    assert ALL_WELL not in done.stdout.splitlines()[0]


@pytest.mark.parametrize("name", ["trace.pcap", "link.html"])
def test_the_page_never_replaces_the_capture(tmp_path, name):
    tape = Tape().writes(pair())
    path = tape.save(tmp_path / "trace.pcap")
    (tmp_path / "link.html").symlink_to(path)
    done = analyze(path, "--html", tmp_path / name)
    assert (done.returncode, path.read_bytes(), len(list(tmp_path.iterdir()))) == (2, bytes(tape), 2)
    assert name in done.stderr


def test_the_page_appears_whole_or_not_at_all(tmp_path):
    page = tmp_path / "page.html"
    assert analyze(FATAL, "--html", page).returncode == 1
    whole = page.read_text()
    assert ("nak.remote_access" in whole, whole.rstrip().endswith("</html>")) == (True, True)
    with patch(
        "ibwire.cli.render.html.analysis.render_analysis_page", side_effect=OSError(28, "No space left on device")
    ):
        assert analyze(LOSSY, "--html", page).returncode == 2
    assert analyze(LOSSY, "--html", tmp_path / "missing" / "page.html").returncode == 2
    assert (list(tmp_path.iterdir()), page.read_text()) == ([page], whole)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("service", ["RC", "UC", "UD", "XRC"])
def test_each_service_on_each_link(service, link):
    connection, tape = pair(service=service, **LINKS[link]), Tape()
    size = 1001 if service == "UD" else 2501
    for _ in range(3):
        request = connection.send(bytes(size))
        tape.add(*request, *([request.ack()] if service in ("RC", "XRC") else []))
    report = tape.analyze()
    found = only(report)
    assert (found.service, found.messages, found.payload_bytes, alarms(report)) == (service, 3, 3 * size, {})
    assert ends(found) == [(LINKS[link]["a"], None if service == "UC" else 0x100), (LINKS[link]["b"], 0x200)]


@pytest.mark.parametrize("start", range(1, 9))
def test_a_capture_may_start_anywhere(start):
    connection = pair()
    request, read = write(connection, 3072), connection.read(3072, **MEMORY)
    packets = [*request, request.ack(), *read, *read.response(bytes(3072))]
    report = Tape(*packets[start:]).writes(connection, 2).analyze()
    assert (dict(ends(only(report))), codes(report)) == ({A: 0x100, B: 0x200}, set())


def test_the_requester_is_listed_first_though_the_capture_starts_with_an_ack():
    connection = pair()
    tape = Tape(write(connection).ack()).writes(connection, 3)
    row = analyze(tape).stdout.splitlines()[-1]
    assert row.index(A) < row.index(B), row


@pytest.mark.parametrize("sender", [A, B])
def test_one_direction_alone_is_no_fault(sender):
    tape = Tape()
    for frame in Tape().writes(pair(), 5, 2048).frames():
        if str(frame.packet.ipv4.src) == sender:
            tape.raw(frame.data, after=200 * MS)
    report = tape.analyze()
    assert (codes(report), dict(ends(only(report)))[sender]) == ({"connection.unpaired"}, None)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_qps_that_all_start_at_psn_0_stay_unresolved(order):
    connections, tape = [Connection(End(A, 0x100 + n), End(B, 0x200 + n)) for n in range(3)], Tape()
    for _ in range(3):
        requests = list(map(write, connections))
        packets = [*(each[0] for each in requests), *(requests[at].ack() for at in order)]
        tape.add(*(each.replace({"udp.src_port": 49152}) for each in packets))
    report = tape.analyze()
    assert {each.paired_by for each in report.connections} == {None}
    assert all(None in dict(ends(each)).values() for each in report.connections)
    assert (sum(each.messages for each in report.connections), alarms(report)) == (9, {})
    assert "connection.unpaired" in codes(report)


def test_qps_that_start_at_psn_0_in_turn_are_paired():
    tape = Tape()
    for number in range(3):
        tape.writes(pair(number, psn=0), 2)
    assert list(map(ends, tape.analyze().connections)) == [[(A, 0x100 + n), (B, 0x200 + n)] for n in range(3)]
