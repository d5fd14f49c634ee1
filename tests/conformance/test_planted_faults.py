"""The suite finds mistakes that RTL designs make. Each is planted in a copy of the endpoint's source."""

# ruff: noqa: E501
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest

from ibwire import craft
from ibwire.conformance import RULES

from support.devices import connect_endpoint

MODULES = ("go_back_n", "responder", "endpoint")
# The rule that must find it, the text to replace, and the replacement.
FAULTS = {
    "PSNs are compared without their wrap": ("psn.wrap", "return near + (psn - near + half) % PSN_MODULUS - half", "return psn"),
    "PSNs are compared in 16 bits": ("psn.window", "(psn - near + half) % PSN_MODULUS - half", "(psn - near + 0x8000) % 0x10000 - 0x8000"),
    "each packet past a gap gets a NAK": ("gap.one_nak", "if self.has_sent_nak:", "if False:"),
    "the NAK flag is never cleared": ("gap.again", "        self.has_sent_nak = False\n", ""),
    "a NAK has the PSN that arrived": ("gap.nak", "_build_ack(self.window.expected, syndrome)", "_build_ack(psn, syndrome)"),
    "an ACK has the next PSN": ("write.lengths", "[self._build_ack(psn)]", "[self._build_ack(psn + 1)]"),
    "AckReq is seen only on a last packet": ("ack.inside_message", "if packet.bth.ack_req and not", "if packet.bth.ack_req and info.ends and not"),
    "the MSN counts packets": ("write.lengths", "self.msn += info.ends", "self.msn += 1"),
    "the MSN counts ACKs": ("ack.not_requested", "self.msn += info.ends", "self.msn += info.ends and packet.bth.ack_req"),
    "a READ uses one PSN": ("read.lengths", "self.window.accept(len(responses) or 1)", "self.window.accept()"),
    "a READ response's PSN stays the same": ("read.lengths", "part, psn=psn % PSN_MODULUS", "part, psn=first_psn % PSN_MODULUS"),
    "a READ's address is rounded down to a word": ("read.lengths", ".read(va, message.length)", ".read(va & ~3, message.length)"),
    "the pad is written to memory": ("write.lengths", "], va, payload)", "], va, payload + packet.pad)"),
    "a WRITE's address does not advance": ("write.lengths", "message.va + message.received", "message.va"),
    "an empty request has its key checked": ("write.empty", "if not (message.length or is_whole_region):", 'if message.operation == "SEND":'),
    "the completion has the last packet's length": ("write.immediate", "byte_len=message.received", "byte_len=len(packet.payload)"),
    "immediate data is byte-swapped": ("send.immediate", 'packet["immdt.value"]', 'packet.immdt and int.from_bytes(bytes(packet.immdt), "little")'),
    "a SEND that fills its receive is refused": ("send.lengths", "total > (room :=", "total >= (room :="),
    "a SEND with invalidate leaves the key valid": ("send.invalidate", "del self.regions[packet.ieth.r_key]", "pass"),
    "the adder has 32 bits": ("atomic.fetch_add", "(original + atomic.swap_add) % (1 << 64)", "original >> 32 << 32 | (original + atomic.swap_add) % (1 << 32)"),
    "the comparator has 32 bits": ("atomic.compare_swap", "original == atomic.compare", "(original ^ atomic.compare) % (1 << 32) == 0"),
    "an atomic returns the new value": ("atomic.fetch_add", "        return original\n", "        return value\n"),
    "a duplicate gets no ACK": ("duplicate.write", "] * packet.bth.ack_req", "] * 0"),
    "a duplicate READ is ignored": ("duplicate.read", "message.length <= (self.window.expected - psn) * self.mtu", "False"),
    "a duplicate READ overwrites the WRITE's context": ("duplicate.read_inside_message", "            message = _Message.start(packet, info.operation)\n", "            message = self._message = _Message.start(packet, info.operation)\n"),
    "a duplicate atomic is executed again": ("duplicate.atomic", "[response for saved_psn, response in self._saved if saved_psn == psn]", "self._execute(packet, psn, _Message.start(packet, info.operation))"),
    "one atomic's result is saved": ("duplicate.atomic_depth", "maxlen=MAX_RD_ATOMIC", "maxlen=1"),
    "an RNR NAK advances the expected PSN": ("rnr.send", "self.window.has_sent_nak = True", "self.window.accept()"),
    "the RNR timer is fixed": ("rnr.timer", "AckKind.RNR_NAK, min_rnr_timer)", "AckKind.RNR_NAK, 0)"),
    "the ICRC is not checked": ("drop.icrc", '"ICRC": packet.icrc, ', ""),
    "the QPN is compared in 16 bits": ("drop.qp", "bth.dest_qp != own.dest_qp", "(bth.dest_qp ^ own.dest_qp) & 0xFFFF"),
    "the P_Key is not checked": ("drop.p_key", "(bth.p_key ^ own.p_key) & ~_FULL_MEMBER or ", ""),
    "a First packet may restart a message": ("invalid.no_last", "(info.starts or info.operation != self._message.operation)", "info.starts and (setattr(self, '_message', None))"),
    "a First packet may be short": ("invalid.short_first", "if not fits_mtu or size not in OPERATIONS[packet.bth.opcode].payload.sizes:", "if size > self.mtu:"),
    "a WRITE may end early": ("invalid.write_too_short", "total == message.length if", "total <= message.length if"),
    "an atomic is aligned to 4 bytes": ("invalid.misaligned_atomic", "message.va % ATOMIC_BYTES", "message.va % 4"),
    "the region's rights are not checked": ("access.write_rights", "elif access not in region.access:", "elif False:"),
    "the end of a region is off by one": ("write.last_byte", "region._contains(message.va, message.length)", "region._contains(message.va, message.length + 1)"),
    "an access error has the code of an invalid request": ("access.read_key", "Fault(reason, NakCode.REMOTE_ACCESS_ERROR,", "Fault(reason, NakCode.INVALID_REQUEST,"),
    "the QP works on after a fatal NAK": ("error.stops", "return self.error or explain_drop(", "return explain_drop("),
    "the R_Key's top byte is ignored": ("bits.write_key", "cls(operation, reth.va, reth.r_key,", "cls(operation, reth.va, reth.r_key & 0xFFFFFF,"),
    "one bit of a READ's R_Key is ignored": ("bits.read_key", "cls(operation, reth.va, reth.r_key,", "cls(operation, reth.va, reth.r_key & ~(1 << 19),"),
    "an atomic's R_Key has 31 bits": ("bits.atomic_key", "atomic.r_key,", "atomic.r_key % (1 << 31),"),
    "an address has 48 bits": ("bits.write_address", "cls(operation, reth.va,", "cls(operation, reth.va % (1 << 48),"),
    "one low bit of a READ's address is ignored": ("bits.read_address", ".read(va, message.length)", ".read(va & ~64, message.length)"),
    "an atomic's address has 63 bits": ("bits.atomic_address", "atomic.va,", "atomic.va % (1 << 63),"),
    "the range check has 16 bits of the length": ("bits.write_length", "_contains(message.va, message.length)", "_contains(message.va, message.length & 0xFFFF)"),
    "a READ's length has 31 bits": ("bits.read_length", "reth.dma_length)", "reth.dma_length % (1 << 31))"),
    "a duplicate READ's key is not checked": ("bits.duplicate_read_key", "            message = _Message.start(packet, info.operation)\n", "            message = _Message.start(packet, info.operation)\n            message.r_key = next(iter(self.regions))\n"),
    "a duplicate READ's address is not checked": ("bits.duplicate_read_address", "return self._refuse(psn, faults)\n                responses", "return Outcome('duplicate', psn, self._build_read_responses(psn, bytes(8)))\n                responses"),
    "a duplicate READ's length has 16 bits": ("bits.duplicate_read_length", "            # A duplicate may not claim", "            message.length &= 0xFFFF\n            #"),
    "the comparator misses one bit": ("bits.compare", "original == atomic.compare", "(original ^ atomic.compare) & ~(1 << 37) == 0"),
    "the expected PSN is matched in 16 bits": ("bits.psn", "if psn == self.expected:", "if (psn - self.expected) % 0x10000 == 0:"),
    "one bit of the QPN is ignored": ("bits.qp", "bth.dest_qp != own.dest_qp", "(bth.dest_qp ^ own.dest_qp) & ~(1 << 12)"),
    "the P_Key is compared in 8 bits": ("bits.p_key", "own.p_key) & ~_FULL_MEMBER", "own.p_key) & 0xFF"),
    "the MSN has 8 bits": ("bits.msn", "self.msn % MSN_MODULUS", "self.msn % 256"),
    "the MSN has 9 bits": ("bits.msn", "self.msn % MSN_MODULUS", "self.msn % 512"),
}  # fmt: skip


def plant(monkeypatch, old, new):
    """Return the Endpoint class of a copy of the source, in which `old` is replaced with `new`."""
    sources = {name: (Path(craft.__file__).with_name(f"{name}.py")).read_text() for name in MODULES}
    assert sum(source.count(old) for source in sources.values()) == 1
    for name, source in sources.items():
        for each in MODULES:
            source = source.replace(f"ibwire.craft.{each} ", f"faulty_{each} ")
        monkeypatch.setitem(sys.modules, f"faulty_{name}", module := ModuleType(f"faulty_{name}"))
        exec(source.replace(old, new), vars(module))
    return module.Endpoint


@pytest.mark.parametrize(("name", "old", "new"), FAULTS.values(), ids=FAULTS)
def test_the_suite_finds(monkeypatch, name, old, new):
    (rule,) = [each for each in RULES if each.name == name]
    result = rule.run(partial(connect_endpoint, make=plant(monkeypatch, old, new)))
    assert result.status == "failed"


def test_a_copy_without_a_fault_passes(monkeypatch):
    connect = partial(connect_endpoint, make=plant(monkeypatch, "class Responder:", "class Responder:"))
    assert {rule.run(connect).status for rule in RULES} == {"passed"}
