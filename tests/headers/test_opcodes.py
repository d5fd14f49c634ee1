import sys

import pytest

from ibwire.headers import AETH, DETH, RDETH, RETH, ImmDt, Opcode, define_opcode

from support import run


@pytest.mark.parametrize("opcode", Opcode, ids=lambda opcode: opcode.name)
def test_the_facts_agree_with_the_standards_name(opcode):
    words = set(opcode.name.split("_"))
    assert opcode.is_first == words.isdisjoint({"MIDDLE", "LAST"})
    assert opcode.is_last == words.isdisjoint({"FIRST", "MIDDLE"})
    assert opcode.is_response != words.isdisjoint({"RESPONSE", "ACKNOWLEDGE"})


def test_headers_include_those_of_the_service():
    assert Opcode.RD_RDMA_WRITE_ONLY_WITH_IMMEDIATE.headers == (RDETH, DETH, RETH, ImmDt)
    assert Opcode.XRC_RDMA_READ_RESPONSE_ONLY.headers == (AETH,)


@pytest.mark.parametrize(
    ("chain", "options", "message"),
    [
        ((), {}, "is taken"),
        ((), {"like": 0xEE, "replace": True}, "must be a standard opcode"),
        ((ImmDt,), {"like": "RC_RDMA_WRITE_ONLY", "replace": True}, "needs RETH"),
    ],
)
def test_a_refused_definition_changes_nothing(chain, options, message):
    with pytest.raises(TypeError, match=message):
        define_opcode(Opcode.RC_SEND_FIRST, "MINE", *chain, **options)
    assert not Opcode.RC_SEND_FIRST.is_last


def test_every_tool_follows_a_definition_that_comes_after_its_first_use(tmp_path):
    script = """
import ibwire
from ibwire.craft import Connection, End
from ibwire.headers import *

connection = Connection(End("192.0.2.1", qpn=0x99), End("192.0.2.2", qpn=0x11), mtu=256)
write = connection.write(bytes(600), va=0x1000, r_key=7)
ibwire.write("a.pcap", [*write, write.ack()])
ibwire.analyze("a.pcap"), ibwire.messages("a.pcap").collect(), ibwire.stats("a.pcap", by="host")

define_opcode(0xC6, "MY_FIRST", RETH, IETH, like=Opcode.RC_RDMA_WRITE_FIRST)
define_opcode(0xC7, "MY_MIDDLE", like=Opcode.RC_RDMA_WRITE_MIDDLE)
define_opcode(Opcode.RC_FLUSH, "MY_LAST", like="RC_RDMA_WRITE_LAST", replace=True)
first = ibwire.Packet([*write[0].headers, IETH()], write[0].payload)
packets = [each.replace({"bth.opcode": n}) for each, n in zip([first, *write[1:]], (0xC6, 0xC7, 0x1C))]
ibwire.write("b.pcap", [*packets, write.ack()])

report = ibwire.analyze("b.pcap")
assert (report.findings, report.coverage.skipped, report.connections[0].service) == ((), {}, "RC"), report
rows = ibwire.messages("b.pcap").select("operation", "length", "va", "status").collect().rows()
assert rows == [("WRITE", 600, 0x1000, "completed")], rows
assert (Opcode.RC_FLUSH.is_first, Opcode.RC_FLUSH.headers) == (False, ())
assert [each.code for each in ibwire.check([packets[1].replace(payload=b"four")]).findings] == ["payload.size"]
print(ibwire.decode(bytes(packets[2])).bth.summary())
"""
    assert run(sys.executable, "-c", script, cwd=tmp_path).startswith("MY_LAST qp=0x11")
