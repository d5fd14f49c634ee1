"""The names of scapy.contrib.roce, so that scripts written for it run with ibwire's layers."""

from typing import Any

from ibwire.codec.spec import Spec
from ibwire.headers import BTH, CNP, GRH, Opcode

CNP_OPCODE = int(Opcode.CNP)

FIELD_NAMES = {
    BTH._spec: {
        "migreq": "mig_req",
        "padcount": "pad_count",
        "pkey": "p_key",
        "resv6": "reserved",
        "dqpn": "dest_qp",
        "ackreq": "ack_req",
        "resv7": "reserved2",
    },
    GRH._spec: {
        "ipver": "version",
        "tclass": "traffic_class",
        "flowlabel": "flow_label",
        "paylen": "payload_length",
        "nexthdr": "next_header",
        "hoplmt": "hop_limit",
    },
}

_HALF = CNP._spec.size // 2
_HALVES = {"reserved1": slice(_HALF), "reserved2": slice(_HALF, None)}


class _ReservedHalves:
    """Gives the CNP layer `reserved1` and `reserved2`: the halves of its one field, as numbers."""

    __slots__ = ()

    def __init__(self: Any, *args: Any, **fields: Any) -> None:
        super().__init__(*args, **{name: value for name, value in fields.items() if name not in _HALVES})
        for name in fields.keys() & _HALVES.keys():
            self.setfieldval(name, fields[name])

    def __getattr__(self: Any, name: str) -> Any:
        if name in _HALVES:
            return int.from_bytes(self.reserved[_HALVES[name]])
        return super().__getattr__(name)  # type: ignore[misc]

    def setfieldval(self: Any, name: str, value: Any) -> None:
        if name in _HALVES:
            whole = bytearray(self.reserved)
            whole[_HALVES[name]] = value.to_bytes(_HALF)
            name, value = "reserved", bytes(whole)
        super().setfieldval(name, value)  # type: ignore[misc]


MIXINS: dict[Spec, tuple[type, ...]] = {CNP._spec: (_ReservedHalves,)}


def opcode(transport: str, op: str) -> tuple[int, str]:
    """Return the number and the name of an opcode, given as a service and an operation such as "RC", "SEND_ONLY"."""
    name = f"{transport}_{op}"
    return int(BTH._spec.fields["opcode"].raw(name)), name
