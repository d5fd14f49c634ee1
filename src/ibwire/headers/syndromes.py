"""What an AETH's syndrome says: an ACK with credits, an RNR NAK with a time, or a NAK with a reason."""

from enum import IntEnum


class AckKind(IntEnum):
    ACK = 0
    RNR_NAK = 1
    RESERVED = 2
    NAK = 3


class NakCode(IntEnum):
    PSN_SEQUENCE_ERROR = 0
    INVALID_REQUEST = 1
    REMOTE_ACCESS_ERROR = 2
    REMOTE_OPERATIONAL_ERROR = 3
    INVALID_RD_REQUEST = 4


NO_CREDIT_INFORMATION = 31

_NAK_REASONS = (
    "PSN sequence error",
    "invalid request",
    "remote access error",
    "remote operational error",
    "invalid RD request",
)


def _scale(code: int) -> int:
    """0, 1, 2, 3, 4, 6, 8, 12, 16, 24, ...: both tables double every two codes."""
    return code if code < 2 else (2 + code % 2) << (code // 2 - 1)


def credit_count(code: int) -> int | None:
    """The receive buffers that an ACK's code announces, or None if it gives no information."""
    return None if code == NO_CREDIT_INFORMATION else _scale(code)


def rnr_wait_ns(code: int) -> int:
    """How long an RNR NAK's code asks the requester to wait. Code 0 is the longest."""
    return 10_000 * _scale(code or 32)


def describe(kind: int, code: int) -> str:
    if kind == AckKind.ACK:
        count = credit_count(code)
        return "ACK, no credit information" if count is None else f"ACK, {count} credit{'s' * (count != 1)}"
    if kind == AckKind.RNR_NAK:
        return f"RNR NAK, wait {rnr_wait_ns(code) / 1e6:g} ms"
    if kind == AckKind.NAK:
        return f"NAK, {_NAK_REASONS[code] if code < len(_NAK_REASONS) else f'reserved code {code}'}"
    return "reserved"
