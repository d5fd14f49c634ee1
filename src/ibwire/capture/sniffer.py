"""Capturing from an interface, through tcpdump or dumpcap on a pipe. Each knows RDMA devices if its libpcap does."""

import io
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from ibwire.capture.errors import describe_error
from ibwire.capture.limits import DEFAULT_BUFFER_MIB, SNIFFERS
from ibwire.capture.stream import widen_pipe
from ibwire.errors import CaptureError

# tcpdump's immediate mode gives each packet a slot of the snap length, so it suits only a short one. Without it,
# packets wait in the kernel for up to a second.
MAX_IMMEDIATE_SNAP_LENGTH = 8000
# Before this version, the signal that asks for the counts can interrupt a write, which corrupts the capture.
_FIRST_SAFE_TO_ASK = (4, 99, 3)
_RDMA_DEVICES = Path("/sys/class/infiniband")
# A user's PATH often lacks the place of tcpdump.
_SYSTEM_PATH = "/usr/sbin"
_MAX_MESSAGES = 30
# So often, tcpdump is asked for its count of drops.
_ASK_SECONDS = 0.25

_STARTED = re.compile(r"listening on |^File: ")
_DROPS = re.compile(r"(\d+) packets? dropped by kernel|received/dropped on interface .*: \d+/(\d+) ")
_ROUTINE = re.compile(r"^Capturing on |^Packets captured|\d+ packets? (captured|received|dropped)|cap_set_proc|^$")
_NOT_PERMITTED = re.compile(r"permission|not permitted|Failed to create (QP|flow)", re.IGNORECASE)


class CaptureOptions(NamedTuple):
    """What to capture, and with which program."""

    interface: str
    # In libpcap's language.
    filter: str = ""
    # 0 keeps whole frames.
    snap_length: int = 0
    buffer_mib: int = DEFAULT_BUFFER_MIB
    # One of `SNIFFERS`; by default, the first that is installed and may capture.
    program: str | None = None
    max_frames: int | None = None

    @property
    def is_rdma_device(self) -> bool:
        return os.path.isdir(_RDMA_DEVICES / self.interface.partition(":")[0])  # noqa: PTH112  # pathlib may raise


class _NotPermittedError(CaptureError):
    """A program may not capture, though another may."""


class Sniffer:
    """A running tcpdump or dumpcap, whose capture is read from `output`."""

    def __init__(self, process: subprocess.Popen[bytes], path: str, options: CaptureOptions) -> None:
        assert isinstance(process.stdout, io.FileIO)
        assert process.stderr
        self._process, self._path, self._options = process, path, options
        self.program, self.output = Path(path).name, process.stdout
        self.output.name = options.interface
        # The packets that the kernel dropped, as last reported. None if there has been no report.
        self.dropped: int | None = None
        # libpcap's RDMA sniffer always reports 0.
        self.counts_drops = not options.is_rdma_device
        self.counts_while_running = self.counts_drops and self.program == "tcpdump" and _is_safe_to_ask(path)
        self._on_drops: Callable[[int], object] = lambda count: None
        self._messages: deque[str] = deque(maxlen=_MAX_MESSAGES)
        self._has_started = self._is_stopped = False
        self._is_settled = threading.Event()
        self._listener = threading.Thread(target=self._listen, args=[process.stderr], daemon=True)
        self._listener.start()

    def report_drops(self, on_drops: Callable[[int], object]) -> None:
        """Tell `on_drops` of each rise in `dropped`, on another thread, and as soon as the program can count it."""
        self._on_drops = on_drops
        if self.counts_while_running:
            threading.Thread(target=self._ask_for_drops, daemon=True).start()

    def _ask_for_drops(self) -> None:
        while self._listener.is_alive() and not self._is_stopped:
            self._process.send_signal(signal.SIGUSR1)
            self._listener.join(_ASK_SECONDS)

    def stop(self) -> None:
        """End the capture. `output` ends after the packets that the program has taken."""
        self._is_stopped = True
        self._process.terminate()

    def finish(self) -> None:
        """End the capture, and wait for the last count of drops. Raises `CaptureError` if the program had failed."""
        was_stopped = self._is_stopped
        self.stop()
        while self.output.read(1 << 20):
            pass
        self._listener.join()
        # dumpcap's status is 0 even if its interface has gone.
        if (self._process.wait() not in (0, -signal.SIGTERM) or self._messages) and not was_stopped:
            raise CaptureError(f"{self._options.interface}: {self.program} has ended: {self._describe_failure()}")

    def wait_until_started(self) -> None:
        """Return once the program is capturing. Raises `CaptureError`, with advice, if it cannot."""
        self._is_settled.wait()
        if not self._has_started:
            self._process.wait()
            raise _explain_failure(self._describe_failure(), self._path, self._options)

    def _listen(self, errors: IO[bytes]) -> None:
        with io.TextIOWrapper(io.BufferedReader(errors), errors="replace") as lines:  # type: ignore[type-var]
            for line in map(str.strip, lines):
                if drops := _DROPS.search(line):
                    if self.counts_drops:
                        before, self.dropped = self.dropped or 0, int(drops[1] or drops[2])
                        # libpcap's count has 32 bits.
                        self._on_drops((self.dropped - before) % (1 << 32))
                elif _STARTED.search(line):
                    self._has_started = True
                    self._messages.clear()
                    self._is_settled.set()
                elif not _ROUTINE.search(line) and len(self._messages) < _MAX_MESSAGES:
                    self._messages.append(line.removeprefix(f"{self.program}: "))
        self._is_settled.set()

    def _describe_failure(self) -> str:
        """Return the program's first message, with the detail that it gives in parentheses."""
        status = self._process.returncode
        if status < 0 or not self._messages:
            return f"it was killed by signal {-status}" if status < 0 else f"its exit status was {status}"
        first, *rest = self._messages
        details = (found[0] for line in rest if (found := re.search(r"\(.*\)", line)) and found[0][1:-1] not in first)
        return f"{first.removeprefix(f'{self._options.interface}: ').rstrip('.')} {next(details, '')}".strip()


