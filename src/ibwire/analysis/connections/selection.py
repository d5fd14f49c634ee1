"""Choosing connections by what a user knows of them: a QP number, an IP address, a GID or a LID."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ibwire.errors import UnknownNameError
from ibwire.table.columns import Bools, Records
from ibwire.transport.columns import Addresses
from ibwire.values import GID

_NUMBER = re.compile(r"(?:(?P<kind>qpn?|lid)\s*[=: ]?\s*)?(?P<number>0x[0-9a-f]{1,8}|[0-9]{1,9})", re.IGNORECASE)


class Term(NamedTuple):
    """Either end has one of these."""

    qpn: int | None = None
    lid: int | None = None
    gid: GID | None = None


def parse_terms(wanted: str | int | Iterable[str | int]) -> tuple[Term, ...]:
    return tuple(_parse_term(str(each).strip()) for each in ([wanted] if isinstance(wanted, str | int) else wanted))


def _parse_term(text: str) -> Term:
    """A bare number is a QP or a LID, whichever there is."""
    if match := _NUMBER.fullmatch(text):
        digits, kind = match["number"].lower(), (match["kind"] or "").lower()
        number = int(digits, 16 if digits.startswith("0x") else 10)
        return Term(qpn=None if kind == "lid" else number, lid=None if kind.startswith("qp") else number)
    try:
        return Term(gid=GID(text) if ":" in text else GID.from_ip(text))
    except ValueError:
        raise UnknownNameError(
            f"{text!r} names no connection: give a QP number (40, 0x28 or qp=0x28), an IP address, a GID or lid=7"
        ) from None


def match_terms(ends: Records, terms: Iterable[Term], addresses: Addresses) -> Bools:
    """Return the connections that every term names. Each is two rows, with an `address`, a `qpn` and a flow's `key`."""
    matches = np.ones(len(ends) // 2, bool)
    for qpn, lid, gid in terms:
        hosts = addresses.find_gid(gid) if gid else [] if lid is None else addresses.find_lid(lid)
        is_named = np.isin(ends["address"], hosts) | np.isin(ends["qpn"], [] if qpn is None else [qpn])
        if gid:
            # Virtual ports share a LID, so a flow's own GIDs come first.
            named = [key for key, gids in addresses.flow_gids.items() if str(gid) in gids]
            is_named = np.isin(ends["key"], named) | (is_named & ~np.isin(ends["key"], list(addresses.flow_gids)))
        matches &= is_named.reshape(-1, 2).any(axis=1)
    return matches
