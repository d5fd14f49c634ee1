"""The attributes against libibmad's decoder, which has what tshark lacks."""

import ctypes
import re
from ctypes.util import find_library
from functools import cache
from pathlib import Path

import pytest

import ibwire
from ibwire import headers
from ibwire.craft import management
from ibwire.headers import MAD, DirectedPath, DirectedSMP, NodeInfo, PortInfo, SLToVL, VLArbitration

from support import PCAPS
from support.packets import distinct

HEADER = Path("/usr/include/infiniband/mad.h")
pytestmark = pytest.mark.skipif(not HEADER.exists(), reason="needs libibmad-dev")

_ERRORS = (
    "ERR_SYM LINK_RECOVERS LINK_DOWNED ERR_RCV ERR_PHYSRCV ERR_SWITCH_REL XMT_DISCARDS ERR_XMTCONSTR ERR_RCVCONSTR"
)
_DATA = "XMT_BYTES RCV_BYTES XMT_PKTS RCV_PKTS"


def each(prefix, names):
    return [f"{prefix}_{name}" if name != "-" else None for name in names.split()]


def numbered(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


@cache
def constants():
    """The enum of fields, in order; a name that is set equal to another shares its number."""
    body = re.search(r"enum MAD_FIELDS \{(.*?)\};", re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.S), re.S)[1]
    numbers, last = {}, -1
    for name, _, other in (item.partition("=") for item in body.split(",") if item.strip()):
        last = numbers[name.strip()] = numbers[other.strip()] if other else last + 1
    return numbers


def run_of(first, last):
    """The names of a run of the enum, as far as they stand for fields."""
    names = [name[3:-2] for name in constants() if not name.endswith(("_FIRST_F", "_LAST_F"))]
    return names[names.index(first) : names.index(last) + 1]


def their_names():
    """For each of our fields that is not reserved, in order, libibmad's name; None where it has none."""
    port = run_of("PORT_MKEY", "PORT_MAX_CREDIT_HINT")
    return {
        "PortInfo": [
            *port,
            None,
            None,
            None,
            "PORT_LINK_ROUND_TRIP",
            *run_of("PORT_CAPMASK2", "PORT_LINK_SPEED_EXT_ENABLED"),
        ],
        "NodeInfo": run_of("NODE_BASE_VERS", "NODE_VENDORID"),
        "NodeRecord": run_of("SA_NR_LID", "SA_NR_NODEDESC"),
        "SwitchInfo": run_of("SW_LINEAR_FDB_CAP", "SW_MCAST_FDB_TOP"),
        "SMInfo": run_of("SMINFO_GUID", "SMINFO_STATE"),
        "GUIDInfo": numbered("GI_GUID", 8),
        "GUIDInfoRecord": run_of("SA_GIR_LID", "SA_GIR_GUID7"),
        "MellanoxPortInfo": run_of("MLNX_EXT_PORT_STATE_CHG_ENABLE", "MLNX_EXT_PORT_LINK_SPEED_ACTIVE"),
        "Notice": run_of("NOTICE_IS_GENERIC", "NOTICE_COUNT"),
        "ClassPortInfo": run_of("CPI_BASEVER", "CPI_TRAP_QKEY"),
        # libibmad 44 reads QP1Dropped from the bytes of VL15Dropped. OpenSM has it where we do.
        "PortCounters": each(
            "PC",
            f"PORT_SELECT COUNTER_SELECT {_ERRORS} COUNTER_SELECT2 ERR_LOCALINTEG ERR_EXCESS_OVR - VL15_DROPPED "
            f"{_DATA} XMT_WAIT",
        ),
        "PortCountersExtended": each(
            "PC_EXT",
            f"PORT_SELECT COUNTER_SELECT COUNTER_SELECT2 {_DATA} XMT_UPKTS RCV_UPKTS XMT_MPKTS RCV_MPKTS {_ERRORS} "
            "ERR_LOCALINTEG ERR_EXCESS_OVR VL15_DROPPED XMT_WAIT QP1_DROP",
        ),
        "PortSamplesControl": run_of("PSC_OPCODE", "PSC_SAMPLES_ONLY_OPT_MASK"),
        "PortSamplesResult": run_of("PSR_TAG", "PSR_COUNTER14"),
        "ServiceRecord": each("SA_SR", "ID GID PKEY LEASE KEY NAME" + " -" * 30),
        "MCMemberRecord": each(
            "SA_MCM", "MGID PORTGID QKEY MLID - MTU TCLASS PKEY - RATE - - SL FLOW_LABEL - - JOIN_STATE PROXY_JOIN"
        ),
    }


