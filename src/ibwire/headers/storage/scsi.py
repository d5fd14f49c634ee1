"""The SCSI command, status and sense data, which iSER and SRP carry."""

from enum import IntEnum
from typing import Any

from construct import this

from ibwire.declare import Header, bind, view
from ibwire.headers.shorthand import reserved_bits, row
from ibwire.headers.storage.common import StorageHeader, decimal, hexadecimal, make_declarer, name_code


class SCSIOpcode(IntEnum):
    TEST_UNIT_READY = 0x00
    REQUEST_SENSE = 0x03
    FORMAT_UNIT = 0x04
    READ_6 = 0x08
    WRITE_6 = 0x0A
    INQUIRY = 0x12
    MODE_SELECT = 0x15
    RESERVE = 0x16
    RELEASE = 0x17
    MODE_SENSE = 0x1A
    START_STOP_UNIT = 0x1B
    PREVENT_ALLOW_MEDIUM_REMOVAL = 0x1E
    READ_CAPACITY = 0x25
    READ_10 = 0x28
    WRITE_10 = 0x2A
    WRITE_AND_VERIFY_10 = 0x2E
    VERIFY_10 = 0x2F
    SYNCHRONIZE_CACHE = 0x35
    WRITE_SAME_10 = 0x41
    UNMAP = 0x42
    LOG_SENSE = 0x4D
    MODE_SELECT_10 = 0x55
    MODE_SENSE_10 = 0x5A
    PERSISTENT_RESERVE_IN = 0x5E
    PERSISTENT_RESERVE_OUT = 0x5F
    VARIABLE_LENGTH = 0x7F
    EXTENDED_COPY = 0x83
    READ_16 = 0x88
    COMPARE_AND_WRITE = 0x89
    WRITE_16 = 0x8A
    WRITE_AND_VERIFY_16 = 0x8E
    VERIFY_16 = 0x8F
    SYNCHRONIZE_CACHE_16 = 0x91
    WRITE_SAME_16 = 0x93
    SERVICE_ACTION_IN_16 = 0x9E
    REPORT_LUNS = 0xA0
    MAINTENANCE_IN = 0xA3
    MAINTENANCE_OUT = 0xA4
    READ_12 = 0xA8
    WRITE_12 = 0xAA


class SCSIStatus(IntEnum):
    GOOD = 0x00
    CHECK_CONDITION = 0x02
    CONDITION_MET = 0x04
    BUSY = 0x08
    RESERVATION_CONFLICT = 0x18
    TASK_SET_FULL = 0x28
    ACA_ACTIVE = 0x30
    TASK_ABORTED = 0x40


class SenseKey(IntEnum):
    NO_SENSE = 0
    RECOVERED_ERROR = 1
    NOT_READY = 2
    MEDIUM_ERROR = 3
    HARDWARE_ERROR = 4
    ILLEGAL_REQUEST = 5
    UNIT_ATTENTION = 6
    DATA_PROTECT = 7
    BLANK_CHECK = 8
    VENDOR_SPECIFIC = 9
    COPY_ABORTED = 10
    ABORTED_COMMAND = 11
    VOLUME_OVERFLOW = 13
    MISCOMPARE = 14
    COMPLETED = 15


# By the additional sense code. Its qualifier only refines these.
_SENSE_CODES = {
    0x04: "logical unit not ready",
    0x08: "logical unit communication failure",
    0x0C: "write error",
    0x10: "protection check failed",
    0x11: "unrecovered read error",
    0x1A: "parameter list length error",
    0x1D: "miscompare",
    0x20: "invalid opcode",
    0x21: "LBA out of range",
    0x24: "invalid field in CDB",
    0x25: "logical unit not supported",
    0x26: "invalid field in parameter list",
    0x27: "write protected",
    0x29: "power on or reset",
    0x2A: "parameters changed",
    0x3A: "medium not present",
    0x3F: "operating conditions changed",
    0x44: "internal target failure",
}


def name_opcode(opcode: int) -> str:
    return name_code(SCSIOpcode, opcode, "opcode")


def name_status(status: int) -> str:
    return name_code(SCSIStatus, status, "status")


def explain_sense(key: int, asc: int, ascq: int) -> str:
    """Return sense data in words, such as "ILLEGAL_REQUEST 21/00 (LBA out of range)"."""
    meaning = f" ({_SENSE_CODES[asc]})" if asc in _SENSE_CODES else ""
    return f"{name_code(SenseKey, key, 'sense key')} {asc:02x}/{ascq:02x}{meaning}"


def format_lun(lun: int) -> str:
    """Return an 8-byte LUN as a small number if it has only one level."""
    return f"lun={lun:#x}" if lun % (1 << 48) else f"lun={lun >> 48 & 0x3FFF}"


