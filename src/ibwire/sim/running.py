"""Running a model, and writing its capture as it goes."""

import os
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Protocol

from ibwire.capture import Record, write_records
from ibwire.errors import SimulationError
from ibwire.sim.engine.simulation import NS, US, Simulation
from ibwire.sim.outcome import Outcome
from ibwire.sim.settings import Settings

_STEPS, _LONGEST_STEP = 100, 200 * US
# A run of seconds is one of few events, and takes longer steps.
_MOST_STEPS = 5000


class Model(Protocol):
    @property
    def settings(self) -> Settings: ...

    @property
    def simulation(self) -> Simulation: ...

    def outcome(self) -> Outcome:
        """After the run."""


def run(
    model: Model,
    capture: str | os.PathLike[str] | IO[bytes] | None = None,
    *,
    format: str | None = None,
    on_progress: Callable[[float], object] = lambda share: None,
) -> int:
    """Returns how many frames were written. The capture has no bearing on what happens."""
    if capture is not None and model.settings.needs_pcapng:
        format = _require_pcapng(capture, format)
    simulation, end = model.simulation, model.settings.duration_ns * NS
    step = max(min(end // _STEPS, _LONGEST_STEP), end // _MOST_STEPS)

    def records() -> Iterator[Record]:
        while simulation.now < end:
            simulation.records = None if capture is None else []
            simulation.run(min(simulation.now + step, end))
            on_progress(simulation.now / end)
            yield from simulation.records or ()

    return len(list(records())) if capture is None else write_records(capture, records(), format=format)


def _require_pcapng(capture: str | os.PathLike[str] | IO[bytes], format: str | None) -> str:
    """Return "pcapng", unless the name or the format asks for pcap."""
    name = os.fspath(capture) if isinstance(capture, str | os.PathLike) else ""
    if format == "pcap" or ".pcap" in PurePath(name.lower()).suffixes:
        raise SimulationError(f"{name or 'the capture'}: pcap cannot hold both Ethernet and InfiniBand; use .pcapng")
    return "pcapng"
