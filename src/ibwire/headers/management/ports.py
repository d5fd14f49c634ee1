"""PortInfo, and how a link's width and speed are read from it."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, TypeVar

from construct import this

from ibwire.codec.fields import Subnet
from ibwire.declare import Header, header, part, view
from ibwire.headers.management.codes import MTU, SECRET, TIMEOUT, explain_codes, explain_flags, format_camel_case
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row
from ibwire.values import Grade, LinkRate

T = TypeVar("T")


class PortState(IntEnum):
    NO_CHANGE = 0
    DOWN = 1
    INITIALIZE = 2
    ARMED = 3
    ACTIVE = 4


class PhysicalState(IntEnum):
    NO_CHANGE = 0
    SLEEP = 1
    POLLING = 2
    DISABLED = 3
    TRAINING = 4
    LINK_UP = 5
    ERROR_RECOVERY = 6
    PHY_TEST = 7


# By the bit that stands for each. An active value is one bit, and a supported or enabled value a set.
WIDTHS = {1: 1, 16: 2, 2: 4, 4: 8, 8: 12}
SPEEDS = {1: Grade.SDR, 2: Grade.DDR, 4: Grade.QDR}
EXTENDED_SPEEDS = {1: Grade.FDR, 2: Grade.EDR, 4: Grade.HDR, 8: Grade.NDR}
EXTENDED_SPEEDS2 = {1: Grade.XDR}
MELLANOX_SPEEDS = {1: Grade.FDR10}
_EXTENDED_SPEEDS_OFF = 30

IS_SM, HAS_EXTENDED_SPEEDS, HAS_MASK2 = 0x2, 0x4000, 0x8000
HAS_EXTENDED_SPEEDS2 = 0x800  # in the second mask
_CAPABILITIES = {IS_SM: "runs an SM", HAS_EXTENDED_SPEEDS: "extended speeds", 0x10000: "CM"}
_CAPABILITIES2 = {0x10: "2x", 0x20: "HDR", 0x400: "NDR", 0x1000: "XDR"}

_WIDTH: dict[str, Any] = {"meaning": explain_flags(WIDTHS, "x")}
_SPEED: dict[str, Any] = {"meaning": explain_flags(SPEEDS)}
_EXTENDED: dict[str, Any] = {
    "meaning": lambda mask: "off" if mask == _EXTENDED_SPEEDS_OFF else explain_flags(EXTENDED_SPEEDS)(mask)
}
_EXTENDED2: dict[str, Any] = {"meaning": explain_flags(EXTENDED_SPEEDS2), "quiet": True}
_LANES: dict[str, Any] = {
    "meaning": explain_codes({1: "1 data VL", **{n + 1: f"{min(2**n, 15)} data VLs" for n in range(1, 5)}})
}
_port = make_field_factory("infiniband.portinfo.")


def _capability(bit: int, doc: str, wireshark: str) -> Any:
    alias = f"infiniband.portinfo.capabilitymask.{wireshark}:#010x"
    return view(this.capability_mask >> bit & 1, 1, doc, wireshark=alias)


def _decode_flags(names: Mapping[int, T], mask: int) -> list[T]:
    return [name for bit, name in names.items() if mask & bit]


@part
class PortInfoPart(Header):
    """The fields of PortInfo. In a Set, 0 leaves a state, a width or a speed unchanged."""

    m_key: int = _port(64, "Management key", "m_key", **SECRET)
    gid_prefix: int = _port(64, "The upper half of the port's GIDs", "guid", hex=True, identifies=Subnet())
    lid: int = _port(16, "Base LID", "lid")
    master_sm_lid: int = _port(16, "The master subnet manager", "mastersmlid")
    capability_mask: int = _port(
        32, "On a switch, only port 0 has it", "capabilitymask", hex=True, meaning=explain_flags(_CAPABILITIES)
    )
    diag_code: int = _port(16, "0 if the port works", "diagcode")
    m_key_lease: int = _port(16, "Seconds that the M_Key lasts unused", "m_keyleaseperiod")
    local_port: int = _port(8, "The port that the request came in by", "localportnum")
    width_enabled: int = _port(8, "Widths that the link may take", "linkwidthenabled", **_WIDTH)
    width_supported: int = _port(8, "Widths that the port has", "linkwidthsupported", **_WIDTH)
    width_active: int = _port(8, "The link's width", "linkwidthactive", **_WIDTH)
    speed_supported: int = _port(4, "Speeds up to QDR that the port has", "linkspeedsupported", **_SPEED)
    state: int = _port(4, "Logical state", "portstate", enum=PortState)
    physical_state: int = _port(4, "Physical state", "portphysicalstate", enum=PhysicalState)
    link_down_default: int = _port(4, "Its state when down", "linkdowndefaultstate", enum=PhysicalState)
    m_key_protection: int = _port(2, "What a wrong M_Key may read", "m_keyprotectbits")
    reserved: int = reserved_bits(3)
    lmc: int = _port(3, "The port has 2 to this power of LIDs", "lmc")
    speed_active: int = _port(4, "The link's speed, unless an extended one is active", "linkspeedactive", **_SPEED)
    speed_enabled: int = _port(4, "Speeds up to QDR that the link may take", "linkspeedenabled", **_SPEED)
    neighbor_mtu: int = _port(4, "The link's MTU", "neighbormtu", **MTU)
    master_sm_sl: int = _port(4, "Service level to the master", "mastersmsl")
    vl_cap: int = _port(4, "Virtual lanes that the port has", "vlcap", **_LANES)
    init_type: int = _port(4, "What the port asks the manager to preserve", "inittype")
    vl_high_limit: int = _port(8, "4 KB units of high priority before a turn of low", "vlhighlimit")
    vl_arbitration_high_cap: int = _port(8, "Entries in the high-priority table", "vlarbitrationhighcap")
    vl_arbitration_low_cap: int = _port(8, "Entries in the low-priority table", "vlarbitrationlowcap")
    init_type_reply: int = _port(4, "What the manager preserved", "inittypereply")
    mtu_cap: int = _port(4, "The largest MTU that the port has", "mtucap", **MTU)
    vl_stall_count: int = _port(3, "Discards in a row that stall a VL", "vlstallcount")
    head_of_queue_life: int = _port(5, "The longest wait there; above 19, for ever", "hoqlife", **TIMEOUT)
    operational_vls: int = _port(4, "Virtual lanes in use", "operationalvls", **_LANES)
    enforces_inbound: int = _port(1, "It checks P_Keys on the way in", "partitionenforcementinbound")
    enforces_outbound: int = _port(1, "It checks P_Keys on the way out", "partitionenforcementoutbound")
    filters_raw_inbound: int = _port(1, "It drops raw packets on the way in", "filterrawinbound")
    filters_raw_outbound: int = _port(1, "It drops raw packets on the way out", "filterrawoutbound")
    m_key_violations: int = _port(16, "SMPs with a wrong M_Key", "m_keyviolations")
    p_key_violations: int = _port(16, "Packets with a wrong P_Key", "p_keyviolations")
    q_key_violations: int = _port(16, "Packets with a wrong Q_Key", "q_keyviolations")
    guid_cap: int = _port(8, "Entries in the GUID table", "guidcap")
    client_reregister: int = _port(1, "Asks clients to register with the SA again", "clientreregister")
    multicast_trap_suppression: int = row(2, "No traps for multicast with a wrong P_Key")
    subnet_timeout: int = _port(5, "The longest way through the subnet", "subnettimeout", **TIMEOUT)
    reserved2: int = reserved_bits(3)
    response_time: int = _port(5, "The longest that it takes to answer", "resptimevalue", **TIMEOUT)
    local_phy_errors: int = _port(4, "Threshold for a link integrity trap", "localphyerrors")
    overrun_errors: int = _port(4, "Threshold for a buffer overrun trap", "overrunerrors")
    max_credit_hint: int = _port(16, "The most credits that it can offer", "maxcredithint")
    reserved3: int = reserved_bits(1)
    speed_ext2_active: int = row(2, "The link's speed from XDR on", **_EXTENDED2)
    speed_ext2_supported: int = row(2, "Speeds from XDR on that the port has", **_EXTENDED2)
    speed_ext2_enabled: int = row(3, "Speeds from XDR on that the link may take", **_EXTENDED2)
    round_trip_latency: int = _port(
        24, "The link's, in units of 4 ns; 0 or all ones if unknown", "linkroundtriplatency"
    )
    capability_mask2: int = row(16, "More capabilities", hex=True, meaning=explain_flags(_CAPABILITIES2))
    speed_ext_active: int = row(4, "The link's speed from FDR to NDR", **_EXTENDED)
    speed_ext_supported: int = row(4, "Speeds from FDR to NDR that the port has", **_EXTENDED)
    reserved4: int = reserved_bits(3)
    speed_ext_enabled: int = row(5, "Speeds from FDR to NDR that the link may take", **_EXTENDED)

    is_sm = _capability(1, "A subnet manager runs on it", "issm")
    has_notices = _capability(2, "It keeps notices", "noticesupported")
    has_traps = _capability(3, "It sends traps", "trapsupported")
    has_optional_ipd = _capability(4, "It has the optional inter-packet delays", "optionalipdsupported")
    has_migration = _capability(5, "It migrates paths automatically", "automaticmigrationsupported")
    has_sl_mapping = _capability(6, "It maps service levels to VLs", "slmappingsupported")
    has_m_key_nvram = _capability(7, "Its M_Key outlasts a loss of power", "mkeynvram")
    has_p_key_nvram = _capability(8, "Its P_Keys outlast a loss of power", "pkeynvram")
    has_led_info = _capability(9, "It has LedInfo", "ledinfosupported")
    is_sm_disabled = _capability(10, "Its subnet manager is disabled", "smdisabled")
    has_system_image_guid = _capability(11, "It has a system image GUID", "systemimageguidsupported")
    has_switch_p_key_trap = _capability(12, "It sends trap 259", "pkeyswitchexternalporttrapsupported")
    has_cm = _capability(16, "It has a CM agent", "communicationmanagementsupported")
    has_snmp = _capability(17, "It tunnels SNMP", "snmptunnelingsupported")
    has_reinit = _capability(18, "It can be reinitialised", "reinitsupported")
    has_device_management = _capability(19, "It has a device management agent", "devicemanagementsupported")
    has_vendor_class = _capability(20, "It has a vendor's class", "vendorclasssupported")
    has_directed_notices = _capability(21, "Its notices give a directed route", "drnoticesupported")
    has_capability_notices = _capability(22, "It reports a change of this mask", "capabilitymasknoticesupported")
    has_boot_management = _capability(23, "It has a boot management agent", "bootmanagementsupported")
    has_round_trip_latency = _capability(24, "It measures the link's round trip", "linkroundtriplatencysupported")
    has_reregistration = _capability(25, "Its clients register again on request", "clientregistrationsupported")
    has_change_notices = _capability(26, "It reports other local changes", "otherlocalchangesnoticesupported")
    has_speed_width_pairs = _capability(27, "It has a LinkSpeedWidthPairsTable", "linkspeedwidthpairstablesupported")

    def rate(self, port0: "PortInfoPart | None" = None) -> LinkRate | None:
        """Return the link's active width and speed, or None if their codes are undefined.

        On a switch, `port0` says whether the extended speeds are valid. Without it, those of a port that has no
        capability mask count as valid. FDR10 reads as QDR: only `MellanoxPortInfo` tells them apart.
        """
        has_extended, has_extended2 = self._find_extended_support(port0)
        if has_extended2 and self.speed_ext2_active:
            grade = EXTENDED_SPEEDS2.get(self.speed_ext2_active)
        elif has_extended and self.speed_ext_active:
            grade = EXTENDED_SPEEDS.get(self.speed_ext_active)
        else:
            grade = SPEEDS.get(self.speed_active)
        width = WIDTHS.get(self.width_active)
        return LinkRate(width, grade) if width and grade else None

    def supported(self, port0: "PortInfoPart | None" = None) -> tuple[list[int], list[Grade]]:
        """Return the widths and the speed grades that the port supports, each in ascending order."""
        has_extended, has_extended2 = self._find_extended_support(port0)
        grades = _decode_flags(SPEEDS, self.speed_supported)
        grades += _decode_flags(EXTENDED_SPEEDS, self.speed_ext_supported * has_extended)
        grades += _decode_flags(EXTENDED_SPEEDS2, self.speed_ext2_supported * has_extended2)
        return _decode_flags(WIDTHS, self.width_supported), grades

    def _find_extended_support(self, port0: "PortInfoPart | None") -> tuple[bool, bool]:
        if not (port0 or self.capability_mask):
            return True, True
        mask, mask2 = (port0 or self).capability_mask, (port0 or self).capability_mask2
        return bool(mask & HAS_EXTENDED_SPEEDS), bool(mask & HAS_MASK2 and mask2 & HAS_EXTENDED_SPEEDS2)

    def summary(self) -> str:
        lid = f"LID {self.lid}" + f" LMC {self.lmc}" * bool(self.lmc) if self.lid else ""
        if self.state == PortState.DOWN:
            words = ["Down", f"({format_camel_case(self.physical_state)})" * bool(self.physical_state), lid]
        else:
            words = [format_camel_case(self.state) * bool(self.state), str(self.rate() or ""), lid]
        return " ".join(filter(None, words))


@header("port_info", "PortInfo", size=64, safe=True)
class PortInfo(PortInfoPart):
    pass


@header("mellanox_port_info", "Mellanox extended PortInfo", size=64, safe=True)
class MellanoxPortInfo(Header):
    reserved: int = reserved_bits(24)
    state_change_enable: int = row(8, "The vendor's own")
    reserved2: int = reserved_bits(24)
    speed_supported: int = row(8, "The vendor's speeds that the port has", meaning=explain_flags(MELLANOX_SPEEDS))
    reserved3: int = reserved_bits(24)
    speed_enabled: int = row(8, "Those that the link may take", meaning=explain_flags(MELLANOX_SPEEDS))
    reserved4: int = reserved_bits(24)
    speed_active: int = row(8, "The link's speed, if it is one of those", meaning=explain_flags(MELLANOX_SPEEDS))
    reserved5: bytes = reserved_bits(384)

    def summary(self) -> str:
        return explain_flags(MELLANOX_SPEEDS)(self.speed_active)
