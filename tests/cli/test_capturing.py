"""`dissect -i`, and through it what every live capture shares. All of it happens in a namespace of the test's own."""

import re
import signal

import pytest

import ibwire
from ibwire.capture import sniffer as sniffer_module
from ibwire.capture.sniffer import CaptureOptions, sniff
from ibwire.errors import CaptureError

from support import IBWIRE, PCAPS
from support.in_process import ibwire_in_process
from support.veth import SNIFFERS, Running, wait_until

LOSS = PCAPS / "rxe-loss.pcap.gz"
FRAMES = [each.data for each in ibwire.read(LOSS)]
UNPRIVILEGED = ["setpriv", "--bounding-set=-net_raw,-net_admin", "--inh-caps=-all"]


@SNIFFERS
def test_a_count_ends_the_capture_and_a_display_filter_selects(namespace, sniffer):
    words = "-c", len(FRAMES), "-Y", "aeth.kind == NAK", "-e", "bth.psn", "--sniffer", sniffer
    with namespace.start("dissect", *words) as running:
        namespace.send(FRAMES)
        assert running.end(None) == 0
    assert running.stdout.split() == ["10697079", "10697146"]
    assert running.stderr == f"ibwire: capturing on rx0 with {sniffer}\n"
    assert not namespace.list_processes()


@SNIFFERS
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_a_signal_ends_the_capture_and_keeps_the_file(namespace, sniffer, number, tmp_path):
    with namespace.start("dissect", "-P", "-w", tmp_path / "out.pcapng", "--sniffer", sniffer) as running:
        namespace.send(FRAMES)
        wait_until(lambda: len(running.out) == len(FRAMES))
        assert running.end(number) == 0
    assert [each.data for each in ibwire.read(tmp_path / "out.pcapng")] == FRAMES
    assert not namespace.list_processes()


@SNIFFERS
def test_a_capture_filter_and_a_snap_length_reach_the_program(namespace, sniffer):
    words = "-f", " udp and greater 1000 ", "-s", 100, "-c", 5, "-e", "frame.cap_len", "-e", "frame.len"
    with namespace.start("dissect", *words, "--sniffer", sniffer) as running:
        namespace.send(FRAMES)
        assert running.end(None) == 0
    assert running.out == [f"100\t{len(each)}\n" for each in FRAMES if len(each) >= 1000][:5]


def test_analysis_fields_work_with_a_count(namespace):
    with namespace.start("dissect", "-c", len(FRAMES), "-Y", "rdma.retransmission") as running:
        namespace.send(FRAMES)
        assert running.end(None) == 0
    assert len(running.out) == 37


@SNIFFERS
def test_the_program_ends_when_ibwire_is_killed(namespace, sniffer):
    with namespace.start("dissect", "--sniffer", sniffer) as running:
        assert sniffer in namespace.list_processes()
        running.end(signal.SIGKILL)
    wait_until(lambda: not namespace.list_processes())


@SNIFFERS
def test_an_interface_that_goes_away_is_an_error_after_its_frames(namespace, sniffer):
    with namespace.start("dissect", "--sniffer", sniffer) as running:
        namespace.send(FRAMES[:3])
        wait_until(lambda: len(running.out) == 3)
        namespace.run("ip", "link", "delete", "rx0")
        assert running.end(None) == 2
    assert running.err[-1].startswith(f"ibwire: rx0: {sniffer} has ended: ")


@SNIFFERS
def test_drops_are_counted_at_the_end(namespace, sniffer):
    with namespace.start("dissect", "-B", 1, "-e", "frame.len", "--sniffer", sniffer) as running:
        running.process.send_signal(signal.SIGSTOP)
        namespace.send(FRAMES * 30)
        running.process.send_signal(signal.SIGCONT)
        wait_until(lambda: running.out)
        assert running.end() == 0
    dropped = re.match(r"ibwire: warning: the kernel dropped ([\d,]+) packets", running.err[-1])
    assert 0 < int(dropped[1].replace(",", "")) <= 30 * len(FRAMES) - len(running.out)


