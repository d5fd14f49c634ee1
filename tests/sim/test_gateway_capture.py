"""What `simulate gateway` writes and prints, read as a user would."""

import json
import zlib
from collections import Counter, defaultdict
from ipaddress import IPv4Address
from typing import NamedTuple

import pytest

import ibwire
from ibwire.sim.headers import KeepaliveType
from ibwire.sim.scenarios.gateway.ethernet import COLLECTING, DISTRIBUTING, IN_SYNC
from ibwire.values import GID, LinkAddress

from support import ibwire_command, needs_program, run
from support.in_process import ibwire_in_process

SECOND = 10**9
# With two appliances, the taps are on 2 management ports, 16 Ethernet ports, 16 InfiniBand ports and the SM.
ETHERNET_TAPS, INFINIBAND_TAPS = range(2, 18), range(18, 34)
BUNDLED = IN_SYNC | COLLECTING | DISTRIBUTING
QUICK = ("--duration", "2s", "--keepalive-interval", "100ms", "--keepalive-timeout", "300ms")


class GatewayRun(NamedTuple):
    path: object
    report: dict
    frames: list

    def select_frames(self, header):
        return [frame for frame in self.frames if getattr(frame.packet, header)]


def run_scenario(path, *words):
    done = ibwire_in_process("simulate", "gateway", "-o", path, "--json", *words)
    assert done.returncode == 0, done.stderr
    return GatewayRun(path, json.loads(done.stdout), list(ibwire.read(path)))


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    """With no options: gw1/ib1 fails at 2 s, and gw2, the master, at 4 s."""
    return run_scenario(tmp_path_factory.mktemp("gateway") / "default.pcapng")


@pytest.fixture(scope="module")
def partitioned(tmp_path_factory):
    keys = ",".join(map(str, range(1, 21)))
    words = ("--hosts", 20, "--p-keys", keys, "--spread", "modulo", "--ping-interval", "500ms", "--fault", "none")
    return run_scenario(tmp_path_factory.mktemp("gateway") / "partitioned.pcapng", *QUICK, *words)


def is_leaving(frame):
    return frame.interface % 2 == 0


def tap(frame):
    return frame.interface // 2


def port_lid(frame):
    appliance, adapter = divmod(INFINIBAND_TAPS.index(tap(frame)), 8)
    return 16 * (appliance + 1) + adapter + 1


def crc(ip):
    return zlib.crc32(IPv4Address(ip).packed)


def last_byte(ip):
    return IPv4Address(ip).packed[-1]


def first_claims(run):
    """The GUIDs that each port's LID first registered."""
    records = [frame.packet.guid_info_record for frame in run.select_frames("guid_info_record")]
    return {record.lid: [guid for guid in record.guids if guid] for record in reversed(records)}


def test_every_adapter_hears_an_arp_and_only_the_owner_of_its_range_answers(default_run):
    claims = first_claims(default_run)
    guids = sorted(guid for each in claims.values() for guid in each)
    assert len(set(guids)) == 64
    by_host = defaultdict(list)
    for frame in default_run.select_frames("arp"):
        arp = frame.packet.arp
        by_host[arp.sender_ip if arp.operation == 1 else arp.target_ip].append(frame)
    assert len(by_host) == 16
    for ip, frames in by_host.items():
        requests = [each for each in frames if each.packet.arp.operation == 1]
        assert sorted(map(tap, requests)) == list(INFINIBAND_TAPS)
        assert {each.packet.grh.dgid for each in requests} == {str(GID.ipoib_broadcast())}
        (reply,) = (each for each in frames if each.packet.arp.operation == 2)
        guid = LinkAddress.parse(reply.packet.arp.sender_hardware).gid.guid
        assert guid == guids[crc(ip) % 64]
        assert guid in claims[port_lid(reply)]


def test_a_host_asks_the_sm_for_a_path_once_and_keeps_that_gid_and_lid(default_run):
    for reply in (each for each in default_run.select_frames("arp") if each.packet.arp.operation == 2):
        host, gid = reply.packet.lrh.dlid, LinkAddress.parse(reply.packet.arp.sender_hardware).gid
        query, answer = (
            each
            for each in default_run.select_frames("path_record")
            if host in (each.packet.lrh.slid, each.packet.lrh.dlid)
        )
        pings = [each for each in default_run.select_frames("icmp") if each.packet["lrh.slid"] == host]
        assert reply.number < query.number < answer.number < pings[0].number
        assert (query.packet.lrh.dlid, query.packet.path_record.dgid) == (1, str(gid))
        assert {each.packet.lrh.dlid for each in pings} == {answer.packet.path_record.dlid}
        assert pings[-1].time_ns > 9 * SECOND
        if port_lid(reply) > 32:
            assert port_lid(pings[0]) > 32 > port_lid(pings[-1])


