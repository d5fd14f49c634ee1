"""A QEMU guest whose only network is a socket to this process, and whose console is a pipe."""

import select
import shutil
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import ibwire
from ibwire import Packet
from lab.scenario import GUEST_ADDRESS, GUEST_MAC, HOST, INBOX, MTU, REGION

QEMU = "qemu-system-x86_64"
_LIFETIME_S = 300
_LENGTH = struct.Struct(">I")  # before each frame on QEMU's socket
_SETTINGS = {
    "address": GUEST_ADDRESS,
    "peer": HOST.address,
    "peer_mac": HOST.mac,
    "peer_qpn": HOST.qpn,
    "peer_psn": HOST.psn,
    "mtu": MTU,
    "region": REGION,
    "inbox": INBOX,
}


class LabError(Exception):
    """The guest did not run, or did not do what it should."""


class Machine:
    def __init__(self, qemu: subprocess.Popen[str], wire: socket.socket) -> None:
        assert qemu.stdin
        assert qemu.stdout
        self._keyboard, self._screen, self.wire = qemu.stdin, qemu.stdout, wire

    def send(self, frame: bytes) -> None:
        self.wire.sendall(_LENGTH.pack(len(frame)) + frame)

    def receive(self) -> bytes:
        (length,) = _LENGTH.unpack(self._take(_LENGTH.size))
        return self._take(length)

    def enter(self, line: str = "") -> None:
        print(line, file=self._keyboard, flush=True)

    def read_until(self, prefix: str) -> tuple[list[str], str]:
        """The console's lines before one that starts so, and the rest of that one."""
        lines: list[str] = []
        for line in map(str.strip, self._screen):
            if line.startswith(prefix):
                return lines, line.removeprefix(prefix)
            lines.append(line)
        raise LabError("\n".join(["the guest stopped, after printing:", *filter(None, lines)]))

    def _take(self, size: int) -> bytes:
        if len(data := self.wire.recv(size, socket.MSG_WAITALL)) < size:
            raise LabError("QEMU closed the wire")
        return data


class Guest:
    """A machine that runs responder.c."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.recording: list[tuple[int, Packet]] = []
        _, self.kernel = machine.read_until("kernel ")
        self.qpn, self.va, self.r_key = (int(word, 16) for word in machine.read_until("ready ")[1].split())

    def send(self, packet: Packet) -> None:
        self.recording.append((time.time_ns(), packet))
        self._machine.send(bytes(packet))

    def receive(self, timeout_s: float) -> Packet | None:
        """The next RoCE packet, unless the wire stays quiet for that long."""
        while select.select([self._machine.wire], [], [], timeout_s)[0]:
            if (packet := ibwire.decode(self._machine.receive())).bth:
                self.recording.append((time.time_ns(), packet))
                return packet
        return None

    def state(self) -> tuple[list[str], bytes]:
        """The completions since the last call, and the memory region."""
        self._machine.enter()
        lines, memory = self._machine.read_until("memory ")
        return [line.partition(" ")[2] for line in lines if line.startswith("completion ")], bytes.fromhex(memory)


def build(folder: Path, *extras: Path, kernel: str = "linux-image-amd64") -> None:
    if not shutil.which(QEMU):
        raise LabError(f"{QEMU} is not on the PATH; docs/reference/crafting.md lists what the lab needs")
    subprocess.run([Path(__file__).with_name("build.sh"), folder, kernel, *extras], check=True)


@contextmanager
def started(folder: Path, mac: str, settings: Mapping[str, object], *options: str) -> Iterator[Machine]:
    """A machine that is still booting. The settings go to its init, and the options to QEMU."""
    variables = " ".join(f"{name}={value}" for name, value in settings.items())
    with socket.create_server(("127.0.0.1", 0)) as relay:
        command = [
            *(QEMU, "-accel", "tcg", "-m", "512", "-nodefaults", "-display", "none", "-no-reboot"),
            *("-serial", "stdio", "-kernel", "vmlinuz", "-initrd", "initrd"),
            *("-append", f"console=ttyS0 loglevel=1 panic=-1 mitigations=off cryptomgr.notests {variables}"),
            *("-netdev", f"socket,id=wire,connect=127.0.0.1:{relay.getsockname()[1]}"),
            *("-device", f"virtio-net-pci,netdev=wire,mac={mac},romfile=", *options),
        ]
        with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as qemu:
            # Ending QEMU also ends any read that waits for a guest that hangs.
            watchdog = threading.Timer(_LIFETIME_S, qemu.kill)
            watchdog.start()
            try:
                relay.settimeout(30)
                with relay.accept()[0] as wire:
                    wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    yield Machine(qemu, wire)
            finally:
                watchdog.cancel()
                qemu.kill()


@contextmanager
def relaying(machines: Iterable[Machine], relay: Callable[[Machine, bytes], None]) -> Iterator[None]:
    """Give each frame that a machine sends to `relay`, in a thread of its own."""
    senders, done = {machine.wire: machine for machine in machines}, threading.Event()

    def run() -> None:
        while not done.is_set():
            for wire in select.select(list(senders), [], [], 0.1)[0]:
                relay(senders[wire], senders[wire].receive())

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def booted(folder: Path) -> Iterator[Guest]:
    with started(folder, GUEST_MAC, _SETTINGS) as machine:
        yield Guest(machine)