@SNIFFERS
@pytest.mark.parametrize(
    ("before", "words", "advice"),
    [
        ([], ["-i", "nope0"], "nope0: there is no such interface. List them with: {} -D"),
        ([], ["-i", "lo"], "lo: it is down. Bring it up with: sudo ip link set lo up"),
        ([], ["-i", "rx0", "-f", "bth.psn == 1"], "syntax error.* -f takes libpcap's language"),
        (UNPRIVILEGED, ["-i", "rx0"], "may not capture here.*sudo setcap cap_net_raw,cap_net_admin=ep /.*/{}"),
    ],
    ids=["unknown", "down", "filter", "privilege"],
)
def test_a_failure_to_start_is_one_line_with_the_remedy(namespace, sniffer, before, words, advice):
    with Running(*namespace.enter, *before, *IBWIRE, "dissect", *words, "--sniffer", sniffer) as running:
        assert running.end(None) == 2
    (line,) = running.err
    assert re.search(advice.format(sniffer), line)
    assert not running.out


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leave no real capture program to be found, and return a function that installs a shell script as one."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sniffer_module, "_SYSTEM_PATH", str(tmp_path))
    monkeypatch.setattr(sniffer_module, "_RDMA_DEVICES", tmp_path / "devices")
    (tmp_path / "devices" / "mlx5_0").mkdir(parents=True)

    def write(name, script, version="4.99.5"):
        lines = "#!/bin/sh", f'[ "$1" = --version ] && echo tcpdump version {version} && exit', script
        (tmp_path / name).write_text("\n".join(lines))
        (tmp_path / name).chmod(0o755)

    return write


def test_a_missing_program_gets_the_command_that_installs_it(install):
    done = ibwire_in_process("dissect", "-i", "rx0")
    assert done.returncode == 2
    assert done.stderr == "ibwire: capturing needs tcpdump or dumpcap. Install it, as with: sudo apt install tcpdump\n"


def test_dumpcap_is_used_if_only_it_may_capture(install):
    install("tcpdump", "echo 'tcpdump: rx0: (socket: Operation not permitted)' >&2; exit 1")
    install("dumpcap", "echo 'File: -' >&2")
    with sniff(CaptureOptions("rx0")) as sniffer:
        assert sniffer.program == "dumpcap"


def test_an_rdma_device_that_libpcap_lacks_is_explained(install):
    install("tcpdump", "echo 'tcpdump: mlx5_0:2: No such device exists' >&2; exit 1")
    with pytest.raises(CaptureError, match="must be built with libibverbs"), sniff(CaptureOptions("mlx5_0:2")):
        pass


def test_an_rdma_device_is_asked_for_no_nanoseconds_and_its_drop_count_is_not_believed(install):
    install("tcpdump", 'echo "$@"; printf "listening on it\\n0 packets dropped by kernel\\n" >&2')
    with sniff(CaptureOptions("mlx5_0")) as sniffer:
        assert sniffer.output.readall() == b"-i mlx5_0 -s 0 -w - -U -B 131072 -- \n"
        sniffer.finish()
    assert (sniffer.dropped, sniffer.counts_while_running) == (None, False)


@pytest.mark.parametrize(
    ("version", "is_asked"), [("4.9.3", False), ("4.99.1", False), ("4.99.3", True), ("5.0.0", True)]
)
def test_an_old_tcpdump_is_not_signalled_for_its_counts(install, version, is_asked):
    install("tcpdump", "echo 'listening on rx0' >&2", version)
    with sniff(CaptureOptions("rx0")) as sniffer:
        assert sniffer.counts_while_running == is_asked


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-i rx0 udp port 4791", "a filter goes after -f: 'udp' is too much"),
        ("-f udp a.pcap", "-f needs -i; -Y takes a display filter"),
        ("-s 0 a.pcap", "-s needs -i"),
        ("-i -", "give - without -i"),
        ("-i rx0 -Y rdma.retransmission", "with -i it needs -c"),
        ("-i rx0 -z conv,ip", "with -i it needs -c"),
    ],
)
def test_wrong_usage_starts_nothing(install, line, message):
    done = ibwire_in_process("dissect", *line.split())
    assert done.returncode == 2
    assert message in done.stderr