def test_ip_is_routed_both_ways_between_the_two_ports_of_an_adapter(default_run):
    seen = defaultdict(list)
    for frame in default_run.select_frames("icmp"):
        seen[frame.packet.payload].append(frame)
    (partition,) = default_run.report["partitions"]
    assert len(seen) == partition["pings"] - partition["pings_lost"] > 600
    for frames in seen.values():
        way = [(each.packet.link, each.packet.icmp.type, each.packet.ipv4.ttl, is_leaving(each)) for each in frames]
        there = [("infiniband", 8, 64, False), ("ethernet", 8, 63, True)]
        assert way == [*there, ("ethernet", 0, 64, False), ("infiniband", 0, 63, True)]
        assert tap(frames[0]) - tap(frames[1]) == tap(frames[3]) - tap(frames[2]) == 16


def test_the_ethernet_ports_are_one_lag_and_carry_ip_only_while_lacp_has_them_in_it(default_run):
    states, systems, used = {}, set(), set()
    for frame in default_run.frames:
        if lacp := frame.packet.lacp:
            states[frame.interface] = lacp.actor_state
            systems.add((is_leaving(frame), lacp.actor_system, lacp.actor_key))
        elif tap(frame) in ETHERNET_TAPS:
            assert states[frame.interface] & states[frame.interface ^ 1] & BUNDLED == BUNDLED
            used.add(tap(frame))
    assert len(systems) == 2
    assert used == set(ETHERNET_TAPS)
    # Its InfiniBand port has failed.
    assert not states[2 * ETHERNET_TAPS[0]] & BUNDLED


def test_members_send_udp_keepalives_with_their_active_ports_to_the_master(default_run):
    sent = [
        each
        for each in default_run.select_frames("keepalive")
        if is_leaving(each) and SECOND < each.time_ns < 4 * SECOND
    ]
    reported = [
        (each.packet.ipv4.dst, each.packet.keepalive.active_ports)
        for each in sent
        if each.packet.udp and each.packet.keepalive.kind == KeepaliveType.MEMBER
    ]
    # One a second, and one at once when the port fails.
    assert reported == [("198.51.100.2", 8), *[("198.51.100.2", 7)] * 3]
    assert {each.packet.ipv4.src for each in sent if each.packet.keepalive.kind == KeepaliveType.MASTER} == {
        "198.51.100.2"
    }


def test_the_keepalive_is_labelled_as_ours():
    assert "ibwire's own format" in ibwire_in_process("fields", "keepalive").stdout


@pytest.mark.parametrize(("name", "key"), [("default_run", crc), ("partitioned", last_byte)])
def test_the_destination_ip_chooses_among_an_adapters_virtual_functions(request, name, key):
    run = request.getfixturevalue(name)
    claims, lids = first_claims(run), {GID(row["gid"]).guid: row["lid"] for row in run.report["virtual_functions"]}
    replies = [each for each in run.select_frames("icmp") if each.packet.lrh and is_leaving(each)]
    for frame in (each for each in replies if each.time_ns < 2 * SECOND):
        own = claims[port_lid(frame)]
        assert frame.packet.lrh.slid == lids[own[key(frame.packet.ipv4.dst) % len(own)]]
    loads = {row["lid"]: row["packets_to_infiniband"] for row in run.report["virtual_functions"]}
    assert Counter(each.packet.lrh.slid for each in replies) == Counter(loads)
    assert sum(map(bool, loads.values())) > 10


def test_modulo_gives_hosts_in_a_row_a_gid_each(partitioned):
    served = [row["lid"] for row in partitioned.report["virtual_functions"] if row["hosts"] == 1]
    assert served == list(range(129, 149))


def test_each_of_20_p_keys_has_a_subnet(partitioned):
    pairs = {
        (each.packet.bth.p_key, (each.packet.ipv4.dst if is_leaving(each) else each.packet.ipv4.src).rpartition(".")[0])
        for each in partitioned.select_frames("icmp")
        if each.packet.lrh
    }
    assert pairs == {(0x8001 + at, f"10.0.{at}") for at in range(20)}
    groups = {
        (each.packet.bth.p_key, GID(each.packet.grh.dgid).ipoib_p_key) for each in partitioned.select_frames("grh")
    }
    assert groups == {(key, key) for key, _ in pairs}
    assert [row["pings_lost"] for row in partitioned.report["partitions"]] == [0] * 20


def test_the_default_p_key_is_0x7fff(default_run):
    assert [row["p_key"] for row in default_run.report["partitions"]] == ["0x7fff"]
    assert {each.packet.bth.p_key for each in default_run.select_frames("ipoib")} == {0xFFFF}


def test_the_outage_is_the_silence_in_the_capture(default_run):
    _, failure = default_run.report["faults"]
    gids = {each["place"] for each in default_run.report["events"] if each["detail"].startswith("from gw2")}
    moved = {row["lid"] for row in default_run.report["virtual_functions"] if row["gid"] in gids}
    times = [each.time_ns for each in default_run.select_frames("icmp") if each.packet["lrh.dlid"] in moved]
    resumed = min(time for time in times if time > failure["time_ns"])
    assert 0 < resumed - failure["time_ns"] - failure["outage_ns"] < SECOND // 5
    assert failure["pings_lost"] == default_run.report["partitions"][0]["pings_lost"] > 0


