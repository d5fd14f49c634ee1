"""The names of NVMe's opcodes and statuses. An opcode's depends on its queue, and a status's may on its command."""

from enum import IntEnum, StrEnum

FABRICS = 0x7F
GET_LOG_PAGE = 0x02
_ALL_NAMESPACES = 0xFFFFFFFF
# From here on, an I/O command is a vendor's own.
_FIRST_VENDOR_OPCODE = 0x80
_MIN_BLOCK_SIZE = 512


class Queue(StrEnum):
    """A kind of queue, by the name of the storage protocol that reads every command as one of its own."""

    ADMIN, IO = "nvme-admin", "nvme-io"


class FabricsType(IntEnum):
    PROPERTY_SET = 0
    CONNECT = 1
    PROPERTY_GET = 4
    AUTHENTICATION_SEND = 5
    AUTHENTICATION_RECEIVE = 6
    DISCONNECT = 8


ADMIN_COMMANDS = {
    GET_LOG_PAGE: "Get Log Page",
    0x06: "Identify",
    0x08: "Abort",
    0x09: "Set Features",
    0x0A: "Get Features",
    0x0C: "Async Event Request",
    0x0D: "Namespace Management",
    0x10: "Firmware Commit",
    0x11: "Firmware Image Download",
    0x14: "Device Self-test",
    0x15: "Namespace Attachment",
    0x18: "Keep Alive",
    0x19: "Directive Send",
    0x1A: "Directive Receive",
    0x1C: "Virtualization Management",
    0x1D: "NVMe-MI Send",
    0x1E: "NVMe-MI Receive",
    0x21: "Discovery Information Management",
    0x80: "Format NVM",
    0x81: "Security Send",
    0x82: "Security Receive",
    0x84: "Sanitize",
    0x86: "Get LBA Status",
}
IO_COMMANDS = {
    0x00: "Flush",
    0x01: "Write",
    0x02: "Read",
    0x04: "Write Uncorrectable",
    0x05: "Compare",
    0x08: "Write Zeroes",
    0x09: "Dataset Management",
    0x0C: "Verify",
    0x0D: "Reservation Register",
    0x0E: "Reservation Report",
    0x11: "Reservation Acquire",
    0x15: "Reservation Release",
    0x19: "Copy",
    0x79: "Zone Management Send",
    0x7A: "Zone Management Receive",
    0x7D: "Zone Append",
}
# The I/O commands that name a range of blocks.
BLOCK_COMMANDS = (0x01, 0x02, 0x04, 0x05, 0x08, 0x0C, 0x7D)

_STATUS_TYPES = {0: "generic", 1: "command-specific", 2: "media", 3: "path", 7: "vendor-specific"}
# By the status code's type and the code.
_STATUSES = {
    0x000: "Success",
    0x001: "Invalid Opcode",
    0x002: "Invalid Field",
    0x003: "Command ID Conflict",
    0x004: "Data Transfer Error",
    0x005: "Aborted by Power Loss",
    0x006: "Internal Error",
    0x007: "Abort Requested",
    0x008: "Aborted by SQ Deletion",
    0x009: "Aborted by Failed Fused Command",
    0x00A: "Aborted by Missing Fused Command",
    0x00B: "Invalid Namespace or Format",
    0x00C: "Command Sequence Error",
    0x00F: "Invalid SGL Length",
    0x011: "Invalid SGL Type",
    0x016: "Invalid SGL Offset",
    0x018: "Inconsistent Host Identifier",
    0x019: "Keep Alive Timer Expired",
    0x01A: "Invalid Keep Alive Timeout",
    0x020: "Namespace Write Protected",
    0x021: "Command Interrupted",
    0x022: "Transient Transport Error",
    0x080: "LBA Out of Range",
    0x081: "Capacity Exceeded",
    0x082: "Namespace Not Ready",
    0x083: "Reservation Conflict",
    0x084: "Format in Progress",
    0x101: "Invalid Queue ID",
    0x102: "Invalid Queue Size",
    0x103: "Abort Limit Exceeded",
    0x105: "Async Event Limit Exceeded",
    0x106: "Invalid Firmware Slot",
    0x107: "Invalid Firmware Image",
    0x109: "Invalid Log Page",
    0x10A: "Invalid Format",
    0x10B: "Firmware Needs Conventional Reset",
    0x10D: "Feature Not Saveable",
    0x10E: "Feature Not Changeable",
    0x10F: "Feature Not Namespace Specific",
    0x110: "Firmware Needs Subsystem Reset",
    0x111: "Firmware Needs Controller Reset",
    0x112: "Firmware Needs More Time",
    0x113: "Firmware Activation Prohibited",
    0x114: "Overlapping Range",
    0x115: "Namespace Insufficient Capacity",
    0x116: "Namespace ID Unavailable",
    0x118: "Namespace Already Attached",
    0x119: "Namespace Is Private",
    0x11A: "Namespace Not Attached",
    0x11B: "Thin Provisioning Not Supported",
    0x11C: "Invalid Controller List",
    0x11D: "Self-test in Progress",
    0x1B8: "Zone Boundary Error",
    0x1B9: "Zone Full",
    0x1BA: "Zone Read-only",
    0x1BB: "Zone Offline",
    0x1BC: "Zone Invalid Write",
    0x1BD: "Too Many Active Zones",
    0x1BE: "Too Many Open Zones",
    0x1BF: "Invalid Zone Transition",
    0x280: "Write Fault",
    0x281: "Unrecovered Read Error",
    0x282: "Guard Check Error",
    0x283: "Application Tag Check Error",
    0x284: "Reference Tag Check Error",
    0x285: "Compare Failure",
    0x286: "Access Denied",
    0x287: "Unwritten Block",
    0x300: "Internal Path Error",
    0x301: "ANA Persistent Loss",
    0x302: "ANA Inaccessible",
    0x303: "ANA Transition",
    0x360: "Controller Path Error",
    0x370: "Host Path Error",
    0x371: "Aborted by Host",
}
# The same codes mean one thing for a Fabrics command, and another for an I/O command.
_FABRICS_STATUSES = {
    0x180: "Incompatible Format",
    0x181: "Controller Busy",
    0x182: "Connect Invalid Parameters",
    0x183: "Connect Restart Discovery",
    0x184: "Connect Invalid Host",
    0x190: "Discover Restart",
    0x191: "Authentication Required",
}
_IO_STATUSES = {0x180: "Conflicting Attributes", 0x181: "Invalid Protection Information", 0x182: "Read-only Range"}
_REJECT_STATUSES = {
    1: "invalid private data length",
    2: "invalid record format",
    3: "invalid queue ID",
    4: "invalid host send queue size",
    5: "invalid host receive queue size",
    6: "no resources",
    7: "invalid IRD",
    8: "invalid ORD",
    9: "invalid controller ID",
}


