import random
import re
import struct
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.utils import chexdump, hexdump

from ibwire.capture.hexdump import SIZE_LIMIT, format_hex, read_hex
from ibwire.errors import HexError

from support import needs_program, run

ETHERNET = bytes.fromhex("020000000002 020000000001 88b5")
NOISE = random.Random(1).randbytes(300)
SAMPLES = [
    *(NOISE[:length] for length in (1, 2, 3, 8, 9, 15, 16, 17, 33, 300)),
    *(NOISE[:16] + tail for tail in (b"cafe 1234", b"12", b"1234", b"ab cd ef", b"  ", b"|ab|", b'>"<')),
    b"cafe 1234",
    b"00 11 22 33 44 55 66 77 88",
    b" " * 16 + b"12",
    bytes(range(256)),
    bytes(80),
    NOISE[:16] + bytes(64) + b"dead",
]
FRAMES = [ETHERNET + sample for sample in SAMPLES] + [ETHERNET + b"\0\0" + sample for sample in SAMPLES]

PASTES = {
    "as printed": lambda text: text,
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "non-breaking spaces": lambda text: text.replace(" ", "\u00a0"),
    "indented": lambda text: re.sub(r"(?m)^", "\t  ", text),
    "quoted in mail": lambda text: re.sub(r"(?m)^", "> > ", text),
    "fenced": lambda text: f"```text\n{text}\n```\n",
    "in quotes": lambda text: f"\u201c{text.strip()}\u201d",
    "between prompts": lambda text: f"me@host:~/cafe$ dump 00 11\n{text}\nme@host:~/cafe$ ",
    "in colour": lambda text: re.sub(r"\w+", "\x1b[1;32m\\g<0>\x1b(B\x1b[m\x1b[K", text),
    "under a window's title": lambda text: f"\x1b]0;me@host: ~\x07{text}",
    "double-spaced": lambda text: text.replace("\n", "\n\n"),
}


def assert_read(text, packets):
    for name, paste in PASTES.items():
        assert read_hex(paste(text)) == packets, name
    for gap in " \t":
        try:
            assert read_hex(re.sub(r"[ \t]+", gap, text)) == packets
        except HexError as error:
            assert_ambiguous(error, packets)


def assert_ambiguous(error, packets):
    """Collapsed spaces can leave two readings of one row, unless a row above it shows a column."""
    assert "may" in str(error)
    assert min(len(packet.lstrip(b" ")) for packet in packets) <= 16


def write_pcap(path, frames):
    records = (struct.pack("<4I", 0, 0, len(frame), len(frame)) + frame for frame in frames)
    path.write_bytes(struct.pack("<IHH4I", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, 1) + b"".join(records))
    return path


def dump(command, data, folder):
    (folder / "packet").write_bytes(data)
    return run(*command.split(), "packet", cwd=folder)


def commands(*lines):
    return [pytest.param(line, marks=needs_program(line.split()[0])) for line in lines]


@pytest.mark.parametrize(
    "text",
    [
        "0a00ff05",
        "0A00 fF05\n",
        "0a\n00 ff05",
        "0a:00:ff:05",
        "0a-00-ff-05",
        "0a, 00,ff, 05,",
        "0x0a00ff05",
        "0x0a00 0XFF05",
        "0x0a 00 ff 05",
        "0xa, 0x0, 0xff, 0x5",
        "{0xa,0x0,0xff,0x5}",
        "bytes([0x0a, 0x00, 0xff, 0x05])",
        "uint8_t frame[4] = { // LRH\n 0x0a, 0x00, /* two\nlines */ 0xff, 0x05, };",
        r"\x0a\x00\xff\x05",
        r"\x0a \x00 \xff \x05",
        '"\\x0a\\x00" \\\n"\\xff\\x05"',
        r"b'\n\x00\xff\x05'",
        r"bytearray(b'\12\0\377\5')",
        'frame = (\n    b"\\n\\x00"\n    b"\\xff\\x05"\n)',
        "`0a00ff05`",
        "```0a00ff05```",
        "0000: 0a 00\n0002: ff 05",
    ],
)
def test_every_spelling_of_a_packet_gives_the_same_bytes(text):
    assert_read(text, [b"\x0a\x00\xff\x05"])


@pytest.mark.parametrize("group", [1, 2, 4, 8])
@pytest.mark.parametrize("data", [bytes(33), bytes(2) + NOISE[:47], bytes(range(64))], ids=len)
def test_leading_zeros_are_not_an_offset(data, group):
    rows = [data[at : at + 16].hex(" ", -group) for at in range(0, len(data), 16)]
    assert_read("\n".join(rows), [data])


