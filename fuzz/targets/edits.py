"""An edit keeps every verdict, a repair leaves none bad, and the anonymiser leaves nothing opaque."""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from random import Random

import ibwire
from ibwire.codec.decoder import DecodedPacket
from ibwire.craft.anonymizer import Anonymizer, is_not_rdma
from ibwire.craft.conversion import TARGET_LINKS, LinkConverter, decapsulate
from ibwire.craft.editing import FieldSetter, repair_checksums
from targets import samples

_STATUSES = ("icrc.status", "vcrc.status", "lpcrc.status", "ipv4.checksum_status", "udp.checksum_status")
_MOST_TELLING_BYTES = 4
_anonymise = Anonymizer(b"key")


def promise(data: bytes) -> None:
    packet = samples.packet_in(data)
    _edit(packet, zlib.crc32(data) >> 8)
    _repair(packet)
    _anonymisation(packet)
    _move(packet)


def seeds(draw: Random) -> Iterable[bytes]:
    return samples.frames(draw)


def _verdicts(packet: ibwire.Packet) -> list[str]:
    return [status for name in _STATUSES for status in packet.all(name)]


def _edit(old: DecodedPacket, number: int) -> None:
    assert bytes(old.replace()) == bytes(old)
    wanted = {"bth.psn": number, "ipv4.src": "10.1.2.3", "ipv6.flow_label": number >> 4, "lrh.dlid": number >> 8}
    present = {name: value for name, value in wanted.items() if name in old}
    new = old.replace(present)
    assert {name: new[name] for name in present} == present
    assert (_verdicts(new), new.payload, new.stop) == (_verdicts(old), old.payload, old.stop)
    assert bytes(FieldSetter(f"{name}={value}" for name, value in present.items())(old)) == bytes(new)


def _repair(old: DecodedPacket) -> None:
    new = repair_checksums(old)
    assert _verdicts(new) == ["good" if status == "bad" else status for status in _verdicts(old)]
    assert (new.payload, new.stop) == (old.payload, old.stop)


def _anonymisation(old: DecodedPacket) -> None:
    new = _anonymise(old)
    assert (_verdicts(new), new.captured_length) == (_verdicts(old), old.captured_length)
    opaque = new.payload + new.pad + new.trailer
    # Of a header that does not fit, the few fields that say what it is may stay.
    assert len(opaque) - opaque.count(0) <= (_MOST_TELLING_BYTES if old._truncated_header else 0)
    # RD is told from DC by what would be its payload, and a BTH that is likely other data is zeroed.
    if not old.rdeth and not is_not_rdma(old):
        assert (new._stack.placed, new.stop) == (old._stack.placed, old.stop)


def _move(old: DecodedPacket) -> None:
    assert decapsulate(old).payload in bytes(old)
    for target in TARGET_LINKS:
        with suppress(ibwire.EncodeError):  # a packet may be too long for the new link, or no whole words
            new = LinkConverter(target)(old)
            if old.bth and not old.stop:
                assert new
                assert (new.bth, new["icrc.status"]) == (old.bth, old["icrc.status"])
