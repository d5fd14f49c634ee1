"""A QEMU guest whose only network is a socket to this process, and whose console is a pipe."""

import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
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


class Guest:
    def __init__(self, qemu: subprocess.Popen[str], wire: socket.socket) -> None:
        assert qemu.stdin
        assert qemu.stdout
        self._keyboard, self._screen, self._wire = qemu.stdin, qemu.stdout, wire
        self.recording: list[tuple[int, Packet]] = []
        _, self.kernel = self._read_until("kernel ")
        self.qpn, self.va, self.r_key = (int(word, 16) for word in self._read_until("ready ")[1].split())

    def send(self, packet: Packet) -> None:
        data = bytes(packet)
        self.recording.append((time.time_ns(), packet))
        self._wire.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self, timeout_s: float) -> Packet | None:
        """The next RoCE packet, unless the wire stays quiet for that long."""
        while True:
            self._wire.settimeout(timeout_s)
            try:
                self._wire.recv(1, socket.MSG_PEEK)
            except TimeoutError:
                return None
            self._wire.settimeout(None)
            (length,) = _LENGTH.unpack(self._take(_LENGTH.size))
            if (packet := ibwire.decode(self._take(length))).bth:
                self.recording.append((time.time_ns(), packet))
                return packet

    def state(self) -> tuple[list[str], bytes]:
        """The completions since the last call, and the memory region."""
        print(file=self._keyboard, flush=True)
        lines, memory = self._read_until("memory ")
        return [line.partition(" ")[2] for line in lines if line.startswith("completion ")], bytes.fromhex(memory)

    def _take(self, size: int) -> bytes:
        if len(data := self._wire.recv(size, socket.MSG_WAITALL)) < size:
            raise LabError("QEMU closed the wire")
        return data

    def _read_until(self, prefix: str) -> tuple[list[str], str]:
        """The console's lines before one that starts so, and the rest of that one."""
        lines: list[str] = []
        for line in map(str.strip, self._screen):
            if line.startswith(prefix):
                return lines, line.removeprefix(prefix)
            lines.append(line)
        raise LabError("\n".join(["the guest stopped, after printing:", *filter(None, lines)]))


@contextmanager
def booted(folder: Path) -> Iterator[Guest]:
    settings = " ".join(f"{name}={value}" for name, value in _SETTINGS.items())
    with socket.create_server(("127.0.0.1", 0)) as relay:
        command = [
            *(QEMU, "-accel", "tcg", "-m", "256", "-nodefaults", "-display", "none", "-no-reboot"),
            *("-serial", "stdio", "-kernel", "vmlinuz", "-initrd", "initrd"),
            *("-append", f"console=ttyS0 loglevel=1 panic=-1 mitigations=off cryptomgr.notests {settings}"),
            *("-netdev", f"socket,id=wire,connect=127.0.0.1:{relay.getsockname()[1]}"),
            *("-device", f"virtio-net-pci,netdev=wire,mac={GUEST_MAC},romfile="),
        ]
        with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as qemu:
            # Ending QEMU also ends any read that waits for a guest that hangs.
            watchdog = threading.Timer(_LIFETIME_S, qemu.kill)
            watchdog.start()
            try:
                relay.settimeout(30)
                with relay.accept()[0] as wire:
                    yield Guest(qemu, wire)
            finally:
                watchdog.cancel()
                qemu.kill()
