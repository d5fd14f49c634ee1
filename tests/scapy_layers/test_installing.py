"""What happens to a whole process: each of these runs in its own."""

import sys
from textwrap import dedent

import pytest

from support import run

FRAME = """
import ibwire
from ibwire import headers as h
from scapy.layers.l2 import Ether
V2 = bytes(h.Ethernet() / h.IPv4() / h.UDP() / h.BTH())
V1 = bytes(h.Ethernet() / h.GRH() / h.BTH())
def owners():
    return print(*(type(Ether(frame)["BTH"]).__module__ for frame in (V1, V2)))
"""


def python(*parts):
    return run(sys.executable, "-c", "\n".join(map(dedent, parts))).splitlines()


@pytest.mark.parametrize("order", [1, -1])
def test_it_wins_over_contrib_until_uninstalled(order):
    steps = ["import scapy.contrib.roce", "import ibwire.scapy as s; s.install(); s.install()"][::order]
    lines = python(FRAME, *steps, "owners(); s.uninstall(); owners(); s.uninstall(); s.install(); owners()")
    assert lines == [f"{owner} {owner}" for owner in ("ibwire.scapy", "scapy.contrib.roce", "ibwire.scapy")]


def test_only_install_changes_scapy_and_a_star_import_shadows_nothing():
    script = """
        import scapy.all
        from scapy.all import conf
        from scapy.utils import GenericPcapWriter
        classes = [*conf.layers, GenericPcapWriter]
        def state():
            return [dict(vars(cls)) for cls in classes], dict(conf.l2types.num2layer), dict(conf.l2types.layer2num)
        before = state()
        import ibwire.scapy as s
        from ibwire.scapy import *
        print(state() == before, sorted(set(s.__all__) & set(vars(scapy.all))), BTH.__name__)
        install(); print(state() == before)
        uninstall(); print(state() == before)
        print(to_scapy(ibwire.decode(V2)).layers() == [Ether, scapy.all.IP, scapy.all.UDP, BTH])
    """
    assert python(FRAME, script) == ["True [] BTH", "False", "True", "True"]


def test_headers_declared_after_install_and_mirrors_without_contrib():
    script = """
        from construct import Int16ub
        from scapy.layers.inet import IP, UDP
        from ibwire.declare import Header, bind, field, header
        import ibwire.scapy as s
        s.install()
        below = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / IP() / UDP()
        bytes(below / s.BTH())

        @header("probe", "Probe", size=4)
        class Probe(Header):
            hops: int = field(Int16ub, "Hops", default=1)
            time: int = field(Int16ub, "Time", default=0)

        from ibwire.scapy import *
        h.define_opcode(0xE5, "ACME_PROBE", Probe._spec.cls)
        bind(h.UDP, Probe._spec.cls, dst_port=7777)
        read = Ether(bytes(below / BTH(opcode="ACME_PROBE") / Probe(hops=3, time=4)))
        print(read.sprintf("%BTH.opcode%"), read.hops, read.time_, read.icrc_status)
        read = Ether(bytes(below / Probe(hops=9)))
        print(read.dport, read[Probe].hops)
        for erspan in (h.ERSPAN1, h.ERSPAN2, h.ERSPAN3):
            data = bytes(h.Ethernet() / h.IPv4() / h.GRE() / erspan() / ibwire.decode(V2))
            read = Ether(data)
            print(*(cls.__name__ for cls in read.layers()[3:]), read.icrc_status, bytes(read) == data)
    """
    mirrors = [f"ERSPAN{number} Ether IP UDP BTH good True" for number in (1, 2, 3)]
    assert python(FRAME, script) == ["ACME_PROBE 3 4 good", "7777 9", *mirrors]


def test_the_core_needs_no_scapy():
    script = """
        import sys
        sys.modules["scapy"] = None
        import ibwire, ibwire.cli
        from ibwire.headers import BTH, LRH
        print(ibwire.decode(bytes(LRH() / BTH()), "infiniband").icrc.status)
        try:
            import ibwire.scapy
        except ImportError as error:
            print(error)
    """
    status, message = python(script)
    assert status == "good"
    assert message.startswith("ibwire.scapy needs the scapy extra: ")
    assert message.endswith(" -m pip install 'ibwire[scapy]'")
