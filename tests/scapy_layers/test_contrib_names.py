import sys

from scapy.all import IP, UDP, Ether

import ibwire.scapy
from ibwire.scapy import BTH, CNP_OPCODE, CNPPadding, cnp

from support import run

LINK = 'Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / IP(src="192.0.2.1", dst="192.0.2.2") / UDP(sport=7)'


def test_a_script_for_the_contrib_module_builds_the_same_bytes():
    script = f"""
from scapy.all import IP, UDP, Ether
from {{}} import *
for layers in cnp(dqpn=9), BTH(opcode=CNP_OPCODE, dqpn=1) / CNPPadding(reserved2=5):
    print(bytes({LINK} / layers).hex())
print(opcode("UC", "RDMA_WRITE_LAST"))
"""
    theirs, ours = (run(sys.executable, "-c", script.format(name)) for name in ("scapy.contrib.roce", "ibwire.scapy"))
    assert ours == theirs


def test_a_dissected_cnp_has_the_contrib_modules_names():
    built = Ether(dst="02:00:00:00:00:02") / IP(src="192.0.2.1") / UDP() / cnp(9)
    built[CNPPadding].reserved1 = 3
    packet = ibwire.scapy.to_scapy(ibwire.decode(bytes(built)))
    assert (packet.opcode, packet[BTH].dqpn, packet[BTH].becn) == (CNP_OPCODE, 9, 1)
    assert (packet[CNPPadding].reserved1, packet[CNPPadding].reserved2) == (3, 0)