def test_a_long_run_may_wrap_inside_a_byte():
    assert_read("\n".join(re.findall(".{1,79}", NOISE.hex())), [NOISE])


@pytest.mark.parametrize(
    "command",
    commands(
        *(f"xxd {option}" for option in ("", "-g1", "-g4", "-u", "-p", "-i", "-a", "-c8", "-c32")),
        "hexdump -C",
        "od -Ax -tx1z",
        "od -Ax -tx1",
    ),
)
def test_the_output_of_dump_programs_is_read(command, tmp_path):
    for data in SAMPLES:
        if len(data) > 1 or command != "od -Ax -tx1":
            assert_read(dump(command, data, tmp_path), [data])


@pytest.mark.parametrize(
    "command", commands("hexdump", "hexdump -x", "od", "od -x", "od -tx1", "od -Ax -tx2", "xxd -e", "xxd -b")
)
def test_swapped_words_and_other_bases_are_refused(command, tmp_path):
    for data in (b"cafe 1234", b"abcd" + bytes(80), NOISE):
        with pytest.raises(HexError, match=r"^line \d"):
            read_hex(dump(command, data, tmp_path))


@needs_program("tcpdump")
@pytest.mark.parametrize("options", ["-x", "-xx", "-X", "-XX", "-e -vv -XX", "-t -xx", "-# -tttt -xx"])
def test_tcpdumps_hex_output_is_read(options, tmp_path):
    pfc = ETHERNET[:12] + bytes.fromhex("8808 0101 0008") + bytes(42)
    text = run("tcpdump", "-n", *options.split(), "-r", write_pcap(tmp_path / "a.pcap", [*FRAMES, pfc]))
    link = 0 if options.lower().endswith("xx") else len(ETHERNET)
    assert_read(text, [frame[link:] for frame in [*FRAMES, pfc]])


@needs_program("tshark")
@pytest.mark.parametrize("options", ["-x", "-P -x", "-V -x"])
def test_tsharks_reassembled_section_is_skipped(options, tmp_path):
    ip = "0800 4500 0024 0001 {} 40fd 0000 0a000001 0a000002"
    fragments = [ETHERNET[:12] + bytes.fromhex(ip.format(flags)) + NOISE[:16] for flags in ("2000", "0002")]
    text = run("tshark", *options.split(), "-r", write_pcap(tmp_path / "a.pcap", fragments + FRAMES))
    assert "Reassembled IPv4" in text
    assert_read(text, fragments + FRAMES)


@needs_program("tshark")
def test_format_hex_prints_what_tshark_prints(tmp_path):
    frames = [*FRAMES, ETHERNET + bytes(0x10000 - 14), ETHERNET + bytes(0x10000)]
    text = run("tshark", "-x", "-r", write_pcap(tmp_path / "a.pcap", frames))
    assert [block.splitlines() for block in text.split("\n\n") if block] == list(map(format_hex, frames))


def test_format_hex_of_no_bytes_has_no_lines():
    assert format_hex(b"") == []


@pytest.mark.parametrize("printer", [hexdump, chexdump])
def test_scapys_hex_output_is_read(printer):
    for data in SAMPLES:
        assert_read(printer(data, dump=True), [data])
    assert read_hex(f">>> {printer.__name__}(p)\n{printer(NOISE, dump=True)}\n>>> ") == [NOISE]


def test_wiresharks_c_arrays_are_read():
    text = """/* Frame (8 bytes) */
        static const unsigned char pkt1[8] = {
        0x2a, 0x2f, 0x20, 0x30, 0x78, 0x31, 0x2c, 0x7d  /* */ 0x1,} */
        };

        /* Reassembled IPv4 (1 bytes) */
        static const unsigned char pkt1_1[1] = {
        0x00                                            /* . */
        };

        static const unsigned char pkt2[2] = {
        0x31, 0x32                                      /* 12 */
        };"""
    assert_read(text, [b"*/ 0x1,}", b"12"])


