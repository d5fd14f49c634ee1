"""A run: draws cases, gives them to a target, and groups and shrinks what fails."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket
from ibwire.errors import EncodeError
from ibwire.fuzzing.cases import Case
from ibwire.fuzzing.choices import Choices, RandomChoices
from ibwire.fuzzing.comparison import differences
from ibwire.fuzzing.plans import Plan
from ibwire.fuzzing.shrinking import Record, shrink
from ibwire.fuzzing.targets import Fault, Target

# A target that fails everywhere, each time in other words, must not be shrunk for ever.
MAX_FAILURES = 50
_MAX_ATTEMPTS = 2000
_MAX_MISSES = 5000
_SHORTEST_TIMEOUT = 0.05
_PATIENCE = 30


class Budget(NamedTuple):
    cases: int | None = None
    seconds: float | None = None


@dataclass
class Failure:
    fault: Fault
    # The simplest case that shows it.
    case: Case
    count: int = 1
    # False if the case did not fail when it was given again, as when the target keeps state.
    repeats: bool = True


@dataclass
class Report:
    # None in a replay.
    seed: int | None
    cases: int = 0
    rejected: int = 0
    compared: int = 0
    opcodes: Counter[int] = field(default_factory=Counter)
    headers: Counter[str] = field(default_factory=Counter)
    mutators: Counter[str] = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)

    def cover(self, case: Case) -> None:
        self.cases += 1
        self.mutators[case.mutator] += 1
        for packet in case.packets:
            self.headers.update(header._spec.name for header in packet.headers)
            self.opcodes.update(map(int, packet.all("bth.opcode")))


def drawn(plan: Plan, report: Report, budget: Budget) -> Iterator[tuple[Case, Record]]:
    """The same seed gives the same cases, in the same order."""
    random, deadline, misses = Random(report.seed), time.monotonic() + (budget.seconds or float("inf")), count()
    while report.cases != budget.cases and time.monotonic() < deadline:
        choices = RandomChoices(random)
        if case := plan(choices):
            report.cover(case)
            yield case, choices.made
        elif not report.cases and next(misses) == _MAX_MISSES:
            raise EncodeError("none of the mutators that were asked for applies to these packets")


class Campaign:
    def __init__(self, target: Target, report: Report, timeout: float) -> None:
        self._target, self._report, self._timeout = target, report, timeout
        self._failures: dict[tuple[str, str], Failure] = {}
        # The time that the target took over the cases that it passed, and their number.
        self._seconds, self._passed = 0.0, 0

    def run(self, plan: Plan, budget: Budget) -> None:
        for case, record in drawn(plan, self._report, budget):
            for failure in self._judge(case):
                self._shrink(failure, plan, record)
            if len(self._failures) >= MAX_FAILURES:
                return

    def replay(self, cases: Iterable[Case]) -> None:
        for case in cases:
            self._report.cover(case)
            self._judge(case)

    def _judge(self, case: Case) -> list[Failure]:
        """Give a case to the target. Returns the failures that are new."""
        new = []
        for fault in self._faults(case, is_counted=True):
            if known := self._failures.get(fault[:2]):
                known.count += 1
            else:
                new.append(self._failures.setdefault(fault[:2], Failure(fault, case)))
        self._report.failures += new
        return new

    def _faults(self, case: Case, *, is_counted: bool = False, is_patient: bool = False) -> list[Fault]:
        # Waiting out a hang that is already known would take most of the run, so then wait less at first.
        hangs = {key for key in self._failures if key[0] == "hang"}
        timeout = self._timeout
        if hangs and self._passed and not is_patient:
            timeout = min(timeout, max(_SHORTEST_TIMEOUT, _PATIENCE * self._seconds / self._passed))
        start = time.monotonic()
        fault, fields, is_rejected = self._target.run(case, timeout)
        if not fault:
            self._seconds, self._passed = self._seconds + time.monotonic() - start, self._passed + 1
        elif fault.kind == "hang" and timeout < self._timeout and fault[:2] not in hangs:
            return self._faults(case, is_counted=is_counted, is_patient=True)
        self._report.rejected += is_counted and is_rejected
        self._report.compared += is_counted and bool(fields)
        if fields is not None and isinstance(case.packet, DecodedPacket):
            return list(differences(case.packet, fields))
        return [fault] if fault else []

    def _shrink(self, failure: Failure, plan: Plan, record: Record) -> None:
        key, attempts = failure.fault[:2], count()

        def again(case: Case, *, is_patient: bool = False) -> Fault | None:
            return next((fault for fault in self._faults(case, is_patient=is_patient) if fault[:2] == key), None)

        def attempt(candidate: Record) -> Record | None:
            choices = Choices(candidate)
            case = plan(choices) if next(attempts) < _MAX_ATTEMPTS else None
            return choices.made if case and again(case) else None

        # A fresh process, so that what is saved fails by itself.
        self._target.restart()
        if not again(failure.case):
            failure.repeats = False
            return
        simplest = plan(Choices(shrink(record, attempt)))
        self._target.restart()
        if simplest and (fault := again(simplest, is_patient=True)):
            failure.case, failure.fault = simplest, fault
