import json
import signal
from collections import Counter

import pytest

from ibwire.errors import SimulationError
from ibwire.sim.scenarios import compare, reservation
from ibwire.sim.scenarios.compare import map_in_processes

from support.in_process import ibwire_in_process
from support.simulations import BlankPacket, get_rows, run_scenario

TINY = "--nodes 4 --channels 1 --duration 40us --sweep-duration 20us --sweep-loads 30%,10%"


def test_one_command_runs_three_protocols_under_three_kinds_of_traffic():
    alone, together = (ibwire_in_process("simulate", "compare", *TINY.split(), "--json", "--jobs", n) for n in (1, 2))
    assert alone.stdout == together.stdout
    report, protocols = json.loads(alone.stdout), ["lossless", "ecn", "reservation"]
    assert [(row["protocol"], row["load"]) for row in report["uniform"]] == [
        (p, n) for p in protocols for n in (0.1, 0.3)
    ]
    assert Counter(row["traffic"] for row in report["combined"]) == {"benign": 6, "adversarial": 6}
    assert [row["protocol"] for row in report["transient"]] == protocols
    latencies = [plot for plot in report["plots"] if plot["unit"] == "ns" and len(plot["curves"]) == 3]
    assert [plot["against"] for plot in latencies] == ["load", "load", "load", "time"]
    # `reservation` repeats any one run.
    one = run_scenario(
        reservation, nodes=4, channels=1, duration_ns=20_000, load=0.3, protocol="ecn", traffic="uniform"
    )
    assert get_rows(one, "classes")[0].latency_mean_ns == report["uniform"][3]["latency_mean_ns"]


def test_plain_flow_control_drags_benign_traffic_down_and_the_others_do_not():
    size = {"nodes": 16, "channels": 1, "load": 0.55, "duration_ns": 300_000}
    for protocol in ("lossless", "ecn", "reservation"):
        model = run_scenario(reservation, **size, protocol=protocol, traffic="transient")
        (benign, adversarial), (transient,) = get_rows(model, "classes"), get_rows(model, "transient")
        # Eight hosts of each cluster share the channel.
        assert 0.09 < adversarial.throughput < 0.135
        assert not model.classes[1].get_latencies(0, model.onset)
        is_dragged = benign.latency_mean_ns > 3 * transient.latency_before_ns, transient.settled_after_ns is None
        assert is_dragged == (protocol == "lossless",) * 2, protocol


def test_an_interval_with_no_message_is_no_sign_of_congestion():
    model = run_scenario(reservation, nodes=4, traffic="transient", load=0.03, duration_ns=2_000_000)
    assert get_rows(model, "transient")[0].settled_after_ns == 0


def test_the_papers_size_has_12x12_routers_and_runs_only_the_transient():
    runs = list(compare.Settings(nodes=144).plan_runs())
    assert [(each.protocol, each.traffic) for each in runs] == [(each, "transient") for each in reservation.PROTOCOLS]
    topology = reservation.Model(runs[0]).network.topology
    leaves = Counter(port.node for port in topology.host_downlinks)
    assert (len(topology.hosts), len(leaves), set(leaves.values())) == (288, 24, {12})
    assert [port.cable.rate for _, port in topology.channels.values()] == [10**10] * 8


@pytest.mark.parametrize(("clusters", "nodes", "channels"), [(2, 16, 4), (3, 4, 4), (2, 9, 2)])
def test_every_path_arrives_and_the_reply_retraces_it(clusters, nodes, channels):
    topology = reservation.Model(
        reservation.Settings(clusters=clusters, nodes=nodes, channels=channels)
    ).network.topology

    def path(src, dst):
        packet, ports = BlankPacket(64), [topology.hosts[src].port]
        packet.src, packet.dst = src, dst
        while ports[-1].peer.node is not topology.hosts[dst]:
            ports.append(ports[-1].peer.node.route(packet))
            assert len(ports) <= 5
        return ports

    used = set()
    for src in range(clusters * nodes):
        for dst in range(src):
            assert [port.peer for port in reversed(path(dst, src))] == path(src, dst)
            used.update(path(src, dst), path(dst, src))
    assert used > {port for _, port in topology.channels.values()}


def test_a_killed_run_is_an_error_and_not_a_hang():
    with pytest.raises(SimulationError, match="was killed"):
        list(map_in_processes(signal.raise_signal, [signal.SIGKILL] * 2, jobs=2))