def list_interfaces() -> list[str]:
    """Return the names of the network interfaces and the RDMA devices."""
    return [*(name for _, name in socket.if_nameindex()), *(each.name for each in _RDMA_DEVICES.glob("*"))]


@contextmanager
def sniff(options: CaptureOptions) -> Iterator[Sniffer]:
    """Start a capture. The program does not outlive the block, nor this process, however that ends."""
    names = [options.program] if options.program else SNIFFERS
    paths = [path for name in names if (path := shutil.which(name) or shutil.which(name, path=_SYSTEM_PATH))]
    if not paths:
        package = "wireshark-common" if options.program == "dumpcap" else "tcpdump"
        raise CaptureError(f"capturing needs {' or '.join(names)}. Install it, as with: sudo apt install {package}")
    refusals = []
    for path in paths:
        with ExitStack() as stack:
            try:
                sniffer = stack.enter_context(_start(path, options))
            except _NotPermittedError as error:
                refusals.append(error)
                continue
            yield sniffer
            return
    raise refusals[0]


@contextmanager
def _start(path: str, options: CaptureOptions) -> Iterator[Sniffer]:
    # The shell kills its process group, which the program joins, when its input ends: that is, even if this process
    # is killed. Linux's parent-death signal would not do, since tcpdump loses it when it gives up root.
    # Being in that group also keeps a terminal's Ctrl-C from the program, so that `Sniffer.stop` decides its end.
    guard_command = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]
    with subprocess.Popen(guard_command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0) as guard:
        try:
            process = subprocess.Popen(
                [path, *_list_arguments(Path(path).name, options)],
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | {"LC_ALL": "C"},
                process_group=guard.pid,
            )
        except (OSError, ValueError) as error:
            raise CaptureError(f"{path}: cannot run: {describe_error(error)}") from error
        try:
            sniffer = Sniffer(process, path, options)
            widen_pipe(sniffer.output)
            sniffer.wait_until_started()
            yield sniffer
        finally:
            process.kill()
            process.wait()
            assert process.stdout
            process.stdout.close()


def _list_arguments(program: str, options: CaptureOptions) -> list[str]:
    words = ["-i", options.interface, "-s", str(options.snap_length), "-w", "-"]
    words += ["-c", str(options.max_frames)] if options.max_frames else []
    if program == "dumpcap":
        return [*words, "-q", "-B", str(options.buffer_mib), *(["-f", options.filter] if options.filter else [])]
    words += ["--immediate-mode"] if 0 < options.snap_length <= MAX_IMMEDIATE_SNAP_LENGTH else []
    # The RDMA sniffer has only microseconds, and tcpdump fails if it asks for more.
    words += [] if options.is_rdma_device else ["--time-stamp-precision=nano"]
    return [*words, "-U", "-B", str(options.buffer_mib << 10), "--", options.filter]


def _is_safe_to_ask(tcpdump: str) -> bool:
    text = subprocess.run([tcpdump, "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    version = re.search(rb"tcpdump version (\d+)\.(\d+)\.(\d+)", text)
    return bool(version and tuple(map(int, version.groups())) >= _FIRST_SAFE_TO_ASK)


def _explain_failure(cause: str, path: str, options: CaptureOptions) -> CaptureError:
    """Return the error for a program that could not start to capture, with the command that mends it."""
    name, program = options.interface, Path(path).name
    if _NOT_PERMITTED.search(cause):
        return _NotPermittedError(
            f"{name}: {program} may not capture here. Run this with sudo, or let every user capture with: "
            f"sudo setcap cap_net_raw,cap_net_admin=ep {shlex.quote(os.path.realpath(path))}"
        )
    if "no such device" in cause.lower() or "no device named" in cause:
        if options.is_rdma_device:
            return CaptureError(
                f"{name}: this {program} cannot open RDMA devices. Its libpcap must be built with libibverbs: "
                "sudo apt install libibverbs-dev, and in libpcap's source: ./configure --enable-rdma"
            )
        return CaptureError(f"{name}: there is no such interface. List them with: {program} -D")
    if "is not up" in cause:
        return CaptureError(f"{name}: it is down. Bring it up with: sudo ip link set {shlex.quote(name)} up")
    advice = ". -f takes libpcap's language, as in 'udp port 4791': see man pcap-filter" * bool(options.filter)
    return CaptureError(f"{name}: {program} cannot capture: {cause}{advice}")
