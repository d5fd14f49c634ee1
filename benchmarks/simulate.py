"""`ibwire simulate` against bare SimPy, and the time of `compare`: `python benchmarks/simulate.py`."""

import gc
import time
from collections.abc import Callable, Iterator
from itertools import pairwise

import simpy
from processes import IBWIRE, Job, in_folder, run

from ibwire.sim import runner
from ibwire.sim.network import Port
from ibwire.sim.scenarios import reservation

ROUNDS = 3


def relay_in_simpy(packets: int = 20_000, links: int = 5) -> int:
    """Relay packets through bare SimPy stores, with no flow control, routing or transport, and return the hops."""
    environment = simpy.Environment()
    stores = [simpy.Store(environment) for _ in range(links + 1)]

    def link(source: simpy.Store, sink: simpy.Store) -> Iterator[simpy.Event]:
        while True:
            packet = yield source.get()
            yield environment.timeout(1)
            sink.put(packet)

    for pair in pairwise(stores):
        environment.process(link(*pair))
    stores[0].items += range(packets)
    environment.run()
    return len(stores[-1].items) * links


def run_clusters(protocol: str) -> int:
    model = reservation.Model(reservation.Settings(protocol=protocol))
    runner.run(model)
    ports = (each for each in gc.get_objects() if isinstance(each, Port) and each.simulation is model.simulation)
    return sum(port.packets_sent for port in ports)


def measure_hop_rate(work: Callable[..., int], *arguments: str) -> float:
    start = time.process_time()
    return work(*arguments) / (time.process_time() - start)


def main() -> None:
    gc.set_threshold(100_000)  # as the command does
    jobs = {"bare SimPy": (relay_in_simpy,)} | {name: (run_clusters, name) for name in reservation.PROTOCOLS}
    rounds = [{name: measure_hop_rate(*job) for name, job in jobs.items()} for _ in range(ROUNDS)]
    best = {name: max(each[name] for each in rounds) for name in jobs}
    print("| Job | Packet-hops a second | Times bare SimPy's rate |\n|---|---|---|")
    for name, rate in best.items():
        print(f"| {name} | {rate:,.0f} | {rate / best['bare SimPy']:.2f} |")
    for jobs_option in ([], ["--jobs", "1"]):
        done = run(Job("compare", 0, [IBWIRE, "simulate", "compare", *jobs_option]))
        print("compare", *jobs_option, f"took {done.seconds:.0f} s and {done.megabytes:.0f} MB")


if __name__ == "__main__":
    in_folder(main)
