"""Addresses, keys and rates, against real traffic and what OpenSM and its tools print."""

import copy
import pickle
import re
from decimal import Decimal
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibwire
from ibwire.headers import BTH, GRH, LRH
from ibwire.values import GID, GUID, LID, Grade, LinkAddress, LinkRate, PKey

from support import PCAPS, ROOT, SHARED, needs_program, needs_shared, run

TRUTH = PCAPS / "ibsim-irregular"
REAL_IPOIB = SHARED / "public/ib-wireshark-wiki-sample.pcap"
needs_tshark = needs_program("tshark")


def tshark(path, where, *fields):
    text = run("tshark", "-r", path, "-Y", where, "-T", "fields", *(f"-e{field}" for field in fields))
    assert text
    return [line.split("\t") for line in sorted(set(text.splitlines()))]


def answer(command):
    """What one command of the diags recording printed."""
    return (TRUTH / "diags.txt").read_text().split(f"$ {command}\n")[1].split("\n$ ")[0]


def test_lid_classes_at_their_edges():
    kinds = [LID(number).kind for number in (0, 1, 0xBFFF, 0xC000, 0xFFFE, 0xFFFF)]
    assert kinds == ["reserved", "unicast", "unicast", "multicast", "multicast", "permissive"]


def test_a_ports_lids_are_those_that_ibtracert_shows():
    ranges = re.findall(r"(\w+) port .* lid (\d+)-(\d+)", (TRUTH / "ibtracert.txt").read_text())
    assert {kind for kind, _, _ in ranges} >= {"ca", "switch"}
    for kind, first, last in ranges:
        assert LID(last).lids(lmc=int(kind != "switch")) == range(int(first), int(last) + 1)


@given(st.integers(128, 0xBFFF), st.integers(0, 7))
def test_a_lid_is_its_base_and_path_bits(number, lmc):
    lid = LID(number)
    assert lid.base(lmc) % 2**lmc == 0
    assert lid.lids(lmc)[lid.path_bits(lmc)] == lid


@pytest.mark.parametrize(
    "text",
    [
        "0x0002c90300001234",
        "0X2C90300001234",
        " 0002c90300001234\n",
        "0002:C903:0000:1234",
        "2:c903:0:1234",
        "0002 c903 0000 1234",
        "00:02:c9:03:00:00:12:34",
        "00-02-C9-03-00-00-12-34",
    ],
)
def test_guids_as_people_paste_them(text):
    guid = GUID(text)
    assert (guid, f"{guid}", guid.oui) == (0x0002C90300001234, "0x0002c90300001234", 0x0002C9)


@needs_tshark
def test_linux_makes_the_same_guid_and_gid_of_its_addresses():
    fields = ("eth.src", "ip.src", "infiniband.cm.req.localcaguid")
    path = PCAPS / "rxe-rping-ipv4.pcap"
    ((mac, ip, guid),) = tshark(path, "infiniband.cm.req", *fields)
    assert str(GUID.from_mac(mac)) == guid
    assert any(GID.from_ip(ip).packed in frame.data for frame in ibwire.read(path))


@given(st.ip_addresses())
def test_a_gid_gives_its_ip_address_back(address):
    assert GID.from_ip(address).ip == (getattr(address, "ipv4_mapped", None) or address)


@given(st.binary(min_size=16, max_size=16) | st.binary(min_size=4, max_size=4).map(lambda end: bytes(12) + end))
def test_a_gid_goes_into_a_header_and_reads_as_its_field_does(raw):
    gid = GID(raw)
    packet = ibwire.decode(bytes(LRH(dlid=LID(7)) / GRH(sgid=gid) / BTH(p_key=PKey(0x8010))), "infiniband")
    assert (packet.grh.sgid, packet.lrh.dlid, packet.bth.p_key) == (str(gid), 7, 0x8010)
    assert gid == GID(str(gid)) == GID(raw.hex()) == GID(raw.hex(":")) == GID.from_guid(gid.guid, gid.prefix)


def test_opensm_makes_the_same_gids():
    assert f"sgid....................{GID.from_guid(0x0200000003000501)}\n" in answer("saquery --src-to-dst 16:14")
    groups = re.findall(r"MGID\.+(\S+:ffff:ffff)\n.*?pkey\.+(\w+)", answer("saquery -g"), re.DOTALL)
    assert groups
    for text, key in groups:
        assert str(GID.ipoib_broadcast(PKey(key).partition)) == text
        assert (GID(text).ipoib_p_key, GID(text).ipoib_version, GID(text).scope) == (PKey(key), 4, 2)


@needs_shared
@needs_tshark
def test_real_ipoib_groups():
    fields = ("infiniband.grh.dgid", "infiniband.bth.p_key")
    for gid, key, address in tshark(REAL_IPOIB, "infiniband.grh and ipv6", *fields, "ipv6.dst"):
        assert str(GID.ipoib_group(address, PKey(key))) == gid
        assert GID(gid).ipoib_version == 6
    for gid, key in tshark(REAL_IPOIB, "infiniband.grh and arp", *fields):
        assert str(GID.ipoib_broadcast(PKey(key))) == gid


@needs_shared
@needs_tshark
def test_real_link_addresses_name_their_senders():
    fields = ("arp.src.hw", "infiniband.deth.srcqp", "infiniband.grh.sgid")
    for raw, qpn, gid in tshark(REAL_IPOIB, "infiniband.grh and arp", *fields):
        address, bare = LinkAddress.parse(raw), LinkAddress(qpn=int(qpn, 16), gid=gid)
        assert {address} == {bare} != {LinkAddress(qpn=bare.qpn + 1, gid=gid)}
        assert (address.flags, address.packed.hex()) == (0x80, raw)
        assert LinkAddress.parse(str(address)).packed == address.packed


