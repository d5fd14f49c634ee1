"""On Dask, with a scheduler of this test's own, on this machine."""

import os
import socket
import sys

import polars as pl
import pytest
from distributed import Client, LocalCluster

from ibwire.errors import ClusterError
from ibwire.table.cluster import Cluster

from support import PCAPS
from support.in_process import ibwire_in_process
from support.rings import analysed, as_file, mixture, split

RECORDS = mixture()
# The first worker to load this for its second task dies, by then having done part of the work.
KILL_A_WORKER = """
import os, signal
from pathlib import Path
from ibwire.table import scheduler

def read_tables(file, last=None, real=scheduler.read_tables, calls=[], **options):
    if last is not None:  # the pass that only counts frames gives no `last`
        calls.append(file)
    if len(calls) == 2:
        try:
            Path({mark!r}).touch(exist_ok=False)
        except FileExistsError:
            return real(file, last, **options)
        os.kill(os.getpid(), signal.SIGKILL)
    return real(file, last, **options)

scheduler.read_tables = read_tables
"""


@pytest.fixture
def ring(tmp_path):
    split(RECORDS, tmp_path / "ring", [1, 33, 55, 133, 133, 200, 360, 400])
    return tmp_path / "ring"


def test_a_scheduler_gives_the_same_results_even_if_a_worker_is_killed(ring, tmp_path):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options, silence_logs=50) as cluster, Client(cluster, set_as_default=False) as client:
        address, whole = cluster.scheduler_address, analysed(as_file(RECORDS))
        assert analysed(ring, scheduler=address) == whole
        assert_other_commands_agree(ring, address, tmp_path)

        before = set(client.run(os.getpid).values())
        client.run(exec, KILL_A_WORKER.format(mark=str(tmp_path / "killed")), {})
        assert analysed(ring, scheduler=address) == whole
        assert (tmp_path / "killed").exists()
        assert len(before & set(client.run(os.getpid, on_error="ignore").values())) == 1


def assert_other_commands_agree(ring, address, tmp_path):
    """A cluster takes seconds to start, so one serves for these too."""
    last = max(ring.iterdir(), key=lambda path: path.stat().st_size)
    (damaged := tmp_path / "damaged.pcap").write_bytes((PCAPS / "rxe-rnr-nak.pcap").read_bytes() + b"\xff" * 40)
    for words in (
        ["check", ring, damaged, "--json"],
        ["analyze", damaged, "--json"],
        ["analyze", "--tap", f"a={ring}", "--tap", f"b={PCAPS / 'rxe-loss.pcap.gz'}", "--json"],
        ["export", ring, "-o", "-", "-Y", "aeth"],
        ["export", last, "-o", "-", "--format", "jsonl", "-e", "bth"],
    ):
        alone, shared = ibwire_in_process(*words), ibwire_in_process(*words, "--scheduler", address)
        assert (shared.returncode, shared.stdout, shared.stderr) == (alone.returncode, alone.stdout, alone.stderr)
        assert len(alone.stdout) > 500
    for name, more in (("alone.parquet", []), ("shared.parquet", ["--scheduler", address])):
        assert ibwire_in_process("export", ring, "-o", tmp_path / name, *more).returncode == 0
    assert pl.read_parquet(tmp_path / "shared.parquet").equals(pl.read_parquet(tmp_path / "alone.parquet"))

    piped = ibwire_in_process("check", "-", "--scheduler", address, input=last.read_bytes())
    assert (piped.returncode, "workers read files, and this is a pipe" in piped.stderr) == (2, True)


def test_a_scheduler_that_does_not_answer_is_named():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = "tcp://{}:{}".format(*silent.getsockname())
        cluster = Cluster(scheduler=address, connect_seconds=0.2)
        with pytest.raises(ClusterError, match=f"cannot reach the scheduler at {address}"), cluster.start():
            pass


def test_an_invalid_scheduler_address_is_refused_at_once(ring):
    done = ibwire_in_process("check", ring, "--scheduler", "banana://x")
    assert (done.returncode, "cannot reach the scheduler at banana://x" in done.stderr) == (2, True)


def test_without_dask_a_scheduler_names_the_extra(ring, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "ibwire.table.scheduler", raising=False)
    done = ibwire_in_process("analyze", ring, "--scheduler", "tcp://127.0.0.1:1")
    assert done.returncode == 2
    assert "--scheduler needs the cluster extra" in done.stderr
    assert "pip install 'ibwire[cluster]'" in done.stderr
