"""The findings of the connection manager's exchanges."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ibwire.analysis.connections.silence import SilenceExplainer
from ibwire.findings import Detection
from ibwire.findings.evidence import Tally
from ibwire.headers import RejectReason
from ibwire.headers.management.connection import explain_reject_reason, explain_service_id
from ibwire.transport.cm import CmMessage, ConnectionManager, Exchange
from ibwire.transport.columns import Addresses

# A storage protocol, and the reason that it gives in a REJ's private data.
_StorageReason = tuple[str, str]

_USUAL_TRIES = 3
_REASON_NAMES = {each.value: each.name for each in RejectReason}


def detect_cm_problems(
    manager: ConnectionManager, addresses: Addresses, silence: SilenceExplainer, storage: Mapping[int, _StorageReason]
) -> Iterator[Detection]:
    """Yield a detection for each kind of failure, with the facts of its first exchange. `storage` is by frame."""
    rejects: dict[tuple[int, _StorageReason | None], list[tuple[Exchange | None, CmMessage]]] = defaultdict(list)
    others: dict[tuple[str, str], list[Exchange]] = defaultdict(list)
    for each in manager.list_unusual():
        # A server whose REP gets no RTU gives up with a REJ as if its application had refused.
        if each.reject and each.reply and each.reply.tries > 1 and each.reject.src == each.message.dst:
            each.reject = None
        if each.reject and not each.has_timed_out:
            rejects[each.reject.fields["reason"], storage.get(each.reject.frame)].append((each, each.reject))
        elif code := _classify(each):
            others[code, each.message.name].append(each)
    for reject in manager.stray_rejects:
        rejects[reject.fields["reason"], storage.get(reject.frame)].append((None, reject))
    for reasons, some in rejects.items():
        yield _detect_rejected(*reasons, some, addresses)
    for (code, _), exchanges in others.items():
        tally, first = Tally(), exchanges[0]
        for each in exchanges:
            replies = filter(None, (each.receipt, each.answer, each.reject))
            tally.add([*each.frames, *(reply.frame for reply in replies)], 1)
        cause = silence.explain_hosts(first.message.src, first.message.dst)
        yield tally.detect(code, **_list_facts(first, addresses), **cause, others=len(exchanges) - 1)


def _classify(exchange: Exchange) -> str | None:
    """Return the code of an exchange that the peer did not refuse. A retry or two that then succeeds is no fault."""
    if exchange.has_timed_out:
        return "cm.timeout"
    if exchange.receipt:
        return "cm.slow"
    is_confirmed = exchange.reply is not None and exchange.reply.answer is not None
    is_ignored = exchange.ignored_answers > 1 and not is_confirmed
    # If the REQ came again too, the REP did not arrive, and the REQ's finding says so.
    if exchange.is_prompted:
        return None
    if exchange.tries > 1 and (not exchange.answer or is_ignored):
        return "cm.unanswered"
    return "cm.retried" if exchange.tries > _USUAL_TRIES else None


def _list_facts(exchange: Exchange, addresses: Addresses) -> dict[str, Any]:
    message, service_id = exchange.message, exchange.message.fields.get("service_id")
    end = exchange.reject or exchange.answer
    return {
        "name": message.name,
        "client": addresses.format(message.src),
        "server": addresses.format(message.dst),
        "request_frame": message.frame,
        "service": None if service_id is None else explain_service_id(service_id),
        "service_id": service_id,
        "tries": exchange.tries,
        "answer_name": exchange.answer and exchange.answer.name,
        "answer_frame": exchange.answer and exchange.answer.frame,
        "mra_frame": exchange.receipt and exchange.receipt.frame,
        "is_own_reject": bool(exchange.reject and exchange.reject.src == message.src),
        "wait_ns": max(0, (end.time if end else exchange.last_ns) - message.time),
    }


def _detect_rejected(
    reason: int,
    storage: _StorageReason | None,
    rejects: Sequence[tuple[Exchange | None, CmMessage]],
    addresses: Addresses,
) -> Detection:
    tally = Tally()
    for exchange, reject in rejects:
        tally.add([*(exchange.frames[:1] if exchange else ()), reject.frame], 1)
    exchange, reject = rejects[0]
    return tally.detect(
        "cm.reject",
        **(_list_facts(exchange, addresses) if exchange else {}),
        rejecter=addresses.format(reject.src),
        reject_frame=reject.frame,
        reason=reason,
        reason_name=_REASON_NAMES.get(reason),
        reason_text=explain_reject_reason(reason),
        storage=storage,
        others=len(rejects) - 1,
    )
