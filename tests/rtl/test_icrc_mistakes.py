"""The wrong ICRCs come from a shift register, as in hardware, and not from the diagnosis's own arithmetic."""

import random

import pytest

import ibwire
from ibwire.craft import Connection, End
from ibwire.headers.icrc_errors import diagnose

from support.in_process import ibwire_in_process, output_of

CONNECTION = Connection(End("192.0.2.1", qpn=2), End("192.0.2.2", qpn=3))
FRAME = bytes(CONNECTION.send(bytes(range(1, 41)))[0])
MASKED = bytes(0xFF if at in (15, 22, 24, 25, 40, 41, 46) else byte for at, byte in enumerate(FRAME[:-4]))
LRH = b"\xff" * 8
COVERED = LRH + MASKED[14:]  # 88 bytes


def shift(data, register=0xFFFFFFFF, bits=range(8)):
    """Return the inverted register, whose top bit is the first to be sent."""
    for byte in data:
        for bit in bits:
            register = (register << 1 & 0xFFFFFFFF) ^ 0x04C11DB7 * ((register >> 31) ^ (byte >> bit & 1))
    return register ^ 0xFFFFFFFF


def send(register):
    return int(f"{register:032b}"[::-1], 2).to_bytes(4, "little")


def reverse(data, width, unit):
    beats = (data[at : at + width] for at in range(0, len(data), width))
    return b"".join(beat[at : at + unit] for beat in beats for at in reversed(range(0, len(beat), unit)))


RIGHT, MSB_FIRST = send(shift(COVERED)), range(7, -1, -1)
MISTAKES = [
    (send(shift(COVERED, 0)), ["started at zero"]),
    (send(shift(COVERED, bits=MSB_FIRST)), ["most significant bit first"]),
    (shift(COVERED).to_bytes(4, "little"), ["32 bits are in the opposite"]),
    (shift(COVERED, bits=MSB_FIRST).to_bytes(4, "big"), ["most significant bit first", "bits of each of its bytes"]),
    (send(shift(COVERED, 0) ^ 0xFFFFFFFF)[::-1], ["started at zero", "final inversion", "wrong order"]),
    (RIGHT[2:] + RIGHT[:2], ["halves are swapped"]),
    (send(shift(LRH + MASKED)), ["Ethernet header was included"]),
    (send(shift(MASKED)), ["Ethernet header was included", "eight 0xFF bytes"]),
    (send(shift(COVERED + bytes(4))), ["four zero bytes were included at the end: a placeholder for the ICRC."]),
    (send(shift(COVERED + b"\xff" * 4)), ["four 0xFF bytes"]),
    (send(shift(COVERED + bytes(40))), ["512 or 1024 bits, and the unused bytes of the last beat went in as zeros"]),
    (send(shift(COVERED + b"\xff" * 34)), ["512 or 1024 bits, and the unused bytes of the last beat went in as ones"]),
    (send(shift(COVERED + COVERED[56:64])), ["256 bits, and the unused bytes of the last beat repeated"]),
    (send(shift(reverse(COVERED, 8, 1))), ["bytes of each beat went in backwards, on a bus of 64 bits"]),
    (send(shift(reverse(COVERED, 32, 4))), ["words of each beat went in backwards, on a bus of 256 bits"]),
]


def test_the_shift_register_gives_the_right_icrc():
    assert FRAME[-4:] == RIGHT


@pytest.mark.parametrize(("icrc", "causes"), MISTAKES, ids=[causes[0][:30] for _, causes in MISTAKES])
def test_each_mistake_is_named_and_no_other(icrc, causes):
    report = ibwire.check([ibwire.decode(FRAME[:-4] + icrc)])
    (message,) = (finding.message for finding in report.findings if finding.code == "icrc.bad")
    named = message.partition("wrongly: ")[2].split(";")
    assert all(cause in words for cause, words in zip(causes, named, strict=True)), message


def test_decode_and_dissect_name_it_too(tmp_path):
    data = FRAME[:-4] + MISTAKES[0][0]
    ibwire.write(tmp_path / "a.pcap", [ibwire.decode(data)])
    assert "started at zero" in output_of("dissect", "-V", tmp_path / "a.pcap")
    assert "started at zero" in ibwire_in_process("decode", data.hex()).stdout


def test_random_damage_is_given_no_cause():
    generator = random.Random(1)
    assert {diagnose(ibwire.decode(FRAME[:-4] + generator.randbytes(4))) for _ in range(300)} == {None}
