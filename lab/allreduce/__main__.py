"""Record Open MPI's ring all-reduce on three Soft-RoCE guests: healthy, with a late rank, and with a stopped one."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import ibwire
from lab.commands import make_record_command, save_capture
from lab.guest import LabError, Machine, relaying, started

ADDRESSES = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]  # by rank
MACS = ["02:00:00:00:00:01", "02:00:00:00:00:02", "02:00:00:00:00:03"]
SNAP_LENGTH, AFTERMATH_S = 150, 20
# With its check of the destination GID, UCX drops the UD packets by which it connects.
_MPIRUN = f"""/usr/bin/orterun --allow-run-as-root --host {",".join(ADDRESSES)}
    --mca plm_rsh_agent remote --mca plm_rsh_no_tree_spawn 1 --mca mpi_yield_when_idle 1
    --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self
    --mca coll tuned,basic,libnbc,self --mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm ring
    -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_UD_VERBS_ETH_DGID_CHECK=n""".replace("\n", "")


class Run(NamedTuple):
    arguments: str  # of job.c
    end: str  # its exit status, or what the rank that stops says
    own_taps: bool


RUNS = {
    "healthy": Run("12 12288 1000 -1 0 -1 0", "0", own_taps=False),
    "late": Run("12 12288 1000 1 500 -1 0", "0", own_taps=True),
    "stopped": Run("12 12288 1000 -1 0 2 7", "stopped", own_taps=True),
}


@contextmanager
def switched(machines: list[Machine]) -> Iterator[list[tuple[int, bytes]]]:
    """Forward frames between the machines, and list each with its time."""
    owners = {mac: [machine] for mac, machine in zip(MACS, machines, strict=True)}
    frames: list[tuple[int, bytes]] = []

    def forward(sender: Machine, frame: bytes) -> None:
        frames.append((time.time_ns(), frame))
        for machine in owners.get(frame[:6].hex(":"), machines):
            if machine is not sender:
                machine.send(frame)

    with relaying(machines, forward):
        yield frames


def record(run: Run, cache: Path, stem: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        taps = [Path(folder, f"rank{rank}.pcap") for rank in range(len(ADDRESSES))]
        with ExitStack() as stack:
            machines = []
            for address, mac, tap in zip(ADDRESSES, MACS, taps, strict=True):
                dump = f"filter-dump,id=tap,netdev=wire,maxlen={SNAP_LENGTH},file={tap}"
                machines.append(stack.enter_context(started(cache, mac, {"address": address}, "-object", dump)))
            frames = stack.enter_context(switched(machines))
            play(run, machines)
        cut = ((ns, ibwire.decode(data[:SNAP_LENGTH], wire_length=len(data))) for ns, data in frames)
        save_capture(f"{stem}.pcap.gz", cut)
        for tap in taps if run.own_taps else ():
            save_capture(f"{stem}-{tap.name}.gz", ibwire.read(tap))


def play(run: Run, machines: list[Machine]) -> None:
    for rank, machine in enumerate(machines):
        machine.read_until("kernel ")
        machine.enter(f"hostname rank{rank}; ip link set lo up; mkdir /dev/shm; export HOME=/root PATH=/bin:/usr/bin")
        machine.enter("nc -ll -p 514 -e sh </dev/null & echo; echo listening")
        machine.read_until("listening")
    for rank, machine in enumerate(machines):
        machine.enter(f"ping -q {ADDRESSES[rank - 1]} &")
    machines[0].enter(f"{_MPIRUN} /opt/job {run.arguments} </dev/null; echo end: $?")
    lines, end = machines[0].read_until("end: ")
    if end != run.end:
        raise LabError("\n".join([f"the job ended with {end}, after printing:", *lines]))
    time.sleep(AFTERMATH_S)


main = make_record_command(RUNS, record, Path(__file__).resolve().with_name("install.sh"), "rxe-allreduce", __doc__)

if __name__ == "__main__":
    main()
