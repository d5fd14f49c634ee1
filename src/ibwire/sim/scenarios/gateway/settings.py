"""The options of `simulate gateway`, including the syntax of `--fault`."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ibwire.sim import settings
from ibwire.sim.network import ETHERNET_FRAMING, INFINIBAND_FRAMING, Cable
from ibwire.sim.scenarios.gateway.addresses import HOST_HASHES, MAX_APPLIANCES, MAX_HOSTS, MAX_P_KEYS, Partition
from ibwire.sim.settings import (
    DISTANCE,
    RATE,
    ValueType,
    duration_range,
    int_range,
    list_of,
    one_of,
    require,
    setting,
    size_range,
)
from ibwire.values import PKey

_NO_FAULT = "none"
_PRIORITY = int_range("0", "255")
_TIME = duration_range("0", "600s")
_LINK_FAULT = re.compile(r"([^:]+):(fail|restore):gw([1-9])(?:/((?:ib|eth)[1-8]))?")
_PRIORITY_FAULT = re.compile(r"([^:]+):(priority):gw([1-9])=(.+)")
_DEFAULT_PRIORITY = 100
_MAX_PINGS, _MAX_FAULTS = 60_000, 200
# The bytes that a ping takes on either link besides its data, rounded up.
_PING_OVERHEAD = 100


class Fault(NamedTuple):
    """One parsed `--fault`: a failure, a restoration or a change of priority."""

    time_ns: int
    action: str
    appliance: int
    # Such as "ib3"; None is the whole appliance.
    port: str | None = None
    priority: int | None = None

    @property
    def place(self) -> str:
        return f"gw{self.appliance}" + (f"/{self.port}" if self.port else "")


def parse_fault(text: str) -> Fault:
    if match := _LINK_FAULT.fullmatch(text):
        return Fault(_TIME.parse(match[1]), match[2], int(match[3]), port=match[4])
    if match := _PRIORITY_FAULT.fullmatch(text):
        return Fault(_TIME.parse(match[1]), match[2], int(match[3]), priority=_PRIORITY.parse(match[4]))
    raise ValueError(
        f"{text!r} is not a fault; write it like 2s:fail:gw1, 2s:fail:gw1/ib3, 5s:restore:gw1/eth8 or "
        "5s:priority:gw2=0, with a port from 1 to 8"
    )


def _validate_fault(text: str) -> str:
    """Return a valid `--fault` as text. The settings keep the text, so that a run can be repeated from its JSON."""
    if (spec := text.strip().lower()) != _NO_FAULT:
        parse_fault(spec)
    return spec


_FAULT = ValueType("FAULT", _validate_fault)


@dataclass(frozen=True, kw_only=True)
class Settings(settings.Settings):
    """An InfiniBand-to-Ethernet gateway that fails over.

    Hosts ping a server through a domain of appliances, modelled on NVIDIA's Skyway. Unless --fault says otherwise, a
    port fails at 2 s and the master at 4 s. The keepalives are in a format of ibwire's own: read them with
    --plugin ibwire.sim.headers.

    \b
    Examples:
      ibwire simulate gateway -o out.pcapng
      ibwire simulate gateway --fault 1s:fail:gw1 --fault 6s:restore:gw1
      ibwire simulate gateway --hosts 64 --spread modulo --fault none
    """

    needs_pcapng = True

    duration_ns: int = setting(duration_range("1s", "600s"), "10s", "How long to simulate.")
    appliances: int = setting(
        int_range("1", str(MAX_APPLIANCES)), "2", "How many: gw1, gw2 and so on, of 8 adapters each."
    )
    priorities: tuple[int, ...] = setting(
        list_of(_PRIORITY, MAX_APPLIANCES),
        str(_DEFAULT_PRIORITY),
        f"The priorities of gw1, gw2 and so on; any others have {_DEFAULT_PRIORITY}. "
        "The highest is elected master, and 0 never is.",
    )
    keepalive_interval_ns: int = setting(duration_range("100ms", "60s"), "1s", "The time between keepalives.")
    keepalive_timeout_ns: int = setting(
        duration_range("200ms", "600s"), "3s", "An appliance is dead after this silence."
    )
    spread: str = setting(
        one_of(*HOST_HASHES),
        "hash",
        "Choose a virtual function by a hash of the host's IP address, or by its last byte.",
    )
    p_keys: tuple[int, ...] = setting(
        list_of(int_range("1", "0xffff"), MAX_P_KEYS),
        "0x7fff",
        "Partitions, each an IPv4 subnet. Hosts join them in turn.",
    )
    hosts: int = setting(int_range("1", str(MAX_HOSTS)), "16", "How many InfiniBand hosts.")
    ping_interval_ns: int = setting(duration_range("100us", "60s"), "200ms", "The load: each host pings this often.")
    ping_size_bytes: int = setting(size_range("0", "1472"), "56", "The size of a ping's data.")
    link_rate: int = setting(RATE, "200G", "The rate of each link.")
    distance_metres: float = setting(DISTANCE, "10m", "The length of each cable.")
    fault: tuple[str, ...] = setting(
        _FAULT,
        None,
        "TIME:fail:PART or TIME:restore:PART, with a PART such as gw1, gw1/ib3 or gw1/eth3; TIME:priority:gw1=N, "
        "where 0 resigns; or none. Repeat it for more.",
        repeats=True,
    )

    def __post_init__(self) -> None:
        require(
            len(self.priorities) <= self.appliances,
            f"--priorities has {len(self.priorities)} values, and --appliances is {self.appliances}",
        )
        require(
            self.keepalive_timeout_ns >= 2 * self.keepalive_interval_ns,
            "--keepalive-timeout is less than twice --keepalive-interval",
        )
        self._check_p_keys()
        self._check_load()
        self._check_faults()

    def _check_p_keys(self) -> None:
        keys = [each.p_key for each in self.partitions]
        require(all(key.is_valid for key in keys), "--p-keys has 0x8000, which is not a valid partition")
        for key in keys:
            require(keys.count(key) == 1, f"--p-keys has partition {key.partition:#x} twice")

    def _check_load(self) -> None:
        pings = self.hosts * self.duration_ns // self.ping_interval_ns
        require(
            pings <= _MAX_PINGS,
            f"that is {pings:,} pings, and the limit is {_MAX_PINGS:,}: "
            "lower --hosts or --duration, or raise --ping-interval",
        )
        # This model's queues are unbounded, so the load must be too low to build them up.
        bit_rate = self.hosts * (self.ping_size_bytes + _PING_OVERHEAD) * 8 * 10**9 // self.ping_interval_ns
        require(
            2 * bit_rate <= self.link_rate,
            "the pings would take more than half of --link-rate: "
            "lower --hosts or --ping-size, or raise --ping-interval",
        )

    def _check_faults(self) -> None:
        require(len(self.fault) <= _MAX_FAULTS, f"--fault is given more than {_MAX_FAULTS} times")
        if _NO_FAULT in self.fault:
            require(set(self.fault) == {_NO_FAULT}, f"--fault {_NO_FAULT} cannot be combined with another --fault")
            return
        for spec in self.fault:
            fault = parse_fault(spec)
            require(
                fault.appliance <= self.appliances,
                f"--fault {spec} names gw{fault.appliance}, and --appliances is {self.appliances}",
            )
            require(fault.time_ns < self.duration_ns, f"--fault {spec} is past the end of --duration")

    def get_priority(self, appliance: int) -> int:
        return self.priorities[appliance - 1] if appliance <= len(self.priorities) else _DEFAULT_PRIORITY

    @property
    def partitions(self) -> list[Partition]:
        return [Partition(at, PKey(key).full()) for at, key in enumerate(self.p_keys)]

    @property
    def infiniband_cable(self) -> Cable:
        return Cable(self.link_rate, self.distance_metres, INFINIBAND_FRAMING)

    @property
    def ethernet_cable(self) -> Cable:
        return Cable(self.link_rate, self.distance_metres, ETHERNET_FRAMING)

    @property
    def fault_schedule(self) -> list[Fault]:
        """The faults in order of time: those of `--fault`, or else the default ones."""
        if self.fault:
            return sorted(
                (parse_fault(each) for each in self.fault if each != _NO_FAULT), key=lambda each: each.time_ns
            )
        master = max(range(1, self.appliances + 1), key=lambda each: (self.get_priority(each), each))
        defaults = [Fault(2 * 10**9, "fail", 1, "ib1"), Fault(4 * 10**9, "fail", master)]
        # A single appliance has no backup to fail over to.
        return [each for each in defaults[: self.appliances] if each.time_ns < self.duration_ns]