@cache
def library():
    return ctypes.CDLL(find_library("ibmad"))


def theirs(data, name, like):
    """libibmad's value of a field, as a number or as bytes."""
    out = ctypes.create_string_buffer(256)
    library().mad_decode_field(data.ljust(256, b"\0"), constants()[f"IB_{name}_F"], out)
    return out.raw[: len(like)] if isinstance(like, bytes) else ctypes.c_uint64.from_buffer(out).value


def ours(header):
    for member, raw in zip(header._spec.fields.values(), header._values, strict=True):
        if not member.attribute.startswith("reserved"):
            yield from value if isinstance(value := member.value(raw), tuple) else [raw]


def dumped(function, header):
    out, data = ctypes.create_string_buffer(8192), bytes(header)
    getattr(library(), f"mad_dump_{function}")(out, len(out), data, len(data))
    return out.value.decode()


def assert_agree(header):
    names = their_names()[type(header).__name__]
    for name, value in zip(names, ours(header), strict=True):
        assert name is None or theirs(bytes(header), name, value) == value, name


def test_every_field_that_libibmad_has():
    for name in their_names():
        assert_agree(distinct(getattr(headers, name), **{"trap_number": 300} if name == "Notice" else {}))


def test_what_opensm_and_ibsim_sent():
    kinds = their_names().keys()
    real = {
        each for path in PCAPS.glob("ibsim-*.pcap*") for frame in ibwire.read(path) for each in frame.packet.headers
    }
    known = [header for header in real if type(header).__name__ in kinds]
    assert len({type(header) for header in known}) >= 12
    for header in known:
        assert_agree(header)


def test_the_headers_around_the_attribute():
    common = distinct(MAD, method=0x92, class_version=3)
    directed = common / distinct(DirectedSMP) / NodeInfo() / distinct(DirectedPath)
    names = {
        "mad.returning": "DRSMP_DIRECTION",
        "mad.status": "DRSMP_STATUS",
        "mad.hop_count": "DRSMP_HOPCNT",
        "mad.hop_pointer": "DRSMP_HOPPTR",
        "directed_smp.slid": "DRSMP_DRSLID",
        "directed_smp.dlid": "DRSMP_DRDLID",
        "directed_path.initial_path": "DRSMP_PATH",
        "directed_path.return_path": "DRSMP_RPATH",
    }
    for name, their_name in names.items():
        value = bytes(directed[name]) if isinstance(directed[name], tuple) else directed[name]
        assert theirs(bytes(directed), their_name, value) == value, name
    table = common / distinct(headers.RMPP) / distinct(headers.SA, attribute_offset=9)
    for name, their_name in zip(
        headers.RMPP._spec.fields, each("SA_RMPP", "VERS TYPE RESP FLAGS STATUS D1 D2"), strict=True
    ):
        assert theirs(bytes(table), their_name, 0) == table[f"rmpp.{name}"], name


def test_tables_read_as_libibmad_prints_them():
    sl_to_vl, arbitration = distinct(SLToVL), distinct(VLArbitration)
    assert tuple(map(int, re.findall(r"\d+", dumped("sltovl", sl_to_vl)))) == sl_to_vl.vls
    numbers = [int(number, 16) for number in re.findall(r"0x(\w+)", dumped("vlarbitration", arbitration))]
    assert numbers == [*arbitration.vl, *arbitration.weight]


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
@pytest.mark.parametrize(("speed", "extended"), [(1, 0), (2, 0), (4, 0), (4, 1), (4, 2), (1, 4), (1, 8)])
def test_a_rate_is_what_libibmad_prints(width, speed, extended):
    port = PortInfo(capability_mask=0x4000, width_active=width, speed_active=speed, speed_ext_active=extended)
    port = ibwire.decode(bytes(management.request(port)), "infiniband").port_info
    printed = dict(re.findall(r"(\w+):\.*(.*)", dumped("portinfo", port)))
    assert printed["LinkWidthActive"] == f"{port.rate().width}X"
    lane = printed["LinkSpeedExtActive" if extended else "LinkSpeedActive"]
    assert float(lane.split()[0]) * 1e9 == port.rate().grade.signalling_rate
