import random
import re
import sys
import zlib
from subprocess import run as run_unchecked

import pytest
from cocotb.types import Logic, LogicArray

import ibwire
from ibwire.craft import Connection, End
from ibwire.rtl import AxiStream

from support import PCAPS, ROOT, needs_program, run

FRAMES = [frame.data for frame in ibwire.read(PCAPS / "rxe-rping-ipv4.pcap")]
EMPTY_SEND = bytes(Connection(End("192.0.2.1", qpn=2), End("192.0.2.2", qpn=3)).send()[0])


def to_beats(bus, frames):
    return [beat for frame in frames for beat in bus.to_beats(frame)]


def test_lanes_follow_the_byte_order():
    data = bytes.fromhex("0102030405")
    assert AxiStream(32).to_beats(data) == [(0x04030201, 0b1111, 0), (0x05, 0b0001, 1)]
    assert AxiStream(32, byteorder="big").to_beats(data) == [(0x01020304, 0b1111, 0), (0x05000000, 0b1000, 1)]
    assert AxiStream(40).to_beats(data) == [(0x0504030201, 0b11111, 1)]


def test_the_fcs_covers_the_padding_and_not_the_preamble():
    wire = bytes(beat.tdata for beat in AxiStream(8, preamble=True, min_length=60, fcs=True).to_beats(EMPTY_SEND))
    assert wire[:-4] == bytes.fromhex("55555555555555d5") + EMPTY_SEND + bytes(2)
    assert zlib.crc32(wire[8:]) == 0x2144DF1C  # the residue of every good frame


@pytest.mark.parametrize("byteorder", ["little", "big"])
@pytest.mark.parametrize("width", [8, 24, 64, 512])
def test_recorded_frames_survive_beats_and_files(width, byteorder, tmp_path):
    bus = AxiStream(width, byteorder=byteorder, preamble=True, fcs=True)
    assert list(map(bytes, bus.from_beats(beats := to_beats(bus, FRAMES)))) == FRAMES
    assert bus.write_memh(tmp_path / "a.memh", FRAMES) == len(beats)
    assert list(map(bytes, bus.read_memh(tmp_path / "a.memh"))) == FRAMES


@pytest.mark.parametrize(("written", "read"), [(32, 64), (56, 64), (504, 512), (64, 32)])
def test_a_file_of_another_width_is_refused(written, read, tmp_path):
    AxiStream(written).write_memh(tmp_path / "a.memh", FRAMES)
    with pytest.raises(ibwire.CaptureError, match=r"narrower than|has no tlast|does not fit"):
        list(AxiStream(read).read_memh(tmp_path / "a.memh"))


def test_bytes_that_are_not_kept_may_be_anything_anywhere():
    beat = LogicArray("00000011" + "XXXXZZZZ" + "00000001"), LogicArray("101"), Logic("1")
    assert list(map(bytes, AxiStream(24).from_beats([beat]))) == [b"\1\3"]


@pytest.mark.parametrize(
    ("options", "beats", "message"),
    [
        ({}, [(1, 1, 0)], "beat 1: the frame that starts here has no tlast"),
        ({}, [(1, 1, 0), (LogicArray("0000X000"), 1, 1)], "beat 2: a kept byte of tdata has x or z"),
        ({}, [(1, Logic("Z"), 1)], "tkeep has x or z"),
        ({}, [(256, 1, 1)], "tdata must have 8 bits"),
        ({}, [(-1, 1, 1)], "negative"),
        ({"preamble": True}, AxiStream(8).to_beats(EMPTY_SEND), "in place of the preamble"),
        ({"fcs": True}, AxiStream(8).to_beats(EMPTY_SEND), "has the FCS"),
        ({"min_length": 60}, AxiStream(8).to_beats(EMPTY_SEND), "has 58 bytes, and the minimum is 60"),
    ],
)
def test_a_broken_stream_is_refused(options, beats, message):
    with pytest.raises(ibwire.CaptureError, match=message):
        list(AxiStream(8, **options).from_beats(beats))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("1ffff", "does not fit in 10 bits"),
        ("3g0", "is not hex"),
        ("@0 300", "not the next address"),
        ("100", "no tlast"),
    ],
)
def test_frames_before_a_damaged_word_are_delivered(damage, message, tmp_path):
    (path := tmp_path / "a.memh").write_text(f"@10 1_01 /* a\nb */ 302\n{damage}\n")
    packets = AxiStream(8).read_memh(path)
    assert bytes(next(packets)) == b"\1\2"
    with pytest.raises(ibwire.CaptureError, match=f"a.memh: line 3: .*{message}"):
        next(packets)


@needs_program("iverilog")
def test_icarus_reads_our_memory_file_and_we_read_its_own(tmp_path):
    bus, frames = AxiStream(64), [random.Random(size).randbytes(size) for size in (1, 8, 21)]
    count = bus.write_memh(tmp_path / "in.memh", frames)
    (tmp_path / "top.v").write_text(f"""
        module top;
          reg [72:0] memory [0:99];
          reg [63:0] tdata; reg [7:0] tkeep; reg tlast;
          integer at, lane;
          initial begin
            $readmemh("in.memh", memory, 0, {count - 1});
            for (at = 0; at < {count}; at = at + 1) begin
              {{tlast, tkeep, tdata}} = memory[at];
              for (lane = 0; lane < 8; lane = lane + 1)
                if (tkeep[lane]) $write("%h", tdata[8*lane+:8]); else memory[at][8*lane+:8] = 8'hzz;
              if (tlast) $display;
            end
            $writememh("out.memh", memory);
          end
        endmodule""")
    run("iverilog", "top.v", cwd=tmp_path)
    assert run("vvp", "a.out", cwd=tmp_path).split() == [frame.hex() for frame in frames]
    assert list(map(bytes, bus.read_memh(tmp_path / "out.memh"))) == frames


@needs_program("iverilog")
def test_the_example_passes_and_names_its_planted_mistake():
    command = [sys.executable, ROOT / "examples/icrc/run.py"]
    assert run(*command) == "PASS every_icrc_is_good\n"
    done = run_unchecked([*command, "IGNORE_TKEEP"], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r"tkeep was ignored on a bus of .*64 bits", " ".join(done.stdout.split()))


def test_the_guide_quotes_the_example():
    (quoted,) = re.findall(r"```python\n(    .*?)```", (ROOT / "docs/build-and-test.md").read_text(), re.DOTALL)
    assert quoted in (ROOT / "examples/icrc/bench.py").read_text()
