"""A wrong declaration cannot load."""

import sys

import pytest
from construct import Bit, BitsInteger, Bytes, GreedyBytes, Int8ub, Int16sl, Int24ub, this

from ibwire.codec import graph, registry
from ibwire.declare import Header, Length, bind, field, header
from ibwire.headers import AETH, BTH, FETH, LRH, RETH, UDP, VXLAN, Ethernet, IPv4, Pause

from support import run


def declare(size, name="trial", **constructs):
    members = {key: field(con, "", default=0) for key, con in constructs.items()}
    return header(name, "Trial", size=size)(type("Trial", (Header,), members))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: declare(2, a=Int8ub, b=BitsInteger(7)), "take 15 bits, not the 16 declared"),
        (lambda: declare(2, a=Bit, b=Bytes(1), c=BitsInteger(7)), "byte boundary"),
        (lambda: declare(2, a=Int16sl), "cannot be a field"),
        (lambda: declare(0, a=GreedyBytes), "cannot be a field"),
        (lambda: declare(1, a=Int8ub, b=Bytes(this.a * this.a)), "cannot be a field"),
        (lambda: declare(1, a=Int8ub, b=Bytes(this.c)), "sized by an integer before it"),
        (lambda: declare(1, replace=Int8ub), "cannot be the name of a field"),
        (lambda: declare(1, "payload", a=Int8ub), "cannot be the name of a header"),
        (lambda: declare(1, "bth", a=Int8ub), "already a header"),
        (lambda: header("trial", "Trial", size=0)(type("Trial", (RETH,), {})), "cannot inherit from the header RETH"),
        (lambda: bind(BTH, BTH, opcod=1), "not an integer"),
    ],
)
def test_a_wrong_declaration_is_refused(attempt, message):
    with pytest.raises(TypeError, match=message):
        attempt()


@pytest.mark.parametrize(
    ("parents", "child", "conditions", "message"),
    [
        (BTH, RETH, {"opcode": 7}, "already read those packets as payload"),
        (BTH, AETH, {"opcode": "RC_RDMA_WRITE_ONLY", "solicited": 1}, "as RETH"),
        (UDP, AETH, {"dst_port": 4791, "evidence": lambda *_: True}, "as BTH"),
        (VXLAN, IPv4, {}, "as Ethernet"),
        (LRH, AETH, {"vl": 7}, "as BTH or GRH or IPv6 or RWH"),
        (Ethernet, UDP, {"ethertype": 0x8808, "peek": {"src_port": 1}}, "as Pause"),
        (Ethernet, Pause, {"ethertype": 0x8808, "peek": {"opcode": range(5, 5)}}, "never hold"),
        (FETH, AETH, {}, "RETH always follows it"),
        (RETH, AETH, {"after": {"bth.opcode": 11}}, "ImmDt always follows it"),
        (LRH, AETH, {"lnh": None}, "never None"),
        (RETH, BTH, {}, "only one ICRC"),
        (RETH, AETH, {"after": {"pfc.opcode": 1}}, "no binding so far puts pfc before it"),
    ],
)
def test_a_binding_that_can_never_be_taken_is_refused(parents, child, conditions, message):
    edges = list(parents._spec.edges)
    with pytest.raises(TypeError, match=message):
        bind(parents, child, **conditions)
    assert parents._spec.edges == edges


def test_bindings_that_can_be_taken_take_effect():
    script = """
import ibwire
from ibwire.declare import bind
from ibwire.headers import *

def last(packet):
    print(type(ibwire.decode(bytes(packet), packet.link).headers[-1]).__name__)

bind(UDP, BTH, dst_port=4791)
bind(IPv4, IETH, protocol=253, ttl=1)
bind(RETH, IETH, after={"bth.opcode": "RC_RDMA_WRITE_ONLY"})
bind(VXLAN, IPv4, evidence=lambda data, start, end: data[start] == 0x45)
bind(BTH, AETH, opcode=0xC0)
define_opcode(0xC0, "NAMED_LATER")
last(IPv4(ttl=1) / IETH())
last(LRH() / BTH(10) / RETH() / IETH())
last(IPv4() / UDP() / VXLAN() / IPv4())
last(IPv4() / UDP() / VXLAN() / Ethernet())
last(LRH() / BTH("NAMED_LATER") / AETH())
"""
    assert run(sys.executable, "-c", script).split() == ["IETH", "IETH", "IPv4", "Ethernet", "AETH"]


def test_a_length_is_at_most_16_bits():
    members = {"a": field(Int24ub, "", default=None, role=Length(counts_header=True))}
    with pytest.raises(TypeError, match="at most 16 bits"):
        header("trial", "Trial", size=3)(type("Trial", (Header,), members))


def test_each_of_ibwires_own_bindings_can_be_taken():
    # The import does not check them.
    for spec in registry.SPECS.values():
        for position, edge in enumerate(spec.edges):
            assert graph.check_edge(spec, edge, position), (spec, edge)


def test_a_header_keeps_its_own_as_dict(tmp_path):
    (tmp_path / "own.py").write_text("""
from construct import Int32ub
from ibwire.declare import Header, field, header

@header("own", "Own", size=4)
class Own(Header):
    more: int = field(Int32ub, "More", default=0)

    def as_dict(self):
        return {**super().as_dict(), "own": True}

print(Own(more=1).as_dict(), Own(more=2).as_dict(), sep="\\n")
""")
    printed = run(sys.executable, tmp_path / "own.py").splitlines()
    assert printed == ["{'more': 1, 'own': True}", "{'more': 2, 'own': True}"]