def _is_transfer(size: int) -> Any:
    """Return an expression that holds for the READ and the WRITE whose CDB has `size` bytes."""
    return (this.opcode == SCSIOpcode[f"READ_{size}"].value) | (this.opcode == SCSIOpcode[f"WRITE_{size}"].value)


# By the size of the CDB: the first block, and the number of blocks.
_RANGES = {
    6: ((this.flags & 0x1F) << 16 | this.word1 >> 16, (((this.word1 >> 8) + 0xFF) & 0xFF) + 1),
    10: (this.word1, this.word2 >> 8 & 0xFFFF),
    12: (this.word1, this.word2),
    16: (this.word1 << 32 | this.word2, this.word3),
}


def _range_view(part: int, bits: int, doc: str, sizes: tuple[int, ...] = tuple(_RANGES), wireshark: str = "") -> Any:
    first, *others = sizes
    value, when = _RANGES[first][part] * _is_transfer(first), _is_transfer(first)
    for size in others:
        value, when = value + _RANGES[size][part] * _is_transfer(size), when | _is_transfer(size)
    return view(value, bits, doc, when=when, wireshark=wireshark)


_header = make_declarer("scsi")


@_header("scsi_cdb", "SCSI command", size=16, wireshark="scsi")
class SCSICommand(StorageHeader):
    opcode: int = hexadecimal(8, "What to do", "scsi_sbc.opcode", enum=SCSIOpcode, hex=True)
    flags: int = row(8, "Byte 1: flags, or a service action", hex=True)
    word1: int = row(32, "Bytes 2 to 5", hex=True)
    word2: int = row(32, "Bytes 6 to 9", hex=True)
    word3: int = row(32, "Bytes 10 to 13", hex=True)
    last: int = row(16, "Bytes 14 and 15", hex=True)

    lba = _range_view(0, 64, "The first block of a READ or a WRITE")
    blocks = _range_view(1, 32, "Its number of blocks")
    lba10 = _range_view(0, 32, "The same, in a CDB of 10 or 12 bytes", (10, 12), "scsi_sbc.rdwr10.lba")
    blocks10 = _range_view(1, 16, "The same, in a CDB of 10 bytes", (10,), "scsi_sbc.rdwr10.xferlen")

    def summary(self) -> str:
        return name_opcode(self.opcode) + ("" if (lba := self.lba) is None else f" lba={lba} blocks={self.blocks}")


def _response_code(default: int) -> Any:
    return hexadecimal(
        7, "The format, and whether the error is deferred", "scsi.sns.errtype", default=default, hex=True
    )


def _sense_key() -> Any:
    return hexadecimal(4, "The kind of error", "scsi.sns.key", enum=SenseKey)


def _sense_code() -> Any:
    return hexadecimal(8, "Additional sense code", "scsi.sns.asc", hex=True)


def _sense_qualifier() -> Any:
    return hexadecimal(8, "Its qualifier", "scsi.sns.ascq", hex=True)


@_header("scsi_sense", "SCSI sense data", size=14, wireshark="scsi")
class SCSISense(StorageHeader):
    valid: int = row(1, "`information` is valid")
    response_code: int = _response_code(0x70)
    reserved: int = reserved_bits(8)
    flags: int = row(4, "Filemark, end of medium and wrong length", quiet=True)
    key: int = _sense_key()
    information: int = hexadecimal(32, "Usually the block at fault", "scsi.sns.info")
    additional_length: int = decimal(8, "Bytes after this one", "scsi.sns.addlen", default=10)
    command_information: int = row(32, "Its meaning depends on the command", quiet=True)
    asc: int = _sense_code()
    ascq: int = _sense_qualifier()

    def summary(self) -> str:
        return explain_sense(self.key, self.asc, self.ascq)


@_header("scsi_descriptor_sense", "SCSI sense data, descriptor format", size=4, wireshark="scsi")
class SCSIDescriptorSense(StorageHeader):
    reserved: int = reserved_bits(1)
    response_code: int = _response_code(0x72)
    reserved2: int = reserved_bits(4)
    key: int = _sense_key()
    asc: int = _sense_code()
    ascq: int = _sense_qualifier()

    def summary(self) -> str:
        return explain_sense(self.key, self.asc, self.ascq)


def bind_sense(parent: type[Header], **options: Any) -> None:
    """Declare that sense data, of either format, follows a header."""
    bind(parent, SCSISense, peek={"response_code": range(0x70, 0x72)}, **options)
    bind(parent, SCSIDescriptorSense, peek={"response_code": range(0x72, 0x74)}, **options)
