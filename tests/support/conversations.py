"""Small conversations as a sniffer would record them, and ways to ask a report about them."""

import io
from dataclasses import replace

import ibwire
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.craft import Connection, End, management
from ibwire.findings.catalogue import Formatter
from ibwire.headers import UDP, CMIPv4, CMReadyToUse, CMReply, CMRequest, Ethernet, IPv4

US, MS, SECOND = 10**3, 10**6, 10**9
EPOCH = 1_700_000_000 * SECOND
# In the verdict on a capture that is well.
ALL_WELL = "nothing wrong"
A, B = "192.0.2.1", "192.0.2.2"
MEMORY = {"va": 0x1000, "r_key": 7}


class Tape:
    """Builds a capture. As from a real adapter, each IPv4 packet has another id, so a resend is no copy."""

    def __init__(self, *packets):
        self.records, self.now = [], EPOCH
        self.add(*packets)

    def add(self, *packets, after=US, gap=US, snap=None, wrap=None):
        """Add packets, the first `after` ns after the last frame and the rest `gap` apart. Return their numbers."""
        numbers = []
        for at, packet in enumerate(packets):
            if packet.ipv4:
                packet = packet.replace({"ipv4.id": len(self.records) + 1})
            link, data = wrap(bytes(packet)) if wrap else (packet.link, bytes(packet))
            numbers.append(self.raw(data[:snap], link, after=gap if at else after, wire_length=len(data)))
        return numbers

    def raw(self, data, link="ethernet", *, after=US, wire_length=None):
        self.now += after
        self.records.append(Record(len(self.records) + 1, self.now, data, wire_length or len(data), link))
        return len(self.records)

    def writes(self, connection, count=1, size=64):
        """Add WRITEs that are acknowledged at once."""
        for _ in range(count):
            request = write(connection, size)
            self.add(*request, after=10 * US)
            self.add(request.ack(), after=5 * US)
        return self

    def __bytes__(self):
        file = io.BytesIO()
        write_records(file, self.records, format="pcap")
        return file.getvalue()

    def analyze(self, **options):
        return ibwire.analyze(io.BytesIO(bytes(self)), **options)

    def check(self):
        return ibwire.check(io.BytesIO(bytes(self)))

    def frames(self):
        return list(ibwire.read(io.BytesIO(bytes(self))))

    def save(self, path):
        path.write_bytes(bytes(self))
        return path


def pair(number=0, *, a=A, b=B, psn=None, **options):
    """Return a connection. Each `number` has its own QPNs, from 0x100 and 0x200, and PSNs, from 1000 and 500,000."""
    psn = 1000 + 10_000 * number if psn is None else psn
    return Connection(End(a, 0x100 + number, psn=psn), End(b, 0x200 + number, psn=500_000 + 10_000 * number), **options)


def write(connection, size=64, **options):
    return connection.write(bytes(size), **MEMORY, **options)


def changed(packets, name, value):
    """Return the packets with one field set to this value."""
    return [packet.replace({name: value}) for packet in packets]


def cm(attribute, src=A, dst=B):
    return management.request(attribute, over=Ethernet() / IPv4(src=src, dst=dst) / UDP(checksum=0))


def cm_request(comm_id=1, *, qpn=0x100, expects=500_000, port=7471):
    gids = {"local_gid": f"::ffff:{A}", "remote_gid": f"::ffff:{B}"}
    asked = CMRequest(
        local_comm_id=comm_id, service_id=0x1060000 + port, local_qpn=qpn, starting_psn=expects, path_mtu=3, **gids
    )
    return cm(asked / CMIPv4(src=A, dst=B))


def handshake(comm_id=1, *, number=0, psn=1000):
    """Return the REQ, REP and RTU that set up `pair(number, psn=psn)`. Each end announces the PSN that it expects."""
    reply = CMReply(local_comm_id=comm_id + 100, remote_comm_id=comm_id, local_qpn=0x200 + number, starting_psn=psn)
    return [
        cm_request(comm_id, qpn=0x100 + number, expects=500_000 + 10_000 * number),
        cm(reply, B, A),
        cm(CMReadyToUse(local_comm_id=comm_id, remote_comm_id=comm_id + 100)),
    ]


def add_findings(tables, detections):
    """Return what a link or gateway analyzer finished with, as `analyze` reports it."""
    return replace(tables, findings=tuple(map(Formatter().make_diagnosis, detections)))


def codes(report):
    return {each.code for each in report.findings}


def verdicts(report):
    return {finding.code: finding.severity for finding in report.findings}


def alarms(report):
    """Return the errors and warnings by code, with their messages, so that a failure shows them."""
    return {each.code: each.message for each in report.findings if each.severity != "info"}


def finding(report, code):
    found = [each for each in report.findings if each.code == code]
    assert len(found) == 1, [(each.code, each.message) for each in report.findings]
    return found[0]


def says(found, *phrases):
    """Assert that a finding's message has each of these phrases."""
    for phrase in phrases:
        assert phrase in found.message, found.message


def without_cm(report):
    """Return the connections but for the CM's own datagrams, which go between the QPs numbered 1."""
    return [each for each in report.connections if each.ends[1].qpn != 1]


def only(report):
    """Return the report's one connection."""
    found = without_cm(report)
    assert len(found) == 1, list(map(ends, found))
    return found[0]


def ends(connection):
    return [(end.address, end.qpn) for end in connection.ends]
