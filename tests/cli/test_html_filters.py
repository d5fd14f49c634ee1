"""The filters and commands that the HTML page offers select the packets that they stand for."""

import shlex

import pytest

import ibwire
from ibwire.analysis.window import Window
from ibwire.capture.writer import write_records
from ibwire.cli.render.html.commands import list_commands
from ibwire.cli.render.html.filters import Filters, join_all, select_lane

from support import PCAPS, needs_program, run
from support.conversations import Tape, pair

LATE = PCAPS / "rxe-allreduce-late.pcap.gz"


def select(path, text):
    assert text
    return [frame.number for frame in ibwire.read(path, filter=text)]


@pytest.fixture
def mixed(tmp_path):
    """Two connections between each pair of hosts, on each kind of link."""
    links = [
        {},
        {"a": "2001:db8::1", "b": "2001:db8::2"},
        {"a": "fe80::1", "b": "fe80::2", "link": "roce-v1"},
        {"a": "fe80::3", "b": "fe80::4", "link": "infiniband"},
        {"a": 7, "b": 8},
        {"vlan": 5},
    ]
    connections = [pair(2 * at + each, **link) for at, link in enumerate(links) for each in (0, 1)]
    tape = Tape()
    for connection in connections * 3:
        tape.writes(connection)
    write_records(tmp_path / "mixed.pcapng", tape.records)
    return tmp_path / "mixed.pcapng"


@pytest.mark.parametrize("options", [{}, {"filter": "frame.number > 4"}, {"start": "100us", "end": "500us"}])
def test_a_connections_filter_selects_its_packets_whatever_was_analysed(mixed, options):
    window = Window.parse(options.get("filter", ""), options.get("start"), options.get("end")).filter
    filters = Filters(report := ibwire.analyze(mixed, **options), window)
    found = [select(mixed, join_all(filters.scope, filters.select_connection(each))) for each in report.connections]
    assert len(found) == 12
    assert [(each[0], each[-1], len(each)) for each in found] == [
        (each.first_frame, each.last_frame, sum(end.packets for end in each.ends)) for each in report.connections
    ]


@needs_program("tshark")
def test_wire_filters_select_the_same_in_wireshark_as_the_tracker_does():
    filters = Filters(report := ibwire.analyze(LATE), "frame")
    for connection in report.connections[:2]:
        printed = run("tshark", "-r", LATE, "-Y", filters.select_connection(connection), "-Tfields", "-eframe.number")
        assert list(map(int, printed.split())) == select(LATE, f"rdma.connection == {connection.number}")


def test_with_several_taps_a_connection_is_found_at_each_and_no_filter_has_a_time():
    taps = {name: PCAPS / f"rxe-timeout-at-{name}.pcap.gz" for name in "ab"}
    filters = Filters(report := ibwire.analyze(taps=taps))
    text = filters.select_connection(report.connections[0])
    assert "time" not in text
    assert all(select(path, text) == select(path, "rdma.connection == 1") for path in taps.values())
    assert [shlex.split(each)[2:4] for each in list_commands(report, ())] == [
        [str(path), f"out-{number}.pcapng"] for number, path in enumerate(taps.values(), 1)
    ]


def test_a_jobs_steps_and_edges():
    filters = Filters(report := ibwire.analyze(LATE))
    (job,) = report.jobs
    steps = [select(LATE, join_all(filters.select_job(job), filters.select_step(each))) for each in job.steps[:3]]
    assert [each[0] for each in steps] == [each.first_frame for each in job.steps[:3]]
    assert steps[0][-1] < steps[1][0]
    edge = job.edges[0]
    data = select(LATE, f"ip.src == {edge.src} && ip.dst == {edge.dst} && infiniband.reth")
    others = select(LATE, f"!(ip.addr == {edge.src} && ip.addr == {edge.dst})")
    for each in (filters, Filters(report, "frame")):
        assert set(data) <= (found := set(select(LATE, each.select_edge(edge))))
        assert found.isdisjoint(others)


def test_queues_and_lanes():
    filters = Filters(report := ibwire.analyze(path := PCAPS / "pauses.pcap"))
    assert [select(path, filters.select_queue(each)) for each in report.links.pauses] == [[1, 2], [3]]
    (lane,) = ibwire.analyze(path := PCAPS / "native.pcap").links.credits
    assert select(path, select_lane(lane)) == select(path, "lrh.vl == 0 || flow_control.vl == 0")


def test_a_command_names_several_files_by_a_glob_only_if_that_has_no_others(tmp_path):
    paths = [Tape().writes(pair(number)).save(tmp_path / f"part[{number}].pcap") for number in range(3)]
    (command,) = list_commands(ibwire.analyze(paths), [4792])
    assert [each.name for each in ibwire.analyze(shlex.split(command)[2]).files] == list(map(str, paths))
    assert command.endswith(" out.pcapng --udp-port 4792 -Y")
    for report in (ibwire.analyze(paths[:2]), Tape().writes(pair()).analyze()):
        assert list_commands(report, ()) == ["ibwire rewrite FILE out.pcapng -Y"]
