import json
import zlib

import pytest

import ibwire
from ibwire import crc
from ibwire.rtl import AxiStream

from support import PCAPS
from support.in_process import ibwire_in_process

FRAMES = [frame.data for frame in ibwire.read(PCAPS / "rxe-rnr-nak.pcap")][:3]
FIRST = FRAMES[0]


@pytest.fixture
def decode(tmp_path):
    """Return the frames that `decode -o` writes for a text."""

    def run(text, *options):
        (tmp_path / "in.txt").write_text(text)
        done = ibwire_in_process("decode", tmp_path / "in.txt", "-o", tmp_path / "out.pcap", *options)
        assert done.returncode == 0, done.stderr
        return [frame.data for frame in ibwire.read(tmp_path / "out.pcap")]

    return run


def list_beats(frame, size, byteorder):
    """Return each beat's digits, with x for its unused bytes."""
    lanes = [f"{byte:02x}" for byte in frame] + ["xx"] * (-len(frame) % size)
    return ["".join(lanes[at : at + size][:: 1 if byteorder == "big" else -1]) for at in range(0, len(lanes), size)]


@pytest.mark.parametrize("byteorder", ["big", "little"])
@pytest.mark.parametrize("size", [4, 8, 64])
def test_beats_are_joined_in_the_order_that_decodes(decode, size, byteorder):
    beats = [beat for frame in FRAMES for beat in list_beats(frame, size, byteorder)]
    assert decode("".join(f"  s_tdata <= {8 * size}'h{beat};  // a beat\n" for beat in beats)) == FRAMES
    assert decode("\n".join(beats), "--byte-order", byteorder) == FRAMES


@pytest.mark.parametrize(
    "text",
    [
        f"{8 * len(FIRST)}'h{FIRST.hex('_', -4)}",
        f"{8 * len(FIRST)} 'H {FIRST.hex().lstrip('0').upper()}",
        f"'h{FIRST.hex()}",
        f"localparam [{8 * len(FIRST) - 1}:0] P = {8 * len(FIRST)}'b{int.from_bytes(FIRST):b};",
        f"4096'hx{FIRST[::-1].hex()}",
        "frame = {" + ",\n".join(f"4'h{digit}" for digit in FIRST.hex()) + "};",
        "byte frame[] = '{" + ", ".join(f"8'h{byte:x}" for byte in FIRST) + "};",
    ],
    ids=range(7),
)
def test_the_spellings_of_a_literal(decode, text):
    assert decode(text) == [FIRST]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n32'h01xx0304", "line 2: byte 1 of a value has x or z digits"),
        ("32'h0102030z", "byte 3 of a value has x or z"),
        ("32'hxxxxxxxx", "holds no packet"),
        ("16'h010203", "does not fit in 16 bits"),
        ("12'h123", "no whole number of bytes"),
        ("16'd4791", "decimal or octal"),
        ("16'h12g4", "is not hex"),
        ("tdata = 16'h0102, tkeep = 2'b11", "'tkeep' is not data"),
        ("{8'h01, 8'h02", "not closed"),
        ("8'h01 /* 8'h02", "is not a Verilog literal"),
        ("8'h01 + 8'h02", "is not a Verilog literal"),
        ("99999999'h0", "a value has 1 to"),
        ("1000000'h0\n" * 40, "over the limit"),
        ("0102xxxx", "For a beat, give --byte-order"),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_not_certain_is_refused(text, message):
    done = ibwire_in_process("decode", input=text)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_lines_are_packets_whatever_their_lengths_say(decode):
    halves = [FIRST[:32], FIRST[32:]]
    assert decode("\n".join(half.hex() for half in halves)) == [FIRST]
    assert decode("\n".join(half.hex(" ", -8) for half in halves), "--lines", "--link=ethernet") == halves
    assert decode("\n".join(f"'h{half.hex()}" for half in halves), "--lines", "--link=ethernet") == halves
    assert "line 3" in ibwire_in_process("decode", "--lines", input="00\n\n0g").stderr


def test_a_memory_file_becomes_a_capture(decode, tmp_path):
    AxiStream(32, byteorder="big").write_memh(tmp_path / "a.memh", FRAMES)
    assert decode((tmp_path / "a.memh").read_text(), "--memh=32", "--byte-order=big") == FRAMES


@pytest.mark.parametrize("byteorder", ["big", "little"])
def test_a_memory_file_gives_its_width_and_its_byte_order_is_found(decode, byteorder, tmp_path):
    AxiStream(64, byteorder=byteorder).write_memh(tmp_path / "a.memh", FRAMES)
    header, words = (tmp_path / "a.memh").read_text().split("\n", 1)
    assert decode(f"{header}\n{words}") == decode(words, "--memh=64") == FRAMES


def test_an_array_is_read_only_in_rising_order(decode):
    def assign(frame):
        return [f"mem[{at}] = 64'h{beat};\n" for at, beat in enumerate(list_beats(frame, 8, "little"))]

    assert decode("".join(line for frame in FRAMES for line in assign(frame))) == FRAMES
    last = len(assign(FIRST)) - 1
    done = ibwire_in_process("decode", "".join(reversed(assign(FIRST))))
    assert f"line 2: index {last - 1} follows {last}" in done.stderr


def test_the_capture_never_replaces_the_text(tmp_path):
    (path := tmp_path / "in.txt").write_text(FIRST.hex())
    assert "also the input" in ibwire_in_process("decode", path, "-o", path).stderr
    assert path.read_text() == FIRST.hex()


@pytest.mark.parametrize("name", ["rxe-rping-ipv4.pcap", "rxe-rping-ipv6.pcap", "rxe-rping-vlan.pcap", "native.pcap"])
def test_the_icrc_input_gives_the_recorded_icrc(name):
    frame = next(frame for frame in ibwire.read(PCAPS / name) if frame.packet.icrc)
    covered = crc.icrc_input(frame.data, frame.link)
    assert zlib.crc32(covered) == frame.packet.icrc.value
    shown = json.loads(ibwire_in_process("decode", "--json", "--icrc-input", frame.data.hex()).stdout)
    assert shown["icrc_input"] == covered.hex()
