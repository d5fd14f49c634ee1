"""MADs are read a table at a time, and where a table ends changes nothing."""

import io
import json
from functools import cache, partialmethod

import pytest

import ibwire
from ibwire.capture.limits import BatchLimits
from ibwire.capture.reader import Reader
from ibwire.cli.render.topology import format_fabric_json, format_ibroute
from ibwire.craft.management import request, response
from ibwire.fabric.mads import MAX_REMEMBERED_REPLIES
from ibwire.headers import LRH, LinearForwarding, Method, NodeDescription, NodeInfo

from support.fabrics import IRREGULAR, as_on_a_link, capture_of, fabric_of, list_messages, packets_in
from support.in_process import ibwire_in_process


@pytest.fixture
def set_table_size(monkeypatch):
    batches = Reader.batches
    return lambda size: monkeypatch.setattr(Reader, "batches", partialmethod(batches, BatchLimits(max_frames=size)))


@cache
def exchange(number, name="leaf"):
    asked = request(NodeDescription(), over=LRH(slid=1, dlid=7), transaction_id=number)
    return [ibwire.decode(bytes(each), "infiniband") for each in (asked, response(asked, NodeDescription(name)))]


def exchanges(count):
    return [packet for number in range(1, count + 1) for packet in exchange(number)]


def list_frames(fabric, code):
    return [frame for finding in fabric.findings if finding.code == code for frame in finding.frames]


def spoil(packets):
    """Lose, repeat, delay, refuse and cut some of the packets, and give others a bad ICRC."""
    for at, packet in enumerate(packets):
        if at % 101 == 0:
            yield packets[at // 2]
        if at % 67 == 0:
            yield packet
        if at % 89 == 0:
            yield packet.replace({"mad.status": 1})
        elif at % 151 == 0:
            yield ibwire.decode(bytes(packet)[: at % 280], "infiniband", wire_length=packet.wire_length)
        elif at % 163 == 0:
            yield packet.replace(icrc=at)
        elif at % 97:
            yield packet


@pytest.mark.parametrize("name", ["sweep", "diags"])
def test_a_spoilt_capture_gives_one_result_at_any_table_size(set_table_size, name):
    def describe():
        fabric = ibwire.topology(io.BytesIO(capture))
        return json.loads(format_fabric_json(fabric)), list(format_ibroute(fabric))

    capture = capture_of(spoil(list(as_on_a_link(packets_in(IRREGULAR.capture(name)))))).getvalue()
    whole = describe()
    codes = {"query.retried", "query.unanswered", "query.refused", "reply.repeated", "capture.cut", "mad.damaged"}
    assert codes <= {finding["code"] for finding in whole[0]["findings"]}
    for size in (37, 600):
        set_table_size(size)
        assert describe() == whole


@pytest.mark.parametrize("before", [0, 253, 254, 255])
def test_retries_are_found_wherever_a_table_ends(set_table_size, before):
    set_table_size(256)
    asked, reply = exchange(0)
    fabric = fabric_of([*exchanges(128)[:before], asked, asked, asked, reply])
    assert list_frames(fabric, "query.retried") == [before + 2, before + 3]


@pytest.mark.parametrize("size", [1000, 100_000])
@pytest.mark.parametrize(("later", "is_seen"), [(MAX_REMEMBERED_REPLIES - 1, True), (MAX_REMEMBERED_REPLIES, False)])
def test_a_second_reply_is_recognised_among_the_remembered_ones(set_table_size, size, later, is_seen):
    set_table_size(size)
    fabric = fabric_of([*exchange(0), *exchanges(later), exchange(0, "other")[1]])
    assert list_frames(fabric, "reply.contradictory") == [2, 2 * later + 3] * is_seen
    assert fabric.subvertices[0].name == ("leaf" if is_seen else "other")


def test_paths_that_differ_only_in_a_last_port_0_are_other_transactions():
    short, long = (request(NodeInfo(), path=path, transaction_id=1) for path in ([1], [1, 0]))
    reply = response(short, NodeInfo(node_type=2, port_count=8, node_guid=0xA, local_port=1), return_path=[1])
    fabric = fabric_of([short, long, reply])
    assert (list_frames(fabric, "query.unanswered"), list_frames(fabric, "query.retried")) == ([2], [])


def test_a_refusal_is_of_the_query_that_it_answers():
    over = {"over": LRH(slid=1, dlid=7)}
    get, put = (request(LinearForwarding(), how, transaction_id=how, **over) for how in (Method.GET, Method.SET))
    refusals = [response(each, LinearForwarding()).replace({"mad.status": 0x1C}) for each in (put, get)]
    fabric = fabric_of([get, put, *refusals])
    assert (list_frames(fabric, "set.refused"), list_frames(fabric, "query.refused")) == ([3], [4])


def test_a_good_icrc_in_the_next_file_shows_that_bad_ones_are_damage(tmp_path):
    asked, reply = exchange(0, "wrong")
    timed = list(enumerate([asked, reply.replace(icrc=0), *exchange(1)], 1))
    ibwire.write(tmp_path / "1.pcap", timed[:2])
    assert ibwire.topology(tmp_path).subvertices[0].name == "wrong"
    ibwire.write(tmp_path / "2.pcap", timed[2:])
    assert list_messages(ibwire.topology(tmp_path), "mad.damaged") == ["MADs with a bad ICRC were left out."]


@pytest.mark.parametrize("count", [1, 130])
def test_every_mad_before_damage_is_used(tmp_path, count):
    path = tmp_path / "damaged.pcap"
    path.write_bytes(capture_of([*exchanges(count - 1), *exchange(0, "last")]).getvalue() + b"\xff" * 400)
    done = ibwire_in_process("topology", path, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, [vertex["name"] for vertex in report["vertices"]]) == (2, ["last"])
    assert "Skipped the rest of the input, after damage." in [finding["message"] for finding in report["findings"]]