def test_the_capture_passes_check_with_and_without_the_plugin(default_run, partitioned):
    for done in (
        ibwire_command("check", default_run.path),
        ibwire_in_process("check", "--plugin", "ibwire.sim.headers", default_run.path),
        ibwire_in_process("check", partitioned.path),
    ):
        assert done.returncode == 0
        assert done.stdout.splitlines()[0].endswith("frames, no errors")


@needs_program("tshark")
def test_tshark_reads_it_all_and_marks_nothing(default_run):
    rows = run(
        "tshark", "-r", default_run.path, "-T", "fields", "-e", "frame.protocols", "-e", "_ws.malformed"
    ).splitlines()
    assert len(rows) == len(default_run.frames)
    assert not [row for row in rows if "malformed" in row.lower()]
    for protocol in ("lacp", "arp", "icmp"):
        assert sum(f":{protocol}" in row for row in rows) == len(default_run.select_frames(protocol))


def run_analyze(run):
    report = json.loads(ibwire_in_process("analyze", "--json", run.path).stdout)
    return [each["code"] for each in report["findings"] if each["severity"] != "info"], report["gateways"]


def test_analyze_finds_each_move_that_the_model_logged(default_run):
    alarms, found = run_analyze(default_run)
    assert alarms == ["gateway.failover"]
    names = {f"LID {row['lid']}": row["port"] for row in default_run.report["ports"]}
    moves = {
        (each["gid"], f"from {names[each['before']]} to {names[each['after']]}"): each["time_ns"]
        for each in found["moves"]
        if each["sign"] == "guid_info"
    }
    logged = {
        (each["place"], each["detail"]): each["time_ns"]
        for each in default_run.report["events"]
        if each["kind"] == "moved"
    }
    assert len(logged) == 36
    assert moves == pytest.approx(logged, abs=1000)
    assert {each["gid"] for each in found["moves"]} == {gid for gid, _ in logged}


def test_analyze_raises_no_alarm_without_a_fault(partitioned):
    """Though the owner's tap shows each ARP reply before other taps show the request."""
    alarms, found = run_analyze(partitioned)
    assert (alarms, found["moves"], found["unanswered"]) == ([], [], [])
    assert len(found["gateways"]) == 20


def test_an_appliance_that_restarts_asks_for_hosts_in_its_own_name(tmp_path):
    run = run_scenario(
        tmp_path / "out.pcapng", *QUICK, "--hosts", 4, "--fault", "600ms:fail:gw1", "--fault", "1s:restore:gw1"
    )
    late = [each.packet.arp for each in run.select_frames("arp") if each.time_ns > SECOND]
    assert {arp.sender_ip if arp.operation == 1 else arp.target_ip for arp in late} == {"10.0.0.241"}
    assert run.report["faults"][1]["pings_lost"] == 0
    assert run_analyze(run)[0] == ["gateway.failover"]


def test_the_same_seed_gives_the_same_bytes(tmp_path):
    words = ("simulate", "gateway", "--duration", "1s", "--hosts", 2, "--fault", "500ms:fail:gw1/ib1", "-o")
    ibwire_command(*words, tmp_path / "1.pcapng")
    ibwire_in_process(*words, tmp_path / "2.pcapng", "--html", tmp_path / "page.html")
    ibwire_in_process(*words, tmp_path / "3.pcapng", "--seed", 2)
    one, two, three = (path.read_bytes() for path in sorted(tmp_path.glob("*.pcapng")))
    assert one == two != three
    assert "Packets forwarded" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--p-keys " + ",".join(map(str, range(1, 22))), "there are 21 values, and the limit is 20"),
        ("--p-keys 0x7fff,0xffff", "--p-keys has partition 0x7fff twice"),
        ("--p-keys 0x8000", "not a valid partition"),
        ("--priorities 256", "not between 0 and 255"),
        ("--priorities 1,2,3", "--priorities has 3 values, and --appliances is 2"),
        ("--keepalive-interval 2s", "--keepalive-timeout is less than twice --keepalive-interval"),
        ("--hosts 200 --duration 600s", "600,000 pings"),
        ("--link-rate 100M --ping-interval 100us --ping-size 1KB --duration 1s --hosts 2", "half of --link-rate"),
        ("--fault 1s:fail:gw3", "names gw3, and --appliances is 2"),
        ("--fault 1s:fail:gw1/ib9", "is not a fault; write it like"),
        ("--fault soon:fail:gw1", "'soon' is not a time"),
        ("--fault 1s:priority:gw1=300", "not between 0 and 255"),
        ("--fault 10s:fail:gw1", "past the end of --duration"),
        ("--fault none --fault 1s:fail:gw1", "cannot be combined with another"),
    ],
)
def test_invalid_options_are_refused_with_the_cause(words, message):
    done = ibwire_in_process("simulate", "gateway", *words.split())
    assert done.returncode == 2
    assert message in " ".join(done.stderr.split())
