"""A network namespace with a veth pair, so that a test captures and sends on no interface of the machine itself."""

import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import ibwire

from support import IBWIRE

PATIENCE = 60
SNIFFERS = pytest.mark.parametrize("sniffer", ["tcpdump", "dumpcap"])

# It sends each line of hex as a frame, and answers an empty line when all before it have been sent.
_SENDER = """
import socket, subprocess, sys
for line in ("add name tx0 mtu 9000 type veth peer name rx0 mtu 9000", "set tx0 addrgenmode none",
             "set rx0 addrgenmode none", "set tx0 up", "set rx0 up"):
    subprocess.run(["ip", "link", *line.split()], check=True)
link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
link.bind(("tx0", 0))
for line in sys.stdin:
    link.send(bytes.fromhex(line)) if line.strip() else print(flush=True)
"""


def wait_until(condition):
    """Return the condition's value once it is true."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


class Running:
    """A program whose output is gathered while it runs."""

    def __init__(self, *words, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        self.process = subprocess.Popen(list(map(str, words)), **options)
        self.out, self.err = [], []
        pipes = (self.process.stdout, self.out), (self.process.stderr, self.err)
        self._threads = [threading.Thread(target=self._gather, args=each) for each in pipes if each[0]]
        for each in self._threads:
            each.start()

    @staticmethod
    def _gather(pipe, lines):
        with pipe:
            for line in pipe:
                lines.append(line.decode())

    @property
    def stdout(self):
        return "".join(self.out)

    @property
    def stderr(self):
        return "".join(self.err)

    def expect(self, text):
        """Wait until either output has the text."""

        def has_ended_or_said():
            return not any(each.is_alive() for each in self._threads) or text in self.stdout + self.stderr

        wait_until(has_ended_or_said)
        assert text in self.stdout + self.stderr, self.stdout + self.stderr

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def end(self, number=signal.SIGINT):
        """Send a signal, unless it is None, and return the exit status."""
        if number:
            self.process.send_signal(number)
        self.process.wait(PATIENCE)
        for each in self._threads:
            each.join(PATIENCE)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end(signal.SIGKILL)
        if self.process.stdin:
            self.process.stdin.close()


class Namespace:
    """What is sent on tx0 arrives on rx0."""

    def __init__(self, sender):
        self._sender = sender
        self.enter = [shutil.which("nsenter"), f"--net=/proc/{sender.pid}/ns/net"]

    def send(self, frames):
        self._sender.stdin.writelines(f"{bytes(each).hex()}\n" for each in frames)
        print(file=self._sender.stdin, flush=True)
        assert self._sender.stdout.readline()

    def replay(self, path):
        self.send(frame.data for frame in ibwire.read(path))

    def run(self, *words):
        subprocess.run([*self.enter, *words], check=True)

    @contextmanager
    def start(self, *words):
        """Run an ibwire command on rx0, and yield it once it is capturing."""
        with Running(*self.enter, *IBWIRE, *words, "-i", "rx0") as running:
            running.expect("capturing on rx0")
            yield running

    def list_processes(self):
        """Return the names of the programs in the namespace, but for the sender."""
        own, names = Path(f"/proc/{self._sender.pid}/ns/net").readlink(), []
        for each in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if each.name != str(self._sender.pid) and (each / "ns/net").readlink() == own:
                    names.append((each / "comm").read_text().strip())
        return names


@contextmanager
def make_namespace():
    for name in ("unshare", "nsenter", "setpriv", "ip", "tcpdump", "dumpcap"):
        if not shutil.which(name):
            pytest.skip(f"needs {name} on the PATH")
    probe = ["unshare", "--net", "ip", "link", "add", "name", "tx0", "type", "veth", "peer", "name", "rx0"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs the privilege to make a network namespace with a veth pair")
    command = ["unshare", "--net", sys.executable, "-c", _SENDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sender:
        made = Namespace(sender)
        # Until it answers, it may still be in the machine's own namespace.
        made.send([])
        yield made
