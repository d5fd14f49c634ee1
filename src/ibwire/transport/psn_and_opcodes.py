"""PSN arithmetic, the opcodes that are supported, and the opcodes of a message's packets."""

from collections.abc import Iterator

from ibwire.codec.registry import on_change
from ibwire.errors import EncodeError
from ibwire.headers import AETH, BTH, Opcode, Service
from ibwire.headers.operations import OPERATIONS, OpcodeInfo

PSN_MODULUS = 1 << (BTH._spec.fields["psn"].form.bits or 0)
MSN_MODULUS = 1 << (AETH._spec.fields["msn"].form.bits or 0)
# The transport services whose messages can be built and reassembled.
SUPPORTED_SERVICES = (Service.RC, Service.UC, Service.UD, Service.XRC)
# The opcodes that have a known meaning in one of those services.
OPCODE_INFO: dict[int, OpcodeInfo] = {}


def _select_supported_opcodes() -> None:
    OPCODE_INFO.clear()
    OPCODE_INFO.update({opcode: info for opcode, info in OPERATIONS.items() if info.service in SUPPORTED_SERVICES})


_select_supported_opcodes()
on_change(_select_supported_opcodes)


def count_packets(length: int, mtu: int) -> int:
    """Return how many packets a message of `length` bytes takes. An empty message takes one."""
    return max(1, -(-length // mtu))


def find_opcode(service: Service, name: str) -> Opcode:
    """Return a service's opcode for an operation such as "SEND_ONLY", or raise EncodeError if it has none."""
    try:
        return Opcode[f"{service.name}_{name}"]
    except KeyError:
        raise EncodeError(f"{service.name} has no {OPERATIONS[Opcode[f'RC_{name}']].label}") from None


def segment_message(
    service: Service, operation: str, data: bytes, mtu: int, suffix: str = ""
) -> Iterator[tuple[Opcode, bytes]]:
    """Yield each packet's opcode and payload. `suffix`, such as "_WITH_IMMEDIATE", ends the last opcode's name."""
    count = count_packets(len(data), mtu)
    positions = [f"ONLY{suffix}"] if count == 1 else ["FIRST", *["MIDDLE"] * (count - 2), f"LAST{suffix}"]
    for index, position in enumerate(positions):
        yield find_opcode(service, f"{operation}_{position}"), data[index * mtu : (index + 1) * mtu]