def test_a_group_keeps_only_the_low_bits_of_its_address():
    assert str(GID.ipoib_group("239.255.255.250", 0x0001, scope=5)) == "ff15:401b:8001::fff:fffa"
    assert str(GID.ipoib_group("ff0e:1:2:3:4:5:6:7")) == "ff12:601b:ffff:3:4:5:6:7"


@pytest.mark.parametrize(("text", "scope"), [("fe80:401b:ffff::1", None), ("ff05::2", 5)])
def test_other_gids_are_no_ipoib_groups(text, scope):
    gid = GID(text)
    assert (gid.scope, gid.ipoib_version, gid.ipoib_p_key) == (scope, None, None)


@pytest.mark.parametrize(
    ("one", "other", "talk"),
    [
        (0xFFFF, 0xFFFF, True),
        (0xFFFF, 0x7FFF, True),
        (0x7FFF, 0x7FFF, False),
        (0x8001, 0x8002, False),
        (0x8000, 0x8000, False),
    ],
)
def test_p_key_matching(one, other, talk):
    assert PKey(one).matches(other) is PKey(other).matches(one) is talk


@pytest.mark.parametrize("folder", ["bundled", pytest.param("shared", marks=needs_shared)])
def test_lane_rates_are_those_that_iblinkinfo_prints(folder):
    prefix = f"{TRUTH}/" if folder == "bundled" else f"{SHARED}/lab/ibsim-small."
    found, shown = ((ROOT / f"{prefix}{tool}.txt").read_text() for tool in ("ibnetdiscover", "iblinkinfo"))

    def as_shown(text):
        rate = LinkRate.parse(text)
        assert str(rate) == text
        # iblinkinfo gives FDR10's data rate.
        return rate.width, rate.grade.data_rate if rate.grade is Grade.FDR10 else rate.grade.signalling_rate

    ends = re.findall(r"==\( *(\d+)X +([\d.]+) Gbps", shown)
    assert len(ends) > 20
    expected = sorted((int(width), Decimal(gigabits) * 10**9) for width, gigabits in ends)
    assert sorted(map(as_shown, re.findall(r" (\d+x\w+)$", found, re.MULTILINE))) == expected


def test_four_lanes_carry_the_published_rates():
    gigabits = [round(LinkRate(4, grade).data_rate / 1e9, 2) for grade in Grade]
    assert gigabits == [8, 16, 32, 40, 54.55, 100, 200, 400, 800]
    assert LinkRate.parse(" 1X sdr").wire_time_ns(290) == 290 * 4


def test_the_table_in_the_docs_is_current():
    rows = re.findall(
        r"^\| (\w+) \| ([\d.]+) \|.*\| ([\d.]+) \|$", (ROOT / "docs/reference/values.md").read_text(), re.MULTILINE
    )
    assert [(name, float(signalling), float(data)) for name, signalling, data in rows] == [
        (grade.name, grade.signalling_rate / 1e9, round(grade.data_rate / 1e9, 3)) for grade in Grade
    ]


@pytest.mark.parametrize(
    "value",
    [LID(7), LID(0xC000), GUID(1), PKey(1), GID("::1"), LinkAddress(qpn=1, gid="::1", flags=2), LinkRate(2, Grade.HDR)],
    ids=repr,
)
def test_a_value_survives_repr_pickle_and_copy(value):
    for twin in (eval(repr(value)), pickle.loads(pickle.dumps(value)), copy.deepcopy(value)):
        assert (twin, repr(twin), hash(twin)) == (value, repr(value), hash(value))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LID(0x10000), "a LID is from 0 to 0xffff"),
        (lambda: LID(1.5), "a LID is a whole number"),
        (lambda: LID("seven"), "is not a LID"),
        (lambda: LID(7).base(8), "an LMC is from 0 to 0x7"),
        (lambda: LID(0xC001).base(1), "only to unicast"),
        (lambda: PKey(-1), "a P_Key is from 0"),
        (lambda: GUID(1 << 64), "a GUID is from 0"),
        (lambda: GUID("1234"), "is not a GUID"),
        (lambda: GUID("00:02:c9:03:00:00"), "is not a GUID"),
        (lambda: GUID.from_mac("00:02:c9"), "is not a MAC address"),
        (lambda: GID("192.0.2.1"), "is not a GID"),
        (lambda: GID(ip_address("192.0.2.1")), "is not a GID"),
        (lambda: GID("fe80:0000:0000:0000:0002:c903:0000::1234"), "is not a GID"),
        (lambda: GID(bytes(15)), "is not a GID"),
        (lambda: GID(16), "is not a GID"),
        (lambda: GID.from_guid(1, prefix=1 << 64), "a subnet prefix"),
        (lambda: GID.from_ip("fe80"), "IPv4 or IPv6"),
        (lambda: GID.ipoib_group("192.0.2.1"), "not a multicast address"),
        (lambda: GID.ipoib_broadcast(scope=16), "a scope"),
        (lambda: LinkAddress.parse("00:02:c9:03:00:00"), "has 20 bytes"),
        (lambda: LinkAddress(qpn=1 << 24, gid="::1"), "a QPN"),
        (lambda: LinkRate(3, Grade.EDR), "1, 2, 4, 8 or 12 lanes"),
        (lambda: LinkRate(4, "EDR"), "such as Grade.EDR"),
        (lambda: LinkRate.parse("4xGDR"), "like 4xEDR"),
        (lambda: LinkRate(4, Grade.EDR).wire_time_ns(-1), "-1 bytes"),
    ],
)
def test_bad_values_are_refused_in_words(make, message):
    with pytest.raises(ValueError, match=message):
        make()
