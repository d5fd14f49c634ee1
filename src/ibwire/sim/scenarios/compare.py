"""`ibwire simulate compare`: many runs of `reservation`, side by side."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar

from ibwire.errors import SimulationError
from ibwire.sim.crp import compute_cycle_time
from ibwire.sim.outcome import Curve, Outcome, Plot, Table
from ibwire.sim.runner import run
from ibwire.sim.scenarios import clusters, reservation
from ibwire.sim.scenarios.clusters import PROTOCOLS, TRAFFIC_PATTERNS
from ibwire.sim.scenarios.reservation import LATENCY_NOTE, LOAD, THROUGHPUT_NOTE, ClassRow, TransientRow
from ibwire.sim.settings import DURATION, list_of, one_of, setting
from ibwire.units import format_duration

# With more hosts than this, a sweep of the loads takes many minutes.
_MAX_HOSTS_TO_SWEEP = 100
# Lossless is last, so that the others keep their colours in the plot that omits it.
_PLOT_ORDER = ("reservation", "ecn", "lossless")

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, kw_only=True)
class Settings(clusters.Settings):
    """Plain lossless flow control, ECN and reservation, under the same traffic.

    It sweeps the load of uniform and of combined traffic, and runs a transient, in which adversarial traffic
    sets in beside benign. It writes no capture; for that, repeat one of its runs with `reservation`.

    \b
    Examples:
      ibwire simulate compare --html compare.html
      ibwire simulate compare --nodes 64 --traffic transient --duration 1ms
    """

    duration_ns: int = setting(DURATION, "800us", "How long the transient is simulated.")
    load: float = setting(LOAD, "50%", "Each host's load in the transient, as a share of its link rate.")
    sweep_duration_ns: int = setting(DURATION, "200us", "How long each load of a sweep is simulated.")
    sweep_loads: tuple[float, ...] = setting(list_of(LOAD, 50), "10%,20%,35%,55%", "The loads of a sweep.")
    traffic: tuple[str, ...] | None = setting(
        list_of(one_of(*TRAFFIC_PATTERNS), len(TRAFFIC_PATTERNS)),
        None,
        f"The patterns to run. By default all three, but above {_MAX_HOSTS_TO_SWEEP} hosts only the transient.",
    )

    def plan_runs(self) -> Iterator[reservation.Settings]:
        shared = {each.name: getattr(self, each.name) for each in fields(clusters.Settings)}
        default = TRAFFIC_PATTERNS if self.clusters * self.nodes <= _MAX_HOSTS_TO_SWEEP else ["transient"]
        for traffic in (each for each in TRAFFIC_PATTERNS if each in (self.traffic or default)):
            is_swept = traffic != "transient"
            shared["duration_ns"] = self.sweep_duration_ns if is_swept else self.duration_ns
            for protocol in PROTOCOLS:
                for load in sorted(set(self.sweep_loads)) if is_swept else [self.load]:
                    yield reservation.Settings(**shared, protocol=protocol, traffic=traffic, load=load)


class _RunResult(NamedTuple):
    settings: reservation.Settings
    classes: list[ClassRow]
    transient: list[TransientRow]
    # The latency of the first class, which in a transient is the benign one.
    latency: Curve
    throughputs: list[Curve]


def _run_one(settings: reservation.Settings) -> _RunResult:
    model, name = reservation.Model(settings), settings.protocol
    run(model)
    throughputs = [each.build_throughput_curve(f"{name}, {each.name}") for each in model.classes]
    latency = model.classes[0].build_latency_curve(name)
    return _RunResult(settings, model.build_class_rows(), model.build_transient_rows(), latency, throughputs)


def _estimate_cost(settings: reservation.Settings) -> float:
    return settings.duration_ns * settings.load


def compare(settings: Settings, jobs: int | None, on_progress: Callable[[float], object]) -> Outcome:
    """Run every protocol under every chosen traffic pattern and load, and return the results side by side."""
    runs, done = list(settings.plan_runs()), {}
    # Start the longest runs first, so that none is left running alone at the end.
    for result in map_in_processes(_run_one, sorted(runs, key=_estimate_cost, reverse=True), jobs):
        done[result.settings] = result
        on_progress(sum(map(_estimate_cost, done)) / sum(map(_estimate_cost, runs)))
    results = {traffic: [done[each] for each in runs if each.traffic == traffic] for traffic in TRAFFIC_PATTERNS}
    rows = {traffic: [row for result in results[traffic] for row in result.classes] for traffic in TRAFFIC_PATTERNS}
    transient = [row for result in results["transient"] for row in result.transient]
    return Outcome(
        [
            _describe_network(settings),
            *[_describe_overload(settings)] * bool(transient),
            *map(_describe_transient, transient),
        ],
        [
            Table("uniform", "Uniform traffic", rows["uniform"]),
            Table("combined", "Combined traffic", sorted(rows["combined"], key=lambda row: row.traffic != "benign")),
            Table("classes", "The second half of the transient", rows["transient"]),
            Table("transient", "Benign latency in the transient", transient),
        ],
        [
            *_plot_load_sweeps(rows["uniform"]),
            *_plot_load_sweeps(rows["combined"]),
            *_plot_transients(results["transient"]),
        ],
    )


def _describe_network(settings: Settings) -> str:
    cycle_ns = compute_cycle_time(settings.cable) / 1000
    return (
        f"{settings.clusters} clusters of {settings.nodes} hosts. A cycle is {cycle_ns:.4g} ns. "
        "Load and throughput are shares of a host's link, and are measured in the second half of each run."
    )


def _describe_overload(settings: Settings) -> str:
    times = settings.nodes // 2 * settings.load / (settings.channels * (settings.clusters - 1))
    return (
        f"In the transient, adversarial hosts offer {times:.2g} times what the channels carry. The more that is, the "
        "longer ECN takes to hold them back; --nodes raises it."
    )


def _describe_transient(row: TransientRow) -> str:
    if row.latency_before_ns is None or row.latency_peak_ns is None:
        return f"{row.protocol}: the transient is too short to show a change in benign latency."
    if row.settled_after_ns is None:
        end = "did not settle"
    else:
        end = f"settled after {format_duration(row.settled_after_ns)}" if row.settled_after_ns else "never doubled"
    return (
        f"{row.protocol}: when adversarial traffic set in, benign latency went from "
        f"{format_duration(row.latency_before_ns)} to at most {format_duration(row.latency_peak_ns)}, and {end}."
    )


def _plot_load_sweeps(rows: Sequence[ClassRow]) -> Iterator[Plot]:
    def build_curves(traffic: str, value: Callable[[ClassRow], Any]) -> Iterator[Curve]:
        for protocol in _PLOT_ORDER:
            selected = [
                row for row in rows if (row.protocol, row.traffic) == (protocol, traffic) and value(row) is not None
            ]
            yield Curve(protocol, [row.load for row in selected], list(map(value, selected)))

    note = f"{LATENCY_NOTE} Only those that arrived count, so past saturation it is too low."
    for traffic in dict.fromkeys(row.traffic for row in rows):
        latencies = build_curves(traffic, lambda row: row.latency_mean_ns)
        throughputs = build_curves(traffic, lambda row: row.throughput)
        yield Plot(f"Latency of {traffic} traffic", note, "ns", list(latencies), "load")
        yield Plot(f"Throughput of {traffic} traffic", THROUGHPUT_NOTE, "share", list(throughputs), "load")


def _plot_transients(results: Sequence[_RunResult]) -> Iterator[Plot]:
    if results:
        results = sorted(results, key=lambda result: _PLOT_ORDER.index(result.settings.protocol))
        latencies = [result.latency for result in results]
        yield Plot("Benign latency in the transient", LATENCY_NOTE, "ns", latencies)
        yield Plot("The same, of ECN and reservation alone", "", "ns", latencies[:-1])
        throughputs = [curve for result in results for curve in result.throughputs]
        yield Plot("Throughput in the transient", THROUGHPUT_NOTE, "share", throughputs)


def map_in_processes(function: Callable[[T], R], items: Sequence[T], jobs: int | None) -> Iterator[R]:
    """Yield `function(item)` for each item in order of completion, using `jobs` processes: by default, one per core."""
    if (jobs := min(jobs or _count_cores(), len(items))) <= 1:
        yield from map(function, items)
        return
    other_children = set(multiprocessing.active_children())
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _init_worker, gc.get_threshold()) as pool:
        try:
            for done in as_completed([pool.submit(function, item) for item in items]):
                yield done.result()
        except BrokenExecutor:
            raise SimulationError("a run's process was killed, perhaps for lack of memory: try --jobs 1") from None
        except BaseException:
            # Otherwise Ctrl-C would wait for the runs under way.
            for worker in set(multiprocessing.active_children()) - other_children:
                worker.terminate()
            raise


def _init_worker(*gc_threshold: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(*gc_threshold)


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
