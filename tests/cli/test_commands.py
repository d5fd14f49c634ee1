import json
import os
import pty
import select
import struct
import subprocess

import pytest

import ibwire
from ibwire.capture.hexdump import format_hex
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.headers import AETH, BTH, GRH, LRH, UDP, Ethernet, IPv4, IPv6

from support import IBWIRE, PCAPS, SHARED, ibwire_command, needs_program, needs_shared, run
from support.in_process import ibwire_in_process, output_of
from support.packets import write_only
from support.wrappers import WRAPPERS

CAPTURE = PCAPS / "rxe-rc-opcodes.pcap"
FRAMES = len(list(ibwire.read(CAPTURE)))


@needs_shared
@needs_program("mergecap")
def test_every_reference_capture_dissects(tmp_path):
    paths = sorted(SHARED.glob("*/*.pcap"))
    run("mergecap", "-a", "-w", tmp_path / "all", *paths)
    count = sum(1 for path in paths for _ in ibwire.read(path))
    assert len(run(*IBWIRE, "dissect", tmp_path / "all").splitlines()) == count
    assert run(*IBWIRE, "dissect", "-V", tmp_path / "all").count("\nFrame ") == count - 1
    lines = run(*IBWIRE, "dissect", "--json", tmp_path / "all").splitlines()
    assert [json.loads(line)["frame"]["number"] for line in lines] == list(range(1, count + 1))


@needs_program("tshark")
@pytest.mark.parametrize(
    "options",
    [
        "",
        "-E header=y -E separator=, -E quote=d",
        "-E occurrence=f -E separator=/s",
        "-E occurrence=l",
        "-E aggregator=;",
        "-c 1",
    ],
)
def test_fields_are_laid_out_as_tshark_does(tmp_path, options):
    packets = [ibwire.decode(WRAPPERS[name](bytes(write_only()))[1]) for name in ("vxlan", "fcs")]
    ibwire.write(tmp_path / "two.pcap", packets)
    names = "-e frame.time_epoch -e ip.addr -e infiniband.bth.destqp -e vxlan.vni"
    words = f"-n -r {tmp_path}/two.pcap -T fields {names} {options}"
    assert output_of("dissect", *words.split()) == run("tshark", *words.split())


def test_json_has_outer_headers_and_exact_numbers(tmp_path):
    packet = ibwire.decode(WRAPPERS["vxlan"](bytes(write_only().replace({"reth.va": 2**64 - 1})))[1])
    ibwire.write(tmp_path / "one.pcap", [(1_700_000_000_000_000_001, packet)])
    shown = json.loads(run(*IBWIRE, "dissect", "--json", tmp_path / "one.pcap"))
    assert (shown["frame"]["time_ns"], shown["reth"]["va"]) == (1_700_000_000_000_000_001, 2**64 - 1)
    assert (shown["ipv4"]["src"], shown["outer"][1]["ipv4"]["src"]) == ("192.0.2.1", "198.51.100.1")


