"""An all-clear is given only of input that was examined."""

import io
import json
import os
import signal
import subprocess
from struct import pack

import pytest
from capture.handmade import LITTLE

import ibwire
from ibwire.capture.files import FRAMES_BEFORE_TABLES
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.craft import Connection, End
from ibwire.headers import BTH, TCP, UDP, VLAN, VXLAN, Ethernet, IPv4, IPv6, NakCode, Opcode

from support import IBWIRE, PCAPS, SHARED, ibwire_command, needs_shared
from support.conversations import ALL_WELL, Tape, pair, write
from support.in_process import ibwire_in_process

HEALTHY = PCAPS / "rxe-rc-opcodes.pcap"
both_commands = pytest.mark.parametrize("command", ["check", "analyze"])


def run(command, *words):
    """The first line of the text, and the JSON."""
    text, as_json = (ibwire_in_process(command, *words, *more).stdout for more in ([], ["--json"]))
    return text.partition("\n")[0], json.loads(as_json)


def saved(tmp_path, content):
    (path := tmp_path / "x").write_bytes(bytes(content))
    return path


def assert_nothing_examined(command, path, cause, count, words):
    line, report = run(command, path)
    assert "nothing was examined" in line
    assert words in line
    assert report["coverage"] == {"examined": 0, "skipped": {cause: count}}
    codes = {each["code"] for each in report["findings"]}
    assert ("capture.unexamined" in codes, "capture.no_rdma" in codes) == (True, False)


@both_commands
def test_a_whole_capture_gets_the_all_clear(command):
    line, report = run(command, HEALTHY)
    assert ("skipped" in line, report["coverage"]) == (False, {"examined": 44, "skipped": {}})


@both_commands
@pytest.mark.parametrize(("source", "snap"), [(HEALTHY, 50), (HEALTHY, 20), (HEALTHY, 10), (PCAPS / "native.pcap", 7)])
def test_frames_cut_before_the_bth(tmp_path, command, source, snap):
    records = [each._record._replace(data=each.data[:snap]) for each in ibwire.read(source, filter="bth")]
    write_records(tmp_path / "x", records)
    assert_nothing_examined(command, tmp_path / "x", "cut", len(records), "cut before the end of the BTH")


def test_frames_cut_after_the_bth_are_examined_in_part(tmp_path):
    write_records(tmp_path / "x", [each._record._replace(data=each.data[:56]) for each in ibwire.read(HEALTHY)])
    assert run("check", tmp_path / "x")[1]["coverage"] == {"examined": 44, "skipped": {"crc": 44}}
    line, report = run("analyze", tmp_path / "x")
    acks = len(list(ibwire.read(HEALTHY, filter="aeth")))
    assert (ALL_WELL in line, report["coverage"]["skipped"]) == (False, {"extension": acks})


@both_commands
def test_an_unknown_link_type(tmp_path, command):
    path = saved(tmp_path, LITTLE.section() + LITTLE.interface(105) + LITTLE.enhanced(bytes(60)) * 3)
    assert_nothing_examined(command, path, "link", 3, "unknown link type")
    assert "link type 105" in run(command, path)[1]["findings"][0]["message"]


@both_commands
@pytest.mark.parametrize("ip", [IPv4, IPv6])
def test_iwarp_with_or_without_its_handshake(tmp_path, command, ip):
    fpdu = pack(">HBB", 19, 0x41, 0x43) + bytes(17 + 3 + 4)
    payloads = [b"MPA ID Req Frame" + bytes(4), fpdu, b"GET / HTTP/1.1", fpdu + b"x", b""]
    tape = Tape(*(Ethernet() / ip() / TCP() / each for each in payloads))
    assert_nothing_examined(command, saved(tmp_path, tape), "iwarp", 2, "iWARP")


@needs_shared
def test_real_iwarp_and_dc():
    assert_nothing_examined("analyze", SHARED.parent / "cases/public/iwarp-write-read.pcap", "iwarp", 8, "iWARP")
    assert_nothing_examined("analyze", SHARED / "public/rocev2-hw-mirror-dc-write.pcap", "dc", 19, "DC")