ROW = format_hex(NOISE[:16])[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no packet"),
        ("```\n\n```", "no packet"),
        ("b''", "no packet"),
        ("Reassembled TCP (2 bytes):\n0000  00 01   ..", "no packet"),
        ("dead\n\nbee", "line 3: 'bee' has an odd number"),
        ("0:1:2:3", "line 1: '0' has an odd number"),
        ("0x5", "odd number"),
        ("de ad\nbe eg", "line 2: 'eg' is not hex"),
        ("de \x1b[", r"line 1: 'de \x1b['"),
        ("z" * 1000, f"{'z' * 48!r}... is not hex"),
        ('"dead", "beef"', "is not hex"),
        ("$ xxd -p a\ndead\n$ xxd -p b\nbeef", "line 3"),
        ("63 61 66 65  cafe", "ASCII column"),
        (r"\x01ab", "not only"),
        (r"\x01\x02 \x03", "not only"),
        ("b'deadbeef'", "may be hex digits or ASCII"),
        (r"b'\x0'", "check its quotes and escapes"),
        (r"b'\400'", "check its quotes and escapes"),
        (r"b'\x00', b'\x01'", "one bytes literal"),
        ("{0x01,\n16, 32}", "line 2: '16, 32}' does not fit"),
        ("{0x0102, 0x0304}", "does not fit"),
        ("{0x01, 0x02,", "both brackets"),
        ("char a[3] = {0x01, 0x02};", "declares 3 bytes but has 2"),
        ("0000 02 00 ff", "may start with an offset"),
        ("0000 0200 ffff\n0004 0001", "may start with an offset"),
        ("0000 31 32 12", "may end in bytes or in ASCII"),
        ("0x7ffe10: 0x02 0x00", "is not a row"),
        ("0010  00 01   ..", "offset 0x10 after 0x0 bytes"),
        (f"{ROW}\n0020  00   .", "line 2: '0020  00   .' has offset 0x20 after 0x10 bytes"),
        (f"{ROW}\n001O  00   .", "is not a row"),
        (f"{ROW}\n0010  0g   .", "is not a row"),
        (f"{ROW}\n0010  00 0g   ..", "neither bytes nor their ASCII"),
        (f"{ROW}\n0010  31 32 33      12", "neither bytes nor their ASCII"),
        (f"{ROW}\nde ad be ef", "is not a row"),
        (f"{ROW}\n00 10  00 01   ..", "is not a row"),
        (f"{ROW}\n0010  00 01\n02   ...", "may be cut"),
        (f"{ROW}\n*", "offset that is missing"),
        (f"{ROW}\n*\n0028", "has offset 0x28"),
        (f"Frame (60 bytes):\n{ROW}", "followed by 16 bytes"),
        (f"{ROW}\n*\nfffffffffffffff0", "over the limit"),
        (f"{ROW}\n*\n{SIZE_LIMIT:x}\n" * 2, "line 6"),
    ],
)
def test_refusals_say_where_and_why(text, message):
    with pytest.raises(HexError, match=re.escape(message)):
        read_hex(text)


def test_text_over_the_limit_is_refused():
    with pytest.raises(HexError, match="over the limit"):
        read_hex("00" * SIZE_LIMIT)


@pytest.mark.parametrize("unit", ["0", "0 ", " ", "/* ", "a@", "( ", "b'", "{0x1}", "\\x00", "`", "0000: 00\n"])
@pytest.mark.parametrize("head", ["", f"{ROW}\n"], ids=["alone", "after a row"])
def test_long_repetitive_text_is_refused_in_good_time(head, unit):
    start = time.process_time()
    with pytest.raises(HexError):
        read_hex(head + unit * (60_000 // len(unit)) + "?\n0000: 0g\n0001: 0")
    assert time.process_time() - start < 1


packets = st.binary(min_size=1, max_size=40) | st.text("0123abc .|", min_size=1, max_size=40).map(str.encode)


# The dump of one space, once collapsed, is "0000 20": plain hex.
@given(st.lists(packets.filter(lambda data: data != b" "), min_size=1, max_size=3))
def test_format_hex_reads_back(frames):
    assert_read("\n".join(line for frame in frames for line in format_hex(frame)), frames)


@given(st.binary(max_size=40))
def test_bytes_literals_read_back(data):
    assert read_hex(repr(data + b"\0")) == [data + b"\0"]


PIECES = [*"0aF \t\n:,*'\"`{}[]()\\>|$#", "00", "0x", "0000", "0010", "\\x", "b'", "/*", "*/", "  ", ROW]


@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_text_gives_packets_or_hex_error(text):
    try:
        frames = read_hex(text)
    except HexError as error:
        frames = None
        message = str(error)
    assert all(isinstance(frame, bytes) and frame for frame in frames) if frames else message.isprintable()
