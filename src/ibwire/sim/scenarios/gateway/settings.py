"""The options of `simulate gateway`."""

from dataclasses import dataclass

from ibwire.sim import settings
from ibwire.sim.engine.ports import ETHERNET_FRAMING, INFINIBAND_FRAMING, Cable
from ibwire.sim.scenarios.gateway.addresses import MOST_APPLIANCES, MOST_HOSTS, MOST_P_KEYS, Partition
from ibwire.sim.scenarios.gateway.faults import FAULT, NONE, PRIORITY, Fault, parse_fault
from ibwire.sim.scenarios.gateway.spreading import SPREADS
from ibwire.sim.settings import DISTANCE, RATE, duration, number, one_of, require, setting, several, size
from ibwire.values import PKey

_DEFAULT_PRIORITY = 100
_MOST_PINGS, _MOST_FAULTS = 60_000, 200
# What a ping takes on either link besides its data, rounded up.
_PING_OVERHEAD = 100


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

    duration_ns: int = setting(duration("1s", "600s"), "10s", "How long to simulate.")
    appliances: int = setting(number("1", str(MOST_APPLIANCES)), "2", "Named gw1, gw2 and so on. Each has 8 adapters.")
    priorities: tuple[int, ...] = setting(
        several(PRIORITY, MOST_APPLIANCES),
        str(_DEFAULT_PRIORITY),
        f"Of gw1, gw2 and so on; any further have {_DEFAULT_PRIORITY}. The highest is elected master, and 0 never.",
    )
    keepalive_interval_ns: int = setting(duration("100ms", "60s"), "1s", "The time between keepalives.")
    keepalive_timeout_ns: int = setting(duration("200ms", "600s"), "3s", "An appliance is dead after this silence.")
    spread: str = setting(
        one_of(*SPREADS), "hash", "Choose a virtual function by a hash of the host's IP address, or by its last byte."
    )
    p_keys: tuple[int, ...] = setting(
        several(number("1", "0xffff"), MOST_P_KEYS), "0x7fff", "Each has an IPv4 subnet. The hosts join them in turn."
    )
    hosts: int = setting(number("1", str(MOST_HOSTS)), "16", "InfiniBand hosts.")
    ping_interval_ns: int = setting(duration("100us", "60s"), "200ms", "The load: each host pings this often.")
    ping_size_bytes: int = setting(size("0", "1472"), "56", "The data in a ping.")
    link_rate: int = setting(RATE, "200G", "The rate of each link.")
    distance_metres: float = setting(DISTANCE, "10m", "The length of each cable.")
    fault: tuple[str, ...] = setting(
        FAULT,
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
        require(all(key.is_valid for key in keys), "--p-keys has 0x8000, which is no partition")
        for key in keys:
            require(keys.count(key) == 1, f"--p-keys has partition {key.partition:#x} twice")

    def _check_load(self) -> None:
        pings = self.hosts * self.duration_ns // self.ping_interval_ns
        require(
            pings <= _MOST_PINGS,
            f"that is {pings:,} pings, and there may be {_MOST_PINGS:,}: "
            "lower --hosts or --duration, or raise --ping-interval",
        )
        # Queues have no end here, so none may grow.
        bits_a_second = self.hosts * (self.ping_size_bytes + _PING_OVERHEAD) * 8 * 10**9 // self.ping_interval_ns
        require(
            2 * bits_a_second <= self.link_rate,
            "the pings would take more than half of --link-rate: "
            "lower --hosts or --ping-size, or raise --ping-interval",
        )

    def _check_faults(self) -> None:
        require(len(self.fault) <= _MOST_FAULTS, f"--fault is given more than {_MOST_FAULTS} times")
        if NONE in self.fault:
            require(set(self.fault) == {NONE}, f"--fault {NONE} goes with no other --fault")
            return
        for words in self.fault:
            fault = parse_fault(words)
            require(
                fault.appliance <= self.appliances,
                f"--fault {words} names gw{fault.appliance}, and --appliances is {self.appliances}",
            )
            require(fault.time_ns < self.duration_ns, f"--fault {words} is past the end of --duration")

    def priority_of(self, appliance: int) -> int:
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
    def script(self) -> list[Fault]:
        """The faults in order of time."""
        if self.fault:
            return sorted((parse_fault(each) for each in self.fault if each != NONE), key=lambda each: each.time_ns)
        master = max(range(1, self.appliances + 1), key=lambda each: (self.priority_of(each), each))
        story = [Fault(2 * 10**9, "fail", 1, "ib1"), Fault(4 * 10**9, "fail", master)]
        # A lone appliance has nobody to fail over to.
        return [each for each in story[: self.appliances] if each.time_ns < self.duration_ns]