def name_command(opcode: int, queue: Queue | None) -> str:
    """Return a command's name. If its queue is not known, that may be two names."""
    admin, io = (names.get(opcode, f"opcode {opcode:#04x}") for names in (ADMIN_COMMANDS, IO_COMMANDS))
    return admin if queue == Queue.ADMIN else io if queue or admin == io else f"{admin} or {io}"


def name_fabrics_command(fabrics_type: int) -> str:
    is_known = fabrics_type in FabricsType._value2member_map_
    return FabricsType(fabrics_type).name.replace("_", " ").title() if is_known else "Fabrics"


def name_status(status: int, *, is_fabrics: bool | None = None) -> str:
    """Return the name of a completion's `status`. If its kind of command is not known, that may be two names."""
    tables = _STATUSES, {} if is_fabrics is False else _FABRICS_STATUSES, {} if is_fabrics else _IO_STATUSES
    kind, code = divmod(status, 0x100)
    unnamed = f"{_STATUS_TYPES[kind]} status {code:#04x}" if kind in _STATUS_TYPES else f"status {status:#05x}"
    return " or ".join(names[status] for names in tables if status in names) or unnamed


def explain_reject_status(status: int) -> str:
    return _REJECT_STATUSES.get(status, f"status {status}")


def names_one_namespace(nsid: int) -> bool:
    return nsid not in (0, _ALL_NAMESPACES)


def infer_queue(opcode: int, nsid: int | None = None, length: int | None = None) -> Queue | None:
    """Return the only kind of queue on which a command with `length` bytes of data is valid, if there is just one."""
    if opcode not in ADMIN_COMMANDS:
        return Queue.IO if opcode in IO_COMMANDS else None
    if opcode not in IO_COMMANDS and opcode < _FIRST_VENDOR_OPCODE:
        return Queue.ADMIN
    if nsid is None:
        return None
    if not names_one_namespace(nsid):
        return Queue.ADMIN
    match IO_COMMANDS.get(opcode), length:
        # The admin commands with these opcodes name no namespace.
        case "Write Zeroes" | "Verify" | "Reservation Acquire", _:
            return Queue.IO
        case "Read", int(size) if size < _MIN_BLOCK_SIZE:
            return Queue.ADMIN
        # A feature of a namespace has no data, or 4,096 bytes, as 256 ranges have too.
        case "Dataset Management", int(size) if size != 4096:
            return Queue.IO if size else Queue.ADMIN
        case "Reservation Register" | "Reservation Release", int(size):
            return Queue.IO if size in (8, 16) else Queue.ADMIN
    return None
