"""Little-endian fields and padding, as a plugin declares them."""

import textwrap

import pytest
from construct import Array, Int16ul

from ibwire.declare import Header, Length, field, header

from support import ibwire_command

PLUGIN = """
    from construct import Bytes, If, Int8ub, Int16ul, Int24ul, Int32ul, this
    import ibwire
    from ibwire.declare import Header, Key, field, header
    from ibwire.headers import BTH, LRH, define_opcode

    @header("acme", "Acme", size=6)
    class Acme(Header):
        key: int = field(Int24ul, "Key", default=0, identifies=Key())
        size: int | None = field(Int16ul, "Bytes of data", default=None)
        has_more: int | None = field(Int8ub, "Whether more follows", default=None)
        data: bytes = field(Bytes(this.size), "Data", default=b"")
        padding: bytes | None = field(Bytes(-this.size % 8), "Padding", default=None)
        more: int | None = field(If(this.has_more, Int32ul), "More", default=None)

    define_opcode(0xC7, "ACME", Acme)
    acme = Acme(key=0x010203, data=b"abc", more=0x0A0B0C0D)
    assert bytes(acme).hex() == "030201" "0300" "01" "616263" "0000000000" "0d0c0b0a"
    ibwire.write("a.pcap", [LRH() / BTH(opcode=0xC7) / acme])
"""


def test_a_plugin_has_little_endian_fields(tmp_path):
    (tmp_path / "acme.py").write_text(textwrap.dedent(PLUGIN))
    fields = ["--plugin", "acme.py", "-Y", "acme.key == 0x010203", "-eacme.size", "-eacme.more"]
    listed = ibwire_command("dissect", "a.pcap", "-Tfields", *fields, cwd=tmp_path)
    exported = ibwire_command("export", "a.pcap", "-o", "-", *fields, cwd=tmp_path)
    assert listed.stdout.split() == exported.stdout.split()[1].split(",") == ["3", str(0x0A0B0C0D)]


def test_what_cannot_be_little_endian():
    with pytest.raises(TypeError, match="cannot be a field"):
        field(Array(2, Int16ul), "Words", default=(0, 0))
    with pytest.raises(TypeError, match="must be big-endian"):

        @header("swapped_length", "Swapped", size=2)
        class Swapped(Header):
            length: int | None = field(Int16ul, "Length", default=None, role=Length(counts_header=True))
