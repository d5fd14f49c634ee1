"""The link types of pcap, pcapng and ERF, and ibwire's names for them."""

from ibwire.errors import CaptureError

UNKNOWN = "unknown"
FLOW_CONTROL = "flow-control"
ERF = "erf"  # never a record's link: the ERF header in front of each packet gives that

# The link types of pcap and pcapng. Where several share a name, the first is the one written.
LINK_TYPES = {
    1: "ethernet",
    101: "ip",
    228: "ip",  # IPv4 only
    229: "ip",  # IPv6 only
    12: "ip",  # before 101 was assigned
    14: "ip",  # the same, on OpenBSD
    113: "linux-sll",
    276: "linux-sll2",
    197: ERF,
    242: "ipoib",
    247: "infiniband",
}

ERF_TYPES = {
    2: "ethernet",
    11: "ethernet",
    16: "ethernet",
    20: "ethernet",
    21: "infiniband",
    22: "ip",  # IPv4 only
    23: "ip",  # IPv6 only
    25: FLOW_CONTROL,
}

# Wireshark refuses link type 247, and flow-control packets have no link type at all.
WRITTEN_AS_ERF = {link: erf_type for erf_type, link in ERF_TYPES.items() if link in ("infiniband", FLOW_CONTROL)}

_WRITTEN_LINK_TYPES = {link: link_type for link_type, link in reversed(LINK_TYPES.items())}
_WRITTEN_LINK_TYPES |= dict.fromkeys(WRITTEN_AS_ERF, _WRITTEN_LINK_TYPES.pop(ERF))


def get_link_type(link: str) -> int:
    """Return the pcap link type under which packets of this link are written."""
    if link not in _WRITTEN_LINK_TYPES:
        raise CaptureError(f"link {link!r} cannot be written; these can: {', '.join(sorted(_WRITTEN_LINK_TYPES))}")
    return _WRITTEN_LINK_TYPES[link]


def describe_link_types() -> str:
    """List the supported link types, for an error message."""
    numbers: dict[str, list[str]] = {}
    for link_type, link in LINK_TYPES.items():
        numbers.setdefault(link, []).append(str(link_type))
    return ", ".join(f"{link} ({', '.join(types)})" for link, types in numbers.items())
