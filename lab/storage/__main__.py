"""Record NVMe-oF, NFS, iSER and SRP over Soft-RoCE, with what the guest's kernel counted."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import ibwire
from lab.commands import make_record_command, save_capture
from lab.guest import LabError, Machine, relaying, started
from lab.storage import truth

_PATIENCE_S = 120
# A lossy run loses the frames with these numbers, and any that ends a silence longer than the ACK timeout.
_LOST, _SILENCE_NS = range(300, 1800, 211), 3_000_000_000

Frames = list[tuple[int, ibwire.Packet]]


class Run(NamedTuple):
    protocol: str
    arguments: str  # of guest/run.sh
    count: Callable[[str], truth.Counts]
    lossy: bool = False


RUNS = {
    "nvme-load": Run("nvme", "nvme busy", truth.nvme),
    "nvme-errors": Run("nvme", "nvme errors", truth.nvme),
    "nvme-loss": Run("nvme", "nvme lossy", truth.nvme, lossy=True),
    "nvme-target-gone": Run("nvme", "nvme gone", truth.nvme),
    "nfs3": Run("nfs3", "nfs v3", truth.nfs3),
    "nfs4": Run("nfs4", "nfs v4", truth.nfs4),
    "iser": Run("iser", "scsi iser", truth.scsi),
    "srp": Run("srp", "scsi srp", truth.scsi),
}


def record(run: Run, cache: Path, stem: Path) -> None:
    with started(cache, "02:00:00:00:00:ff", {"address": "192.0.2.254"}) as machine:
        _, kernel = machine.read_until("kernel ")
        with reflected(machine, run.lossy) as (frames, lost):
            shell(machine, f"timeout {_PATIENCE_S} sh /lab/run.sh {run.arguments}")
            time.sleep(1)
        trace = shell(machine, "cat /sys/kernel/tracing/trace")
    facts = {"protocol": run.protocol, "kernel": kernel, "lost_frames": lost, **run.count(trace)}
    Path(f"{stem}.truth.json").write_text(json.dumps(facts, indent=2, sort_keys=True) + "\n")
    save_capture(f"{stem}.pcap.gz", frames)


def shell(machine: Machine, command: str) -> str:
    machine.enter(f"{command} </dev/null; status=$?; [ $status = 0 ] || dmesg | tail; echo; echo end: $status")
    lines, status = machine.read_until("end: ")
    if status != "0":
        raise LabError("\n".join([f"`{command}` ended with {status}, after printing:", *lines]))
    return "\n".join(lines)


@contextmanager
def reflected(machine: Machine, lossy: bool) -> Iterator[tuple[Frames, list[int]]]:
    """Send the machine's frames back to it. List all RoCE frames with their times, and the numbers of the lost."""
    frames: Frames = []
    lost: list[int] = []

    def reflect(sender: Machine, frame: bytes) -> None:
        ns = time.time_ns()
        if (packet := ibwire.decode(frame)).bth:
            silence = ns - frames[-1][0] if frames else 0
            frames.append((ns, packet))
            if lossy and (len(frames) in _LOST or silence > _SILENCE_NS):
                lost.append(len(frames))
                return
        sender.send(frame)

    with relaying([machine], reflect):
        yield frames, lost


main = make_record_command(RUNS, record, Path(__file__).resolve().with_name("install.sh"), "rxe", __doc__)

if __name__ == "__main__":
    main()