def test_the_part_that_was_not_followed_is_named(tmp_path):
    tape = Tape().writes(pair(), 2)
    tape.add(*[Ethernet() / IPv4() / UDP() / BTH(Opcode.RD_SEND_ONLY) / bytes(16)] * 3)
    line, report = run("analyze", saved(tmp_path, tape))
    assert "no fault in the 4 frames examined; skipped 3 frames of DC or RD" in line
    assert report["coverage"] == {"examined": 4, "skipped": {"dc": 3}}


def test_other_traffic_is_no_rdma_and_no_all_clear(tmp_path):
    path = saved(tmp_path, Tape(Ethernet() / IPv4() / UDP(dst_port=53) / bytes(range(40))))
    assert [run(command, path)[0].count("no RDMA was found") for command in ("check", "analyze")] == [1, 1]


def test_a_selection_that_fits_nothing():
    line, report = run("analyze", HEALTHY, "--connection", "0x999")
    assert ("nothing was examined" in line, report["coverage"]["skipped"]) == (True, {"selection": 1})


def test_the_page_gives_no_all_clear_either(tmp_path):
    write_records(tmp_path / "x", [each._record._replace(data=each.data[:50]) for each in ibwire.read(HEALTHY)])
    ibwire_in_process("analyze", tmp_path / "x", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("No fault found" in page, "Nothing was examined" in page, "44 frames cut" in page) == (False, True, True)


class TestSubdirectories:
    @pytest.fixture
    def top(self, tmp_path):
        (tmp_path / "host2/ring").mkdir(parents=True)
        (tmp_path / "host2/notes.txt").write_text("notes")
        for name in ("a.pcap", "host2/ring/trace"):
            (tmp_path / name).write_bytes(HEALTHY.read_bytes())
        return tmp_path

    @both_commands
    @pytest.mark.parametrize("pattern", ["", "*"])
    def test_captures_there_are_named(self, top, command, pattern):
        line, report = run(command, top / pattern)
        assert ("1 capture in subdirectories" in line, report["coverage"]["skipped"]) == (True, {"subdirectory": 1})
        assert str(top / "host2/ring/trace") in report["findings"][0]["message"]

    def test_unless_they_are_read_too(self, top):
        assert ibwire.check([top, top / "host2/ring"]).coverage.skipped == {}

    def test_export_and_scan_warn(self, top):
        assert "skipped 1 capture in subdirectories" in ibwire_in_process("export", top, "-o", "-").stderr
        with pytest.warns(ibwire.CaptureWarning, match="in subdirectories"):
            ibwire.scan(top)

    def test_a_directory_with_no_others_says_where_they_are(self, top):
        with pytest.raises(ibwire.CaptureError, match=r"in subdirectories.*host2/ring"):
            ibwire.check(top / "host2")


@both_commands
def test_a_file_that_ends_early(tmp_path, command):
    line, report = run(command, saved(tmp_path, HEALTHY.read_bytes()[:-9]))
    assert ("the rest of 1 damaged file" in line, report["coverage"]["skipped"]) == (True, {"damage": 1})


@pytest.mark.parametrize(
    ("command", "source"),
    [("check", HEALTHY), ("analyze", HEALTHY), ("topology", PCAPS / "ibsim-irregular-diags.pcap.gz")],
)
def test_an_interrupted_run_says_so(command, source):
    ibwire.write(file := io.BytesIO(), frames := list(ibwire.read(source)))
    ibwire.write(padding := io.BytesIO(), frames[-1:] * 100)
    with subprocess.Popen([*IBWIRE, command, "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        # More than any pipe holds, so that the command has worked on the start by the time that this returns.
        process.stdin.write(file.getvalue() + padding.getvalue()[24:] * (4_000_000 // len(padding.getvalue())))
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        first = process.stdout.read().decode().partition("\n")[0]
    assert (process.returncode, "after an interrupt" in first) == (130, True), first


@pytest.mark.parametrize("as_script", [False, True])
def test_ctrl_c_while_the_package_is_imported(tmp_path, as_script):
    # This stands in for a dependency that is slow to import, and says when it has been reached.
    (tmp_path / "construct.py").write_text("import time\nprint(flush=True)\ntime.sleep(60)\n")
    (script := tmp_path / "bin/ibwire").parent.mkdir()
    script.write_text("from ibwire.cli import main\nmain()\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    words = [*([IBWIRE[0], script] if as_script else IBWIRE), "check", HEALTHY]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, env=os.environ | {"PYTHONPATH": path}, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)


@pytest.mark.parametrize(("snap", "words"), [(30, "cut before any MAD"), (150, "MADs that the snap length cut")])
def test_topology_names_the_snap_length(tmp_path, snap, words):
    frames = ibwire.read(PCAPS / "ibsim-irregular-diags.pcap.gz")
    write_records(tmp_path / "x", [each._record._replace(data=each.data[:snap]) for each in frames])
    line, report = run("topology", tmp_path / "x")
    assert (words in line, [each["code"] for each in report["findings"]]) == (True, ["capture.cut"])


def test_topology_says_that_a_file_ends_early(tmp_path):
    ibwire.write(file := io.BytesIO(), ibwire.read(PCAPS / "ibsim-irregular-diags.pcap.gz"))
    line, report = run("topology", saved(tmp_path, file.getvalue()[:-9]))
    assert ("which is cut short" in line, report["findings"][-1]["code"]) == (True, "capture.unexamined")


@pytest.mark.parametrize("words", ["rewrite {} -", "dissect {}", "export {} -o -"])
def test_a_filter_that_matches_nothing_is_reported(words):
    def complaint(qpn):
        return ibwire_command(*words.format(HEALTHY).split(), "-Y", f"bth.dest_qp == {qpn}", text=False).stderr

    assert complaint(9) == b"ibwire: warning: no frame matches the filter, of the 44 frames read\n"
    assert complaint(0x2C) == b""


class TestAnotherUdpPort:
    @staticmethod
    def refused(addresses=("192.0.2.1", "192.0.2.2")):
        request = write(Connection(End(addresses[0], 17), End(addresses[1], 18)))
        return [each.replace({"udp.dst_port": 4792}) for each in (*request, request.nak(NakCode.REMOTE_ACCESS_ERROR))]

    @pytest.mark.parametrize("addresses", [("192.0.2.1", "192.0.2.2"), ("2001:db8::1", "2001:db8::2")])
    @pytest.mark.parametrize("wrapper", [b"", Ethernet() / VLAN() / IPv4() / UDP() / VXLAN()])
    def test_is_read_without_a_flag(self, tmp_path, addresses, wrapper):
        tape = Tape()
        for packet in self.refused(addresses):
            tape.raw(bytes(wrapper / bytes(packet) if wrapper else packet))
        path = saved(tmp_path, tape)
        assert [each.code for each in ibwire.analyze(path).findings] == ["nak.remote_access", "capture.other_port"]
        assert [each["icrc.status"] for each in ibwire.read(path)] == ["good", "good"]
        assert ibwire.scan(path, filter="aeth", fields=["frame.number"]).collect().rows() == [(2,)]

    @pytest.mark.parametrize("before", [0, FRAMES_BEFORE_TABLES + 5])
    def test_bad_icrcs_there_are_found_even_before_the_first_good_one(self, tmp_path, before):
        request, nak = self.refused()
        tape = Tape()
        for packet in [Ethernet() / IPv4() / UDP(dst_port=53) / bytes(20)] * before:
            tape.raw(bytes(packet))
        tape.add(request.replace(icrc=0), nak, request.replace(icrc=0))
        path = saved(tmp_path, tape)
        assert vars(ibwire.check(path).icrc) == {"good": 1, "bad": 2, "unchecked": 0}
        listed = ibwire_in_process("dissect", path, "-Y", "icrc", "-T", "fields", "-e", "icrc.status").stdout
        assert listed.split() == ["bad", "good", "bad"]

    def test_looking_ahead_keeps_the_frames_before_damage(self, tmp_path):
        request, nak = self.refused()
        path = saved(tmp_path, bytes(Tape(request.replace(icrc=0), nak, nak))[:-5])
        with pytest.warns(ibwire.CaptureWarning, match="frame 3"):
            assert [each["icrc.status"] for each in ibwire.read(path)] == ["bad", "good"]

    @both_commands
    def test_is_not_assumed_without_a_good_icrc(self, tmp_path, command):
        records = [Record(1, 0, bytes(each)[:58], len(bytes(each)), "ethernet") for each in self.refused()]
        write_records(tmp_path / "x", records)
        assert_nothing_examined(command, tmp_path / "x", "udp_port", 2, "another UDP port")
