"""The codes that several attributes use, and what they mean."""

from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from itertools import groupby
from typing import Any

from ibwire.codec.fields import ServiceId
from ibwire.declare import Host, Key
from ibwire.headers.extensions import Q_KEYS
from ibwire.headers.operations import MTUS
from ibwire.headers.transport import P_KEYS, explain_p_key
from ibwire.units import format_duration


class ManagementClass(IntEnum):
    SUBNET = 0x01
    ADMINISTRATION = 0x03
    PERFORMANCE = 0x04
    BASEBOARD = 0x05
    DEVICE = 0x06
    CM = 0x07
    SNMP = 0x08
    CONGESTION = 0x21
    SUBNET_DIRECTED = 0x81


SMP_CLASSES = (ManagementClass.SUBNET, ManagementClass.SUBNET_DIRECTED)
# These vendor classes have an RMPP header and an OUI.
VENDOR_CLASSES = range(0x30, 0x50)
RESPONSE_BIT = 0x80


class Method(IntEnum):
    GET = 0x01
    SET = 0x02
    SEND = 0x03
    TRAP = 0x05
    REPORT = 0x06
    TRAP_REPRESS = 0x07
    GET_TABLE = 0x12
    GET_TRACE_TABLE = 0x13
    GET_MULTI = 0x14
    DELETE = 0x15
    GET_RESP = 0x81
    REPORT_RESP = 0x86
    GET_TABLE_RESP = 0x92
    GET_MULTI_RESP = 0x94
    DELETE_RESP = 0x95


class NodeType(IntEnum):
    ADAPTER = 1
    SWITCH = 2
    ROUTER = 3


class Selector(IntEnum):
    GREATER_THAN = 0
    LESS_THAN = 1
    EXACTLY = 2
    BEST = 3


# The data rate in Gb/s that each code stands for. Codes were assigned as rates appeared, so are not sorted.
RATES = dict(
    enumerate(
        (2.5, 10, 30, 5, 20, 40, 60, 80, 120, 14, 56, 112, 168, 25, 100, 200, 300, 28, 50, 400, 600, 800, 1200), 2
    )
)
MTU_BYTES = dict(enumerate(MTUS, 1))


def decode_timeout_ns(exponent: int) -> int:
    """Return the time that a timeout field stands for: 4.096 µs times 2 to its power."""
    return 4096 << exponent


def format_camel_case(code: int | None) -> str:
    """Return an enum member as the specification spells it: `GetResp`."""
    return code.name.title().replace("_", "") if isinstance(code, IntEnum) else f"{code or 0:#x}"


def format_lower_case(code: int) -> str:
    return code.name.lower().replace("_", " ") if isinstance(code, IntEnum) else str(code)


def explain_codes(names: Mapping[int, object], unit: str = "") -> Callable[[int], str]:
    """Return a function that names a code, or gives "" for an unknown one."""
    return lambda code: f"{names[code]}{unit}" if code in names else ""


def explain_flags(names: Mapping[int, object], unit: str = "") -> Callable[[int], str]:
    """Return a function that names the bits set in a mask."""
    return lambda mask: ", ".join(f"{name}{unit}" for bit, name in names.items() if mask & bit)


def format_runs(numbers: Iterable[int]) -> str:
    """Return the numbers with each run of equal ones written once: `0 1x15`."""
    counted = ((number, len(list(run))) for number, run in groupby(numbers))
    return " ".join(f"{number}x{count}" if count > 1 else str(number) for number, count in counted)


# Sets of `field` options that many attributes share.
GUID: dict[str, Any] = {"hex": True, "identifies": Host()}
SERVICE_ID: dict[str, Any] = {"hex": True, "identifies": ServiceId()}
SECRET: dict[str, Any] = {"hex": True, "identifies": Key()}
Q_KEY: dict[str, Any] = {"hex": True, "identifies": Q_KEYS}
P_KEY: dict[str, Any] = {"hex": True, "identifies": P_KEYS, "per_run": False, "meaning": explain_p_key}
# An identifier that differs from run to run, such as a QP number.
PER_RUN_ID: dict[str, Any] = {"hex": True, "per_run": True}
MTU: dict[str, Any] = {"meaning": explain_codes(MTU_BYTES, " bytes")}
RATE: dict[str, Any] = {"meaning": explain_codes(RATES, " Gb/s")}
TIMEOUT: dict[str, Any] = {"meaning": lambda exponent: format_duration(decode_timeout_ns(exponent))}
