"""The storage recordings, and messages to build captures from."""

from functools import cache

import ibwire
from ibwire.headers import (
    BTH,
    UDP,
    Ethernet,
    IPv4,
    NVMeCommand,
    NVMeCompletion,
    NVMeKeyedSGL,
    NVMeNamespace,
    NVMeReadWrite,
)

from support import PCAPS

# One of each protocol and version, by the protocol that it has.
RECORDINGS = {"nvme-errors": "nvme", "nfs3": "nfs", "nfs4": "nfs", "iser": "iser", "srp": "srp"}
HOST, TARGET = "192.0.2.1", "192.0.2.2"


def path_of(name):
    return PCAPS / f"rxe-{name}.pcap.gz"


@cache
def frames_of(name):
    return list(ibwire.read(path_of(name)))


@cache
def one_of_each_kind():
    """Return packets of the recordings that have, between them, each storage header that any has."""
    packets = (frame.packet for name in RECORDINGS for frame in frames_of(name) if frame._storage)
    longest_first = sorted(packets, key=lambda packet: -packet._stack.size)
    return list(
        dict.fromkeys(
            {spec: each for each in longest_first for spec in each._stack.innermost if spec.protocol}.values()
        )
    )


def send(message, qp=0x11, *, is_reply=False, **bth):
    src, dst = (TARGET, HOST) if is_reply else (HOST, TARGET)
    return Ethernet() / IPv4(src=src, dst=dst) / UDP() / BTH(dest_qp=qp, **bth) / message


def command(cid, qp=0x11):
    sgl = NVMeKeyedSGL(address=0x1000, length=512, key=7)
    return send(NVMeCommand(opcode=2, cid=cid) / NVMeNamespace() / sgl / NVMeReadWrite(slba=cid), qp)


def completion(cid, qp=0x21):
    return send(NVMeCompletion(sq_head=cid + 1, sqid=1, cid=cid), qp, is_reply=True)
