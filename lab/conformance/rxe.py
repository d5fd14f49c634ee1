"""A guest that runs qp.c, as a device for the conformance suite and as a peer for the reference endpoint."""

import select
import time
from collections.abc import Iterator
from itertools import count

import ibwire
from ibwire import Packet
from ibwire.conformance import Device
from ibwire.craft import Completion, Status
from ibwire.headers import ICMP, Ethernet, IPv4
from lab.conformance.deviations import use_linux_icrc
from lab.conformance.setup import GUEST_PSN, Setup
from lab.guest import LabError, Machine
from lab.scenario import GUEST_ADDRESS, GUEST_MAC, HOST

_PATIENCE_S = 20
_ACK_TIMEOUT = 16  # 268 ms
_PING = Ethernet(src=HOST.mac, dst=GUEST_MAC) / IPv4(src=HOST.address, dst=GUEST_ADDRESS) / ICMP() / bytes(4)
# From the verbs' `ibv_wc_opcode`.
_COMPLETED = {
    0: "SEND",
    1: "WRITE",
    2: "READ",
    3: "COMPARE_SWAP",
    4: "FETCH_ADD",
    128: "RECV",
    129: "RECV_RDMA_WITH_IMM",
}
# Soft-RoCE hands over the kernel's flags as they are: IBV_WC_WITH_INV would be 8.
_WITH_IMM, _WITH_INV = 2, 4


class Rxe:
    def __init__(self, machine: Machine, mtu: int) -> None:
        self._machine, self._mtu, self._host_qpns = machine, mtu, count(0x100)
        self.kernel = machine.read_until("kernel ")[1]
        # What reached the guest's port and what left it, and the queue pairs so far.
        self.recording: list[tuple[int, Packet]] = []
        self.setups: dict[str, Setup] = {}
        self.command(
            f"/opt/ip neighbour add {HOST.address} lladdr {HOST.mac} dev eth0;"
            f" exec /opt/qp ::ffff:{GUEST_ADDRESS} ::ffff:{HOST.address}"
        )

    def command(self, word: str, *numbers: int) -> list[str]:
        self._machine.enter(" ".join([word, *(f"{number:x}" for number in numbers)]))
        return self._machine.read_until("done")[0]

    def connect(self, name: str, psn: int, *, has_linux_icrc: bool = False) -> Device:
        """Replace the guest's queue pair with one that expects this PSN."""
        host_qpn = next(self._host_qpns)
        words = self.command("connect", host_qpn, psn, GUEST_PSN, self._mtu, _ACK_TIMEOUT)[-1].split()
        qpn, max_rd_atomic, min_rnr_timer, size, *regions = (int(word, 16) for word in words[1:])
        setup = Setup(self.kernel, self._mtu, host_qpn, psn, qpn, max_rd_atomic, min_rnr_timer, size, regions)
        self.setups[name] = setup
        return setup.describe(
            lambda packets: self.exchange(list(map(use_linux_icrc, packets)) if has_linux_icrc else packets),
            post_recv=lambda length: self.command("recv", length),
            poll=self.poll,
            read_memory=lambda va, length: bytes.fromhex(self.command("dump", va, length)[-1]),
        )

    def exchange(self, packets: list[Packet]) -> list[Packet]:
        """Send packets, and return what the guest sends until it is idle."""
        for packet in packets:
            self.recording.append((time.time_ns(), packet))
            self._machine.send(bytes(packet))
        # A ping's reply follows all that the guest has sent, and its program runs only after the driver's own work.
        responses = list(self._ping())
        while True:
            self.command("sync")
            if not (more := list(self._ping())):
                return responses
            responses += more

    def poll(self) -> list[Completion]:
        return [_parse_completion(*line.split()[1:]) for line in self.command("poll") if line.startswith("completion")]

    def _ping(self) -> Iterator[Packet]:
        """Yield the RoCE packets that come before the reply to a ping."""
        self._machine.send(bytes(_PING))
        while select.select([self._machine.wire], [], [], _PATIENCE_S)[0]:
            packet = ibwire.decode(self._machine.receive())
            if packet["icmp.type"] == 0:
                return
            if packet.bth:
                self.recording.append((time.time_ns(), packet))
                yield packet
        raise LabError("the guest does not answer a ping")


def _parse_completion(*words: str) -> Completion:
    status, opcode, length, flags, value = (int(word, 16) for word in words[:5])
    if status:
        return Completion("unknown", Status(status))
    name, data = _COMPLETED[opcode], bytes.fromhex("".join(words[5:]))
    if name in ("COMPARE_SWAP", "FETCH_ADD"):
        return Completion(name, byte_len=length, original=int.from_bytes(data, "little"))
    immediate, invalidated = (value if flags & flag and opcode >= 128 else None for flag in (_WITH_IMM, _WITH_INV))
    return Completion(name, byte_len=length, data=data, immediate=immediate, invalidated_r_key=invalidated)
