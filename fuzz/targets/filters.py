"""Text is a filter or a `FilterError` that points at a place. A filter selects the same frames from a table."""

from collections.abc import Iterator
from random import Random

from ibwire import FilterError
from ibwire.capture.analysis_fields import select_analysis_fields
from ibwire.capture.batch import Batch
from ibwire.codec import registry
from ibwire.filters import Filter
from ibwire.filters.evaluation import CombinationError
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table
from targets import samples

_SAMPLES = Random(0).sample(samples.frames(Random(0)), 12)
_TABLE = Table(Batch.of(samples.record_in(data, number) for number, data in enumerate(_SAMPLES, 1)))
_FRAMES = list(_TABLE.frames())

_RELATIONS = ["==", "!=", "===", "!==", "~=", "<", "le", ">", ">=", "any_eq"]
_JOINS = ["and", "&&", "or", "||", "xor", "^^", "and not"]
_EXAMPLES = r"""
    bth.opcode in {RC_SEND_ONLY, 0x11, 021..0b11111, '\x04'}
    all udp.port not in {4791, 50000..60000}
    (bth.psn & 0xff) == 0 or bth.ack_req == true
    ip.addr == 192.0.2.0/24 || ipv6.src == fe80::1/10
    eth.src == 0200.0000.0a01 and eth.dst != 02-00-00-00-0a-01
    payload.data contains "ping\x00\u00e9\101" or payload.data > de:ad:be:ef
    frame.comment contains r"a\b" or stop.limit == snaplen or icrc.status == "bad"
    frame.time_delta > 1.5e-6 && frame.cap_len < frame.len
    infiniband.immdt == 00:00:00:01 or !aeth
    eth.src[0:3] == 02:00:00 or frame[-4:] & ff:00:00:01 or bth[0,4-5,:2] > 0x0a or data[2:][1] in {00..7f}
    frame[0:12] != eth[:12] and udp[8:1] == 04 or frame.protocols[-4:] == "data"
    frame contains eth.dst or udp contains "ping" or ip#2 matches "a+(b|[\\x80-\\xff]){2}$"
    _ws.col.Info ~ r"psn=\d+" and not _ws.malformed and data.len > 4
    {reth.va + 0xffffffffffffffff} * -bth.psn / (bth.pad_count - 1) % 7 <= frame.len-14
    frame.len in {ip.len..ip.len + 14, 1024/8} or udp.port & udp.length == pfc.quanta
    max(udp.port, 5, len(frame)) > count(ip.addr#[1, -2:]) + abs(min(ip.ttl#1, -3))
    upper(string(ip.src)) == lower(hex(bth.psn)) or vals(bth.opcode) contains dec(bth.psn)
    frame.time + 1.5 >= "2026-12-25T06:15:39.5+01:00" or frame.time - "Jan 1, 1970 UTC" < frame.time_delta * 2
    finding.code == loss.nack or len(frame) > ${x}
    udp port 4791
"""


def promise(data: bytes) -> None:
    try:
        wanted = Filter(data.decode(errors="surrogateescape"))  # as Python reads a command line
    except FilterError as error:
        cause, place, carets = str(error).split("\n")
        assert (cause + place).isprintable(), error
        assert set(carets.strip()) == {"^"}, error
        return
    if select_analysis_fields(wanted.names):
        return
    try:
        numbers = [frame.number for frame in _FRAMES if wanted.matches(frame)]
    except CombinationError:
        return
    assert [frame.number for frame in apply_filter(_TABLE, wanted).frames()] == numbers


def seeds(draw: Random) -> Iterator[bytes]:
    tests = _EXAMPLES.strip().splitlines()
    for entry in draw.sample(list(registry.iter_named_values(with_analysis=False)), 150):
        values = [value for frame in _FRAMES for value in frame.all(entry.name)]
        value = entry.text(draw.choice(values), entry.name) if values else "1"
        tests.append(f"{entry.name} {draw.choice(_RELATIONS)} {value}")
    tests += [f"({draw.choice(tests)}) {join} {draw.choice(tests)}" for join in _JOINS]
    return (test.strip().encode() for test in tests)