def test_packets_are_shown_as_they_arrive():
    data = CAPTURE.read_bytes()
    first = 24 + 16 + struct.unpack_from("<I", data, 32)[0]
    with subprocess.Popen([*IBWIRE, "dissect", "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(data[:first])
        process.stdin.flush()
        assert select.select([process.stdout], [], [], 30)[0], "nothing was printed while the pipe stayed open"
        assert b"WRITE Only" in process.stdout.readline()
        assert len(process.communicate(data[first:])[0].splitlines()) == FRAMES - 1


def test_a_closed_pipe_is_silent(tmp_path):
    ibwire.write(tmp_path / "many.pcap", [write_only()] * 3000)
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", '"$@" | head -1', "-", *IBWIRE, "dissect", "-V", tmp_path / "many.pcap"],
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_closed_pipe_hides_no_error():
    ours, theirs = os.pipe()
    os.close(ours)
    assert subprocess.run([*IBWIRE, "check", PCAPS / "rxe-injected-faults.pcap"], stdout=theirs).returncode == 1


def test_a_full_disk_is_reported():
    done = subprocess.run(
        ["sh", "-c", '"$@" > /dev/full', "-", *IBWIRE, "dissect", CAPTURE], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (2, "ibwire: cannot write the output: No space left on device\n")


@pytest.mark.parametrize(("environment", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal_only(environment, is_coloured):
    ours, theirs = pty.openpty()
    plain = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    subprocess.run([*IBWIRE, "dissect", "-c1", CAPTURE], stdout=theirs, env=plain | environment, check=True)
    assert (b"\x1b[" in os.read(ours, 4096)) == is_coloured
    assert "\x1b" not in ibwire_command("dissect", "-V", CAPTURE).stdout


@pytest.mark.parametrize("words", ["-V", "--json", "-e frame.comment"])
def test_a_comment_stays_text(tmp_path, words):
    data = bytes(write_only())
    write_records(tmp_path / "c.pcapng", [Record(1, 0, data, len(data), "ethernet", 0, "a\x1b[2J\u202e\x9b\nFrame 2")])
    shown = output_of("dissect", *words.split(), tmp_path / "c.pcapng")
    assert "[2J" in shown
    assert all(line.isprintable() and not line.startswith("Frame 2") for line in shown.splitlines())


@pytest.mark.parametrize("command", ["dissect", "check"])
class TestDamagedFiles:
    def test_a_cut_last_record_is_a_warning(self, tmp_path, command):
        (tmp_path / "cut.pcap").write_bytes(CAPTURE.read_bytes()[:-5])
        done = ibwire_command(command, tmp_path / "cut.pcap")
        assert done.returncode == 0
        assert f"warning: {tmp_path}/cut.pcap: frame {FRAMES}:" in done.stderr
        assert f"{FRAMES - 1} " in done.stdout

    def test_an_oversized_record_ends_it_after_the_good_frames(self, tmp_path, command):
        (tmp_path / "big.pcap").write_bytes(CAPTURE.read_bytes() + struct.pack("<4I", 0, 0, 2**31, 2**31))
        done = ibwire_command(command, tmp_path / "big.pcap")
        assert done.returncode == 2
        assert f"big.pcap: frame {FRAMES + 1}: a record of 2147483648 bytes is past the limit" in done.stderr
        assert f"{FRAMES} " in done.stdout

    @pytest.mark.parametrize("name", ["README.md", "missing.pcap", "../src"])
    def test_a_path_that_is_no_capture_exits_2_with_one_line(self, command, name):
        done = ibwire_command(command, PCAPS / name)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
        assert done.stderr.startswith(f"ibwire: {PCAPS / name}: ")


def test_the_library_warns_of_a_cut_last_record(tmp_path):
    (tmp_path / "cut.pcap").write_bytes(CAPTURE.read_bytes()[:-5])
    with pytest.warns(ibwire.CaptureWarning, match=f"frame {FRAMES}"):
        assert len(list(ibwire.read(tmp_path / "cut.pcap"))) == FRAMES - 1


def test_check_exits_1_on_an_error_and_has_the_promised_keys():
    done = ibwire_command("check", "--json", PCAPS / "rxe-injected-faults.pcap")
    report = json.loads(done.stdout)
    assert (done.returncode, report["schema"], report["frames"]) == (1, 1, 13)
    assert (report["icrc"], report["vcrc"]["good"]) == ({"good": 11, "bad": 2, "unchecked": 0}, 0)
    (finding,) = report["findings"]
    assert finding | {"message": ""} == {
        "code": "icrc.bad",
        "severity": "error",
        "message": "",
        "count": 2,
        "frames": [1, 12],
        "files": [str(PCAPS / "rxe-injected-faults.pcap")] * 2,
        "filter": 'finding.code == "icrc.bad"',
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dissect", "give one capture file"),
        (f"dissect -T fields {CAPTURE}", "with -e"),
        (f"dissect -e bth.pns {CAPTURE}", "did you mean bth.psn?"),
        (f"dissect -e bth.psn -E quote=x {CAPTURE}", "quote=d|s|n"),
        (f"dissect --json -V {CAPTURE}", "choose one"),
        (f"dissect --link-rate fast {CAPTURE}", "400G"),
        (f"{CAPTURE}", "ibwire dissect"),
        ("decode 0g", "0g"),
        (f"decode {CAPTURE}", "ibwire dissect"),
        ("decode --link fddi 00", "no link is called"),
        ("fields zzz", "no header or field"),
    ],
)
def test_wrong_usage_exits_2(words, message):
    done = ibwire_in_process(*words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("damage", [{}, {"icrc": 0}])
def test_decode_says_which_link_it_assumed(damage):
    starts = {
        "ethernet": [Ethernet() / IPv4() / UDP(), Ethernet() / GRH()],
        "infiniband": [LRH(), LRH(vl=4) / GRH()],
        "ip": [IPv4() / UDP(), IPv6() / UDP()],
        "grh": [GRH()],
    }
    cases = [
        (link, ibwire.encode(start / BTH() / b"data", **damage)) for link, each in starts.items() for start in each
    ]
    ack = bytes(LRH() / BTH(17) / AETH(0x61))
    cases += [("bth", bytes(write_only())[42:]), ("infiniband", ack[:-6]), ("bth", ack[8:-6])]
    dumps = "\n".join(line for _, data in cases for line in format_hex(data))
    titles = [line for line in ibwire_command("decode", input=dumps).stdout.splitlines() if line.startswith("Packet")]
    assert [title.partition("link ")[2].partition(" (assumed: ")[0] for title in titles] == [link for link, _ in cases]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_decode_reads_a_windows_text_file(tmp_path, encoding):
    (tmp_path / "dump.txt").write_text(bytes(write_only()).hex(" ") + "\r\n", encoding=encoding)
    assert "Invariant CRC  [78:82]: good" in ibwire_in_process("decode", str(tmp_path / "dump.txt")).stdout
