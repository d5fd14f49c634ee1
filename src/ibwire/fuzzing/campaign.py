"""A fuzzing run: it draws cases, gives them to a target, and groups and shrinks the failures."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Any, NamedTuple

from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import FrameField, NamedValue
from ibwire.codec.forms import Address, Octets, Unsigned, UnsignedArray
from ibwire.errors import EncodeError, TargetError, UnknownNameError
from ibwire.fuzzing.cases import Case, ChoiceRecord, Choices, RandomChoices, shrink
from ibwire.fuzzing.device import Device
from ibwire.fuzzing.plans import Plan, is_well_formed
from ibwire.fuzzing.targets import Fault, Outcome, Target, mask_numbers

# Stops a run whose target fails on every case, each time with another message.
MAX_FAILURES = 50
_MAX_SHRINK_ATTEMPTS = 2000
_MAX_EMPTY_DRAWS = 5000
_MIN_TIMEOUT_SECONDS = 0.05
# Once a hang is known, a case first gets this many times the mean time of a passing case.
_TIMEOUT_TO_MEAN_RATIO = 30


class Budget(NamedTuple):
    """The limits of a run, in cases and in seconds. None is no limit."""

    cases: int | None = None
    seconds: float | None = None


@dataclass
class Failure:
    """One distinct bug in the target, with the simplest case that shows it and the number of cases that did."""

    fault: Fault
    case: Case
    count: int = 1
    # False if the case did not fail when it was given again, as when the target keeps state.
    repeats: bool = True


@dataclass
class Report:
    """What a fuzzing run covered, and the failures that it found."""

    # None in a replay.
    seed: int | None
    cases: int = 0
    rejected: int = 0
    compared: int = 0
    opcodes: Counter[int] = field(default_factory=Counter)
    headers: Counter[str] = field(default_factory=Counter)
    mutators: Counter[str] = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)

    def count_case(self, case: Case) -> None:
        self.cases += 1
        self.mutators[case.mutator] += 1
        for packet in case.packets:
            self.headers.update(header._spec.name for header in packet.headers)
            self.opcodes.update(map(int, packet.all("bth.opcode")))


def generate_cases(plan: Plan, report: Report, budget: Budget) -> Iterator[tuple[Case, ChoiceRecord]]:
    """Yield cases and their choices until the budget ends. The same seed gives the same cases in the same order."""
    random, deadline, empty_draws = Random(report.seed), time.monotonic() + (budget.seconds or float("inf")), count()
    while report.cases != budget.cases and time.monotonic() < deadline:
        choices = RandomChoices(random)
        if case := plan(choices):
            report.count_case(case)
            yield case, choices.record
        elif not report.cases and next(empty_draws) == _MAX_EMPTY_DRAWS:
            raise EncodeError("none of the mutators that were asked for applies to these packets")


class Campaign:
    """A run of cases against one target, with the results added to `report`. `timeout` is in seconds per case.

    If `is_strict`, the target also fails by accepting what `device` must refuse, or refusing what it must accept.
    """

    def __init__(self, target: Target, report: Report, timeout: float, device: Device, *, is_strict: bool) -> None:
        self._device, self._is_strict = device, is_strict
        self._target, self._report, self._timeout = target, report, timeout
        self._failures: dict[tuple[str, str], Failure] = {}
        self._passed_seconds, self._passed_count = 0.0, 0

    def run(self, plan: Plan, budget: Budget) -> None:
        for case, record in generate_cases(plan, self._report, budget):
            for failure in self._test_case(case):
                self._shrink(failure, plan, record)
            if len(self._failures) >= MAX_FAILURES:
                return

    def replay(self, cases: Iterable[Case]) -> None:
        """Give the cases, in order, to a fresh target."""
        self._restart()
        for case in cases:
            self._report.count_case(case)
            self._test_case(case)

    def _restart(self) -> None:
        self._target.restart()
        if self._target.can_reset:
            self._device.reset()

    def _test_case(self, case: Case) -> list[Failure]:
        """Give a case to the target, and return the failures that were not seen before."""
        new = []
        for fault in self._find_faults(case, is_counted=True):
            if known := self._failures.get(fault[:2]):
                known.count += 1
            else:
                new.append(self._failures.setdefault(fault[:2], Failure(fault, case)))
        self._report.failures += new
        return new

    def _find_faults(self, case: Case, *, is_counted: bool = False, full_timeout: bool = False) -> list[Fault]:
        # Waiting the full timeout for a known hang would take most of the run, so try a shorter one first.
        hangs = {key for key in self._failures if key[0] == "hang"}
        timeout = self._timeout
        # A case that has a running PSN cannot be given twice.
        if hangs and self._passed_count and not full_timeout and self._device.psn is None:
            mean_seconds = self._passed_seconds / self._passed_count
            timeout = min(timeout, max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_TO_MEAN_RATIO * mean_seconds))
        start = time.monotonic()
        outcome = self._target.run(case, timeout)
        fault, fields, is_rejected, _ = outcome
        if not fault:
            self._passed_seconds += time.monotonic() - start
            self._passed_count += 1
        elif fault.kind == "hang" and timeout < self._timeout and fault[:2] not in hangs:
            return self._find_faults(case, is_counted=is_counted, full_timeout=True)
        self._report.rejected += is_counted and is_rejected
        self._report.compared += is_counted and bool(fields)
        if not fault and self._is_strict:
            fault = _judge_outcome(case, outcome, self._device)
        if self._device.psn is not None and fault:
            self._restart()  # since its next PSN is now unknown
        elif not is_rejected:
            self._device.receive(case)
        faults = [fault] if fault else []
        if fields is not None and isinstance(case.packet, DecodedPacket):
            faults += _compare_fields(case.packet, fields)
        return faults

    def _shrink(self, failure: Failure, plan: Plan, record: ChoiceRecord) -> None:
        key, attempts = failure.fault[:2], count()

        def reproduce(case: Case, *, full_timeout: bool = False) -> Fault | None:
            faults = self._find_faults(case, full_timeout=full_timeout)
            return next((fault for fault in faults if fault[:2] == key), None)

        def attempt(candidate: ChoiceRecord) -> ChoiceRecord | None:
            choices = Choices(candidate)
            case = plan(choices) if next(attempts) < _MAX_SHRINK_ATTEMPTS else None
            return choices.record if case and reproduce(case) else None

        # Use a fresh process, so that the saved case fails without the cases before it.
        self._restart()
        # Drawn again, since its PSN may have changed.
        if not (again := plan(Choices(record))) or not reproduce(again):
            failure.repeats = False
            return
        failure.case, record = again, shrink(record, attempt)
        self._restart()
        simplest = plan(Choices(record))
        if simplest and (fault := reproduce(simplest, full_timeout=True)):
            failure.case, failure.fault = simplest, fault


def _judge_outcome(case: Case, outcome: Outcome, device: Device) -> Fault | None:
    """Return a fault if a target accepted a bad packet, or refused a good one."""
    assert isinstance(case.packet, DecodedPacket)
    if not outcome.is_rejected:
        code = device.find_error(case.packet)
        return Fault("accepted", code, "the target accepted a packet that it must refuse") if code else None
    if device.expect(case) != "accept":
        return None
    return Fault("refused", mask_numbers(outcome.reason), f"the target refused a good packet with {outcome.reason}")


def _compare_fields(packet: DecodedPacket, fields: Any) -> Iterator[Fault]:
    """Yield a fault for each field that the target reads differently. None means absent; omitted fields are skipped."""
    if not isinstance(fields, dict):
        raise TargetError(f"to be compared, a target must give a dict of fields by name, or None; not {fields!r:.60}")
    # The same difference is a separate bug on a well-formed packet and on a malformed one.
    is_valid = is_well_formed(packet)
    for name, value in fields.items():
        entry, expected = _look_up_field(name), packet[name]
        value = _normalize_value(entry, value)
        if value != expected:
            shown = ["absent" if each is None else _format_value(entry, each) for each in (value, expected)]
            place = name if is_valid else f"{name}, in a malformed packet"
            yield Fault("difference", place, f"the target has {shown[0]}, and ibwire {shown[1]}")


def _look_up_field(name: str) -> NamedValue:
    try:
        entry = registry.lookup(name)[0]
    except UnknownNameError as error:
        raise TargetError(f"in the target's fields, {error}") from None
    if not isinstance(entry, NamedValue) or isinstance(entry, FrameField):
        raise TargetError(f"in the target's fields, {name} is no field of a packet")
    return entry


def _normalize_value(entry: NamedValue, value: Any) -> Any:
    """Convert a target's value to ibwire's type, since JSON has no bytes and an address has many spellings."""
    with suppress(TypeError, ValueError):
        match entry.form, value:
            case Unsigned(), str():
                return entry.names[value] if value in entry.names else int(value, 0)
            case Octets(), str() | bytes():
                data = value if isinstance(value, bytes) else bytes.fromhex(value.replace(":", ""))
                return data or (None if entry.attribute == "data" else data)
            case Address() | UnsignedArray(), _ if value is not None:
                return entry.form.value(entry.form.raw(value))
    return value


def _format_value(entry: NamedValue, value: Any) -> str:
    with suppress(TypeError, ValueError, AttributeError):
        value = entry.text(value)
    return f"{value!s:.48}" + "…" * (len(str(value)) > 48)
