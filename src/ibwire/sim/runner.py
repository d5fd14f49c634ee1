"""Runs a model, and writes its capture as it goes."""

import os
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Protocol

from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.errors import SimulationError
from ibwire.sim.outcome import Outcome
from ibwire.sim.settings import Settings
from ibwire.sim.simulation import NS, US, Simulation

# A run advances in steps, after each of which it reports progress and writes its frames.
_MIN_STEPS, _PREFERRED_STEP = 100, 200 * US
# A run of several seconds has few events, so it takes longer steps.
_MAX_STEPS = 5000


class Model(Protocol):
    @property
    def settings(self) -> Settings: ...

    @property
    def simulation(self) -> Simulation: ...

    def build_outcome(self) -> Outcome:
        """Return the measurements, once the run has ended."""


def run(
    model: Model,
    capture: str | os.PathLike[str] | IO[bytes] | None = None,
    *,
    format: str | None = None,
    on_progress: Callable[[float], object] = lambda fraction: None,
) -> int:
    """Run a model to its end, and return the number of frames written. Capturing does not affect the results."""
    if capture is not None and model.settings.needs_pcapng:
        format = _require_pcapng(capture, format)
    simulation, end = model.simulation, model.settings.duration_ns * NS
    step = max(
        min(
            end  # A run advances in steps, after each of which it reports progress and writes its frames.
            // _MIN_STEPS,
            _PREFERRED_STEP,
        ),
        end // _MAX_STEPS,
    )

    def run_steps() -> Iterator[Record]:
        while simulation.now < end:
            simulation.records = None if capture is None else []
            simulation.run(min(simulation.now + step, end))
            on_progress(simulation.now / end)
            yield from simulation.records or ()

    return len(list(run_steps())) if capture is None else write_records(capture, run_steps(), format=format)


def _require_pcapng(capture: str | os.PathLike[str] | IO[bytes], format: str | None) -> str:
    """Return "pcapng", unless the name or the format asks for pcap."""
    name = os.fspath(capture) if isinstance(capture, str | os.PathLike) else ""
    if format == "pcap" or ".pcap" in PurePath(name.lower()).suffixes:
        raise SimulationError(f"{name or 'the capture'}: pcap cannot hold both Ethernet and InfiniBand; use .pcapng")
    return "pcapng"
