"""What the analysis needs to know of an opcode, as tables that an array of opcodes can index."""

from collections.abc import Callable

import numpy as np

from ibwire.headers import AETH, BTH, AckKind, NakCode, Opcode, Service, rnr_wait_ns
from ibwire.headers.operations import get_service, list_extension_headers
from ibwire.table.columns import Array
from ibwire.transport.psn_and_opcodes import OPCODE_INFO, SUPPORTED_SERVICES, OpcodeInfo

_EVERY = range(BTH._spec.fields["opcode"].largest + 1)
# Adapters send opcodes of their own within a service. Each takes a PSN, and its bytes may not be payload.
OTHER = "other"
OPERATIONS = (*dict.fromkeys(part.operation for part in OPCODE_INFO.values() if not part.response), OTHER)
RELIABLE = (Service.RC, Service.XRC)


def _by_opcode(question: Callable[[OpcodeInfo], int], dtype: type = bool) -> Array:
    other = OpcodeInfo(Service.RC, OTHER, starts=True, ends=True, response=False)
    return np.array([question(OPCODE_INFO.get(opcode, other)) for opcode in _EVERY], dtype)


IS_CNP = np.isin(_EVERY, [Opcode.CNP, Opcode.NATIVE_CNP])
# Not RD, whose opcodes are DC's in practice: its PSNs run over many connections.
IS_FOLLOWED = np.array([get_service(opcode) in SUPPORTED_SERVICES for opcode in _EVERY]) | IS_CNP
IS_RD_OR_DC = np.array([get_service(opcode) == Service.RD for opcode in _EVERY])
IS_RESPONSE = _by_opcode(lambda part: part.response)
STARTS = _by_opcode(lambda part: part.starts)
ENDS = _by_opcode(lambda part: part.ends)
IS_READ_REQUEST = _by_opcode(lambda part: part.operation == "READ" and not part.response)
IS_READ_RESPONSE = _by_opcode(lambda part: part.operation == "READ" and part.response)
HAS_PAYLOAD = _by_opcode(lambda part: part.operation != OTHER)
OPERATION = _by_opcode(
    lambda part: OPERATIONS.index(part.operation if part.operation in OPERATIONS else OTHER), np.uint8
)
HAS_AETH = np.array([opcode in OPCODE_INFO and AETH in list_extension_headers(opcode) for opcode in _EVERY])

EXTENSION_SIZE = np.array(
    [sum(cls._spec.size for cls in list_extension_headers(opcode)) if opcode in OPCODE_INFO else 0 for opcode in _EVERY]
)

# By syndrome. A packet without an AETH has that of a plain ACK.
_SYNDROMES = [AETH(syndrome) for syndrome in range(AETH._spec.fields["syndrome"].largest + 1)]
IS_RNR_NAK = np.array([each.kind == AckKind.RNR_NAK for each in _SYNDROMES])
IS_SEQUENCE_NAK = np.array([each.nak_code == NakCode.PSN_SEQUENCE_ERROR for each in _SYNDROMES])
IS_FATAL_NAK = np.array([each.kind == AckKind.NAK for each in _SYNDROMES]) & ~IS_SEQUENCE_NAK
IS_NAK = IS_RNR_NAK | IS_SEQUENCE_NAK | IS_FATAL_NAK
CODE = np.array([each.code for each in _SYNDROMES])
# By code.
RNR_WAIT_NS = np.array([rnr_wait_ns(code) for code in range(CODE.max() + 1)])
